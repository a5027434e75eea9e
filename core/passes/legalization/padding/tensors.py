"""Padded tensors, and the upper bounds of the integers that give their lengths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.builder.tensor_builder import Int
from paddlemap.core.errors import Unsupported
from paddlemap.core.onnx_ir.graph import Value
from paddlemap.core.tensors.dtypes import BOOL, FLOAT32, INT32, INT64

# Non-decreasing in non-negative operands: in all of them, or in the first while the others are constant.
_MONOTONE_OPS = ("Abs", "Add", "Concat", "Max", "Min", "Mul")
_MONOTONE_UNARY_OPS = ("Cast", "Gather", "Identity", "ReduceSum", "Reshape", "Slice", "Squeeze", "Unsqueeze")
_MAX_EXACT_FLOAT = 2**24


class Padded(NamedTuple):
    """A `value` of static shape. Along each axis in `lengths`, only that many leading elements are defined."""

    value: Value
    lengths: dict[int, Value]

    def get_size(self, axis: int) -> Int:
        """Return the dimension without the padding."""
        return self.lengths[axis] if axis in self.lengths else self.value.known_size(axis)


def trace_element(value: Value, index: int = 0) -> Value:
    """Return the one-element integer tensor of which element `index` of the scalar or vector `value` is a copy."""
    node = value.get_producer("Cast", "Concat", "Gather", "Reshape", "Squeeze", "Unsqueeze")
    if node is None or node.get_input(0).rank > 1 or node.get_input(0).dtype not in (INT32, INT64):
        return value
    if node.op == "Concat":
        for part in node.operands:
            if index < part.known_size(0):
                return trace_element(part, index)
            index -= part.known_size(0)
    if node.op == "Gather":
        if not (indices := node.get_input(1).ints):
            return value
        index = indices[index] % node.get_input(0).known_size(0)
    source = trace_element(node.get_input(0), index)
    return source if source.shape in ((), (1,)) and value.dtype in (INT32, INT64) else value


class PaddingBuilder:
    """Operations on padded tensors that several operators share."""

    def __init__(self, g: Builder) -> None:
        self.g = g
        self._bounds: dict[Value, Value | None] = {}

    def create_padded_tensor(self, value: Value, sizes: dict[int, Int]) -> Padded:
        """Return `value` with the given `sizes` by axis. A constant size crops its axis."""
        lengths = {}
        for axis, size in sizes.items():
            size = self.g.cast(size, INT64)
            if size.scalar is not None:
                value = self.resize_axis(value, axis, int(size.scalar))
                continue
            bound = self.find_bound(size)
            if bound is None or (bound.scalar or 0) > value.known_size(axis):
                self._bounds[size] = self.g.const(value.known_size(axis))
            lengths[axis] = size
        return Padded(value, lengths)

    def get_bound(self, size: Int) -> int:
        """Return an upper bound of `size`, which is at least 1 unless `size` is constant."""
        if isinstance(size, int):
            return size
        if (bound := self.find_bound(size)) is None or bound.scalar is None:
            raise Unsupported("a dimension depends on the data and has no upper bound")
        return max(int(bound.scalar), int(not size.is_constant))

    def find_bound(self, value: Value) -> Value | None:
        """Return a constant `bound` with 0 <= value <= bound, if there is one."""
        if value not in self._bounds:
            bound = self._compute_bound(value)
            self._bounds[value] = bound if bound is not None and bound.is_constant else None
        return self._bounds[value]

    def _compute_bound(self, value: Value) -> Value | None:
        g = self.g
        if value.const is not None:
            return value if (value.const >= 0).all() else None
        if value.dtype == BOOL:
            return g.const(np.ones([value.known_size(axis) for axis in range(value.rank)], bool))
        if (node := value.get_producer("Where", *_MONOTONE_OPS, *_MONOTONE_UNARY_OPS)) is None:
            return None
        count = 1 if node.op in _MONOTONE_UNARY_OPS else len(node.inputs)
        bounds = [self.find_bound(operand) for operand in node.operands[:count]]
        if None in bounds:
            return None
        if node.op == "Where":
            return g.expand(g.emit("Max", bounds[1:])[0], g.sizes(value))
        return g.emit(node.op, [*bounds, *node.inputs[count:]], node.attrs)[0]

    def clamp_indices(self, x: Value, high: Int) -> Value:
        """Limit the integers `x` to the range from 0 to `high`, or to 0 if `high` is negative."""
        return self.g.Max(self.g.Min(x, self.g.cast(high, x.dtype)), 0)

    def resize_axis(self, x: Value, axis: int, size: int) -> Value:
        """Crop `axis` to `size`, or extend it with zeros."""
        g, shape = self.g, self.g.sizes(x)
        if size <= x.known_size(axis):
            return g.slice(x, [axis], [0], [size])
        shape[axis] = size - x.known_size(axis)
        return g.concat([x, g.full(shape, 0, x.dtype)], axis)

    def fill_padding(self, x: Padded, axes: Sequence[int], fill_value: float | Value) -> Value:
        """Return the value of `x` with `fill_value` in the padding of `axes`."""
        g, value = self.g, x.value
        for axis in sorted(x.lengths.keys() & axes):
            is_defined = g.unsqueeze(g.arange(value.known_size(axis)) < x.lengths[axis], range(1, value.rank - axis))
            value = g.Where(is_defined, value, fill_value)
        return value

    def find_true_indices(self, mask: Value, max_count: int) -> Padded:
        """Return the indices of the true elements of the vector `mask`, which are at most `max_count`."""
        g, size, flags = self.g, mask.known_size(0), self.g.cast(mask, FLOAT32)
        if size > _MAX_EXACT_FLOAT:
            raise Unsupported(f"a mask has {size} elements; the limit is {_MAX_EXACT_FLOAT}")
        keys = flags * (size - g.arange(size, FLOAT32))
        indices = g.flatten(g.TopK(keys[None], min(size, max_count), axis=1)[1])
        return self.create_padded_tensor(indices, {0: g.cast(g.ReduceSum(flags, keepdims=False), INT64)})
