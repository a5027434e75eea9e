"""Multiclass and matrix NMS whose shapes do not depend on the data.

Each image gets a fixed number of detections. A detection that Paddle does not return has the score -inf.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from paddlemap import Builder, Int, Unsupported, Value
from paddlemap.core.onnx_ir.graph import Node
from paddlemap.core.ops.inference import Type
from paddlemap.core.tensors.dimensions import create_unique_dim, is_possibly_empty
from paddlemap.core.tensors.dtypes import FLOAT32, INT32, INT64
from paddlemap.mappers.detection import overlaps, polygons
from paddlemap.mappers.detection.greedy_nms import POLYGON_LENGTHS
from paddlemap.mappers.detection.selection import select_top
from paddlemap.mappers.math.reduction import reduce_any

_MAX_UNROLLED_STEPS = 1024
_MAX_MATRIX_ELEMENTS = 2**24  # of one IoU tensor in matrix NMS
_BLOCK_SIZE = 32  # the candidates that one iteration of matrix NMS decays


class Detections(NamedTuple):
    """Each field is [image, detection]."""

    scores: Value
    labels: Value
    box_indices: Value


class _Candidates(NamedTuple):
    """The best boxes of each class of each image. A group is one class of one image."""

    scores: Value  # [group, candidate]; -inf up to the score threshold
    boxes: Value  # [group, candidate, coordinate]
    box_indices: Value  # [group, candidate]


def mark_paddable_rows(g: Builder, boxes: Value, scores: Value) -> list[Value]:
    """Emit a PadBoxes node, which the padding pass replaces with `boxes` and `scores` extended by -inf rows."""
    row_count = create_unique_dim()
    types = [Type(x.dtype, (row_count, *x.dims[1:])) for x in (boxes, scores)]
    return g.append_node(Node("PadBoxes", [boxes, scores], {}, g.layer), types)


def _select_candidates(g: Builder, boxes: Value, scores: Value, score_threshold: float, nms_top_k: int) -> _Candidates:
    """Return the `nms_top_k` best boxes of each group.

    `boxes` is [image or 1, class or 1, box, coordinate] and `scores` is [image, class, box].
    """
    if is_possibly_empty(scores.dims[2:]):  # ArgMax and TopK need an element
        scores = g.concat([scores, g.full([*g.sizes(scores)[:2], 1], -math.inf, scores.dtype)], 2)
        boxes = g.concat([boxes, g.full([*g.sizes(boxes)[:2], 1, g.size(boxes, 3)], 0, boxes.dtype)], 2)
    box_count = g.size(scores, 2)
    if nms_top_k < 0 or (isinstance(box_count, int) and box_count <= nms_top_k):
        indices = g.expand(g.arange(box_count), g.sizes(scores))
    else:
        scores, indices = select_top(g, scores, max(nms_top_k, 1))
    scores = g.Where(scores > (score_threshold if nms_top_k else math.inf), scores, -math.inf)
    image_count, class_count = g.sizes(boxes)[:2]
    offsets = (g.arange(image_count)[:, None] * class_count + g.arange(class_count))[..., None] * box_count
    return _Candidates(
        g.Flatten(scores, axis=2),
        g.Gather(g.Flatten(boxes, axis=3), g.Flatten(indices + offsets, axis=2)),
        g.Flatten(indices, axis=2),
    )


def _get_row_count(candidates: _Candidates, class_count: Int, keep_top_k: int) -> int:
    if keep_top_k >= 0:
        return keep_top_k
    if not (isinstance(box_count := candidates.scores.dims[1], int) and isinstance(class_count, int)):
        raise Unsupported("--static-nms with keep_top_k=-1 needs static shapes; fix them with --input-shape")
    return class_count * box_count


def _create_detections(
    g: Builder, candidates: _Candidates, scores: Value, flat_indices: Value, class_count: Int
) -> Detections:
    """Return the detections at `flat_indices`, which index the candidates of all groups."""
    groups = flat_indices / g.size(candidates.scores, 1)
    labels = groups - g.arange(g.size(scores, 0))[:, None] * class_count
    return Detections(scores, labels, g.Gather(g.flatten(candidates.box_indices), flat_indices))


def _create_iou_function(g: Builder, boxes: Value, offset: int) -> Callable[[Value, Value], Value]:
    """Return a function from a group and a flat candidate index, both [image, 1], to [image, 1, candidate] IoUs."""
    if boxes.dims[-1] in POLYGON_LENGTHS:

        def compute_polygon_iou(group: Value, flat_index: Value) -> Value:
            group_boxes = g.Gather(boxes, group)
            best_boxes = g.expand(g.Gather(g.Flatten(boxes, axis=2), flat_index)[:, None], g.sizes(group_boxes))
            iou = polygons.compute_iou(g, g.Flatten(group_boxes, axis=3), g.Flatten(best_boxes, axis=3))
            return g.reshape(iou, g.sizes(group_boxes)[:3])

        return compute_polygon_iou
    features = overlaps.compute_box_features(g, boxes, offset)
    features_by_box = g.Flatten(g.swap_axes(g.concat(features, 1), 1, 2), axis=2)[..., None]

    def compute_box_iou(group: Value, flat_index: Value) -> Value:
        edges, areas = (g.Gather(feature, g.flatten(group)) for feature in features[:2])
        best_features = g.split(g.Gather(features_by_box, g.flatten(flat_index)), [4, 1, 4], 1)
        return overlaps.compute_iou(g, [edges, areas, edges], best_features, offset)

    return compute_box_iou


def _replace_rows(g: Builder, state: Value, groups: Value, rows: Value) -> Value:
    """Replace one row in each of n equal sections of `state`. `groups` is [n, 1] and `rows` is [n, 1, column].

    TensorRT-RTX 1.7 fails to build a Loop that scatters into a carried tensor, and NPUs scatter on the CPU.
    """
    section_count, (group_count, column_count) = g.size(groups, 0), g.sizes(state)
    shape = [section_count, group_count // section_count]
    is_replaced = g.Equal(g.reshape(g.arange(group_count), [*shape, 1]), groups[..., None])
    return g.reshape(g.Where(is_replaced, rows, g.reshape(state, [*shape, column_count])), g.sizes(state))


def select_boxes_greedily(
    g: Builder,
    boxes: Value,
    scores: Value,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    iou_threshold: float,
    eta: float,
    offset: int,
) -> Detections:
    """Return the detections of multiclass NMS by descending score, then by label and by box index.

    Each step selects the best remaining candidate of an image and suppresses within its class. Only a higher score
    suppresses, so `keep_top_k` steps give the same boxes as a full NMS of each class followed by a TopK.
    """
    image_count, class_count, _ = g.sizes(scores)
    candidates = _select_candidates(g, boxes, scores, score_threshold, nms_top_k)
    row_count, box_count = _get_row_count(candidates, class_count, keep_top_k), g.size(candidates.scores, 1)
    compute_iou = _create_iou_function(g, candidates.boxes, offset)
    first_groups, candidate_indices = g.arange(image_count)[:, None] * class_count, g.arange(box_count)

    def select_next_box(remaining_scores: Value, *adaptive_state: Value) -> list[Value]:
        class_scores = g.reshape(g.ReduceMax(remaining_scores, [1]), [image_count, class_count])
        group = g.ArgMax(class_scores, axis=1) + first_groups
        group_scores = g.Gather(remaining_scores, group)
        best_index = g.ArgMax(group_scores, axis=2, keepdims=False)
        flat_index = group * box_count + best_index
        iou = compute_iou(group, flat_index)
        if adaptive_state:  # a lowered threshold also applies to the overlaps with earlier boxes
            max_iou, threshold = (g.Gather(tensor, group) for tensor in adaptive_state)
            max_iou = g.Max(max_iou, g.Where(iou <= math.inf, iou, math.inf))
            threshold = g.Where(threshold > 0.5, threshold * eta, threshold)
            is_kept, updates = max_iou <= threshold, [max_iou, threshold]
        else:
            is_kept, updates = iou <= iou_threshold, []
        is_kept = is_kept & ~g.Equal(candidate_indices, best_index[..., None])
        tensors = zip([remaining_scores, *adaptive_state], [g.Where(is_kept, group_scores, -math.inf), *updates])
        next_state = [_replace_rows(g, tensor, group, update) for tensor, update in tensors]
        return [*next_state, g.ReduceMax(class_scores, [1]), flat_index]

    state, step_count = [candidates.scores], max(row_count, 1)
    if eta < 1 and iou_threshold > 0.5:
        thresholds = g.full([g.size(candidates.scores, 0), 1], iou_threshold, scores.dtype)
        state += [g.full_like(candidates.scores, -math.inf), thresholds]
    if "Loop" not in g.avoid:
        scan_outputs = g.Loop(lambda _, *carried: [None, *select_next_box(*carried)], state, count=step_count)[-2:]
        columns = [g.transpose(g.reshape(tensor, [step_count, image_count]), [1, 0]) for tensor in scan_outputs]
    elif step_count > _MAX_UNROLLED_STEPS:
        raise Unsupported(
            f"without a Loop, NMS takes at most {_MAX_UNROLLED_STEPS} detections for each image, and "
            f"keep_top_k={keep_top_k} allows {step_count}; use --partition"
        )
    else:
        selections = []
        for _ in range(step_count):
            *state, score, flat_index = select_next_box(*state)
            selections.append((score, flat_index))
        columns = [g.concat(tensors, 1) for tensors in zip(*selections)]
    best_scores, flat_indices = (column[:, :row_count] for column in columns)
    return _create_detections(g, candidates, best_scores, flat_indices, class_count)


def sort_by_label(g: Builder, detections: Detections, box_count: Int | None) -> Detections:
    """Move the padding to the end. Within a label, sort by box index if `box_count` is given, else keep the order."""
    if not (row_count := detections.scores.known_size(1)):
        return detections
    if box_count is None:
        keys = detections.labels * row_count + g.arange(row_count)
    else:
        keys = detections.labels * box_count + detections.box_indices
    keys = g.Where(detections.scores > -math.inf, g.cast(keys, INT32), 2**31 - 1)
    order = g.TopK(keys, row_count, axis=1, largest=False)[1]
    return Detections(*(g.GatherElements(field, order, axis=1) for field in detections))


def _compare_ranks(g: Builder, scores: Value, block_scores: Value, block_indices: Value) -> Value:
    """Return [group, block candidate, candidate]: whether the candidate ranks before the block candidate."""
    has_lower_index = g.arange(g.size(scores, 1)) < block_indices[..., None]
    scores, block_scores = scores[:, None], block_scores[..., None]
    return (scores > block_scores) | (g.Equal(scores, block_scores) & has_lower_index)


def _decay_scores(
    g: Builder, scores: Value, iou: Value, is_before: Value, max_iou: Value, sigma: float | None
) -> Value:
    max_iou = max_iou[:, None]
    decays = (1 - iou) / (1 - max_iou) if sigma is None else g.Exp((max_iou * max_iou - iou * iou) * sigma)
    decay = g.ReduceMin(g.Where(is_before & (decays < 1), decays, 1), [2], keepdims=False)
    return g.Where(scores > -math.inf, scores * decay, -math.inf)


def _decay_all_candidates(g: Builder, candidates: _Candidates, offset: int, sigma: float | None) -> Value:
    """Compute each group's whole IoU matrix, for as many groups at a time as fit in `_MAX_MATRIX_ELEMENTS`."""
    group_count, box_count = candidates.scores.known_size(0), candidates.scores.known_size(1)
    if not (chunk_size := _MAX_MATRIX_ELEMENTS // box_count**2):
        raise Unsupported(
            f"without a Loop, matrix NMS takes at most {math.isqrt(_MAX_MATRIX_ELEMENTS)} candidates for each class, "
            f"and nms_top_k leaves {box_count}; use --partition"
        )
    chunks = []
    for start in range(0, group_count, chunk_size):
        scores, boxes = (tensor[start : start + chunk_size] for tensor in candidates[:2])
        features = overlaps.compute_box_features(g, boxes, offset)
        iou = overlaps.compute_iou_matrix(g, features, features, offset)
        is_before = _compare_ranks(g, scores, scores, g.arange(box_count)[None])
        max_iou = g.ReduceMax(g.Where(is_before, iou, 0), [2], keepdims=False)
        chunks.append(_decay_scores(g, scores, iou, is_before, max_iou, sigma))
    return g.concat(chunks, 0)


def _decay_best_candidates(
    g: Builder, candidates: _Candidates, offset: int, sigma: float | None, image_count: Int, row_count: int
) -> Value:
    """Decay a block of one group's best candidates in each iteration, until no pending one can be a detection."""
    features, box_count = overlaps.compute_box_features(g, candidates.boxes, offset), g.size(candidates.scores, 1)

    def decay_next_block(
        _: Value, pending_scores: Value, max_iou: Value, decayed_scores: Value, best_scores: Value, group: Value
    ) -> list[Value]:
        scores, group_pending_scores = g.Gather(candidates.scores, group), g.Gather(pending_scores, group)
        block_scores, block_indices = select_top(g, group_pending_scores, _BLOCK_SIZE)
        is_pending = block_scores > -math.inf  # the last block of a group also holds other candidates
        group_features = [g.Gather(feature, group) for feature in features]
        block_features = [g.Gather(feature, g.flatten(block_indices), axis=2) for feature in group_features]
        iou = overlaps.compute_iou_matrix(g, group_features, block_features, offset)
        is_before = _compare_ranks(g, scores, block_scores, block_indices)

        def update_block(state: Value, values: Value) -> list[Value]:
            row = g.Gather(state, group)
            row = g.ScatterElements(
                row, block_indices, g.Where(is_pending, values, g.GatherElements(row, block_indices, axis=1)), axis=1
            )
            return [_replace_rows(g, state, group[None], row[None]), row]

        max_iou, group_max_iou = update_block(max_iou, g.ReduceMax(g.Where(is_before, iou, 0), [2], keepdims=False))
        decayed_block_scores = _decay_scores(g, block_scores, iou, is_before, group_max_iou, sigma)
        decayed_scores = update_block(decayed_scores, decayed_block_scores)[0]
        pending_scores = update_block(pending_scores, g.full_like(block_scores, -math.inf))[0]
        class_count = g.size(pending_scores, 0) // image_count
        is_current_image = g.Equal(g.arange(image_count)[:, None], group / class_count)
        merged_scores = g.concat([best_scores, g.Where(is_current_image, decayed_block_scores, -math.inf)], 1)
        best_scores = g.TopK(merged_scores, row_count, axis=1)[0]
        # Decay lowers a positive score, and raises a negative score at most to 0.
        class_scores = g.reshape(g.ReduceMax(pending_scores, [1]), [image_count, class_count])
        class_scores = g.flatten(g.Where(g.Max(class_scores, 0) >= best_scores[:, -1:], class_scores, -math.inf))
        is_unfinished = reduce_any(g, class_scores > -math.inf)
        next_group = g.ArgMax(class_scores, axis=0)
        return [is_unfinished, pending_scores, max_iou, decayed_scores, best_scores, next_group]

    initial_state = [
        candidates.scores,
        g.full_like(candidates.scores, 0),
        g.full_like(candidates.scores, -math.inf),
        g.full([image_count, row_count], -math.inf, candidates.scores.dtype),
        g.const([0], INT64),
    ]
    max_iterations = g.size(candidates.scores, 0) * (box_count // _BLOCK_SIZE + 1) + 1
    decayed_scores: Value = g.Loop(decay_next_block, initial_state, condition=g.const(True), count=max_iterations)[2]
    return decayed_scores


def select_boxes_by_decay(
    g: Builder,
    boxes: Value,
    scores: Value,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float,
    sigma: float | None,
    offset: int,
) -> Detections:
    """Return the detections of matrix NMS by descending decayed score."""
    image_count, class_count, _ = g.sizes(scores)
    candidates = _select_candidates(g, boxes, scores, score_threshold, nms_top_k)
    row_count, shape = _get_row_count(candidates, class_count, keep_top_k), candidates.scores.dims
    is_small = isinstance(shape[0], int) and isinstance(shape[1], int) and shape[0] * shape[1] ** 2 <= 2**16
    if is_small or "Loop" in g.avoid:
        decayed_scores = _decay_all_candidates(g, candidates, offset, sigma)
    else:
        decayed_scores = _decay_best_candidates(g, candidates, offset, sigma, image_count, max(row_count, 1))
    image_size = class_count * g.size(candidates.scores, 1)
    decayed_scores = g.reshape(
        g.Where(decayed_scores > post_threshold, decayed_scores, -math.inf), [image_count, image_size]
    )
    if not (isinstance(image_size, int) and image_size >= row_count):
        decayed_scores = g.concat(
            [decayed_scores, g.full([image_count, row_count], -math.inf, decayed_scores.dtype)], 1
        )
    best_scores, indices = (tensor[:, :row_count] for tensor in g.TopK(decayed_scores, max(row_count, 1), axis=1))
    flat_indices = g.Where(best_scores > -math.inf, indices, 0) + g.arange(image_count)[:, None] * image_size
    return _create_detections(g, candidates, best_scores, flat_indices, class_count)


def build_outputs(g: Builder, detections: Detections, boxes: Value, indices: Value) -> list[Value]:
    """Return Paddle's rows, indices into the flat `boxes`, and counts. Padding has label and index -1, and zeros."""
    is_detection = detections.scores > -math.inf
    row_mask, indices = g.flatten(is_detection)[:, None], g.flatten(g.Where(is_detection, indices, 0))
    if is_possibly_empty(boxes.dims[:1]):
        boxes = g.concat([boxes, g.full([1, g.size(boxes, 1)], 0, boxes.dtype)], 0)
    labels = g.Where(row_mask, g.cast(g.flatten(detections.labels)[:, None], boxes.dtype), -1)
    scores_and_boxes = g.concat([g.flatten(detections.scores)[:, None], g.Gather(boxes, indices)], 1)
    return [
        g.concat([labels, g.Where(row_mask, scores_and_boxes, 0)], 1),
        g.cast(g.Where(row_mask, indices[:, None], -1), INT32),  # RKNN crashes on this Where in int32
        g.cast(g.ReduceSum(g.cast(is_detection, FLOAT32), [1], keepdims=False), INT32),
    ]
