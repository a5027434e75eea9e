"""The layout of sequences in the rows of a LoD tensor, and its conversion to and from a padded batch."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise

from paddlemap import Builder, Int, NeedsOpset, Unsupported, Value
from paddlemap.core.paddle_ir.lod import parse_lod_name
from paddlemap.core.tensors.dtypes import INT32, INT64, DType
from paddlemap.mappers.common.indices import align_to_axis
from paddlemap.mappers.common.windows import emit_int_max, emit_int_min

type Lod = list[Value] | None  # the offsets of each level, the outermost first

_MAX_WINDOW = 1 << 16
_MAX_PADDING_FACTOR = 4  # a group's padded batch has at most this many times the rows of all sequences
MIN_GROUP_SIZE = _MAX_PADDING_FACTOR  # so many sequences fit in one group, whatever their lengths


class Batch:
    """Sequences that are padded together. They are the `members` of a LoD level, or all of it."""

    def __init__(self, g: Builder, starts: Value, lengths: Value, members: Value | None = None) -> None:
        self.g, self.starts, self.lengths, self._members = g, starts, lengths, members
        self.count = g.size(lengths, 0)

    @cached_property
    def max_length(self) -> Value:
        return self.g.cast(self.g.ReduceMax(self.g.cast(self.lengths, INT32), keepdims=False), INT64)

    @cached_property
    def mask(self) -> Value:
        """[sequence, step]: whether the sequence has that step."""
        return self.g.arange(self.max_length) < self.lengths[:, None]

    def select_members(self, x: Value) -> Value:
        """Return this batch's rows of `x`, which has one row for each sequence of the level."""
        return x if self._members is None else self.g.Gather(x, self._members)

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


class Sequences(Batch):
    """One level of a LoD. Sequence `i` is the rows from `offsets[i]` to `offsets[i + 1]`."""

    def __init__(self, g: Builder, offsets: Value, row_count: Int | None = None, lengths: Value | None = None) -> None:
        self.offsets, self._row_count = offsets, row_count
        lengths = offsets[1:] - offsets[:-1] if lengths is None else lengths
        super().__init__(g, g.reshape(offsets[:-1], [g.size(lengths, 0)]), lengths)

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
        return cls(g, validate_lod(g, x, levels)[-1], g.size(x, 0))

    @property
    def has_equal_lengths(self) -> bool:
        """True if the offsets are known to be multiples of one length, as those of im2sequence are."""
        if (offsets := self.offsets.ints) is not None:
            return len({end - start for start, end in pairwise(offsets)}) == 1
        node = self.offsets.get_producer("Mul")
        return bool(node and node.get_input(1).shape == () and node.get_input(0).get_producer("Range"))

    @property
    def has_bounded_padding(self) -> bool:
        """True if padding all sequences to the longest is known to take memory linear in the row count."""
        return (isinstance(self.count, int) and self.count <= MIN_GROUP_SIZE) or self.has_equal_lengths

    @cached_property
    def row_coordinates(self) -> tuple[Value, Value]:
        """Each row's sequence and step. Offsets that do not cover the rows are an error at run time."""
        g = self.g
        if self.has_bounded_padding:
            coordinates = g.NonZero(self.mask)
            if self._row_count is not None:
                coordinates = g.reshape(coordinates, [2, self._row_count])
            return coordinates[0], coordinates[1]
        non_empty_indices = g.NonZero(self.lengths > 0)[0]
        first_rows = g.Gather(self.starts, non_empty_indices)
        is_first = g.ScatterElements(g.full([self.offsets[-1]], 0, INT64), first_rows, g.full_like(first_rows, 1))
        indices = g.Gather(non_empty_indices, g.CumSum(is_first, 0) - 1)
        if self._row_count is not None:
            indices = g.reshape(indices, [self._row_count])
        return indices, g.arange(g.size(indices, 0)) - g.Gather(self.starts, indices)

    def map_batches(
        self,
        compute: Callable[[Batch], Value],
        row_shape: Sequence[Int],
        dtype: DType,
        steps: Value | None,
        max_group_size: Int | None = None,
    ) -> Value:
        """Run `compute`, which returns [step, sequence, *row_shape], on groups of sequences of similar length.

        Return each row's result at its index in `steps`, or without `steps` each sequence's result at step 0.
        Padding all sequences to the longest would take memory quadratic in the row count.
        """
        g = self.g

        def flatten_steps(y: Value) -> Value:
            return g.reshape(y, [g.size(y, 0) * g.size(y, 1), *row_shape])

        if self.has_bounded_padding or "Loop" in g.avoid:
            y = compute(self)
            return y[0] if steps is None else g.Gather(flatten_steps(y), steps * self.count + self.row_coordinates[0])
        sorted_lengths, order = g.TopK(self.lengths, [self.count], axis=0)
        count, row_count = g.cast(self.count, INT64), self.offsets[-1]
        max_padded_rows = emit_int_max(g, row_count, 1) * _MAX_PADDING_FACTOR

        def run_group(_: Value, start: Value, rows: Value, locations: Value) -> list[Value | None]:
            step_count = emit_int_max(g, sorted_lengths[start], 1)
            size = max_padded_rows / step_count
            end = start + (size if max_group_size is None else emit_int_min(g, size, max_group_size))
            members = order[start:end]
            batch = Batch(g, g.Gather(self.starts, members), g.Gather(self.lengths, members), members)
            batch.max_length = emit_int_min(g, step_count, row_count)
            first_rows = g.arange(batch.count) + g.size(rows, 0)
            locations = g.concat([locations, g.stack([first_rows, g.full_like(first_rows, 0) + batch.count], 1)], 0)
            return [end < count, end, g.concat([rows, flatten_steps(compute(batch))], 0), locations]

        initial_values = [g.const(0), g.full([0, *row_shape], 0, dtype), g.full([0, 2], 0, INT64)]
        _, rows, locations = g.Loop(run_group, initial_values, condition=count > 0)
        ranks = g.ScatterElements(order, order, g.arange(self.count))
        locations = g.Gather(locations, ranks)  # each sequence's first row and its stride
        if steps is None:
            return g.Gather(rows, g.reshape(locations[:, 0], [self.count]))
        return g.Gather(rows, self.repeat_rows(locations[:, 0]) + self.repeat_rows(locations[:, 1]) * steps)

    def repeat_rows(self, x: Value) -> Value:
        """Return row `i` of `x` for each row of sequence `i`."""
        return self.g.Gather(x, self.row_coordinates[0])

    def get_row_indices(self, starts: Value) -> Value:
        """Return the indices of ranges that have these sequences' lengths and begin at `starts`."""
        return self.repeat_rows(starts) + self.row_coordinates[1]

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


