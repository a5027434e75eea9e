"""Helpers for shapes, layout and constants that many mappers share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from paddlemap.core.builder.emitter import DTypeLike, Emitter, resolve_dtype
from paddlemap.core.errors import Unsupported
from paddlemap.core.onnx_ir.graph import Operand, Value
from paddlemap.core.ops.layout_shapes import get_elements
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.dtypes import INT64

type Int = int | Value  # an integer: a Python int, or an int64 tensor of rank 0
type Number = float | Value  # a Python number, or a tensor of rank 0
type Ints = Int | Sequence[Int]
END = 2**63 - 1


class TensorBuilder(Emitter):
    """Tensor helpers that mappers share. Static dimensions are Python ints."""

    # Dtypes

    def cast(self, x: Operand, dtype: DTypeLike) -> Value:
        """Cast `x` to `dtype`. A number becomes a constant."""
        dtype = resolve_dtype(dtype)
        if not isinstance(x, Value):
            return self.const(x, dtype)
        if dtype.kind == "c":
            raise Unsupported("ONNX runtimes have no complex tensors")
        return x if x.dtype == dtype else self.Cast(x, to=dtype)

    # Sizes

    def size(self, x: Value, axis: int) -> Int:
        """Return the dimension of `x` at `axis`: an int if it is static, else an int64 scalar."""
        dim = None if x.shape is None else x.shape[x.normalize_axis(axis)]
        return (
            dim if isinstance(dim, int) else self.Gather(self.Shape(x), axis if dim is None else x.normalize_axis(axis))
        )

    def sizes(self, x: Value) -> list[Int]:
        """Return every dimension of `x`, as `size` does."""
        return [self.size(x, axis) for axis in range(x.rank)]

    def is_size(self, x: Value) -> bool:
        """Return True if every element of `x` is known to be a valid dimension: in [0, 2**31)."""
        elements = x.elements
        return elements is not None and all(
            e is not None and (not isinstance(e, int) or 0 <= e < 2**31) for e in elements
        )

    def vector(self, parts: Ints) -> Value:
        """Flatten and concatenate ints and tensors of any rank into an int64 vector."""
        part_list = [parts] if isinstance(parts, (int, Value)) else list(parts)
        if not any(isinstance(part, Value) for part in part_list):
            return self.const(part_list, INT64)
        pieces: list[Value] = []
        for part in part_list:
            piece = self.const([part], INT64) if isinstance(part, int) else self.flatten(self.cast(part, INT64))
            if pieces and pieces[-1].is_constant and piece.is_constant:
                piece = self.const(np.concatenate([np.asarray(pieces.pop().const), np.asarray(piece.const)]))
            pieces.append(piece)
        return pieces[0] if len(pieces) == 1 else self.Concat(*pieces, axis=0)

    def unpack_vector(self, vector: Value) -> list[Int]:
        """Return the elements of an integer vector of static length."""
        if (elements := vector.ints) is not None:
            return [*elements]
        vector = self.flatten(self.cast(vector, INT64))
        gathered = (self.Gather(vector, index) for index in range(vector.known_size(0)))
        return [item if item.scalar is None else int(item.scalar) for item in gathered]

    def as_scalar(self, x: Value) -> Value:
        """Reshape a one-element tensor to rank 0."""
        return self.Reshape(x, self.vector([]))

    # Tensor creation

    def full(self, shape: Ints, value: Number, dtype: DTypeLike | None = None) -> Value:
        """Create a tensor of `shape` filled with `value`."""
        fill_value = (
            self.const(value, dtype) if not isinstance(value, Value) else self.cast(value, dtype or value.dtype)
        )
        if fill_value.scalar is not None and fill_value.dtype != dtypes.BFLOAT16:
            return self.ConstantOfShape(self.vector(shape), value=np.asarray(fill_value.const).reshape(1))
        return self.Expand(self.as_scalar(fill_value), self.vector(shape))

    def full_like(self, x: Value, value: Number, dtype: DTypeLike | None = None) -> Value:
        """Create a tensor with the shape of `x`, filled with `value`. `dtype` defaults to that of `x`."""
        return self.full(self.Shape(x), value, dtype or x.dtype)

    def arange(self, count: Int, dtype: DTypeLike = INT64) -> Value:
        """Create the vector `0, 1, ..., count - 1`."""
        return self.cast(self.Range(0, self.cast(count, INT64), 1), dtype)

    # Layout

    def reshape(self, x: Value, shape: Ints) -> Value:
        """Reshape as NumPy does: 0 is a dimension of 0, and one -1 is inferred."""
        target = self.vector(shape)
        requested_dims = get_elements(target) or ()
        static_shape = None if None in requested_dims else dimensions.get_static_shape(requested_dims)  # type: ignore[arg-type]
        if static_shape and 0 in static_shape and -1 not in static_shape:
            return self._create_empty_tensor(static_shape, x.dtype)
        # Without allowzero, ONNX Runtime replaces a computed dimension with -1, which fails for an empty batch.
        has_possible_zero = any(not isinstance(dim, int) or dim == 0 for dim in requested_dims)
        return self.Reshape(
            x, target, allowzero=1 if has_possible_zero and -1 not in requested_dims and self.opset >= 14 else None
        )

    def flatten(self, x: Value) -> Value:
        """Reshape `x` to rank 1."""
        if x.shape is not None and len(x.shape) <= 1:
            return x if x.shape else self.unsqueeze(x, [0])
        return self.Reshape(x, [-1])

    def squeeze(self, x: Value, axes: Iterable[int]) -> Value:
        """Remove the dimensions of 1 at `axes`. Without axes, return `x`."""
        return self.Squeeze(x, axis_list) if (axis_list := list(axes)) else x

    def unsqueeze(self, x: Value, axes: Iterable[int]) -> Value:
        """Insert dimensions of 1 at `axes`, which index the result."""
        return self.Unsqueeze(x, axis_list) if (axis_list := list(axes)) else x

    def transpose(self, x: Value, perm: Iterable[int]) -> Value:
        """Permute the axes of `x`: axis `i` of the result is axis `perm[i]` of `x`."""
        return self.Transpose(x, perm=list(perm))

    def swap_axes(self, x: Value, first: int, second: int) -> Value:
        """Exchange the axes `first` and `second`."""
        perm = list(range(x.rank))
        perm[first], perm[second] = perm[x.normalize_axis(second)], perm[x.normalize_axis(first)]
        return self.transpose(x, perm)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        """Move the axis `source` to the index `destination`."""
        perm = [axis for axis in range(x.rank) if axis != x.normalize_axis(source)]
        perm.insert(x.normalize_axis(destination), x.normalize_axis(source))
        return self.transpose(x, perm)

    def expand(self, x: Value, shape: Ints) -> Value:
        """Broadcast `x` against `shape`, as ONNX's Expand does."""
        return self.Expand(x, self.vector(shape))

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        """Concatenate `parts` along an existing `axis`."""
        return self.Concat(*parts, axis=axis)

    def stack(self, parts: Sequence[Value], axis: int) -> Value:
        """Stack `parts` along a new `axis`."""
        return self.concat([self.unsqueeze(part, [axis]) for part in parts], axis)

    def split(self, x: Value, lengths: int | Sequence[Int], axis: int) -> list[Value]:
        """Split `x` along `axis` into parts of `lengths`, or into that many equal parts if it is an int."""
        count = lengths if isinstance(lengths, int) else len(lengths)
        if count == 1:
            return [x]
        if isinstance(lengths, int):
            if x.shape and isinstance(size := x.shape[x.normalize_axis(axis)], int):
                return self.split(x, [size // count] * count, axis)
            return self.Split(x, axis=axis, num_outputs=count if self.opset >= 18 else None, outputs=count)
        return self.Split(x, self.vector(lengths), axis=axis, outputs=count)

    def slice(self, x: Value, axes: Sequence[int], starts: Ints, ends: Ints, steps: Ints | None = None) -> Value:
        """Slice `x` along `axes`, as ONNX's Slice does."""
        if not axes:
            return x
        strides = None if steps is None else self.vector(steps)
        return self.Slice(x, self.vector(starts), self.vector(ends), list(axes), strides)

    def get_item(self, x: Value, key: tuple[Any, ...]) -> Value:
        """Implement `x[key]` for ints, rank-0 values, slices, None and `...`."""
        indexed_rank = sum(part is not None and part is not ... for part in key)
        parts = [p for part in key for p in ([slice(None)] * (x.rank - indexed_rank) if part is ... else [part])]
        by_axis = list(enumerate(part for part in parts if part is not None))
        slices = [(axis, *_get_slice_bounds(part)) for axis, part in by_axis if isinstance(part, slice)]
        if slices := [axis_slice for axis_slice in slices if axis_slice[1:] != (0, END, 1)]:
            x = self.slice(x, *zip(*slices))
        for axis, part in reversed(by_axis):
            if not isinstance(part, slice):
                x = self.Gather(x, part, axis=axis)
        retained_parts = [part for part in parts if part is None or isinstance(part, slice)]
        return self.unsqueeze(x, [axis for axis, part in enumerate(retained_parts) if part is None])

    # Arithmetic that ONNX rounds differently from Python

    def floor_divide(self, a: Value, b: Value) -> Value:
        """Return `a // b`, rounded toward negative infinity as in Python."""
        if dtypes.is_float(a.dtype):
            return self.Floor(a / b)
        truncated = a / b
        if a.dtype.kind == "u" or (self.is_size(a) and self.is_size(b)):
            return truncated
        remainder = a - truncated * b
        return truncated - self.cast(
            remainder < 0 if self.is_size(b) else self.Sign(remainder) * self.Sign(b) < 0, a.dtype
        )

    def remainder(self, a: Value, b: Value) -> Value:
        """Return `a % b` with the sign of the divisor, as in Python."""
        if not dtypes.is_float(a.dtype):
            return self.Mod(a, b)
        remainder = self.Mod(a, b, fmod=1)
        return self.Where(self.Sign(remainder) * self.Sign(b) < 0, remainder + b, remainder)

    # Operators with a custom signature

    def TopK(
        self, x: Value, k: Ints, *, axis: int | None = None, largest: int | None = None, sorted: int | None = None
    ) -> list[Value]:
        """Return the `k` largest (or smallest) elements along `axis`, and their indices."""
        return self.emit("TopK", [x, self.vector(k)], {"axis": axis, "largest": largest, "sorted": sorted})


def _get_slice_bounds(axis_slice: slice) -> tuple[Int, Int, Int]:
    step = 1 if axis_slice.step is None else axis_slice.step
    is_reversed = isinstance(step, int) and step < 0
    start = (-1 if is_reversed else 0) if axis_slice.start is None else axis_slice.start
    return start, (-END if is_reversed else END) if axis_slice.stop is None else axis_slice.stop, step
