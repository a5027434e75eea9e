"""The OCR pipeline with OpenCV and NumPy, around three functions that run its models."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paddlemap.core.image_tasks import bidi
from paddlemap.core.image_tasks.config import MIN_TEXT_SIDE
from paddlemap.core.image_tasks.ocr import (
    CLASSIFIER,
    DETECTOR,
    FLIPPED_THRESHOLD,
    MIN_FLIPPED_SCORE,
    RECOGNIZER,
    UPRIGHT_THRESHOLD,
    VERTICAL_ASPECT_RATIO,
    OcrConfig,
)
from paddlemap.core.tensors.dtypes import Array
from paddlemap.imaging.images import import_image_library
from paddlemap.imaging.preprocessing import preprocess_image
from paddlemap.imaging.results import Boxes, Labels, convert_to_image_pixels, decode_outputs


class Page(NamedTuple):
    """The lines of a page, in reading order."""

    boxes: Array  # [count, 4, 2]
    scores: Array
    lines: list[str]


def decode_page(outputs: Sequence[Array]) -> Page:
    """`outputs` are those of a file that `export-ocr` wrote."""
    boxes, scores, text = outputs
    return Page(boxes, scores, text.tobytes().decode(errors="replace").split("\n") if text.size else [])


class ReferencePipeline(NamedTuple):
    config: OcrConfig
    models: Mapping[str, Callable[[Array], Array]]  # by role, from a normalized batch of one to the first output

    def read_page(self, image: Array) -> Page:
        boxes, scores, lines = [], [], []
        all_boxes = self.find_boxes(image)
        # One model runs on all lines before the next, since Paddle's process holds one model at a time.
        crops = [crop_line(image, box) for box in all_boxes]
        for box, crop, flip_score in zip(all_boxes, crops, [*map(self.classify_line, crops)]):
            line, score = self.read_line(crop, flip_score)
            if line and score >= self.config.text_threshold:
                boxes.append(box)
                scores.append(score)
                lines.append(line)
        return Page(np.array(boxes, np.float32).reshape(-1, 4, 2), np.array(scores, np.float32), lines)

    def find_boxes(self, image: Array) -> Array:
        config = self.config.components[DETECTOR]
        regions = decode_outputs(config, [self.models[DETECTOR](preprocess_image(config, image)[0])])
        assert isinstance(regions, Boxes)
        corners = np.array([*map(order_corners, regions.corners)], np.float32).reshape(-1, 4, 2)
        boxes = convert_to_image_pixels(regions._replace(corners=corners), image.shape[:2]).corners
        is_large = _measure_sides(boxes).min(1, initial=np.inf) >= MIN_TEXT_SIDE + 1
        boxes = boxes[is_large & (regions.scores >= config.box_threshold)]
        return np.asarray(boxes[sort_boxes(boxes, bidi.is_right_to_left_dictionary(self.config.labels))])

    def classify_line(self, crop: Array) -> float:
        """Return the probability that `crop` is upside down."""
        if CLASSIFIER not in self.models:
            return 0.0
        return float(self.models[CLASSIFIER](self.create_line_input(CLASSIFIER, crop))[0, 1])

    def read_line(self, crop: Array, flip_score: float) -> tuple[str, float]:
        is_flipped, orientations = flip_score > FLIPPED_THRESHOLD, (crop, np.rot90(crop, 2).copy())
        first = self.recognize_line(orientations[is_flipped])
        if first[1] >= MIN_FLIPPED_SCORE if is_flipped else flip_score <= UPRIGHT_THRESHOLD:
            return first
        return max(first, self.recognize_line(orientations[not is_flipped]), key=lambda result: result[1])

    def recognize_line(self, crop: Array) -> tuple[str, float]:
        output = self.models[RECOGNIZER](self.create_line_input(RECOGNIZER, crop))
        characters = decode_outputs(self.config.components[RECOGNIZER], [output])
        assert isinstance(characters, Labels)
        line = "".join(self.config.labels[index] for index in characters.label_ids)
        return line, float(characters.scores.mean()) if line else 0.0

    def create_line_input(self, role: str, crop: Array) -> Array:
        line_format = self.config.get_line_format(role)
        config = self.config.components[role]._replace(steps=(line_format.resize, line_format.normalize))
        tensor, (_, width) = preprocess_image(config, crop)
        return np.pad(tensor, [(0, 0)] * 3 + [(0, line_format.compute_padded_width(width) - width)])


def order_corners(corners: Array) -> Array:
    """Return the corners clockwise, from the upper one of the two leftmost."""
    left, right = np.split(corners[np.argsort(corners[:, 0], kind="stable")], 2)
    return np.concatenate([left[np.argsort(left[:, 1])], right[np.argsort(right[:, 1])]])[[0, 2, 3, 1]]


def _measure_sides(boxes: Array) -> Array:
    return np.asarray(np.linalg.norm(np.roll(boxes, -1, -2) - boxes, axis=-1))


def sort_boxes(boxes: Array, is_right_to_left: bool) -> list[int]:
    """Return the indices of `boxes` in reading order."""
    direction = (boxes[:, 1] - boxes[:, 0]).sum(0) + np.array([1, 0])
    cosine, sine = direction / np.linalg.norm(direction)
    radii, (x, y) = _measure_sides(boxes)[:, [0, 3]].min(1) / 2, boxes[:, :2].mean(1).T
    along, across = x * cosine + y * sine, y * cosine - x * sine + radii
    rows: list[list[int]] = []
    for index in np.argsort(across, kind="stable").tolist():
        if not rows or across[index] - across[rows[-1][0]] >= min(radii[index], radii[rows[-1][0]]):
            rows.append([])
        rows[-1].append(index)
    return [index for row in rows for index in sorted(row, key=(-along if is_right_to_left else along).item)]


def crop_line(image: Array, box: Array) -> Array:
    cv2, sides = import_image_library(), _measure_sides(box).astype(int)
    width, height = int(sides[[0, 2]].max()), int(sides[[1, 3]].max())
    transform = cv2.getPerspectiveTransform(box, np.array([(0, 0), (width, 0), (width, height), (0, height)], "f"))
    crop = cv2.warpPerspective(
        image, transform, (width, height), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
    )
    return np.ascontiguousarray(np.rot90(crop) if height >= width * VERTICAL_ASPECT_RATIO else crop)
