"""Cut quadrilaterals out of an image and turn them into the input of a line model, with one resampling."""

from __future__ import annotations

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.builder.tensor_builder import Int
from paddlemap.core.image_tasks.ocr import VERTICAL_ASPECT_RATIO, LineFormat
from paddlemap.core.image_tasks.steps import Arithmetic, compute_output_size
from paddlemap.core.onnx_ir.graph import Value
from paddlemap.core.passes.image_processing.text.regions import measure_sides
from paddlemap.core.tensors.dtypes import FLOAT32, INT64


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


def compute_widths(g: Builder, boxes: Value, line_format: LineFormat) -> list[Value]:
    """Return the width of each crop at the model's height, before and after padding."""
    (heights, widths), math = measure_crops(g, boxes), Arithmetic(g.Min, g.Max, g.Div)
    resized_widths = compute_output_size(line_format.resize, heights, widths, math)[1]
    results = resized_widths, line_format.compute_padded_width(resized_widths, math)
    return [g.full_like(widths, result) if isinstance(result, int) else result for result in results]


def compute_homographies(g: Builder, boxes: Value, pixels: Value) -> Value:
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


def emit_crops(
    g: Builder, pixels: Value, homographies: Value, widths: Value, padded_width: Int, line_format: LineFormat
) -> Value:
    """Return the normalized [batch, 3, height, padded_width] crops of the RGB `pixels` [1, 3, height, width]."""
    height, batch_size = line_format.height, g.size(widths, 0)
    u = (g.arange(padded_width, FLOAT32) + 0.5) / g.cast(widths, FLOAT32)[:, None, None]
    is_inside, u = g.cast(u < 1.0, FLOAT32)[:, None], g.Min(u, 1.0)
    v = (np.arange(height) + 0.5) / height
    column_weights, row_weights = g.stack([1.0 - u, u], 3), g.const(np.stack([1 - v, v], 1), FLOAT32)

    def interpolate_corners(coordinates: list[int]) -> Value:
        edges = g.MatMul(column_weights, g.Gather(homographies, coordinates, axis=3))
        return g.MatMul(row_weights, g.Reshape(edges, [0, 2, -1]))

    grid = g.reshape(interpolate_corners([0, 1]) / interpolate_corners([2, 2]), [1, batch_size * height, -1, 2])
    crops = g.GridSample(pixels, grid)
    crops = g.transpose(g.reshape(crops, [3, batch_size, height, padded_width]), [1, 0, 2, 3])
    if line_format.channel_order == "BGR":
        crops = g.Gather(crops, [2, 1, 0], axis=1)
    normalize = line_format.normalize
    mean, std = np.reshape(normalize.mean, (3, 1, 1)), np.reshape(normalize.std, (3, 1, 1))
    return crops * (is_inside * g.const(normalize.scale / std, FLOAT32)) + is_inside * g.const(-mean / std, FLOAT32)
