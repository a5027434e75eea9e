"""Run an exported file on its runtime, and compare it with ONNX Runtime on the unoptimized graph."""
