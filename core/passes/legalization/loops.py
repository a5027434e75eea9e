"""Rewrite a Loop into the forms that OpenCV and MNN run correctly."""

from __future__ import annotations

import numpy as np

from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.ops.inference import Type
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors import dimensions


@rewrite_rule("Loop")
def carry_scan_outputs(rewriter: Rewriter, node: Node) -> list[Value] | None:
    """A scan output  =>  a loop-carried tensor that starts with a placeholder row and grows by Concat"""
    g, (body,), carried_count = rewriter.g, node.subgraphs, len(node.inputs) - 2
    rows = body.outputs[1 + carried_count :]
    row_shapes = [shape for row in rows if (shape := dimensions.get_static_shape(row.shape)) is not None]
    if not rows or len(row_shapes) < len(rows):
        return None
    types = [Type(row.dtype, (*dimensions.create_dynamic_shape(1), *row.dims)) for row in rows]
    with g.enter_subgraph() as nodes:
        stacks = [g.add_input(stack_type.dtype, stack_type.shape) for stack_type in types]
        grown_stacks = [g.concat([stack, row[None]], 0) for stack, row in zip(stacks, rows)]
    new_body = Graph(g, body.inputs + stacks, body.nodes + nodes, body.outputs[: 1 + carried_count] + grown_stacks)
    placeholders = [g.const(np.zeros((1, *shape), row.dtype)) for row, shape in zip(rows, row_shapes)]
    results = g.append_node(
        Node("Loop", [*node.inputs, *placeholders], {"body": new_body}, node.layer),
        [*(Type(value.dtype, value.shape, value.is_sequence) for value in node.outputs[:carried_count]), *types],
    )
    return [*results[:carried_count], *(stack[1:] for stack in results[carried_count:])]
