"""Helpers for convolution, pooling and other image operators: layouts, padding and dimension arithmetic."""

from collections.abc import Sequence
from typing import NamedTuple

from paddlemap import Builder, Int, Unsupported, Value
from paddlemap.core.tensors.dtypes import FLOAT32, FLOAT64, INT64
from paddlemap.mappers.common.indices import require_length, require_positive


class WindowBounds(NamedTuple):
    """The windows along one axis."""

    starts: Value
    ends: Value

    def compute_indices(self, g: Builder) -> Value:
        """Return the indices in each window as [window, element]. Shorter windows repeat their last index."""
        max_length = g.ReduceMax(g.cast(self.ends - self.starts, FLOAT32), keepdims=False)
        return emit_int_min(g, self.starts[:, None] + g.arange(max_length), self.ends[:, None] - 1)


def _is_channels_last(data_format: str) -> bool:
    name = data_format.upper()
    if name not in ("NC", "NCL", "NCW", "NCHW", "NCDHW", "ANYLAYOUT", "NLC", "NWC", "NHWC", "NDHWC"):
        raise Unsupported(f"the layout {data_format!r} is unknown")
    return name != "NC" and name.endswith("C")


def to_channels_first(g: Builder, x: Value, data_format: str) -> Value:
    return g.move_axis(x, -1, 1) if _is_channels_last(data_format) else x


def restore_layout(g: Builder, x: Value, data_format: str) -> Value:
    """Undoes `to_channels_first`."""
    return g.move_axis(x, 1, -1) if _is_channels_last(data_format) else x


def require_positive_per_axis(name: str, values: Sequence[int], count: int) -> list[int]:
    """Check that `values` holds `count` positive integers."""
    require_positive(name, *values)
    return require_length(count, values, name)


def get_spatial_dims(g: Builder, x: Value) -> list[Int]:
    if x.rank < 3:
        raise Unsupported(f"{x} has no spatial axes")
    return [g.size(x, axis) for axis in range(2, x.rank)]


def get_static_ints(values: Sequence[Int]) -> list[int] | None:
    """Return `values` as integers, or None if any is computed at run time."""
    scalars = [value if isinstance(value, int) else value.scalar for value in values]
    return None if None in scalars else [int(scalar or 0) for scalar in scalars]


def divide_size(size: Int, divisor: int) -> Int:
    """Floor-divide a non-negative `size`."""
    return size // divisor if isinstance(size, int) else size / divisor


def _compute_same_padding(g: Builder, size: Int, window: int, stride: int) -> Int:
    if stride == 1 or window == 1:
        return window - 1
    # No comparison and no Mod, since opset 7 has neither for integers.
    total = window - stride + divide_size(size + (stride - 1), stride) * stride - size
    if window >= stride:
        return total
    return max(total, 0) if isinstance(total, int) else (total + g.Abs(total)) / 2


def compute_pads(
    g: Builder, x: Value, paddings: Sequence[int], algorithm: str, window: Sequence[int], strides: Sequence[int]
) -> list[Int]:
    """Return the padding of the spatial axes in ONNX's order: all begin pads, then all end pads."""
    count = len(window)
    if algorithm == "SAME":
        totals = [_compute_same_padding(g, *axis) for axis in zip(get_spatial_dims(g, x), window, strides)]
        return [*(divide_size(total, 2) for total in totals), *(total - divide_size(total, 2) for total in totals)]
    if algorithm == "VALID":
        return [0] * (2 * count)
    if algorithm != "EXPLICIT":
        raise Unsupported(f"the padding algorithm {algorithm!r} is unknown")
    if len(paddings) == 2 * count:
        return [*paddings[::2], *paddings[1::2]]
    return [*require_length(count, paddings, "paddings")] * 2


def pad_spatial_axes(g: Builder, x: Value, pads: Sequence[Int], value: float | None = None) -> Value:
    count = len(pads) // 2
    if g.opset == 10 and get_static_ints(pads) is None and not value:  # Slice takes run-time bounds, and Pad does not
        for axis, before, after in zip(range(2, x.rank), pads, pads[count:]):
            x = _pad_by_slicing(g, x, axis, g.cast(before, INT64), g.cast(after, INT64))
        return x
    return g.Pad(x, g.vector([0, 0, *pads[:count], 0, 0, *pads[count:]]), value)


def _pad_by_slicing(g: Builder, x: Value, axis: int, before: Value, after: Value) -> Value:
    """Pad with zeros. A negative amount crops."""
    sizes, margin = g.sizes(x), g.Abs(before) + g.Abs(after)
    zeros = g.full([*sizes[:axis], margin, *sizes[axis + 1 :]], 0, x.dtype)
    return g.slice(g.concat([zeros, x, zeros], axis), [axis], margin - before, margin + sizes[axis] + after)


def emit_int_min(g: Builder, a: Int, b: Int) -> Value:
    """The elementwise minimum of integers, which Min takes only from opset 12."""
    a, b = g.cast(a, INT64), g.cast(b, INT64)
    return g.Min(a, b) if g.opset >= 12 else g.Where(a < b, a, b)


def emit_int_max(g: Builder, a: Int, b: Int) -> Value:
    a, b = g.cast(a, INT64), g.cast(b, INT64)
    return g.Max(a, b) if g.opset >= 12 else g.Where(a > b, a, b)


def round_half_away(g: Builder, x: Value) -> Value:
    """Round ties away from zero, like C's round()."""
    return g.Sign(x) * g.Floor(g.Abs(x) + 0.5)


def average_windows(g: Builder, x: Value, axis: int, bounds: WindowBounds, weights: Value | None = None) -> Value:
    """Compute the weighted mean of each window along `axis`. `weights` is [window, element].

    A repeated index divides its weight among the repeats. A weight of 0, as in one matrix for the whole axis, would
    turn infinity into NaN and propagate NaN to other windows.
    """
    indices, dtype = bounds.compute_indices(g), FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    is_last = g.cast(g.Equal(indices, bounds.ends[:, None] - 1), dtype)
    coefficients = 1 / (is_last * (g.ReduceSum(is_last, [1]) - 1) + 1)
    coefficients = coefficients if weights is None else coefficients * g.cast(weights, dtype)
    coefficients = g.cast(coefficients / g.ReduceSum(coefficients, [1]), x.dtype)
    slices = g.move_axis(x, axis, 0)  # Gather is fast only on long contiguous slices
    means = g.MatMul(coefficients[:, None], g.Gather(g.Flatten(slices, axis=1), indices))
    return g.move_axis(g.reshape(means, [g.size(indices, 0), *g.sizes(slices)[1:]]), 0, axis)
