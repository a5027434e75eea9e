"""Adaptive and fractional pooling, whose windows differ in size and spacing."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from paddlemap import Builder, Int, Mapper, Unsupported, Value, Values, register
from paddlemap.core.tensors.dtypes import FLOAT32, INT32, INT64
from paddlemap.mappers.common.indices import require_length
from paddlemap.mappers.common.non_finite import is_negative_infinity_possible
from paddlemap.mappers.common.windows import (
    WindowBounds,
    average_windows,
    emit_int_max,
    emit_int_min,
    get_spatial_dims,
    get_static_ints,
    require_positive_per_axis,
)

FLOAT32_LOWEST = -3.4028234663852886e38  # Paddle's maximum of no elements


def clamp_maximum(g: Builder, x: Value, maximum: Value) -> Value:
    """Paddle initializes a maximum to FLOAT32_LOWEST, which is its result for a window that holds only -inf."""
    return g.Max(maximum, FLOAT32_LOWEST) if x.dtype.itemsize >= 4 and is_negative_infinity_possible(x) else maximum


def _compute_adaptive_bounds(g: Builder, x: Value, output_size: Sequence[Int]) -> list[WindowBounds]:
    window_bounds = []
    for size, count in zip(get_spatial_dims(g, x), require_length(x.rank - 2, output_size, "the output size")):
        if isinstance(count, int) and count < 1:
            raise Unsupported(f"the output size must be positive, not {count}")
        scaled = g.arange(count) * size
        window_bounds.append(WindowBounds(scaled / count, (scaled + (size + count - 1)) / count))
    return window_bounds


def _get_pool_attributes(window_bounds: Sequence[WindowBounds]) -> dict[str, Any] | None:
    """The attributes of a pooling node, if the windows are known to be equal and evenly spaced."""
    window: list[int] = []
    strides: list[int] = []
    for bounds in window_bounds:
        starts, ends = bounds.starts.ints, bounds.ends.ints
        if starts is None or ends is None:
            return None
        lengths = {end - start for start, end in zip(starts, ends)}
        steps = {second - first for first, second in itertools.pairwise(starts)} or lengths
        if len(lengths) > 1 or len(steps) > 1 or 0 in steps:
            return None
        window += lengths
        strides += steps
    return {"kernel_shape": window, "strides": strides}


def emit_adaptive_avg_pool(g: Builder, x: Value, output_size: Sequence[Int]) -> Value:
    if get_static_ints(output_size) == [1] * (x.rank - 2):
        return g.GlobalAveragePool(x)
    window_bounds = _compute_adaptive_bounds(g, x, output_size)
    if attributes := _get_pool_attributes(window_bounds):
        return x if {*attributes["kernel_shape"]} == {1} else g.AveragePool(x, **attributes)
    for axis, bounds in enumerate(window_bounds, 2):
        if bounds.starts.dims[0] == 1:
            x = g.ReduceMean(x, [axis])
        elif bounds.starts.dims[0] != x.dims[axis]:
            x = average_windows(g, x, axis, bounds)
    return x


def emit_adaptive_max_pool(g: Builder, x: Value, output_size: Sequence[Int], with_mask: bool) -> list[Value]:
    if not with_mask and get_static_ints(output_size) == [1] * (x.rank - 2):
        return [clamp_maximum(g, x, g.GlobalMaxPool(x))]
    window_bounds = _compute_adaptive_bounds(g, x, output_size)
    if not with_mask and (attributes := _get_pool_attributes(window_bounds)):
        return [clamp_maximum(g, x, g.MaxPool(x, **attributes))]
    return reduce_max_over_windows(g, x, window_bounds, with_mask)


def reduce_max_over_windows(
    g: Builder, x: Value, window_bounds: Sequence[WindowBounds], with_mask: bool
) -> list[Value]:
    """Reduce one axis at a time, from the last, so that the mask holds the index of the first of equal maxima."""
    source, sizes = x, get_spatial_dims(g, x)
    mask = g.expand(g.reshape(g.arange(math.prod(sizes), INT32), sizes), g.Shape(x)) if with_mask else None
    for axis, bounds in reversed(list(enumerate(window_bounds, 2))):
        indices = bounds.compute_indices(g)
        windows = g.Gather(x, indices, axis=axis)
        x = g.ReduceMax(windows, [axis + 1], keepdims=False)
        if mask is not None:
            max_index = g.ArgMax(windows, axis=axis + 1)
            mask = g.squeeze(g.GatherElements(g.Gather(mask, indices, axis=axis), max_index, axis=axis + 1), [axis + 1])
    y = clamp_maximum(g, source, x)
    return [y] if mask is None else [y, mask if y is x else g.Where(x > FLOAT32_LOWEST, mask, -1)]


def _compute_fractional_bounds(g: Builder, size: Int, count: int, window: int, u: float) -> WindowBounds:
    def to_float(number: Int) -> Value:
        return g.cast(number, FLOAT32)

    if window and count == 1:
        return WindowBounds(g.vector(0), g.vector(emit_int_min(g, window, size)))
    step, shift = to_float(size - window) / (count - bool(window)), g.const(u)
    if not window:
        base = size // count
        shift = shift * g.Min(to_float(base + 2) / step - 1, to_float(size + 1 - base) / step - (count - 1))
    edges = g.cast((g.arange(count + 1, FLOAT32) + shift) * step, INT64) - g.cast(shift * step, INT64)
    return WindowBounds(
        emit_int_max(g, edges[:-1], 0), emit_int_min(g, edges[:-1] + window if window else edges[1:], size)
    )


@register("fractional_max_pool2d", "fractional_max_pool3d")
class FractionalMaxPool(Mapper):
    limits = "random_u must be given"
    ignores = ("return_mask",)

    def opset7(
        self, g: Builder, x: Value, *, output_size: list[int], kernel_size: list[int], random_u: float
    ) -> Values:
        if not 0 < random_u < 1:
            raise Unsupported(f"random_u is {random_u}, which selects random windows; set it between 0 and 1")
        count = x.rank - 2
        axes = zip(
            get_spatial_dims(g, x),
            require_positive_per_axis("output_size", output_size, count),
            require_length(count, kernel_size, "kernel_size"),
        )
        return reduce_max_over_windows(
            g, x, [_compute_fractional_bounds(g, *axis, random_u) for axis in axes], self.op.is_used(1)
        )
