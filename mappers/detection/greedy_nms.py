"""Greedy NMS with ONNX's NonMaxSuppression, and with a Loop where that node would differ from Paddle."""

import math
from collections.abc import Callable
from functools import partial

from paddlemap import Builder, Unsupported, Value
from paddlemap.core.tensors.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from paddlemap.mappers.detection import overlaps, polygons
from paddlemap.mappers.detection.selection import split_corners
from paddlemap.mappers.math.reduction import reduce_any, reduce_sum

# Maps each class's best box and the mask of undecided boxes to the best box's IoU with every box.
IouFunction = Callable[[Value, Value], Value]
NO_LIMIT = 2**31 - 1
POLYGON_LENGTHS = (8, 16, 24, 32)


def suppress_boxes(
    g: Builder,
    boxes: Value,
    scores: Value,
    limit: int,
    iou_threshold: float,
    score_threshold: float | None,
    offset: int,
    eta: float = 1,
    has_positive_area: bool = False,
) -> list[Value]:
    """Return the batch, class and box index of each selected box.

    `boxes` is [batch, box, coordinate] and `scores` is [batch, class, box]. `offset` is 1 if the second corner is the
    last pixel inside the box. With no `score_threshold` this is Paddle's `nms`, which computes IoU as ONNX does. So do
    the other operators if `has_positive_area` is set and `offset` is 0.
    """
    if g.nms_form == "static":
        raise Unsupported("--static-nms covers only multiclass and matrix NMS; use --partition instead")
    if iou_threshold < 0:
        raise Unsupported(f"the overlap threshold {iou_threshold} is negative")
    if FLOAT64 in (boxes.dtype, scores.dtype):
        raise Unsupported("ONNX's NonMaxSuppression takes no float64; cast the boxes and scores to float32")
    boxes, scores, limit = g.cast(boxes, FLOAT32), g.cast(scores, FLOAT32), NO_LIMIT if limit < 0 else limit
    threshold, is_adaptive = g.const(min(iou_threshold, 1), FLOAT32), eta < 1 and iou_threshold > 0.5
    if score_threshold is not None and boxes.dims[-1] in POLYGON_LENGTHS:
        compute_iou = partial(_compute_polygon_iou, g, boxes, polygons.compute_bounds(g, boxes[:, None]))
        scores = _emit_suppression_loop(
            g, g.const(True), compute_iou, scores, limit, iou_threshold, score_threshold, eta
        )
        boxes, offset = g.full([*g.sizes(boxes)[:2], 4], 0.0), 0  # the node only lists the selected boxes
    elif score_threshold is not None and (offset or is_adaptive or not has_positive_area):
        needs_loop = (
            g.const(True) if is_adaptive else _has_thin_boxes(g, boxes, scores, score_threshold, iou_threshold, offset)
        )
        scores = _emit_suppression_loop(
            g,
            needs_loop,
            partial(_compute_box_iou, g, boxes, offset),
            scores,
            limit,
            iou_threshold,
            score_threshold,
            eta,
        )
        threshold = g.Where(needs_loop, 1, threshold)  # the node then only lists the selected boxes
    min_corner, max_corner = split_corners(g, boxes)
    # ONNX would swap the corners of an inverted box; in Paddle its area is 0.
    max_corner = (
        g.Where(max_corner < min_corner, min_corner, max_corner + offset) if offset else g.Max(min_corner, max_corner)
    )
    min_score = None if score_threshold is None else g.const(score_threshold, FLOAT32)
    selected_indices = g.NonMaxSuppression(g.concat([min_corner, max_corner], -1), scores, limit, threshold, min_score)
    return [selected_indices[:, column] for column in range(3)]


def _has_thin_boxes(
    g: Builder, boxes: Value, scores: Value, score_threshold: float, iou_threshold: float, offset: int
) -> Value:
    """Return whether ONNX's IoU could select different boxes than Paddle's, which is rare.

    In Paddle two touching zero-area boxes suppress each other, and pixel boxes do not overlap across a gap of less
    than a pixel. That gap would give an IoU of at most 1 / (both widths + 1).
    """
    min_corner, max_corner = split_corners(g, boxes)
    min_side = g.ReduceMin(max_corner - min_corner, [-1], keepdims=False)
    is_candidate = g.ReduceMax(scores, [1], keepdims=False) > score_threshold
    max_thin_side = 0 if not offset else 1 / iou_threshold - 1 if iou_threshold else math.inf
    return reduce_any(g, is_candidate & (min_side < 0)) | (
        reduce_sum(g, g.cast(is_candidate & (min_side <= max_thin_side), FLOAT32)) > 1
    )


