"""Rotary position embeddings, which only GPU builds run."""

from paddlemap import Builder, Mapper, Unsupported, Value, Values, register
from paddlemap.mappers.common.operands import upcast_to_float32

_MAX_FEATURES = 1 << 14


def _count_rotated_features(x: Value, table: Value | None) -> int:
    """How many features of each head are rotated: as many as the table has columns."""
    count = (x if table is None else table).known_size(-1)
    if x.rank != 4 or count % 2 or not 0 < count <= min(x.known_size(-1), _MAX_FEATURES):
        raise Unsupported(f"{count} features of each head of {x} cannot be rotated in pairs")
    return count


@register("fused_partial_rope")
class PartialRotaryEmbedding(Mapper):
    """Rotates adjacent pairs of the last features. The output has all first elements, then all second elements."""

    limits = f"up to {_MAX_FEATURES} rotated features"

    def opset7(self, g: Builder, x: Value, cos: Value, sin: Value) -> Value:
        size = x.known_size(-1)
        first_rotated = size - _count_rotated_features(x, cos)
        even, odd = (g.Gather(x, list(range(start, size, 2)), axis=3) for start in (first_rotated, first_rotated + 1))
        rotated = g.concat([even, odd], 3) * cos + g.concat([-odd, even], 3) * sin
        return g.concat([x[..., :first_rotated], rotated], 3) if first_rotated else rotated


@register("fused_rotary_position_embedding")
class RotaryEmbedding(Mapper):
    """Paddle's "neox" style pairs adjacent features, its other style the halves. Extra features are copied."""

    limits = PartialRotaryEmbedding.limits

    def opset7(
        self,
        g: Builder,
        q: Value,
        k: Value | None,
        v: Value | None,
        sin: Value | None,
        cos: Value | None,
        position_ids: Value | None,
        *,
        use_neox_rotary_style: bool,
        time_major: bool = False,
        rotary_emb_base: float = 10000.0,
    ) -> Values:
        size, dtype = _count_rotated_features(q, None if cos is None else sin), upcast_to_float32(g, q).dtype
        positions = g.arange(g.size(q, 0 if time_major else 1))[None] if position_ids is None else position_ids
        positions = g.unsqueeze(g.transpose(positions, [1, 0]) if time_major else positions, [2])
        if sin is None or cos is None:
            if not rotary_emb_base > 0:
                raise Unsupported(f"rotary_emb_base should be positive, not {rotary_emb_base}")
            frequencies = g.const([rotary_emb_base ** (-(i - i % 2) / size) for i in range(size)], dtype)
            angles = g.cast(positions, dtype)[..., None] * frequencies
            sines, cosines = g.Sin(angles), g.Cos(angles)
        else:
            sines, cosines = (g.cast(g.Gather(g.reshape(table, [-1, size]), positions), dtype) for table in (sin, cos))
        pair_indices = [i ^ 1 if use_neox_rotary_style else (i + size // 2) % size for i in range(size)]
        sines = sines * g.const([-1 if pair_index > i else 1 for i, pair_index in enumerate(pair_indices)], dtype)

        def rotate_features(x: Value) -> Value:
            rotates_all = size == q.known_size(-1)
            features = g.cast(x if rotates_all else x[..., :size], dtype)
            rotated_features = g.cast(features * cosines + g.Gather(features, pair_indices, axis=3) * sines, x.dtype)
            return rotated_features if rotates_all else g.concat([rotated_features, x[..., size:]], 3)

        return [None if x is None else rotate_features(x) for x in (q, k, v)]
