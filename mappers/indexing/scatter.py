"""Scatter operators: writing at the indices that a tensor holds."""

from paddlemap import Builder, Mapper, Number, Unsupported, Value, register
from paddlemap.core.tensors import dtypes
from paddlemap.mappers.common.indices import (
    SMALL_INDICES_LIMIT,
    broadcast_to_shape,
    check_index_shape,
    get_reduction_identity,
    normalize_indices,
    scatter_elements,
    scatter_nd,
    scatter_slices,
    split_coordinates,
)
from paddlemap.mappers.common.operands import lookup_option
from paddlemap.mappers.math.reduction import reduce_sum_exact

_REDUCTIONS = {
    "assign": "none", "add": "add", "mean": "add", "mul": "mul", "multiply": "mul", "amax": "max", "amin": "min",
}  # fmt: skip


@register("scatter")
class Scatter(Mapper):
    """Without `overwrite`, the rows are replaced by the sums of their updates."""

    def opset9(self, g: Builder, x: Value, index: Value, updates: Value, *, overwrite: bool) -> Value:
        index = normalize_indices(g, g.flatten(index), g.size(x, 0)) if g.opset < 11 else g.flatten(index)
        updates = g.unsqueeze(updates, range(x.rank - updates.rank))[: g.size(index, 0)]
        if overwrite:
            return scatter_slices(g, x, index, updates)
        return scatter_slices(g, scatter_slices(g, x, index, g.full_like(updates, 0)), index, updates, reduction="add")


@register("scatter_nd_add")
class ScatterNdAdd(Mapper):
    def opset16(self, g: Builder, x: Value, index: Value, updates: Value) -> Value:
        if indices := split_coordinates(x, index):
            return scatter_nd(g, x, indices, updates, "add")
        return x + (reduce_sum_exact(g, updates, range(index.rank - 1)) if index.rank > 1 else updates)


@register("index_add")
class IndexAdd(Mapper):
    def opset16(self, g: Builder, x: Value, index: Value, add_value: Value, *, axis: int) -> Value:
        return scatter_slices(g, x, g.flatten(index), add_value, x.normalize_axis(axis), "add")


@register("index_fill")
class IndexFill(Mapper):
    def opset9(self, g: Builder, x: Value, index: Value, value: Number, *, dim: int) -> Value:
        axis = x.normalize_axis(dim)
        index, sizes = normalize_indices(g, g.flatten(index), g.size(x, axis)), g.sizes(x)
        sizes[axis] = g.size(index, 0)
        return scatter_slices(g, x, index, g.full(sizes, g.as_scalar(g.cast(value, x.dtype)), x.dtype), axis)


@register("masked_scatter")
class MaskedScatter(Mapper):
    """The true elements of `mask` take consecutive elements of `value`."""

    def opset11(self, g: Builder, x: Value, mask: Value, value: Value) -> Value:
        mask = g.expand(g.cast(mask, dtypes.BOOL), g.Shape(x))
        indices = g.CumSum(g.cast(g.flatten(mask), dtypes.INT64), 0, exclusive=1)
        # The false elements after the last true one may index one past the end of `value`.
        elements = g.concat([g.flatten(g.cast(value, x.dtype)), g.full([1], 0, x.dtype)], 0)
        return g.Where(mask, g.reshape(g.Gather(elements, indices), g.sizes(mask)), x)


@register("index_put")
class IndexPut(Mapper):
    """x[*indices] = value, where a mask is equivalent to the indices of its true elements."""

    moves_data = True

    def opset9(self, g: Builder, x: Value, indices: list[Value], value: Value, *, accumulate: bool) -> Value:
        value, first_index = g.cast(value, x.dtype), indices[0]
        is_single_mask = len(indices) == 1 and first_index.dtype == dtypes.BOOL
        if is_single_mask and all(dim == 1 for dim in value.dims[: max(value.rank - x.rank + first_index.rank, 0)]):
            value = g.squeeze(value, range(value.rank - x.rank + first_index.rank))
            return g.Where(
                g.unsqueeze(first_index, range(first_index.rank, x.rank)), x + value if accumulate else value, x
            )
        axis_indices: list[Value] = []
        for index in indices:
            is_mask = index.dtype == dtypes.BOOL
            axis_indices += [g.NonZero(index)[axis] for axis in range(index.rank)] if is_mask else [index]
        if not 0 < len(axis_indices) <= x.rank:
            raise Unsupported(f"{x} cannot take {len(axis_indices)} indices")
        return scatter_nd(g, x, axis_indices, value, "add" if accumulate else "none")


@register("put_along_axis")
class PutAlongAxis(Mapper):
    limits = SMALL_INDICES_LIMIT

    def opset9(
        self, g: Builder, arr: Value, indices: Value, values: Value, *, axis: int, reduce: str, include_self: bool
    ) -> Value:
        reduction, shape = lookup_option("reduce", reduce, _REDUCTIONS), g.sizes(indices)
        indices = normalize_indices(g, indices, g.size(arr, axis)) if g.opset < 11 else indices
        check_index_shape(indices, [arr, values], axis, self.program.version)
        if values.rank == indices.rank:  # Paddle reads the leading slice that has the shape of the indices
            values = g.slice(values, range(values.rank), [0] * values.rank, shape)
        values = broadcast_to_shape(g, g.cast(values, arr.dtype), shape)
        if reduction != "none" and not include_self:
            arr = scatter_elements(
                g, arr, indices, g.full_like(values, get_reduction_identity(reduction, arr.dtype)), axis
            )
        result = scatter_elements(g, arr, indices, values, axis, reduction)
        if reduce != "mean":
            return result
        counts = scatter_elements(g, g.full_like(arr, int(include_self)), indices, g.full_like(values, 1), axis, "add")
        counts = g.Max(counts, 1)
        rounds_down = dtypes.is_integer(arr.dtype) and self.program.version >= (3,)
        return result // counts if rounds_down else result / counts
