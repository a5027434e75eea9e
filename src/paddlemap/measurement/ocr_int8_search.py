"""`export-ocr --quantize`: convert the detector and the recognizer to int8, and test the whole file on pages."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from paddlemap.compiler.ocr_source import OcrSource
from paddlemap.compiler.plan import Plan
from paddlemap.core.errors import PaddlemapError
from paddlemap.core.files.temporary import create_temporary_directory
from paddlemap.core.image_tasks.ocr import DETECTOR, RECOGNIZER, OcrConfig
from paddlemap.core.lowering.driver import Opsets
from paddlemap.core.tensors.dtypes import Array
from paddlemap.imaging.images import list_images, load_image
from paddlemap.measurement.accuracy_guard import AccuracyGuard
from paddlemap.measurement.int8_calibration import NoInt8LayerError
from paddlemap.measurement.int8_search import Int8Search, compile_float_graph, create_choices
from paddlemap.measurement.reports import QuantizationReport
from paddlemap.measurement.samples import Samples
from paddlemap.measurement.task_losses import SampleLoss, TaskMetric
from paddlemap.measurement.variants import Variants
from paddlemap.options.groups import MeasurementOptions
from paddlemap.runtimes.models import Feed, Model, read_signature
from paddlemap.verification.ocr_reference import ReferencePipeline, crop_line, decode_page
from paddlemap.verification.ocr_verification import compare_pages

_MAX_SAMPLE_COUNTS = {DETECTOR: 16, RECOGNIZER: 96}  # of each split
_MIN_UPRIGHT_SCORE = 0.95  # a line that scores less may be upside down, and its misreading is unstable


def quantize_components(
    plan: Plan, source: OcrSource, options: MeasurementOptions
) -> tuple[OcrSource, QuantizationReport]:
    """Return `source` with a plan for each model that is accurate enough and faster in int8.

    The pages are split first, so no line of a test page calibrates or selects anything.
    """
    assert options.images is not None
    with create_temporary_directory() as directory:
        variants = Variants(plan, source, options, directory)
        float_compilation = variants.compile_variant(plan)
        read_page, name = variants.load_compilation(float_compilation), float_compilation.graph.inputs[0].name
        pages = Samples([partial(_load_page, name, path) for path in list_images(options.images)])
        options.progress("running the float32 model")
        metric = TaskMetric(_compute_page_loss, "equal characters", "equal lines")
        guard = AccuracyGuard(pages, read_page, directory, options.min_agreement, metric)
        opset = float_compilation.graph.builder.opset
        int8_plan = plan._replace(opsets=Opsets(opset, opset), quantization=create_choices(plan, False, True))
        plans, reports, work_by_role, layer_count = dict[str, Plan](), dict[str, QuantizationReport](), {}, 0
        for role in _MAX_SAMPLE_COUNTS:
            options.progress(f"quantizing the {role}")
            (directory / role).mkdir()
            component = Variants(int8_plan, source.components[role], options, directory / role)
            float_model = component.load_file(component.float_path)
            input_name = read_signature(component.float_path)[0][0].name
            converter = _SampleConverter(source.config, role, input_name, float_model, read_page)
            component_guard = guard.derive_guard(converter.convert_pages, float_model, component.directory)
            with contextlib.suppress(NoInt8LayerError):
                search = Int8Search(component, compile_float_graph(component), component_guard)
                work = sum(layer.multiply_add_count for layer in search.layers) / len(
                    component_guard.calibration.loaders
                )
                work_by_role[role], layer_count = work * converter.samples_per_page, layer_count + len(search.layers)
                plans[role], reports[role] = search.find_plan()
        if DETECTOR in plans:  # a box that moves slightly still matches, but its line may be read differently
            options.progress("measuring the agreement of the text")
            if not guard.is_accurate(variants.load_compilation(source._replace(plans=plans).compile(plan))):
                del plans[DETECTOR], reports[DETECTOR]
        if not plans:
            raise PaddlemapError(
                "Neither the detector nor the recognizer is both accurate enough and faster in int8 on these pages. "
                "Lower --min-agreement, or leave out --quantize."
            )
        options.progress("running the final test")
        source = source._replace(plans=plans)
        accuracy = guard.run_final_test(variants.load_compilation(source.compile(plan)))
    int8_count = sum(report.int8_layer_count for report in reports.values())
    slow_count = sum(report.slow_layer_count for report in reports.values())
    int8_work = sum(work_by_role[role] * report.int8_work_share for role, report in reports.items())
    return source, QuantizationReport(
        int8_count,
        layer_count - int8_count - slow_count,
        slow_count,
        is_dynamic=False,
        float_weight_bytes=float_compilation.proto_builder.weight_bytes,
        int8_work_share=int8_work / sum(work_by_role.values()),
    ).add_accuracy(accuracy)


def _load_page(input_name: str, path: Path) -> Feed:
    return {input_name: load_image(path)}


class _SampleConverter:
    """Makes the inputs of one model from pages: the pages themselves, or the lines that the float32 file finds."""

    def __init__(self, config: OcrConfig, role: str, input_name: str, float_model: Model, read_page: Model) -> None:
        self._config, self._role, self._input_name, self._read_page = config, role, input_name, read_page
        self._pipeline = ReferencePipeline(config, {role: lambda x: float_model({input_name: x})[0]})
        self.samples_per_page = 1.0

    def convert_pages(self, pages: Samples) -> Samples:
        config, max_count = self._config.components[self._role], _MAX_SAMPLE_COUNTS[self._role]
        if self._role == DETECTOR:
            loaders = [partial(self._load_input, load_page, None) for load_page in pages.loaders[:max_count]]
            return Samples(loaders, config=config)
        page_loaders = pages.loaders[:max_count]
        lines = [(load_page, box) for load_page in page_loaders for box in self._read_page(load_page())[0]]
        if not lines:
            raise PaddlemapError(
                f"{len(page_loaders)} of the pages have no text to calibrate on. Give pages with text."
            )
        self.samples_per_page = len(lines) / len(page_loaders)
        indices = np.random.default_rng(0).permutation(len(lines))[:max_count]
        return Samples([cache(partial(self._load_input, *lines[index])) for index in indices], config=config)

    def _load_input(self, load_page: Callable[[], Feed], box: Array | None) -> Feed:
        (image,) = load_page().values()
        if box is not None:
            crop = crop_line(image, box)
            if (score := self._pipeline.recognize_line(crop)[1]) < _MIN_UPRIGHT_SCORE:
                flipped_crop = np.rot90(crop, 2).copy()
                crop = flipped_crop if self._pipeline.recognize_line(flipped_crop)[1] > score else crop
            image = self._pipeline.create_line_input(self._role, crop)
        return {self._input_name: image}


def _compute_page_loss(expected: Sequence[Array], actual: Sequence[Array]) -> SampleLoss:
    first, second = decode_page(expected), decode_page(actual)
    identical_count = (Counter(first.lines) & Counter(second.lines)).total()
    first, second = (page._replace(lines=[line.strip() for line in page.lines]) for page in (first, second))
    matched_count, total_count, _ = compare_pages(first, second)
    line_count = max(len(first.lines), len(second.lines))
    return SampleLoss(total_count - matched_count, total_count, identical_count, line_count, sum(map(len, first.lines)))
