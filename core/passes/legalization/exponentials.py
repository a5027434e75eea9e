"""Softmax and its relatives for kernels that overflow, since they do not subtract the maximum or take Log of 0."""

from __future__ import annotations

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule

_MAX_SHIFT = 3e38  # finite, so that an infinite maximum does not give NaN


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
