"""Measure the means and Hessians of layers' inputs, which GPTQ rounds their weights with."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from paddlemap.core.onnx_ir.graph import Graph, Node
from paddlemap.core.passes.precision.int8_weights import InputMoments, interleave_channel_pairs, is_matmul
from paddlemap.core.tensors.dtypes import Array
from paddlemap.measurement.calibration import create_probe_graph
from paddlemap.runtimes.models import Feed, Model

_MIN_ROWS_PER_SAMPLE, _MAX_ROWS_PER_SAMPLE = 32, 128
_BUFFERED_ROWS = 1024
_BLOCK_COLUMNS = 1152  # even, and a multiple of 3x3; time and memory then grow linearly with a layer's width
_SHRINKAGE = 0.25  # toward the diagonal, times columns / rows: few rows give spurious correlations


class MomentAccumulator:
    """Sums over a random subset of the vectors that one layer multiplies by its weight."""

    def __init__(self, node: Node) -> None:
        self._node, self._random = node, np.random.default_rng(0)
        self.vector_count = self._row_count = 0  # of all vectors, and of those in the sums
        self._buffer: list[Array] = []
        self._sums: Array = np.zeros(())
        self._products: list[Array] = []

    def add_input(self, x: Array) -> None:
        if self._node.op == "ConvTranspose" or not x.size:
            self.vector_count += x.size // max(x.shape[1] if x.ndim > 1 else 1, 1)
            return
        windows = x.reshape(-1, x.shape[-1], 1) if is_matmul(self._node) else _extract_windows(self._node, x)
        position_shape = windows.shape[: 1 if is_matmul(self._node) else x.ndim - 1]
        self.vector_count += (count := math.prod(position_shape))
        group_count = self._node.attrs.get("group", 1)
        column_count = windows.size // count // group_count
        row_count = min(max(column_count, _MIN_ROWS_PER_SAMPLE), _MAX_ROWS_PER_SAMPLE, count)
        rows = windows[np.unravel_index(self._random.choice(count, row_count, replace=False), position_shape)]
        rows = interleave_channel_pairs(rows.reshape(len(rows), group_count, rows.shape[1] // group_count, -1))
        self._buffer.append(rows.swapaxes(0, 1))
        if sum(rows.shape[1] for rows in self._buffer) >= _BUFFERED_ROWS:
            self._flush_buffer()

    def _flush_buffer(self) -> None:
        rows, self._buffer = np.ascontiguousarray(np.concatenate(self._buffer, axis=1)), []
        blocks = np.split(rows, range(_BLOCK_COLUMNS, rows.shape[2], _BLOCK_COLUMNS), axis=2)
        with np.errstate(all="ignore"):
            totals = self._products or itertools.repeat(np.float32(0))
            self._products = [total + block.mT @ block for total, block in zip(totals, blocks)]
            self._sums, self._row_count = (
                self._sums + rows.sum(axis=1, dtype=np.float64),
                self._row_count + rows.shape[1],
            )

    def compute_moments(self) -> InputMoments | None:
        """Return None if no finite input was seen."""
        if self._buffer:
            self._flush_buffer()
        if not (self._row_count and np.isfinite(self._sums).all()):
            return None
        means, hessians = self._sums / self._row_count, []
        for index, product in enumerate(self._products):
            hessian, size = product / self._row_count, product.shape[-1]
            if self._node.op == "Conv":  # its bias absorbs the mean error
                block_means = means[:, index * _BLOCK_COLUMNS :][:, :size]
                hessian = hessian - block_means[:, :, None] * block_means[:, None, :]
            hessian[:, range(size), range(size)] *= 1 + _SHRINKAGE * size / self._row_count
            hessians.append(hessian)
        return InputMoments(means, hessians)


def _extract_windows(conv: Node, x: Array) -> Array:
    """Return a view [batch, *positions, channels, *kernel]. With `auto_pad`, the border counts as SAME's."""
    rank, kernel_shape = x.ndim - 2, [conv.get_input(1).known_size(axis) for axis in range(2, x.ndim)]
    strides, dilations = (conv.attrs.get(name) or [1] * rank for name in ("strides", "dilations"))
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel_shape, dilations)]
    is_same = str(conv.attrs.get("auto_pad")).startswith("SAME")
    pads = [span // 2 for span in spans] * 2 if is_same else conv.attrs.get("pads") or [0] * 2 * rank
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:])]) if any(pads) else x
    windows = sliding_window_view(padded, spans, axis=tuple(range(2, x.ndim)))
    return np.moveaxis(windows[:, :, *(slice(None, None, step) for step in (*strides, *dilations))], 1, rank + 1)


def measure_input_moments(
    graph: Graph, layers: Sequence[Node], load_graph: Callable[[Graph], Model], feeds: Iterable[Feed]
) -> dict[Node, MomentAccumulator]:
    """Run `graph` on the feeds. `layers` are quantizable nodes outside its subgraphs."""
    accumulators = {node: MomentAccumulator(node) for node in layers}
    if not (inputs := list(dict.fromkeys(node.get_input(0) for node in layers))):
        return accumulators
    for arrays in map(load_graph(create_probe_graph(graph, [], inputs)), feeds):
        arrays_by_value = dict(zip(inputs, arrays))
        for node, accumulator in accumulators.items():
            accumulator.add_input(arrays_by_value[node.get_input(0)])
    return accumulators
