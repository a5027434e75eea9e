"""DB's postprocessing: from a map of text probabilities to scored quadrilaterals, by PaddleOCR's rules."""

from __future__ import annotations

from collections.abc import Sequence

from paddlemap.core.builder.builder import Builder
from paddlemap.core.builder.tensor_builder import Int
from paddlemap.core.errors import PaddlemapError
from paddlemap.core.image_tasks.config import MIN_TEXT_SIDE, TaskConfig
from paddlemap.core.image_tasks.steps import Normalize, Resize
from paddlemap.core.onnx_ir.graph import Value
from paddlemap.core.passes.image_processing.text.components import find_components
from paddlemap.core.passes.image_processing.text.reading_order import sort_boxes
from paddlemap.core.passes.image_processing.text.rectangles import Rectangles, find_minimum_rectangles
from paddlemap.core.passes.image_processing.text.segments import expand_segments, find_indices, reduce_segments
from paddlemap.core.tensors.dtypes import FLOAT32, INT64

_TOLERANCE = 1e-3  # in pixels, for coordinates that are integers except for rounding error
_INFINITY = 1e9


def check_map_covers_image(config: TaskConfig) -> None:
    """A box is mapped to the image by a scale alone, which is wrong after a step that crops or pads."""
    if steps := [step for step in config.steps if not isinstance(step, (Resize, Normalize))]:
        raise PaddlemapError(f"Text boxes cannot be mapped back through the preprocessing step {steps[0]}.")


def emit_text_boxes(
    g: Builder, probabilities: Value, image_size: Sequence[Int], config: TaskConfig, is_right_to_left: bool = False
) -> tuple[Value, Value]:
    """Return the boxes [n, 4, 2] and scores [n] of a [height, width] map, in reading order.

    The corners are pixels of an image of `image_size` (height, width), clockwise from the top left.
    """
    rectangles = find_minimum_rectangles(g, find_components(g, probabilities > config.pixel_threshold))
    widths, heights = rectangles.widths, rectangles.heights
    scores = _compute_mean_probabilities(g, probabilities, _compute_corners(g, rectangles))
    growth = widths * heights * config.unclip_ratio / g.Max(widths + heights, 1.0)  # twice area * ratio / perimeter
    limits = g.cast(g.vector(image_size[::-1]), FLOAT32)
    scale = limits / g.cast(g.vector(g.sizes(probabilities)[::-1]), FLOAT32)
    corners = _compute_corners(g, rectangles._replace(widths=widths + growth, heights=heights + growth))
    boxes = g.Min(g.Max(g.Round(corners * scale), 0.0), limits - 1.0)
    shortest_sides = g.ReduceMin(measure_sides(g, boxes), [1], keepdims=0)
    is_large = (g.Min(widths, heights)[:, 0] > MIN_TEXT_SIDE - _TOLERANCE) & (shortest_sides >= MIN_TEXT_SIDE + 1.0)
    indices = find_indices(g, is_large & (scores >= config.box_threshold))
    indices = g.Gather(indices, sort_boxes(g, g.Gather(boxes, indices), is_right_to_left))
    return g.Gather(boxes, indices), g.Gather(scores, indices)


def emit_batched_text_boxes(g: Builder, maps: Value, image_size: Sequence[Int], config: TaskConfig) -> list[Value]:
    """As `emit_text_boxes` for each of `maps`, padded with zeros to the largest number of boxes."""

    def append_image(index: Value, *batches: Value) -> list[Value | None]:
        results = [result[None] for result in emit_text_boxes(g, maps[index], image_size, config)]
        box_count = g.Max(g.size(batches[1], 1), g.size(results[1], 1))

        def pad_boxes(x: Value) -> Value:
            return g.Pad(x, g.vector([0] * (x.rank + 1) + [box_count - g.size(x, 1)] + [0] * (x.rank - 2)))

        return [None, *(g.concat([pad_boxes(batch), pad_boxes(x)], 0) for batch, x in zip(batches, results))]

    return g.Loop(append_image, [g.full([0, 0, 4, 2], 0.0), g.full([0, 0], 0.0)], count=g.size(maps, 0))


def measure_sides(g: Builder, boxes: Value) -> Value:
    """Return the lengths [n, 4] of the top, right, bottom and left sides."""
    edges = g.Gather(boxes, [1, 2, 3, 0], axis=1) - boxes
    squares = edges * edges
    return g.Sqrt(squares[..., 0] + squares[..., 1])


def _compute_corners(g: Builder, rectangles: Rectangles) -> Value:
    """Return [count, 4, 2], clockwise. The two leftmost corners are the first and the last."""
    normals = g.Gather(rectangles.directions, [1, 0], axis=1) * [-1.0, 1.0]
    first, second = rectangles.directions * rectangles.widths, normals * rectangles.heights
    is_first_horizontal = g.Abs(first[:, :1]) >= g.Abs(second[:, :1])
    right, down = g.Where(is_first_horizontal, first, second), g.Where(is_first_horizontal, second, -first)
    signs = g.Where(right[:, :1] < 0.0, -0.5, 0.5)
    right, down = right * signs, down * signs
    return rectangles.centers[:, None] + g.stack([-right - down, right - down, right + down, down - right], 1)


def _compute_mean_probabilities(g: Builder, probabilities: Value, corners: Value) -> Value:
    """Average over the pixels that OpenCV's fillPoly draws for the truncated `corners`, one row at a time."""
    height, width = g.sizes(probabilities)
    corners = g.Floor(corners + _TOLERANCE)
    limits = g.cast(g.vector([width, height]), FLOAT32) - 1.0
    low, high = (g.Min(g.Max(reduce(corners, [1], keepdims=0), 0.0), limits) for reduce in (g.ReduceMin, g.ReduceMax))
    box_ids, offsets = expand_segments(g, g.cast(high[:, 1] - low[:, 1], INT64) + 1)
    rows = g.Gather(low[:, 1], box_ids) + g.cast(offsets, FLOAT32)
    edges = g.Gather(corners, [1, 2, 3, 0], axis=1) - corners
    x, y, dx, dy = (g.Gather(points[..., axis], box_ids) for points in (corners, edges) for axis in (0, 1))
    # The outline is drawn too, which moves each edge outward by half a pixel along its minor axis.
    slack = g.Max(g.Abs(dx), g.Abs(dy)) * 0.5
    crossings = x + ((rows[:, None] - y) * dx + slack) / g.Where(g.Equal(dy, 0.0), 1.0, dy)
    crossings -= _TOLERANCE  # of two pixels that are equally near an edge, only the left one is drawn
    starts = g.Ceil(g.ReduceMax(g.Where(dy < 0.0, crossings, -_INFINITY), [1], keepdims=0))
    ends = g.Floor(g.ReduceMin(g.Where(dy > 0.0, crossings, _INFINITY), [1], keepdims=0)) + 1.0
    left, right = g.Gather(low[:, 0], box_ids), g.Gather(high[:, 0], box_ids) + 1.0
    starts = g.Min(g.Max(starts, left), right)
    ends = g.Min(g.Max(ends, starts), right)
    prefix_sums = g.flatten(g.CumSum(g.Pad(probabilities, [0, 1, 0, 0]), 1))
    row_starts = g.cast(rows, INT64) * (width + 1)
    sums = g.Gather(prefix_sums, row_starts + g.cast(ends, INT64)) - g.Gather(
        prefix_sums, row_starts + g.cast(starts, INT64)
    )
    totals, areas = (reduce_segments(g, terms, box_ids, g.size(corners, 0), "add") for terms in (sums, ends - starts))
    return totals / g.Max(areas, 1.0)
