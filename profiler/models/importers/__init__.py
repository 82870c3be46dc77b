"""Importers that turn each model format into MLIR. They run in a helper process."""
