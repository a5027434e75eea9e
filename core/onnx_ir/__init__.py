"""An ONNX graph in memory."""
