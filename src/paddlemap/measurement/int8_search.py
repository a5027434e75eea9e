"""Calibrate a model, and find the layers that are accurate enough and faster in int8."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from paddlemap.compiler.compilation import Source
from paddlemap.compiler.plan import Plan
from paddlemap.core.errors import InvalidOptionError, PaddlemapError
from paddlemap.core.files.temporary import create_temporary_directory
from paddlemap.core.onnx_ir.graph import Graph, Node
from paddlemap.core.passes.infrastructure.choices import TuningChoices, create_tensor_keys
from paddlemap.core.passes.precision import quantization
from paddlemap.core.passes.precision.int8_weights import classify_layer, count_multiplications, is_quantizable
from paddlemap.core.passes.precision.quantization_pass import QuantizationChoices
from paddlemap.measurement.calibration import calibrate_graph
from paddlemap.measurement.reference import Reference
from paddlemap.measurement.reports import QuantizationReport
from paddlemap.measurement.samples import Samples
from paddlemap.measurement.sensitivity import select_layers
from paddlemap.measurement.timing import compare_speed
from paddlemap.measurement.tuning import DEFAULT_TIMEOUT_SECONDS, Run, tune_choices
from paddlemap.measurement.variants import Variants, get_cpu_runtime
from paddlemap.options.groups import MeasurementOptions
from paddlemap.runtimes.models import Feed, Model

_DEFAULT_MIN_AGREEMENT = 0.99
_MAX_CALIBRATION_SAMPLES = 100
_MAX_PROBE_SAMPLES = 24
_CALIBRATION_QUANTILES = (1, 0.9, 0.5)  # of the samples' extremes: clipping an outlier refines every other value
_TIMING_SECONDS = 2


def select_int8_layers(plan: Plan, source: Source, options: MeasurementOptions) -> tuple[Plan, QuantizationReport]:
    """Return the plan with the measured `quantization`."""
    with create_temporary_directory() as directory:
        return _QuantizationSearch(Variants(plan, source, options, directory)).find_plan()


class _QuantizationSearch:
    """A layer is identified by its index in `_list_layers`."""

    def __init__(self, variants: Variants) -> None:
        plan, self.variants, self.options = variants.plan, variants, variants.options
        assert plan.quantization is not None
        self.is_cpu = get_cpu_runtime(plan) is not None
        self.samples = variants.load_samples()
        self.is_dynamic = plan.quantization.is_dynamic or self.samples is None
        if self.is_dynamic and not self.is_cpu:
            raise InvalidOptionError(f"The target {plan.target.name} needs calibrated scales. Give --images or --data.")
        quantization_format = quantization.CPU_FORMAT if self.is_cpu else quantization.ACCELERATOR_FORMAT
        self.choices = QuantizationChoices(quantization_format, self.is_dynamic)
        graph = self._compile_graph(until="equalize_channels")
        if any(node.op in ("DequantizeLinear", "MatMulInteger", "QLinearConv") for node in graph.walk()):
            raise PaddlemapError("The model is already quantized. Use `export` or `optimize` on it.")
        self.layers = self._list_layers(graph)
        if self.samples and not self.is_dynamic:
            self.samples = self._calibrate(graph, self.samples)

    def _compile_graph(self, until: str) -> Graph:
        return self.variants.compile_variant(self.variants.plan._replace(quantization=self.choices), until).graph

    def _calibrate(self, graph: Graph, samples: Samples) -> Samples:
        """Return the samples that are held out."""
        if (sample_count := len(samples.loaders)) < 2:
            raise PaddlemapError("Quantization needs at least 2 samples: one to calibrate on, and one to measure.")
        calibration, held_out = samples.split_evenly(min(sample_count // 2, _MAX_CALIBRATION_SAMPLES))
        self.options.progress(f"calibrating on {len(calibration.loaders)} samples")
        load_graph = self.variants.load_graph
        channel_maxima = calibrate_graph(graph, load_graph, calibration.iterate_feeds()).channel_maxima
        self.choices = self.choices._replace(channel_maxima=channel_maxima)
        measured = calibrate_graph(
            self._compile_graph(until="quantize_to_int8"), load_graph, calibration.iterate_feeds()
        )
        probe = calibration.split_evenly(min(len(calibration.loaders), _MAX_PROBE_SAMPLES))[0]
        reference = Reference(probe, self.variants.load_file(self.variants.float_path), self.variants.directory)

        def measure_error(quantile: float) -> float:
            self.choices = self.choices._replace(statistics=measured.compute_statistics(quantile))
            return sum(reference.measure_errors(self._load_variant(range(len(self.layers)))))

        best_quantile = min(_CALIBRATION_QUANTILES, key=measure_error) if len(measured.lows) > 1 else 1
        self.choices = self.choices._replace(statistics=measured.compute_statistics(best_quantile))
        return held_out

    def _derive_plan(self, layers: Collection[int]) -> Plan:
        keys = [key for index, (key, _) in enumerate(self.layers) if index in layers]
        return self.variants.plan._replace(quantization=self.choices._replace(layers=keys))

    def _load_variant(self, layers: Collection[int]) -> Model:
        return self.variants.load_variant(self._derive_plan(layers))

    def _list_layers(self, graph: Graph) -> list[tuple[str, Node]]:
        keys = create_tensor_keys(graph)
        nodes = [node for node in graph.walk() if node.op == "MatMul"] if self.is_dynamic else graph.nodes
        layers = [(keys[node.output], node) for node in nodes if is_quantizable(node)]
        if not layers:
            kind = "MatMul" if self.is_dynamic else "Conv or MatMul"
            suggestion = " Convolutions need calibration: give --images or --data." if self.is_dynamic else ""
            raise PaddlemapError(f"The model has no {kind} with a float32 weight to quantize.{suggestion}")
        return layers

    def find_plan(self) -> tuple[Plan, QuantizationReport]:
        variants, options, nodes = self.variants, self.options, [node for _, node in self.layers]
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
            float_weight_bytes=variants.compile_variant(variants.float_plan).proto_builder.weight_bytes,
        )
        return self._derive_plan(layers), report

    def _select_fast_layers(self, nodes: list[Node], layers: set[int], feed: Feed) -> set[int]:
        def apply_choices(choices: TuningChoices) -> set[int]:
            return {i for i in sorted(layers) if choices.should_apply(classify_layer(nodes[i]), nodes[i], True)}

        def load_variant(choices: TuningChoices) -> Run:
            return partial(self._load_variant(apply_choices(choices)), feed)

        timeout = self.options.tune_timeout or DEFAULT_TIMEOUT_SECONDS
        return apply_choices(TuningChoices(tune_choices(load_variant, timeout, self.options.progress).choices))
