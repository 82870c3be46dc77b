"""Seeded random ONNX graphs, built by us and compared with ONNX Runtime."""
