"""Plain data and helpers that every layer shares. Nothing here imports IREE."""
