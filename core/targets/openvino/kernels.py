"""Avoid the kernels and fusions of OpenVINO's CPU plugin that compute other results than ONNX defines."""

from __future__ import annotations

import numpy as np

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors.dimensions import get_static_shape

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
def split_dynamic_tile(rewriter: Rewriter, node: Node) -> Value | None:
    """Tile(dynamic x) along several axes  =>  one Tile for each, since OpenVINO can misread the layout of x"""
    x, repeats = node.get_input(0), node.get_input(1).ints or []
    axes = [axis for axis, count in enumerate(repeats) if count != 1]
    if len(axes) < 2 or get_static_shape(x.shape) is not None:
        return None
    for axis in axes:
        x = rewriter.g.Tile(x, [count if index == axis else 1 for index, count in enumerate(repeats)])
    return x
