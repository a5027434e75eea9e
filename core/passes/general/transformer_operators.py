"""Write the transformer operators that ONNX has from opset 23."""

from __future__ import annotations

import math

import numpy as np

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.general.attention_matching import Heads, match_attention, match_heads
from paddlemap.core.passes.general.rms_norm_matching import match_rms_norm
from paddlemap.core.passes.general.rotary_matching import match_rotary
from paddlemap.core.passes.infrastructure.manager import PassList
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule

_MAX_CACHE_USERS = 32
_MIN_FLOAT = float(np.finfo(np.float32).min)


@rewrite_rule("Mul", "Div", reassociates=True)
def fuse_rms_normalization(rewriter: Rewriter, node: Node) -> dict[Value, Value] | None:
    """x / Sqrt(ReduceMean(x * x) + epsilon) * weight  =>  RMSNormalization(x, weight)"""
    if not (norm := match_rms_norm(rewriter, node)):
        return None
    weight = np.ones(norm.x.known_size(-1), np.float32) if norm.weight is None else norm.weight
    return {norm.result: rewriter.g.RMSNormalization(norm.x, weight, epsilon=norm.epsilon)}


@rewrite_rule("Add", reassociates=True)
def fuse_rotary_embedding(rewriter: Rewriter, node: Node) -> Value | None:
    """x * cos + rotate(x) * sin  =>  RotaryEmbedding(x, cos, sin)"""
    if not (rotary := match_rotary(node)):
        return None
    g = rewriter.g
    x, cos, sin = rotary.emit_operands(g)
    head_count = rotary.x.known_size(rotary.head_axis)
    result = g.RotaryEmbedding(x, cos, sin, interleaved=int(rotary.is_interleaved), num_heads=head_count)
    return rotary.restore_shape(g, result)


@rewrite_rule("MatMul", reassociates=True)
def fuse_standard_attention(rewriter: Rewriter, node: Node) -> dict[Value, Value] | None:
    """Softmax(q @ k * scale + mask) @ v  =>  Attention(q, k, v, mask), with grouped queries and caches"""
    g, attention = rewriter.g, match_attention(rewriter, node)
    if attention is None or not 0 < attention.scale < math.inf:  # the operator takes the root of the scale
        return None
    query, head_count = attention.query, attention.query.dims[1]
    operands = (attention.key, attention.value, attention.probabilities)
    if not isinstance(head_count, int) or any(operand.dims[1] != head_count for operand in operands):
        return None
    keys, values = match_heads(attention.key), match_heads(attention.value)
    if keys.group_size != values.group_size:
        keys, values = Heads(attention.key, (0, 1, 2, 3), 1), Heads(attention.value, (0, 1, 2, 3), 1)
    mask, presents, pasts = attention.emit_mask(g), list[Value](), list[Value]()
    key_cache = _match_cache(rewriter, attention.key, keys) if keys.perm == (0, 1, 3, 2) else None
    value_cache = _match_cache(rewriter, attention.value, values) if values.perm == (0, 1, 2, 3) else None
    batch_sizes = {tensor.dims[0] for tensor in (query, *operands)}
    # A dynamic batch size is taken to be that of the caches. The operator reports another one as an error.
    has_one_batch_size = len(batch_sizes) == 1 or not any(isinstance(size, int) for size in batch_sizes)
    if has_one_batch_size and key_cache and value_cache and _have_equal_lengths(key_cache, value_cache):
        (past_key, key), (past_value, value) = key_cache.operands, value_cache.operands
        presents, pasts = [key_cache.output, value_cache.output], [past_key, past_value]
        key_count = g.size(past_key, 2) + g.size(key, 2)
    else:
        key, value = keys.emit_unrepeated(g, swaps_last_axes=True), values.emit_unrepeated(g)
        key_count = g.size(key, 2)
    if mask is not None:
        # ONNX Runtime returns zeros for a row that has only the lowest float, where Softmax is uniform.
        mask = g.Where(g.Equal(mask, _MIN_FLOAT), _MIN_FLOAT * (1 - 2**-23), mask)
        mask = g.expand(mask, [1, 1, g.size(query, 2), key_count])
        if attention.probabilities.dims[2] != query.dims[2]:
            query = g.expand(query, [1, 1, g.size(mask, 2), 1])
    if len(batch_sizes) > 1 and not pasts:  # unlike MatMul and Add, the operator broadcasts only its mask
        for other in [key, value] if mask is None else [key, value, mask]:
            query = g.expand(query, [g.size(other, 0), 1, 1, 1])
        key, value = (g.expand(tensor, [g.size(query, 0), 1, 1, 1]) for tensor in (key, value))
    outputs = g.emit("Attention", [query, key, value, mask, *pasts], {"scale": attention.scale}, 1 + len(presents))
    return dict(zip([node.output, *presents], outputs))


def _have_equal_lengths(key_cache: Node, value_cache: Node) -> bool:
    return key_cache.get_input(1).dims[2] == value_cache.get_input(1).dims[2]


def _match_cache(rewriter: Rewriter, operand: Value, heads: Heads) -> Node | None:
    """Return the Concat(past, new) of `heads`, if only `operand` and graph outputs use it."""
    concat = heads.source.get_producer("Concat")
    if concat is None or concat.attrs["axis"] != 2 or [len(part.shape or ()) for part in concat.operands] != [4, 4]:
        return None
    if not rewriter.is_single_use(operand) and operand is not concat.output:
        return None
    users = [user for user in rewriter.get_consumers(concat.output) if isinstance(user, Node)]
    if operand is concat.output:
        return concat if len(users) == 1 else None
    for user in users:  # grows, through the nodes that repeat the heads and compute their shape
        for value in user.outputs:
            consumers = [] if value is operand else rewriter.get_consumers(value)
            users += [consumer for consumer in consumers if isinstance(consumer, Node)]
            if len(users) > _MAX_CACHE_USERS or not all(isinstance(consumer, Node) for consumer in consumers):
                return None
    return concat


TRANSFORMER_FUSIONS: PassList = [(fuse_rms_normalization, fuse_rotary_embedding, fuse_standard_attention)]
