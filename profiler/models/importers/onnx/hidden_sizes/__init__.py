"""Following dynamic sizes through an ONNX graph as polynomials, before it is lowered."""
