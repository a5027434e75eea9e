"""`--fp16` with samples: find the layers that must stay in float32."""

from __future__ import annotations

from collections.abc import Collection

from paddlemap.compiler.plan import Plan
from paddlemap.core.errors import PaddlemapError
from paddlemap.core.image_tasks.config import CLASSIFICATION, TEXT_RECOGNITION
from paddlemap.core.passes.analysis.float16_safety import FLOAT16_MAX, is_compute_bound
from paddlemap.core.passes.infrastructure.choices import create_tensor_keys
from paddlemap.core.passes.precision.float16 import create_layer_keys
from paddlemap.core.passes.precision.int8_weights import count_multiplications
from paddlemap.core.tensors.dtypes import FLOAT32, Array
from paddlemap.imaging.agreement import METRIC_NAMES
from paddlemap.measurement.calibration import calibrate_graph
from paddlemap.measurement.reference import Reference
from paddlemap.measurement.samples import Samples
from paddlemap.measurement.sensitivity import select_layers
from paddlemap.measurement.variants import Variants
from paddlemap.runtimes.loading import load_model
from paddlemap.runtimes.models import Model
from paddlemap.verification import float16_rounding
from paddlemap.verification.comparison import Tolerance
from paddlemap.verification.verifier import FLOAT16_TOLERANCE

# Other inputs give larger values and errors than the samples.
_RANGE_MARGIN, _ERROR_MARGIN = 4, 3


def select_float16_layers(variants: Variants, plan: Plan, samples: Samples) -> tuple[Plan, tuple[int, int]]:
    """Keep in float32 the nodes that overflow, and then the layers that add the most error."""
    options = variants.options
    options.progress("measuring the ranges")
    graph = variants.compile_variant(plan, until="convert_to_float16").graph
    nodes, tensor_keys, layer_keys = list(graph.nodes), create_tensor_keys(graph), create_layer_keys(graph)
    statistics = calibrate_graph(graph, variants.load_graph, samples.iterate_feeds()).compute_statistics()
    large_keys = {key for key, (low, high) in statistics.items() if max(-low, high) > FLOAT16_MAX / _RANGE_MARGIN}
    large_values = {value for value, key in tensor_keys.items() if key in large_keys}
    overflowing = {i for i, node in enumerate(nodes) if not large_values.isdisjoint((*node.operands, *node.outputs))}
    gains = {
        index: count_multiplications(node)
        for index, node in enumerate(nodes)
        if is_compute_bound(node) and node.output.dtype == FLOAT32 and index not in overflowing
    }

    def derive_plan(float16_layers: Collection[int]) -> Plan:
        keys = [layer_keys[nodes[i]] for i in sorted(overflowing | (gains.keys() - set(float16_layers)))]
        return plan._replace(choices={**(plan.choices or {}), **dict.fromkeys(keys, False)})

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
        return variants.load_variant(derive_plan(float16_layers), float16_rounding.load_with_rounding)

    float16_layers = select_layers(gains, load_variant, is_accurate, reference, options.progress) if gains else set()
    if gains and not float16_layers:
        raise PaddlemapError(
            "No layer can run in float16 without changing the results on these samples. "
            "Allow a difference with --min-agreement, or leave out --fp16."
        )
    return derive_plan(float16_layers), (len(float16_layers), sum(map(is_compute_bound, nodes)))
