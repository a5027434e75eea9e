"""Decode the outputs of PaddleX's document, keypoint, multi-label and feature models with NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from paddlemap.core.image_tasks import config as tasks
from paddlemap.core.image_tasks.config import TaskConfig
from paddlemap.core.image_tasks.output_forms import CELL_TOKENS, FORMULA_END_ID, MIN_HEAT, find_task_outputs
from paddlemap.core.tensors.dtypes import Array

_MAX_FEATURE_DISTANCE = 0.05  # between unit vectors: a cosine of 0.99875
_MAX_POINT_DISTANCE = 0.02  # of the image's long side
_MAX_COLOR_DISTANCE = 8  # levels of 255
_NO_IDS, _NO_SCORES, _NO_POINTS = np.zeros(0, np.int64), np.zeros(0), np.zeros((0, 2))


class Record(NamedTuple):
    """Two records agree if their `label_ids` are equal, in the share of `points` that are within `max_distance`."""

    description: str
    label_ids: Array = _NO_IDS
    scores: Array = _NO_SCORES
    points: Array = _NO_POINTS  # [count, dimension]
    max_distance: float = 0.0


def decode_record(config: TaskConfig, outputs: Sequence[Array], image_size: Sequence[int]) -> Record | None:
    """`outputs` are the model's, or those of embedded postprocessing. `image_size` is (height, width)."""
    size = np.array(image_size[::-1], np.float64)
    decode, create_record = _TASKS[config.task]
    if (indices := find_task_outputs(config, [(output.dtype, output.shape) for output in outputs])) is not None:
        return create_record(config, size, *decode(config, size, *(outputs[index][0] for index in indices)))
    return create_record(config, size, *outputs) if config.embeds_postprocessing else None


def _decode_labels(config: TaskConfig, _: Array, scores: Array) -> list[Array]:
    return [np.flatnonzero(is_present := scores > config.label_threshold), scores[is_present]]


def _record_labels(config: TaskConfig, _: Array, label_ids: Array, scores: Array) -> Record:
    order = np.argsort(label_ids)
    label_ids, scores = label_ids[order].astype(np.int64), scores[order]
    description = ", ".join(f"{config.get_label(index)} ({score:.3f})" for index, score in zip(label_ids, scores))
    return Record(description or "no label", label_ids, scores)


def _decode_feature(config: TaskConfig, _: Array, feature: Array) -> list[Array]:
    with np.errstate(invalid="ignore"):
        return [feature / np.linalg.norm(feature)]


def _record_feature(config: TaskConfig, _: Array, feature: Array) -> Record:
    description = f"[{', '.join(f'{value:.3f}' for value in feature[:4])}, ...]"
    return Record(description, points=feature[None], max_distance=_MAX_FEATURE_DISTANCE)


def _decode_image(config: TaskConfig, _: Array, pixels: Array) -> list[Array]:
    return [np.nan_to_num(pixels[::-1].transpose(1, 2, 0) * 255).clip(0, 255).astype(np.uint8)]


def _record_image(config: TaskConfig, _: Array, image: Array) -> Record:
    description = f"{image.shape[1]}x{image.shape[0]} pixels with the mean {image.mean():.1f}"
    return Record(description, points=image.reshape(-1, image.shape[2]), max_distance=_MAX_COLOR_DISTANCE)


def _decode_formula(config: TaskConfig, _: Array, token_ids: Array) -> list[Array]:
    return [token_ids[np.cumsum(token_ids == FORMULA_END_ID) == 0]]


def _record_formula(config: TaskConfig, _: Array, token_ids: Array) -> Record:
    token_ids = token_ids.astype(np.int64)
    return Record("".join(map(config.get_label, token_ids)).replace("Ġ", " "), token_ids)


def _decode_table(config: TaskConfig, size: Array, probabilities: Array, cells: Array) -> list[Array]:
    end_id, token_ids = len(config.labels) - 1, probabilities.argmax(1)
    step_count = 1 + np.argmax(np.append(token_ids[1:], end_id) == end_id)
    steps = [step for step, token_id in enumerate(token_ids[:step_count]) if 0 < token_id < end_id]
    boxes = cells[[step for step in steps if config.labels[token_ids[step]] in CELL_TOKENS]].reshape(-1, 2)
    return [token_ids[steps], probabilities.max(1)[steps], boxes * (size.max() if config.has_padded_cells else size)]


def _record_table(config: TaskConfig, size: Array, token_ids: Array, scores: Array, boxes: Array) -> Record:
    token_ids = token_ids.astype(np.int64)
    html = "".join(map(config.get_label, token_ids))
    return Record(html, token_ids, scores, boxes.reshape(-1, 2), _MAX_POINT_DISTANCE * size.max())


def _decode_keypoints(config: TaskConfig, size: Array, heatmaps: Array) -> list[Array]:
    map_size = np.array(heatmaps.shape[:0:-1])
    points = np.array([_locate_peak(heatmap.astype(np.float64)) for heatmap in heatmaps])
    return [(points - map_size / 2) * size[0] / map_size[0] + size / 2, heatmaps.max((1, 2))]


def _locate_peak(heatmap: Array) -> Array:
    """Return (x, y) after DARK's Newton step on the logarithm of the blurred heatmap."""
    height, width = heatmap.shape
    y, x = divmod(int(heatmap.argmax()) if heatmap.max() > 0 else 0, width)
    peak = np.array([x, y], np.float64)
    if not (1 < x < width - 2 and 1 < y < height - 2):
        return peak
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(heatmap, 1), (3, 3))
    blurred = windows @ [0.25, 0.5, 0.25] @ [0.25, 0.5, 0.25]
    patch = blurred[y - 2 : y + 3, x - 2 : x + 3] * heatmap.max() / (blurred.max() or 1)
    gradients = np.gradient(np.log(np.maximum(patch, MIN_HEAT)))[::-1]
    hessian = np.array([np.gradient(gradient)[::-1] for gradient in gradients])[..., 2, 2]
    return peak - np.linalg.solve(hessian, np.array(gradients)[:, 2, 2]) if np.linalg.det(hessian) else peak


def _record_keypoints(config: TaskConfig, size: Array, points: Array, scores: Array) -> Record:
    description = " ".join(f"({x:.0f}, {y:.0f})" for x, y in points)
    return Record(description, scores=scores, points=points, max_distance=_MAX_POINT_DISTANCE * size.max())


_TASKS: dict[str, tuple[Callable[..., list[Array]], Callable[..., Record]]] = {
    tasks.MULTILABEL_CLASSIFICATION: (_decode_labels, _record_labels),
    tasks.FEATURE_EXTRACTION: (_decode_feature, _record_feature),
    tasks.TABLE_STRUCTURE: (_decode_table, _record_table),
    tasks.FORMULA_RECOGNITION: (_decode_formula, _record_formula),
    tasks.UNWARPING: (_decode_image, _record_image),
    tasks.KEYPOINT_DETECTION: (_decode_keypoints, _record_keypoints),
}
