"""Sampling at computed positions: grids, and the deformable convolution."""

import itertools
from collections.abc import Sequence

from paddlemap import Builder, Int, Mapper, Unsupported, Value, register
from paddlemap.core.tensors.dtypes import FLOAT64, INT64
from paddlemap.mappers.common.indices import align_to_axis, require_length
from paddlemap.mappers.common.windows import get_spatial_dims, require_positive_per_axis, round_half_away

_MAX_KERNEL_SIZE = 1 << 12
_OUTSIDE_COORDINATE = 4  # a normalized coordinate that is more than one pixel outside an image of any size


def _gather_pixels(g: Builder, x: Value, positions: Sequence[Value]) -> Value:
    """Gather `x` at integer `positions`, each [batch, 1, points], as [batch, channels, points]; 0 out of bounds."""
    flat_index, is_inside = g.const(0), g.const(True)
    for size, position in zip(get_spatial_dims(g, x), positions):
        is_within = (position > -1) & (position < g.cast(size, position.dtype))
        flat_index, is_inside = (
            flat_index * size + g.cast(g.Where(is_within, position, 0), INT64),
            is_inside & is_within,
        )
    gathered = g.GatherElements(g.Reshape(x, [0, 0, -1]), g.expand(flat_index, [1, g.size(x, 1), 1]), axis=2)
    return g.Where(is_inside, gathered, 0)


def _interpolate_linear(g: Builder, x: Value, positions: Sequence[Value]) -> Value:
    """Like `_gather_pixels`, with linear interpolation at fractional `positions`."""
    neighbors = []
    for position in positions:
        floor_position = g.Floor(position)
        neighbors.append(
            [(floor_position, floor_position + 1 - position), (floor_position + 1, position - floor_position)]
        )
    terms: list[Value] = []
    for corner in itertools.product(*neighbors):
        pixels, weights = zip(*corner)
        weight = weights[0]
        for axis_weight in weights[1:]:
            weight = weight * axis_weight
        terms.append(_gather_pixels(g, x, pixels) * weight)
    return sum(terms[1:], terms[0])


def _denormalize_coordinate(
    g: Builder, coordinate: Value, size: Value, padding_mode: str, align_corners: bool
) -> Value:
    """Convert a coordinate in [-1, 1] to pixels."""
    extent, margin = (size - 1, 0.0) if align_corners else (size, 0.5)
    position = (coordinate + 1) * (extent * 0.5)
    if padding_mode == "reflection":
        period = g.Max(extent * 2, 1)
        phase = g.Abs(position) - g.Floor(g.Abs(position) / period) * period
        position = g.Min(phase, period - phase)
    return position - margin if padding_mode == "zeros" else g.Min(g.Relu(position - margin), size - 1)


def _has_grid_sample(g: Builder, x: Value) -> bool:
    return g.opset >= (16 if x.rank == 4 and x.dtype != FLOAT64 else 20) and "GridSample" not in g.avoid


@register("grid_sample")
class GridSample(Mapper):
    limits = (
        "Paddle defines no result for a NaN coordinate, nor for an infinite one unless the padding is border: "
        "it casts them to integers, and 2.6 can crash"
    )

    def opset11(self, g: Builder, x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: bool) -> Value:
        if mode not in ("bilinear", "nearest") or padding_mode not in ("zeros", "border", "reflection"):
            raise Unsupported(f"the mode {mode!r} with the padding {padding_mode!r} is unknown")
        ties_to_even = self.program.version >= (3, 2)
        # ONNX rounds before it reflects and Paddle after, so a reflected tie selects a different pixel.
        if _has_grid_sample(g, x) and (mode == "bilinear" or (ties_to_even and padding_mode != "reflection")):
            onnx_mode = mode.removeprefix("bi") if g.opset >= 20 else mode
            if padding_mode != "reflection":  # ONNX Runtime samples a wrong pixel for a huge or infinite coordinate
                grid = g.Clip(grid, -_OUTSIDE_COORDINATE, _OUTSIDE_COORDINATE)
            return g.GridSample(x, grid, mode=onnx_mode, padding_mode=padding_mode, align_corners=align_corners)
        points = g.Reshape(grid, [0, -1, x.rank - 2])[:, None]
        positions = [
            _denormalize_coordinate(
                g, points[..., x.rank - 3 - i], g.cast(size, grid.dtype), padding_mode, align_corners
            )
            for i, size in enumerate(get_spatial_dims(g, x))
        ]
        if mode == "bilinear":
            y = _interpolate_linear(g, x, positions)
        else:
            if x.rank == 5 and not ties_to_even:  # until 3.2, this kernel tests the bounds before it rounds
                limits = (g.cast(size, grid.dtype) - 1 for size in get_spatial_dims(g, x))
                positions = [g.Where((p >= 0) & (p <= limit), p, -1) for p, limit in zip(positions, limits)]
            y = _gather_pixels(g, x, [g.Round(p) if ties_to_even else round_half_away(g, p) for p in positions])
        return g.reshape(y, [*g.sizes(x)[:2], *g.sizes(grid)[1:-1]])


