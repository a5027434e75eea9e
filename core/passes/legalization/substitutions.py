"""Decompose the operators that a toolchain lacks into ones that it has."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from paddlemap.core.builder import decompositions
from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.onnx_ir.origin import VERBATIM
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, Rule, rewrite_rule
from paddlemap.core.tensors import dtypes

_MAX_RANGE_LENGTH = 1 << 22  # elements of a Range that becomes a constant


@graph_pass
def decompose_unsupported_operators(graph: Graph, g: Builder) -> bool:
    """Decompose the operators that the target avoids, wherever a rule applies."""
    return Rule(tuple(g.avoid & _RULES.keys()), _decompose_node)(graph)


def _decompose_node(rewriter: Rewriter, node: Node) -> Value | None:
    if len(node.outputs) > 1 or any(value.shape is None for value in node.operands):
        return None
    return _RULES[node.op](rewriter.g, *node.inputs, **node.attrs)


@rewrite_rule("Range")
def fold_long_range(rewriter: Rewriter, node: Node) -> Value | None:
    """Range(constants)  =>  a constant, also where it is longer than the builder folds"""
    start, limit, delta = (value.scalar for value in node.operands)
    if start is None or limit is None or not delta:
        return None
    count = -((start - limit) // delta) if isinstance(delta, int) else math.ceil((limit - start) / delta)
    return rewriter.g.const(start + np.arange(count) * delta, node.output.dtype) if count <= _MAX_RANGE_LENGTH else None


@graph_pass
def sort_top_k(graph: Graph, g: Builder) -> None:
    """TopK(sorted=0)  =>  TopK(sorted=1), which is one of the orders that it allows"""
    for node in graph.walk():
        if node.op == "TopK" and node.domain in ("", VERBATIM) and "sorted" in node.attrs:
            node.attrs["sorted"] = 1


def _decompose_pow(g: Builder, x: Value, exponent: Value) -> Value | None:
    power = exponent.scalar
    if power not in (-1, 2, 3, 4) or exponent.rank > x.rank or (power == -1 and not dtypes.is_float(x.dtype)):
        return None
    if power == -1:
        return 1 / x
    square = x * x
    return square if power == 2 else square * (x if power == 3 else square)


def _decompose_one_hot(g: Builder, indices: Value, depth: Value, values: Value, axis: int = -1) -> Value | None:
    if depth.scalar is None or indices.dtype not in (dtypes.INT32, dtypes.INT64):
        return None
    count, axis = int(depth.scalar), axis % (indices.rank + 1)
    classes = np.arange(count).reshape(-1, *(1,) * (indices.rank - axis))
    column = g.unsqueeze(indices, [axis])
    return g.Where(g.Equal(column, classes) | g.Equal(column, classes - count), values[1], values[0])


def _decompose_lp_normalization(g: Builder, x: Value, axis: int = -1, p: int = 2) -> Value:
    """A norm of 0 gives zeros."""
    norm = g.ReduceSum(g.Abs(x), [axis]) if p == 1 else g.Sqrt(g.ReduceSum(x * x, [axis]))
    return x / (norm + g.cast(g.Equal(norm, 0), x.dtype))


_RULES: dict[str, decompositions.Rule] = {
    **decompositions.RULES,
    "CastLike": lambda g, x, other, **_: g.cast(x, other.dtype) if other.dtype.itemsize > 1 else None,
    "Ceil": lambda g, x: -g.Floor(-x),
    "LpNormalization": _decompose_lp_normalization,
    "Mean": decompositions.decompose_mean,
    "OneHot": _decompose_one_hot,
    "Pow": _decompose_pow,
    "ReduceL1": lambda g, x, *axes, **attrs: g.ReduceSum(g.Abs(x), *axes, **attrs),
    "ReduceL2": lambda g, x, *axes, **attrs: g.Sqrt(g.ReduceSum(x * x, *axes, **attrs)),
    "ReduceLogSum": lambda g, x, *axes, **attrs: g.Log(g.ReduceSum(x, *axes, **attrs)),
    "ReduceSumSquare": lambda g, x, *axes, **attrs: g.ReduceSum(x * x, *axes, **attrs),
    "Selu": decompositions.decompose_selu,
    "Sum": lambda g, *parts: reduce(g.Add, parts),
}
