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
from paddlemap.core.image_tasks.steps import Normalize
from paddlemap.core.readers.paddle import toolkit_steps
from paddlemap.core.readers.paddle.labels import (
    REPAIR_SUGGESTION,
    Dictionary,
    get_class_counts,
    list_formula_tokens,
    list_table_tokens,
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
    "TableLabelDecode": tasks.TABLE_STRUCTURE,
    "UniMERNetDecode": tasks.FORMULA_RECOGNITION,
    "MultiLabelThreshOutput": tasks.MULTILABEL_CLASSIFICATION,
    "NormalizeFeatures": tasks.FEATURE_EXTRACTION,
}
_BOTTOM_UP_ARCHITECTURES = ("HigherHRNet", "PETR")  # these find the keypoints of several people at once


class ToolkitConfig(NamedTuple):
    config: TaskConfig
    dictionary: Dictionary | None = None
    label_file: Path | None = None

    def match_outputs(self, shapes: Collection[tuple[object, ...]]) -> TaskConfig:
        """Return the configuration with one label for each class of the model, whose float outputs have `shapes`."""
        config, class_counts = self.config, get_class_counts(shapes)
        if self.dictionary:
            self.dictionary.check_output_shapes(shapes)
            has_space = config.task != tasks.TEXT_RECOGNITION or not class_counts or len(config.labels) in class_counts
            return config if has_space else config._replace(labels=config.labels[:-1])
        is_classifier = config.task in (tasks.CLASSIFICATION, tasks.MULTILABEL_CLASSIFICATION)
        if not is_classifier or not class_counts or len(config.labels) in class_counts:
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
    if dictionary and config.task == tasks.TABLE_STRUCTURE and dictionary.is_label_file:
        config = config._replace(labels=list_table_tokens(dictionary.entries, "<td>" not in config.labels))
    return ToolkitConfig(config, dictionary)


def read_config(path: Path, is_required: bool = False) -> ToolkitConfig:
    """An unreadable file raises only if it `is_required` or has a dictionary, without which the export is unusable."""
    data = read_bounded_file(path)
    try:
        # A formula model has a large tokenizer in that key, which only the supported family needs.
        document = parse_yaml(data, stop_at_mapping="" if b"UniMERNetImgDecode" in data else _DICTIONARY_KEY)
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
    if _get_model_name(document) == "UVDoc":
        return TaskConfig(tasks.UNWARPING)
    if _get_mapping(document, "Deploy"):
        return TaskConfig(tasks.ANOMALY_DETECTION if _get_model_name(document) == "STFPM" else tasks.SEGMENTATION)
    if isinstance(document, dict) and "Preprocess" in document:
        if (architecture := _get_text(document, "arch")) in _BOTTOM_UP_ARCHITECTURES:
            raise ValueError(f"has the unsupported arch {architecture}")
        if architecture == "HRNet" or _find_operator(document["Preprocess"], "TopDownEvalAffine") is not None:
            return TaskConfig(tasks.KEYPOINT_DETECTION)
        threshold = _read_threshold(document, "draw_threshold", "0.5")
        return TaskConfig(tasks.DETECTION, _get_labels(document), box_threshold=threshold)
    postprocess = _get_mapping(document, "PostProcess")
    name = _get_text(postprocess, "name") or _get_text(postprocess, "main_indicator") or next(iter(postprocess), "")
    if name not in _TASKS_BY_POSTPROCESSOR:
        raise ValueError(f"has the unsupported PostProcess {name:.80}" if name else "names no task")
    config = TaskConfig(_TASKS_BY_POSTPROCESSOR[name], _get_labels(_get_mapping(postprocess, name) or postprocess))
    if config.task == tasks.MULTILABEL_CLASSIFICATION:
        arguments = _get_mapping(postprocess, name) or postprocess
        if isinstance(arguments.get("threshold"), (dict, list)):
            raise ValueError("has an unsupported threshold for each class")
        return config._replace(label_threshold=_read_threshold(arguments, "threshold", "0.5"))
    if config.task == tasks.FORMULA_RECOGNITION:
        return config._replace(labels=list_formula_tokens(_get_mapping(postprocess, _DICTIONARY_KEY)))
    if config.task == tasks.TABLE_STRUCTURE:
        return _read_table_task(document, config)
    if config.task != tasks.TEXT_DETECTION:
        return config
    return config._replace(
        has_polygons=_get_text(postprocess, "box_type") == "poly",
        pixel_threshold=_read_threshold(postprocess, "thresh", "0.3"),
        box_threshold=_read_threshold(postprocess, "box_thresh", "0.6"),
        unclip_ratio=_read_threshold(postprocess, "unclip_ratio", "2.0"),
    )


def _read_table_task(document: Any, config: TaskConfig) -> TaskConfig:
    postprocess, operators = document["PostProcess"], _get_mapping(document, "PreProcess").get("transform_ops")
    arguments = postprocess | (_find_operator(operators, "TableLabelEncode") or {})
    merges_empty_cells = parse_boolean(_get_text(arguments, "merge_no_span_structure", "true"))
    entries = postprocess.get(_DICTIONARY_KEY)
    has_padded_cells = _get_model_name(document) not in ("", "SLANet") or parse_boolean(
        _get_text(_find_operator(operators, "ResizeTableImage") or {}, "resize_bboxes", "false")
    )
    labels = list_table_tokens(entries, merges_empty_cells) if entries and isinstance(entries, list) else ()
    return config._replace(labels=labels, has_padded_cells=has_padded_cells)


def _get_model_name(document: Any) -> str:
    return _get_text(_get_mapping(document, "Global"), "model_name")


def _find_operator(entries: Any, name: str) -> dict[str, Any] | None:
    """Return the arguments of the preprocessing operator `name`."""
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict) and (entry.get("type") == name or name in entry):
            return _get_mapping(entry, name) or entry
    return None


def _read_threshold(parent: dict[str, Any], key: str, default: str) -> float:
    try:
        if not 0 <= (number := parse_number(_get_text(parent, key, default))) < 100:
            raise ValueError(f"{number} is out of range")
    except ValueError as error:
        raise ValueError(f"has an invalid {key}: {error}") from None
    return number


def _read_preprocessing(document: Any, config: TaskConfig) -> TaskConfig:
    if config.task == tasks.UNWARPING:  # its file lists no steps
        return config._replace(channel_order="BGR", steps=(Normalize(1 / 255, (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),))
    if deploy := _get_mapping(document, "Deploy"):
        entries = deploy.get("transforms")
        readers = toolkit_steps.create_segmentation_readers(
            "Global" in document, config.task == tasks.ANOMALY_DETECTION
        )
    elif isinstance(document, dict) and "Preprocess" in document:
        entries, readers = document["Preprocess"], toolkit_steps.create_detection_readers("Global" in document)
    else:
        entries = _get_mapping(document, "PreProcess").get("transform_ops")
        readers = toolkit_steps.create_transform_readers(_get_model_name(document))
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
