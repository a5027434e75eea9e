"""Interpolation: one Resize wherever that samples as Paddle does, and otherwise Paddle's formula, axis by axis."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paddlemap import Builder, Int, Mapper, Unsupported, Value, register
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dtypes import FLOAT32, FLOAT64, INT64
from paddlemap.mappers.common.indices import align_to_axis, require_length
from paddlemap.mappers.common.windows import (
    WindowBounds,
    average_windows,
    get_spatial_dims,
    get_static_ints,
    restore_layout,
    to_channels_first,
)

_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}
_MAX_CHECKED_SIZE = 1 << 14  # a dynamic dimension is checked for rounding errors up to this size


class _Axis(NamedTuple):
    size: Int
    target: Int
    scale: Value | None  # if the step between samples is 1 / scale, and not size / target
    factor: int | None  # if the target is known to be an integer multiple of the size


class _Sampling(NamedTuple):
    mode: str
    align_corners: bool
    half_pixel: bool
    antialias: bool
    single_sample_at_start: bool  # the step is 0 on an axis with one sample
    rounds_source: bool  # Paddle computes a sample's position in float32, also for float64 data


def _create_axis(g: Builder, size: Int, target: Int, scale: Value | None) -> _Axis:
    input_size, output_size = ((g.cast(length, INT64).elements or (None,))[0] for length in (size, target))
    if isinstance(output_size, int) and output_size < 1:
        raise Unsupported(f"the output size must be positive, not {output_size}")
    factor = None if input_size is None or output_size is None else dimensions.divide_dims(output_size, input_size)
    is_integer_multiple = (
        isinstance(factor, int)
        and input_size is not None
        and dimensions.multiply_dims([input_size, factor]) == output_size
    )
    is_exact_factor = is_integer_multiple and (scale is None or scale.scalar == factor)
    target = output_size if isinstance(output_size, int) else target
    return _Axis(size, target, scale, factor if is_exact_factor else None)  # type: ignore[arg-type]


def _scale_size(g: Builder, size: Int, scale: Value) -> Int:
    if (scalar := scale.scalar) is not None and float(scalar).is_integer():
        return size * int(scalar)
    return g.cast(g.cast(size, scale.dtype) * scale, INT64)


def _is_nearest_exact(axis: _Axis, align_corners: bool) -> bool:
    """Paddle multiplies by the step and runtimes divide by its inverse, which can round to another pixel."""
    lengths = get_static_ints([axis.size, axis.target]) or (
        axis.factor and [_MAX_CHECKED_SIZE, _MAX_CHECKED_SIZE * axis.factor]
    )
    if align_corners or not lengths or (axis.scale is not None and not axis.factor) or lengths[1] > 1 << 20:
        return False
    size, target = np.array(lengths, FLOAT32)
    output_indices = np.arange(lengths[1], dtype=FLOAT32)
    exact_indices = np.arange(lengths[1]) * lengths[0] // lengths[1]
    return all(
        (np.floor(source_indices) == exact_indices).all()
        for source_indices in (output_indices * (size / target), output_indices / (target / size))
    )


def _is_possibly_downsampled(axis: _Axis) -> bool:
    lengths = get_static_ints([axis.size, axis.target])
    return lengths[1] < lengths[0] if lengths else not axis.factor


def _has_upstream_transpose(x: Value) -> bool:
    """Return True if a runtime's optimizer could move an earlier Transpose down to here."""
    pending, visited = [x], set()
    while pending:
        node = pending.pop().node
        if node is not None and node not in visited and node.op not in ("Conv", "ConvTranspose", "MatMul", "Reshape"):
            if node.op == "Transpose":
                return True
            visited.add(node)
            pending += node.operands
    return False


def _emit_resize(g: Builder, x: Value, axes: Sequence[_Axis], sampling: _Sampling) -> Value | None:
    """Return a single Resize or Upsample node if it gives Paddle's result, else None."""
    factors = [axis.factor for axis in axes]
    if sampling.mode == "cubic" and any(map(_is_possibly_downsampled, axes)) and _has_upstream_transpose(x):
        return None  # ONNX Runtime would resize with the channels last, where its cubic kernel cannot shrink
    if sampling.mode == "nearest" and not all(_is_nearest_exact(axis, sampling.align_corners) for axis in axes):
        return None
    if g.opset < 11:
        if sampling.mode != "nearest" or None in factors or x.dtype == FLOAT64:
            return None
        return g.emit("Resize" if g.opset == 10 else "Upsample", [x, g.const([1, 1, *factors], FLOAT32)])[0]
    may_have_one_sample = any(get_static_ints([axis.target]) in (None, [1]) and not axis.factor for axis in axes)
    single_sample_at_start = sampling.half_pixel and sampling.single_sample_at_start and may_have_one_sample
    if x.dtype == FLOAT64 or x.dtype.kind in "iu" or (single_sample_at_start and sampling.mode == "cubic"):
        return None
    scales, target = g.const([], FLOAT32) if g.opset < 13 else None, None
    if None not in factors:
        scales = g.const([1, 1, *factors], FLOAT32)
    elif sampling.align_corners or all(axis.scale is None for axis in axes):
        target = g.vector([*g.sizes(x)[:2], *(axis.target for axis in axes)])
    elif all(_is_float32_scale_exact(axis) for axis in axes):
        axis_scales = [g.flatten(g.cast(axis.scale, FLOAT32)) for axis in axes if axis.scale is not None]
        scales = g.concat([g.const([1, 1], FLOAT32), *axis_scales], 0)
    else:
        return None
    half_pixel = "pytorch_half_pixel" if single_sample_at_start else "half_pixel"
    coordinates = "align_corners" if sampling.align_corners else half_pixel if sampling.half_pixel else "asymmetric"
    return g.Resize(
        *(x, g.const([], FLOAT32) if g.opset < 13 else None, scales, target),
        mode=sampling.mode,
        coordinate_transformation_mode=coordinates,
        nearest_mode="floor" if sampling.mode == "nearest" else None,
    )


