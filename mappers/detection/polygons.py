"""IoU of simple polygons, such as rotated boxes. Each polygon is a row of x1, y1, x2, y2, ..."""

from typing import NamedTuple

from paddlemap import Builder, Value
from paddlemap.core.tensors.dtypes import FLOAT64

_MIN_IOU = 1e-7  # Paddle sums areas in float32, where a smaller IoU is indistinguishable from 0


class _Edges(NamedTuple):
    x: Value
    y: Value
    dx: Value
    dy: Value

    def interpolate_y(self, g: Builder, x: Value) -> Value:
        return self.y + (x - self.x) * self.dy / (self.dx + g.cast(g.Equal(self.dx, 0), FLOAT64))

    def compute_area(self, g: Builder) -> Value:
        return g.Abs(g.ReduceSum(self.dx * (self.y + self.dy / 2), [1, 2], keepdims=False))


def _compute_edges(g: Builder, polygons: Value, broadcast_axis: int) -> _Edges:
    coordinates = g.cast(polygons, FLOAT64)
    x, y = coordinates[:, 0::2], coordinates[:, 1::2]
    dx, dy = (g.concat([start[:, 1:], start[:, :1]], 1) - start for start in (x, y))
    return _Edges(*(g.unsqueeze(part, [broadcast_axis]) for part in (x, y, dx, dy)))


def compute_bounds(g: Builder, polygons: Value) -> list[Value]:
    """Return the minimum and maximum (x, y) of each polygon's axis-aligned bounding box."""
    points = g.stack([polygons[..., 0::2], polygons[..., 1::2]], -2)
    return [g.ReduceMin(points, [-1], keepdims=False), g.ReduceMax(points, [-1], keepdims=False)]


def compute_iou(g: Builder, first: Value, second: Value) -> Value:
    """Compute intersection over union, row by row.

    A polygon's area is the signed sum of the areas under its edges. So the intersection is the signed sum, over all
    pairs of edges, of the area under the lower edge. All terms cancel except half the area between the two edges.
    """
    a, b = _compute_edges(g, first, 2), _compute_edges(g, second, 1)
    left = g.Max(a.x + g.Min(a.dx, 0), b.x + g.Min(b.dx, 0))
    right = g.Max(left, g.Min(a.x + g.Max(a.dx, 0), b.x + g.Max(b.dx, 0)))
    start, end = (a.interpolate_y(g, x) - b.interpolate_y(g, x) for x in (left, right))
    gaps = g.Abs(start) + g.Abs(end)
    area_between = (right - left) * (gaps / 2 + g.Min(start * end, 0) / g.Max(gaps, 1e-300))  # less where they cross
    intersection = g.Abs(g.ReduceSum(area_between * g.Sign(a.dx) * g.Sign(b.dx), [1, 2], keepdims=False)) / 2
    areas = a.compute_area(g), b.compute_area(g)
    iou = intersection / (areas[0] + areas[1] - intersection)
    return g.cast(g.Where((g.Min(*areas) > 0) & (iou > _MIN_IOU), iou, 0), first.dtype)
