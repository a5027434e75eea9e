"""Prevent ONNX Runtime from quantizing a weight that the model keeps in floating point."""

from __future__ import annotations

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors import dtypes

# ONNX Runtime propagates quantization through these, or fuses them into their consumer.
TRANSPARENT_OPS = ("Flatten", "MaxPool", "Pad", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
WEIGHTED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")  # a MatMul with a bias is fused into a Gemm


@rewrite_rule(*WEIGHTED_OPS)
def prevent_runtime_weight_quantization(rewriter: Rewriter, node: Node) -> Value | None:
    """Conv(DequantizeLinear(x), w)  =>  Conv(-DequantizeLinear(x), -w), whose float weight the runtime keeps

    The optimizer WeightBiasQuantization rounds `w` to 8 bits if it sees the DequantizeLinear. Negation is exact.
    """
    x, weight, *other_inputs = node.inputs
    assert x is not None and weight is not None
    source = x
    while producer := source.get_producer(*TRANSPARENT_OPS):
        source = producer.get_input(0)
    dequantizer = source.get_producer("DequantizeLinear")
    if dequantizer is None or dequantizer.get_input(0).is_constant:
        return None
    if not weight.is_constant or weight.dtype != dtypes.FLOAT32:
        return None
    negated_weight = -weight
    return rewriter.g.emit(node.op, [rewriter.g.Neg(x), negated_weight, *other_inputs], node.attrs)[0]
