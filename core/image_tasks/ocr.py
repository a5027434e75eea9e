"""The configuration of a whole OCR pipeline, and its form in ONNX metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from paddlemap.core.errors import PaddlemapError, escape_control_characters
from paddlemap.core.image_tasks import config as tasks
from paddlemap.core.image_tasks.config import TaskConfig, read_metadata, write_metadata
from paddlemap.core.image_tasks.steps import INTEGERS, MAX_SIDE, Arithmetic, Normalize, Pad, Resize, get_static_size

DETECTOR, CLASSIFIER, RECOGNIZER = "detector", "classifier", "recognizer"
TASKS_BY_ROLE = {DETECTOR: tasks.TEXT_DETECTION, CLASSIFIER: tasks.CLASSIFICATION, RECOGNIZER: tasks.TEXT_RECOGNITION}
VERTICAL_ASPECT_RATIO = 1.5  # a crop at least this much taller than wide is rotated counterclockwise
# Of the classifier's probability of 180 degrees. The upper one is PaddleOCR's cls_thresh.
UPRIGHT_THRESHOLD, FLIPPED_THRESHOLD = 0.3, 0.9
MIN_FLIPPED_SCORE = 0.8  # a lower score of the recognizer suggests that the classifier was wrong
DEFAULT_TEXT_THRESHOLD = 0.5  # PaddleOCR's drop_score
_KEY = "paddlemap.ocr"


class LineFormat(NamedTuple):
    """How a crop becomes the input of the classifier or the recognizer."""

    resize: Resize
    normalize: Normalize
    channel_order: str
    static_width: int | None
    width_buckets: tuple[int, ...]

    @property
    def height(self) -> int:
        return self.resize.size[0]

    def compute_padded_width(self, width: Any, math: Arithmetic = INTEGERS) -> Any:
        """Return the smallest bucket that holds `width`, or else a multiple of the largest."""
        if self.static_width or not self.width_buckets:
            return self.static_width or width
        *smaller_buckets, multiple = self.width_buckets
        padded_width = math.divide_up(width, multiple) * multiple
        for bucket in smaller_buckets:
            excess = math.maximum(width - bucket, 0)
            padded_width = math.minimum(padded_width, excess * (2 * MAX_SIDE) + bucket)
        return padded_width


class OcrConfig(NamedTuple):
    components: Mapping[str, TaskConfig]  # by role; the classifier is optional
    text_threshold: float = DEFAULT_TEXT_THRESHOLD
    width_buckets: tuple[int, ...] = ()  # ascending

    @property
    def labels(self) -> tuple[str, ...]:
        return self.components[RECOGNIZER].labels

    def get_line_format(self, role: str) -> LineFormat:
        config = self.components[role]
        match config.steps:
            case (Resize(rule="fixed" | "text_line") as resize, Normalize() as normalize, *pads) if all(
                isinstance(pad, Pad) and pad == Pad(width=pad.width) for pad in pads
            ):
                static_width = get_static_size(config.steps)[1]
                return LineFormat(resize, normalize, config.channel_order, static_width, self.width_buckets)
        names = ", ".join(type(step).__name__ for step in config.steps)
        raise PaddlemapError(
            f"The {role} must resize a line to a static height, normalize it and at most pad it on the right, "
            f"but its configuration has the steps {names}."
        )


def write_ocr_metadata(config: OcrConfig) -> dict[str, str]:
    """The common keys describe the file as a whole, and hold the only copy of the dictionary."""
    components = {role: write_metadata(task._replace(labels=())) for role, task in config.components.items()}
    whole = config.components[DETECTOR]._replace(
        task=tasks.OCR, labels=config.labels, embeds_preprocessing=True, embeds_postprocessing=True
    )
    return write_metadata(whole) | {_KEY: json.dumps(config._replace(components=components)._asdict())}  # type: ignore[arg-type]


def read_ocr_metadata(metadata: Mapping[str, str]) -> OcrConfig | None:
    """Return None for a file that `export-ocr` did not write."""
    if (whole := read_metadata(metadata)) is None or whole.task != tasks.OCR:
        return None
    try:
        fields, components = json.loads(metadata[_KEY]), {}
        for role in {DETECTOR: None, RECOGNIZER: None} | fields["components"]:
            component = read_metadata(fields["components"][role])
            if component is None or component.task != TASKS_BY_ROLE[role] or component.preprocessing_error:
                raise ValueError(f"invalid {role}")
            components[role] = component._replace(labels=whole.labels if role == RECOGNIZER else ())
        if not all(type(width) is int and 0 < width <= MAX_SIDE for width in fields["width_buckets"]):
            raise ValueError("invalid width_buckets")
        return OcrConfig(components, float(fields["text_threshold"]), tuple(fields["width_buckets"]))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
        message = f"The model's OCR metadata is damaged ({error!s:.200}). Export the model again."
        raise PaddlemapError(escape_control_characters(message)) from None
