"""The content of an earlier output: an export replaces nothing but an ONNX model."""

import onnx

OLD_MODEL = onnx.ModelProto(ir_version=8, graph=onnx.GraphProto(name="old")).SerializeToString()
