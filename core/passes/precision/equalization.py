"""Even out the channels of the tensors between convolutions, since one scale must cover all channels of a tensor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.infrastructure.convolution_matching import create_lazy_tensor
from paddlemap.core.passes.infrastructure.rewriter import Rewriter
from paddlemap.core.passes.precision.int8_weights import is_depthwise, is_quantizable
from paddlemap.core.tensors.dtypes import FLOAT32, Array

_WEIGHT_SHARE = 0.75  # of the imbalance; GPTQ makes a weight the more tolerant of the two
_WEIGHT_SHARE_AFTER_DEPTHWISE = 0.5  # the larger share cost PP-LCNetV2 accuracy
_MAX_FACTOR = 64  # a channel that is nearly dead on the samples may not be on other inputs
# f(x * s) = f(x) * s for s > 0 in each channel. An Add needs the factor on both operands.
_HOMOGENEOUS_OPS = frozenset({"Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "MaxPool", "Relu"})


class _Region(NamedTuple):
    """Values that homogeneous operators connect, and the convolutions that compute and consume them."""

    values: list[Value]
    producers: list[Node]
    consumers: list[Node]


def equalize_channels(graph: Graph, channel_maxima: Mapping[Value, Array]) -> None:
    """Conv(Relu(Conv(x, a)), b)  =>  Conv(Relu(Conv(x, a * s)), b / s), also across pooling and residual sums"""
    for region in _list_regions(graph):
        all_maxima = [channel_maxima[x] for x in region.values if x in channel_maxima and channel_maxima[x].max() > 0]
        if all_maxima:
            _rescale_channels(region, np.max([maxima / maxima.max() for maxima in all_maxima], axis=0))


def list_equalized_values(graph: Graph) -> list[Value]:
    """Return the values whose channel maxima `equalize_channels` needs."""
    return list(dict.fromkeys(node.get_input(0) for region in _list_regions(graph) for node in region.consumers))


def _list_regions(graph: Graph) -> list[_Region]:
    rewriter, visited_nodes, regions = Rewriter(graph), set[Node](), list[_Region]()
    for node in graph.nodes:
        if _is_conv(node) and node not in visited_nodes and (region := _find_region(rewriter, node.output)):
            visited_nodes.update(region.producers)
            regions.append(region)
    return regions


def _is_conv(node: Node) -> bool:
    return node.op == "Conv" and is_quantizable(node)


def _find_region(rewriter: Rewriter, start: Value) -> _Region | None:
    """Return None if any other node, or a graph output, would see the factors."""
    region = _Region([start], [], [])
    for value in region.values:
        if value.shape is None or start.shape is None or (value.rank, value.dims[1:2]) != (start.rank, start.dims[1:2]):
            return None
        for node in (value.node, *rewriter.get_consumers(value)):
            if not isinstance(node, Node):
                return None
            if _is_conv(node):
                (region.producers if node is value.node else region.consumers).append(node)
            elif node.op in _HOMOGENEOUS_OPS and not node.domain and len(node.outputs) == 1:
                region.values.extend(x for x in dict.fromkeys((*node.operands, node.output)) if x not in region.values)
            else:
                return None
    return region


def _rescale_channels(region: _Region, relative_maxima: Array) -> None:
    # A depthwise weight has a scale for each of these channels. Any other shares the imbalance with the activation.
    weight_share = _WEIGHT_SHARE_AFTER_DEPTHWISE if any(map(is_depthwise, region.producers)) else _WEIGHT_SHARE
    exponent = 1 if all(map(is_depthwise, region.consumers)) else weight_share
    factors = (np.maximum(relative_maxima, 1 / _MAX_FACTOR) ** -exponent).astype(FLOAT32)
    for node in region.producers:
        for index, value in enumerate(node.operands[1:], 1):
            node.inputs[index] = _multiply_constant(value, factors.reshape(1, -1, 1, 1))
    for node in region.consumers:
        node.inputs[1] = _multiply_constant(
            node.get_input(1), 1 / factors.reshape(node.attrs.get("group", 1), 1, -1, 1)
        )


def _multiply_constant(value: Value, factors: Array) -> Value:
    """`factors` broadcasts to [groups, output channels, input channels, taps]."""
    shape = tuple(map(value.known_size, range(value.rank)))
    grouped_shape = (len(factors), shape[0] // len(factors), (*shape, 1)[1], -1)
    return create_lazy_tensor(lambda array: array.reshape(grouped_shape) * factors, shape, value)
