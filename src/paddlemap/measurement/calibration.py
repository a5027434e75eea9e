"""Measure the range of every activation."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from paddlemap.core.builder.builder import get_builder
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.passes.infrastructure.choices import create_tensor_keys
from paddlemap.core.passes.precision.int8_weights import is_quantizable
from paddlemap.core.passes.precision.quantization import Statistics
from paddlemap.core.tensors.dtypes import FLOAT32, Array
from paddlemap.runtimes.models import Model


class Calibration(NamedTuple):
    """Tensors are identified by `create_tensor_keys`."""

    keys: list[str]
    lows: Array  # [samples, tensors]
    highs: Array
    channel_means: dict[str, Array]  # of the inputs of convolutions
    channel_maxima: dict[str, Array]  # of their magnitudes

    def compute_statistics(self, quantile: float = 1) -> dict[str, Statistics]:
        """Take this quantile of the samples' extremes as the range. Tensors without a finite range are left out."""
        with np.errstate(all="ignore"):
            bounds = zip(np.quantile(self.lows, 1 - quantile, axis=0), np.quantile(self.highs, quantile, axis=0))
        return {
            key: Statistics(float(low), float(high), self.channel_means.get(key))
            for key, (low, high) in zip(self.keys, bounds)
            if np.isfinite([low, high]).all() and low <= high
        }


def calibrate_graph(
    graph: Graph, load_graph: Callable[[Graph], Model], feeds: Iterable[dict[str, Array]]
) -> Calibration:
    """Run `graph`, which this modifies, on the feeds. It reduces each tensor itself, so that none is copied out."""
    g, keys = get_builder(graph), create_tensor_keys(graph)
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    values = [value for value in values if value.dtype == FLOAT32 and not value.is_sequence]
    conv_inputs = {node.get_input(0) for node in graph.nodes if node.op == "Conv" and is_quantizable(node)}
    images = {keys[value]: value for value in values if value in conv_inputs and value.shape is not None}
    g.clear_cache()
    with g.enter_subgraph() as nodes:
        outputs = [g.stack([reduce(value, keepdims=0) for value in values], 0) for reduce in (g.ReduceMin, g.ReduceMax)]
        for image in images.values():
            rows = g.Reshape(image, [0, 0, -1])  # reducing the last axis is by far the fastest
            outputs += [g.ReduceMean(rows, [2], keepdims=0), g.ReduceMax(g.Abs(rows), [2], keepdims=0)]
    graph.nodes, graph.outputs = [*graph.nodes, *nodes], outputs
    graph.output_names = [f"statistics_{index}" for index in range(len(outputs))]
    run_model, lows, highs = load_graph(graph), [], []
    mean_sums: dict[str, Array] = dict.fromkeys(images, np.zeros(()))
    maxima = mean_sums.copy()
    for feed in feeds:
        low, high, *channel_statistics = run_model(feed)
        lows.append(low)
        highs.append(high)
        for key, means, magnitudes in zip(images, channel_statistics[::2], channel_statistics[1::2]):
            if len(means):
                mean_sums[key] = mean_sums[key] + np.nan_to_num(means.mean(axis=0))
                maxima[key] = np.maximum(maxima[key], np.nan_to_num(magnitudes.max(axis=0)))
    channel_means = {key: total / len(lows) for key, total in mean_sums.items() if total.ndim}
    return Calibration(
        [keys[value] for value in values],
        np.array(lows),
        np.array(highs),
        channel_means,
        {key: maxima[key] for key in channel_means},
    )
