"""Make ONNX Runtime's CPU provider store each float16 tensor as float16.

It runs most float16 nodes in float32 and removes the casts between them, so nothing is rounded and nothing overflows.
Identity has a float16 kernel, which forces those casts to stay. One Identity is not enough: the provider also runs a
float16 node in float32 if none of its neighbors has a float16 kernel.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, shape_inference

from paddlemap.core.onnx_format import graph_protos

DISABLED_OPTIMIZERS = ["EliminateIdentity"]


def _list_graphs(graph: GraphProto) -> list[GraphProto]:
    attributes = (attribute for node in graph_protos.walk_nodes(graph) for attribute in node.attribute)
    return [graph, *(attribute.g for attribute in attributes if attribute.HasField("g"))]


def find_float16_tensors(model: ModelProto) -> set[str]:
    """The names of the float16 tensors, including those of subgraphs, which a file need not declare."""
    return {
        value.name
        for graph in _list_graphs(shape_inference.infer_shapes(model).graph)
        for value in (*graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16
    }


def insert_rounding(model: ModelProto, float16_tensors: Collection[str]) -> None:
    for graph in reversed(_list_graphs(model.graph)):  # subgraphs first, since `extend` copies their nodes
        nodes = [new_node for node in graph.node for new_node in _round_outputs(node, float16_tensors)]
        graph.ClearField("node")
        graph.node.extend(nodes)


def _round_outputs(node: NodeProto, float16_tensors: Collection[str]) -> Iterator[NodeProto]:
    names = [name for name in node.output if name in float16_tensors]
    node.output[:] = [f"{name}/computed" if name in float16_tensors else name for name in node.output]
    yield node
    for name in names:
        yield helper.make_node("Identity", [f"{name}/computed"], [f"{name}/stored"])
        yield helper.make_node("Identity", [f"{name}/stored"], [name])
