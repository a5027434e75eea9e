"""The `sequence_*` operators, and those that create a LoD."""

import math
from collections.abc import Callable

from paddlemap import Builder, Mapper, Unsupported, Value, Values, register
from paddlemap.core.tensors.dtypes import INT32, INT64
from paddlemap.mappers.common.indices import (
    compute_window_starts,
    count_elements,
    get_reduction_identity,
    require_length,
    require_positive,
    scatter_nd,
)
from paddlemap.mappers.common.lod import (
    Batch,
    Lod,
    Sequences,
    gather_context,
    require_lod,
    validate_lod,
    validate_offsets,
)
from paddlemap.mappers.common.operands import lookup_option
from paddlemap.mappers.tensor.padding import pad_axes


@register("lod_to_lengths")
class LodToLengths(Mapper):
    """The reader inserts this and `lengths_to_lod` around the operators that count boxes by image."""

    def opset11(self, g: Builder, x: Value, x_lod: Lod) -> Value:
        return g.cast(Sequences.from_lod(g, x, x_lod, is_nesting_allowed=True).lengths, INT32)


@register("lengths_to_lod")
class LengthsToLod(Mapper):
    def opset11(self, g: Builder, x: Value) -> Value:
        if g.nms_form == "static":
            raise Unsupported("--static-nms pads the boxes, which a LoD cannot describe; export without it")
        return Sequences.from_lengths(g, x).offsets


@register("lod_reset")
class LodReset(Mapper):
    ignores = ("append",)  # the reader keeps the outer levels

    def opset11(self, g: Builder, x: Value, y: Value | None, y_lod: Lod, *, target_lod: list[int]) -> Values:
        if y_lod:
            return (x,)
        if y is None:
            return x, [validate_offsets(g, g.const(target_lod, INT64), x)]
        return x, [validate_offsets(g, g.cast(g.flatten(y), INT64), x)]


@register("im2sequence")
class ImageToSequence(Mapper):
    """Each image becomes a sequence, with a row of [channel, height, width] for each window."""

    limits = "no input of real image sizes"
    ignores = ("out_stride",)  # it scales those sizes

    def opset11(self, g: Builder, x: Value, *, kernels: list[int], strides: list[int], paddings: list[int]) -> Values:
        require_positive("kernels and strides", *require_length(4, kernels + strides, "kernels and strides"))
        top, left, bottom, right = require_length(4, paddings, "paddings")
        batch, channels, _, _ = require_length(4, g.sizes(x), "the input's shape")
        x = pad_axes(g, x, [(0, 0), (0, 0), (top, bottom), (left, right)])
        for axis in (3, 2):
            starts = compute_window_starts(g, x, axis, kernels[axis - 2], strides[axis - 2])
            x = g.Gather(x, starts[:, None] + g.arange(kernels[axis - 2]), axis=axis)
        length = g.size(x, 2) * g.size(x, 4)
        rows = g.reshape(g.transpose(x, [0, 2, 4, 1, 3, 5]), [batch * length, channels * math.prod(kernels)])
        return rows, [g.arange(batch + 1) * length]


@register("sequence_pad")
class SequencePad(Mapper):
    def opset11(self, g: Builder, x: Value, x_lod: Lod, pad_value: Value, *, padded_length: int) -> Values:
        sequences = Sequences.from_lod(g, x, x_lod)
        value = g.as_scalar(pad_value) if pad_value.shape == (1,) else pad_value
        return sequences.pad(x, value, None if padded_length == -1 else padded_length), sequences.lengths


@register("sequence_unpad")
class SequenceUnpad(Mapper):
    def opset11(self, g: Builder, x: Value, length: Value) -> Values:
        sequences = Sequences.from_lengths(g, length)
        return sequences.unpad(x[:, :, None] if x.rank == 2 else x), [sequences.offsets]


@register("sequence_pool")
class SequencePool(Mapper):
    def opset11(self, g: Builder, x: Value, x_lod: Lod, *, pooltype: str, pad_value: float) -> Value:
        sequences = Sequences.from_lod(g, x, x_lod, is_nesting_allowed=True)
        lengths = sequences.align_lengths(x.rank)

        def reduce_rows(reduce: Callable[..., Value], identity: float) -> Value:
            def reduce_batch(batch: Batch) -> Value:
                return reduce(batch.pad(x, identity), [1], keepdims=False)[None]

            return sequences.map_batches(reduce_batch, g.sizes(x)[1:], x.dtype, None)

        def sum_rows() -> Value:
            return reduce_rows(g.ReduceSum, 0)

        poolings = {
            "AVERAGE": lambda: sum_rows() / g.cast(lengths, x.dtype),
            "FIRST": lambda: sequences.gather_steps(x, sequences.starts),
            "LAST": lambda: sequences.gather_steps(x, sequences.starts + sequences.lengths - 1),
            "MAX": lambda: reduce_rows(g.ReduceMax, get_reduction_identity("max", x.dtype)),
            "SQRT": lambda: sum_rows() / g.Sqrt(g.cast(lengths, x.dtype)),
            "SUM": sum_rows,
        }
        return g.Where(lengths > 0, lookup_option("pooltype", pooltype, poolings)(), pad_value)


