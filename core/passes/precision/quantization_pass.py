"""The passes that convert a graph to int8, and the measured choices that they consult."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import NamedTuple

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node
from paddlemap.core.passes.infrastructure.base import Pass, graph_pass
from paddlemap.core.passes.infrastructure.choices import create_tensor_keys
from paddlemap.core.passes.precision import equalization
from paddlemap.core.passes.precision.dynamic_quantization import quantize_dynamically
from paddlemap.core.passes.precision.int8_formats import QuantizationFormat
from paddlemap.core.passes.precision.int8_weights import QuantizedWeight, is_matmul, is_quantizable
from paddlemap.core.passes.precision.quantization import Statistics, quantize_statically
from paddlemap.core.tensors.dtypes import Array

_METADATA_KEY = "paddlemap.quantization"


class QuantizationChoices(NamedTuple):
    """Tensors are identified by `create_tensor_keys`, and a layer by its output."""

    format: QuantizationFormat = QuantizationFormat()
    is_dynamic: bool = False  # only matmuls are converted
    layers: Collection[str] = ()
    statistics: Mapping[str, Statistics] = MappingProxyType({})
    channel_maxima: Mapping[str, Array] = MappingProxyType({})  # before equalization
    weights: Mapping[str, QuantizedWeight] = MappingProxyType({})  # of at least `layers`

    def has_dynamic_scale(self, node: Node) -> bool:
        return is_matmul(node) and (self.is_dynamic or self.format.fuses_like_onnxruntime)

    def create_metadata(self) -> dict[str, str]:
        """The scales and weights are the graph's own constants, so the metadata has only the other choices."""
        choices = {"dynamic": self.is_dynamic, **self.format._asdict(), "layers": sorted(self.layers)}
        return {_METADATA_KEY: json.dumps(choices, ensure_ascii=False)}


def convert_layers(graph: Graph, g: Builder, choices: QuantizationChoices) -> None:
    keys, layers = create_tensor_keys(graph), set(choices.layers)
    statistics = {value: choices.statistics[key] for value, key in keys.items() if key in choices.statistics}
    static_weights, dynamic_weights = dict[Node, QuantizedWeight](), dict[Node, QuantizedWeight]()
    for node in filter(is_quantizable, graph.walk()):
        # Bisection disables earlier passes, after which a key may name another tensor.
        if (key := keys[node.output]) in layers and (weight := choices.weights[key]).values.shape == node.get_input(
            1
        ).shape:
            if choices.has_dynamic_scale(node):
                dynamic_weights[node] = weight
            elif node.get_input(0) in statistics and node.output in statistics:
                static_weights[node] = weight
    quantize_statically(graph, g, statistics, static_weights, choices.format)
    quantize_dynamically(graph, g, dynamic_weights)
    graph.prune()


def create_quantization_passes(choices: QuantizationChoices) -> list[Pass]:
    @graph_pass
    def equalize_channels(graph: Graph, g: Builder) -> bool:
        """Conv(Relu(Conv(x, a)), b)  =>  Conv(Relu(Conv(x, a * s)), b / s), so that one scale fits all channels"""
        maxima = choices.channel_maxima
        equalization.equalize_channels(
            graph, {x: maxima[key] for x, key in create_tensor_keys(graph).items() if key in maxima}
        )
        return bool(maxima)

    @graph_pass
    def quantize_to_int8(graph: Graph, g: Builder) -> None:
        """Convert the selected layers to int8."""
        convert_layers(graph, g, choices)

    return [equalize_channels, quantize_to_int8]
