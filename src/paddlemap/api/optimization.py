"""`optimize`: apply the passes and targets of an export to an ONNX file from any converter."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import onnx

from paddlemap.api.options import OptimizeOptions
from paddlemap.api.signatures import KeywordDecorators
from paddlemap.api.summary import Summary
from paddlemap.api.workflow import convert_model, prepare_plan, select_search
from paddlemap.compiler.onnx_source import OnnxSource
from paddlemap.core.files.atomic_write import check_output
from paddlemap.core.files.file_types import create_file_error
from paddlemap.core.files.paths import PathLike
from paddlemap.core.onnx_format.external_data import read_references
from paddlemap.core.onnx_format.graph_protos import get_opset
from paddlemap.core.readers.onnx.model_file import OnnxFile
from paddlemap.options.types import check_paths


@KeywordDecorators(OptimizeOptions).decorate_converter
def optimize(
    model: PathLike | None = None, path: PathLike | None = None, **keywords: Any
) -> Summary | bytes | dict[str, str]:
    """Simplify an ONNX file, legalize it for a target, and write it to `path`. With no `path`, return the new bytes.

    The file keeps its opset, unless `opset` or the target requires another. Unknown operators are preserved.
    """
    options = OptimizeOptions(**keywords)
    plan = prepare_plan(options)
    if options.list_passes:
        return plan.list_passes()
    check_paths(model=model)
    assert model is not None
    options.progress("reading")
    source = OnnxSource(Path(model))
    if path is not None:
        check_paths(path=path)
        check_output(Path(path), source.paths)
        _check_shared_data(Path(path), source.file)
    try:
        return convert_model(plan, source, path, options, model_path=model, search=select_search(options))
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        source.file.check()
        opset = source.lower(plan).graph.builder.opset
        if opset == get_opset(source.file.model) and not options.input_shape:
            raise  # the input is valid and nothing was requested that could invalidate it, so this is a bug
        request = f"opset {opset}" + (" and these input shapes" if options.input_shape else "")
        raise create_file_error(source.file.path, f"cannot be written with {request}: {error}") from None


def _check_shared_data(path: Path, file: OnnxFile) -> None:
    if path.is_file():  # replacing a model removes its data file
        sources = {os.path.realpath(source) for source in file.files}
        for location in read_references(path).locations:
            if "\0" not in location and os.path.realpath(path.resolve().parent / location) in sources:
                raise create_file_error(path, f"shares {location} with {file.path}. Choose another output path.")