def gather_context(sequences: Sequences, x: Value, start: int, length: int, padding: Value) -> Value:
    """Return [row, length, ...]: the rows from `start` steps after each row, and `padding` outside its sequence.

    `padding` is one row, or a row for each step before the sequence followed by one for each step after it.
    """
    if not 0 < length <= _MAX_WINDOW:
        raise Unsupported(f"the window has {length} steps; expected 1 to {_MAX_WINDOW}")
    g, row_count = sequences.g, sequences.g.size(x, 0)
    steps = sequences.row_coordinates[1][:, None] + (g.arange(length) + start)
    starts, lengths = (sequences.repeat_rows(part)[:, None] for part in (sequences.starts, sequences.lengths))
    padding_rows = row_count
    if padding.dims[0] != 1:
        padding_rows = g.Where(steps < 0, steps, steps - lengths) + (row_count + max(-start, 0))
    return g.Gather(g.concat([x, padding], 0), g.Where((steps >= 0) & (steps < lengths), starts + steps, padding_rows))


def require_lod(x: Value, lod: Lod) -> list[Value]:
    if not lod:
        raise Unsupported(
            f"{x} has no known LoD; declare the model's input with a lod_level, or restore the LoD with lod_reset"
        )
    return lod


def validate_lod(g: Builder, x: Value, levels: list[Value]) -> list[Value]:
    """Return the LoD of `x`. If the caller feeds an invalid level, using any level fails at run time."""
    ends = [*(g.size(offsets, 0) - 1 for offsets in levels[1:]), g.size(x, 0)]
    checks = [
        _assert_offsets(g, offsets, end, offsets.name)
        for offsets, end in zip(levels, ends)
        if offsets.node is None and not offsets.is_constant and parse_lod_name(offsets.name or "")[0]
    ]
    return [offsets + sum(checks[1:], checks[0]) for offsets in levels] if checks else levels


def validate_offsets(g: Builder, offsets: Value, x: Value) -> Value:
    """Return `offsets`, which fail at run time unless they ascend from 0 to the row count of `x`."""
    row_count = g.size(x, 0)
    if (values := offsets.ints) is not None and isinstance(row_count, int):
        if len(values) < 2 or (values[0], values[-1]) != (0, row_count) or sorted(values) != list(values):
            raise Unsupported(f"the offsets do not ascend from 0 to {row_count}")
        return offsets
    return offsets + _assert_offsets(g, offsets, row_count, "the offsets")


def _assert_offsets(g: Builder, offsets: Value, end: Int, name: str | None) -> Value:
    """Return the scalar 0. ONNX has no assertion, so a Gather is out of bounds, and the runtime names that node."""
    bounds = g.vector([0, end, 1])
    actual_bounds = g.vector([offsets[0], offsets[-1], g.cast(g.cast(g.size(offsets, 0), INT64) > 1, INT64)])
    errors = g.concat([offsets[1:] < offsets[:-1], ~g.Equal(actual_bounds, bounds)], 0)
    error_count = g.ReduceSum(g.cast(errors, INT32), keepdims=False)
    layer, g.layer = g.layer, f"{name} must ascend from 0 to the row count"
    zero = g.Gather(g.const([0]), error_count)
    g.layer = layer
    return zero
