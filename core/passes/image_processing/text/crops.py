"""Cut quadrilaterals out of an image and turn them into the input of a line model."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.image_tasks.ocr import VERTICAL_ASPECT_RATIO, LineFormat
from paddlemap.core.image_tasks.steps import Arithmetic, compute_output_size
from paddlemap.core.onnx_ir.graph import Value
from paddlemap.core.passes.image_processing.text.regions import measure_sides
from paddlemap.core.tensors.dtypes import FLOAT32, INT64


class Crops(NamedTuple):
    """One row for each line."""

    homographies: Value
    heights: Value  # in the image
    widths: Value  # at the model's height
    padded_widths: Value


def rotate_corners(g: Builder, boxes: Value, condition: Value, quarter_turns: int) -> Value:
    """Rotate the crops of `boxes` counterclockwise where `condition` holds."""
    return g.Where(condition[:, None, None], g.Gather(boxes, (np.arange(4) + quarter_turns) % 4, axis=1), boxes)


def measure_crops(g: Builder, boxes: Value) -> tuple[Value, Value]:
    """Return the heights and the widths of the crops, in whole pixels."""
    sides = g.cast(measure_sides(g, boxes), INT64)
    return g.Max(sides[:, 1], sides[:, 3]), g.Max(sides[:, 0], sides[:, 2])


def rotate_vertical_lines(g: Builder, boxes: Value) -> Value:
    heights, widths = (g.cast(side, FLOAT32) for side in measure_crops(g, boxes))
    return rotate_corners(g, boxes, heights >= widths * VERTICAL_ASPECT_RATIO, 1)


def locate_crops(g: Builder, boxes: Value, pixels: Value, line_format: LineFormat) -> Crops:
    (heights, widths), math = measure_crops(g, boxes), Arithmetic(g.Min, g.Max, g.Div)
    resized_widths = compute_output_size(line_format.resize, heights, widths, math)[1]
    results = resized_widths, line_format.compute_padded_width(resized_widths, math)
    vectors = (g.full_like(widths, result) if isinstance(result, int) else result for result in results)
    return Crops(_compute_homographies(g, boxes, pixels), heights, *vectors)


def _compute_homographies(g: Builder, boxes: Value, pixels: Value) -> Value:
    """Return [n, 2, 2, 3]: each box's corners by row and column, in GridSample's homogeneous coordinates.

    With the area of the other three corners as each corner's weight, bilinear interpolation of these coordinates
    is the perspective transform. Positive weights keep it finite for a degenerate box.
    """
    first, second, third = (g.Gather(boxes, (np.arange(4) + shift) % 4, axis=1) for shift in (1, 2, 3))
    incoming, outgoing = second - first, third - second
    weights = g.Max(incoming[..., :1] * outgoing[..., 1:] - incoming[..., 1:] * outgoing[..., :1], 1.0)
    # Between pixel centers no sample needs padding, and ONNX Runtime is three times as fast with the default one.
    points = g.Max(boxes, 0.5) * 2.0 / g.cast(g.vector(g.sizes(pixels)[:1:-1]), FLOAT32) - 1.0
    return g.Gather(g.concat([points * weights, weights], 2), np.array([[0, 1], [3, 2]]), axis=1)


def sample_crops(g: Builder, pixels: Value, crops: Crops, line_format: LineFormat) -> Value:
    """Return the normalized [batch, 3, height, width] crops of the RGB `pixels` [1, 3, height, width].

    GridSample is slow, so a small line is sampled at its own height, and a MatMul interpolates the other rows.
    """
    batch_size, width = g.size(crops.widths, 0), line_format.static_width or crops.padded_widths[0]
    row_count = g.Min(g.ReduceMax(crops.heights, keepdims=0), line_format.height)
    u = (g.arange(width, FLOAT32) + 0.5) / g.cast(crops.widths, FLOAT32)[:, None, None]
    is_padded = line_format.static_width or line_format.width_buckets
    mask, u = (g.cast(u < 1.0, FLOAT32)[:, None], g.Min(u, 1.0)) if is_padded else (g.const(1.0), u)
    v = (g.arange(row_count, FLOAT32) + 0.5) / g.cast(row_count, FLOAT32)
    column_weights, row_weights = g.stack([1.0 - u, u], 3), g.stack([1.0 - v, v], 1)

    def interpolate_corners(coordinates: list[int]) -> Value:
        edges = g.MatMul(column_weights, g.Gather(crops.homographies, coordinates, axis=3))
        return g.MatMul(row_weights, g.Reshape(edges, [0, 2, -1]))

    grid = g.reshape(interpolate_corners([0, 1]) / interpolate_corners([2, 2]), [1, batch_size * row_count, -1, 2])
    x = g.transpose(g.reshape(g.GridSample(pixels, grid), [3, batch_size, row_count, width]), [1, 0, 2, 3])
    if line_format.channel_order == "BGR":
        x = g.Gather(x, [2, 1, 0], axis=1)
    normalize = line_format.normalize
    mean, std = np.reshape(normalize.mean, (3, 1, 1)), np.reshape(normalize.std, (3, 1, 1))
    x = x * (mask * g.const(normalize.scale / std, FLOAT32)) + mask * g.const(-mean / std, FLOAT32)
    return g.MatMul(_create_resize_matrix(g, row_count, line_format.height), x)


def _create_resize_matrix(g: Builder, input_size: Value, output_size: int) -> Value:
    """Return the [output_size, input_size] weights of a linear resize with half-pixel centers."""
    size = g.cast(input_size, FLOAT32)
    positions = size * g.const((np.arange(output_size)[:, None] + 0.5) / output_size, FLOAT32) - 0.5
    return g.Relu(1.0 - g.Abs(g.Clip(positions, 0.0, size - 1.0) - g.arange(input_size, FLOAT32)))
