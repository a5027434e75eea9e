"""How much of a sample's float32 result a low-precision model loses, weighted by what matters to the task."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from paddlemap.core.image_tasks import config as tasks
from paddlemap.core.image_tasks.config import TaskConfig
from paddlemap.core.tensors.dtypes import Array
from paddlemap.imaging.agreement import METRIC_NAMES, compare_results, match_boxes, measure_agreement
from paddlemap.imaging.results import Boxes, Labels, decode_outputs

_FULL_WEIGHT_MARGIN = 0.2  # a box whose score is this far above the threshold counts fully
_COLOR_CHANNEL_COUNT = 3


class SampleLoss(NamedTuple):
    """Sum each field over the samples. The weighted agreement is 1 - `loss` / `weight`."""

    loss: float
    weight: float
    identical_count: float  # of `compared_count`, for the plain agreement
    compared_count: float
    result_count: int  # the classes, tokens, characters or boxes of the float32 result


class TaskMetric(NamedTuple):
    compute_loss: Callable[[Sequence[Array], Sequence[Array]], SampleLoss]  # of the expected and the actual outputs
    weighted_name: str
    plain_name: str


def select_metric(config: TaskConfig | None, typical_outputs: Iterable[Sequence[Array]] = ()) -> TaskMetric:
    """Without a task, an error is relative to at least the size of `typical_outputs`, since logits can be near 0."""
    if config is None:
        mean_squares = [[*map(compute_mean_square, outputs)] for outputs in typical_outputs]
        min_mean_squares = np.median(mean_squares, axis=0) if mean_squares else itertools.repeat(0)
        return TaskMetric(
            partial(_compute_output_loss, min_mean_squares),
            "top-1 probability retained, and similarity",
            "equal top-1, and similarity",
        )
    box_metric = (_compute_box_loss, "boxes matched, weighted by their margin over the threshold")
    compute_loss, name = {
        tasks.CLASSIFICATION: (_compute_class_loss, "top-1 probability retained"),
        tasks.TEXT_RECOGNITION: (_compute_text_loss, "equal characters"),
        tasks.DETECTION: box_metric,
        tasks.TEXT_DETECTION: box_metric,
    }.get(config.task, (_compute_plain_loss, METRIC_NAMES[config.task]))
    return TaskMetric(partial(compute_loss, config), name, METRIC_NAMES[config.task])


def _compute_plain_loss(config: TaskConfig, expected: Sequence[Array], actual: Sequence[Array]) -> SampleLoss:
    matched_count, total_count, _ = measure_agreement(config, expected, actual)
    return SampleLoss(total_count - matched_count, total_count, matched_count, total_count, total_count)


def _compute_class_loss(config: TaskConfig, expected: Sequence[Array], actual: Sequence[Array]) -> SampleLoss:
    expected_classes, actual_classes = decode_outputs(config, expected), decode_outputs(config, actual)
    assert isinstance(expected_classes, Labels)
    if expected[0].shape == actual[0].shape and (len(expected) != 2 or (expected[0] % 1).any()):
        return _compare_class_scores(expected[0], actual[0])
    # The file outputs only the best classes. Any other class loses the whole probability.
    is_chosen = expected_classes.label_ids == actual_classes.label_ids[0]
    scores = expected_classes.scores
    probabilities = scores if 0 <= scores.min() <= scores.max() <= 1 else _compute_softmax(scores)
    best = float(probabilities[0])
    return SampleLoss(best - float(probabilities[is_chosen].sum()), best, float(is_chosen[0]), 1, 1)


def _compute_text_loss(config: TaskConfig, expected: Sequence[Array], actual: Sequence[Array]) -> SampleLoss:
    lines = [decode_outputs(config, outputs).label_ids.tolist() for outputs in (expected, actual)]
    # Without a dictionary, the space is the last class, as in PaddleOCR's use_space_char.
    last_id = expected[0].shape[-1] - 1 if expected[0].ndim == 3 and not config.labels else None
    space_ids = {index for line in lines for index in line if index == last_id or config.get_label(index).isspace()}
    first, second = (_trim_spaces(line, space_ids) for line in lines)
    has_text = bool(lines[0] or lines[1])
    distance, length = compute_edit_distance(first, second), max(len(first), len(second))
    return SampleLoss(distance, length, has_text and lines[0] == lines[1], has_text, len(first))


def _trim_spaces(line: list[int], space_ids: set[int]) -> list[int]:
    indices = [index for index, label_id in enumerate(line) if label_id not in space_ids]
    return line[indices[0] : indices[-1] + 1] if indices else []


def compute_edit_distance(first: Sequence[object], second: Sequence[object]) -> int:
    if first == second:
        return 0
    distances = list(range(len(second) + 1))
    for row, a in enumerate(first, 1):
        previous, distances = distances, [row]
        for column, b in enumerate(second):
            distances.append(min(previous[column] + (a != b), previous[column + 1] + 1, distances[-1] + 1))
    return distances[-1]


def _compute_box_loss(config: TaskConfig, expected: Sequence[Array], actual: Sequence[Array]) -> SampleLoss:
    """A box that crosses the threshold, or has no match, loses its weight, which is 0 at the threshold."""
    first, second = decode_outputs(config, expected), decode_outputs(config, actual)
    assert isinstance(first, Boxes)
    assert isinstance(second, Boxes)
    margin = max(min(_FULL_WEIGHT_MARGIN, (1 - config.box_threshold) / 2), 1e-6)
    expected_weights, actual_weights = (
        np.clip((np.nan_to_num(boxes.scores, nan=1) - config.box_threshold) / margin, 0, 1) for boxes in (first, second)
    )
    retained_weight = 0.0
    for i, j in match_boxes(first, second):
        if expected_weights[i] and actual_weights[j]:
            retained_weight += float(expected_weights[i])
            expected_weights[i] = actual_weights[j] = 0
    loss = float(expected_weights.sum() + actual_weights.sum())
    matched_count, total_count, _ = compare_results(config, first, second)
    box_count = int((first.scores >= config.box_threshold).sum())
    return SampleLoss(loss, loss + retained_weight, matched_count, total_count, box_count)


def _compute_output_loss(
    min_mean_squares: Iterable[float], expected: Sequence[Array], actual: Sequence[Array]
) -> SampleLoss:
    """Return the loss of the worst output, for a model whose task is unknown."""
    losses = list(map(_compare_arrays, expected, actual, min_mean_squares))
    worst_loss = max(loss.loss / loss.weight for loss in losses)
    identical_share = min(loss.identical_count / loss.compared_count for loss in losses)
    return SampleLoss(worst_loss, 1, identical_share, 1, max(loss.result_count for loss in losses))


def _compare_arrays(expected: Array, actual: Array, min_mean_square: float) -> SampleLoss:
    """Floats may be class scores or values, so they must pass as both, unless they are probabilities."""
    if expected.shape != actual.shape or not expected.size:
        return SampleLoss(expected.shape != actual.shape, 1, expected.shape == actual.shape, 1, 0)
    if expected.dtype.kind != "f":
        equal_share = float((expected == actual).mean())
        return SampleLoss(1 - equal_share, 1, equal_share, 1, expected.size)
    error = compute_relative_error(expected, actual, min_mean_square)
    if expected.ndim == 4 and expected.shape[1] != _COLOR_CHANNEL_COUNT and not _are_probabilities(expected):
        expected, actual = np.moveaxis(expected, 1, -1), np.moveaxis(actual, 1, -1)
    elif expected.ndim > 3 or not expected.ndim:
        return SampleLoss(error, 1, 1 - error, 1, expected.size)
    if expected.shape[-1] == 1:
        return SampleLoss(error, 1, 1 - error, 1, expected.size)
    classes = _compare_class_scores(expected, actual)
    if _are_probabilities(expected):
        return classes
    identical_share = min(classes.identical_count / classes.compared_count, 1 - error)
    return SampleLoss(max(classes.loss / classes.weight, error), 1, identical_share, 1, classes.result_count)


def compute_relative_error(expected: Array, actual: Array, min_mean_square: float = 0) -> float:
    """Return the squared error relative to the mean square of `expected`, or to `min_mean_square`. At most 1."""
    if expected.shape != actual.shape:
        return 1
    if not (differs := (expected != actual) & ((expected == expected) | (actual == actual))).any():
        return 0
    with np.errstate(all="ignore"):
        squared_error = np.square(expected[differs].astype(np.float64) - actual[differs]).sum() / expected.size
        return float(np.fmin(squared_error / max(compute_mean_square(expected), min_mean_square), 1))


def compute_mean_square(array: Array) -> float:
    return float(np.square(array[np.isfinite(array)], dtype=np.float64).sum() / max(array.size, 1))


def _are_probabilities(scores: Array) -> bool:
    return bool(scores.min() >= 0 and np.allclose(scores.sum(axis=-1), 1, atol=1e-3))


def _compute_softmax(scores: Array) -> Array:
    with np.errstate(all="ignore"):
        scores = np.nan_to_num(scores)
        exponentials = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=-1, keepdims=True))


def _compare_class_scores(expected: Array, actual: Array) -> SampleLoss:
    """Return the float32 probability that choosing the top-1 of `actual` loses, along the last axis."""
    expected, actual = expected.reshape(-1, expected.shape[-1]), actual.reshape(-1, expected.shape[-1])
    probabilities = expected if _are_probabilities(expected) else _compute_softmax(expected)
    is_valid, classes = np.isnan(actual).any(axis=1) <= np.isnan(expected).any(axis=1), actual.argmax(axis=1)
    best = float(probabilities.max(axis=1).sum(dtype=np.float64))
    chosen = float((probabilities[np.arange(len(classes)), classes] * is_valid).sum(dtype=np.float64))
    identical_count = int(((classes == expected.argmax(axis=1)) & is_valid).sum())
    return SampleLoss(best - chosen, best, identical_count, len(classes), len(classes))
