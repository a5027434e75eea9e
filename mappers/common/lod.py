"""The layout of sequences in the rows of a LoD tensor, and its conversion to and from a padded batch."""

from functools import cached_property
from itertools import pairwise

from paddlemap import Builder, Int, NeedsOpset, Unsupported, Value
from paddlemap.core.tensors.dtypes import INT32, INT64
from paddlemap.mappers.common.indices import align_to_axis
from paddlemap.mappers.common.windows import emit_int_max, emit_int_min

type Lod = list[Value] | None  # the offsets of each level, the outermost first


class Sequences:
    """One level of a LoD. Sequence `i` is the rows from `offsets[i]` to `offsets[i + 1]`."""

    def __init__(self, g: Builder, offsets: Value, row_count: Int | None = None, lengths: Value | None = None) -> None:
        self.g, self.offsets, self._row_count = g, offsets, row_count
        self.lengths = offsets[1:] - offsets[:-1] if lengths is None else lengths
        self.count = g.size(self.lengths, 0)
        self.starts = g.reshape(offsets[:-1], [self.count])

    @classmethod
    def from_lengths(cls, g: Builder, lengths: Value) -> "Sequences":
        lengths = g.cast(g.flatten(lengths), INT64)
        return cls(g, g.CumSum(g.concat([g.const([0]), lengths], 0), 0), lengths=lengths)

    @classmethod
    def from_lod(cls, g: Builder, x: Value, lod: Lod, is_nesting_allowed: bool = False) -> "Sequences":
        """Return the innermost level of the LoD of `x`."""
        levels = require_lod(x, lod)
        if len(levels) > 1 and not is_nesting_allowed:
            raise Unsupported(f"{x} has {len(levels)} levels of LoD; expected 1")
        if g.opset < 11:
            raise NeedsOpset(11, "a LoD tensor")
        return cls(g, levels[-1], g.size(x, 0))

    @property
    def has_equal_lengths(self) -> bool:
        """True if the offsets are known to be multiples of one length, as those of im2sequence are."""
        if (offsets := self.offsets.ints) is not None:
            return len({end - start for start, end in pairwise(offsets)}) == 1
        node = self.offsets.get_producer("Mul")
        return bool(node and node.get_input(1).shape == () and node.get_input(0).get_producer("Range"))

    @cached_property
    def max_length(self) -> Value:
        return self.g.cast(self.g.ReduceMax(self.g.cast(self.lengths, INT32), keepdims=False), INT64)

    @cached_property
    def mask(self) -> Value:
        """[sequence, step]: whether the sequence has that step."""
        return self.g.arange(self.max_length) < self.lengths[:, None]

    @cached_property
    def row_coordinates(self) -> tuple[Value, Value]:
        """Each row's sequence and step. Offsets that do not cover the rows are an error at run time."""
        coordinates = self.g.NonZero(self.mask)
        if self._row_count is not None:
            coordinates = self.g.reshape(coordinates, [2, self._row_count])
        return coordinates[0], coordinates[1]

    def repeat_rows(self, x: Value) -> Value:
        """Return row `i` of `x` for each row of sequence `i`."""
        return self.g.Gather(x, self.row_coordinates[0])

    def get_row_indices(self, starts: Value) -> Value:
        """Return the indices of ranges that have these sequences' lengths and begin at `starts`."""
        return self.repeat_rows(starts) + self.row_coordinates[1]

    def gather_steps(self, x: Value, rows: Value) -> Value:
        """Gather `rows` of `x`. An index out of range selects an arbitrary row."""
        return self.g.Gather(x, emit_int_max(self.g, emit_int_min(self.g, rows, self.g.size(x, 0) - 1), 0))

    def pad(self, x: Value, value: float | Value | None = None, length: Int | None = None) -> Value:
        """Return `x` as [sequence, step, ...]. Without `value` the padding is arbitrary."""
        steps = self.g.arange(self.max_length if length is None else length)
        padded = self.gather_steps(x, self.starts[:, None] + steps)
        if value is None:
            return padded
        return self.g.Where(self.g.unsqueeze(steps < self.lengths[:, None], range(2, padded.rank)), padded, value)

    def unpad(self, padded: Value) -> Value:
        """Return the rows of a batch of [sequence, step, ...]."""
        return self.g.GatherND(padded, self.g.stack(self.row_coordinates, 1))

    def align_lengths(self, rank: int) -> Value:
        return align_to_axis(self.g, self.lengths, 0, rank)

    def select_rows(self, x: Value, is_kept: Value) -> tuple[Value, Value]:
        """Return the rows of `x` at which the vector `is_kept` is true, and their offsets."""
        kept_counts = Sequences.from_lengths(self.g, is_kept).offsets
        return self.g.Gather(x, self.g.NonZero(is_kept)[0]), self.g.Gather(kept_counts, self.offsets)

    def select_sequences(self, x: Value, indices: Value) -> tuple[Value, Value]:
        """Return the rows of the sequences at `indices`, and their offsets."""
        selected = Sequences.from_lengths(self.g, self.g.Gather(self.lengths, indices))
        return self.g.Gather(x, selected.get_row_indices(self.g.Gather(self.starts, indices))), selected.offsets


def require_lod(x: Value, lod: Lod) -> list[Value]:
    if not lod:
        raise Unsupported(
            f"{x} has no known LoD; declare the model's input with a lod_level, or restore the LoD with lod_reset"
        )
    return lod
