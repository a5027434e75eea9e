"""Non-maximum suppression."""

import math

from paddlemap import Builder, Int, Mapper, Unsupported, Value, Values, register
from paddlemap.core.paddle_ir.nms_results import find_padding_consumers
from paddlemap.core.tensors.dtypes import FLOAT32, INT32, INT64
from paddlemap.mappers.common.indices import align_to_axis
from paddlemap.mappers.common.windows import emit_int_max
from paddlemap.mappers.detection import overlaps, static_nms
from paddlemap.mappers.detection.greedy_nms import suppress_boxes
from paddlemap.mappers.detection.selection import (
    compute_image_indices,
    compute_image_mask,
    count_per_image,
    find_true_indices,
    select_top,
    select_top_per_image,
    select_top_scores,
    sort_ascending,
    split_corners,
)


def _mask_class(g: Builder, scores: Value, label: int) -> Value:
    classes = g.size(scores, 1)
    if label < 0 or (isinstance(classes, int) and label >= classes):
        return scores
    return g.Where(align_to_axis(g, g.Equal(g.arange(classes), label), 1, scores.rank), -math.inf, scores)


def _build_output_rows(g: Builder, labels: Value, scores: Value, boxes: Value) -> Value:
    return g.concat([g.cast(labels, boxes.dtype)[:, None], scores[:, None], boxes], 1)


def _flatten_boxes(g: Builder, boxes: Value) -> Value:
    return g.Flatten(boxes, axis=boxes.rank - 1)


def _check_padding_is_unused(mapper: Mapper) -> None:
    if consumer := next(find_padding_consumers(mapper.program, mapper.op), None):
        raise Unsupported(
            f"--static-nms pads the detections, and {consumer.name} ({consumer.format_location()}) would compute on "
            "the padding; end the model at the NMS with --outputs, or use --partition instead"
        )


def _remove_padding(g: Builder, rows: Value, indices: Value, counts: Value) -> list[Value]:
    selected_indices = find_true_indices(g, rows[:, 0] >= 0)
    return [g.Gather(rows, selected_indices), g.Gather(indices, selected_indices), counts]


@register("nms")
class Suppression(Mapper):
    """The input boxes are sorted by descending score."""

    def opset10(self, g: Builder, x: Value, *, threshold: float) -> Value:
        count = g.size(x, 0)
        scores = g.cast(count - g.arange(count), FLOAT32)  # positive, since OpenCV drops the others
        return suppress_boxes(g, x[None], scores[None, None], -1, threshold, None, 0)[2]


