"""Sorting and order statistics. Ties keep their input order, which is one of the orders that Paddle allows."""

import math

from paddlemap import Builder, DType, Int, Mapper, Value, Values, register
from paddlemap.core.tensors.dtypes import BOOL, INT32, INT64, is_float
from paddlemap.mappers.common.indices import fold_around_axis, shift_along_axis, unfold_around_axis
from paddlemap.mappers.common.operands import (
    cast_to_float,
    create_axis_indices,
    lookup_option,
    promote_types,
    resolve_axis,
)
from paddlemap.mappers.math.reduction import emit_reduction, reduce_any, reduce_sum
from paddlemap.mappers.math.scans import compute_prefix_scan, iterate_doubling

_NAN_ORDER_LIMIT = "NaN ranks highest in Paddle and in ONNX Runtime 1.32; ONNX does not require that of other runtimes"
_NAN_INDEX_LIMIT = (
    "Paddle specifies no index for a row with a NaN: its `max` returns the NaN, and its `argmax` skips it"
)


def _sort_along_axis(g: Builder, x: Value, axis: int, descending: bool = False) -> list[Value]:
    return g.TopK(x, g.size(x, axis), axis=axis, largest=descending, sorted=True)


@register("topk", "topk_v1")
class TopK(Mapper):
    """Results are always sorted, which is one of the orders that `sorted=False` allows."""

    ignores = ("sorted",)
    limits = _NAN_ORDER_LIMIT

    def opset7(self, g: Builder, x: Value, k: Value, *, axis: int = -1, largest: bool = True) -> Values:
        if x.shape == ():
            return x, g.const(0)
        values, indices = g.TopK(x, k, axis=axis, largest=largest, sorted=True)
        return values, g.as_index(indices)


@register("argsort")
class ArgSort(Mapper):
    ignores = ("stable",)
    limits = f"equal values keep their order, which Paddle's CPU kernel promises only with `stable`; {_NAN_ORDER_LIMIT}"

    def opset7(self, g: Builder, x: Value, *, axis: int, descending: bool = False) -> Values:
        if x.shape == ():
            return x, g.const(0)
        values, indices = _sort_along_axis(g, x, axis, descending)
        return values, g.as_index(indices)


@register("argmax", "argmin")
class ArgExtreme(Mapper):
    limits = _NAN_INDEX_LIMIT

    def opset7(
        self, g: Builder, x: Value, axis: Int, *, keepdims: bool = False, flatten: bool = False, dtype: DType | None
    ) -> Value:
        arg_reduce = g.ArgMax if self.op.name == "argmax" else g.ArgMin
        if flatten or x.shape == ():
            indices = g.reshape(arg_reduce(g.flatten(x), axis=0, keepdims=False), [1] * x.rank if keepdims else [])
        elif isinstance(axis, int):
            indices = arg_reduce(x, axis=axis, keepdims=keepdims)
        else:
            folded, offsets = fold_around_axis(g, x, axis)
            indices = unfold_around_axis(g, arg_reduce(folded, axis=1), x, offsets, keepdims)
        return g.as_index(indices) if dtype in (None, INT64) else g.cast(indices, INT32)


def _squeeze_results(g: Builder, values: Value, indices: Value, axis: int, keepdim: bool) -> Values:
    dropped_axes = [] if keepdim else [axis]
    return g.squeeze(values, dropped_axes), g.as_index(g.squeeze(indices, dropped_axes))


@register("max_with_index", "min_with_index")
class ExtremeWithIndex(Mapper):
    limits = _NAN_INDEX_LIMIT

    def opset7(self, g: Builder, x: Value, *, dim: int, keepdim: bool, flatten: bool) -> Values:
        kind = self.op.name[:3].capitalize()
        operand, axis = resolve_axis(g, x, dim, flatten)
        values, indices = (
            emit_reduction(g, f"Reduce{kind}", operand, [axis], True),
            g.emit(f"Arg{kind}", [operand], {"axis": axis})[0],
        )
        if operand.rank == x.rank:
            return _squeeze_results(g, values, indices, axis, keepdim)
        shape = [1] * x.rank if keepdim else []
        return g.reshape(values, shape), g.as_index(g.reshape(indices, shape))


@register("kthvalue")
class KthValue(Mapper):
    limits = _NAN_ORDER_LIMIT

    def opset11(self, g: Builder, x: Value, *, k: int, axis: int, keepdim: bool) -> Values:
        if x.shape == ():
            return x, g.const(0)
        values, indices = (g.Gather(v, [k - 1], axis=axis) for v in g.TopK(x, k, axis=axis, largest=False))
        return _squeeze_results(g, values, indices, axis, keepdim)