def _is_float32_scale_exact(axis: _Axis) -> bool:
    """Return True if a float32 scale gives Paddle's size, in a runtime's float32 and in the checker's float64."""
    if axis.scale is None or axis.scale.scalar is None:
        return axis.scale is not None and axis.scale.dtype == FLOAT32
    lengths = np.array([axis.size]) if isinstance(axis.size, int) else np.arange(_MAX_CHECKED_SIZE)
    expected_sizes, float32_scale = (
        np.floor(lengths.astype(axis.scale.dtype) * axis.scale.scalar),
        np.float32(axis.scale.scalar),
    )
    return all(
        (np.floor(lengths.astype(dtype) * float32_scale) == expected_sizes).all() for dtype in (FLOAT32, FLOAT64)
    )


def _compute_steps(g: Builder, axes: Sequence[_Axis], sampling: _Sampling) -> list[Value]:
    """Return the input distance between adjacent samples. If no size changes, Paddle ignores the scale and copies."""
    steps, is_resized = [], g.const(False)
    for axis in axes:
        is_resized = is_resized | ~g.Equal(g.cast(axis.size, INT64), axis.target)
    for axis in axes:
        size, target = g.cast(axis.size, FLOAT32), g.cast(axis.target, FLOAT32)
        if sampling.align_corners:
            step = (size - 1) / g.Max(target - 1, 1)
        else:
            step = size / target if axis.scale is None else g.cast(1 / g.cast(axis.scale, FLOAT64), FLOAT32)
        if sampling.single_sample_at_start:
            step = step * g.cast(target > 1, FLOAT32)
        steps.append(step if axis.scale is None else g.Where(is_resized, step, 1))
    return steps


def _evaluate_triangle_kernel(g: Builder, distance: Value) -> Value:
    return g.Relu(1 - g.Abs(distance))


def _evaluate_cubic_kernel(g: Builder, distance: Value, a: float) -> Value:
    """Keys' kernel. Each of its two pieces is 0 at a distance of 1, and the outer one at 2 as well."""
    inner_distance, outer_distance = g.Min(g.Abs(distance), 1), g.Clip(g.Abs(distance), 1, 2)
    return ((inner_distance * (a + 2) - (a + 3)) * inner_distance * inner_distance + 1) + (
        ((outer_distance - 5) * outer_distance + 8) * outer_distance - 4
    ) * a


def _resample_axis(g: Builder, x: Value, axis_index: int, axis: _Axis, step: Value, sampling: _Sampling) -> Value:
    def gather_pixels(pixels: Value) -> Value:
        return g.Gather(x, g.cast(g.Clip(pixels, 0, g.cast(axis.size - 1, pixels.dtype)), INT64), axis=axis_index)

    dtype = FLOAT64 if x.dtype == FLOAT64 and sampling.mode != "nearest" else FLOAT32
    step = g.cast(step, FLOAT32 if sampling.rounds_source else dtype)
    output_indices = g.arange(axis.target, step.dtype)
    source = g.cast((output_indices + 0.5) * step - 0.5 if sampling.half_pixel else output_indices * step, dtype)
    if sampling.mode == "nearest":
        return gather_pixels(source + 0.5 if sampling.align_corners else source)
    floor_source, weighted_sum = g.Floor(source), None
    for tap in (0, 1) if sampling.mode == "linear" else (-1, 0, 1, 2):
        distance = source - floor_source - tap
        weight = (
            _evaluate_triangle_kernel(g, distance)
            if sampling.mode == "linear"
            else _evaluate_cubic_kernel(g, distance, -0.75)
        )
        term = gather_pixels(floor_source + tap) * align_to_axis(g, g.cast(weight, x.dtype), axis_index, x.rank)
        weighted_sum = term if weighted_sum is None else weighted_sum + term
    return weighted_sum  # type: ignore[return-value]


