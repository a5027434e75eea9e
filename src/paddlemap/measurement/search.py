"""`--tune`, and `--fp16` with samples: make a plan's choices by running the model."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from paddlemap.compiler.compilation import Source
from paddlemap.compiler.plan import Plan
from paddlemap.core.errors import InvalidOptionError
from paddlemap.core.files.temporary import create_temporary_directory
from paddlemap.core.passes.infrastructure.choices import TuningChoices
from paddlemap.measurement.float16_search import select_float16_layers
from paddlemap.measurement.samples import Samples
from paddlemap.measurement.tuning import DEFAULT_TIMEOUT_SECONDS, Run, TuningResult, tune_choices
from paddlemap.measurement.variants import Variants, get_cpu_runtime
from paddlemap.options.groups import MeasurementOptions

if TYPE_CHECKING:
    from paddlemap.measurement.reports import QuantizationReport, WeightQuantizationReport


class Measurements(NamedTuple):
    """The fields of a summary that a search fills."""

    tuning: TuningResult | None = None
    float16_layers: tuple[int, int] | None = None
    quantization: QuantizationReport | None = None
    weight_quantization: WeightQuantizationReport | None = None


def measure_choices(plan: Plan, source: Source, options: MeasurementOptions, tune: bool) -> tuple[Plan, Measurements]:
    """Return the plan with the choices that measurement makes."""
    if tune and get_cpu_runtime(plan) is None:
        raise InvalidOptionError(f"--tune needs a runtime for this CPU, and the target {plan.target.name} has none.")
    with create_temporary_directory() as directory:
        variants = Variants(plan, source, options, directory)
        samples, result, layer_counts = variants.load_samples(), None, None
        if tune:
            result = _tune_rewrites(variants, samples)
            plan = plan._replace(choices=result.choices)
        if plan.options.fp16 and samples:
            plan, layer_counts = select_float16_layers(variants, plan, samples)
    return plan, Measurements(result, layer_counts)


def _tune_rewrites(variants: Variants, samples: Samples | None) -> TuningResult:
    options, feed = variants.options, variants.get_timing_feed(samples)

    def load_variant(choices: TuningChoices) -> Run:
        compilation = variants.compile_variant(variants.float_plan._replace(choices=choices.overrides))
        choices.defaults.update(compilation.choices.defaults)
        return partial(variants.load_compilation(compilation), feed)

    return tune_choices(load_variant, options.tune_timeout or DEFAULT_TIMEOUT_SECONDS, options.progress)
