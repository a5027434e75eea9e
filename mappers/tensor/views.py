"""Diagonals, windows and other strided views."""

from collections.abc import Sequence

from paddlemap import Builder, DType, Int, Mapper, Unsupported, Value, register
from paddlemap.core.tensors import dtypes
from paddlemap.mappers.common.indices import (
    align_to_axis,
    broadcast_to_shape,
    compute_window_starts,
    count_elements,
    normalize_indices,
    require_length,
    require_positive,
    scatter_nd,
    scatter_slices,
)
from paddlemap.mappers.linear_algebra.diagonals import compute_diagonal_indices, extract_diagonal


@register("diagonal")
class Diagonal(Mapper):
    moves_data = True

    def opset7(self, g: Builder, x: Value, *, offset: int, axis1: int, axis2: int) -> Value:
        return extract_diagonal(g, x, offset, axis1, axis2)


@register("fill_diagonal_tensor")
class FillDiagonalTensor(Mapper):
    moves_data = True

    def opset9(self, g: Builder, x: Value, y: Value, *, offset: int, dim1: int, dim2: int) -> Value:
        merged, perm, indices = compute_diagonal_indices(g, x, offset, dim1, dim2)
        values = broadcast_to_shape(g, y, [*g.sizes(merged)[:-1], g.size(indices, 0)])
        filled = g.reshape(
            scatter_slices(g, merged, indices, values, merged.rank - 1), [g.size(x, axis) for axis in perm]
        )
        return g.transpose(filled, map(perm.index, range(x.rank)))


@register("fill_diagonal")
class FillDiagonal(Mapper):
    """With `wrap`, the diagonal of a tall matrix starts again after a gap of one row."""

    def opset9(self, g: Builder, x: Value, *, value: float, offset: int, wrap: bool) -> Value:
        width, stride = g.size(x, 1), sum(count_elements(g, x, axis + 1) for axis in range(x.rank))
        origin = g.arange(count_elements(g, x)) - offset
        column = origin % width + offset
        is_filled = (origin >= 0) & g.Equal(origin % stride, 0) & (column >= 0) & (column < width)
        if not wrap:
            is_filled = is_filled & (origin < width * width)
        return g.Where(g.reshape(is_filled, g.sizes(x)), g.const(value, x.dtype), x)


def _compute_strided_indices(
    g: Builder, x: Value, dims: Sequence[int], strides: Sequence[int], byte_offset: int
) -> Value:
    indices = g.const(byte_offset // x.dtype.itemsize)
    for axis, (size, stride) in enumerate(zip(dims, require_length(len(dims), strides, "the strides"))):
        indices = indices + align_to_axis(g, g.arange(size) * stride, axis, len(dims))
    return indices


@register("as_strided")
class AsStrided(Mapper):
    limits = "the strides apply to the input as a contiguous tensor"

    def opset7(self, g: Builder, input: Value, *, dims: list[int], stride: list[int], offset: int) -> Value:
        return g.Gather(g.flatten(input), _compute_strided_indices(g, input, dims, stride, offset))


@register("view_shape")
class ViewShape(Mapper):
    moves_data = True

    def opset7(self, g: Builder, input: Value, *, dims: list[int]) -> Value:
        return g.Reshape(input, g.vector(dims))


@register("view_slice")
class ViewSlice(Mapper):
    moves_data = True

    def opset7(self, g: Builder, input: Value, *, begin_idx: int, end_idx: int) -> Value:
        return input[begin_idx:end_idx]


@register("view_dtype")
class ViewDtype(Mapper):
    limits = "only between integers of one width"

    def opset7(self, g: Builder, input: Value, *, dtype: DType) -> Value:
        are_integers = dtypes.is_integer(dtype) and dtypes.is_integer(input.dtype)
        if dtype != input.dtype and not (are_integers and dtype.itemsize == input.dtype.itemsize):
            raise Unsupported(f"cannot reinterpret the bits of {input.dtype} as {dtype}")
        return g.cast(input, dtype)


@register("tensor_unfold")
class TensorUnfold(Mapper):
    moves_data = True

    def opset7(self, g: Builder, input: Value, *, axis: int, size: int, step: int) -> Value:
        require_positive("step", step)
        starts = compute_window_starts(g, input, axis, size, step)
        return g.move_axis(
            g.Gather(input, starts[:, None] + g.arange(size), axis=axis), input.normalize_axis(axis) + 1, -1
        )


def _add_index_offsets(
    g: Builder, x: Value, index: list[Value], view_indices: Value, index_dims: list[int], byte_strides: list[int]
) -> Value:
    """`index_dims` holds the sizes of the indexed axes, -1, the shape of each index, and perhaps -1 and more."""
    if index_dims[len(index) : len(index) + 1] != [-1] or len(byte_strides) < len(index):
        raise Unsupported(f"index_dims {index_dims} does not describe {len(index)} indices")
    trailing_dims = [*index_dims[len(index) + 1 :], -1]
    shape: Sequence[Int] = trailing_dims[: trailing_dims.index(-1)]
    for indices, size, stride in zip(index, index_dims, byte_strides):
        view_indices = view_indices + g.reshape(normalize_indices(g, indices, size), shape) * (
            stride // x.dtype.itemsize
        )
    return view_indices


@register("index_elementwise_get")
class IndexElementwiseGet(Mapper):
    ignores = ("accumulate", "is_combined")

    def opset7(
        self,
        g: Builder,
        x: Value,
        index: list[Value],
        *,
        input_dims: list[int],
        input_strides: list[int],
        index_dims: list[int],
        index_stride: list[int],
        slice_offset: int,
    ) -> Value:
        view_indices = _compute_strided_indices(g, x, input_dims, input_strides, slice_offset)
        return g.Gather(g.flatten(x), _add_index_offsets(g, x, index, view_indices, index_dims, index_stride))


@register("index_elementwise_put", "index_elementwise_put_with_tensor")
class IndexElementwisePut(Mapper):
    def opset9(
        self,
        g: Builder,
        x: Value,
        index: list[Value],
        value: Value,
        *,
        input_dims: list[int],
        input_strides: list[int],
        index_dims: list[int],
        index_strides: list[int],
        slice_offset: int,
    ) -> Value:
        view_indices = _compute_strided_indices(g, x, input_dims, input_strides, slice_offset)
        indices = _add_index_offsets(g, x, index, view_indices, index_dims, index_strides)
        return g.reshape(scatter_nd(g, g.flatten(x), [indices], g.cast(value, x.dtype)), g.sizes(x))
