"""The recipes for 3×3 convolutions by Winograd's transforms."""
