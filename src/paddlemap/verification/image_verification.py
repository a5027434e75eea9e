"""`verify --images`: the task's agreement on all images, then the comparison of tensors on the worst ones."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.files.small_files import write_file
from paddlemap.core.image_tasks.config import TaskConfig, read_metadata
from paddlemap.core.readers.paddle.locate import ModelFiles
from paddlemap.imaging.configuration import load_task_config, read_file_metadata
from paddlemap.options.groups import VerificationOptions
from paddlemap.verification.image_comparison import ImageJob, Probe, compare_on_images
from paddlemap.verification.onnx_runner import OnnxRunner
from paddlemap.verification.paddle_process import PaddleProcess
from paddlemap.verification.report_page import create_page
from paddlemap.verification.verifier import Verification, verify_file

MIN_AGREEMENT = 0.99
MIN_ROUNDED_AGREEMENT = 0.95  # float16 and the resize in the graph both change the results of near-ties
_SCORE_TOLERANCE_FACTOR = 10  # a softmax magnifies the error of its logits


def verify_on_images(
    files: ModelFiles,
    path: Path,
    options: VerificationOptions,
    compare_tensors: Callable[[VerificationOptions], Verification],
    names: tuple[object, object],
) -> Verification:
    """`compare_tensors` verifies a plain export on the `data` of its options. `names` are those of both models."""
    assert options.images
    model_name, file_name = names
    config = _select_config(files, path, options)
    min_agreement = options.min_agreement
    if min_agreement is None:
        is_rounded = config.embeds_preprocessing or OnnxRunner(path).is_16_bit
        min_agreement = MIN_ROUNDED_AGREEMENT if is_rounded else MIN_AGREEMENT
    runtime = options.runtime or "onnxruntime"
    job = ImageJob(files, path, config, options.images, runtime, min_agreement, options.python, bool(options.report))
    summary, probes, figures = compare_on_images(job, options.progress)
    options.progress("comparing tensors")
    is_embedded = config.embeds_preprocessing or config.embeds_postprocessing
    for probe in probes:
        if is_embedded:
            tensors = _compare_embedded_tensors(files, path, probe, options, compare_tensors)
        else:
            tensors = compare_tensors(options.replace(data=probe.feed))
        if not (tensors.passed or tensors.is_accumulated_error):
            break
    notes = tensors.notes[: 1 if tensors.is_accumulated_error else None]  # its remedy is for generated inputs
    notes.append(
        f"On ONNX Runtime, the export's tensors {'are within' if tensors.passed else 'exceed'} the tolerance "
        f"{tensors.tolerance:g} for {probe.path}{', resized beforehand' if config.embeds_preprocessing else ''}."
    )
    if summary.total_count:
        # The worst of many images is the one that amplifies rounding error most, so that alone does not fail.
        accepts_tensors = tensors.passed or tensors.is_accumulated_error or options.min_agreement is not None
        passed = summary.agreement >= min_agreement and accepts_tensors
        if passed and not tensors.passed:
            notes.append("The agreement reaches the minimum, which decides.")
        elif summary.agreement >= min_agreement and not passed:
            notes.append("The agreement reaches the minimum, but the tensors differ. --min-agreement accepts that.")
    else:
        passed = tensors.passed and not is_embedded and runtime == "onnxruntime"
        notes.append(
            "Neither model finds anything in these images. Give images that contain what the model recognizes."
        )
    result = tensors._replace(passed=passed, notes=notes, images=summary)
    if options.report:
        details = [f"Paddle model: {model_name}\nONNX file: {file_name}"]
        details += [str(tensors.divergence)] if tensors.divergence else []
        details += [*notes, *(f"Unreadable: {message}" for message in summary.unreadable)]
        write_file(Path(options.report), create_page(passed, result.status_message, str(summary), details, figures))
    return result


def _compare_embedded_tensors(
    files: ModelFiles,
    path: Path,
    probe: Probe,
    options: VerificationOptions,
    verify_new_export: Callable[[VerificationOptions], Verification],
) -> Verification:
    """Verify the file itself. A new export without pre- and postprocessing only explains a mismatch."""
    with PaddleProcess(options.python) as process:
        result = verify_file(process, files, path, [probe.feed], None, options.tolerance, probe.image)
    # The postprocessing replaces the model's last operators, so only the scores show an error in those.
    if result.passed and not result.notes and probe.score_error > _SCORE_TOLERANCE_FACTOR * result.tolerance:
        result = result._replace(passed=False, notes=[f"The final scores differ by {probe.score_error:.1e}."])
    if result.passed or result.is_accumulated_error:
        return result
    with suppress(PaddlemapError):  # the mismatch is the result, whether or not the model exports again
        new_result = verify_new_export(options.replace(data=probe.feed))
        if new_result.passed:
            note = "A new export without --preprocess and --postprocess agrees. Check that the file is from this model."
            return result._replace(notes=[*result.notes, note])
        if new_result.faulty_pass:
            return result._replace(faulty_pass=new_result.faulty_pass, notes=[*result.notes, new_result.notes[-1]])
    return result


def _select_config(files: ModelFiles, path: Path, options: VerificationOptions) -> TaskConfig:
    """Prefer the file's metadata, which has the preprocessing for its own input shapes."""
    recorded = read_metadata(read_file_metadata(path))
    if recorded and (options.config or (recorded.task and not recorded.preprocessing_error)):
        return load_task_config(path, options.config, options.labels)
    config = load_task_config(files, options.config, options.labels)
    return config._replace(embeds_preprocessing=recorded.embeds_preprocessing) if recorded else config
