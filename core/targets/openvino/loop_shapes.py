"""Make the initial shape of a growing loop-carried tensor dynamic.

OpenVINO types a Loop's body by the initial values, not by what the body declares, and reads an empty constant as a
scalar. A dimension that appears to depend on a graph input stays dynamic.
"""

from __future__ import annotations

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.ops.inference import Type
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, Rule
from paddlemap.core.tensors.dtypes import BOOL, INT64


@graph_pass
def make_loop_carried_shapes_dynamic(graph: Graph, g: Builder) -> bool:
    """Loop(start)  =>  Loop(Gather(start, all its indices, counted at run time))"""
    graph_input = next((value for value in graph.inputs if not value.is_sequence and value.dtype.kind in "fiub"), None)

    def rewrite_loop(rewriter: Rewriter, node: Node) -> list[Value] | None:
        carried_values = zip(node.inputs[2:], node.subgraphs[0].inputs[2:])
        inputs = [
            *node.inputs[:2],
            *(
                _make_shape_dynamic(rewriter.g, initial_value, body_input, graph_input)
                for initial_value, body_input in carried_values
            ),
        ]
        if inputs == node.inputs:
            return None
        loop = Node("Loop", inputs, node.attrs, node.layer)
        return rewriter.g.append_node(
            loop, [Type(value.dtype, value.shape, value.is_sequence) for value in node.outputs]
        )

    return Rule(("Loop",), rewrite_loop)(graph)


def _make_shape_dynamic(
    g: Builder, initial_value: Value | None, body_input: Value, graph_input: Value | None
) -> Value | None:
    if (
        initial_value is None
        or graph_input is None
        or initial_value.is_sequence
        or not initial_value.shape
        or not body_input.shape
    ):
        return initial_value
    shape = enumerate(zip(initial_value.shape, body_input.shape))
    static_dims = {
        axis: size for axis, (size, body_dim) in shape if isinstance(size, int) and not isinstance(body_dim, int)
    }
    if not static_dims:
        return initial_value
    if initial_value.data is not None and not initial_value.data.size:
        nonempty_shape = [
            max(size, 1) if axis in static_dims else size for axis, size in enumerate(initial_value.data.shape)
        ]
        initial_value = g.const(np.zeros(nonempty_shape, initial_value.dtype))
    zero = g.Min(g.ReduceSum(g.cast(g.cast(g.flatten(graph_input)[:1], BOOL), INT64)), 0)
    for axis, size in static_dims.items():  # a Slice would still reveal an upper bound
        initial_value = g.Gather(initial_value, g.arange(g.as_scalar(zero) + size), axis=axis)
    return initial_value
