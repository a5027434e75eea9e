"""`optimize`: apply the passes and targets of an export to an ONNX file from any converter."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from paddlemap.api.option_types import check_paths
from paddlemap.api.options import OptimizeOptions
from paddlemap.api.pipeline import Pipeline
from paddlemap.api.signatures import KeywordDecorators
from paddlemap.api.summary import Summary
from paddlemap.core.files.atomic_write import check_output
from paddlemap.core.files.file_types import create_file_error
from paddlemap.core.files.paths import PathLike
from paddlemap.core.onnx_format.external_data import read_references
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.readers.onnx.model_file import OnnxFile


@KeywordDecorators(OptimizeOptions).decorate_converter
def optimize(
    model: PathLike | None = None, path: PathLike | None = None, **keywords: Any
) -> Summary | bytes | dict[str, str]:
    """Simplify an ONNX file, legalize it for a target, and write it to `path`. With no `path`, return the new bytes.

    The file keeps its opset, unless `opset` or the target requires another. Unknown operators are preserved.
    """
    options = OptimizeOptions(**keywords)
    options.check_measurement_options()
    pipeline = Pipeline(options)
    if options.list_passes:
        return pipeline.list_passes()
    check_paths(model=model)
    assert model is not None
    options.progress("reading")
    file = OnnxFile(Path(model))
    sources = [
        Path(source)
        for source in (*file.files, *options.op_info, *options.plugins, *options.data)
        if isinstance(source, (str, os.PathLike))
    ]
    if path is not None:
        check_paths(path=path)
        check_output(Path(path), sources)
        _check_shared_data(Path(path), file)
    if pipeline.needs_measurement:
        from paddlemap.api.tuning import measure_choices

        pipeline = measure_choices(pipeline, partial(read_onnx_model, pipeline, Path(model)))
    graph = pipeline.read_onnx(file)
    metadata = {entry.key: entry.value for entry in file.model.metadata_props}
    try:
        return pipeline.compile_and_write(graph, metadata, path, sources=sources)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        file.check()
        if graph.origin and graph.origin.keeps_opset and not options.input_shape:
            raise  # the input is valid and nothing was requested that could invalidate it, so this is a bug
        request = f"opset {graph.builder.opset}" + (" and these input shapes" if options.input_shape else "")
        raise create_file_error(file.path, f"cannot be written with {request}: {error}") from None


def read_onnx_model(pipeline: Pipeline, path: Path) -> tuple[Graph, dict[str, str]]:
    """Return a new graph before any pass, and its metadata."""
    file = OnnxFile(path)
    return pipeline.read_onnx(file), {entry.key: entry.value for entry in file.model.metadata_props}


def _check_shared_data(path: Path, file: OnnxFile) -> None:
    if path.is_file():  # replacing a model removes its data file
        sources = {os.path.realpath(source) for source in file.files}
        for location in read_references(path).locations:
            if "\0" not in location and os.path.realpath(path.resolve().parent / location) in sources:
                raise create_file_error(path, f"shares {location} with {file.path}. Choose another output path.")
