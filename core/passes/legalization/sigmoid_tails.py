"""Compute a Sigmoid with Exp where a later node magnifies its smallest values.

ONNX Runtime approximates Sigmoid with an absolute error of 1e-7, and returns 0 below about -17.
"""

from __future__ import annotations

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, apply_rules, rewrite_rule
from paddlemap.core.tensors import dtypes

_MAX_FACTOR, _MAX_EPSILON = 1e3, 1e-3  # within these, an error of 1e-7 stays below 1e-4
# These keep a small value of their first input small.
_UNARY_OPS = frozenset(
    """
    Abs AveragePool Cast Clip CumSum Expand Flatten Gather GatherElements GatherND GlobalAveragePool GlobalMaxPool
    Identity MaxPool Neg Pad Pow ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize Slice Split
    Sqrt Squeeze Tile TopK Transpose Unsqueeze
    """.split()
)
_SELECTING_OPS = frozenset(("Concat", "Max", "Min", "Where"))


@graph_pass
def preserve_sigmoid_tails(graph: Graph, g: Builder) -> bool:
    """Log(Sigmoid(x))  =>  Log(1 / (1 + Exp(-x))), and likewise before a division, a root or a large factor"""
    sources: dict[Value | None, set[Node]] = {}  # the Sigmoid nodes whose relative error each value has
    magnified_nodes: set[Node] = set()
    for node in graph.walk() if graph.origin is None else ():
        if node.op == "Sigmoid" and not node.domain and node.output.dtype == dtypes.FLOAT32:
            sources[node.output] = {node}
        elif sources and not node.domain and not sources.keys().isdisjoint(node.inputs):
            sigmoids = {sigmoid for value in node.inputs for sigmoid in sources.get(value, ())}
            other_inputs = [value for value in node.operands if value not in sources]
            if _is_magnifying(node, other_inputs):
                magnified_nodes |= sigmoids
            elif _keeps_small_values(node, other_inputs):
                sources |= {value: sigmoids for value in node.outputs if dtypes.is_float(value.dtype)}
    return bool(magnified_nodes and apply_rules(graph, _expand_sigmoid, should_apply=lambda _, n: n in magnified_nodes))


@rewrite_rule("Sigmoid")
def _expand_sigmoid(rewriter: Rewriter, node: Node) -> Value:
    return rewriter.g.Reciprocal(rewriter.g.Exp(-node.get_input(0)) + 1)


def _is_magnifying(node: Node, other_inputs: list[Value]) -> bool:
    constants = [np.asarray(x.const) for x in other_inputs if x.is_constant and node.op in ("Div", "Mul", "Pow")]
    if node.op == "Div":
        return node.get_input(1) not in other_inputs or any((abs(x) < 1 / _MAX_FACTOR).any() for x in constants)
    if node.op == "Pow":
        return node.get_input(0) not in other_inputs and not (constants and (constants[0] >= 0.5).all())
    if node.op == "Mul":
        return any((abs(x) > _MAX_FACTOR).any() for x in constants)
    return node.op in ("Log", "LpNormalization", "Reciprocal", "ReduceLogSum")


def _keeps_small_values(node: Node, other_inputs: list[Value]) -> bool:
    """A product with an arbitrary tensor is a gate, as in SiLU, whose error is relative to that tensor."""
    if node.op in ("Div", "Mul"):
        return all(x.is_constant or x.get_producer("Cast", "Exp", "Softmax") for x in other_inputs)
    if node.op in ("Add", "Sub"):  # an epsilon, or the complement 1 - p
        magnitudes = (np.abs(np.asarray(x.const)) if x.is_constant else np.array(np.inf) for x in other_inputs)
        return all(((x < _MAX_EPSILON) | (abs(x - 1) < _MAX_EPSILON)).all() for x in magnitudes)
    return node.op in _SELECTING_OPS or (node.op in _UNARY_OPS and node.get_input(0) not in other_inputs)
