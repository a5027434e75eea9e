"""Measure the range of every activation."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from paddlemap.core.builder.builder import get_builder
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.passes.precision.int8_weights import is_quantizable
from paddlemap.core.passes.precision.quantization import Statistics, list_values
from paddlemap.core.tensors.dtypes import Array
from paddlemap.runtimes.loading import Model


class Calibration(NamedTuple):
    """Tensors are identified by their index in `list_values`."""

    lows: Array  # [samples, tensors]
    highs: Array
    channel_means: dict[int, Array]  # of the inputs of convolutions
    channel_maxima: dict[int, Array]  # of their magnitudes

    def compute_statistics(self, quantile: float = 1) -> dict[int, Statistics]:
        """Take this quantile of the samples' extremes as the range. Tensors without a finite range are left out."""
        with np.errstate(all="ignore"):
            bounds = zip(np.quantile(self.lows, 1 - quantile, axis=0), np.quantile(self.highs, quantile, axis=0))
        return {
            index: Statistics(float(low), float(high), self.channel_means.get(index))
            for index, (low, high) in enumerate(bounds)
            if np.isfinite([low, high]).all() and low <= high
        }


def calibrate_graph(
    graph: Graph, load_graph: Callable[[Graph], Model], feeds: Iterable[dict[str, Array]]
) -> Calibration:
    """Run `graph`, which this modifies, on the feeds. It reduces each tensor itself, so that none is copied out."""
    g, values = get_builder(graph), list_values(graph)
    conv_inputs = {node.get_input(0) for node in graph.nodes if node.op == "Conv" and is_quantizable(node)}
    images = {index: value for index, value in enumerate(values) if value in conv_inputs and value.shape is not None}
    g.clear_cache()
    with g.enter_subgraph() as nodes:
        outputs = [g.stack([reduce(value, keepdims=0) for value in values], 0) for reduce in (g.ReduceMin, g.ReduceMax)]
        for image in images.values():
            rows = g.Reshape(image, [0, 0, -1])  # reducing the last axis is by far the fastest
            outputs += [g.ReduceMean(rows, [2], keepdims=0), g.ReduceMax(g.Abs(rows), [2], keepdims=0)]
    graph.nodes, graph.outputs = [*graph.nodes, *nodes], outputs
    graph.output_names = [f"statistics_{index}" for index in range(len(outputs))]
    run_model, lows, highs = load_graph(graph), [], []
    mean_sums: dict[int, Array] = dict.fromkeys(images, np.zeros(()))
    maxima = mean_sums.copy()
    for feed in feeds:
        low, high, *channel_statistics = run_model(feed)
        lows.append(low)
        highs.append(high)
        for index, means, magnitudes in zip(images, channel_statistics[::2], channel_statistics[1::2]):
            if len(means):
                mean_sums[index] = mean_sums[index] + np.nan_to_num(means.mean(axis=0))
                maxima[index] = np.maximum(maxima[index], np.nan_to_num(magnitudes.max(axis=0)))
    channel_means = {index: total / len(lows) for index, total in mean_sums.items() if total.ndim}
    return Calibration(np.array(lows), np.array(highs), channel_means, {i: maxima[i] for i in channel_means})
