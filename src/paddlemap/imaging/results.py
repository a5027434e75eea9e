"""Decode the outputs of a model for one image, whether or not its graph contains the postprocessing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.image_tasks import bidi
from paddlemap.core.image_tasks import config as tasks
from paddlemap.core.image_tasks.config import TaskConfig
from paddlemap.core.tensors.dtypes import Array
from paddlemap.imaging.images import import_image_library
from paddlemap.imaging.task_results import Record, decode_record

SCORE_MARGIN = 0.05  # a box this far below the threshold can still match one above it
_ANOMALY_THRESHOLD = 0.01  # PaddleX's
_MAX_BOXES = 1000  # PaddleOCR's max_candidates


class Labels(NamedTuple):
    """The best classes in descending order, or the characters of a text line."""

    label_ids: Array
    scores: Array


class Boxes(NamedTuple):
    label_ids: Array
    scores: Array
    corners: Array  # [count, 4, 2] as (x, y)
    map_size: tuple[int, ...] | None = None  # the (height, width) that `corners` refers to, if not the image's


class Mask(NamedTuple):
    label_ids: Array  # [height, width]


type Result = Labels | Boxes | Mask | Record


def decode_outputs(config: TaskConfig, outputs: Sequence[Array], image_size: Sequence[int] = (1000, 1000)) -> Result:
    """Raise PaddlemapError if the outputs do not have the form of the task. `image_size` scales cells and keypoints."""
    decode = _DECODERS.get(config.task)
    if (result := decode(config, outputs) if decode else decode_record(config, outputs, image_size)) is None:
        shapes = ", ".join(f"{output.dtype}{list(output.shape)}" for output in outputs)
        raise PaddlemapError(f"The outputs {shapes} are not those of a {config.task} model. Check --config.")
    return result


def describe_result(config: TaskConfig, result: Result) -> str:
    if isinstance(result, Record):
        return result.description
    if isinstance(result, Boxes):
        count = int((result.scores >= config.box_threshold).sum())
        return f"{count} {'box' if count == 1 else 'boxes'}"
    if isinstance(result, Mask):
        label_ids, areas = np.unique(result.label_ids, return_counts=True)
        largest = np.argsort(-areas)[: tasks.TOP_COUNT]
        return ", ".join(f"{config.get_label(label_ids[i])} {areas[i] / areas.sum():.1%}" for i in largest)
    if config.task == tasks.CLASSIFICATION:
        return f"{config.get_label(result.label_ids[0])} ({result.scores[0]:.3f})"
    return f'"{"".join(map(config.get_label, result.label_ids))}"'


def convert_to_image_pixels(boxes: Boxes, image_size: Sequence[int]) -> Boxes:
    """Scale text boxes from their map to an image of (height, width), and round and clip them as PaddleOCR does."""
    limits = np.array(image_size[::-1])
    corners = np.round(boxes.corners * (limits / (boxes.map_size or image_size)[::-1]))
    return boxes._replace(corners=np.clip(corners, 0, limits - 1).astype(np.float32), map_size=None)


def _is_postprocessed(outputs: Sequence[Array]) -> bool:
    """Return True for `label_ids` and `scores`. Under --index-dtype, the former may be float32."""
    return len(outputs) == 2 and outputs[0].shape == outputs[1].shape and bool((outputs[0] % 1 == 0).all())


def _decode_classes(_: TaskConfig, outputs: Sequence[Array]) -> Labels | None:
    if _is_postprocessed(outputs):
        return Labels(outputs[0].reshape(-1).astype(np.int64), outputs[1].reshape(-1))
    if outputs[0].ndim != 2:
        return None
    label_ids = np.argsort(-outputs[0][0], kind="stable")[: tasks.TOP_COUNT]
    return Labels(label_ids, outputs[0][0][label_ids])


def _decode_text(config: TaskConfig, outputs: Sequence[Array]) -> Labels | None:
    if _is_postprocessed(outputs[:2]):
        result = Labels(outputs[0][outputs[0] != 0].astype(np.int64), outputs[1][outputs[0] != 0])
        text = "".join(map(config.get_label, result.label_ids))
        if outputs[2:] and outputs[2].tobytes() != text.encode(errors="replace"):
            raise PaddlemapError(f"The output {tasks.TEXT_OUTPUT} differs from the labels of label_ids, {text!r}.")
        return result
    if outputs[0].ndim != 3:
        return None
    label_ids = outputs[0][0].argmax(-1)
    is_character = (label_ids != 0) & (np.diff(label_ids, prepend=0) != 0)
    logical_ids, order = bidi.reorder_line(config.labels, label_ids[is_character].tolist())
    return Labels(np.array(logical_ids, np.int64), outputs[0][0].max(-1)[is_character][order])


def _decode_mask(_: TaskConfig, outputs: Sequence[Array]) -> Mask | None:
    output = outputs[0]
    if output.ndim == 4 and output.shape[1] > 1:
        output = output.argmax(1)
    if output.ndim < 2 or output.size != output.shape[-2] * output.shape[-1] or (output % 1 != 0).any():
        return None
    return Mask(output.reshape(output.shape[-2:]).astype(np.int32))


def _decode_anomalies(_: TaskConfig, outputs: Sequence[Array]) -> Mask | None:
    return Mask((outputs[0][0, 0] > _ANOMALY_THRESHOLD).astype(np.int32)) if outputs[0].ndim == 4 else None


def _decode_detections(config: TaskConfig, outputs: Sequence[Array]) -> Boxes | None:
    """Rows are (label, score, x1, y1, x2, y2), or have four corners. A model without NMS has boxes and scores."""
    rows = next((output for output in outputs if output.ndim == 2 and output.shape[1] in (6, 7, 8, 10)), None)
    if rows is None and [output.ndim for output in outputs] == [3, 3]:
        boxes, scores = (output[0] for output in (outputs if outputs[0].shape[2] == 4 else outputs[::-1]))
        if boxes.shape == (scores.shape[1], 4):
            rows = np.column_stack([scores.argmax(0), scores.max(0), boxes])
    if rows is None:
        if outputs[0].size > 1:
            return None
        rows = np.zeros((0, 6))  # Paddle 2's NMS returns [[-1]] for no box
    rows = rows[(rows[:, 0] >= 0) & (rows[:, 1] > max(config.box_threshold - SCORE_MARGIN, 0))]
    rows = rows[np.argsort(-rows[:, 1], kind="stable")[:_MAX_BOXES]]
    corners = rows[:, 2:] if rows.shape[1] == 10 else rows[:, [2, 3, 4, 3, 4, 5, 2, 5]]
    return Boxes(rows[:, 0].astype(np.int64), rows[:, 1], corners.reshape(-1, 4, 2).astype(np.float32))


def _decode_text_regions(config: TaskConfig, outputs: Sequence[Array]) -> Boxes | None:
    """DB's postprocessing: the enlarged minimum-area rectangle of each region of the probability map."""
    if len(outputs) == 2 and outputs[0].shape == (*outputs[1].shape, 4, 2):  # the graph's postprocessing
        return Boxes(np.zeros(outputs[1].size, np.int64), outputs[1].reshape(-1), outputs[0].reshape(-1, 4, 2))
    if outputs[0].ndim != 4:
        return None
    cv2, probabilities = import_image_library(), outputs[0][0, 0].astype(np.float32)
    bitmap = (probabilities > config.pixel_threshold).astype(np.uint8)
    scores, corners = [], []
    for contour in cv2.findContours(bitmap, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
        center, (width, height), angle = rectangle = cv2.minAreaRect(contour)
        if min(width, height) < tasks.MIN_TEXT_SIDE - 1e-3:
            continue
        points = cv2.boxPoints(rectangle)
        left, top = np.maximum(np.floor(points.min(0)), 0).astype(int)
        right, bottom = np.ceil(points.max(0)).astype(int)
        window = probabilities[top : bottom + 1, left : right + 1]
        mask = cv2.fillPoly(
            np.zeros(window.shape, np.uint8), [np.floor(points - (left, top) + 1e-3).astype(np.int32)], 1
        )
        if (score := cv2.mean(window, mask)[0]) > config.box_threshold - SCORE_MARGIN:
            growth = config.unclip_ratio * width * height / (width + height)  # twice area * ratio / perimeter
            scores.append(score)
            corners.append(cv2.boxPoints((center, (width + growth, height + growth), angle)))
    corner_array = np.array(corners, np.float32).reshape(-1, 4, 2)
    return Boxes(np.zeros(len(scores), np.int64), np.array(scores), corner_array, probabilities.shape)


_DECODERS = {
    tasks.CLASSIFICATION: _decode_classes,
    tasks.TEXT_RECOGNITION: _decode_text,
    tasks.SEGMENTATION: _decode_mask,
    tasks.ANOMALY_DETECTION: _decode_anomalies,
    tasks.DETECTION: _decode_detections,
    tasks.TEXT_DETECTION: _decode_text_regions,
}
