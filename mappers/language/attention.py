"""Attention kernels of GPU builds, decomposed into standard operators."""

import math

from paddlemap import Builder, Int, Mapper, Unsupported, Value, Values, register
from paddlemap.core.paddle_ir.program import Program
from paddlemap.core.tensors import dtypes
from paddlemap.mappers.common.indices import require_length
from paddlemap.mappers.common.operands import lookup_option
from paddlemap.mappers.common.windows import emit_int_max, emit_int_min
from paddlemap.mappers.math.reduction import reduce_any
from paddlemap.mappers.nn.dropout import apply_dropout
from paddlemap.mappers.tensor.shape import repeat_elements

_DROPOUT_ARGUMENTS = ("fixed_seed_offset", "rng_name", "return_softmax")


def transpose_heads(g: Builder, x: Value) -> Value:
    """Swaps the sequence and the heads."""
    return g.swap_axes(x, -3, -2)


def compute_attention_weights(
    g: Builder, q: Value, k: Value, scale: float | None = None, bias: Value | None = None, key_mask: Value | None = None
) -> Value:
    """`q` and `k` are [..., heads, sequence, size]. `key_mask` marks the keys that each query may attend to."""
    compute_dtype = dtypes.FLOAT64 if q.dtype == dtypes.FLOAT64 else dtypes.FLOAT32
    factor = g.cast(1 / g.Sqrt(g.cast(g.size(q, -1), compute_dtype)) if scale is None else scale, q.dtype)
    scores = g.MatMul(q * factor, g.swap_axes(_repeat_kv_heads(g, k, q), -1, -2))
    if bias is not None:
        scores = g.Where(bias, scores, -math.inf) if bias.dtype == dtypes.BOOL else scores + bias
    return g.Softmax(scores if key_mask is None else g.Where(key_mask, scores, -math.inf), axis=-1)


