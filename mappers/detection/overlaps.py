"""Paddle's intersection over union (IoU) of axis-aligned boxes, which every form of NMS uses."""

import math
from collections.abc import Sequence

from paddlemap import Builder, Value
from paddlemap.mappers.detection.boxes import compute_areas
from paddlemap.mappers.detection.selection import split_corners


def compute_box_features(g: Builder, boxes: Value, offset: int) -> list[Value]:
    """Return [..., feature, box] tensors: (-x1, -y1, x2, y2), the areas, and (-x2, -y2, x1, y1).

    With these signs, one Min gives an intersection, and one subtraction tells whether two boxes are disjoint.
    """
    low, high = (g.swap_axes(corner, -1, -2) for corner in split_corners(g, boxes))
    areas = compute_areas(g, boxes, offset)[..., None, :]
    return [g.concat([-low, high], -2), areas, g.concat([-high, low], -2)]


def compute_iou(g: Builder, boxes: Sequence[Value], others: Sequence[Value], offset: int) -> Value:
    """Return Paddle's IoU, with the feature axis kept. It is NaN for two touching boxes without area."""
    (edges, areas, _), (other_edges, other_areas, other_opposite_edges) = boxes, others
    negated_low, high = g.split(g.Min(edges, other_edges), [2, 2], -2)
    width, height = g.split(high + negated_low + offset if offset else high + negated_low, [1, 1], -2)
    intersection = width * height
    is_disjoint = g.ReduceMin(edges - other_opposite_edges, [-2]) < 0
    return g.Where(is_disjoint, 0, intersection / (areas + other_areas - intersection))


def compute_iou_matrix(g: Builder, boxes: Sequence[Value], others: Sequence[Value], offset: int) -> Value:
    """Return the [..., other, box] IoUs of two sets of box features, with 0 for NaN, which matrix NMS ignores."""
    other_columns = [g.swap_axes(feature, -1, -2)[..., None] for feature in others]
    iou = compute_iou(g, [feature[..., None, :, :] for feature in boxes], other_columns, offset)
    iou = g.squeeze(iou, [iou.rank - 2])
    return g.Where(iou <= math.inf, iou, 0)
