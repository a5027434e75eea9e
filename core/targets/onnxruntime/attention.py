"""Transformer layers in the forms that ONNX Runtime runs fastest."""

from __future__ import annotations

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.ops.inference import Type
from paddlemap.core.passes.general.elementwise import get_commutative_operand_pairs
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors import dimensions, dtypes


def _strip_scale(rewriter: Rewriter, value: Value) -> tuple[Value, float]:
    if node := rewriter.get_single_use_producer(value, "Mul", "Div"):
        for x, factor in get_commutative_operand_pairs(node)[: 2 if node.op == "Mul" else 1]:
            if factor.scalar and x.shape == value.shape:
                return x, factor.scalar if node.op == "Mul" else 1 / factor.scalar
    return value, 1.0


def _merge_heads(g: Builder, x: Value) -> Value:
    """[batch, heads, length, size] to [batch, length, heads * size]; the builder undoes the model's own split."""
    return g.Reshape(g.transpose(x, (0, 2, 1, 3)), [0, 0, x.known_size(1) * x.known_size(3)])


@rewrite_rule("MatMul", reassociates=True, tunable=True)
def fuse_attention(rewriter: Rewriter, node: Node) -> Value | None:
    """Softmax(q @ k * scale + mask) @ v  =>  MultiHeadAttention(q, k, v, mask)"""
    g, softmax, v = rewriter.g, rewriter.get_single_use_producer(node.get_input(0), "Softmax"), node.get_input(1)
    if softmax is None or v.dtype != dtypes.FLOAT32 or softmax.attrs.get("axis", -1) not in (-1, 3):
        return None
    mask_add = rewriter.get_single_use_producer(softmax.get_input(0), "Add")
    operand_pairs = get_commutative_operand_pairs(mask_add) if mask_add else [(softmax.get_input(0), None)]
    scores_and_mask = next(
        (
            pair
            for pair in operand_pairs
            if rewriter.get_single_use_producer(_strip_scale(rewriter, pair[0])[0], "MatMul")
        ),
        None,
    )
    if scores_and_mask is None:
        return None
    (scores, scale), mask = _strip_scale(rewriter, scores_and_mask[0]), scores_and_mask[1]
    assert scores.node is not None
    (q, q_scale), (k, k_scale) = (_strip_scale(rewriter, value) for value in scores.node.operands)
    shapes = [value.shape or () for value in (q, k, v)]
    if any(len(shape) != 4 or shape[:2] != q.dims[:2] for shape in shapes):
        return None
    # A mask can add keys only to scores that the second MatMul then rejects, so the last axis need not be compared.
    if softmax.output.shape is None or softmax.output.rank != 4 or scores.dims[1:3] != softmax.output.dims[1:3]:
        return None
    if not dimensions.get_static_shape((q.dims[1], q.dims[3], k.dims[2], v.dims[3])) or (
        mask is not None and mask.shape is None
    ):
        return None
    head_count, (batch, _, length, _) = q.known_size(1), softmax.output.dims
    if mask is not None and batch != q.dims[0]:  # the mask may broadcast the batch axis
        q, k, v = (g.expand(x, [g.size(mask, 0), 1, 1, 1]) for x in (q, k, v))
    if mask is not None:
        mask = g.expand(mask, [1, 1, g.size(q, 2), g.size(k, 3)])
    inputs = [*(_merge_heads(g, x) for x in (q, g.swap_axes(k, 2, 3), v)), None, None, mask]
    output_type = Type(v.dtype, (batch, length, head_count * v.known_size(3)))
    attrs = {"num_heads": head_count, "scale": float(scale * q_scale * k_scale)}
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
