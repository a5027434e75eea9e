"""Even out the channels of the tensor between two convolutions, since one scale must cover them all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import numpy as np

from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.infrastructure.convolution_matching import create_lazy_tensor
from paddlemap.core.passes.precision.int8_weights import is_depthwise, is_quantizable
from paddlemap.core.tensors.dtypes import FLOAT32, Array

_MAX_FACTOR = 64  # a channel that is nearly dead on the samples may not be on other inputs


def equalize_channels(graph: Graph, channel_maxima: Mapping[Value, Array]) -> None:
    """Conv(Relu(Conv(x, a)), b)  =>  Conv(Relu(Conv(x, a * s)), b / s), with s > 0 for each channel"""
    use_counts = Counter(value for node in graph.walk() for value in node.inputs)
    use_counts.update(value for node in graph.walk() for subgraph in node.subgraphs for value in subgraph.outputs)
    use_counts.update(graph.outputs)
    for second in graph.nodes:
        if second.op != "Conv" or not is_quantizable(second) or (hidden := second.get_input(0)) not in channel_maxima:
            continue
        relu = hidden.get_producer("Relu")
        first = (relu.get_input(0) if relu else hidden).get_producer("Conv")
        if first and is_quantizable(first) and use_counts[hidden] == use_counts[first.output] == 1:
            _rescale_channels(first, second, channel_maxima[hidden])


def _rescale_channels(first: Node, second: Node, maxima: Array) -> None:
    if not maxima.max() > 0:
        return
    # A depthwise weight has a scale for each of these channels. Any other shares the imbalance with the activation.
    factors = np.minimum(maxima.max() / np.maximum(maxima, 1e-30), _MAX_FACTOR) ** (1 if is_depthwise(second) else 0.5)
    factors = factors.astype(FLOAT32)
    first_weight, second_weight, bias = first.get_input(1), second.get_input(1), first.get_optional_input(2)
    group_count = second.attrs.get("group", 1)

    def divide_inputs(weight: Array) -> Array:
        grouped = weight.reshape(group_count, len(weight) // group_count, weight.shape[1], -1)
        return np.asarray(grouped / factors.reshape(group_count, 1, -1, 1))

    def get_shape(weight: Value) -> tuple[int, ...]:
        return tuple(map(weight.known_size, range(weight.rank)))

    first.inputs[1] = create_lazy_tensor(
        lambda weight: weight.reshape(len(weight), -1) * factors[:, None], get_shape(first_weight), first_weight
    )
    if bias is not None:
        first.inputs[2] = create_lazy_tensor(lambda values: values * factors, get_shape(bias), bias)
    second.inputs[1] = create_lazy_tensor(divide_inputs, get_shape(second_weight), second_weight)
