"""Read-only helpers for a GraphProto from any producer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto

from paddlemap.core.tensors import dtypes


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: list[int | str]


def describe_tensors(value_infos: Iterable[ValueInfoProto]) -> list[Tensor]:
    descriptions = []
    for info in value_infos:
        is_sequence = info.type.HasField("sequence_type")
        tensor = (info.type.sequence_type.elem_type if is_sequence else info.type).tensor_type
        dtype = str(dtypes.from_onnx(tensor.elem_type)) if tensor.elem_type else "unknown"
        shape = [dim.dim_value if dim.HasField("dim_value") else dim.dim_param or "?" for dim in tensor.shape.dim]
        descriptions.append(Tensor(info.name, f"sequence of {dtype}" if is_sequence else dtype, shape))
    return descriptions


def get_metadata(model: ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def get_opset(model: ModelProto) -> int | None:
    """Return the version of the standard domain."""
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), None)


def get_graph_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """Return the graph inputs that are not initializers. Old files list initializers as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def walk_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from walk_nodes(attribute.g)