def _resample_with_antialiasing(
    g: Builder, x: Value, axis_index: int, axis: _Axis, step: Value, sampling: _Sampling
) -> Value:
    """Antialiasing: the kernel widens with the step, and its weights within the image are scaled to sum to 1."""
    centers, width = (g.arange(axis.target, FLOAT32) + 0.5) * step, g.Max(step, 1)
    support = width if sampling.mode == "linear" else width * 2
    ends = (g.Clip(end + 0.5, 0, g.cast(axis.size, FLOAT32)) for end in (centers - support, centers + support))
    bounds = WindowBounds(*(g.cast(end, INT64) for end in ends))
    distance = (g.cast(bounds.compute_indices(g), FLOAT32) + 0.5 - centers[:, None]) / width
    weights = (
        _evaluate_triangle_kernel(g, distance)
        if sampling.mode == "linear"
        else _evaluate_cubic_kernel(g, distance, -0.5)
    )
    return average_windows(g, x, axis_index, bounds, weights)


_OP_NAMES = [f"{method}_interp" for method in _MODES]


@register(*_OP_NAMES, *(f"legacy_{name}" for name in _OP_NAMES), "interp_antialias")
class Interpolate(Mapper):
    """The `legacy_` operators use a scale only to find the output's size."""

    limits = "integers only in the mode nearest"

    def opset7(
        self,
        g: Builder,
        x: Value,
        out_size: list[Int] | None,
        size_tensor: list[Int] | None,
        scale_tensor: Value | None,
        *,
        scale: Value | None,
        interp_method: str,
        align_corners: bool,
        align_mode: int,
        out_d: int = 0,
        out_h: int = 0,
        out_w: int = 0,
        data_format: str = "NCHW",
        data_layout: str | None = None,
    ) -> Value:
        layout = data_layout or data_format
        x = to_channels_first(g, x, layout)
        input_sizes = get_spatial_dims(g, x)
        scales = (
            None
            if size_tensor
            else self._parse_scales(g, scale if scale_tensor is None else scale_tensor, len(input_sizes))
        )
        target = size_tensor or out_size or [out_d, out_h, out_w][-len(input_sizes) :]
        if scales and not out_size:
            target = [_scale_size(g, size, factor) for size, factor in zip(input_sizes, scales)]
        steps = scales if scales and not self.op.name.startswith("legacy_") else [None] * len(input_sizes)
        axes = [
            _create_axis(g, *axis)
            for axis in zip(input_sizes, require_length(len(input_sizes), target, "the output size"), steps)
        ]
        return restore_layout(
            g,
            self._emit_interpolation(g, x, axes, self._create_sampling(interp_method, align_corners, align_mode)),
            layout,
        )

    def _parse_scales(self, g: Builder, scale: Value | None, count: int) -> list[Value] | None:
        if scale is None or scale.shape == (0,) or (scale.scalar is not None and scale.scalar <= 0):
            return None
        uses_float64 = self.program.format == "pir" and self.program.version >= (3, 3)
        vector = g.flatten(scale if uses_float64 else g.cast(scale, FLOAT32))
        items = [vector[index] for index in range(min(vector.known_size(0), count))]
        return items * count if len(items) == 1 else require_length(count, items, "scale")

    def _create_sampling(self, method: str, align_corners: bool, align_mode: int) -> _Sampling:
        if method not in _MODES:
            raise Unsupported(f"the method {method!r} is unknown")
        mode = _MODES[method]
        half_pixel = not align_corners and (mode == "cubic" or (mode == "linear" and align_mode == 0))
        antialias = self.op.name == "interp_antialias"
        centers_single_sample = antialias or (method in ("linear", "trilinear") and self.program.version >= (3, 3))
        keeps_source = half_pixel and (mode == "cubic" or (method == "linear" and self.program.version >= (3, 3)))
        single_sample_at_start = align_corners or not centers_single_sample
        return _Sampling(mode, align_corners, half_pixel, antialias, single_sample_at_start, not keeps_source)

    def _emit_interpolation(self, g: Builder, x: Value, axes: list[_Axis], sampling: _Sampling) -> Value:
        if x.dtype.kind in "iu" and sampling.mode != "nearest":
            raise Unsupported(f"{x.dtype} is interpolated only in the mode nearest; cast it to float32")
        lengths = get_static_ints([length for axis in axes for length in axis[:2]])
        if all(axis.factor == 1 for axis in axes) or (lengths and lengths[::2] == lengths[1::2]):
            return x
        if not sampling.antialias and (resized := _emit_resize(g, x, axes, sampling)) is not None:
            return resized
        for axis_index, (axis, step) in reversed(list(enumerate(zip(axes, _compute_steps(g, axes, sampling)), 2))):
            if axis.factor != 1:
                x = (_resample_with_antialiasing if sampling.antialias else _resample_axis)(
                    g, x, axis_index, axis, step, sampling
                )
        return x
