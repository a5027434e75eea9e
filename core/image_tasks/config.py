"""The configuration of an image model, and its form in ONNX metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paddlemap.core.errors import PaddlemapError, escape_control_characters
from paddlemap.core.image_tasks.steps import (
    STEP_TYPES,
    Normalize,
    Pad,
    Resize,
    Step,
    check_step,
    count_channels,
    get_static_size,
)

CLASSIFICATION, DETECTION, SEGMENTATION = "classification", "detection", "segmentation"
TEXT_DETECTION, TEXT_RECOGNITION = "text_detection", "text_recognition"
OCR = "ocr"  # a whole pipeline, which `export-ocr` writes
TABLE_STRUCTURE, FORMULA_RECOGNITION, UNWARPING = "table_structure", "formula_recognition", "unwarping"
KEYPOINT_DETECTION, ANOMALY_DETECTION = "keypoint_detection", "anomaly_detection"
MULTILABEL_CLASSIFICATION, FEATURE_EXTRACTION = "multilabel_classification", "feature_extraction"
_TASKS_WITH_GEOMETRY = (TABLE_STRUCTURE, FORMULA_RECOGNITION, KEYPOINT_DETECTION)  # a plain resize would be wrong
TASKS = (
    *(CLASSIFICATION, DETECTION, SEGMENTATION, TEXT_DETECTION, TEXT_RECOGNITION, OCR),
    *(*_TASKS_WITH_GEOMETRY, UNWARPING, ANOMALY_DETECTION, MULTILABEL_CLASSIFICATION, FEATURE_EXTRACTION),
)
TOP_COUNT = 5  # the number of classes that postprocessing returns
IMAGE_INPUT = "image"  # the only input of a file with embedded preprocessing
TEXT_OUTPUT = "text_utf8"
MIN_TEXT_SIDE = 3  # in pixels of a text detector's map; a thinner region is noise
SIZE_INPUTS = ("im_shape", "scale_factor")  # PaddleDetection's: the resized (height, width), and their ratios

_TASK, _LABELS = "paddlemap.task", "paddlemap.labels"
_PREPROCESSING, _POSTPROCESSING = "paddlemap.preprocessing", "paddlemap.postprocessing"
METADATA_KEYS = (_TASK, _LABELS, _PREPROCESSING, _POSTPROCESSING, "character")
_STEP_TYPES: dict[str, Any] = {step_type.__name__: step_type for step_type in STEP_TYPES}
_THRESHOLDS = {DETECTION: ("box_threshold",), TEXT_DETECTION: ("pixel_threshold", "box_threshold", "unclip_ratio")}
_THRESHOLDS[MULTILABEL_CLASSIFICATION] = ("label_threshold",)
_FLAGS = ("has_polygons", "has_padded_cells")  # recorded only if true


class TaskConfig(NamedTuple):
    """The task, labels and preprocessing of an image model."""

    task: str = ""  # one of TASKS, or empty if it is another
    labels: tuple[str, ...] = ()  # by class index; a text recognizer's start with "" for the CTC blank
    channel_order: str = "RGB"
    steps: tuple[Step, ...] = ()
    box_threshold: float = 0.5
    pixel_threshold: float = 0.3
    unclip_ratio: float = 1.5
    has_polygons: bool = False  # a text detector's regions are curved, as on a seal
    has_padded_cells: bool = False  # a table's cells are fractions of the padded square, not of the image
    label_threshold: float = 0.5
    embeds_preprocessing: bool = False
    embeds_postprocessing: bool = False
    preprocessing_error: str = ""  # why `steps` is unknown
    task_error: str = ""  # why `task` is empty

    def check_preprocessing(self) -> None:
        if self.preprocessing_error:
            raise PaddlemapError(escape_control_characters(self.preprocessing_error))

    def check_task(self) -> None:
        if not self.task:
            raise PaddlemapError(escape_control_characters(self.task_error or "The configuration names no task."))

    def get_label(self, index: int) -> str:
        return self.labels[index] if 0 <= index < len(self.labels) else f"<{index}>"

    def fit_to_input(self, shape: Sequence[object]) -> TaskConfig:
        """Return a copy that resizes to the static height and width of the model's input, if it has `shape`."""
        height, width = (dim if isinstance(dim, int) and dim > 0 else None for dim in shape[2:])
        resize = next((step for step in self.steps if isinstance(step, Resize)), None)
        static_height, static_width = get_static_size(self.steps)
        if self.preprocessing_error or (height in (None, static_height) and width in (None, static_width)):
            return self
        if height and width and self.task in _TASKS_WITH_GEOMETRY:
            message = f"The preprocessing does not give the input its static size, {height} by {width}."
            return self._replace(preprocessing_error=message)
        steps: list[Step] = [step for step in self.steps if isinstance(step, Normalize)]
        if resize and resize.rule == "text_line":
            size = (height or resize.size[0], width or resize.size[1], width or resize.size[2])
            steps = [resize._replace(size=size), *steps, Pad(width=size[1])]
        elif height and width:
            fixed = (resize or Resize("fixed", ()))._replace(rule="fixed", size=(height, width), multiple=1)
            steps = [fixed, *steps]
        else:
            return self
        return self._replace(steps=tuple(steps))


