"""`quantize`: convert a model to int8, as far as it stays accurate and gets faster."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from paddlemap.api.optimization import read_onnx_model
from paddlemap.api.option_types import check_paths
from paddlemap.api.options import ExportOptions, QuantizeOptions
from paddlemap.api.paddle_model import read_and_lower_model
from paddlemap.api.pipeline import Pipeline
from paddlemap.api.signatures import KeywordDecorators
from paddlemap.api.summary import QuantizationReport, Summary
from paddlemap.api.variants import GraphFactory, Variants, get_cpu_runtime
from paddlemap.core.builder.builder import Builder, get_builder
from paddlemap.core.errors import InvalidOptionError, PaddlemapError
from paddlemap.core.files.atomic_write import check_output, check_replaceable
from paddlemap.core.files.file_types import FileType, detect_file_type
from paddlemap.core.files.paths import PathLike
from paddlemap.core.files.temporary import create_temporary_directory
from paddlemap.core.onnx_ir.graph import Graph, Node
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.passes.infrastructure.choices import TuningChoices
from paddlemap.core.passes.precision import quantization
from paddlemap.core.passes.precision.equalization import equalize_channels
from paddlemap.core.passes.precision.int8_weights import classify_layer, count_multiplications
from paddlemap.core.readers.onnx.model_file import OnnxFile
from paddlemap.core.readers.paddle.locate import locate_model
from paddlemap.core.tensors.dtypes import Array
from paddlemap.measurement.calibration import calibrate_graph
from paddlemap.measurement.reference import Reference
from paddlemap.measurement.samples import Feed, Samples
from paddlemap.measurement.sensitivity import select_layers
from paddlemap.measurement.timing import compare_speed
from paddlemap.measurement.tuning import DEFAULT_TIMEOUT_SECONDS, Run, tune_choices
from paddlemap.runtimes.loading import Model

_MIN_OPSET = 13  # of per-channel scales
_DEFAULT_MIN_AGREEMENT = 0.99
_MAX_CALIBRATION_SAMPLES = 100
_MAX_PROBE_SAMPLES = 24
_CALIBRATION_QUANTILES = (1, 0.9, 0.5)  # of the samples' extremes: clipping an outlier refines every other value
_TIMING_SECONDS = 2


@KeywordDecorators(QuantizeOptions).decorate_binary
def quantize(model: PathLike, path: PathLike, **keywords: Any) -> Summary:
    """Convert a Paddle model or an ONNX file to int8, and write it to `path`.

    Layers stay in float32 where `min_agreement` needs it, measured on samples that calibration does not see, and, for
    a CPU target, where int8 is slower. Raise PaddlemapError if no int8 layer is accurate enough.
    """
    check_paths(model=model, path=path)
    options = QuantizeOptions(**keywords)
    if options.min_agreement is not None and not (options.images or options.data):
        raise InvalidOptionError("`min_agreement` needs `images` or `data` to measure the agreement on.")
    if options.opset is not None and options.opset < _MIN_OPSET:
        raise InvalidOptionError(f"Per-channel quantization needs opset {_MIN_OPSET}, not {options.opset}.")
    with _open_model(model, Path(path), options) as (pipeline, create_graph), create_temporary_directory() as directory:
        search = _QuantizationSearch(Variants(pipeline, create_graph, directory), options)
        final_pipeline, report = search.find_pipeline()
        summary = final_pipeline.compile_and_write(*create_graph(), path)
    assert isinstance(summary, Summary)
    return summary._replace(quantization=report)


@contextmanager
def _open_model(model: PathLike, path: Path, options: QuantizeOptions) -> Iterator[tuple[Pipeline, GraphFactory]]:
    export_options = ExportOptions(**options.get_keywords(ExportOptions))
    inputs = (model, options.config, options.labels, *options.data, *options.plugins)
    sources = [Path(source) for source in inputs if isinstance(source, (str, os.PathLike))]
    check_output(path, sources)
    check_replaceable(path)
    if os.path.isfile(model) and detect_file_type(Path(model)) is FileType.ONNX:
        file = OnnxFile(Path(model))
        check_output(path, file.files)
        opsets = [entry.version for entry in file.model.opset_import if entry.domain in ("", "ai.onnx")]
        if options.opset is None and min(opsets, default=_MIN_OPSET) < _MIN_OPSET:
            export_options = export_options.replace(opset=_MIN_OPSET)
        pipeline = Pipeline(export_options)
        yield pipeline, partial(read_onnx_model, pipeline, Path(model))
    else:
        pipeline = Pipeline(export_options)
        with locate_model(model, options.params) as files:
            yield pipeline, partial(read_and_lower_model, pipeline, files, export_options)


class _QuantizationSearch:
    """A layer is identified by its index among those that the quantization pass asks about."""

    def __init__(self, variants: Variants, options: QuantizeOptions) -> None:
        self.variants, self.options = variants, options
        self.is_cpu = get_cpu_runtime(variants.pipeline) is not None
        self.samples = variants.load_samples()
        self.is_dynamic = options.dynamic or self.samples is None
        if self.is_dynamic and not self.is_cpu:
            raise InvalidOptionError(f"The target {options.target} needs calibrated scales. Give --images or --data.")
        self.statistics: dict[int, quantization.Statistics] = {}
        self.channel_maxima: dict[int, Array] = {}
        graph = self._create_optimized_graph()
        if any(node.op in ("DequantizeLinear", "MatMulInteger", "QLinearConv") for node in graph.walk()):
            raise PaddlemapError("The model is already quantized. Use `export` or `optimize` on it.")
        if self.samples and not self.is_dynamic:
            self.samples = self._calibrate(graph, self.samples)

    def _create_optimized_graph(self) -> Graph:
        graph = self.variants.create_graph()[0]
        self._derive_pipeline(()).run_passes(graph, until="quantize_to_int8")
        return graph

    def _equalize_graph(self, graph: Graph) -> None:
        values = quantization.list_values(graph)
        equalize_channels(graph, {values[index]: maxima for index, maxima in self.channel_maxima.items()})

    def _create_equalized_graph(self) -> Graph:
        self._equalize_graph(graph := self._create_optimized_graph())
        return graph

    def _calibrate(self, graph: Graph, samples: Samples) -> Samples:
        """Return the samples that are held out."""
        if (sample_count := len(samples.loaders)) < 2:
            raise PaddlemapError("Quantization needs at least 2 samples: one to calibrate on, and one to measure.")
        calibration, held_out = samples.split_evenly(min(sample_count // 2, _MAX_CALIBRATION_SAMPLES))
        self.options.progress(f"calibrating on {len(calibration.loaders)} samples")
        load_graph = self.variants.load_graph
        self.channel_maxima = calibrate_graph(graph, load_graph, calibration.iterate_feeds()).channel_maxima
        measured = calibrate_graph(self._create_equalized_graph(), load_graph, calibration.iterate_feeds())
        probe = calibration.split_evenly(min(len(calibration.loaders), _MAX_PROBE_SAMPLES))[0]
        reference = Reference(probe, self.variants.load_file(self.variants.float_path), self.variants.directory)

        def measure_error(quantile: float) -> float:
            self.statistics = measured.compute_statistics(quantile)
            return sum(reference.measure_errors(self._load_variant(range(sys.maxsize))))

        quantiles = _CALIBRATION_QUANTILES
        self.statistics = measured.compute_statistics(
            min(quantiles, key=measure_error) if len(measured.lows) > 1 else 1
        )
        return held_out

    def _quantize_graph(self, graph: Graph, g: Builder, is_selected: Callable[[int, Node], bool]) -> None:
        indices = itertools.count()
        quantization_format = quantization.CPU_FORMAT if self.is_cpu else quantization.ACCELERATOR_FORMAT
        if self.is_dynamic:
            quantization.quantize_dynamically(
                graph, g, lambda node: is_selected(next(indices), node), quantization_format
            )
        else:
            quantization.quantize_statically(
                graph, g, self.statistics, lambda node: is_selected(next(indices), node), quantization_format
            )

    def _derive_pipeline(self, layers: Collection[int]) -> Pipeline:
        @graph_pass
        def quantize_to_int8(graph: Graph, g: Builder) -> None:
            """Convert the selected layers to int8."""
            self._equalize_graph(graph)
            self._quantize_graph(graph, g, lambda index, _: index in layers)
            graph.prune()

        return self.variants.pipeline.derive(quantization_pass=quantize_to_int8, tune_from=None)

    def _load_variant(self, layers: Collection[int]) -> Model:
        return self.variants.load_variant(self._derive_pipeline(layers))

    def _list_layers(self) -> list[Node]:
        graph, layers = self._create_optimized_graph(), list[Node]()

        def record_layer(_: int, node: Node) -> bool:
            layers.append(node)
            return False

        self._quantize_graph(graph, get_builder(graph), record_layer)
        if not layers:
            kind = "MatMul" if self.is_dynamic else "Conv or MatMul"
            suggestion = " Convolutions need calibration: give --images or --data." if self.is_dynamic else ""
            raise PaddlemapError(f"The model has no {kind} with a float32 weight to quantize.{suggestion}")
        return layers

    def find_pipeline(self) -> tuple[Pipeline, QuantizationReport]:
        variants, options, nodes = self.variants, self.options, self._list_layers()
        float_model, layers = variants.load_file(variants.float_path), set(range(len(nodes)))
        min_agreement = _DEFAULT_MIN_AGREEMENT if options.min_agreement is None else options.min_agreement
        reference = self.samples and Reference(self.samples, float_model, variants.directory)

        def is_accurate(run_model: Model) -> bool:
            return (
                not (reference and min_agreement)
                or reference.measure_agreement(run_model, min_agreement) >= min_agreement
            )

        if reference:
            gains = {index: count_multiplications(node) for index, node in enumerate(nodes)}
            if not (layers := select_layers(gains, self._load_variant, is_accurate, reference, options.progress)):
                raise PaddlemapError(
                    f"No layer can run in int8 with an agreement of {min_agreement:g} "
                    f"({reference.samples.metric_name}). Lower --min-agreement, or calibrate on more typical samples."
                )
        accurate_count, speedup = len(layers), None
        if self.is_cpu:
            feed = variants.get_timing_feed(self.samples)
            fast_layers = self._select_fast_layers(nodes, layers, feed)
            # Errors can cancel, so fewer int8 layers are not always more accurate.
            layers = fast_layers if fast_layers == layers or is_accurate(self._load_variant(fast_layers)) else layers
            run_float, run_int8 = partial(float_model, feed), partial(self._load_variant(layers), feed)
            run_int8()
            comparison = compare_speed(run_float, run_int8, _TIMING_SECONDS)
            layers, speedup = (layers, comparison.speedup) if comparison.is_faster else (set(), 1.0)
        report = QuantizationReport(
            int8_layer_count=len(layers),
            sensitive_layer_count=len(nodes) - accurate_count,
            slow_layer_count=accurate_count - len(layers),
            is_dynamic=self.is_dynamic,
            metric=reference.samples.metric_name if reference else None,
            agreement=reference.measure_agreement(self._load_variant(layers)) if reference else None,
            sample_count=len(reference.samples.loaders) if reference else 0,
            speedup=speedup,
            float_weight_bytes=variants.pipeline.derive().compile(*variants.create_graph()).weight_bytes,
        )
        return self._derive_pipeline(layers), report

    def _select_fast_layers(self, nodes: list[Node], layers: set[int], feed: Feed) -> set[int]:
        def apply_choices(choices: TuningChoices) -> set[int]:
            return {i for i in sorted(layers) if choices.should_apply(classify_layer(nodes[i]), nodes[i], True)}

        def load_variant(choices: TuningChoices) -> Run:
            return partial(self._load_variant(apply_choices(choices)), feed)

        timeout = self.options.tune_timeout or DEFAULT_TIMEOUT_SECONDS
        return apply_choices(TuningChoices(tune_choices(load_variant, timeout, self.options.progress).choices))
