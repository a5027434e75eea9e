"""Move a Gather of one token before the row-wise operators that produce its input."""

from __future__ import annotations

from collections import defaultdict

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.ops.shapes import ARITHMETIC, UNARY
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule

_ELEMENTWISE = frozenset({*UNARY, *ARITHMETIC, "Clip"})


def _get_row_wise_operands(node: Node | None, axis: int) -> list[Value] | None:
    """Return the operands that span the negative `axis`, if the node computes each index along it independently."""
    if node is None or node.domain or len(node.outputs) > 1 or node.output.shape is None:
        return None
    if node.op == "MatMul":
        x, weight = node.operands
        return [x] if x is not weight and len(weight.shape or ()) == 2 else None
    if node.op == "LayerNormalization":
        return (
            [node.get_input(0)]
            if node.output.normalize_axis(node.attrs.get("axis", -1)) > node.output.normalize_axis(axis)
            else None
        )
    if node.op not in _ELEMENTWISE or any(value.shape is None for value in node.operands):
        return None
    spanning_operands = [value for value in node.operands if value.rank >= -axis and value.dims[axis] != 1]
    return spanning_operands if all(value.dims[axis] == node.output.dims[axis] for value in spanning_operands) else None


@rewrite_rule("Gather")
def push_down_gather(rewriter: Rewriter, node: Node) -> Value | None:
    """Norm(x + FeedForward(x))[:, 0]  =>  Norm(x[:, 0] + FeedForward(x[:, 0]))"""
    g, (x, index) = rewriter.g, node.operands
    if index.shape != () or not index.is_constant or x.shape is None or not rewriter.is_single_use(x):
        return None
    axis = x.normalize_axis(node.attrs.get("axis", 0)) - x.rank
    if axis == -1 or x.dims[axis] == 1 or rewriter.is_in_subgraph:  # in a loop it would recompute values from outside
        return None
    # A node is added once all its consumers are, so the list is in reverse topological order.
    row_wise_nodes: list[tuple[Node, list[Value]]] = []
    visited_consumer_counts: dict[Value, int] = defaultdict(int)
    worklist = [x]
    while worklist:
        producer = worklist.pop().node
        if producer is not None and (operands := _get_row_wise_operands(producer, axis)) is not None:
            row_wise_nodes.append((producer, operands))
            for value in dict.fromkeys(operands):
                visited_consumer_counts[value] += 1
                if visited_consumer_counts[value] == rewriter.count_consumers(value):
                    worklist.append(value)
    if not any(producer.op == "MatMul" for producer, _ in row_wise_nodes):
        return None
    gathered_rows: dict[Value | None, Value] = {}
    for producer, operands in reversed(row_wise_nodes):
        g.layer = producer.layer
        for value in operands:
            if value not in gathered_rows:
                gathered_rows[value] = g.Gather(value, index[None], axis=axis)
        inputs = [gathered_rows[value] if value in operands else value for value in producer.inputs]
        gathered_rows[producer.output] = g.emit(producer.op, inputs, producer.attrs)[0]
    return g.squeeze(gathered_rows[x], [axis])
