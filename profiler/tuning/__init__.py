"""The results store, the search, and exporting winners."""
