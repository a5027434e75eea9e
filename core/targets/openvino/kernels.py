"""Avoid the kernels and fusions of OpenVINO's CPU plugin that compute other results than ONNX defines."""

from __future__ import annotations

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, Rule, rewrite_rule
from paddlemap.core.targets.conditions import get_input_rank
from paddlemap.core.tensors.dimensions import get_static_shape
from paddlemap.core.tensors.dtypes import INT64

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


@rewrite_rule("Conv")
def widen_narrow_3d_conv(rewriter: Rewriter, node: Node) -> Value | None:
    """A 3-D Conv  =>  one with another output column, since OpenVINO's is incorrect for one with unequal strides"""
    g, (x, weight, *bias), attrs = rewriter.g, node.operands, node.attrs
    kernel, strides = (get_static_shape(weight.shape) or ())[2:], attrs.get("strides", [1] * 3)
    if len(kernel) != 3 or not node.output.shape or kernel[2] == 1 or strides[2] in (1, strides[1]):
        return None
    if isinstance(width := node.output.shape[4], int) and width > 1:
        return None
    pads = list(attrs.get("pads", [0] * 6))
    if "SAME" in (auto_pad := attrs.get("auto_pad", "NOTSET")):
        totals = [
            g.Max(g.cast((size - 1) * dilation - (g.size(x, 2 + axis) - 1) % strides[axis], INT64), 0)
            for axis, (size, dilation) in enumerate(zip(kernel, attrs.get("dilations", [1] * 3)))
        ]
        smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
        before, after = (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)
        x = g.Pad(x, g.vector([0, 0, *before, 0, 0, *after]))
    pads[5] += strides[2]
    return g.emit(node.op, [x, weight, *bias], attrs | {"auto_pad": None, "pads": pads})[0][..., :-1]


@rewrite_rule("Greater", "GreaterOrEqual")
def replace_greater_with_less(rewriter: Rewriter, node: Node) -> Value | None:
    """Greater(a, b)  =>  Less(b, a), since with AVX-512 OpenVINO's Greater is true for NaN"""
    a, b = node.operands
    return rewriter.g.emit(node.op.replace("Greater", "Less"), [b, a])[0] if a.dtype.kind == "f" else None
