"""The ONNX file format: protobuf fields, external data and metadata."""
