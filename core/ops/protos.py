"""Convert nodes and types to ONNX protobuf messages for an opset."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto, TypeProto, helper, numpy_helper

from paddlemap.core.errors import Unsupported
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.ops.schemas import ATTRIBUTES_TO_INPUTS, get_schema
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dimensions import SymbolicDim


def convert_to_opset(node: Node, opset: int) -> tuple[list[Value | None], dict[str, Any]]:
    """Return the node's inputs and attributes at `opset`. The builder ensures that converted inputs are constant."""
    since, names = ATTRIBUTES_TO_INPUTS.get(node.op, (0, ()))
    if opset >= since or node.domain:
        return node.inputs, node.attrs
    op_schema = get_schema(node.op, opset)
    attrs = dict(node.attrs)
    for name, value in zip(names, node.inputs[1:]):
        if value is not None and op_schema and (convert := op_schema.conversions.get(name)):
            values = np.asarray(value.const).reshape(-1).tolist()
            attrs[name] = convert(values[0] if convert in (int, float) else values)
    return node.inputs[:1], attrs


def make_attribute_proto(node: Node, name: str, value: Any, opset: int) -> AttributeProto:
    if isinstance(value, np.ndarray):
        return helper.make_attribute(name, numpy_helper.from_array(value))
    if isinstance(value, AttributeProto):
        return value
    if isinstance(value, str):
        return AttributeProto(name=name, type=AttributeProto.STRING, s=value.encode(errors="surrogateescape"))
    if isinstance(value, (tuple, list)) and not value:
        op_schema = None if node.domain else get_schema(node.op, opset)
        attribute_type: Any = op_schema.attribute_types[name] if op_schema else AttributeProto.INTS
        return AttributeProto(name=name, type=attribute_type)
    return helper.make_attribute(name, value)


def make_type_proto(value: Value, get_dim_param: Callable[[SymbolicDim], str]) -> TypeProto:
    proto = TypeProto()
    tensor = (proto.sequence_type.elem_type if value.is_sequence else proto).tensor_type
    tensor.elem_type = dtypes.to_onnx(value.dtype)
    if value.shape is not None:
        tensor.shape.SetInParent()
        for dim in value.shape:
            if isinstance(dim, int):
                if dim >= 2**63:
                    raise Unsupported(f"A size of {value.name or 'a tensor'} is past 2**63.")
                tensor.shape.dim.add(dim_value=dim)
            else:
                tensor.shape.dim.add(dim_param=get_dim_param(dim))
    return proto


def make_tensor_proto(value: Value) -> TensorProto:
    return numpy_helper.from_array(np.asarray(value.const))
