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
from paddlemap.core.passes.precision.int8_formats import FORMATS
from paddlemap.core.passes.precision.int8_weights import classify_layer
from paddlemap.core.passes.precision.quantization_pass import QuantizationChoices
from paddlemap.measurement.accuracy_guard import AccuracyGuard
from paddlemap.measurement.generated_samples import generate_token_samples
from paddlemap.measurement.int8_calibration import Int8Calibration, list_candidates
from paddlemap.measurement.reports import QuantizationReport
from paddlemap.measurement.samples import Samples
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


class SlowerInInt8Error(PaddlemapError):
    """The float32 model is faster on this CPU."""


def create_choices(plan: Plan, is_dynamic: bool, has_samples: bool) -> QuantizationChoices:
    """Raise InvalidOptionError if the target takes no such file."""
    target = plan.target
    if target.int8_refusal:
        raise InvalidOptionError(f"The target {target.name} takes no quantized ONNX file. {target.int8_refusal}")
    is_dynamic = is_dynamic or not has_samples
    if is_dynamic and get_cpu_runtime(plan) not in ("onnxruntime", "openvino"):
        raise InvalidOptionError(
            f"The target {target.name} needs calibrated scales. Give --images or --data, without --dynamic."
        )
    return QuantizationChoices(FORMATS[target.int8_format], is_dynamic)


def select_int8_layers(
    plan: Plan, source: Source, options: MeasurementOptions, samples: Samples | None = None
) -> tuple[Plan, QuantizationReport]:
    """Return the plan with the measured `quantization`. The default `samples` are those of `options`."""
    with create_temporary_directory() as directory:
        return _QuantizationSearch(Variants(plan, source, options, directory), samples).find_plan()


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


class _QuantizationSearch:
    """A layer is identified by its index in `calibration.layers`."""

    def __init__(self, variants: Variants, samples: Samples | None) -> None:
        plan, self.variants, self.options = variants.plan, variants, variants.options
        assert plan.quantization is not None
        self.runtime, self.samples = get_cpu_runtime(plan), samples or variants.load_samples()
        graph = variants.compile_variant(plan, until="quantize_to_int8").graph
        list_candidates(graph, plan.quantization)
        self.has_generated_samples = self.samples is None and self.options.min_agreement != 0
        if self.has_generated_samples:
            self.samples = generate_token_samples(graph, variants.float_path)
            if self.samples is None:
                raise PaddlemapError(
                    "The accuracy in int8 depends on the scale of the model's float inputs, so it cannot be checked on "
                    "generated ones. Give typical inputs with --data or --images, or skip the check with "
                    "--min-agreement 0."
                )
        self.float_model = variants.load_file(variants.float_path)
        self.options.progress("running the float32 model")
        self.guard = self.samples and AccuracyGuard(
            self.samples, self.float_model, variants.directory, self.options.min_agreement
        )
        self.calibration = Int8Calibration(
            variants, graph, plan.quantization, self.guard.calibration if self.guard else None
        )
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
        variants, speedup = self.variants, None
        feed = variants.get_timing_feed(self.guard.calibration if self.guard else None) if self.runtime else None
        fast_indices = self._select_fast_layers(feed) if feed else set(range(len(self.layers)))
        indices = self._select_accurate_layers(fast_indices)
        plan = self._derive_plan(indices)
        run_model = variants.load_variant(plan)
        if feed:
            self._check_speed(plan, feed, len(fast_indices) - len(indices))
            run_float, run_int8 = partial(self.float_model, feed), partial(run_model, feed)
            run_float(), run_int8()
            speedup = compare_speed(run_float, run_int8, _TIMING_SECONDS).speedup
        self.options.progress("running the final test")
        accuracy = self.guard.run_final_test(run_model) if self.guard else None
        multiply_add_counts = [layer.multiply_add_count for layer in self.layers]
        return plan, QuantizationReport(
            int8_layer_count=len(indices),
            sensitive_layer_count=len(fast_indices) - len(indices),
            slow_layer_count=len(self.layers) - len(fast_indices),
            is_dynamic=all(self.calibration.choices.has_dynamic_scale(self.layers[i].node) for i in indices),
            metric=accuracy.metric if accuracy else None,
            agreement=accuracy.agreement if accuracy else None,
            sample_count=accuracy.sample_count if accuracy else 0,
            speedup=speedup,
            float_weight_bytes=variants.compile_variant(variants.float_plan).proto_builder.weight_bytes,
            accuracy=accuracy,
            has_generated_samples=self.has_generated_samples,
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
            raise PaddlemapError(
                f"No layer can run in int8 with an agreement of {self.guard.min_agreement:g}. "
                "Lower --min-agreement, calibrate on more typical samples, or export with --fp16."
            )
        return accurate_indices

    def _check_speed(self, plan: Plan, feed: Feed, sensitive_count: int) -> None:
        float_model, int8_model = map(self._load_single_threaded, (self.variants.float_plan, plan))
        if (float_speedup := measure_cpu_speedup(int8_model, float_model, feed)) > _MIN_GAIN:
            raise SlowerInInt8Error(
                f"On this CPU, float32 is {float_speedup:.2f} times as fast as int8, with {sensitive_count} of "
                f"{len(self.layers)} layers kept in float32 for accuracy. Use `export --target onnxruntime`"
                f"{', or lower --min-agreement' if sensitive_count else ''}."
            )
