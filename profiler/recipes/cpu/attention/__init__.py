"""The `flash` recipe, for attention."""
