"""Type inference: built-in rules that propagate symbolic dimensions, with ONNX's inference as the fallback."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import onnx

from paddlemap.core.errors import Unsupported
from paddlemap.core.onnx_ir.graph import MAX_ELEMENTS, Node
from paddlemap.core.ops.protos import convert_to_opset, make_attribute_proto, make_tensor_proto, make_type_proto
from paddlemap.core.ops.schemas import Schema
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.dimensions import Shape, SymbolicDim
from paddlemap.core.tensors.dtypes import DType


class Type(NamedTuple):
    dtype: DType
    shape: Shape | None
    is_sequence: bool = False


# A rule returns None to fall back to ONNX's inference.
type Rule = "Callable[[Node], Type | list[Type] | None]"
RULES: dict[str, Rule] = {}


def register_inference(*ops: str) -> Callable[[Rule], Rule]:
    def add_rule(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return add_rule


def infer_with_onnx(node: Node, schema: Schema, output_count: int) -> list[Type]:
    inputs, attrs = convert_to_opset(node, schema.opset)
    inputs_by_name = {f"i{index}": value for index, value in enumerate(inputs) if value is not None}
    proto = onnx.NodeProto(
        op_type=node.op,
        input=["" if value is None else f"i{index}" for index, value in enumerate(inputs)],
        output=[f"o{index}" for index in range(output_count)],
        attribute=[make_attribute_proto(node, name, value, schema.opset) for name, value in attrs.items()],
    )
    dim_names: dict[SymbolicDim, str] = {}
    types = {
        name: make_type_proto(value, lambda size: dim_names.setdefault(size, f"s{len(dim_names)}"))
        for name, value in inputs_by_name.items()
    }
    data = {
        name: make_tensor_proto(value)
        for name, value in inputs_by_name.items()
        if value.data is not None and value.data.size <= MAX_ELEMENTS
    }
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            schema.source, proto, types, data, opset_imports=[onnx.OperatorSetIdProto(version=schema.opset)]
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise Unsupported(f"ONNX rejects {node}: {str(error).strip()}") from None
    dims_by_name = {name: size for size, name in dim_names.items()}
    return [
        read_type(inferred[name], dims_by_name) if name in inferred else Type(node.get_input(0).dtype, None)
        for name in proto.output
    ]


def read_type(proto: onnx.TypeProto, dims_by_name: dict[str, SymbolicDim]) -> Type:
    is_sequence = proto.HasField("sequence_type")
    tensor = (proto.sequence_type.elem_type if is_sequence else proto).tensor_type
    shape = None
    if tensor.HasField("shape"):
        shape = tuple(
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dims_by_name.get(dim.dim_param) or dimensions.create_unique_dim()
            for dim in tensor.shape.dim
        )
    return Type(dtypes.from_onnx(tensor.elem_type), shape, is_sequence)
