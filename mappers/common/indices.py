"""Gather and scatter helpers for the mappers that index."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from paddlemap import Builder, Int, NeedsOpset, Unsupported, Value
from paddlemap.core.tensors import dtypes

T = TypeVar("T")
SMALL_INDICES_LIMIT = (
    "before 3.3, Paddle computes wrong offsets if indices are smaller than the tensor on other axes: "
    "rejected if the dimensions are static, and otherwise computed as in 3.3"
)


def require_length[T](count: int, values: Sequence[T], name: str) -> list[T]:
    if len(values) != count:
        raise Unsupported(f"{name} should have {count} entries, not {len(values)}")
    return list(values)


def require_positive(name: str, *numbers: int) -> None:
    if any(number < 1 for number in numbers):
        raise Unsupported(f"{name} should be positive, not {', '.join(map(str, numbers))}")


def count_elements(g: Builder, x: Value, start: int = 0, stop: int | None = None) -> Int:
    """Return the product of the dimensions from axis `start` to axis `stop`."""
    count: Int = 1
    for axis in range(x.rank)[start:stop]:
        count = count * g.size(x, axis)
    return count


def normalize_indices(g: Builder, index: Value, size: Int) -> Value:
    """Add `size` to negative indices."""
    index = g.cast(index, dtypes.INT64)
    if g.is_size(index):
        return index
    signed = index if g.opset >= 9 else g.cast(index, dtypes.FLOAT32)  # Less takes integers from opset 9 on
    return index + g.cast(signed < 0, dtypes.INT64) * size


def gather_slices(g: Builder, x: Value, index: Value, axis: int) -> Value:
    """Emit a Gather. Before opset 11 it accepts no negative indices, so they are normalized."""
    return g.Gather(x, index if g.opset >= 11 else normalize_indices(g, index, g.size(x, axis)), axis=axis)


def fold_around_axis(g: Builder, x: Value, axis: Value) -> tuple[Value, Value]:
    """Reshape `x` to [before, axis, after] for a run-time `axis`. Also return each axis's offset from `axis`."""
    shape, offsets = g.Shape(x), g.arange(x.rank) - axis % x.rank
    before, after = (g.ReduceProd(g.Where(side, shape, 1)) for side in (offsets < 0, offsets > 0))
    return g.reshape(x, [before, g.Gather(shape, axis % x.rank), after]), offsets


def unfold_around_axis(g: Builder, folded: Value, x: Value, offsets: Value, keeps_axis: bool = True) -> Value:
    """Undoes `fold_around_axis` of x, for a result whose middle axis may have another size."""
    if keeps_axis:
        return g.reshape(folded, g.Where(g.Equal(offsets, 0), g.size(folded, 1), g.Shape(x)))
    return g.reshape(folded, g.Gather(g.Shape(x), g.arange(x.rank - 1) + g.cast(offsets[:-1] >= 0, dtypes.INT64)))


def align_to_axis(g: Builder, vector: Value, axis: int, rank: int) -> Value:
    """Unsqueeze `vector` so that it broadcasts along `axis` of a tensor of rank `rank`."""
    return g.unsqueeze(vector, range(1, rank - axis))