def _gather_best_boxes(g: Builder, boxes: Value, best_index: Value) -> Value:
    """Return the box at each class's `best_index`, as [batch, class, 1, coordinate]."""
    batch, count, _ = g.sizes(boxes)
    return g.Gather(g.Flatten(boxes, axis=2), g.arange(batch)[:, None, None] * count + best_index)


def _compute_box_iou(g: Builder, boxes: Value, offset: int, best_index: Value, is_undecided: Value) -> Value:
    features, best_features = (
        overlaps.compute_box_features(g, x, offset) for x in (boxes[:, None], _gather_best_boxes(g, boxes, best_index))
    )
    iou = g.squeeze(overlaps.compute_iou(g, features, best_features, offset), [2])
    return g.Where(iou <= math.inf, iou, math.inf)


def _compute_polygon_iou(
    g: Builder, boxes: Value, bounds: list[Value], best_index: Value, is_undecided: Value
) -> Value:
    """Polygon IoU is expensive, so compute it only for undecided polygons whose bounds intersect the best one's."""
    best_boxes = _gather_best_boxes(g, boxes, best_index)
    (min_corner, max_corner), (best_min, best_max) = bounds, polygons.compute_bounds(g, best_boxes)
    for axis in range(2):
        is_undecided = (
            is_undecided & (min_corner[..., axis] < best_max[..., axis]) & (max_corner[..., axis] > best_min[..., axis])
        )
    pairs = g.transpose(g.NonZero(is_undecided), [1, 0])
    ious = polygons.compute_iou(g, g.GatherND(boxes, pairs[:, ::2]), g.GatherND(best_boxes[:, :, 0], pairs[:, :2]))
    return g.ScatterND(g.full_like(is_undecided, 0, FLOAT32), pairs, ious)


def _emit_suppression_loop(
    g: Builder,
    is_enabled: Value,
    compute_iou: IouFunction,
    scores: Value,
    limit: int,
    iou_threshold: float,
    score_threshold: float,
    eta: float,
) -> Value:
    """Set suppressed scores to -inf. Each iteration selects the best undecided box of every image and class."""

    def select_next_box(
        _: Value, remaining_scores: Value, is_decided: Value, max_iou: Value, threshold: Value
    ) -> list[Value]:
        undecided_scores = g.Where(is_decided, -math.inf, remaining_scores)
        best_index = g.ArgMax(undecided_scores, axis=2)
        max_iou = g.Max(max_iou, compute_iou(best_index, undecided_scores > score_threshold))
        threshold = g.Where(threshold > 0.5, threshold * eta, threshold) if eta < 1 else threshold
        is_decided = is_decided | g.Equal(g.arange(g.size(scores, 2)), best_index)
        remaining_scores = g.Where(is_decided | (max_iou <= threshold), remaining_scores, -math.inf)
        return [
            reduce_any(g, ~is_decided & (remaining_scores > score_threshold)),
            remaining_scores,
            is_decided,
            max_iou,
            threshold,
        ]

    def emit_loop() -> list[Value]:
        initial_state = [
            g.Max(scores, -math.inf),  # a copy, since OpenCV's Loop overwrites its inputs
            g.full_like(scores, False, BOOL),
            g.full_like(scores, 0.0),
            g.const([iou_threshold], FLOAT32),
        ]
        loop_scores = g.Loop(select_next_box, initial_state, condition=g.const(True), count=g.const(limit, INT64))[0]
        loop_scores.shape = scores.shape
        return [loop_scores]

    # After a Loop without iterations, OpenCV uses one buffer for two tensors.
    final_scores: Value = g.If(is_enabled & (g.Size(scores) > 0), emit_loop, lambda: [scores])[0]
    final_scores.shape = scores.shape
    return final_scores
