"""Read an ONNX file into a `Graph`."""
