"""Measure how far two results for one image agree, in the terms of the task."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paddlemap.core.image_tasks import config as tasks
from paddlemap.core.image_tasks.config import TaskConfig
from paddlemap.core.tensors.dtypes import Array
from paddlemap.imaging.images import import_image_library
from paddlemap.imaging.results import Boxes, Labels, Mask, Result, decode_outputs
from paddlemap.imaging.task_results import Record

MIN_IOU = 0.75
METRIC_NAMES = {
    tasks.CLASSIFICATION: "top-1 agreement",
    tasks.TEXT_RECOGNITION: "lines read identically",
    tasks.DETECTION: "boxes matched by IoU and label",
    tasks.TEXT_DETECTION: "boxes matched by IoU",
    tasks.SEGMENTATION: "mean IoU of masks",
    tasks.ANOMALY_DETECTION: "mean IoU of masks",
    tasks.MULTILABEL_CLASSIFICATION: "images with the same labels",
    tasks.FEATURE_EXTRACTION: "features with the same direction",
    tasks.TABLE_STRUCTURE: "cell corners matched in identical tables",
    tasks.FORMULA_RECOGNITION: "formulas read identically",
    tasks.UNWARPING: "pixels matched by color",
    tasks.KEYPOINT_DETECTION: "keypoints matched by distance",
}


class Agreement(NamedTuple):
    """Sum both counts over the images. For masks and points, `matched_count` is the image's share, out of 1."""

    matched_count: float
    total_count: int  # 0 if both results are empty
    score_error: float = 0.0  # the largest difference between the scores of matched items

    @property
    def ratio(self) -> float:
        return self.matched_count / self.total_count if self.total_count else 1.0


def measure_agreement(config: TaskConfig, expected: Sequence[Array], actual: Sequence[Array]) -> Agreement:
    """Compare two lists of model outputs for one image. Either may come from a file with embedded postprocessing."""
    return compare_results(config, decode_outputs(config, expected), decode_outputs(config, actual))


def compare_results(config: TaskConfig, expected: Result, actual: Result) -> Agreement:
    if isinstance(expected, Record):
        assert isinstance(actual, Record)
        return _compare_records(expected, actual)
    if isinstance(expected, Mask):
        return _compare_masks(expected.label_ids, actual.label_ids)
    if isinstance(expected, Boxes):
        assert isinstance(actual, Boxes)
        return _compare_boxes(config, expected, actual)
    assert isinstance(actual, Labels)
    compared = slice(1 if config.task == tasks.CLASSIFICATION else None)
    if not np.array_equal(expected.label_ids[compared], actual.label_ids[compared]):
        return Agreement(0, 1)
    if not expected.label_ids.size:
        return Agreement(0, 0)
    score_error = float(np.abs(expected.scores[compared] - actual.scores[compared]).max(initial=0))
    return Agreement(1, 1, score_error) if np.isfinite(score_error) else Agreement(0, 1)


def _compare_records(expected: Record, actual: Record) -> Agreement:
    if not np.array_equal(expected.label_ids, actual.label_ids) or expected.points.shape != actual.points.shape:
        return Agreement(0, 1)
    score_error = float(np.abs(expected.scores - actual.scores).max(initial=0))
    if not expected.points.size:
        return Agreement(1, 1, score_error) if expected.label_ids.size else Agreement(0, 0)
    distances = np.linalg.norm(expected.points.astype(np.float32) - actual.points, axis=1)
    return Agreement(float((distances <= expected.max_distance).mean()), 1, score_error)


def resize_mask(mask: Array, height: int, width: int) -> Array:
    """Resize with the nearest neighbor toward the top left, as OpenCV does."""
    rows, columns = np.arange(height) * mask.shape[0] // height, np.arange(width) * mask.shape[1] // width
    return np.asarray(mask[np.ix_(rows, columns)])


def _compare_masks(expected: Array, actual: Array) -> Agreement:
    expected = resize_mask(expected, *actual.shape)
    labels, areas = np.unique(np.stack([expected, actual]), return_counts=True)
    intersections = np.bincount(np.searchsorted(labels, expected[expected == actual]), minlength=len(labels))
    return Agreement(float((intersections / (areas - intersections)).mean()), 1)


def match_boxes(expected: Boxes, actual: Boxes) -> list[tuple[int, int]]:
    """Return index pairs of boxes with equal labels and at least MIN_IOU, greedily from the highest IoU."""
    cv2 = import_image_library()
    first, second = expected.corners, actual.corners
    overlaps = np.minimum(first.max(1)[:, None], second.max(1)) >= np.maximum(first.min(1)[:, None], second.min(1))
    candidates = []
    for i, j in np.argwhere(overlaps.all(-1) & (expected.label_ids[:, None] == actual.label_ids)).tolist():
        if np.abs(first[i] - second[j]).max() < 0.01:  # also covers boxes without area
            iou = 1.0
        else:
            intersection = cv2.intersectConvexConvex(first[i], second[j])[0]
            iou = intersection / max(cv2.contourArea(first[i]) + cv2.contourArea(second[j]) - intersection, 1e-9)
        if iou >= MIN_IOU:
            candidates.append((-iou, i, j))
    pairs, matched_actual = dict[int, int](), set[int]()
    for _, i, j in sorted(candidates):
        if i not in pairs and j not in matched_actual:
            pairs[i] = j
            matched_actual.add(j)
    return list(pairs.items())


def _compare_boxes(config: TaskConfig, expected: Boxes, actual: Boxes) -> Agreement:
    """Count each matched pair and each unmatched box that reaches the score threshold."""
    expected_counts, actual_counts = expected.scores >= config.box_threshold, actual.scores >= config.box_threshold
    pairs = [(i, j) for i, j in match_boxes(expected, actual) if expected_counts[i] or actual_counts[j]]
    for i, j in pairs:
        expected_counts[i] = actual_counts[j] = False
    score_error = max((abs(float(expected.scores[i] - actual.scores[j])) for i, j in pairs), default=0.0)
    return Agreement(len(pairs), len(pairs) + int(expected_counts.sum() + actual_counts.sum()), score_error)