@register("affine_grid")
class AffineGrid(Mapper):
    def opset7(self, g: Builder, input: Value, output_shape: list[Int], *, align_corners: bool) -> Value:
        if len(output_shape) not in (4, 5):
            raise Unsupported(f"the output shape has {len(output_shape)} entries, not 4 or 5")
        spatial = output_shape[2:]
        count, columns = len(spatial), []
        for axis, size in enumerate(spatial):
            steps, length = g.arange(size, input.dtype), g.cast(size, input.dtype)
            coordinates = steps * 2 / (length - 1) - 1 if align_corners else (steps * 2 + 1) / length - 1
            columns.append(g.expand(align_to_axis(g, coordinates, axis, count), spatial))
        base = g.reshape(g.stack([*reversed(columns), g.full(spatial, 1, input.dtype)], count), [-1, count + 1])
        return g.reshape(g.MatMul(base, g.transpose(input, [0, 2, 1])), [g.size(input, 0), *spatial, count])


@register("deformable_conv")
class DeformableConvolution(Mapper):
    """Before opset 19: sample the input for each kernel element, then apply a 1x1 convolution to the samples."""

    limits = f"before opset 19, kernels of up to {_MAX_KERNEL_SIZE} elements"
    ignores = ("im2col_step",)

    def opset11(
        self,
        g: Builder,
        x: Value,
        offset: Value,
        filter: Value,
        mask: Value | None,
        *,
        strides: list[int],
        paddings: list[int],
        dilations: list[int],
        deformable_groups: int,
        groups: int,
    ) -> Value:
        window, paddings = [filter.known_size(2), filter.known_size(3)], require_length(2, paddings, "paddings")
        strides, dilations = (
            require_positive_per_axis("strides", strides, 2),
            require_positive_per_axis("dilations", dilations, 2),
        )
        groups, offset_groups = require_positive_per_axis("the numbers of groups", [groups, deformable_groups], 2)
        if g.opset >= 19 and "DeformConv" not in g.avoid:
            geometry = {"kernel_shape": window, "strides": strides, "dilations": dilations, "pads": paddings * 2}
            return g.DeformConv(x, filter, offset, None, mask, group=groups, offset_group=offset_groups, **geometry)
        batch, channels, kernel_size = g.size(x, 0), filter.known_size(1) * groups, window[0] * window[1]
        if kernel_size > _MAX_KERNEL_SIZE:
            raise Unsupported(f"the kernel has {kernel_size} elements; the limit is {_MAX_KERNEL_SIZE}")
        height, width = require_length(2, get_spatial_dims(g, offset), "the offsets' size")
        shifts = g.reshape(offset, [batch * offset_groups, kernel_size, 2, height, width])
        positions = []
        for i, count in enumerate((height, width)):
            tap = g.const(
                [divmod(tap, window[1])[i] * dilations[i] - paddings[i] for tap in range(kernel_size)], x.dtype
            )
            base_positions = align_to_axis(g, tap, 0, 3) + align_to_axis(
                g, g.arange(count, x.dtype) * strides[i], i + 1, 3
            )
            positions.append(g.reshape(shifts[:, :, i] + base_positions, [batch * offset_groups, 1, -1]))
        samples = _sample_bilinear(
            g, g.reshape(x, [batch * offset_groups, channels // offset_groups, *get_spatial_dims(g, x)]), positions
        )
        if mask is not None:
            samples = samples * g.reshape(mask, [batch * offset_groups, 1, -1])
        columns = g.reshape(samples, [batch, channels * kernel_size, height, width])
        return g.Conv(columns, g.reshape(filter, [g.size(filter, 0), -1, 1, 1]), kernel_shape=[1, 1], group=groups)


def _sample_bilinear(g: Builder, image: Value, positions: Sequence[Value]) -> Value:
    """`_interpolate_linear`, in one node where the opset has it."""
    if not _has_grid_sample(g, image):
        return _interpolate_linear(g, image, positions)
    grid = [(p * 2 + 1) / g.cast(size, p.dtype) - 1 for p, size in zip(positions, get_spatial_dims(g, image))]
    return g.squeeze(g.GridSample(image, g.stack(grid[::-1], 3)), [2])
