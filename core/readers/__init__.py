"""Paddle files to a `Program`, and ONNX files to a `Graph`."""