@register("mode")
class Mode(Mapper):
    """Returns the smallest most frequent value and its last index; Paddle may return another of its indices."""

    def opset11(self, g: Builder, x: Value, *, axis: int, keepdim: bool) -> Values:
        if x.shape == ():
            return x, g.const(0)
        axis = x.normalize_axis(axis)
        values, indices = _sort_along_axis(g, x, axis)
        previous_values, axis_indices = shift_along_axis(g, values, axis), create_axis_indices(g, x, axis)
        (run_start,) = compute_prefix_scan(
            g, lambda a, b: [g.Max(a, b)], axis, g.Where(g.Equal(values, previous_values), 0, axis_indices)
        )
        end = g.ArgMax(axis_indices - run_start, axis=axis)
        values, indices = (g.GatherElements(v, end, axis=axis) for v in (values, indices))
        return _squeeze_results(g, values, indices, axis, keepdim)


@register("median", "nanmedian")
class Median(Mapper):
    """For an even count, `mode` selects the mean of the two middle values or the lower one."""

    def opset11(self, g: Builder, x: Value, *, axis: list[int], keepdim: bool, mode: str = "avg") -> Values:
        is_averaged = lookup_option("mode", mode, {"avg": True, "min": False})
        axes = sorted({x.normalize_axis(a) for a in axis}) if axis and x.rank else list(range(x.rank))
        kept_axes, sizes = [a for a in range(x.rank) if a not in axes], g.sizes(x)
        row_length = math.prod([sizes[a] for a in axes])
        rows = g.reshape(g.transpose(x, kept_axes + axes), [*(sizes[a] for a in kept_axes), row_length])
        is_nan = g.IsNaN(rows) if is_float(x.dtype) else g.full_like(rows, False, BOOL)
        values, indices = _sort_along_axis(g, g.Where(is_nan, math.inf, rows) if is_float(x.dtype) else rows, -1)
        count = reduce_sum(g, g.cast(~is_nan, INT64), [-1], True)
        lower, upper = g.Max(count - 1, 0) / 2, count / 2
        middle, median_index = (g.GatherElements(v, lower, axis=-1) for v in (values, indices))
        if is_averaged:
            middle = cast_to_float(g, middle) / 2 + cast_to_float(g, g.GatherElements(values, upper, axis=-1)) / 2
        if is_float(x.dtype):
            is_nan_result = reduce_any(g, is_nan, [-1], True) if self.op.name == "median" else count < 1
            middle = g.Where(is_nan_result, math.nan, middle)
            median_index = g.Where(
                is_nan_result, g.ArgMax(is_nan, axis=-1) if self.op.name == "median" else -1, median_index
            )
        middle, median_index = (
            g.unsqueeze(g.squeeze(v, [-1]), axes if keepdim else []) for v in (middle, median_index)
        )
        return middle, None if is_averaged else g.as_index(median_index)


@register("searchsorted")
class SearchSorted(Mapper):
    """Counts the boundaries below each value: all at once if they are few, and otherwise by bisection."""

    def opset9(self, g: Builder, sorted_sequence: Value, values: Value, *, out_int32: bool, right: bool) -> Value:
        boundaries, values = (g.squeeze(v, [0]) for v in promote_types(g, sorted_sequence[None], values[None]))
        size = g.size(boundaries, -1)

        def is_below(boundary: Value, value: Value) -> Value:
            return boundary <= value if right else boundary < value

        def bisect_range(_: Int, low: Value, high: Value) -> list[Value]:
            middle = (low + high) / 2
            clamped_index = g.Min(middle, size - 1)
            boundary = (
                g.Gather(boundaries, clamped_index)
                if boundaries.rank == 1
                else g.GatherElements(boundaries, clamped_index, axis=-1)
            )
            is_boundary_below = is_below(boundary, values) & (low < high)
            return [g.Where(is_boundary_below, middle + 1, low), g.Where(is_boundary_below, high, middle)]

        if isinstance(size, int) and size <= 64:
            expanded_boundaries = boundaries if boundaries.rank == 1 else boundaries[..., None, :]
            count = reduce_sum(g, g.cast(is_below(expanded_boundaries, values[..., None]), INT64), [-1])
        else:
            count = iterate_doubling(
                g, size + 1, bisect_range, g.full_like(values, 0, INT64), g.full_like(values, size, INT64)
            )[0]
        if is_float(values.dtype):  # Paddle puts even -inf past all boundaries
            count = g.Where(g.Abs(values) < math.inf, count, size)
        return g.cast(count, INT32) if out_int32 else g.as_index(count)