@register("sequence_softmax")
class SequenceSoftmax(Mapper):
    ignores = ("data_format",)

    def opset11(self, g: Builder, x: Value, x_lod: Lod) -> Value:
        sequences = Sequences.from_lod(g, x, x_lod, is_nesting_allowed=True)
        logits = g.flatten(x)

        def normalize_batch(batch: Batch) -> Value:
            return g.swap_axes(g.Softmax(batch.pad(logits, -math.inf), axis=1), 0, 1)

        return g.reshape(sequences.map_batches(normalize_batch, [], x.dtype, sequences.row_coordinates[1]), g.sizes(x))


@register("sequence_conv")
class SequenceConvolution(Mapper):
    def opset11(
        self,
        g: Builder,
        x: Value,
        x_lod: Lod,
        padding_data: Value | None,
        filter: Value,
        *,
        context_length: int,
        context_start: int,
        padding_trainable: bool,
    ) -> Value:
        if not padding_trainable or padding_data is None:
            padding_data = g.full([1, g.size(x, 1)], 0, x.dtype)
        context = gather_context(Sequences.from_lod(g, x, x_lod), x, context_start, context_length, padding_data)
        return g.MatMul(g.Flatten(context, axis=1), filter)


@register("sequence_enumerate")
class SequenceEnumerate(Mapper):
    def opset11(self, g: Builder, x: Value, x_lod: Lod, *, win_size: int, pad_value: int) -> Value:
        return gather_context(Sequences.from_lod(g, x, x_lod), g.flatten(x), 0, win_size, g.const([pad_value], x.dtype))


@register("sequence_erase")
class SequenceErase(Mapper):
    def opset11(self, g: Builder, x: Value, x_lod: Lod, *, tokens: list[int]) -> Values:
        ids = g.flatten(x)
        is_kept = g.full_like(ids, True, "bool")
        for token in tokens:
            is_kept = is_kept & ~g.Equal(ids, token)
        rows, offsets = Sequences.from_lod(g, x, x_lod, is_nesting_allowed=True).select_rows(ids[:, None], is_kept)
        return rows, [offsets]


@register("sequence_expand")
class SequenceExpand(Mapper):
    """Repeats each sequence of x, or each row if it has no LoD, by the length of that sequence of y."""

    def opset11(self, g: Builder, x: Value, x_lod: Lod, y: Value, y_lod: Lod, *, ref_level: int) -> Values:
        levels = validate_lod(g, y, require_lod(y, y_lod))
        if not -1 <= ref_level < len(levels):
            raise Unsupported(f"ref_level is {ref_level}, but y has {len(levels)} levels of LoD")
        repeats = Sequences(g, levels[ref_level], g.size(y, 0) if levels[ref_level] is levels[-1] else None)
        if not x_lod:
            return (repeats.repeat_rows(x),)
        rows, offsets = Sequences.from_lod(g, x, x_lod).select_sequences(x, repeats.row_coordinates[0])
        return rows, [offsets]


@register("sequence_expand_as")
class SequenceExpandAs(Mapper):
    def opset11(self, g: Builder, x: Value, y: Value, y_lod: Lod) -> Value:
        return Sequences.from_lod(g, y, y_lod).repeat_rows(x)


@register("sequence_concat")
class SequenceConcat(Mapper):
    limits = "one level of LoD"

    def opset11(self, g: Builder, x: list[Value], x_lod: Lod) -> Values:
        levels = require_length(len(x), require_lod(x[0], x_lod), "the LoD levels of all inputs together")
        parts = [Sequences.from_lod(g, rows, [offsets]) for rows, offsets in zip(x, levels)]
        lengths = g.concat([part.lengths for part in parts], 0)
        order = g.flatten(g.arange(parts[0].count)[:, None] + g.arange(len(x)) * parts[0].count)
        rows, _ = Sequences.from_lengths(g, lengths).select_sequences(g.concat(x, 0), order)
        return rows, [sum(levels[1:], levels[0])]


@register("sequence_reshape")
class SequenceReshape(Mapper):
    def opset11(self, g: Builder, x: Value, x_lod: Lod, *, new_dim: int) -> Values:
        require_positive("new_dim", new_dim)
        offsets = Sequences.from_lod(g, x, x_lod).offsets
        return g.reshape(x, [-1, new_dim]), [offsets * count_elements(g, x, 1) / new_dim]


@register("sequence_reverse")
class SequenceReverse(Mapper):
    def opset11(self, g: Builder, x: Value, x_lod: Lod) -> Value:
        sequences = Sequences.from_lod(g, x, x_lod)
        last_rows = sequences.repeat_rows(sequences.starts + sequences.lengths - 1)
        return g.Gather(x, last_rows - sequences.row_coordinates[1])


@register("sequence_slice")
class SequenceSlice(Mapper):
    def opset11(self, g: Builder, x: Value, x_lod: Lod, offset: Value, length: Value) -> Values:
        slices = Sequences.from_lengths(g, length)
        starts = Sequences.from_lod(g, x, x_lod).starts + g.cast(g.flatten(offset), INT64)
        return g.Gather(x, slices.get_row_indices(starts)), [slices.offsets]


@register("sequence_scatter")
class SequenceScatter(Mapper):
    """Adds sequence `i` of the updates to row `i` of x."""

    def opset16(self, g: Builder, x: Value, ids: Value, ids_lod: Lod, updates: Value) -> Value:
        rows = Sequences.from_lod(g, ids, ids_lod).row_coordinates[0]
        return g.reshape(
            scatter_nd(g, g.Flatten(x, axis=1), [rows, g.flatten(ids)], g.flatten(updates), "add"), g.sizes(x)
        )
