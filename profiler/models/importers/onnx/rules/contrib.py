"""ONNX Runtime's own float ops."""
