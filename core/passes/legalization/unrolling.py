"""Emit a graph's nodes again on other operands, which unrolls a Loop whose trip count depends only on constants."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from paddlemap.core.builder.builder import Builder
from paddlemap.core.errors import Unsupported
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule

MAX_UNROLLED_NODES = 20_000


def unroll_loop[T](
    g: Builder,
    node: Node,
    operands: Sequence[T | None],
    emit_body: Callable[[Value, list[T]], list[T]],
    get_scalar: Callable[[T], float | None],
) -> list[T]:
    """Return the final loop-carried values. `emit_body(iteration, carried)` returns the outputs of one iteration."""
    (count, condition, *initial_values), (body,) = operands, node.subgraphs
    carried = [value for value in initial_values if value is not None]
    if len(carried) != len(node.outputs):
        raise Unsupported("a Loop that must be unrolled has scan outputs")
    max_iterations = MAX_UNROLLED_NODES // max(sum(1 for _ in body.walk()), 1)
    trip_count = max_iterations + 1 if count is None else get_scalar(count)
    for iteration in range(max_iterations + 1):
        is_running = True if condition is None else get_scalar(condition)
        if is_running is None or trip_count is None:
            raise Unsupported("the trip count of a Loop depends on the data")
        if not is_running or iteration >= trip_count:
            return carried
        next_condition, *carried = emit_body(g.const(iteration), carried)
        condition = None if condition is None else next_condition
    raise Unsupported(f"an unrolled Loop would have more than {MAX_UNROLLED_NODES} nodes")


def _emit_graph(g: Builder, graph: Graph, arguments: Sequence[Value], outer_values: dict[Value, Value]) -> list[Value]:
    values = outer_values | dict(zip(graph.inputs, arguments, strict=True))
    for node in graph.nodes:
        operands = [None if value is None else values.get(value, value) for value in node.inputs]
        if node.op == "If" and not node.domain:
            then, otherwise = node.attrs["then_branch"], node.attrs["else_branch"]
            results = g.If(
                values.get(node.get_input(0), node.get_input(0)),
                partial(_emit_graph, g, then, [], values),
                partial(_emit_graph, g, otherwise, [], values),
            )
        elif node.subgraphs or node.domain:
            raise Unsupported(f"a Loop that must be unrolled contains {node.op}")
        else:
            results = g.emit(node.op, operands, node.attrs, len(node.outputs))
        values.update(zip(node.outputs, results, strict=True))
    return [values.get(value, value) for value in graph.outputs]


def has_varying_carried_shapes(node: Node) -> bool:
    """Return True if a loop-carried tensor of the Loop `node` may change its shape."""
    return any(
        initial_value.shape != body_input.shape
        for initial_value, body_input in zip(node.inputs[2:], node.subgraphs[0].inputs[2:])
        if initial_value is not None
    )


@rewrite_rule("Loop")
def unroll_shape_changing_loop(rewriter: Rewriter, node: Node) -> list[Value] | None:
    """A Loop whose tensors change shape  =>  its iterations in sequence, if the trip count is constant"""
    g = rewriter.g

    def emit_body(iteration: Value, carried: list[Value]) -> list[Value]:
        return _emit_graph(g, node.subgraphs[0], [iteration, g.const(True), *carried], {})

    if not has_varying_carried_shapes(node):
        return None
    try:
        return unroll_loop(g, node, node.inputs, emit_body, lambda value: value.scalar)
    except Unsupported:
        return None
