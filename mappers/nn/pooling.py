"""Pooling over sliding windows, and its inverse."""

import math
from typing import Any, NamedTuple

from paddlemap import Builder, Int, Mapper, Unsupported, Value, Values, register
from paddlemap.core.errors import NeedsOpset
from paddlemap.core.tensors.dtypes import INT32, INT64
from paddlemap.mappers.common.indices import align_to_axis, require_length
from paddlemap.mappers.common.non_finite import is_negative_infinity_possible
from paddlemap.mappers.common.operands import is_paddle_1
from paddlemap.mappers.common.windows import (
    WindowBounds,
    compute_pads,
    emit_int_max,
    emit_int_min,
    get_spatial_dims,
    get_static_ints,
    pad_spatial_axes,
    require_positive_per_axis,
    restore_layout,
    to_channels_first,
)
from paddlemap.mappers.nn.adaptive_pooling import (
    FLOAT32_LOWEST,
    clamp_maximum,
    emit_adaptive_avg_pool,
    emit_adaptive_max_pool,
    reduce_max_over_windows,
)

_WINDOW_LIMITS = "the kernel size must be constant, unless the pooling is adaptive"


class _PoolGeometry(NamedTuple):
    window: list[int]
    strides: list[int]
    begin_pads: list[Int]
    end_pads: list[Int]
    ceil_pads: list[int]  # how far the last window may reach past the padding
    is_same: bool
    rounds_up: bool
    may_exceed_input: bool  # a dynamic dimension may be smaller than the window

    def get_attributes(self, g: Builder) -> dict[str, Any] | None:
        """Return the attributes of an equivalent ONNX pooling node, or None. ONNX allows no window of only padding."""
        common_attributes = {"kernel_shape": self.window, "strides": self.strides}
        pads, effective_pads = get_static_ints([*self.begin_pads, *self.end_pads]), get_static_ints(self.effective_pads)
        if pads is None or effective_pads is None:
            covers_input = all(size >= stride for size, stride in zip(self.window, self.strides))
            return {**common_attributes, "auto_pad": "SAME_UPPER"} if self.is_same and covers_input else None
        if not all(0 <= pad < size for pad, size in zip(effective_pads, self.window * 2)):
            return None
        if self.rounds_up and g.opset >= 10:
            return {**common_attributes, "pads": pads, "ceil_mode": 1}
        return {**common_attributes, "pads": effective_pads}

    @property
    def effective_pads(self) -> list[Int]:
        return [*self.begin_pads, *(pad + ceil_pad for pad, ceil_pad in zip(self.end_pads, self.ceil_pads))]

    def pad_input(self, g: Builder, x: Value, value: float | None = None) -> Value:
        """Return `x` padded with `value`, so that every window lies inside the result."""
        pads = self.effective_pads
        for i, size in enumerate(get_spatial_dims(g, x) if self.may_exceed_input else ()):
            if isinstance(size, Value):
                last_start = size + (pads[i] + pads[i + len(self.window)] - self.window[i])
                pads[i + len(self.window)] += emit_int_max(
                    g, last_start / self.strides[i] * self.strides[i] - last_start, 0
                )
        return pad_spatial_axes(g, x, pads, value)

    def compute_starts(self, g: Builder, axis: int, count: Int) -> Value:
        return g.arange(count) * self.strides[axis] - self.begin_pads[axis]


def _compute_geometry(
    g: Builder, x: Value, kernel: list[Int], strides: list[int], paddings: list[int], algorithm: str, ceil_mode: bool
) -> _PoolGeometry:
    count = x.rank - 2
    if (window := get_static_ints(kernel)) is None:
        raise Unsupported("kernel_size is computed at run time, but must be known at export")
    window, strides = (
        require_positive_per_axis("kernel_size", window, count),
        require_positive_per_axis("strides", strides, count),
    )
    pads = compute_pads(g, x, paddings, algorithm, window, strides)
    ceil_pads, rounds_up, may_exceed_input = [], ceil_mode, False
    for i, size in enumerate(get_spatial_dims(g, x)):
        last_start, ceil_pad = size + (pads[i] + pads[i + count] - window[i]), (strides[i] - 1) * ceil_mode
        if isinstance(last_start, int):
            # Paddle's division truncates, so a window that is larger than the input can still give a result.
            steps = int((last_start + ceil_pad) / strides[i])
            if steps < 0:
                raise Unsupported(f"the window {window} is larger than the padded input {x}")
            ceil_pad, rounds_up = max(steps * strides[i] - last_start, 0), rounds_up and last_start >= 0
        elif algorithm != "SAME" and (static_pads := get_static_ints([pads[i], pads[i + count]])) is not None:
            min_last_start = 1 + sum(static_pads) - window[i]
            may_exceed_input |= min_last_start < 0
            # Where ceil_mode gives no window and Paddle gives one, end padding makes ONNX Runtime truncate likewise.
            rounds_up = rounds_up and min_last_start > -strides[i]
        ceil_pads.append(ceil_pad)
    rounds_up = rounds_up and any(ceil_pads)
    return _PoolGeometry(
        window, strides, pads[:count], pads[count:], ceil_pads, algorithm == "SAME", rounds_up, may_exceed_input
    )


