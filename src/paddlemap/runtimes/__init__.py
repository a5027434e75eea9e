"""Load ONNX models into inference runtimes. Each runtime is imported on first use."""
