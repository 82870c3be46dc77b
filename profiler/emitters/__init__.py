"""MLIR for dispatches. This is the only package that knows IREE's syntax."""