def write_metadata(config: TaskConfig) -> dict[str, str]:
    """Return the metadata entries for the known parts of `config`."""
    metadata = {_TASK: config.task} if config.task else {}
    if config.labels:
        metadata[_LABELS] = json.dumps(config.labels, ensure_ascii=False, separators=(",", ":"))
    if not config.preprocessing_error:
        steps = [{"type": type(step).__name__, **step._asdict()} for step in config.steps]
        metadata[_PREPROCESSING] = json.dumps(
            {"in_graph": config.embeds_preprocessing, "channel_order": config.channel_order, "steps": steps}
        )
    if config.task:
        thresholds = {name: getattr(config, name) for name in _THRESHOLDS.get(config.task, ())}
        thresholds |= {name: True for name in _FLAGS if getattr(config, name)}
        metadata[_POSTPROCESSING] = json.dumps({"in_graph": config.embeds_postprocessing, **thresholds})
    return metadata


def read_metadata(metadata: Mapping[str, str]) -> TaskConfig | None:
    """Return the configuration in `metadata`, or None if there is none."""
    if metadata.keys().isdisjoint((_TASK, _LABELS, _PREPROCESSING)):
        return None
    try:
        task, labels = metadata.get(_TASK, ""), json.loads(metadata.get(_LABELS, "[]"))
        if task not in ("", *TASKS) or not isinstance(labels, list) or not all(isinstance(x, str) for x in labels):
            raise ValueError("unknown task or invalid labels")
        postprocessing = json.loads(metadata.get(_POSTPROCESSING, "{}"))
        thresholds: dict[str, Any] = {
            name: float(postprocessing[name]) for name in _THRESHOLDS.get(task, ()) if name in postprocessing
        }
        thresholds |= {name: bool(postprocessing.get(name)) for name in _FLAGS}
        config = TaskConfig(
            task, tuple(labels), embeds_postprocessing=bool(postprocessing.get("in_graph")), **thresholds
        )
        if _PREPROCESSING not in metadata:
            return config._replace(preprocessing_error="The file records no preprocessing. Give --config.")
        preprocessing = json.loads(metadata[_PREPROCESSING])
        if preprocessing["channel_order"] not in ("RGB", "BGR"):
            raise ValueError("unknown channel_order")
        return config._replace(
            channel_order=preprocessing["channel_order"],
            steps=tuple(map(_read_step, preprocessing["steps"])),
            embeds_preprocessing=bool(preprocessing["in_graph"]),
        )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
        message = f"The model's task metadata is damaged ({error!s:.200}). Export the model again."
        raise PaddlemapError(escape_control_characters(message)) from None


def _read_step(fields: dict[str, Any]) -> Step:
    step_type = _STEP_TYPES[fields.pop("type")]
    step: Step = step_type(**{name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()})
    check_step(step)
    return step


def find_image_input(inputs: Sequence[tuple[str, Sequence[object] | None]], steps: tuple[Step, ...] = ()) -> int:
    """Return the index of the image among the (name, shape) of a model's inputs. The others must be SIZE_INPUTS."""
    indices = [index for index, (name, _) in enumerate(inputs) if name not in SIZE_INPUTS]
    if len(indices) != 1:
        names = ", ".join(name for name, _ in inputs)
        message = f"Preprocessing supplies one image, im_shape and scale_factor, but the model's inputs are: {names}."
        raise PaddlemapError(escape_control_characters(message))
    name, shape = inputs[indices[0]]
    channel_count = count_channels(steps)
    static_dims = [dim if isinstance(dim, int) and dim > 0 else None for dim in shape or ()]
    if len(static_dims) != 4 or static_dims[0] not in (None, 1) or static_dims[1] not in (None, channel_count):
        shape_text = ", ".join(str(dim or "?") for dim in static_dims)
        expected_shape = f"[1, {channel_count}, height, width]"
        message = f"Preprocessing supplies {expected_shape}, but the input {name} has the shape [{shape_text}]."
        raise PaddlemapError(escape_control_characters(message))
    return indices[0]
