"""Pooling over regions of interest."""

import math
from collections.abc import Callable

from paddlemap import Builder, Int, Mapper, Number, Unsupported, Value, Values, register
from paddlemap.core.tensors.dtypes import FLOAT64, INT64
from paddlemap.mappers.common.windows import (
    WindowBounds,
    emit_int_min,
    pad_spatial_axes,
    require_positive_per_axis,
    round_half_away,
)
from paddlemap.mappers.detection.selection import compute_image_indices
from paddlemap.mappers.nn.adaptive_pooling import reduce_max_over_windows

_COUNTS_OR_ONE_IMAGE = "the count of boxes for each image must be given, unless the batch size is 1"

_MAX_KERNEL_OPSET = 21  # ONNX Runtime has no RoiAlign or MaxRoiPool of a later opset


def _loop_over_regions(
    g: Builder, x: Value, images: Value, bins: list[int], pool_region: Callable[[Value, Value], Value]
) -> Value:
    """Stacks `pool(index of the box, index of its image)`, which gives [1, channel, row, column]."""
    pooled = g.Loop(lambda i: [None, pool_region(i, images[i])], [], count=g.size(images, 0))[0]
    return g.reshape(pooled, [-1, g.size(x, 1), *bins])


def _average_samples(g: Builder, x: Value, axis: int, points: Value, is_counted: Value) -> Value:
    """Each bin's mean of the linear samples at `points`, which are [bin, sample] and within the axis.

    A matrix of weights for the whole axis would multiply an infinity by 0 in the bins that do not sample it.
    """
    floor_points = g.Floor(points)
    fraction, is_counted = (g.unsqueeze(part, range(2, 5 - axis)) for part in (points - floor_points, is_counted))
    indices = g.cast(floor_points, INT64)
    first, second = (g.Gather(x, i, axis=axis) for i in (indices, emit_int_min(g, indices + 1, g.size(x, axis) - 1)))
    return g.ReduceMean(g.Where(is_counted, first * (1 - fraction) + second * fraction, 0), [axis + 1], keepdims=False)


def _compute_sample_points(
    g: Builder, start: Value, length: Value, size: Value, bins: int, samples: int
) -> list[Value]:
    """Return the points along one axis of a region, clamped to the image, and their validity, as [bin, sample]."""
    count = g.const(samples, start.dtype) if samples > 0 else g.Max(g.Ceil(length / bins), 1)
    within_bin = (g.arange(count, start.dtype) + 0.5) / count
    points = start + length / bins * (g.arange(bins, start.dtype)[:, None] + within_bin)
    is_counted = (points >= -1) & (points <= size)
    return [g.Min(g.Relu(points), size - 1), is_counted if samples > 0 else is_counted & (length > 0)]


@register("roi_align")
class RoiAlign(Mapper):
    """One node up to opset 21, and from 16 if `aligned`; otherwise a loop over the boxes."""

    limits = _COUNTS_OR_ONE_IMAGE

    def opset11(
        self,
        g: Builder,
        x: Value,
        boxes: Value,
        boxes_num: Value | None,
        *,
        pooled_height: int,
        pooled_width: int,
        spatial_scale: float,
        sampling_ratio: int,
        aligned: bool,
    ) -> Value:
        def pool_region(box: Value, image: Value) -> Value:
            corner = boxes[box] * spatial_scale - 0.5 * aligned
            axes = []
            for axis, count in enumerate(bins):
                start, length = corner[1 - axis], corner[3 - axis] - corner[1 - axis]
                size = g.cast(g.size(x, 2 + axis), x.dtype)
                length = length if aligned else g.Max(length, 1)
                axes.append(_compute_sample_points(g, start, length, size, count, sampling_ratio))
            starts = [g.Floor(g.ReduceMin(points, keepdims=False)) for points, _ in axes]
            ends = [g.cast(g.ReduceMax(points, keepdims=False), INT64) + 2 for points, _ in axes]
            patch = g.slice(x, [0, 2, 3], [image, *starts], [image + 1, *ends])
            for axis, (points, is_counted) in enumerate(axes):
                patch = _average_samples(g, patch, 2 + axis, points - starts[axis], is_counted)
            return patch

        bins = require_positive_per_axis("the output size", [pooled_height, pooled_width], 2)
        images = compute_image_indices(g, boxes, boxes_num, g.size(x, 0))
        if not (16 if aligned else 10) <= g.opset <= _MAX_KERNEL_OPSET:
            return _loop_over_regions(g, x, images, bins, pool_region)
        return g.RoiAlign(
            x,
            boxes,
            images,
            output_height=pooled_height,
            output_width=pooled_width,
            spatial_scale=spatial_scale,
            sampling_ratio=max(sampling_ratio, 0),
            coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        )


