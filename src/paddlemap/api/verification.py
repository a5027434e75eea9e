"""`verify`: compare an ONNX file with its Paddle model. On a mismatch, bisect the passes that produced it."""

from __future__ import annotations

import bisect
import filecmp
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from paddlemap.api.image_options import check_image_options
from paddlemap.api.option_types import check_paths
from paddlemap.api.options import ExportOptions, VerifyOptions
from paddlemap.api.paddle_model import read_and_lower_model, read_recorded_options
from paddlemap.api.pipeline import Pipeline
from paddlemap.api.signatures import KeywordDecorators
from paddlemap.core.errors import PaddlemapError, escape_control_characters
from paddlemap.core.files.file_types import create_file_error
from paddlemap.core.files.paths import PathLike
from paddlemap.core.files.temporary import create_temporary_directory
from paddlemap.core.image_tasks.config import METADATA_KEYS, read_metadata
from paddlemap.core.readers.onnx.partitions import open_as_one_model
from paddlemap.core.readers.paddle.locate import ModelFiles, locate_model
from paddlemap.core.writer import model_writer
from paddlemap.core.writer.serializer import ModelProtoBuilder
from paddlemap.imaging.configuration import read_file_metadata
from paddlemap.verification.paddle_process import PaddleProcess
from paddlemap.verification.verifier import Verification, verify_file


@KeywordDecorators(VerifyOptions).decorate_binary
def verify(model: PathLike, path: PathLike, **keywords: Any) -> Verification:
    """Compare the ONNX file or manifest at `path` with the Paddle model, on `data` (arrays, .npz) or generated inputs.

    Paddle runs in a subprocess of `python`. A mismatch is a result; PaddlemapError means that a model did not run.
    """
    check_paths(model=model, path=path)
    options = VerifyOptions(**keywords)
    check_image_options(options)
    with locate_model(model, options.params) as files, PaddleProcess(options.python) as process:
        options.progress("verifying")
        with open_as_one_model(Path(path)) as model_path:
            config = read_metadata(read_file_metadata(model_path))
        is_embedded = config is not None and (config.embeds_preprocessing or config.embeds_postprocessing)
        if is_embedded and not options.images:
            raise create_file_error(Path(path), "contains pre- or postprocessing, so verify it with --images DIR.")

        def compare_tensors(options: VerifyOptions) -> Verification:
            if is_embedded:
                recorded_options = read_recorded_options(Path(path)) or ExportOptions()
                return _verify_plain_export(process, files, recorded_options.replace(plugins=options.plugins), options)
            result = _verify_file(process, files, Path(path), options)
            if not result.passed and (export_options := _reproduce_export(files, Path(path), options)):
                return _bisect_passes(process, files, export_options, options, result)
            return result

        return _run_verification(files, Path(path), options, compare_tensors)


def verify_before_writing(files: ModelFiles, model: ModelProtoBuilder | Path, options: ExportOptions) -> Verification:
    """Verify an export that is not yet written, or its temporary manifest. A mismatch raises PaddlemapError."""
    options.progress("verifying")

    def compare_tensors(verify_options: VerifyOptions) -> Verification:
        if options.preprocess or options.postprocess:
            return _verify_plain_export(process, files, options, verify_options)
        result = _verify_file(process, files, path, verify_options)
        return result if result.passed else _bisect_passes(process, files, options, verify_options, result)

    with (
        nullcontext(model) if isinstance(model, Path) else _write_temporary_file(model) as path,
        PaddleProcess(options.python) as process,
    ):
        # The file declares these shapes under its new input names, and records the configuration.
        verify_options = options.replace(input_shape=None, config=None, labels=None)
        result = _run_verification(files, path, verify_options, compare_tensors)
    if not result.passed:
        outcome = "Only the report was written." if options.report else "Nothing was written."
        raise PaddlemapError(escape_control_characters(f"{result}\n{outcome}"))
    return result


def _run_verification(
    files: ModelFiles, path: Path, options: VerifyOptions, compare_tensors: Callable[[VerifyOptions], Verification]
) -> Verification:
    if not options.images:
        return compare_tensors(options)
    from paddlemap.api.image_verification import verify_on_images

    with open_as_one_model(path) as model_path:
        return verify_on_images(files, model_path, options, compare_tensors)


def _verify_plain_export(
    process: PaddleProcess, files: ModelFiles, export_options: ExportOptions, options: VerifyOptions
) -> Verification:
    """Verify the export without its pre- and postprocessing, which leave no input or output that Paddle has."""
    export_options = export_options.replace(preprocess=False, postprocess=False, rename=None, dump_passes=None)
    options = options.replace(input_shape=None)
    with _write_temporary_file(_compile_model(files, export_options)) as path:
        result = _verify_file(process, files, path, options)
    return result if result.passed else _bisect_passes(process, files, export_options, options, result)


def _verify_file(process: PaddleProcess, files: ModelFiles, path: Path, options: VerifyOptions) -> Verification:
    with open_as_one_model(path) as model_path:
        return verify_file(process, files, model_path, options.data, options.input_shape, options.tolerance)


@contextmanager
def _write_temporary_file(model: ModelProtoBuilder) -> Iterator[Path]:
    with create_temporary_directory() as directory:
        model_writer.write_model(model, directory / "export.onnx")
        yield directory / "export.onnx"


def _compile_model(files: ModelFiles, options: ExportOptions, original: Path | None = None) -> ModelProtoBuilder:
    """The task metadata comes from the file `original`, if given, since no file records `config` and `labels`."""
    pipeline = Pipeline(options, options.min_opset)
    graph, metadata = read_and_lower_model(pipeline, files, options)
    if original:
        metadata = {key: value for key, value in metadata.items() if key not in METADATA_KEYS}
        metadata |= {key: value for key, value in read_file_metadata(original).items() if key in METADATA_KEYS}
    return pipeline.compile(graph, metadata)


def _reproduce_export(files: ModelFiles, path: Path, options: VerifyOptions) -> ExportOptions | None:
    """Return the options that the file records, if exporting with them gives exactly this file."""
    with suppress(PaddlemapError):
        if export_options := read_recorded_options(path):
            export_options = export_options.replace(tune_from=path, plugins=options.plugins)
            with _write_temporary_file(_compile_model(files, export_options, path)) as reproduced_path:
                return export_options if filecmp.cmp(path, reproduced_path, shallow=False) else None
    return None


def _bisect_passes(
    process: PaddleProcess,
    files: ModelFiles,
    export_options: ExportOptions,
    options: VerifyOptions,
    mismatch: Verification,
) -> Verification:
    """Add the first pass that makes the export differ from Paddle, unless it differs without any pass."""
    if options.images and mismatch.is_accumulated_error:
        return mismatch
    options.progress("bisecting the passes")
    names = list(Pipeline(export_options, export_options.min_opset).list_passes())

    def fails_with_first(pass_count: int) -> bool:
        disabled_names = [*export_options.disable_pass, *names[pass_count:]]
        trial_options = export_options.replace(disable_pass=disabled_names, dump_passes=None)
        with _write_temporary_file(_compile_model(files, trial_options)) as path:
            return not _verify_file(process, files, path, options).passed

    with suppress(PaddlemapError):  # the mismatch is the result, whether or not the other exports run
        if names and not fails_with_first(0):
            name = names[bisect.bisect_left(range(len(names)), True, lo=1, key=fails_with_first) - 1]
            note = f"The pass {name} causes the mismatch: the export agrees with Paddle until it runs."
            return mismatch._replace(
                faulty_pass=name, notes=[*mismatch.notes, f"{note} --disable-pass {name} skips it."]
            )
    return mismatch
