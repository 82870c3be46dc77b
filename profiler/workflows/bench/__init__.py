"""Users' own MLIR benchmarks, as Python files."""
