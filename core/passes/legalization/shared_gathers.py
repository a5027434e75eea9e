"""RKNN-Toolkit2 2.5.0 merges Gathers of one tensor even if their indices differ, unless all are constant."""

from __future__ import annotations

import math
from collections import Counter

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, Rule
from paddlemap.core.tensors.dimensions import get_static_shape


@graph_pass
def replace_shared_gathers(graph: Graph, g: Builder) -> bool:
    """Gather(x, computed i), Gather(x, j)  =>  GatherElements(x, expanded i), Gather(x, j)"""
    gathers = [node for node in graph.walk() if node.op == "Gather" and not node.domain]
    sources = {node: _skip_reshapes(node.get_input(0)) for node in gathers}
    gather_counts = Counter(sources.values())

    def replace_gather(rewriter: Rewriter, node: Node) -> Value | None:
        data, indices = node.operands
        shapes = [get_static_shape(value.shape) for value in (data, indices, node.output)]
        data_shape, index_shape, output_shape = shapes
        is_shared = node in sources and gather_counts[sources[node]] > 1
        if indices.is_constant or not is_shared or data_shape is None or index_shape is None:
            return None
        axis, index_count = data.normalize_axis(node.attrs.get("axis", 0)), math.prod(index_shape)
        outer_sizes, inner_size = [math.prod(data_shape[:axis])] * (axis > 0), math.prod(data_shape[axis + 1 :])
        indices = g.expand(g.reshape(indices, [index_count, 1]), [*outer_sizes, index_count, inner_size])
        data = g.reshape(data, [*outer_sizes, data_shape[axis], inner_size])
        return g.reshape(g.GatherElements(data, indices, axis=len(outer_sizes)), output_shape or ())

    return g.opset >= 11 and Rule(("Gather",), replace_gather)(graph)


def _skip_reshapes(value: Value) -> Value:
    """RKNN merges equal reshapes first."""
    while node := value.get_producer("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
        value = node.get_input(0)
    return value
