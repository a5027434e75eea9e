"""Elementwise operators that MNN's converter or kernels compute incorrectly."""

from __future__ import annotations

import math

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.analysis.integer_ranges import COMPARISONS
from paddlemap.core.passes.analysis.size_values import find_size_values
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, Rule, rewrite_rule
from paddlemap.core.tensors import dtypes

_PACKING_OP_SUFFIXES = ("Conv", "ConvTranspose", "Gemm", "GridSample", "Normalization", "Pool", "PRelu", "Resize")
_UNPACKING_OPS = ("Flatten", "Reshape", "Shape", "Transpose")


@rewrite_rule("Cast")
def cast_to_bool_by_comparison(rewriter: Rewriter, node: Node) -> Value | None:
    """Cast(x, bool)  =>  Not(Equal(x, 0)), since MNN's bool is an int32 to which Cast truncates"""
    return ~rewriter.g.Equal(node.get_input(0), 0) if node.output.dtype == dtypes.BOOL else None


@rewrite_rule("Equal")
def compare_floats_by_order(rewriter: Rewriter, node: Node) -> Value | None:
    """Equal(a, b)  =>  And(a >= b, b >= a), since MNN's Equal compares the bits of floats"""
    a, b = node.operands
    return (a >= b) & (a <= b) if dtypes.is_float(a.dtype) and rewriter.g.opset >= 12 else None


@rewrite_rule(*COMPARISONS)
def expand_compared_floats(rewriter: Rewriter, node: Node) -> Value | None:
    """Greater(a, b)  =>  Greater(Expand(a), Expand(b)), to broadcast the last axis, or `a` with packed channels"""
    g, (a, b) = rewriter.g, node.operands
    if not dtypes.is_float(a.dtype) or not a.shape or not b.shape:
        return None
    if a.shape[-1] == b.shape[-1] and (a.shape == node.output.shape or not any(map(_may_have_packed_channels, (a, b)))):
        return None
    return g.emit(node.op, [g.Expand(a, g.Shape(b)), g.Expand(b, g.Shape(a))])[0]


def _may_have_packed_channels(x: Value) -> bool:
    """MNN's image layers return channels in blocks of 4, and later nodes keep that layout unless they reshape."""
    worklist, visited_nodes = [x], set[Node]()
    while worklist:
        node = worklist.pop().node
        if node is not None and node not in visited_nodes and node.op not in _UNPACKING_OPS:
            if node.op.endswith(_PACKING_OP_SUFFIXES):
                return True
            visited_nodes.add(node)
            worklist += node.operands
    return False


@rewrite_rule("PRelu")
def decompose_prelu(rewriter: Rewriter, node: Node) -> Value | None:
    """PRelu(x, slope)  =>  Where(x > 0, x, x * slope), unless the slope varies along axis 1 only, as MNN assumes"""
    x, slope = node.operands
    if x.shape is not None and slope.data is not None:
        aligned_shape = (1,) * (x.rank - slope.rank) + slope.data.shape
        if math.prod(aligned_shape[1:2]) == slope.data.size:
            return None
    return rewriter.g.Where(x > 0, x, x * slope)


@rewrite_rule("Erf")
def prevent_gelu_fusion(rewriter: Rewriter, node: Node) -> Value:
    """Erf(x)  =>  -Erf(-x), since MNN's converter replaces an exact GELU with its tanh approximation"""
    return -rewriter.g.Erf(-node.get_input(0))


@rewrite_rule("Clip")
def decompose_computed_clip(rewriter: Rewriter, node: Node) -> Value | None:
    """Clip(x, computed bounds)  =>  Min(Max(x, low), high), since MNN's converter takes the bounds for constants"""
    g, x, low, high = rewriter.g, node.get_input(0), node.get_optional_input(1), node.get_optional_input(2)
    if all(bound.is_constant for bound in node.operands[1:]):
        return None
    x = x if low is None else g.Max(x, low)
    return x if high is None else g.Min(x, high)


@graph_pass
def hide_size_divisors(graph: Graph, g: Builder) -> bool:
    """x / size  =>  x / (size + 0 computed from an input), since MNN's converter folds the divisor with sizes of 1"""
    size_values = find_size_values(graph)
    graph_input = next((value for value in graph.inputs if not value.is_sequence), None)

    def hide_divisor(rewriter: Rewriter, node: Node) -> Value | None:
        dividend, divisor = node.operands
        if divisor not in size_values or not dtypes.is_float(divisor.dtype) or graph_input is None:
            return None
        first_element = g.as_scalar(g.cast(g.flatten(graph_input)[:1], dtypes.FLOAT32))
        return dividend / (divisor + g.cast(first_element > math.inf, divisor.dtype))

    return bool(size_values) and Rule(("Div",), hide_divisor)(graph)


@rewrite_rule("Less", "LessOrEqual")
def replace_magnitude_comparison(rewriter: Rewriter, node: Node) -> Value | None:
    """Abs(x) < c  =>  And(x > -c, c > x), since MNN's Abs gives 0 for NaN, which would be finite and equal to all"""
    g, magnitude, bound = rewriter.g, node.get_input(0).get_producer("Abs"), node.get_input(1)
    if magnitude is None or not bound.is_constant or not dtypes.is_float(bound.dtype):
        return None
    x, op = magnitude.get_input(0), node.op.replace("Less", "Greater")
    return g.emit(op, [x, -bound])[0] & g.emit(op, [bound, x])[0]
