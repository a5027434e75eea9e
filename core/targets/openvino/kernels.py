"""Avoid the kernels and fusions of OpenVINO's CPU plugin that compute other results than ONNX defines."""

from __future__ import annotations

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, Rule, rewrite_rule
from paddlemap.core.targets.conditions import get_input_rank

_MAX_CONCAT_INPUTS = 64
_FLOAT32 = np.finfo(np.float32)


@rewrite_rule("NonMaxSuppression")
def raise_iou_threshold(rewriter: Rewriter, node: Node) -> Value:
    """NonMaxSuppression(threshold)  =>  the next float32, since OpenVINO also suppresses an IoU that equals it"""
    g, inputs = rewriter.g, [node.get_optional_input(index) for index in range(5)]
    threshold = g.const(0.0, _FLOAT32.dtype) if inputs[3] is None else inputs[3]
    inputs[3] = g.Min(threshold * float(1 + _FLOAT32.eps) + float(_FLOAT32.tiny), 1)
    return g.emit(node.op, inputs, node.attrs)[0]


@rewrite_rule("PRelu")
def decompose_prelu_after_matmul(rewriter: Rewriter, node: Node) -> Value | None:
    """PRelu(MatMul(x), slope)  =>  Where, since OpenVINO fuses it as if the slope varied along the last axis"""
    x, slope = source, _ = node.operands
    while producer := source.get_producer("Add", "BatchNormalization", "Div", "Mul", "Sub"):
        source = next((value for value in producer.operands if not value.is_constant), producer.get_input(0))
    if slope.scalar is not None or len(x.shape or ()) == 2 or not source.get_producer("MatMul"):
        return None
    return rewriter.g.Where(x > 0, x, x * slope)


@rewrite_rule("Tile")
def replace_multi_axis_tile(rewriter: Rewriter, node: Node) -> Value | None:
    """Tile along several axes  =>  a Concat for each, since OpenVINO can misread the layout of its input"""
    x, repeats = node.get_input(0), node.get_input(1).ints or []
    axes = [axis for axis, count in enumerate(repeats) if count != 1]
    if len(axes) < 2 or not all(0 < count <= _MAX_CONCAT_INPUTS for count in repeats):
        return None
    for axis in axes:
        x = rewriter.g.concat([x] * repeats[axis], axis)
    return x


@rewrite_rule("Gather")
def remove_unit_gather(rewriter: Rewriter, node: Node) -> Value | None:
    """Gather(Unsqueeze(x), [0]) along the new axis  =>  Unsqueeze(x), since OpenVINO removes that axis too"""
    x, indices = node.operands
    is_unit_axis = x.get_producer("Unsqueeze") and x.shape and x.shape[node.attrs.get("axis", 0)] == 1
    return x if is_unit_axis and indices.is_constant and indices.shape == (1,) else None


@graph_pass
def flatten_transpose_before_3d_conv(graph: Graph, g: Builder) -> bool:
    """Transpose(NHWC to NCHW)  =>  one of rank 3, since OpenVINO drops it before a reshape and a Conv of rank 5"""

    def flatten_transpose(rewriter: Rewriter, node: Node) -> Value | None:
        if tuple(node.attrs.get("perm", ())) != (0, 3, 1, 2):
            return None
        batch_size, height, width, channel_count = g.sizes(x := node.get_input(0))
        rows = g.transpose(g.reshape(x, [batch_size, height * width, channel_count]), [0, 2, 1])
        return g.reshape(rows, [batch_size, channel_count, height, width])

    has_3d_conv = any(node.op.startswith("Conv") and get_input_rank(node) == 5 for node in graph.walk())
    return has_3d_conv and Rule(("Transpose",), flatten_transpose)(graph)


@rewrite_rule("Greater", "GreaterOrEqual")
def replace_greater_with_less(rewriter: Rewriter, node: Node) -> Value | None:
    """Greater(a, b)  =>  Less(b, a), since with AVX-512 OpenVINO's Greater is true for NaN"""
    a, b = node.operands
    return rewriter.g.emit(node.op.replace("Greater", "Less"), [b, a])[0] if a.dtype.kind == "f" else None
