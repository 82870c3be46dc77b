"""The `blocked` recipe, for matmuls."""
