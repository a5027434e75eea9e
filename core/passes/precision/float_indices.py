"""Compute the indices of TopK, ArgMax and ArgMin in float32 from the values, so that no int64 is consumed."""

from __future__ import annotations

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.errors import PaddlemapError
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.analysis.integer_ranges import INDEX_PRODUCERS
from paddlemap.core.tensors.dtypes import FLOAT32

FLOAT_INDICES = "indices in float32"  # the doc string of their producer
FLOAT32_MAX_INTEGER = 2**24
_MIN_OPSET = 11  # of CumSum, and of Equal on floats


def compute_float_indices(g: Builder, node: Node) -> Value:
    """Emit the float32 indices of a node that is already in the graph."""
    x = node.get_input(0)
    axis = node.attrs.get("axis", INDEX_PRODUCERS[node.op])
    size = x.shape[axis] if x.shape else None
    message = f"The indices of {node.op}{f' in {node.layer}' if node.layer else ''} cannot be float32"
    if not isinstance(size, int):
        raise PaddlemapError(
            f"{message}: the size of axis {axis} of its input, {x}, is not known at export. "
            "Fix it with --input-shape; if it depends on the data, cut before it with --outputs or use int32."
        )
    if size > FLOAT32_MAX_INTEGER:
        raise PaddlemapError(f"{message}: its axis has {size} elements, more than 2**24. Use --index-dtype int32.")
    if g.opset < _MIN_OPSET:
        raise PaddlemapError(f"{message} at opset {g.opset}. Use --opset {_MIN_OPSET} or higher.")
    indices = (_compute_top_k_indices if node.op == "TopK" else _compute_extremum_index)(
        g, node, x.normalize_axis(axis)
    )
    if indices.node is not None:
        indices.node.doc = FLOAT_INDICES
    return indices


def _compute_top_k_indices(g: Builder, node: Node, axis: int) -> Value:
    """Ties are ordered by index, so the n-th equal output value comes from the n-th match in x.

    Its index is the number of elements before which fewer than n matches occur. A NaN has n = 0, so index 0.
    """
    x, values = node.get_input(0), node.output
    value_column = g.unsqueeze(values, [axis + 1])
    order = g.reshape(g.arange(g.size(values, axis), FLOAT32), [-1, *(1,) * (x.rank - axis - 1)])
    is_not_later = g.cast(g.unsqueeze(order, [0]) <= g.unsqueeze(order, [1]), FLOAT32)
    occurrence = g.ReduceSum(
        g.cast(g.Equal(value_column, g.unsqueeze(values, [axis])), FLOAT32) * is_not_later, [axis + 1]
    )
    match_count = g.CumSum(
        g.cast(g.Equal(value_column, g.unsqueeze(x, [axis])), FLOAT32), axis=g.const(np.int32(axis + 1))
    )
    return g.ReduceSum(g.cast(match_count < occurrence, FLOAT32), [axis + 1], keepdims=False)


def _compute_extremum_index(g: Builder, node: Node, axis: int) -> Value:
    """Take the largest index that matches the extremum, counted from the end unless `select_last_index` is set."""
    x = node.get_input(0)
    last_index = x.known_size(axis) - 1
    indices = np.arange(last_index + 1, dtype=FLOAT32).reshape(-1, *(1,) * (x.rank - axis - 1))
    matches = g.cast(g.Equal(x, (g.ReduceMax if node.op == "ArgMax" else g.ReduceMin)(x, [axis])), FLOAT32)
    keepdims = node.attrs.get("keepdims", 1)
    if node.attrs.get("select_last_index"):
        return g.ReduceMax(matches * indices, [axis], keepdims=keepdims)
    return last_index - g.ReduceMax(matches * (last_index - indices), [axis], keepdims=keepdims)
