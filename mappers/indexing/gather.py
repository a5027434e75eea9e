"""Gather operators: reading at the indices that a tensor holds."""

from paddlemap import Builder, DType, Int, Mapper, Value, register
from paddlemap.core.tensors import dtypes
from paddlemap.mappers.common.indices import (
    SMALL_INDICES_LIMIT,
    check_index_shape,
    count_elements,
    fold_around_axis,
    gather_slices,
    ravel_indices,
    require_positive,
    split_coordinates,
    unfold_around_axis,
)


@register("gather")
class Gather(Mapper):
    """An index of shape [n, 1] counts as a vector."""

    moves_data = True
    ignores = ("overwrite",)

    def opset7(self, g: Builder, x: Value, index: Value, axis: Int) -> Value:
        index = g.squeeze(index, [1]) if index.rank == 2 else index
        if isinstance(axis, int):
            return gather_slices(g, x, index, axis)
        folded, offsets = fold_around_axis(g, x, axis)
        return unfold_around_axis(g, gather_slices(g, folded, g.flatten(index), 1), x, offsets, index.rank > 0)


@register("index_select", "index_select_strided")
class IndexSelect(Mapper):
    moves_data = True

    def opset7(self, g: Builder, x: Value, index: Value, *, axis: int) -> Value:
        return gather_slices(g, x, g.flatten(index) if self.op.name == "index_select" else index, axis)


@register("gather_nd")
class GatherNd(Mapper):
    moves_data = True

    def opset7(self, g: Builder, x: Value, index: Value) -> Value:
        if index.dims[-1:] == (0,):
            return g.expand(x, [*g.sizes(index)[:-1], *g.sizes(x)])
        if g.opset >= 11:
            index = g.cast(index, dtypes.INT64)
            is_scalar = g.opset < 13 and index.shape == (x.rank,)  # ONNX infers no type for that result
            return g.squeeze(g.GatherND(x, index[None]), [0]) if is_scalar else g.GatherND(x, index)
        indices = split_coordinates(x, index)
        rows = g.reshape(x, [count_elements(g, x, 0, len(indices)), *g.sizes(x)[len(indices) :]])
        return g.Gather(rows, ravel_indices(g, x, indices))


@register("take_along_axis")
class TakeAlongAxis(Mapper):
    limits = SMALL_INDICES_LIMIT

    def opset11(self, g: Builder, arr: Value, indices: Value, *, axis: int) -> Value:
        check_index_shape(indices, [arr], axis, self.program.version)
        return g.GatherElements(arr, indices, axis=axis)


@register("index_sample")
class IndexSample(Mapper):
    moves_data = True

    def opset11(self, g: Builder, x: Value, index: Value) -> Value:
        return g.GatherElements(x, index, axis=1)


@register("nonzero", "restrict_nonzero")
class NonZero(Mapper):
    ignores = ("total_true_num",)  # a hint of the number of true elements

    def opset9(self, g: Builder, condition: Value) -> Value:
        indices = g.NonZero(g.cast(condition if condition.rank else g.flatten(condition), dtypes.BOOL))
        return g.as_index(g.transpose(indices[: condition.rank], [1, 0]))


@register("masked_select")
class MaskedSelect(Mapper):
    moves_data = True

    def opset9(self, g: Builder, x: Value, mask: Value) -> Value:
        x = g.expand(x, g.Shape(mask))
        return g.Gather(g.flatten(x), g.NonZero(g.flatten(g.expand(mask, g.Shape(x))))[0])


@register("embedding", "embedding_with_scaled_gradient")
class Embedding(Mapper):
    ignores = (
        *("sparse", "is_sparse", "is_distributed", "remote_prefetch", "grad_inplace", "trainer_id", "slot"),
        *("entry", "entry_config", "table_class", "table_names", "epmap", "height_sections"),
    )

    def opset7(self, g: Builder, x: Value, weight: Value, *, padding_idx: int = -1) -> Value:
        ids = x if x.dtype in (dtypes.INT32, dtypes.INT64) else g.cast(x, dtypes.INT64)
        rows = g.Gather(weight, ids)
        if padding_idx == -1:
            return rows
        is_padding = g.unsqueeze(g.Equal(ids, padding_idx), [-1])
        return g.Where(is_padding, 0, rows) if g.opset >= 9 else rows * g.cast(~is_padding, rows.dtype)


@register("legacy_embedding")
class LegacyEmbedding(Embedding):
    """The ids end in an axis of size 1."""

    def opset7(self, g: Builder, x: Value, weight: Value, *, padding_idx: int = -1) -> Value:
        return super().opset7(g, g.squeeze(x, [-1]), weight, padding_idx=padding_idx)


def _encode_one_hot(g: Builder, column: Value, count: Int, dtype: DType | None) -> Value:
    return g.cast(g.Equal(g.cast(column, dtypes.INT64), g.arange(count)), dtype or dtypes.FLOAT32)


@register("one_hot")
class OneHot(Mapper):
    """A class out of range gives a row of zeros."""

    ignores = ("allow_out_of_range",)

    def opset7(self, g: Builder, x: Value, num_classes: Int, *, dtype: DType | None) -> Value:
        return _encode_one_hot(g, g.unsqueeze(x, [-1]), num_classes, dtype)


@register("legacy_one_hot")
class LegacyOneHot(Mapper):
    ignores = ("allow_out_of_range",)

    def opset7(self, g: Builder, x: Value, depth_tensor: Int | None, *, depth: int = -1, dtype: DType | None) -> Value:
        return _encode_one_hot(g, x, depth if depth_tensor is None else depth_tensor, dtype)


@register("sequence_mask")
class SequenceMask(Mapper):
    def opset9(self, g: Builder, x: Value, max_len: Int, *, out_dtype: DType) -> Value:
        if isinstance(max_len, int) and max_len < 0:
            max_len = g.cast(g.ReduceMax(x, keepdims=0), dtypes.INT64)
        return g.cast(g.arange(max_len, x.dtype) < g.unsqueeze(x, [-1]), out_dtype)


@register("shard_index")
class ShardIndex(Mapper):
    def opset9(
        self, g: Builder, input: Value, *, index_num: int, nshards: int, shard_id: int, ignore_value: int
    ) -> Value:
        require_positive("index_num and nshards", index_num, nshards)
        size = -(-index_num // nshards)
        return g.Where(g.Equal(input / size, shard_id), input - shard_id * size, ignore_value)
