"""Run a Paddle model and an ONNX file on the same inputs, and find the first operator that diverges."""