@register("multiclass_nms", "multiclass_nms2", "multiclass_nms3")
class MulticlassSuppression(Mapper):
    """Rows of (label, score, box), by image and then by label.

    Scores are [image, class, box] for boxes that all classes share, or [box, class] if each class has its own.
    """

    limits = "axis-aligned boxes, or polygons without self-intersections"

    def opset10(
        self,
        g: Builder,
        bboxes: Value | None,
        b_boxes: Value | None,
        scores: Value,
        rois_num: Value | None,
        *,
        score_threshold: float,
        nms_top_k: int,
        keep_top_k: int,
        nms_threshold: float,
        normalized: bool,
        nms_eta: float,
        background_label: int,
    ) -> Values:
        g.nms_layers.add(g.layer)

        def select_boxes(boxes: Value, scores: Value) -> list[Value]:
            size, candidates = g.size(scores, 2), None
            if nms_top_k >= 0 and not (isinstance(size, int) and size <= nms_top_k):
                # Sorting is the slow step, so first drop the boxes that are below the threshold in every class.
                is_candidate = g.ReduceMax(scores, [0, 1], keepdims=False) > score_threshold
                # The first box always stays, since OpenCV and MNN fail on the empty tensors of an image without any.
                candidates = find_true_indices(g, is_candidate | g.Equal(g.arange(size), 0))
                boxes, scores = g.Gather(boxes, candidates, axis=1), g.Gather(scores, candidates, axis=2)
                top_scores, top_indices = select_top(g, scores, nms_top_k, is_sorted=False)
                scores = g.ScatterElements(g.full_like(scores, -math.inf), top_indices, top_scores, axis=2)
            *batch_and_class, box = suppress_boxes(
                g, boxes, scores, keep_top_k, nms_threshold, score_threshold, 1 - normalized, nms_eta
            )
            return [*batch_and_class, box if candidates is None else g.Gather(candidates, box)]

        boxes = b_boxes if bboxes is None else bboxes
        if boxes is None or boxes.rank != 3 or scores.rank not in (2, 3):
            raise Unsupported(f"the boxes {boxes} do not fit the scores {scores}")
        if g.nms_form == "paddable" and scores.rank == 2:
            boxes, scores = static_nms.mark_paddable_rows(g, boxes, scores)
        classes, foreground_scores = g.size(scores, 1), _mask_class(g, scores, background_label)
        batch: Int
        if scores.rank == 3:
            batch, size = g.size(scores, 0), g.size(scores, 2)
        else:
            split_corners(g, boxes)  # Paddle takes no polygons in this form
            batch, size = 1 if rois_num is None else g.size(rois_num, 0), g.size(scores, 0)
            is_member = compute_image_mask(g, compute_image_indices(g, boxes, rois_num), batch)
            class_scores = g.Where(is_member, g.transpose(foreground_scores, [1, 0])[:, None], -math.inf)
        if g.nms_form != "dynamic" or ("NonMaxSuppression" in g.avoid and keep_top_k >= 0):
            has_shared_boxes = scores.rank == 3
            detections = static_nms.select_boxes_greedily(
                g,
                boxes[:, None] if has_shared_boxes else g.transpose(boxes, [1, 0, 2])[None],
                foreground_scores if has_shared_boxes else g.transpose(class_scores, [1, 0, 2]),
                score_threshold=score_threshold,
                nms_top_k=nms_top_k,
                keep_top_k=keep_top_k,
                iou_threshold=nms_threshold,
                eta=nms_eta,
                offset=1 - normalized,
            )
            detections = static_nms.sort_by_label(g, detections, None if has_shared_boxes else size)
            if has_shared_boxes:
                index = g.arange(batch)[:, None] * size + detections.box_indices
            else:
                index = detections.box_indices * classes + detections.labels
            outputs = static_nms.build_outputs(g, detections, _flatten_boxes(g, boxes), index)
            if g.nms_form == "static":
                _check_padding_is_unused(self)
                return outputs
            outputs = _remove_padding(g, *outputs)
            return _replace_empty_output(g, outputs[0], outputs[2]) if self.op.name == "multiclass_nms" else outputs
        if scores.rank == 3:
            image, label, box = select_boxes(boxes, foreground_scores)
            index, score_index = image * size + box, (image * classes + label) * size + box
        else:
            label, image, box = select_boxes(g.transpose(boxes, [1, 0, 2]), class_scores)
            order = sort_ascending(g, (image * classes + label) * g.size(boxes, 0) + box)[1]
            image, label, box = (g.Gather(part, order) for part in (image, label, box))
            index = score_index = box * classes + label
        score = g.Gather(g.flatten(scores), score_index)
        if keep_top_k >= 0:
            selected_indices = sort_ascending(g, select_top_per_image(g, score, image, batch, keep_top_k))[0]
            image, label, score, index = (g.Gather(part, selected_indices) for part in (image, label, score, index))
        rows = _build_output_rows(g, label, score, g.Gather(_flatten_boxes(g, boxes), index))
        if self.op.name == "multiclass_nms":
            return _replace_empty_output(g, rows, count_per_image(g, image, batch) if self.op.is_used(2) else None)
        return rows, g.cast(index, INT32)[:, None], count_per_image(g, image, batch)


def _replace_empty_output(g: Builder, rows: Value, counts: Value | None) -> Values:
    """The first version of the operator gives [[-1]] for no boxes, as a single sequence for the whole batch."""
    count, width = g.cast(g.size(rows, 0), INT64), g.size(rows, 1)
    extended = g.concat([rows, g.full([1, width], -1, rows.dtype)], 0)
    if counts is not None:
        counts = g.Where(count > 0, counts, 1)[: g.Where(count > 0, g.cast(g.size(counts, 0), INT64), 1)]
    return g.slice(extended, [0, 1], [0, 0], [emit_int_max(g, count, 1), g.Where(count > 0, width, 1)]), None, counts


