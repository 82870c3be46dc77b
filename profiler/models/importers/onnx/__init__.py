"""The importer of ONNX files."""
