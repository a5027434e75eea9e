"""The layers of language models in the forms that ONNX Runtime runs fastest."""

from __future__ import annotations

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.ops.inference import Type
from paddlemap.core.passes.general.attention_matching import match_heads
from paddlemap.core.passes.general.rms_norm_matching import match_rms_norm
from paddlemap.core.passes.general.rotary_matching import match_rotary
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule


@rewrite_rule("MatMul", reassociates=True, tunable=True)
def share_grouped_heads(rewriter: Rewriter, node: Node) -> Value | None:
    """q @ repeat(k)  =>  Reshape(Reshape(q) @ k), where the queries of a group are rows of one matrix

    GroupQueryAttention would not be exact: it implies a causal mask, and a padding that follows from sequence lengths.
    """
    g, (x, repeated) = rewriter.g, node.operands
    if any(len(operand.shape or ()) != 4 for operand in node.operands) or x.dims[1] != repeated.dims[1]:
        return None
    if (heads := match_heads(repeated)).group_size == 1:
        return None
    head_count = x.known_size(1)
    product = g.MatMul(g.Reshape(x, [0, head_count // heads.group_size, -1, 0]), heads.emit_unrepeated(g))
    return g.Reshape(product, [0, head_count, -1, 0])


@rewrite_rule("Mul", "Div", reassociates=True, tunable=True)
def canonicalize_rms_normalization(rewriter: Rewriter, node: Node) -> dict[Value, Value] | None:
    """Write RMS normalization with Pow and Div, which the runtime fuses into SimplifiedLayerNormalization."""
    g, norm = rewriter.g, match_rms_norm(rewriter, node)
    if norm is None or norm.weight is None or g.opset >= 23:
        return None
    power = Node("Pow", [norm.x, g.const(2, norm.x.dtype)], {}, g.layer)  # the builder would simplify it to a Mul
    mean_square = g.ReduceMean(g.append_node(power, [Type(norm.x.dtype, norm.x.shape)])[0], [-1])
    return {norm.result: norm.x / g.Sqrt(mean_square + norm.epsilon) * norm.weight}


@rewrite_rule("Add", reassociates=True, tunable=True)
def fuse_runtime_rotary_embedding(rewriter: Rewriter, node: Node) -> Value | None:
    """x * cos + rotate(x) * sin  =>  com.microsoft.RotaryEmbedding(x, positions, cos, sin)"""
    g, rotary = rewriter.g, match_rotary(node)
    if rotary is None or node.output.shape != rotary.x.shape:  # expanding `x` would cost what the fusion saves
        return None
    x, cos, sin = rotary.emit_operands(g)
    batch, length, size = g.sizes(cos)
    positions = g.reshape(g.arange(batch * length), [batch, length])
    # The kernel needs at least `length` rows, also for an empty batch.
    tables = [g.Pad(g.reshape(table, [-1, size]), g.vector([0, 0, length, 0])) for table in (cos, sin)]
    attrs = {"interleaved": int(rotary.is_interleaved)}
    (result,) = g.custom("RotaryEmbedding", [x, positions, *tables], attrs, domain="com.microsoft", types=[x])
    return rotary.restore_shape(g, result)
