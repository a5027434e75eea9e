"""Sort text boxes into rows, along the direction in which the page's lines run."""

from __future__ import annotations

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Value
from paddlemap.core.passes.image_processing.text.segments import sort_indices


def sort_boxes(g: Builder, boxes: Value, is_right_to_left: bool) -> Value:
    """Return the indices of `boxes` [n, 4, 2] in reading order, by the rule that docs/guide-ocr.md gives."""
    (indices,) = g.If(
        g.size(boxes, 0) > g.const(0),
        lambda: [_sort_nonempty_boxes(g, boxes, is_right_to_left)],
        lambda: [g.const([])],
    )
    assert isinstance(indices, Value)
    return indices


def _sort_nonempty_boxes(g: Builder, boxes: Value, is_right_to_left: bool) -> Value:
    top_edges, left_edges = boxes[:, 1] - boxes[:, 0], boxes[:, 3] - boxes[:, 0]
    widths, heights = (g.ReduceL2(edges, [1], keepdims=0) for edges in (top_edges, left_edges))
    # The coordinates are integers, so this sum is exact in any order. The 1 keeps it from being zero.
    direction = g.ReduceSum(top_edges, [0], keepdims=0) + g.const([1.0, 0.0])
    direction = direction / g.ReduceL2(direction, [0])
    midpoints = (boxes[:, 0] + boxes[:, 1]) * 0.5
    x, y, cosine, sine = midpoints[:, 0], midpoints[:, 1], direction[0], direction[1]
    radii = g.Min(widths, heights) * 0.5
    along, across = x * cosine + y * sine, y * cosine - x * sine + radii
    vertical_order = sort_indices(g, across)
    sorted_across, sorted_radii = g.Gather(across, vertical_order), g.Gather(radii, vertical_order)

    def find_row_start(index: Value, row_start: Value) -> list[Value | None]:
        distance = sorted_across[index] - sorted_across[row_start]
        row_start = g.Where(distance < g.Min(sorted_radii[index], sorted_radii[row_start]), row_start, index)
        return [None, row_start, row_start]

    row_starts = g.Loop(find_row_start, [g.const(0)], count=g.size(boxes, 0))[1]
    horizontal_order = sort_indices(g, g.Gather(-along if is_right_to_left else along, vertical_order))
    return g.Gather(g.Gather(vertical_order, horizontal_order), sort_indices(g, g.Gather(row_starts, horizontal_order)))
