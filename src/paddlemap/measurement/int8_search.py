"""Find the layers that are accurate enough and faster in int8."""

from __future__ import annotations

import statistics
import time
from collections.abc import Collection
from functools import partial

from paddlemap.compiler.compilation import Source
from paddlemap.compiler.plan import Plan
from paddlemap.core.errors import InvalidOptionError, PaddlemapError
from paddlemap.core.files.temporary import create_temporary_directory
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.passes.precision.int8_formats import FORMATS
from paddlemap.core.passes.precision.int8_weights import classify_layer
from paddlemap.core.passes.precision.quantization_pass import QuantizationChoices
from paddlemap.core.targets.target import Target
from paddlemap.measurement.accuracy_guard import AccuracyGuard
from paddlemap.measurement.generated_samples import generate_token_samples
from paddlemap.measurement.int8_calibration import Int8Calibration, NoInt8LayerError, list_candidates
from paddlemap.measurement.reports import QuantizationReport
from paddlemap.measurement.sensitivity import select_layers
from paddlemap.measurement.timing import compare_speed
from paddlemap.measurement.tuning import DEFAULT_TIMEOUT_SECONDS
from paddlemap.measurement.variants import Variants, get_cpu_runtime
from paddlemap.options.groups import MeasurementOptions
from paddlemap.runtimes.loading import load_model
from paddlemap.runtimes.models import Feed, Model

_TIMING_SECONDS, _MIN_TIMING_ROUNDS, _MAX_TIMING_ROUNDS = 1, 7, 200
_MIN_GAIN = 1.03
_MULTIPLY_ADDS_PER_OUTPUT = 30  # storing and activating an element takes about as long


def check_quantization_support(target: Target) -> None:
    if target.int8_refusal:
        raise InvalidOptionError(f"The target {target.name} takes no quantized ONNX file. {target.int8_refusal}")


def create_choices(plan: Plan, is_dynamic: bool, has_samples: bool) -> QuantizationChoices:
    """Raise InvalidOptionError if the target takes no such file."""
    target = plan.target
    check_quantization_support(target)
    if target.int8_format not in FORMATS:
        raise InvalidOptionError(f"The int8_format of the target {target.name} must be one of {', '.join(FORMATS)}.")
    is_dynamic = is_dynamic or not has_samples
    if is_dynamic and get_cpu_runtime(plan) not in ("onnxruntime", "openvino"):
        raise InvalidOptionError(
            f"The target {target.name} needs calibrated scales. Give --images or --data, without --dynamic."
        )
    return QuantizationChoices(FORMATS[target.int8_format], is_dynamic)


def select_int8_layers(plan: Plan, source: Source, options: MeasurementOptions) -> tuple[Plan, QuantizationReport]:
    """Return the plan with the measured `quantization`, if its model passes the final test."""
    assert plan.quantization is not None
    with create_temporary_directory() as directory:
        variants = Variants(plan, source, options, directory)
        _check_target(variants)
        graph, samples = compile_float_graph(variants), variants.load_samples()
        list_candidates(graph, plan.quantization)
        has_generated_samples = samples is None and options.min_agreement != 0
        if has_generated_samples and not (samples := generate_token_samples(graph, variants.float_path)):
            raise PaddlemapError(
                "The accuracy in int8 depends on the scale of the model's inputs, so it cannot be checked on generated "
                "ones. Give typical inputs with --data or --images, or skip the check with --min-agreement 0."
            )
        options.progress("running the float32 model")
        float_model = variants.load_file(variants.float_path)
        guard = AccuracyGuard(samples, float_model, directory, options.min_agreement) if samples else None
        search = Int8Search(variants, graph, guard)
        plan, report = search.find_plan()
        int8_model = variants.load_variant(plan)
        if search.timing_feed:
            run_float, run_int8 = partial(float_model, search.timing_feed), partial(int8_model, search.timing_feed)
            run_float(), run_int8()
            report = report._replace(speedup=compare_speed(run_float, run_int8, _TIMING_SECONDS).speedup)
        if guard:
            options.progress("running the final test")
            report = report.add_accuracy(guard.run_final_test(int8_model))
        return plan, report._replace(has_generated_samples=has_generated_samples)


def _check_target(variants: Variants) -> None:
    """Refuse a model that the target rejects in float32 too, before the calibration takes its time."""
    if variants.plan.target.has_constraints and not variants.plan.options.partition:
        compilation = variants.compile_variant(variants.float_plan)
        compilation.raise_fatal_findings(
            [finding for finding in compilation.list_findings() if not finding.is_unmeasured]
        )


def compile_float_graph(variants: Variants) -> Graph:
    """Return the graph that the quantization passes will see."""
    return variants.compile_variant(variants.plan, until="quantize_to_int8").graph


def measure_cpu_speedup(baseline: Model, candidate: Model, feed: Feed) -> float:
    """Compare single-threaded models by CPU time, which does not count the other processes of a busy machine."""

    def measure_seconds(run_model: Model) -> float:
        start_time = time.process_time()
        run_model(feed)
        return time.process_time() - start_time

    rounds, deadline = list[tuple[float, float]](), time.process_time() + _TIMING_SECONDS
    while len(rounds) < (_MAX_TIMING_ROUNDS if time.process_time() < deadline else _MIN_TIMING_ROUNDS):
        rounds.append((measure_seconds(baseline), measure_seconds(candidate)))
    baseline_seconds, candidate_seconds = (statistics.quantiles(times, n=4)[0] for times in zip(*rounds))
    return baseline_seconds / candidate_seconds if baseline_seconds and candidate_seconds else 1


