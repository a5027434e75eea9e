"""Run Paddle and an ONNX file on a directory of images, one at a time, and keep only the worst results."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddlemap.core.errors import PaddlemapError, escape_control_characters
from paddlemap.core.files.paths import PathLike
from paddlemap.core.image_tasks.config import TaskConfig
from paddlemap.core.onnx_format.graph_protos import Tensor
from paddlemap.core.readers.paddle.locate import ModelFiles
from paddlemap.core.readers.paddle.reader import read_program
from paddlemap.core.tensors.dtypes import Array
from paddlemap.imaging.agreement import METRIC_NAMES, Agreement, compare_results
from paddlemap.imaging.images import UnreadableImageError, import_image_library, list_images, load_image
from paddlemap.imaging.preprocessing import Feed, Preprocessor, create_preprocessor, create_probe_image
from paddlemap.imaging.results import Boxes, Labels, Result, convert_to_image_pixels, decode_outputs, describe_result
from paddlemap.imaging.task_results import Record
from paddlemap.runtimes.loading import describe_runtime, load_model
from paddlemap.runtimes.models import Model
from paddlemap.verification import report_page
from paddlemap.verification.environment import call_in_verifier, is_importable, select_paddle_python
from paddlemap.verification.image_summary import ImageResult, ImageVerification
from paddlemap.verification.lod import remove_lod_boundary
from paddlemap.verification.onnx_runner import OnnxRunner
from paddlemap.verification.paddle_process import PaddleProcess
from paddlemap.verification.paddle_runner import PaddleRunner
from paddlemap.verification.paddle_stream import open_paddle_stream
from paddlemap.verification.tensor_mapping import get_declared_inputs

_WORST_COUNT = 20
_MAX_SEARCHED_IMAGES = 3  # the search for the diverging operator takes seconds for each


class ImageJob(NamedTuple):
    files: ModelFiles
    path: Path
    config: TaskConfig
    images: PathLike
    runtime: str
    min_agreement: float
    python: PathLike | None
    draws_figures: bool


class Probe(NamedTuple):
    """The inputs for a comparison of tensors."""

    path: str
    feed: Feed  # Paddle's
    image: Array | None  # for a file with embedded preprocessing
    score_error: float  # of the classes or characters that embedded postprocessing returns


class ImageComparison(NamedTuple):
    summary: ImageVerification
    probes: list[Probe]  # for the worst images
    figures: list[str]  # HTML for each of `summary.worst`


class _Sample(NamedTuple):
    path: Path
    agreement: Agreement
    expected: Result
    actual: Result


def compare_on_images(job: ImageJob, progress: Callable[[str], object] = str) -> ImageComparison:
    if job.runtime == "onnxruntime" and not is_importable("onnxruntime"):
        return call_in_verifier(compare_on_images, job._replace(python=select_paddle_python(job.python)))
    import_image_library()
    paths = list_images(job.images)
    runner = PaddleRunner(job.files, remove_lod_boundary(read_program(job.files)), PaddleProcess(job.python))
    onnx_preprocessor = create_preprocessor(job.path, job.config)
    config = onnx_preprocessor.config
    paddle_inputs = [Tensor(x.name, str(x.dtype), [*x.shape]) for x in get_declared_inputs(runner.program)]
    paddle_preprocessor = Preprocessor(config._replace(embeds_preprocessing=False), paddle_inputs)
    worst, unreadable, total = list[_Sample](), list[str](), Agreement(0, 0)
    with open_paddle_stream(runner) as paddle:
        run_model = _load_model(job)

        def run_both_models(image: Array, path: Path) -> _Sample:
            paddle.submit_feed(paddle_preprocessor.create_feed(image, path))
            try:
                outputs = run_model(onnx_preprocessor.create_feed(image, path))
                expected, actual = (
                    decode_outputs(config, x, image.shape[:2]) for x in (paddle.receive_outputs(), outputs)
                )
            except PaddlemapError as error:
                raise PaddlemapError(escape_control_characters(f"With {path}: {error}")) from None
            if isinstance(expected, Boxes) and isinstance(actual, Boxes) and expected.map_size and not actual.map_size:
                map_size = None if config.embeds_preprocessing else expected.map_size  # the graph has found the boxes
                expected = convert_to_image_pixels(expected, map_size or image.shape[:2])._replace(map_size=map_size)
                actual = actual._replace(map_size=map_size)
            return _Sample(path, compare_results(config, expected, actual), expected, actual)

        def create_probe(sample: _Sample) -> Probe:
            image = load_image(sample.path)
            if config.embeds_preprocessing:
                image = create_probe_image(config, image)
            has_scores = config.embeds_postprocessing and isinstance(sample.expected, (Labels, Record))
            return Probe(
                str(sample.path),
                paddle_preprocessor.create_feed(image, sample.path),
                image if config.embeds_preprocessing else None,
                run_both_models(image, sample.path).agreement.score_error if has_scores else 0.0,
            )

        for index, path in enumerate(paths):
            progress(f"comparing images {index}/{len(paths)}")
            try:
                sample = run_both_models(load_image(path), path)
            except UnreadableImageError as error:
                unreadable.append(str(error))
                continue
            agreement = sample.agreement
            total = Agreement(
                total.matched_count + agreement.matched_count,
                total.total_count + agreement.total_count,
                max(total.score_error, agreement.score_error),
            )
            worst = sorted([*worst, sample], key=_rank_sample)[:_WORST_COUNT]
        searched = [sample for sample in worst[:_MAX_SEARCHED_IMAGES] if sample.agreement.ratio < 1] or worst[:1]
        probes = [create_probe(sample) for sample in searched]
    if not worst:
        raise PaddlemapError("\n".join([f"None of the {len(paths)} images is readable:", *unreadable[:_WORST_COUNT]]))
    summary = ImageVerification(
        config.task,
        METRIC_NAMES[config.task],
        describe_runtime(job.runtime),
        total.ratio,
        job.min_agreement,
        *total,
        len(paths) - len(unreadable),
        unreadable,
        [_summarize_sample(config, sample) for sample in worst],
    )
    figures = [
        report_page.draw_figure(config, result, load_image(sample.path), sample.expected, sample.actual)
        for sample, result in zip(worst if job.draws_figures else [], summary.worst)
    ]
    return ImageComparison(summary, probes, figures)


def _load_model(job: ImageJob) -> Model:
    """The model gets one thread, since Paddle runs at the same time."""
    if job.runtime == "onnxruntime":
        return OnnxRunner(job.path).load_model(thread_count=1)
    return load_model(job.path, job.runtime, thread_count=1)


def _rank_sample(sample: _Sample) -> tuple[float, float]:
    return sample.agreement.ratio, -np.nan_to_num(sample.agreement.score_error)


def _summarize_sample(config: TaskConfig, sample: _Sample) -> ImageResult:
    descriptions = describe_result(config, sample.expected), describe_result(config, sample.actual)
    return ImageResult(str(sample.path), sample.agreement.ratio, sample.agreement.score_error, *descriptions)
