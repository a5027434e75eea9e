"""Measure the scales of a model's activations, and round the weights of all its layers."""

from __future__ import annotations

from statistics import fmean
from typing import NamedTuple

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.onnx_ir.graph import Graph, Node
from paddlemap.core.passes.infrastructure.choices import create_tensor_keys
from paddlemap.core.passes.precision.equalization import list_equalized_values
from paddlemap.core.passes.precision.int8_weights import (
    get_output_axis,
    is_quantizable,
    quantize_weight,
)
from paddlemap.core.passes.precision.quantization_pass import QuantizationChoices
from paddlemap.measurement.calibration import calibrate_graph, measure_channel_maxima
from paddlemap.measurement.input_moments import measure_input_moments
from paddlemap.measurement.int8_probe import load_probe
from paddlemap.measurement.reference import Reference
from paddlemap.measurement.samples import Samples
from paddlemap.measurement.variants import Variants
from paddlemap.runtimes.models import Model

_MAX_PROBE_SAMPLES = 16
_QUANTILES = (1, 0.9, 0.5)  # of the samples' extremes: clipping an outlier refines every other value
_MAX_INFORMATIVE_ERROR = 0.5  # beyond it, layers that will stay in float32 would decide the quantile
_QUANTIZED_OPS = ("DequantizeLinear", "MatMulInteger", "MatMulNBits", "QLinearConv")


class NoInt8LayerError(PaddlemapError):
    """No layer is both accurate enough and faster in int8."""


class Layer(NamedTuple):
    key: str
    node: Node
    multiply_add_count: float  # over the calibration samples; one vector's for a layer in a subgraph
    output_size: float


class Int8Calibration:
    """`choices` has the scales and weights of all `layers` of the float32 `graph`.

    Without `samples`, it needs `choices.is_dynamic`.
    """

    def __init__(self, variants: Variants, graph: Graph, choices: QuantizationChoices, samples: Samples | None) -> None:
        self._variants, self.choices, self._samples = variants, choices, samples
        self._graph, measured = graph, None
        if samples and not all(map(choices.has_dynamic_scale, list_candidates(graph, choices))):
            variants.options.progress(f"calibrating on {len(samples.loaders)} samples")
            values = list_equalized_values(graph)
            if maxima := measure_channel_maxima(graph, values, variants.load_graph, samples.iterate_feeds()):
                self.choices = choices._replace(channel_maxima=maxima)
                plan = variants.plan._replace(quantization=self.choices)
                self._graph = variants.compile_variant(plan, until="quantize_to_int8").graph
            measured = calibrate_graph(self._graph, variants.load_graph, samples.iterate_feeds())
            self.choices = self.choices._replace(statistics=measured.compute_statistics())
        self.layers = self._round_weights()
        if measured:
            reference, keys = self.create_probe_reference(), [layer.key for layer in self.layers]
            candidates = [self.choices._replace(statistics=measured.compute_statistics(q)) for q in _QUANTILES]
            errors = [fmean(reference.measure_errors(self.load_probe(keys, choices))) for choices in candidates]
            if min(errors) < _MAX_INFORMATIVE_ERROR:
                self.choices = candidates[errors.index(min(errors))]

    def _round_weights(self) -> list[Layer]:
        graph, choices, keys = self._graph, self.choices, create_tensor_keys(self._graph)
        nodes = [
            node
            for node in list_candidates(graph, choices)
            if choices.has_dynamic_scale(node)
            or {keys.get(node.get_input(0)), keys[node.output]} <= choices.statistics.keys()
        ]
        if not nodes:
            raise PaddlemapError("Every layer has inputs or outputs that are not finite on the samples. Check them.")
        self._variants.options.progress("rounding the weights")
        accumulators, layers, weights = {}, [], {}
        if self._samples:
            candidates = set(nodes)
            main_nodes = [node for node in graph.nodes if node in candidates]
            feeds = self._samples.iterate_feeds()
            accumulators = measure_input_moments(graph, main_nodes, self._variants.load_graph, feeds)
        for node in nodes:
            accumulator, key = accumulators.pop(node, None), keys[node.output]
            statistics = choices.statistics.get(keys.get(node.get_input(0), ""))
            input_step = (max(statistics.high, 1e-12) - min(statistics.low, 0)) / 255 if statistics else 0
            moments = accumulator.compute_moments() if accumulator else None
            weights[key] = weight = quantize_weight(node, choices.format, moments, input_step)
            vector_count = max(accumulator.vector_count if accumulator else 1, 1)
            channel_count = weight.values.shape[get_output_axis(node)]
            layers.append(Layer(key, node, vector_count * weight.values.size, vector_count * channel_count))
        self.choices = choices._replace(weights=weights)
        return layers

    def load_probe(self, keys: list[str], choices: QuantizationChoices | None = None) -> Model:
        """Load the model with the layers `keys` in int8. It has the outputs of `create_probe_reference`."""
        return load_probe(self._graph, (choices or self.choices)._replace(layers=keys), self._variants.load_probe_graph)

    def create_probe_reference(self) -> Reference:
        assert self._samples is not None
        samples = Samples(self._samples.loaders[:_MAX_PROBE_SAMPLES])
        return Reference(samples, self.load_probe([]), self._variants.directory)


def list_candidates(graph: Graph, choices: QuantizationChoices) -> list[Node]:
    """Return the layers that the format can convert. Raise PaddlemapError if there is none."""
    if any(node.op in _QUANTIZED_OPS for node in graph.walk()):
        raise PaddlemapError("The model is already quantized. Use `export` or `optimize` on it.")
    static_nodes = set() if choices.is_dynamic else set(graph.nodes)
    nodes = [
        node
        for node in graph.walk()
        if is_quantizable(node)
        and (choices.has_dynamic_scale(node) or node in static_nodes)
        and (node.op != "ConvTranspose" or choices.format.has_conv_transpose)
    ]
    if not nodes:
        kind = "MatMul" if choices.is_dynamic else "Conv or MatMul"
        suggestion = " Convolutions need calibration: give --images or --data." if choices.is_dynamic else ""
        raise NoInt8LayerError(f"The model has no {kind} with a float32 weight to quantize.{suggestion}")
    return nodes