def _repeat_kv_heads(g: Builder, kv: Value, q: Value) -> Value:
    """Repeat key or value heads for grouped-query attention, where adjacent query heads share one."""
    heads, groups = g.size(q, -3), g.size(kv, -3)
    if isinstance(groups, int) and (not groups or (isinstance(heads, int) and heads % groups)):
        raise Unsupported(f"the heads of {q} cannot share those of {kv}")
    return repeat_elements(g, kv, heads // groups, kv.rank - 3)


def _compute_attention(
    g: Builder, q: Value, k: Value, v: Value, scale: float | None, bias: Value | None, key_mask: Value | None
) -> Value:
    return g.MatMul(compute_attention_weights(g, q, k, scale, bias, key_mask), _repeat_kv_heads(g, v, q))


def _create_causal_mask(g: Builder, queries: Int, keys: Int) -> Value:
    return g.arange(keys) <= g.arange(queries)[:, None]


def _check_inference(g: Builder, x: Value, rate: float, is_test: bool) -> None:
    apply_dropout(g, x, rate, "upscale_in_train", is_test)


def _emit_flash_attention(g: Builder, q: Value, k: Value, v: Value, mask: Value | None, causal: bool) -> Value:
    """A query whose keys are all masked gives zeros."""
    key_mask = _create_causal_mask(g, g.size(q, 1), g.size(k, 1)) if causal else None
    q, k, v = (transpose_heads(g, part) for part in (q, k, v))
    out = _compute_attention(g, q, k, v, None, mask, key_mask)
    if mask is not None:
        is_unmasked = mask if mask.dtype == dtypes.BOOL else mask > -math.inf
        out = g.Where(reduce_any(g, is_unmasked if key_mask is None else is_unmasked & key_mask, [-1], True), out, 0)
    return transpose_heads(g, out)


def _check_causal_lengths(program: Program, are_equal: bool) -> None:
    """Paddle 2 aligns the first query with the first key. From 3 on, some builds align the last ones."""
    if not are_equal and program.version >= (3,):
        raise Unsupported(
            "causal is set and the key and query lengths may differ, so the result depends on the build of "
            "FlashAttention; use a mask instead, or give keys and queries the same lengths"
        )


@register("flash_attn")
class FlashAttention(Mapper):
    limits = "inference mode only; if causal, as many keys as queries"
    ignores = _DROPOUT_ARGUMENTS

    def opset7(
        self,
        g: Builder,
        q: Value,
        k: Value,
        v: Value,
        attn_mask: Value | None,
        *,
        dropout: float,
        causal: bool,
        is_test: bool,
    ) -> Values:
        _check_inference(g, q, dropout, is_test)
        if causal:
            _check_causal_lengths(self.program, q.dims[q.normalize_axis(1)] == k.dims[k.normalize_axis(1)])
        return (_emit_flash_attention(g, q, k, v, attn_mask, causal),)


@register("flash_attn_qkvpacked")
class PackedFlashAttention(Mapper):
    """The third axis holds the groups of query heads, then the keys, then the values."""

    limits, ignores = "inference mode only", _DROPOUT_ARGUMENTS

    def opset7(
        self, g: Builder, qkv: Value, attn_mask: Value | None, *, dropout: float, causal: bool, is_test: bool
    ) -> Values:
        _check_inference(g, qkv, dropout, is_test)
        batch, length, parts, heads, size = require_length(5, g.sizes(qkv), "the shape of qkv")
        q = g.reshape(qkv[:, :, :-2], [batch, length, (parts - 2) * heads, size])
        return (_emit_flash_attention(g, q, qkv[:, :, -2], qkv[:, :, -1], attn_mask, causal),)


def _compute_sequence_bounds(g: Builder, bounds: Value, padded_rows: Int | None = None) -> list[Value]:
    """The first row of each sequence, and the row after its last."""
    starts, ends = g.vector(bounds)[:-1], g.vector(bounds)[1:]
    if padded_rows is None:
        return [starts, ends]
    count = emit_int_max(g, g.size(starts, 0), 1)
    padded_starts = g.arange(count) * (padded_rows // count)
    return [padded_starts, padded_starts + ends - starts]


def _emit_varlen_attention(
    g: Builder,
    q: Value,
    k: Value,
    v: Value,
    query_bounds: list[Value],
    key_bounds: list[Value],
    scale: float,
    causal: bool,
) -> Value:
    queries, keys = g.arange(g.size(q, 0))[:, None], g.arange(g.size(k, 0))
    sequence = g.ReduceSum(g.cast(queries >= query_bounds[0][1:], dtypes.INT64), [1])
    first_key, end, first_query, query_end = (g.Gather(rows, sequence) for rows in (*key_bounds, *query_bounds))
    if causal:
        end = emit_int_min(g, end, first_key + queries - first_query + 1)
    q, k, v = (transpose_heads(g, part) for part in (q, k, v))
    out = _compute_attention(g, q, k, v, scale, None, (keys >= first_key) & (keys < end))
    return transpose_heads(g, g.Where((end > first_key) & (queries < query_end), out, 0))


@register("flash_attn_unpadded")
class UnpaddedFlashAttention(Mapper):
    """The sequences are concatenated, and `cu_seqlens` holds their bounds."""

    limits = "inference mode only; no attn_mask; if causal, the same bounds for keys and queries"
    ignores = (*_DROPOUT_ARGUMENTS, "max_seqlen_q", "max_seqlen_k")

    def opset11(
        self,
        g: Builder,
        q: Value,
        k: Value,
        v: Value,
        cu_seqlens_q: Value,
        cu_seqlens_k: Value,
        *,
        scale: float,
        dropout: float,
        causal: bool,
        is_test: bool,
    ) -> Values:
        _check_inference(g, q, dropout, is_test)
        if causal:
            _check_causal_lengths(self.program, cu_seqlens_q is cu_seqlens_k)
        return (
            _emit_varlen_attention(
                g,
                q,
                k,
                v,
                _compute_sequence_bounds(g, cu_seqlens_q),
                _compute_sequence_bounds(g, cu_seqlens_k),
                scale,
                causal,
            ),
        )


@register("flash_attn_varlen_qkvpacked")
class PackedUnpaddedFlashAttention(Mapper):
    """With `varlen_padded`, each sequence takes up the same number of rows."""

    limits, ignores = "inference mode only; no attn_mask", UnpaddedFlashAttention.ignores

    def opset11(
        self,
        g: Builder,
        qkv: Value,
        cu_seqlens_q: Value,
        cu_seqlens_k: Value,
        *,
        scale: float,
        dropout: float,
        causal: bool,
        is_test: bool,
        varlen_padded: bool,
    ) -> Values:
        _check_inference(g, qkv, dropout, is_test)
        rows, parts, heads, size = require_length(4, g.sizes(qkv), "the shape of qkv")
        q = g.reshape(qkv[:, :-2], [rows, (parts - 2) * heads, size])
        queries, keys = (
            _compute_sequence_bounds(g, bounds, rows if varlen_padded else None)
            for bounds in (cu_seqlens_q, cu_seqlens_k)
        )
        return (_emit_varlen_attention(g, q, qkv[:, -2], qkv[:, -1], queries, keys, scale, causal),)


@register("memory_efficient_attention")
class MemoryEfficientAttention(Mapper):
    """The causal mask aligns the first query with the first key."""

    limits = "inference mode only; no block-diagonal masks"
    ignores = ("max_seqlen_q", "max_seqlen_k")

    def opset7(
        self,
        g: Builder,
        query: Value,
        key: Value,
        value: Value,
        bias: Value | None,
        *,
        causal: bool,
        dropout_p: float,
        scale: float,
        is_test: bool,
    ) -> Values:
        _check_inference(g, query, dropout_p, is_test)
        key_mask = _create_causal_mask(g, g.size(query, 1), g.size(key, 1)) if causal else None
        q, k, v = (transpose_heads(g, part) for part in (query, key, value))
        return (transpose_heads(g, _compute_attention(g, q, k, v, None if scale < 0 else scale, bias, key_mask)),)


@register("variable_length_memory_efficient_attention")
class VariableLengthAttention(Mapper):
    limits = "not causal; no prefix cache"

    def opset9(
        self,
        g: Builder,
        query: Value,
        key: Value,
        value: Value,
        seq_lens: Value,
        kv_seq_lens: Value,
        mask: Value | None,
        *,
        scale: float,
        causal: bool,
        pre_cache_length: int = 0,
    ) -> Value:
        if causal or pre_cache_length:
            raise Unsupported("causal and pre_cache_length are unsupported; pass a mask instead")
        queries, keys = g.size(query, 2), g.size(key, 2)
        key_mask = g.arange(keys) < g.vector(kv_seq_lens)[:, None, None, None]
        out = _compute_attention(
            g, query, key, value, scale, None if mask is None else mask[:, :, :queries, :keys], key_mask
        )
        return g.Where(g.arange(queries)[:, None] < g.vector(seq_lens)[:, None, None, None], out, 0)


@register("fused_dot_product_attention")
class CudnnAttention(Mapper):
    limits = "inference mode only; no padding masks"

    def opset7(
        self,
        g: Builder,
        q: Value,
        k: Value,
        v: Value,
        bias: Value | None,
        *,
        scaling_factor: float,
        dropout_probability: float,
        is_training: bool,
        mask_type_str: str,
        bias_type_str: str,
    ) -> Values:
        _check_inference(g, q, dropout_probability, not is_training)
        causal = lookup_option("mask_type", mask_type_str, {"none": False, "causal": True})
        bias = lookup_option("bias_type", bias_type_str, {"none": None, "post_scale_bias": bias})
        key_mask = _create_causal_mask(g, g.size(q, 1), g.size(k, 1)) if causal else None
        q, k, v = (transpose_heads(g, part) for part in (q, k, v))
        return (transpose_heads(g, _compute_attention(g, q, k, v, scaling_factor, bias, key_mask)),)


@register("fused_softmax_mask")
class MaskedSoftmax(Mapper):
    def opset7(self, g: Builder, x: Value, mask: Value) -> Value:
        return g.Softmax(x + g.cast(mask, x.dtype), axis=-1)


@register("fused_softmax_mask_upper_triangle")
class CausalSoftmax(Mapper):
    def opset9(self, g: Builder, x: Value | None, X: Value | None) -> Value:
        scores = X if x is None else x
        if scores is None:
            raise Unsupported("the model gives no x")
        return g.Softmax(
            g.Where(_create_causal_mask(g, g.size(scores, -2), g.size(scores, -1)), scores, -math.inf), axis=-1
        )
