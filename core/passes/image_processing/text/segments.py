"""Ragged arrays, stored as a flat vector with the index of each element's segment."""

from __future__ import annotations

from typing import Literal

from paddlemap.core.builder.builder import Builder
from paddlemap.core.builder.tensor_builder import Int
from paddlemap.core.onnx_ir.graph import Value
from paddlemap.core.tensors.dtypes import INT64

REQUIRED_OPSET = 18  # of ScatterElements' reductions min and max
_IDENTITIES = {"add": 0, "min": 1 << 30, "max": -(1 << 30)}


def count_flags(g: Builder, flags: Value) -> Value:
    """Return the number of true `flags` up to and including each index."""
    return g.CumSum(g.cast(flags, INT64), 0)


def find_indices(g: Builder, flags: Value) -> Value:
    return g.squeeze(g.NonZero(flags), [0])


def reduce_segments(
    g: Builder, values: Value, segment_ids: Value, segment_count: Int, reduction: Literal["add", "min", "max"]
) -> Value:
    """Reduce the elements of each segment. `segment_ids` need not be sorted."""
    initial = g.full([segment_count], _IDENTITIES[reduction], values.dtype)
    return g.ScatterElements(initial, segment_ids, values, reduction=reduction)


def expand_segments(g: Builder, lengths: Value) -> tuple[Value, Value]:
    """Return the segment index, and the offset in that segment, of each element. `lengths` are positive."""
    starts = g.CumSum(lengths, 0, exclusive=1)
    element_count = starts[-1] + lengths[-1]
    segment_ids = g.CumSum(reduce_segments(g, g.full_like(starts, 1), starts, element_count, "add"), 0) - 1
    return segment_ids, g.arange(element_count) - g.Gather(starts, segment_ids)


def rotate_vector(g: Builder, vector: Value, shift: int) -> Value:
    """Return `numpy.roll(vector, shift)`."""
    rotated = g.concat([vector[-shift:], vector[:-shift]], 0)
    rotated.shape = vector.shape
    return rotated


def sort_indices(g: Builder, keys: Value) -> Value:
    """Return the indices that sort the vector `keys` in ascending order. ONNX specifies a stable sort."""
    return g.TopK(keys, [g.size(keys, 0)], largest=0)[1]
