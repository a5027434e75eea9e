"""Read the configuration that a toolkit saves beside a model: inference.yml, infer_cfg.yml or deploy.yaml."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from paddlemap.core.errors import InvalidOptionError, PaddlemapError
from paddlemap.core.files.file_types import create_file_error
from paddlemap.core.files.paths import PathLike
from paddlemap.core.image_tasks import config as tasks
from paddlemap.core.image_tasks.config import TaskConfig
from paddlemap.core.image_tasks.presets import PRESETS
from paddlemap.core.readers.paddle import toolkit_steps
from paddlemap.core.readers.paddle.labels import (
    REPAIR_SUGGESTION,
    Dictionary,
    get_class_counts,
    read_bounded_file,
    read_label_file,
)
from paddlemap.core.readers.paddle.toolkit_steps import NULLS, parse_boolean, parse_number
from paddlemap.core.readers.paddle.yaml_tree import parse_yaml

CONFIG_SUGGESTION = f"Give --config the toolkit's YAML file, or one of the presets {', '.join(PRESETS)}."
_DICTIONARY_KEY = "character_dict"
_MAX_OPERATORS = 64
_TASKS_BY_POSTPROCESSOR = {
    "Topk": tasks.CLASSIFICATION,
    "ClsPostProcess": tasks.CLASSIFICATION,
    "DBPostProcess": tasks.TEXT_DETECTION,
    "CTCLabelDecode": tasks.TEXT_RECOGNITION,
}


class ToolkitConfig(NamedTuple):
    config: TaskConfig
    dictionary: Dictionary | None = None
    label_file: Path | None = None

    def match_outputs(self, shapes: Collection[tuple[object, ...]]) -> TaskConfig:
        """Return the configuration with one label for each class of the model, whose float outputs have `shapes`."""
        config, class_counts = self.config, get_class_counts(shapes)
        if self.dictionary:
            self.dictionary.check_output_shapes(shapes)
            has_space = not class_counts or len(config.labels) in class_counts
            return config if has_space else config._replace(labels=config.labels[:-1])
        if config.task != tasks.CLASSIFICATION or not class_counts or len(config.labels) in class_counts:
            return config
        if self.label_file:
            raise create_file_error(
                self.label_file,
                f"has {len(config.labels)} labels, but the model's output has {max(class_counts)} classes.",
            )
        return config._replace(labels=())  # a fine-tuned model may keep the list of its pretraining


def check_config_exists(config: PathLike) -> None:
    if not (os.path.lexists(config) or (isinstance(config, str) and config.lower() in PRESETS)):
        raise InvalidOptionError(f"`config` {os.fspath(config)!r} is no file and no preset. {CONFIG_SUGGESTION}")


def load_config(
    default: Path | TaskConfig | None, config: PathLike | None, labels: PathLike | None
) -> ToolkitConfig | None:
    """Apply `--config` and `--labels` to `default`: the file beside the model, or an ONNX file's metadata.

    Problems in the preprocessing are recorded in the result, and raised by the code that needs it.
    """
    if isinstance(config, str) and config.lower() in PRESETS:
        result = ToolkitConfig(PRESETS[config.lower()])
        if not labels and result.config.task == tasks.TEXT_RECOGNITION and isinstance(default, Path):
            result = _apply_dictionary(result.config, read_config(default).dictionary)
    elif config is not None:
        check_config_exists(config)
        result = read_config(Path(config), is_required=True)
    elif default is not None:
        result = read_config(default) if isinstance(default, Path) else ToolkitConfig(default)
    elif labels is not None:
        raise PaddlemapError(f"--labels needs a configuration, and the model has none. {CONFIG_SUGGESTION}")
    else:
        return None
    if labels is None:
        return result
    is_dictionary = result.config.task == tasks.TEXT_RECOGNITION or result.dictionary is not None
    entries = read_label_file(Path(labels), is_dictionary)
    if is_dictionary:
        decoder = result.dictionary.decoder if result.dictionary else ""
        return _apply_dictionary(result.config, Dictionary(Path(labels), entries, decoder, is_label_file=True))
    return ToolkitConfig(result.config._replace(labels=tuple(entries)), label_file=Path(labels))


def _apply_dictionary(config: TaskConfig, dictionary: Dictionary | None) -> ToolkitConfig:
    if dictionary and config.task == tasks.TEXT_RECOGNITION:
        config = config._replace(labels=("", *dictionary.entries, " "))
    return ToolkitConfig(config, dictionary)


def read_config(path: Path, is_required: bool = False) -> ToolkitConfig:
    """An unreadable file raises only if it `is_required` or has a dictionary, without which the export is unusable."""
    data = read_bounded_file(path)
    try:
        document = parse_yaml(data, stop_at_mapping=_DICTIONARY_KEY)  # a formula model has a large tokenizer there
        dictionary = _read_dictionary(path, _get_mapping(document, "PostProcess"))
    except ValueError as error:
        if any(_DICTIONARY_KEY.encode(encoding) in data for encoding in ("utf-8", "utf-16-le")):
            raise create_file_error(path, f"{error}. {REPAIR_SUGGESTION}") from None
        if is_required:
            raise create_file_error(path, f"{error}.") from None
        return ToolkitConfig(TaskConfig(preprocessing_error=f"{path} {error}.", task_error=f"{path} {error}."))
    try:
        config = _read_task(document)
    except ValueError as error:
        config = TaskConfig(task_error=f"{path} {error}. {CONFIG_SUGGESTION}")
    try:
        config = _read_preprocessing(document, config)
    except ValueError as error:
        config = config._replace(preprocessing_error=f"{path} {error}. {CONFIG_SUGGESTION}")
    return _apply_dictionary(config, dictionary)


def _get_mapping(parent: Any, key: str) -> dict[str, Any]:
    child = parent.get(key) if isinstance(parent, dict) else None
    return child if isinstance(child, dict) else {}


def _get_text(parent: dict[str, Any], key: str, default: str = "") -> str:
    child = parent.get(key)
    return child if isinstance(child, str) and child not in NULLS else default


def _get_labels(parent: dict[str, Any]) -> tuple[str, ...]:
    labels = parent.get("label_list")
    return tuple(labels) if isinstance(labels, list) and all(isinstance(x, str) for x in labels) else ()


def _read_dictionary(path: Path, postprocess: dict[str, Any]) -> Dictionary | None:
    entries = postprocess.get(_DICTIONARY_KEY)
    if not entries or not isinstance(entries, list):
        return None
    if not all(isinstance(entry, str) for entry in entries):
        raise ValueError("has a character_dict that is not a plain list of characters")
    if any("\n" in entry for entry in entries):
        raise ValueError("has a line break inside an entry of character_dict, which would shift all later ones")
    return Dictionary(path, entries, _get_text(postprocess, "name"))


def _read_task(document: Any) -> TaskConfig:
    if _get_mapping(document, "Deploy"):
        return TaskConfig(tasks.SEGMENTATION)
    if isinstance(document, dict) and "Preprocess" in document:
        threshold = _read_threshold(document, "draw_threshold", "0.5")
        return TaskConfig(tasks.DETECTION, _get_labels(document), box_threshold=threshold)
    postprocess = _get_mapping(document, "PostProcess")
    name = _get_text(postprocess, "name") or _get_text(postprocess, "main_indicator") or next(iter(postprocess), "")
    if name not in _TASKS_BY_POSTPROCESSOR:
        raise ValueError(f"has the unsupported PostProcess {name:.80}" if name else "names no task")
    config = TaskConfig(_TASKS_BY_POSTPROCESSOR[name], _get_labels(_get_mapping(postprocess, name) or postprocess))
    if config.task != tasks.TEXT_DETECTION:
        return config
    return config._replace(
        pixel_threshold=_read_threshold(postprocess, "thresh", "0.3"),
        box_threshold=_read_threshold(postprocess, "box_thresh", "0.6"),
        unclip_ratio=_read_threshold(postprocess, "unclip_ratio", "2.0"),
    )


def _read_threshold(parent: dict[str, Any], key: str, default: str) -> float:
    try:
        if not 0 <= (number := parse_number(_get_text(parent, key, default))) < 100:
            raise ValueError(f"{number} is out of range")
    except ValueError as error:
        raise ValueError(f"has an invalid {key}: {error}") from None
    return number


def _read_preprocessing(document: Any, config: TaskConfig) -> TaskConfig:
    if deploy := _get_mapping(document, "Deploy"):
        entries, readers = deploy.get("transforms"), toolkit_steps.create_segmentation_readers("Global" in document)
    elif isinstance(document, dict) and "Preprocess" in document:
        entries, readers = document["Preprocess"], toolkit_steps.DETECTION_READERS
    else:
        entries = _get_mapping(document, "PreProcess").get("transform_ops")
        readers = toolkit_steps.create_transform_readers(_get_text(_get_mapping(document, "Global"), "model_name"))
    if not isinstance(entries, list) or not entries:
        raise ValueError("has no list of steps under PreProcess.transform_ops, Preprocess or Deploy.transforms")
    if len(entries) > _MAX_OPERATORS:
        raise ValueError(f"has more than the limit of {_MAX_OPERATORS} preprocessing steps")
    operators = [_read_operator(entry) for entry in entries]
    channel_order = _read_channel_order(dict(operators).get("DecodeImage", {}))
    return config._replace(channel_order=channel_order, steps=toolkit_steps.read_steps(operators, readers))


def _read_operator(entry: Any) -> tuple[str, dict[str, Any]]:
    """An operator is `{type: NAME, **arguments}` or `{NAME: arguments}`."""
    if isinstance(entry, dict) and isinstance(entry.get("type"), str):
        return entry["type"], {key: value for key, value in entry.items() if key != "type"}
    if isinstance(entry, dict) and len(entry) == 1:
        ((name, arguments),) = entry.items()
        if isinstance(arguments, dict) or arguments in NULLS:
            return name, _get_mapping(entry, name)
    raise ValueError("has a preprocessing step that is not a name with its parameters; check the indentation")


def _read_channel_order(decode_arguments: dict[str, Any]) -> str:
    """PaddleOCR's DecodeImage has `img_mode`, and PaddleClas's has `to_rgb`."""
    try:
        is_rgb = parse_boolean(_get_text(decode_arguments, "to_rgb", "true"))
        if (order := _get_text(decode_arguments, "img_mode", "RGB" if is_rgb else "BGR").upper()) not in ("RGB", "BGR"):
            raise ValueError(f"unsupported img_mode {order:.80}")
    except ValueError as error:
        raise ValueError(f"has an invalid preprocessing step DecodeImage: {error}") from None
    return order
