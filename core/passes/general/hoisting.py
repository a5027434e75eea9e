"""Loop-invariant code motion."""

from __future__ import annotations

from collections.abc import Sequence

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node
from paddlemap.core.ops.shapes import ARITHMETIC, COMPARISONS, UNARY
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dimensions import Shape

_INFALLIBLE = frozenset({*UNARY, "Cast", "Shape", "Softmax", "Transpose"})
_BROADCASTING = frozenset({*ARITHMETIC, *COMPARISONS, "Where"} - {"Div", "Mod"})
_HOISTABLE = (
    _INFALLIBLE | _BROADCASTING | set("Concat Conv Gemm LayerNormalization MatMul Reshape Slice Unsqueeze".split())
)


@graph_pass
def hoist_invariants(graph: Graph, g: Builder) -> None:
    """Loop { k = MatMul(memory, w); ... }  =>  k = MatMul(memory, w); Loop { ... }"""
    _hoist_from_graph(graph)


def _hoist_from_graph(graph: Graph) -> None:
    nodes: list[Node] = []
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            _hoist_from_graph(subgraph)
            if node.op == "Loop" and not node.domain:
                nodes += _extract_invariants(subgraph, _runs_at_least_once(node))
        nodes.append(node)
    graph.nodes = nodes


def _runs_at_least_once(loop: Node) -> bool:
    """Return True if the trip count and the initial condition are each absent or a positive constant."""
    return all(value is None or (value.scalar or 0) > 0 for value in loop.inputs[:2])


def _extract_invariants(body: Graph, runs_at_least_once: bool) -> list[Node]:
    varying_values, hoisted_nodes, remaining_nodes = set(body.inputs), [], []
    for node in body.nodes:
        reads_dimension = (
            node.op == "Gather" and node.get_input(0).get_producer("Shape") and node.get_input(1).is_constant
        )
        is_invariant = (node.op in _HOISTABLE or reads_dimension) and varying_values.isdisjoint(node.inputs)
        if is_invariant and not node.domain and (runs_at_least_once or _cannot_fail(node)):
            hoisted_nodes.append(node)
        else:
            remaining_nodes.append(node)
            varying_values.update(node.outputs)
    body.nodes = remaining_nodes
    return hoisted_nodes


def _cannot_fail(node: Node) -> bool:
    """Return True if `node` succeeds for all graph inputs, and so may run although the loop does not."""
    if any(value.shape is None for value in node.operands):
        return False
    shapes = [value.dims for value in node.operands]
    if node.op in _INFALLIBLE or node.op == "Gather":
        return True
    if node.op in _BROADCASTING:
        return _are_broadcastable(shapes)
    if node.op == "MatMul":
        left, right = shapes
        return left[-1:] == right[-2:][:1] and _are_broadcastable([left[:-2], right[:-2]])
    if node.op in ("Reshape", "Slice", "Unsqueeze") and not all(value.is_constant for value in node.operands[1:]):
        return False
    if node.op == "Reshape" and -1 not in (node.get_input(1).ints or ()):
        return dimensions.multiply_dims(shapes[0]) == dimensions.multiply_dims(node.output.dims)
    # The builder has already checked static shapes.
    return node.op in ("Slice", "Unsqueeze") or all(dimensions.get_static_shape(shape) is not None for shape in shapes)


def _are_broadcastable(shapes: Sequence[Shape]) -> bool:
    rank = max(map(len, shapes))
    return all(len(set(dims) - {1}) <= 1 for dims in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes)))
