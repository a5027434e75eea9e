"""`verify --images`: the task's agreement on all images, then the comparison of tensors on the worst ones."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from paddlemap.core.files.small_files import write_file
from paddlemap.core.image_tasks.config import TaskConfig, read_metadata
from paddlemap.core.readers.paddle.locate import ModelFiles
from paddlemap.imaging.configuration import load_task_config, read_file_metadata
from paddlemap.options.groups import VerificationOptions
from paddlemap.verification.image_comparison import ImageJob, compare_on_images
from paddlemap.verification.onnx_runner import OnnxRunner
from paddlemap.verification.report_page import create_page
from paddlemap.verification.verifier import Verification

MIN_AGREEMENT = 0.99
MIN_ROUNDED_AGREEMENT = 0.95  # float16 and the resize in the graph both change the results of near-ties


def verify_on_images(
    files: ModelFiles,
    path: Path,
    options: VerificationOptions,
    compare_tensors: Callable[[VerificationOptions], Verification],
) -> Verification:
    """`compare_tensors` verifies the export on the `data` of the options that it gets."""
    assert options.images
    config = _select_config(files, path, options)
    min_agreement = options.min_agreement
    if min_agreement is None:
        is_rounded = config.embeds_preprocessing or OnnxRunner(path).is_16_bit
        min_agreement = MIN_ROUNDED_AGREEMENT if is_rounded else MIN_AGREEMENT
    runtime = options.runtime or "onnxruntime"
    job = ImageJob(files, path, config, options.images, runtime, min_agreement, options.python, bool(options.report))
    summary, feeds, figures = compare_on_images(job, options.progress)
    options.progress("comparing tensors")
    for image_path, feed in feeds.items():  # noqa: B007 - the last one is named below
        tensors = compare_tensors(options.replace(data=feed))
        if not (tensors.passed or tensors.is_accumulated_error):
            break
    is_embedded = config.embeds_preprocessing or config.embeds_postprocessing
    subject = "a new export without --preprocess and --postprocess" if is_embedded else "the export"
    notes = tensors.notes[: 1 if tensors.is_accumulated_error else None]  # its remedy is for generated inputs
    notes += [f"The tensors are those of {subject}, on ONNX Runtime, for {image_path}."]
    if summary.total_count:
        # The worst of many images is the one that amplifies rounding error most, so that alone does not fail.
        accepts_tensors = tensors.passed or tensors.is_accumulated_error or options.min_agreement is not None
        passed = summary.agreement >= min_agreement and accepts_tensors
        if passed and not tensors.passed:
            notes.append("The tensors exceed the tolerance, but the agreement reaches the minimum, which decides.")
        elif summary.agreement >= min_agreement and not passed:
            notes.append("The agreement reaches the minimum, but the tensors differ. --min-agreement accepts that.")
    else:
        passed = tensors.passed and not is_embedded and runtime == "onnxruntime"
        notes.append("Neither model finds a box in these images. Give images that contain what the model detects.")
    result = tensors._replace(passed=passed, notes=notes, images=summary)
    if options.report:
        details = [str(tensors.divergence)] if tensors.divergence else []
        details += [*notes, *(f"Unreadable: {message}" for message in summary.unreadable)]
        write_file(Path(options.report), create_page(passed, result.status_message, str(summary), details, figures))
    return result


def _select_config(files: ModelFiles, path: Path, options: VerificationOptions) -> TaskConfig:
    """Prefer the file's metadata, which has the preprocessing for its own input shapes."""
    recorded = read_metadata(read_file_metadata(path))
    if recorded and (options.config or (recorded.task and not recorded.preprocessing_error)):
        return load_task_config(path, options.config, options.labels)
    config = load_task_config(files, options.config, options.labels)
    return config._replace(embeds_preprocessing=recorded.embeds_preprocessing) if recorded else config
