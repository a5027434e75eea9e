"""Softmax and the other functions of Exp, for kernels that overflow or lose their small results."""

from __future__ import annotations

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule

_MAX_SHIFT = 3e38  # finite, so that an infinite maximum does not give NaN
_TANH_SERIES_LIMIT = 0.03  # below it, x - x**3 / 3 is within a float32 ULP of tanh(x)


@rewrite_rule("Tanh")
def refine_tanh_in_expm1(rewriter: Rewriter, node: Node) -> Value | None:
    """Tanh(x) * (Exp(y) + 1), which is expm1  =>  a series for Tanh near 0, where a kernel's error is absolute"""
    g, x, consumer = rewriter.g, node.get_input(0), rewriter.get_only_consumer(node.output)
    factor = consumer.get_input(1).get_producer("Add") if consumer and consumer.op == "Mul" else None
    if not (factor and factor.get_input(0).get_producer("Exp")):
        return None
    clipped_x = g.Clip(x, -_TANH_SERIES_LIMIT, _TANH_SERIES_LIMIT)
    return (g.Tanh(x) - g.Tanh(clipped_x)) + (clipped_x - clipped_x * clipped_x * clipped_x / 3)


@rewrite_rule("Softplus")
def avoid_softplus_overflow(rewriter: Rewriter, node: Node) -> Value:
    """Softplus(x)  =>  Relu(x) + Softplus(-Abs(x)), for a kernel that computes Log(1 + Exp(x))"""
    g, x = rewriter.g, node.get_input(0)
    return g.Relu(x) + g.Softplus(-g.Abs(x))


@rewrite_rule("Softmax")
def shift_inner_softmax(rewriter: Rewriter, node: Node) -> Value | None:
    """Softmax(x, an axis before the last)  =>  Softmax(x - ReduceMax(x))"""
    g, x, axis = rewriter.g, node.get_input(0), node.attrs.get("axis", -1)
    if axis == -1 or (x.shape is not None and axis == x.rank - 1):
        return None
    return g.Softmax(x - g.ReduceMax(x, [axis]), axis=axis)


@rewrite_rule("LogSoftmax")
def decompose_log_softmax(rewriter: Rewriter, node: Node) -> Value:
    """LogSoftmax(x)  =>  s - Log(ReduceSum(Exp(s))) with s = x - ReduceMax(x), for a kernel that is Log(Softmax(x))"""
    g, x, axes = rewriter.g, node.get_input(0), [node.attrs.get("axis", -1)]
    shifted = x - g.ReduceMax(x, axes)
    return -(g.Log(g.ReduceSum(g.Exp(shifted), axes)) - shifted)  # OpenCV would fuse the usual form again


@rewrite_rule("ReduceLogSumExp")
def decompose_log_sum_exp(rewriter: Rewriter, node: Node) -> Value | None:
    """ReduceLogSumExp(x)  =>  m + Log(ReduceSum(Exp(x - m))) with m = ReduceMax(x)"""
    g, x, axes = rewriter.g, node.get_input(0), node.get_optional_input(1)
    if node.attrs.get("noop_with_empty_axes") or x.dtype.kind != "f":
        return None
    shift = g.Clip(g.ReduceMax(x, axes), -_MAX_SHIFT, _MAX_SHIFT)
    result = shift + g.Log(g.ReduceSum(g.Exp(x - shift), axes))
    return result if node.attrs.get("keepdims", 1) else g.Squeeze(result, axes)
