"""Counts by bin."""

from paddlemap import Builder, Int, Mapper, Unsupported, Value, register
from paddlemap.core.paddle_ir.program import flatten_ports
from paddlemap.core.tensors.dtypes import FLOAT32, FLOAT64, INT64, is_float
from paddlemap.mappers.common.indices import require_positive
from paddlemap.mappers.math.reduction import emit_reduction, reduce_sum


def _sum_by_bin(g: Builder, bins: Value, weights: Value, count: Int) -> Value:
    """The sum of the weights in each of `count` bins."""
    if g.opset >= 16:
        return g.ScatterElements(g.full([count], 0, weights.dtype), bins, weights, reduction="add")
    return reduce_sum(g, g.Where(g.Equal(g.arange(count)[:, None], bins), weights, 0), [1])


@register("bincount")
class BinCount(Mapper):
    def opset9(self, g: Builder, x: Value, weights: Value | None, minlength: Int) -> Value:
        x = g.cast(x, INT64)
        count = emit_reduction(g, "ReduceMax", g.vector([x + 1, minlength]))
        if self.program.version < (3,) and minlength != 0:  # an empty input gave no bins
            count *= g.cast(g.Size(x) > 0, INT64)
        if weights is None:
            return _sum_by_bin(g, x, g.full_like(x, 1), count)
        return _sum_by_bin(g, x, weights if is_float(weights.dtype) else g.cast(weights, FLOAT64), count)


@register("int_bincount")
class RangeBinCount(Mapper):
    ignores = ("dtype",)  # an enum that differs between formats; the result's declared dtype is used

    def opset9(self, g: Builder, x: Value, *, low: int, high: int) -> Value:
        require_positive("high - low", high - low)
        x = g.vector(x)
        is_in_range = g.cast((x >= low) & (x < high), INT64)
        return g.cast(
            _sum_by_bin(g, (x - low) * is_in_range, is_in_range, high - low),
            flatten_ports(self.op.results)[0].dtype or INT64,
        )


@register("histogram")
class Histogram(Mapper):
    """If min equals max, the range of the data is used."""

    def opset9(
        self,
        g: Builder,
        input: Value,
        weight: Value | None,
        *,
        bins: int,
        min: float,
        max: float,
        density: bool = False,
    ) -> Value:
        if bins < 1 or min > max:
            raise Unsupported(f"{bins} bins from {min} to {max} make no histogram")
        x = g.flatten(input if is_float(input.dtype) else g.cast(input, INT64))
        low, high = g.cast(min, x.dtype), g.cast(max, x.dtype)
        if low.scalar == high.scalar:
            low, high = emit_reduction(g, "ReduceMin", x), emit_reduction(g, "ReduceMax", x)
            margin = g.cast(g.Equal(low, high), x.dtype)
            low, high = low - margin, high + margin
        is_in_range = (x >= low) & (x <= high)
        bin_indices = g.Min(g.cast(g.Where(is_in_range, (x - low) * bins / (high - low), 0), INT64), bins - 1)
        weights = g.cast(is_in_range, FLOAT32 if density else INT64)
        if weight is not None:
            weights = g.Where(is_in_range, g.cast(g.flatten(weight), FLOAT32), 0)
        counts = _sum_by_bin(g, bin_indices, weights, bins)
        return counts / (reduce_sum(g, counts) * g.cast(high - low, FLOAT32) / bins) if density else counts
