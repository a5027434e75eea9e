"""The operators around the `while` of a DynamicRNN, whose batch shrinks as its sequences end.

A rank table is [2, sequence]: the indices of the sequences, the longest first, and their lengths.
"""

from paddlemap import Builder, Int, Mapper, Value, Values, register
from paddlemap.core.tensors.dtypes import INT64
from paddlemap.mappers.common.lod import Lod, Sequences
from paddlemap.mappers.detection.selection import select_top, sort_ascending


def _count_batch_sizes(g: Builder, rank_table: Value) -> Value:
    """Return the number of sequences that have each step."""
    # With the ascending lengths as offsets, the sequence index of row `i` counts the lengths of at most `i`.
    intervals = Sequences(g, g.concat([g.const([0]), rank_table[1][::-1]], 0))
    return intervals.count - intervals.row_coordinates[0]


@register("lod_rank_table")
class LodRankTable(Mapper):
    limits = "one level of LoD"

    def opset11(self, g: Builder, x: Value, x_lod: Lod) -> Value:
        lengths, indices = select_top(g, Sequences.from_lod(g, x, x_lod).lengths, -1)
        return g.stack([indices, lengths], 0)


@register("max_sequence_len")
class MaxSequenceLength(Mapper):
    def opset11(self, g: Builder, rank_table: Value) -> Value:
        return g.vector(rank_table[1, 0])


@register("lod_tensor_to_array")
class LodTensorToArray(Mapper):
    """Item `i` of the array holds step `i` of the sequences, in the order of the rank table."""

    def opset11(self, g: Builder, x: Value, x_lod: Lod, rank_table: Value) -> Value:
        batch_sizes = _count_batch_sizes(g, rank_table)
        steps, ranks = Sequences.from_lengths(g, batch_sizes).row_coordinates
        starts = g.Gather(Sequences.from_lod(g, x, x_lod).starts, rank_table[0])
        return g.SplitToSequence(g.Gather(x, g.Gather(starts, ranks) + steps), batch_sizes)


@register("array_to_lod_tensor")
class ArrayToLodTensor(Mapper):
    def opset11(self, g: Builder, x: Value, rank_table: Value) -> Values:
        ranks = sort_ascending(g, rank_table[0])[1]
        sequences = Sequences.from_lengths(g, g.Gather(rank_table[1], ranks))
        step_starts = Sequences.from_lengths(g, _count_batch_sizes(g, rank_table)).starts
        rows = g.Gather(step_starts, sequences.row_coordinates[1]) + sequences.repeat_rows(ranks)
        return g.Gather(g.ConcatFromSequence(x, axis=0), rows), [sequences.offsets]


@register("reorder_lod_tensor_by_rank")
class ReorderByRank(Mapper):
    def opset11(self, g: Builder, x: Value, x_lod: Lod, rank_table: Value) -> Values:
        if not x_lod:
            return (g.Gather(x, rank_table[0]),)
        rows, offsets = Sequences.from_lod(g, x, x_lod).select_sequences(x, rank_table[0])
        return rows, [offsets]


@register("shrink_rnn_memory")
class ShrinkMemory(Mapper):
    """Keeps the rows, or the sequences, of the batch items that have step `i`."""

    def opset11(self, g: Builder, x: Value, x_lod: Lod, rank_table: Value, i: Int) -> Values:
        count = g.ReduceSum(g.cast(rank_table[1] > i, INT64), keepdims=False)
        if not x_lod:
            return (x[:count],)
        offsets = Sequences.from_lod(g, x, x_lod).offsets
        return x[: offsets[count]], [offsets[: count + 1]]
