"""`export`: convert a Paddle model to ONNX."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddlemap.api.image_options import check_image_options
from paddlemap.api.option_types import check_paths
from paddlemap.api.options import ExportOptions
from paddlemap.api.paddle_model import lower_model, read_and_lower_model
from paddlemap.api.pipeline import Pipeline
from paddlemap.api.signatures import KeywordDecorators
from paddlemap.api.summary import Summary
from paddlemap.core.errors import InvalidOptionError
from paddlemap.core.files.atomic_write import check_output, check_replaceable
from paddlemap.core.files.paths import PathLike
from paddlemap.core.readers.paddle.locate import locate_model
from paddlemap.core.readers.paddle.reader import read_program
from paddlemap.core.tensors.weights import FileTensor
from paddlemap.core.writer.serializer import ModelProtoBuilder

if TYPE_CHECKING:
    from paddlemap.verification.verifier import Verification

type Layer = Callable[..., Any]  # a paddle.nn.Layer, or a function under paddle.jit.to_static


@KeywordDecorators(ExportOptions).decorate_converter
def export(
    model: PathLike | Layer | None = None, path: PathLike | None = None, **keywords: Any
) -> Summary | bytes | dict[str, str]:
    """Convert a saved Paddle model, or a Layer, and write it to `path`. With no `path`, return the ONNX file's bytes.

    Raise PaddlemapError, and leave an existing file at `path` unchanged, if the model cannot be converted exactly
    or, with `verify`, if ONNX Runtime does not compute what Paddle does.
    """
    options = ExportOptions(**keywords)
    if not options.verify and (options.tolerance or options.python):
        raise InvalidOptionError("`tolerance` and `python` need verify=True (--verify).")
    options.check_measurement_options(options.verify)
    check_image_options(options)
    pipeline = Pipeline(options, options.min_opset)
    if options.list_passes:
        from paddlemap.api.image_model import list_task_passes

        return list_task_passes(options) | pipeline.list_passes()
    if path is not None:
        check_paths(path=path)
    with ExitStack() as stack:
        if callable(model):
            from paddlemap.api.layers import save_temporarily

            options.progress("saving")
            model = stack.enter_context(save_temporarily(model, options.input_spec))
        elif options.input_spec is not None:
            raise InvalidOptionError("`input_spec` is for a Layer. Use `input_shape` for a saved model.")
        check_paths(model=model)
        assert model is not None
        files = stack.enter_context(locate_model(model, options.params))
        options.progress("reading")
        program = read_program(files)
        source_paths = []
        if path is not None:
            weight_paths = {var.weight.path for var in program.weights if isinstance(var.weight, FileTensor)}
            sources = (
                model,
                files.program,
                files.config,
                options.config,
                options.labels,
                *weight_paths,
                *options.plugins,
                *options.op_info,
                *options.data,
            )
            source_paths = [Path(source) for source in sources if isinstance(source, (str, os.PathLike))]
            check_output(Path(path), source_paths)
            check_replaceable(Path(path))
        options.progress("converting")
        if pipeline.needs_measurement:
            from paddlemap.api.tuning import measure_choices

            pipeline = measure_choices(pipeline, partial(read_and_lower_model, pipeline, files, options))
        graph, metadata = lower_model(pipeline, files, program, options)

        def verify(exported: ModelProtoBuilder | Path) -> Verification:
            from paddlemap.api.verification import verify_before_writing

            return verify_before_writing(files, exported, options.replace(tune_from=pipeline.options.tune_from))

        return pipeline.compile_and_write(graph, metadata, path, verify if options.verify else None, source_paths)
