"""Find the task configuration of a Paddle model or an ONNX file."""

from __future__ import annotations

from pathlib import Path

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.files.paths import PathLike
from paddlemap.core.image_tasks.config import OCR, TaskConfig, read_metadata
from paddlemap.core.onnx_format.graph_protos import get_metadata
from paddlemap.core.readers.onnx.model_file import OnnxFile
from paddlemap.core.readers.paddle.locate import ModelFiles
from paddlemap.core.readers.paddle.toolkit_config import CONFIG_SUGGESTION, load_config


def read_file_metadata(path: Path) -> dict[str, str]:
    return get_metadata(OnnxFile(path).model)


def load_task_config(
    model: ModelFiles | PathLike, config: PathLike | None = None, labels: PathLike | None = None
) -> TaskConfig:
    """Return the configuration of a located Paddle model or an ONNX file, with `config` and `labels` applied.

    Raise PaddlemapError unless both the task and the preprocessing are known.
    """
    default = model.config if isinstance(model, ModelFiles) else read_metadata(read_file_metadata(Path(model)))
    if isinstance(default, TaskConfig) and default.task == OCR:
        raise PaddlemapError("The file is an OCR pipeline, which only `verify` and `export-ocr` compare on --images.")
    if (toolkit_config := load_config(default, config, labels)) is None:
        raise PaddlemapError(
            f"--images needs the model's preprocessing, and it has no configuration. {CONFIG_SUGGESTION}"
        )
    result = toolkit_config.config
    if isinstance(default, TaskConfig):  # `config` cannot change what the graph contains
        result = result._replace(
            labels=result.labels or default.labels,
            embeds_preprocessing=default.embeds_preprocessing,
            embeds_postprocessing=default.embeds_postprocessing,
        )
    result.check_preprocessing()
    result.check_task()
    return result