def _emit_max_pool(g: Builder, x: Value, geometry: _PoolGeometry) -> Value:
    if attributes := geometry.get_attributes(g):
        return clamp_maximum(g, x, g.emit("MaxPool", [x], attributes)[0])
    y = g.MaxPool(geometry.pad_input(g, x, FLOAT32_LOWEST), kernel_shape=geometry.window, strides=geometry.strides)
    return clamp_maximum(g, x, y)


def _emit_dilated_max_pool(
    g: Builder, x: Value, geometry: _PoolGeometry, dilations: list[int], has_mask: bool
) -> list[Value]:
    """`geometry` has the dilated extents. ONNX Runtime limits pads to the kernel size, so `x` is padded first."""
    if g.opset < 10:
        raise NeedsOpset(10, "a dilated MaxPool")
    padded = geometry.pad_input(g, x, FLOAT32_LOWEST if x.dtype.itemsize >= 4 else -math.inf)
    kernel = [(extent - 1) // dilation + 1 for extent, dilation in zip(geometry.window, dilations)]
    attributes = {"kernel_shape": kernel, "strides": geometry.strides, "dilations": dilations}
    y, *padded_indices = g.emit("MaxPool", [padded], attributes, 1 + has_mask)
    if not has_mask:
        return [clamp_maximum(g, x, y)]
    remaining_indices, mask, step = padded_indices[0], g.const(0), g.const(1)
    for axis in reversed(range(2, x.rank)):
        padded_size = g.size(padded, axis)
        mask = mask + (remaining_indices % padded_size - geometry.begin_pads[axis - 2]) * step
        remaining_indices, step = remaining_indices / padded_size, step * g.size(x, axis)
    return [clamp_maximum(g, x, y), g.Where(y > FLOAT32_LOWEST, g.cast(mask, INT32), -1)]


def _emit_padded_avg_pool(g: Builder, x: Value, geometry: _PoolGeometry) -> Value:
    return g.AveragePool(geometry.pad_input(g, x), kernel_shape=geometry.window, strides=geometry.strides)


def _emit_sum_pool(g: Builder, x: Value, geometry: _PoolGeometry) -> Value:
    return _emit_padded_avg_pool(g, x, geometry) * math.prod(geometry.window)


def _emit_avg_pool(g: Builder, x: Value, geometry: _PoolGeometry, exclusive: bool) -> Value:
    """Unless `exclusive`, Paddle's divisor includes as much end padding as there is begin padding."""
    begin_pads, effective_pads = (
        get_static_ints(geometry.begin_pads),
        get_static_ints(geometry.effective_pads[x.rank - 2 :]),
    )
    if attributes := geometry.get_attributes(g):
        if exclusive or (begin_pads is not None and not any(begin_pads)):
            return g.emit("AveragePool", [x], attributes)[0]
        is_inside = not (any(geometry.ceil_pads) or geometry.may_exceed_input)
        if begin_pads and effective_pads and is_inside and all(a >= b for a, b in zip(begin_pads, effective_pads)):
            return g.emit("AveragePool", [x], {**attributes, "count_include_pad": 1})[0]
    window_sums, counts = _emit_sum_pool(g, x, geometry), g.const(1, x.dtype)
    for i, size in enumerate(get_spatial_dims(g, x)):
        starts = geometry.compute_starts(g, i, g.size(window_sums, i + 2))
        ends = emit_int_min(g, starts + geometry.window[i], size if exclusive else size + geometry.begin_pads[i])
        lengths = ends - (emit_int_max(g, starts, 0) if exclusive else starts)
        counts = counts * align_to_axis(g, g.cast(lengths, x.dtype), i + 2, x.rank)
    return window_sums / counts


@register("pool2d", "pool3d", "lp_pool2d")
class Pool(Mapper):
    limits = _WINDOW_LIMITS

    def opset7(
        self,
        g: Builder,
        x: Value,
        kernel_size: list[Int],
        *,
        pooling_type: str,
        strides: list[int],
        paddings: list[int],
        ceil_mode: bool,
        exclusive: bool,
        data_format: str,
        global_pooling: bool,
        adaptive: bool,
        padding_algorithm: str,
        norm_type: float = 0,
    ) -> Value:
        x = to_channels_first(g, x, data_format)
        kind = "max" if norm_type == math.inf else pooling_type
        if kind not in ("max", "avg", "lp") or (kind == "lp" and (not norm_type or adaptive)):
            raise Unsupported(f"{'adaptive ' * adaptive}pooling of the type {kind!r} with p = {norm_type} is unknown")
        if adaptive and kind == "max" and not global_pooling:
            raise Unsupported("Paddle's kernel slides a plain window for an adaptive maximum; use adaptive_max_pool2d")
        if global_pooling and kind == "lp":
            y = g.ReduceSum(x**norm_type, list(range(2, x.rank))) ** (1 / norm_type)
        elif global_pooling or adaptive:
            output_size: list[Int] = [1] * (x.rank - 2) if global_pooling else kernel_size
            y = emit_adaptive_avg_pool(g, x, output_size) if kind == "avg" else clamp_maximum(g, x, g.GlobalMaxPool(x))
        else:
            geometry = _compute_geometry(g, x, kernel_size, strides, paddings, padding_algorithm, ceil_mode)
            if kind == "lp":
                y = _emit_sum_pool(g, x**norm_type, geometry) ** (1 / norm_type)
            elif kind == "avg" and not exclusive and is_paddle_1(self.program):  # it always counts the whole window
                y = _emit_padded_avg_pool(g, x, geometry)
            else:
                y = _emit_max_pool(g, x, geometry) if kind == "max" else _emit_avg_pool(g, x, geometry, exclusive)
        return restore_layout(g, y, data_format)


@register("max_pool2d_with_index", "max_pool3d_with_index")
class MaxPoolWithIndex(Mapper):
    """The mask holds each maximum's flat index within its channel."""

    limits = _WINDOW_LIMITS

    def opset7(
        self,
        g: Builder,
        x: Value,
        *,
        kernel_size: list[Int],
        strides: list[int],
        paddings: list[int],
        global_pooling: bool,
        adaptive: bool,
        dilations: list[int] | None,
        ceil_mode: bool = False,
    ) -> Values:
        if global_pooling or adaptive:
            return emit_adaptive_max_pool(
                g, x, [1] * (x.rank - 2) if global_pooling else kernel_size, self.op.is_used(1)
            )
        if dilations and set(dilations) != {1}:
            dilations = require_positive_per_axis("dilations", dilations, x.rank - 2)
            extents = [(size - 1) * dilation + 1 for size, dilation in zip(kernel_size, dilations)]
            geometry = _compute_geometry(g, x, extents, strides, paddings, "EXPLICIT", ceil_mode)
            return _emit_dilated_max_pool(g, x, geometry, dilations, self.op.is_used(1))
        geometry = _compute_geometry(g, x, kernel_size, strides, paddings, "EXPLICIT", ceil_mode)
        if not self.op.is_used(1):
            return (_emit_max_pool(g, x, geometry),)
        sizes = get_spatial_dims(g, x)
        if g.opset >= 8 and (attributes := geometry.get_attributes(g)):
            y, flat_indices = g.MaxPool(x, outputs=2, **attributes)
            mask = g.cast(flat_indices % math.prod(sizes), INT32)
            return clamp_maximum(g, x, y), g.Where(y > FLOAT32_LOWEST, mask, -1) if is_negative_infinity_possible(
                x
            ) else mask
        y, window_bounds = _emit_max_pool(g, x, geometry), []
        is_nonempty = g.const(True)
        for i, size in enumerate(sizes):
            starts = geometry.compute_starts(g, i, g.size(y, i + 2))
            window_bounds.append(
                WindowBounds(emit_int_max(g, starts, 0), emit_int_min(g, starts + geometry.window[i], size))
            )
            is_nonempty = is_nonempty & align_to_axis(g, window_bounds[i].starts < window_bounds[i].ends, i + 2, x.rank)
        return y, g.Where(is_nonempty, reduce_max_over_windows(g, x, window_bounds, True)[1], -1)


@register("unpool", "unpool3d")
class Unpool(Mapper):
    ignores = ("unpooling_type",)

    def opset11(
        self,
        g: Builder,
        x: Value,
        indices: Value,
        output_size: list[Int] | None,
        *,
        ksize: list[int],
        strides: list[int],
        padding: list[int] | None,
        paddings: list[int] | None,
        data_format: str,
    ) -> Value:
        if not data_format.startswith("NC"):
            raise Unsupported(f"the layout must have its channels first, not {data_format!r}")
        count = x.rank - 2
        if not output_size or get_static_ints(output_size) == [0] * count:
            arguments = {"ksize": ksize, "strides": strides, "paddings": padding or paddings or [0] * count}
            axes = zip(
                get_spatial_dims(g, x), *(require_length(count, values, name) for name, values in arguments.items())
            )
            output_size = [(size - 1) * stride + (window - 2 * pad) for size, window, stride, pad in axes]
        leading_dims, output_size = g.sizes(x)[:2], require_length(count, output_size[-count:], "output_size")
        zeros = g.full([*leading_dims, math.prod(output_size)], 0, x.dtype)
        flat_indices, values = (g.Reshape(part, [0, 0, -1]) for part in (g.cast(indices, INT64), x))
        return g.reshape(g.ScatterElements(zeros, flat_indices, values, axis=2), [*leading_dims, *output_size])
