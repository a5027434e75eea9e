"""Compare an ONNX file with its Paddle model. On a mismatch, bisect the passes that produced it."""

from __future__ import annotations

import filecmp
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from paddlemap.compiler.bisection import find_faulty_pass, write_temporary_model
from paddlemap.compiler.paddle_source import PaddleSource
from paddlemap.compiler.plan import Plan, create_plan
from paddlemap.compiler.recorded_options import read_recorded_options
from paddlemap.core.errors import PaddlemapError, escape_control_characters
from paddlemap.core.files.file_types import create_file_error
from paddlemap.core.image_tasks.config import METADATA_KEYS, OCR, read_metadata
from paddlemap.core.readers.onnx.partitions import open_as_one_model
from paddlemap.core.readers.paddle.locate import ModelFiles
from paddlemap.core.writer.serializer import ModelProtoBuilder
from paddlemap.imaging.configuration import read_file_metadata
from paddlemap.options.groups import CompilerOptions, VerificationOptions
from paddlemap.verification.paddle_process import PaddleProcess
from paddlemap.verification.verifier import Verification, verify_file


def verify_model(files: ModelFiles, path: Path, options: VerificationOptions, model_name: object) -> Verification:
    with open_as_one_model(path) as model_path:
        config = read_metadata(read_file_metadata(model_path))
    if config is not None and config.task == OCR:
        return verify_ocr_model({"detector": files}, path, options)  # it names the missing models
    is_embedded = config is not None and (config.embeds_preprocessing or config.embeds_postprocessing)
    if is_embedded and not options.images:
        raise create_file_error(path, "contains pre- or postprocessing, so verify it with --images DIR.")

    def compare_tensors(options: VerificationOptions) -> Verification:
        if is_embedded:
            recorded_options = read_recorded_options(path) or CompilerOptions()
            plan = create_plan(recorded_options.replace(plugins=options.plugins))
            return _verify_plain_export(process, PaddleSource(files), plan, options)
        result = _verify_file(process, files, path, options)
        if not result.passed and (plan_of_file := _reproduce_plan(files, path, options)):
            return _bisect_passes(process, PaddleSource(files), plan_of_file, options, result)
        return result

    with PaddleProcess(options.python) as process:
        return _run_verification(files, path, options, compare_tensors, (model_name, path))


def verify_export(
    source: PaddleSource, plan: Plan, path: Path, options: VerificationOptions, names: tuple[object, object]
) -> Verification:
    """Verify the temporary file or manifest of an export.

    `names` are those that the user gave the Paddle model and the output.
    """
    options.progress("verifying")

    def compare_tensors(options: VerificationOptions) -> Verification:
        if plan.options.preprocess or plan.options.postprocess:
            return _verify_plain_export(process, source, plan, options)
        result = _verify_file(process, source.files, path, options)
        return result if result.passed else _bisect_passes(process, source, plan, options, result)

    with PaddleProcess(options.python) as process:
        # The file declares these shapes under its new input names, and records the configuration.
        file_options = options.replace(input_shape=None, config=None, labels=None)
        return _run_verification(source.files, path, file_options, compare_tensors, names)


def verify_ocr_before_writing(
    files: Mapping[str, ModelFiles], path: Path, options: VerificationOptions
) -> Verification:
    options.progress("verifying")
    return require_agreement(verify_ocr_model(files, path, options), options)


def verify_ocr_model(files: Mapping[str, ModelFiles], path: Path, options: VerificationOptions) -> Verification:
    """`files` has the Paddle model of each role."""
    from paddlemap.core.image_tasks.ocr import read_ocr_metadata
    from paddlemap.verification.ocr_verification import MIN_AGREEMENT, OcrJob, verify_pages

    if (config := read_ocr_metadata(read_file_metadata(path))) is None:
        raise create_file_error(path, "was not written by export-ocr. Omit --recognizer and --classifier.")
    if config.components.keys() != files.keys() or not options.images:
        flags = " ".join(f"--{role} MODEL" for role in config.components if role != "detector")
        raise create_file_error(path, f"is an OCR pipeline. Verify it with its detector and {flags} --images DIR.")
    min_agreement = MIN_AGREEMENT if options.min_agreement is None else options.min_agreement
    report, runtime = Path(options.report) if options.report else None, options.runtime or "onnxruntime"
    job = OcrJob(files, path, config, options.images, runtime, min_agreement, options.python, report)
    return verify_pages(job, options.progress)


def require_agreement(result: Verification, options: VerificationOptions) -> Verification:
    if not result.passed:
        outcome = "Only the report was written." if options.report else "Nothing was written."
        raise PaddlemapError(escape_control_characters(f"{result}\n{outcome}"))
    return result


def _run_verification(
    files: ModelFiles,
    path: Path,
    options: VerificationOptions,
    compare_tensors: Callable[[VerificationOptions], Verification],
    names: tuple[object, object],
) -> Verification:
    if not options.images:
        return compare_tensors(options)
    from paddlemap.verification.image_verification import verify_on_images

    with open_as_one_model(path) as model_path:
        return verify_on_images(files, model_path, options, compare_tensors, names)


def _verify_plain_export(
    process: PaddleProcess, source: PaddleSource, plan: Plan, options: VerificationOptions
) -> Verification:
    """Verify a new export without pre- and postprocessing, to find the pass that causes a mismatch."""
    plan = plan.replace_options(preprocess=False, postprocess=False, text_output=False, rename=None, dump_passes=None)
    options = options.replace(input_shape=None)
    with write_temporary_model(source.compile(plan).proto_builder) as path:
        result = _verify_file(process, source.files, path, options)
    return result if result.passed else _bisect_passes(process, source, plan, options, result)


def _verify_file(process: PaddleProcess, files: ModelFiles, path: Path, options: VerificationOptions) -> Verification:
    with open_as_one_model(path) as model_path:
        return verify_file(process, files, model_path, options.data, options.input_shape, options.tolerance)


def _reproduce_plan(files: ModelFiles, path: Path, options: VerificationOptions) -> Plan | None:
    """Return the plan that `path` records, if compiling `files` with that plan gives the same bytes."""
    with suppress(PaddlemapError):
        if recorded_options := read_recorded_options(path):
            plan = create_plan(recorded_options.replace(tune_from=path, plugins=options.plugins))
            compilation = PaddleSource(files).compile(plan)
            # No file records `config` and `labels`, so the task's metadata comes from the file.
            metadata = read_file_metadata(path)
            if all(metadata.get(key) == text for key, text in compilation.metadata.items() if key not in METADATA_KEYS):
                with write_temporary_model(ModelProtoBuilder(compilation.graph, metadata)) as reproduced_path:
                    return plan if filecmp.cmp(path, reproduced_path, shallow=False) else None
    return None


def _bisect_passes(
    process: PaddleProcess, source: PaddleSource, plan: Plan, options: VerificationOptions, mismatch: Verification
) -> Verification:
    """Add the first pass that makes the export differ from Paddle, unless it differs without any pass."""
    if options.images and mismatch.is_accumulated_error:
        return mismatch
    options.progress("bisecting the passes")
    name = find_faulty_pass(source, plan, lambda path: not _verify_file(process, source.files, path, options).passed)
    if name is None:
        return mismatch
    note = f"The pass {name} causes the mismatch: the export agrees with Paddle until it runs."
    return mismatch._replace(faulty_pass=name, notes=[*mismatch.notes, f"{note} --disable-pass {name} skips it."])
