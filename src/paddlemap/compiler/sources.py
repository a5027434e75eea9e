"""Open a model of either kind."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from paddlemap.compiler.compilation import Source
from paddlemap.compiler.onnx_source import OnnxSource
from paddlemap.compiler.paddle_source import PaddleSource
from paddlemap.core.files.file_types import FileType, detect_file_type
from paddlemap.core.files.paths import PathLike
from paddlemap.core.readers.paddle.locate import locate_model


@contextmanager
def open_source(model: PathLike, params: PathLike | None) -> Iterator[Source]:
    """`model` is an ONNX file or a Paddle model. The files of an archive exist only until the context ends."""
    if os.path.isfile(model) and detect_file_type(Path(model)) is FileType.ONNX:
        yield OnnxSource(Path(model))
    else:
        with locate_model(model, params) as files:
            yield PaddleSource(files)
