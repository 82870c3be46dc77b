"""Rules that replace ONNX ops, in a file for each family. Importing a file registers its rules."""

from . import arithmetic, attention, functions, indexing, quantized, quantizing, windows

__all__ = ["arithmetic", "attention", "functions", "indexing", "quantized", "quantizing", "windows"]