def _compute_decay(g: Builder, boxes: Value, offset: int, sigma: float | None) -> Value:
    """Return the decay factor of each score. `boxes` are sorted by descending score."""
    features, rank = overlaps.compute_box_features(g, boxes, offset), g.arange(g.size(boxes, 0), FLOAT32)
    iou = g.Where(rank[:, None] < rank, overlaps.compute_iou_matrix(g, features, features, offset), 0)
    max_iou = g.ReduceMax(iou, [0], keepdims=False)[:, None]
    if sigma is not None:
        return g.Exp(g.ReduceMin((max_iou * max_iou - iou * iou) * sigma, [0], keepdims=False))
    decay = (1 - iou) / (1 - max_iou)
    return g.ReduceMin(g.Where(decay < 1, decay, 1), [0], keepdims=False)


@register("matrix_nms")
class MatrixSuppression(Mapper):
    """Decays the scores of overlapping boxes. Returns rows of (label, score, box), by image and then by score.

    A Loop iterates over the classes that have candidates, since a batched IoU matrix would be padded to the largest.
    """

    limits = "axis-aligned boxes; equal scores rank by index, where Paddle's order is unspecified"

    def opset11(
        self,
        g: Builder,
        bboxes: Value,
        scores: Value,
        *,
        score_threshold: float,
        nms_top_k: int,
        keep_top_k: int,
        post_threshold: float,
        use_gaussian: bool,
        gaussian_sigma: float,
        background_label: int,
        normalized: bool,
    ) -> Values:
        if bboxes.rank != 3 or scores.rank != 3:
            raise Unsupported(f"the boxes {bboxes} do not fit the scores {scores}")
        batch, classes, size = g.sizes(scores)
        g.nms_layers.add(g.layer)
        if g.nms_form == "static":
            _check_padding_is_unused(self)
            detections = static_nms.select_boxes_by_decay(
                g,
                bboxes[:, None],
                _mask_class(g, scores, background_label),
                score_threshold=score_threshold,
                nms_top_k=nms_top_k,
                keep_top_k=keep_top_k,
                post_threshold=post_threshold,
                sigma=gaussian_sigma if use_gaussian else None,
                offset=1 - normalized,
            )
            index = g.arange(batch)[:, None] * size + detections.box_indices
            return static_nms.build_outputs(g, detections, _flatten_boxes(g, bboxes), index)
        size = emit_int_max(g, size, 1)  # it becomes a divisor
        boxes, score_rows = _flatten_boxes(g, bboxes), g.Flatten(scores, axis=2)
        max_scores = _mask_class(g, g.ReduceMax(scores, [2], keepdims=False), background_label)
        groups = find_true_indices(g, g.flatten(max_scores) > (score_threshold if nms_top_k else math.inf))

        def process_group(i: Value, all_scores: Value, all_indices: Value) -> list[Value | None]:
            group = g.as_scalar(g.Gather(groups, i[None]))  # OpenCV gives `i` rank 1
            candidates = find_true_indices(g, score_rows[group] > score_threshold)
            score, order = select_top_scores(g, g.Gather(score_rows[group], candidates), nms_top_k)
            box = g.Gather(candidates, order)
            candidate_boxes = g.Gather(boxes, group / classes * size + box)
            score = score * _compute_decay(g, candidate_boxes, 1 - normalized, gaussian_sigma if use_gaussian else None)
            return [None, g.concat([all_scores, score], 0), g.concat([all_indices, group * size + box], 0)]

        score, flat_index = g.Loop(
            process_group, [g.const([], scores.dtype), g.const([], INT64)], count=g.size(groups, 0)
        )
        above_threshold = find_true_indices(g, score > post_threshold)
        score, flat_index = g.Gather(score, above_threshold), g.Gather(flat_index, above_threshold)
        selected_indices = select_top_per_image(g, score, flat_index / size / classes, batch, keep_top_k)
        score, flat_index = g.Gather(score, selected_indices), g.Gather(flat_index, selected_indices)
        group = flat_index / size
        image = group / classes
        index = flat_index - (group - image) * size
        rows = _build_output_rows(g, group - image * classes, score, g.Gather(boxes, index))
        return rows, g.cast(index, INT32)[:, None], count_per_image(g, image, batch)