class Int8Search:
    """Calibrates `graph` and selects its layers, which are identified by their index in `layers`."""

    def __init__(self, variants: Variants, graph: Graph, guard: AccuracyGuard | None) -> None:
        plan, self.variants, self.options, self.guard = variants.plan, variants, variants.options, guard
        assert plan.quantization is not None
        self.runtime, samples = get_cpu_runtime(plan), guard.calibration if guard else None
        self.timing_feed = variants.get_timing_feed(samples) if self.runtime else None
        self.calibration = Int8Calibration(variants, graph, plan.quantization, samples)
        self.layers = self.calibration.layers

    def _list_keys(self, indices: Collection[int]) -> list[str]:
        return [self.layers[index].key for index in sorted(indices)]

    def _derive_plan(self, indices: Collection[int]) -> Plan:
        choices = self.calibration.choices._replace(layers=self._list_keys(indices))
        return self.variants.plan._replace(quantization=choices)

    def _load_variant(self, indices: Collection[int]) -> Model:
        return self.variants.load_variant(self._derive_plan(indices))

    def _load_single_threaded(self, plan: Plan) -> Model:
        return self.variants.load_variant(plan, partial(load_model, runtime=self.runtime or "", thread_count=1))

    def find_plan(self) -> tuple[Plan, QuantizationReport]:
        """The report has no accuracy and no speedup. Raise NoInt8LayerError if no layer remains."""
        feed, layers = self.timing_feed, self.layers
        fast_indices = self._select_fast_layers(feed) if feed else set(range(len(layers)))
        indices = self._select_accurate_layers(fast_indices)
        plan = self._derive_plan(indices)
        if feed:
            self._check_speed(plan, feed, len(fast_indices) - len(indices))
        multiply_add_counts = [layer.multiply_add_count for layer in layers]
        return plan, QuantizationReport(
            int8_layer_count=len(indices),
            sensitive_layer_count=len(fast_indices) - len(indices),
            slow_layer_count=len(layers) - len(fast_indices),
            is_dynamic=all(self.calibration.choices.has_dynamic_scale(layers[index].node) for index in indices),
            float_weight_bytes=self.variants.compile_variant(self.variants.float_plan).proto_builder.weight_bytes,
            int8_work_share=sum(multiply_add_counts[index] for index in indices) / sum(multiply_add_counts),
        )

    def _select_fast_layers(self, feed: Feed) -> set[int]:
        """Return all layers but the kinds that are clearly faster in float32."""
        deadline = time.perf_counter() + (self.options.tune_timeout or DEFAULT_TIMEOUT_SECONDS)
        kinds, indices = [classify_layer(layer.node) for layer in self.layers], set(range(len(self.layers)))
        best_model = None
        for kind in dict.fromkeys(kinds):
            remaining_indices = {index for index in indices if kinds[index] != kind}
            if kind != "conv" and remaining_indices and time.perf_counter() < deadline:
                self.options.progress(f"timing {kind.replace('_', ' ')} layers")
                best_model = best_model or self._load_single_threaded(self._derive_plan(indices))
                candidate = self._load_single_threaded(self._derive_plan(remaining_indices))
                if measure_cpu_speedup(best_model, candidate, feed) > _MIN_GAIN:
                    indices, best_model = remaining_indices, candidate
        return indices

    def _select_accurate_layers(self, indices: set[int]) -> set[int]:
        if not (self.guard and self.guard.min_agreement):
            return indices
        gains = {
            index: layer.multiply_add_count + _MULTIPLY_ADDS_PER_OUTPUT * layer.output_size
            for index, layer in enumerate(self.layers)
            if index in indices
        }
        accurate_indices = select_layers(
            gains,
            self._load_variant,
            self.guard.is_accurate,
            self.calibration.create_probe_reference(),
            self.options.progress,
            lambda probed_indices: self.calibration.load_probe(self._list_keys(probed_indices)),
        )
        if not accurate_indices:
            raise NoInt8LayerError(
                f"No layer can run in int8 with an agreement of {self.guard.min_agreement:g}. "
                "Lower --min-agreement, calibrate on more typical samples, or export with --fp16."
            )
        return accurate_indices

    def _check_speed(self, plan: Plan, feed: Feed, sensitive_count: int) -> None:
        float_model, int8_model = map(self._load_single_threaded, (self.variants.float_plan, plan))
        if (float_speedup := measure_cpu_speedup(int8_model, float_model, feed)) > _MIN_GAIN:
            raise NoInt8LayerError(
                f"On this CPU, float32 is {float_speedup:.2f} times as fast as int8, with {sensitive_count} of "
                f"{len(self.layers)} layers kept in float32 for accuracy. Use `export --target onnxruntime`"
                f"{', or lower --min-agreement' if sensitive_count else ''}."
            )
