"""Measure the range of every activation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from paddlemap.core.builder.builder import get_builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.infrastructure.choices import create_tensor_keys
from paddlemap.core.passes.precision.quantization import Statistics
from paddlemap.core.tensors.dtypes import FLOAT32, Array
from paddlemap.runtimes.models import Feed, Model


class Calibration(NamedTuple):
    """Tensors are identified by `create_tensor_keys`."""

    keys: list[str]
    lows: Array  # [samples, tensors]
    highs: Array

    def compute_statistics(self, quantile: float = 1) -> dict[str, Statistics]:
        """Take this quantile of the samples' extremes as the range. Tensors without a finite range are left out."""
        with np.errstate(all="ignore"):
            bounds = zip(np.quantile(self.lows, 1 - quantile, axis=0), np.quantile(self.highs, quantile, axis=0))
        return {
            key: Statistics(float(low), float(high))
            for key, (low, high) in zip(self.keys, bounds)
            if np.isfinite([low, high]).all() and low <= high
        }


def calibrate_graph(graph: Graph, load_graph: Callable[[Graph], Model], feeds: Iterable[Feed]) -> Calibration:
    """Run `graph` on the feeds. It reduces each tensor itself, so that none is copied out."""
    g, keys = get_builder(graph), create_tensor_keys(graph)
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    values = [value for value in values if value.dtype == FLOAT32 and not value.is_sequence]
    g.clear_cache()
    with g.enter_subgraph() as nodes:
        outputs = [g.stack([reduce(value, keepdims=0) for value in values], 0) for reduce in (g.ReduceMin, g.ReduceMax)]
    lows, highs = zip(*map(load_graph(create_probe_graph(graph, nodes, outputs)), feeds))
    return Calibration([keys[value] for value in values], np.array(lows), np.array(highs))


def measure_channel_maxima(
    graph: Graph, values: Sequence[Value], load_graph: Callable[[Graph], Model], feeds: Iterable[Feed]
) -> dict[str, Array]:
    """Return the largest magnitude along axis 1 of each of `values`, by its key."""
    if not values:
        return {}
    g, keys, maxima = get_builder(graph), create_tensor_keys(graph), dict[str, Array]()
    g.clear_cache()
    with g.enter_subgraph() as nodes:  # reducing the last axis is by far the fastest
        outputs = [g.ReduceMax(g.Abs(g.Reshape(value, [0, 0, -1])), [2], keepdims=0) for value in values]
    for arrays in map(load_graph(create_probe_graph(graph, nodes, outputs)), feeds):
        for value, array in zip(values, arrays):
            maxima[keys[value]] = np.maximum(maxima.get(keys[value], 0), np.nan_to_num(array).max(axis=0, initial=0))
    return maxima


def create_probe_graph(graph: Graph, nodes: Sequence[Node], outputs: list[Value]) -> Graph:
    """Return a graph with the nodes of `graph` and then `nodes`, which has other outputs."""
    probe = Graph(graph.builder, graph.inputs, [*graph.nodes, *nodes], outputs)
    probe.output_names, probe.origin = [f"probe_{index}" for index in range(len(outputs))], graph.origin
    return probe
