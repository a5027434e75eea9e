"""Prevent ONNX Runtime from fusing quantized weights into kernels that compute other results."""

from __future__ import annotations

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.ops.inference import Type
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors import dtypes

_MAX_SAFE_WEIGHT = 64  # two products with a uint8 then fit in int16


@graph_pass
def avoid_int8_matmul_saturation(graph: Graph, g: Builder) -> None:
    """Store int8 weights so that integer kernels cannot saturate.

    Only for a Paddle model: an ONNX file's quantization is its author's choice.
    """
    if graph.origin is None:
        _rewrite_weight(graph)


@rewrite_rule("DequantizeLinear")
def _rewrite_weight(rewriter: Rewriter, node: Node) -> Value | None:
    """Rewrite DequantizeLinear(int8 w, scale, 0) where it feeds a Conv or a matmul. The weight stays 8-bit."""
    weight, scale, zero_point = node.get_input(0), node.get_input(1), node.get_optional_input(2)
    if (
        weight.dtype != dtypes.INT8
        or not weight.is_constant
        or zero_point is None
        or set(zero_point.ints or [1]) != {0}
    ):
        return None
    consumers = [
        user
        for user in rewriter.get_consumers(node.output)
        if isinstance(user, Node) and user.op in ("Conv", "Gemm", "MatMul")
    ]
    if any(_is_quantized(consumer.get_input(0)) for consumer in consumers):
        can_saturate = (np.abs(np.asarray(weight.const, np.int16)) > _MAX_SAFE_WEIGHT).any()
        return _convert_to_uint8(rewriter, node) if can_saturate else None
    if weight.rank == 2 and consumers and scale.rank <= 1:
        return _dequantize_with_cast(rewriter, node)
    return None


def _is_quantized(x: Value) -> bool:
    """ONNX Runtime propagates quantization through data movement operators."""
    while node := x.get_producer("Flatten", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"):
        x = node.get_input(0)
    return x.get_producer("DequantizeLinear") is not None


def _convert_to_uint8(rewriter: Rewriter, node: Node) -> Value:
    """DequantizeLinear(uint8 w + 128, scale, 128).

    Two quantised operands are multiplied as integers. On x86 processors without VNNI, pairs of uint8 * int8
    products are added in 16 bits, which saturate; uint8 * uint8 is exact.
    """
    g, (weight, scale, zero_point) = rewriter.g, node.operands
    shifted_weight, shifted_zero_point = (
        g.cast(g.cast(value, dtypes.INT32) + 128, dtypes.UINT8) for value in (weight, zero_point)
    )
    shifted_weight.name = weight.name
    return g.emit(node.op, [shifted_weight, scale, shifted_zero_point], node.attrs)[0]


def _dequantize_with_cast(rewriter: Rewriter, node: Node) -> Value:
    """Cast(w) * scale. A float operand would otherwise be rounded to int8 as well, for MatMulNBits."""
    g, (weight, scale, _) = rewriter.g, node.operands
    cast = Node("Cast", [weight], {"to": dtypes.to_onnx(scale.dtype)}, node.layer)
    (float_weight,) = g.append_node(cast, [Type(scale.dtype, weight.shape)])  # appended, as the builder would fold it
    return float_weight * (
        scale[:, None] if scale.rank and weight.normalize_axis(node.attrs.get("axis", 1)) == 0 else scale
    )
