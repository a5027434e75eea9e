"""Distinct elements, and distinct slices along an axis."""

import math

from paddlemap import Builder, DType, Mapper, Unsupported, Value, Values, register
from paddlemap.core.tensors.dtypes import FLOAT64, INT64, is_float
from paddlemap.mappers.common.indices import shift_along_axis
from paddlemap.mappers.common.operands import resolve_axis
from paddlemap.mappers.math.reduction import reduce_any


def _cast_indices(g: Builder, dtype: DType, *results: Value) -> list[Value]:
    return [g.cast(g.as_index(result), dtype) for result in results]


def _get_single_axis(x: Value, axis: list[int]) -> int | None:
    if len(axis) > 1:
        raise Unsupported(f"expected one axis, not {axis}")
    return x.normalize_axis(axis[0]) if axis and x.rank else None


def _find_unique_with_nan(g: Builder, x: Value) -> list[Value]:
    """Each NaN is distinct and sorts last. ONNX Runtime's Unique drops values if its input holds a NaN."""
    is_nan = g.IsNaN(x)
    nan_ids = g.Where(is_nan, g.arange(g.size(x, 0), FLOAT64), -1)
    keys = g.stack([g.Where(is_nan, math.inf, g.cast(x, FLOAT64)), nan_ids], 1)
    _, first_indices, inverse, counts = g.Unique(keys, axis=0, outputs=4)
    return [g.Gather(x, first_indices), first_indices, inverse, counts]


@register("unique")
class Unique(Mapper):
    """Paddle 1 keeps the order of first appearance; every later release asks for `is_sorted`."""

    limits = "Paddle defines no indices or counts for a NaN, and no result with one along an axis or before 3.2"
    ignores = ("return_index", "return_inverse", "return_counts")

    def opset11(self, g: Builder, x: Value, *, axis: list[int] | None, dtype: DType, is_sorted: bool = False) -> Values:
        unique_axis = _get_single_axis(x, axis or [])
        sorts_output = is_sorted or self.program.format == "pir"
        if unique_axis is not None:
            # Slices are compared in the order that their elements have once the axis is swapped with the first.
            values, *index_outputs = g.Unique(g.swap_axes(x, 0, unique_axis), axis=0, sorted=sorts_output, outputs=4)
            values = g.swap_axes(values, 0, unique_axis)
        elif is_float(x.dtype) and self.program.version >= (3, 2):
            values, *index_outputs = _find_unique_with_nan(g, g.flatten(x))
        else:
            values, *index_outputs = g.Unique(g.flatten(x), sorted=sorts_output, outputs=4)
        return values, *_cast_indices(g, dtype, *index_outputs)


@register("unique_with_counts")
class UniqueWithCounts(Mapper):
    def opset11(self, g: Builder, x: Value, *, dtype: DType) -> Values:
        values, _, inverse, counts = g.Unique(g.flatten(x), sorted=False, outputs=4)
        return values, *_cast_indices(g, dtype, inverse, counts)


@register("unique_consecutive")
class UniqueConsecutive(Mapper):
    ignores = ("return_inverse", "return_counts")

    def opset11(self, g: Builder, x: Value, *, axis: list[int], dtype: DType) -> Values:
        requested_axis = _get_single_axis(x, axis)
        x, unique_axis = resolve_axis(g, x, requested_axis or 0, requested_axis is None)
        axis_indices = g.arange(g.size(x, unique_axis))
        is_different = ~g.Equal(x, shift_along_axis(g, x, unique_axis))
        if x.rank > 1:
            is_different = reduce_any(g, is_different, [a for a in range(x.rank) if a != unique_axis])
        is_first = is_different | (axis_indices < 1)
        starts = g.squeeze(g.NonZero(is_first), [0])
        counts = g.vector([starts, g.size(x, unique_axis)])[1:] - starts
        inverse = g.CumSum(g.cast(is_first, INT64), 0) - 1
        return g.Gather(x, starts, axis=unique_axis), *_cast_indices(g, dtype, inverse, counts)
