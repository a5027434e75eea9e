"""The minimum-area rectangle of each connected component, as OpenCV's minAreaRect computes it."""

from __future__ import annotations

from typing import NamedTuple

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Value
from paddlemap.core.passes.image_processing.text.components import Runs
from paddlemap.core.passes.image_processing.text.segments import (
    expand_segments,
    find_indices,
    reduce_segments,
    rotate_vector,
)
from paddlemap.core.tensors.dtypes import FLOAT32


class Rectangles(NamedTuple):
    centers: Value  # [count, 2], as (x, y)
    directions: Value  # [count, 2]: the unit vector along `widths`
    widths: Value  # [count, 1]
    heights: Value  # [count, 1]


def find_minimum_rectangles(g: Builder, runs: Runs) -> Rectangles:
    """One side of the rectangle lies on an edge of the convex hull, so each edge is a candidate."""
    x, y, component_ids = _find_convex_hulls(g, runs)
    vertex_counts = reduce_segments(g, g.full_like(x, 1), component_ids, runs.component_count, "add")
    x, y, edge_count = g.cast(x, FLOAT32), g.cast(y, FLOAT32), g.size(component_ids, 0)
    # The last vertex of a hull points at the next hull. That is one more candidate, and the top edge is horizontal.
    dx, dy = rotate_vector(g, x, -1) - x, rotate_vector(g, y, -1) - y
    dy = g.Where(g.Equal(component_ids, rotate_vector(g, component_ids, -1)), dy, 0.0)
    dx = g.Where(g.Equal(dy, 0.0), 1.0, dx)
    length = g.Sqrt(dx * dx + dy * dy)
    dx, dy = dx / length, dy / length

    edge_ids, offsets = expand_segments(g, g.Gather(vertex_counts, component_ids))
    first_vertices = g.Gather(g.CumSum(vertex_counts, 0, exclusive=1), component_ids)
    vertex_ids = g.Gather(first_vertices, edge_ids) + offsets
    relative_x, relative_y = (g.Gather(z, vertex_ids) - g.Gather(z, edge_ids) for z in (x, y))
    cosines, sines = g.Gather(dx, edge_ids), g.Gather(dy, edge_ids)

    def measure_projections(projections: Value) -> tuple[Value, Value]:
        """Return the midpoint and the extent for each edge."""
        low = reduce_segments(g, projections, edge_ids, edge_count, "min")
        high = reduce_segments(g, projections, edge_ids, edge_count, "max")
        return (low + high) * 0.5, high - low

    along, widths = measure_projections(relative_x * cosines + relative_y * sines)
    across, heights = measure_projections(relative_y * cosines - relative_x * sines)
    areas = widths * heights
    min_areas = g.Gather(reduce_segments(g, areas, component_ids, runs.component_count, "min"), component_ids)
    minimal_edges = g.Where(g.Equal(areas, min_areas), g.arange(edge_count), 0)
    best_edges = reduce_segments(g, minimal_edges, component_ids, runs.component_count, "max")
    centers = g.stack([x + along * dx - across * dy, y + along * dy + across * dx], 1)
    fields = centers, g.stack([dx, dy], 1), widths[:, None], heights[:, None]
    return Rectangles(*(g.Gather(field, best_edges) for field in fields))


def _find_convex_hulls(g: Builder, runs: Runs) -> tuple[Value, Value, Value]:
    """Return x, y and the component of each hull vertex: down the left side, then up the right side."""
    tops = reduce_segments(g, runs.rows, runs.component_ids, runs.component_count, "min")
    heights = reduce_segments(g, runs.rows, runs.component_ids, runs.component_count, "max") - tops + 1
    component_ids, offsets = expand_segments(g, heights * 2)
    point_count, point_heights = g.size(component_ids, 0), g.Gather(heights, component_ids)
    is_left = offsets < point_heights
    row_offsets = g.Where(is_left, offsets, point_heights * 2 - 1 - offsets)
    y = g.Gather(tops, component_ids) + row_offsets
    ends = g.CumSum(heights * 2, 0)
    left_indices = g.Gather(ends - heights * 2 - tops, runs.component_ids) + runs.rows
    right_indices = g.Gather(ends - 1 + tops, runs.component_ids) - runs.rows
    x = g.Where(
        is_left,
        reduce_segments(g, runs.first_columns, left_indices, point_count, "min"),
        reduce_segments(g, runs.last_columns, right_indices, point_count, "max"),
    )
    is_extreme_row = g.Equal(row_offsets, 0) | g.Equal(row_offsets, point_heights - 1)

    def remove_concave_points(_: Value, indices: Value) -> list[Value]:
        dx, dy = (z - rotate_vector(g, z, 1) for z in (g.Gather(x, indices), g.Gather(y, indices)))
        is_convex = dx * rotate_vector(g, dy, -1) < dy * rotate_vector(g, dx, -1)
        remaining_indices = g.Gather(indices, find_indices(g, is_convex | g.Gather(is_extreme_row, indices)))
        return [g.size(remaining_indices, 0) < g.size(indices, 0), remaining_indices]  # type: ignore[list-item]

    (vertices,) = g.Loop(remove_concave_points, [g.arange(point_count)], condition=g.const(True))
    return g.Gather(x, vertices), g.Gather(y, vertices), g.Gather(component_ids, vertices)
