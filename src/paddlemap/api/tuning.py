"""`--tune`, and `--fp16` with samples: make the pipeline's choices by running the model."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from pathlib import Path

import onnx

from paddlemap.api.pipeline import Pipeline
from paddlemap.api.variants import GraphFactory, Variants, get_cpu_runtime
from paddlemap.core.errors import InvalidOptionError, PaddlemapError
from paddlemap.core.files.temporary import create_temporary_directory
from paddlemap.core.image_tasks.config import CLASSIFICATION, TEXT_RECOGNITION
from paddlemap.core.passes.analysis.float16_safety import FLOAT16_MAX, is_compute_bound
from paddlemap.core.passes.infrastructure.choices import TuningChoices
from paddlemap.core.passes.precision.float16 import format_layer_key
from paddlemap.core.passes.precision.int8_weights import count_multiplications
from paddlemap.core.passes.precision.quantization import list_values
from paddlemap.core.tensors.dtypes import FLOAT32, Array
from paddlemap.imaging.agreement import METRIC_NAMES
from paddlemap.measurement.calibration import calibrate_graph
from paddlemap.measurement.reference import Reference
from paddlemap.measurement.samples import Samples
from paddlemap.measurement.sensitivity import select_layers
from paddlemap.measurement.tuning import DEFAULT_TIMEOUT_SECONDS, Run, TuningResult, tune_choices
from paddlemap.runtimes.loading import Model, load_model
from paddlemap.runtimes.onnx_runtime import create_session
from paddlemap.verification import float16_rounding
from paddlemap.verification.comparison import Tolerance
from paddlemap.verification.verifier import FLOAT16_TOLERANCE

# Other inputs give larger values and errors than the samples.
_RANGE_MARGIN, _ERROR_MARGIN = 4, 3


def measure_choices(pipeline: Pipeline, create_graph: GraphFactory) -> Pipeline:
    """Return the pipeline with the choices that measurement makes."""
    options = pipeline.options
    if options.tune and get_cpu_runtime(pipeline) is None:
        raise InvalidOptionError(
            f"--tune needs a runtime for this CPU, and the target {pipeline.target.name} has none."
        )
    with create_temporary_directory() as directory:
        variants = Variants(pipeline, create_graph, directory)
        samples, result, layer_counts = variants.load_samples(), None, None
        if options.tune:
            result = _tune_rewrites(variants, samples)
            variants.pipeline = pipeline = pipeline.derive(TuningChoices(result.choices))
        if options.fp16 and samples:
            pipeline, layer_counts = _select_float16_layers(variants, samples)
    pipeline = pipeline.derive(dump_passes=options.dump_passes)
    pipeline.measured_fields = {"tuning": result, "float16_layers": layer_counts}
    return pipeline


def _tune_rewrites(variants: Variants, samples: Samples | None) -> TuningResult:
    pipeline, feed = variants.pipeline, variants.get_timing_feed(samples)

    def load_variant(choices: TuningChoices) -> Run:
        return partial(variants.load_variant(pipeline.derive(choices, fp16=False)), feed)

    timeout = pipeline.options.tune_timeout or DEFAULT_TIMEOUT_SECONDS
    return tune_choices(load_variant, timeout, pipeline.options.progress)


def _select_float16_layers(variants: Variants, samples: Samples) -> tuple[Pipeline, tuple[int, int]]:
    """Keep in float32 the nodes that overflow, and then the layers that add the most error."""
    pipeline, options = variants.pipeline, variants.options
    options.progress("measuring the ranges")
    graph = variants.create_graph()[0]
    pipeline.derive().run_passes(graph, until="convert_to_float16")
    nodes, values = list(graph.nodes), list_values(graph)
    statistics = calibrate_graph(graph, variants.load_graph, samples.iterate_feeds()).compute_statistics()
    large_values = {
        values[index] for index, (low, high, _) in statistics.items() if max(-low, high) > FLOAT16_MAX / _RANGE_MARGIN
    }
    overflowing = {i for i, node in enumerate(nodes) if not large_values.isdisjoint((*node.operands, *node.outputs))}
    gains = {
        index: count_multiplications(node)
        for index, node in enumerate(nodes)
        if is_compute_bound(node) and node.output.dtype == FLOAT32 and index not in overflowing
    }

    def derive_pipeline(float16_layers: Collection[int]) -> Pipeline:
        keys = [format_layer_key(i, nodes[i]) for i in sorted(overflowing | (gains.keys() - set(float16_layers)))]
        return pipeline.derive(TuningChoices(pipeline.choices.overrides | dict.fromkeys(keys, False)))

    reference = Reference(samples, load_model(variants.float_path), variants.directory)
    tolerance = Tolerance(FLOAT16_TOLERANCE / _ERROR_MARGIN, is_16_bit=True)
    # Where the result is a label, the scores of near-ties may move without changing it.
    has_labels = samples.metric_name in (METRIC_NAMES[CLASSIFICATION], METRIC_NAMES[TEXT_RECOGNITION])
    min_agreement = 1 if options.min_agreement is None and has_labels else options.min_agreement

    def is_close(actual: Array, expected: Array) -> bool:
        return tolerance.compare("", actual, expected).passed or tolerance.compare("", actual, expected, "any").passed

    def is_accurate(run_model: Model) -> bool:
        if min_agreement is not None:
            return reference.measure_agreement(run_model, min_agreement) >= min_agreement
        return all(
            reference.compare_outputs(expected, actual).ratio >= 1 - tolerance.relative**2
            and all(map(is_close, actual, expected))
            for expected, actual in reference.iterate_pairs(run_model)
        )

    def load_variant(float16_layers: Collection[int]) -> Model:
        return variants.load_variant(derive_pipeline(float16_layers), _load_with_float16_rounding)

    float16_layers = select_layers(gains, load_variant, is_accurate, reference, options.progress) if gains else set()
    if gains and not float16_layers:
        raise PaddlemapError(
            "No layer can run in float16 without changing the results on these samples. "
            "Allow a difference with --min-agreement, or leave out --fp16."
        )
    return derive_pipeline(float16_layers), (len(float16_layers), sum(map(is_compute_bound, nodes)))


def _load_with_float16_rounding(path: Path) -> Model:
    model = onnx.load(path, load_external_data=False)
    float16_rounding.insert_rounding(model, float16_rounding.find_float16_tensors(model))
    path.write_bytes(model.SerializeToString())
    return partial(create_session(path, disabled_optimizers=float16_rounding.DISABLED_OPTIMIZERS).run, None)
