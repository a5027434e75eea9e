"""Compare the file of `export-ocr` with the same pipeline on Paddle and OpenCV."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddlemap.core.errors import PaddlemapError, escape_control_characters
from paddlemap.core.files.paths import PathLike
from paddlemap.core.files.small_files import write_file
from paddlemap.core.image_tasks.config import OCR
from paddlemap.core.image_tasks.ocr import DETECTOR, OcrConfig
from paddlemap.core.readers.paddle.locate import ModelFiles
from paddlemap.core.readers.paddle.reader import read_program
from paddlemap.core.tensors.dtypes import Array
from paddlemap.imaging.agreement import Agreement, match_boxes
from paddlemap.imaging.images import UnreadableImageError, import_image_library, list_images, load_image
from paddlemap.imaging.results import Boxes
from paddlemap.runtimes.loading import describe_runtime, load_model
from paddlemap.runtimes.models import read_signature
from paddlemap.verification import report_page
from paddlemap.verification.environment import call_in_verifier, is_importable, select_paddle_python
from paddlemap.verification.image_summary import ImageResult, ImageVerification
from paddlemap.verification.ocr_reference import Page, ReferencePipeline, decode_page
from paddlemap.verification.paddle_process import PaddleProcess
from paddlemap.verification.paddle_runner import PaddleRunner
from paddlemap.verification.paddle_stream import PaddleStream, open_paddle_stream
from paddlemap.verification.verifier import Verification

MIN_AGREEMENT = 0.95  # the graph and OpenCV interpolate differently, which changes near-ties such as spaces
_WORST_COUNT = 20


class OcrJob(NamedTuple):
    files: Mapping[str, ModelFiles]  # by role
    path: Path
    config: OcrConfig
    images: PathLike
    runtime: str
    min_agreement: float
    python: PathLike | None
    report: Path | None


class _Sample(NamedTuple):
    path: Path
    agreement: Agreement
    expected: Page
    actual: Page


def verify_pages(job: OcrJob, progress: Callable[[str], object] = str) -> Verification:
    if job.runtime == "onnxruntime" and not is_importable("onnxruntime"):
        return call_in_verifier(verify_pages, job._replace(python=select_paddle_python(job.python)))
    import_image_library()
    paths, run_model = list_images(job.images), load_model(job.path, job.runtime)
    inputs = read_signature(job.path)[0]
    worst, unreadable, agreements = list[_Sample](), list[str](), list[Agreement]()
    with ExitStack() as stack:
        process = PaddleProcess(job.python)
        runners = {role: PaddleRunner(files, read_program(files), process) for role, files in job.files.items()}
        models = {role: partial(_run_paddle, stack.enter_context(open_paddle_stream(x))) for role, x in runners.items()}
        for index, path in enumerate(paths):
            progress(f"comparing images {index}/{len(paths)}")
            try:
                image = load_image(path)
                expected = ReferencePipeline(job.config, models).read_page(image)
                actual = decode_page(run_model({inputs[0].name: image}))
            except UnreadableImageError as error:
                unreadable.append(str(error))
                continue
            except (PaddlemapError, ValueError, IndexError) as error:
                raise PaddlemapError(escape_control_characters(f"With {path}: {error}")) from None
            agreements.append(compare_pages(expected, actual))
            worst = sorted([*worst, _Sample(path, agreements[-1], expected, actual)], key=_rank_sample)[:_WORST_COUNT]
    if not worst:
        raise PaddlemapError("\n".join([f"None of the {len(paths)} images is readable:", *unreadable[:_WORST_COUNT]]))
    matched_counts, total_counts, score_errors = zip(*agreements)
    total = Agreement(sum(matched_counts), sum(total_counts), max(score_errors))
    summary = ImageVerification(
        task=OCR,
        metric="characters read identically",
        runtime=describe_runtime(job.runtime),
        agreement=total.ratio,
        min_agreement=job.min_agreement,
        **total._asdict(),
        image_count=len(agreements),
        unreadable=unreadable,
        worst=[*map(_summarize_sample, worst)],
    )
    notes = [] if total.total_count else ["Neither pipeline reads a line in these images. Give images with text."]
    passed, paddle_version = not notes and total.ratio >= job.min_agreement, runners[DETECTOR].version
    runtime_version = summary.runtime.rpartition(" ")[2]
    tolerance = 1 - job.min_agreement
    result = Verification(passed, paddle_version, runtime_version, tolerance, inputs, [], None, notes, images=summary)
    if job.report:
        details = [*notes, *(f"Unreadable: {message}" for message in unreadable)]
        figures = [_draw_sample(job.config, sample) for sample in worst]
        write_file(job.report, report_page.create_page(passed, result.status_message, str(summary), details, figures))
    return result


def _run_paddle(stream: PaddleStream, tensor: Array) -> Array:
    stream.submit_feed({stream.runner.program.body.args[0].name: tensor})
    return stream.receive_outputs()[0]


def _convert_to_boxes(page: Page) -> Boxes:
    return Boxes(np.zeros(len(page.boxes), np.int64), np.ones(len(page.boxes)), page.boxes)


def compare_pages(expected: Page, actual: Page) -> Agreement:
    """Count the common characters of lines that match by IoU and order, out of those of the longer of each pair."""
    total_count = sum(map(len, [*expected.lines, *actual.lines]))
    if not len(actual.boxes) == len(actual.scores) == len(actual.lines):
        return Agreement(0, max(total_count, 1))
    pairs = sorted(match_boxes(_convert_to_boxes(expected), _convert_to_boxes(actual)))
    actual_indices = [j for _, j in pairs]
    matched_count, score_error = 0, 0.0
    for start, _, length in SequenceMatcher(None, actual_indices, sorted(actual_indices)).get_matching_blocks():
        for i, j in pairs[start : start + length]:
            first, second = expected.lines[i], actual.lines[j]
            matched_count += sum(x.size for x in SequenceMatcher(None, first, second, False).get_matching_blocks())
            total_count -= min(len(first), len(second))
            score_error = max(score_error, abs(float(expected.scores[i] - actual.scores[j])) * (first == second))
    return Agreement(matched_count, total_count, score_error)


def _rank_sample(sample: _Sample) -> tuple[float, float]:
    return sample.agreement.ratio, -sample.agreement.score_error


def _summarize_sample(sample: _Sample) -> ImageResult:
    """Describe each page by its line count, and its first line that the other page lacks."""
    descriptions = []
    for page, other_page in ((sample.expected, sample.actual), (sample.actual, sample.expected)):
        other_lines = set(other_page.lines)
        example = next((f', with "{line}"' for line in page.lines if line not in other_lines), "")
        descriptions.append(f"{len(page.lines)} {'line' if len(page.lines) == 1 else 'lines'}{example}")
    return ImageResult(str(sample.path), sample.agreement.ratio, sample.agreement.score_error, *descriptions)


def _draw_sample(config: OcrConfig, sample: _Sample) -> str:
    pages = sample.expected, sample.actual
    expected, actual = map(_convert_to_boxes, pages)
    return report_page.draw_figure(
        config.components[DETECTOR],
        _summarize_sample(sample),
        load_image(sample.path),
        expected,
        actual,
        lines=[page.lines for page in pages],
    )
