"""Transformer layers in the forms that ONNX Runtime runs fastest."""

from __future__ import annotations

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.ops.inference import Type
from paddlemap.core.passes.general.attention_matching import match_attention
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors import dimensions, dtypes


def _merge_heads(g: Builder, x: Value) -> Value:
    """[batch, heads, length, size] to [batch, length, heads * size]; the builder undoes the model's own split."""
    return g.Reshape(g.transpose(x, (0, 2, 1, 3)), [0, 0, x.known_size(1) * x.known_size(3)])


@rewrite_rule("MatMul", reassociates=True, tunable=True)
def fuse_attention(rewriter: Rewriter, node: Node) -> Value | None:
    """Softmax(q @ k * scale + mask) @ v  =>  MultiHeadAttention(q, k, v, mask)"""
    g, attention = rewriter.g, match_attention(rewriter, node)
    if attention is None or any(mask.op == "Where" for mask, _ in attention.masks):
        return None
    (q, k, v), scores, probabilities = attention[:3], attention.scores, attention.probabilities
    # A mask can add keys only to scores that the second MatMul then rejects, so the last axis need not be compared.
    if any(x.dims[:2] != q.dims[:2] for x in (k, v)) or scores.dims[1:3] != probabilities.dims[1:3]:
        return None
    if not dimensions.get_static_shape((q.dims[1], q.dims[3], k.dims[2], v.dims[3])):
        return None
    head_count, (batch, _, length, _), mask = q.known_size(1), probabilities.dims, attention.emit_mask(g)
    if mask is not None and batch != q.dims[0]:  # the mask may broadcast the batch axis
        q, k, v = (g.expand(x, [g.size(mask, 0), 1, 1, 1]) for x in (q, k, v))
    if mask is not None:
        mask = g.expand(mask, [1, 1, g.size(q, 2), g.size(k, 3)])
    inputs = [*(_merge_heads(g, x) for x in (q, g.swap_axes(k, 2, 3), v)), None, None, mask]
    output_type = Type(v.dtype, (batch, length, head_count * v.known_size(3)))
    attrs = {"num_heads": head_count, "scale": attention.scale}
    (attention_output,) = g.custom(
        "MultiHeadAttention",
        inputs if mask is not None else inputs[:3],
        attrs,
        domain="com.microsoft",
        types=[output_type],
    )
    return g.transpose(g.Reshape(attention_output, [0, 0, head_count, v.known_size(3)]), (0, 2, 1, 3))


@rewrite_rule("Add", tunable=True)
def prevent_skip_layer_norm_fusion(rewriter: Rewriter, node: Node) -> Value | None:
    """Norm(a + b)  =>  Norm(Sum(a, b)), since the runtime's fused SkipLayerNormalization is slower than the two."""
    consumer, (a, b) = rewriter.get_only_consumer(node.output), node.operands
    is_residual = consumer is not None and consumer.op == "LayerNormalization" and not (a.is_constant or b.is_constant)
    return rewriter.g.Sum(a, b) if is_residual and a.dtype == dtypes.FLOAT32 else None
