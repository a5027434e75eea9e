"""Make ONNX Runtime's CPU provider store each float16 tensor as float16.

It runs most float16 nodes in float32 and removes the casts between them, so nothing is rounded and nothing overflows.
Identity has a float16 kernel, which forces those casts to stay. One Identity is not enough: the provider also runs a
float16 node in float32 if none of its neighbors has a float16 kernel.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, shape_inference

from paddlemap.core.onnx_format import graph_protos
from paddlemap.runtimes.models import Model
from paddlemap.runtimes.onnx_runtime import create_session

DISABLED_OPTIMIZERS = ["EliminateIdentity"]


def _list_graphs(graph: GraphProto) -> list[GraphProto]:
    attributes = (attribute for node in graph_protos.walk_nodes(graph) for attribute in node.attribute)
    return [graph, *(attribute.g for attribute in attributes if attribute.HasField("g"))]


def find_tensors_of_type(model: ModelProto, element_type: int) -> set[str]:
    """Return the names of the tensors of `element_type`, also in subgraphs, whose types a file need not declare."""
    return {
        value.name
        for graph in _list_graphs(shape_inference.infer_shapes(model).graph)
        for value in (*graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type == element_type
    }


def load_with_rounding(path: Path) -> Model:
    model = onnx.load(path, load_external_data=False)
    insert_rounding(model, find_tensors_of_type(model, TensorProto.FLOAT16))
    config = {"session.model_external_initializers_file_folder_path": os.fsencode(path.resolve().parent)}
    session = create_session(model.SerializeToString(), disabled_optimizers=DISABLED_OPTIMIZERS, config=config)
    return partial(session.run, None)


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