def _compute_bin_bounds(g: Builder, boundaries: Value, size: Int, shift: Number = 0) -> WindowBounds:
    """Return the range of pixels that each bin between `boundaries` covers, fully or partly."""
    edges = g.Floor(boundaries[..., :-1]), g.Ceil(boundaries[..., 1:])
    return WindowBounds(*(g.cast(g.Min(g.Relu(edge + shift), g.cast(size, boundaries.dtype)), INT64) for edge in edges))


@register("roi_pool")
class RoiPool(Mapper):
    limits = _COUNTS_OR_ONE_IMAGE

    def opset11(
        self,
        g: Builder,
        x: Value,
        boxes: Value,
        boxes_num: Value | None,
        *,
        pooled_height: int,
        pooled_width: int,
        spatial_scale: float,
    ) -> Values:
        def pool_region(box: Value, image: Value) -> Value:
            corner, bin_bounds = round_half_away(g, boxes[box] * spatial_scale), []
            for axis, count in enumerate(bins):
                start, length = corner[1 - axis], g.Max(corner[3 - axis] - corner[1 - axis] + 1, 1)
                bin_bounds.append(
                    _compute_bin_bounds(g, g.arange(count + 1, x.dtype) * (length / count), g.size(x, 2 + axis), start)
                )
            rows, columns = (bounds.starts < bounds.ends for bounds in bin_bounds)
            return g.Where(rows[:, None] & columns, reduce_max_over_windows(g, x[image][None], bin_bounds, False)[0], 0)

        bins = require_positive_per_axis("the output size", [pooled_height, pooled_width], 2)
        images = compute_image_indices(g, boxes, boxes_num, g.size(x, 0))
        if g.opset > _MAX_KERNEL_OPSET or x.dtype == FLOAT64:
            return (_loop_over_regions(g, x, images, bins, pool_region),)
        regions = g.concat([g.cast(images, boxes.dtype)[:, None], boxes], 1)
        return (g.MaxRoiPool(x, regions, pooled_shape=bins, spatial_scale=spatial_scale),)


@register("psroi_pool")
class PositionSensitiveRoiPool(Mapper):
    """Each bin averages separate channels. Its sum is computed from four corners of an integral image."""

    limits = _COUNTS_OR_ONE_IMAGE

    def opset11(
        self,
        g: Builder,
        x: Value,
        boxes: Value,
        boxes_num: Value | None,
        *,
        pooled_height: int,
        pooled_width: int,
        output_channels: int,
        spatial_scale: float,
    ) -> Value:
        def compute_bounds(column: int, bins: int) -> WindowBounds:
            start = round_half_away(g, boxes[:, column, None]) * spatial_scale
            end = (round_half_away(g, boxes[:, column + 2, None]) + 1) * spatial_scale
            offsets = g.arange(bins + 1, boxes.dtype) * (g.Max(end - start, 0.1) / bins) + start
            return _compute_bin_bounds(g, offsets, g.size(x, 3 - column))

        rows, columns, channels = require_positive_per_axis(
            "the output size", [pooled_height, pooled_width, output_channels], 3
        )
        if x.rank != 4:
            raise Unsupported(f"{x} is not a batch of images")
        padded_input = pad_spatial_axes(g, x, [1, 1, 0, 0])
        batch, _, height, width = g.sizes(padded_input)
        bins = g.reshape(g.arange(rows * columns), [rows, columns])
        plane = compute_image_indices(g, boxes, boxes_num, batch)[:, None, None] * (rows * columns) + bins
        top, bottom = (edge[:, :, None] for edge in compute_bounds(1, rows))
        left, right = (edge[:, None] for edge in compute_bounds(0, columns))

        def sum_bins(values: Value) -> Value:
            integral_image = g.CumSum(g.CumSum(g.cast(values, FLOAT64), 2), 3)
            integral_image = g.Flatten(g.swap_axes(g.reshape(integral_image, [batch, channels, -1]), 1, 2), axis=2)
            offsets = ((plane * height + y) * width for y in (top, bottom))
            top_sums, bottom_sums = (
                g.Gather(integral_image, line + right) - g.Gather(integral_image, line + left) for line in offsets
            )
            return bottom_sums - top_sums

        # An infinity would corrupt all later cumulative sums, so infinities are counted instead. NaN has both signs.
        is_positive_infinite, is_negative_infinite = ~(padded_input < math.inf), ~(padded_input > -math.inf)
        area = g.Max(g.cast((bottom - top) * (right - left), FLOAT64), 1)[..., None]
        mean = g.cast(sum_bins(g.Where(is_positive_infinite | is_negative_infinite, 0, padded_input)) / area, x.dtype)
        for is_infinite, infinity in ((is_positive_infinite, math.inf), (is_negative_infinite, -math.inf)):
            mean = g.Where(sum_bins(is_infinite) > 0, mean + infinity, mean)
        return g.move_axis(mean, 3, 1)