def compute_window_starts(g: Builder, x: Value, axis: int, length: int, step: int) -> Value:
    """Return the start index of each window that fits within `axis`."""
    return g.arange((g.size(x, axis) + (step - length)) // step) * step


def shift_along_axis(g: Builder, x: Value, axis: int, distance: Int = 1) -> Value:
    """Return the element `distance` before each element, with the index clamped to 0."""
    return g.Gather(x, g.Max(g.arange(g.size(x, axis)) - distance, 0), axis=axis)


def adjust_rank(g: Builder, value: Value, rank: int) -> Value:
    """Add or remove leading axes of size 1 until `value` has rank `rank`."""
    if value.shape is not None:
        return g.unsqueeze(g.squeeze(value, range(value.rank - rank)), range(rank - value.rank))
    padded = g.vector([*[1] * rank, g.Shape(value)])
    return g.reshape(value, g.Gather(padded, g.size(padded, 0) + g.const(list(range(-rank, 0)))))


def broadcast_to_shape(g: Builder, value: Value, shape: Sequence[Int]) -> Value:
    """Broadcast `value` to `shape`. Paddle allows extra leading axes of size 1."""
    is_rank_in_range = value.shape is not None and value.rank <= len(shape)
    return g.expand(value if is_rank_in_range else adjust_rank(g, value, len(shape)), shape)


def scatter_elements(g: Builder, x: Value, index: Value, updates: Value, axis: int, reduction: str = "none") -> Value:
    if reduction == "none":
        return g.ScatterElements(x, index, updates, axis=axis)
    if reduction in ("max", "min") and g.opset < 18:
        raise NeedsOpset(18, f"scattering with {reduction}")
    # ONNX Runtime does not reduce 16-bit floats.
    compute_dtype = dtypes.FLOAT32 if dtypes.is_float(x.dtype) and x.dtype.itemsize < 4 else x.dtype
    reduced = g.ScatterElements(
        g.cast(x, compute_dtype), index, g.cast(updates, compute_dtype), axis=axis, reduction=reduction
    )
    return g.cast(reduced, x.dtype)


def scatter_slices(g: Builder, x: Value, index: Value, updates: Value, axis: int = 0, reduction: str = "none") -> Value:
    """Write slices at a vector of indices, which may contain duplicates.

    ScatterND needs fewer nodes, but ONNX Runtime's threads race on duplicate indices.
    """
    expanded_index = g.expand(align_to_axis(g, g.cast(index, dtypes.INT64), axis, x.rank), g.Shape(updates))
    return scatter_elements(g, x, expanded_index, updates, axis, reduction)


def split_coordinates(x: Value, index: Value) -> list[Value]:
    """Split the last axis of `index` into one index tensor for each leading axis of `x`."""
    if (depth := index.known_size(-1)) > x.rank:
        raise Unsupported(f"the index {index} has more coordinates than {x} has axes")
    return [index[..., axis] for axis in range(depth)]


def ravel_indices(g: Builder, x: Value, indices: Sequence[Value]) -> Value:
    """Convert indices along the leading axes of `x` to one index into these axes flattened."""
    flat_index = normalize_indices(g, indices[0], g.size(x, 0))
    for axis, index in enumerate(indices[1:], 1):
        flat_index = flat_index * g.size(x, axis) + normalize_indices(g, index, g.size(x, axis))
    return flat_index


def scatter_nd(g: Builder, x: Value, indices: Sequence[Value], value: Value, reduction: str = "none") -> Value:
    """`x[*indices] = value`, with everything broadcast."""
    flat_index, trailing_dims = ravel_indices(g, x, indices), g.sizes(x)[len(indices) :]
    updates = g.reshape(
        broadcast_to_shape(g, value, [*g.sizes(flat_index), *trailing_dims]),
        [count_elements(g, flat_index), *trailing_dims],
    )
    rows = g.reshape(x, [count_elements(g, x, 0, len(indices)), *trailing_dims])
    return g.reshape(scatter_slices(g, rows, g.flatten(flat_index), updates, 0, reduction), g.sizes(x))


def check_index_shape(indices: Value, tensors: Sequence[Value], axis: int, version: tuple[int, ...]) -> None:
    """Before 3.3, Paddle merges the axes on each side of `axis`, so smaller `indices` address the wrong elements."""
    for tensor in tensors if version < (3, 3) else ():
        for other_axis, (a, b) in enumerate(zip(indices.dims, tensor.dims)):
            is_merged = other_axis not in (0, indices.normalize_axis(axis), indices.normalize_axis(axis) + 1)
            if is_merged and isinstance(a, int) and isinstance(b, int) and a != b:
                raise Unsupported(
                    f"Paddle < 3.3 misplaces indices {indices} in {tensor}; save the model with Paddle 3.3"
                )


def get_reduction_identity(reduction: str, dtype: dtypes.DType) -> float:
    """Return the identity element of `reduction`."""
    if reduction in ("add", "mul"):
        return int(reduction == "mul")
    if dtypes.is_float(dtype):
        return -math.inf if reduction == "max" else math.inf
    return int(np.iinfo(dtype).min if reduction == "max" else np.iinfo(dtype).max)
