"""Concatenating and splitting tensors."""

from itertools import accumulate, pairwise

from paddlemap import Builder, Int, Mapper, Unsupported, Value, register
from paddlemap.core.builder.tensor_builder import END
from paddlemap.core.tensors import dtypes
from paddlemap.mappers.common.indices import fold_around_axis, unfold_around_axis


@register("concat")
class Concat(Mapper):
    """Paddle skips an empty input, even if its other dimensions or its rank do not match."""

    ignores = ("num", "sections")  # in Paddle 2, the gradient of a split keeps its attributes
    moves_data = True

    def opset7(self, g: Builder, x: list[Value], axis: Int) -> Value:
        if isinstance(axis, Value):
            if x[0].is_sequence or any(part.rank != x[0].rank or 0 in part.dims for part in x):
                raise Unsupported("with an axis that is computed at run time, x must be non-empty tensors of one rank")
            folded, offsets = zip(*(fold_around_axis(g, part, axis) for part in x))
            return unfold_around_axis(g, g.concat(folded, 1), x[0], offsets[0])
        if x[0].is_sequence:
            return g.ConcatFromSequence(x[0], axis=axis)
        rank = max(len(part.shape or ()) for part in x)
        parts = [
            part
            for part in x
            if 0 not in (dims := part.shape or ()) or (len(dims) == rank and dims[part.normalize_axis(axis)])
        ] or x
        # A value of rank 0 had rank 1 in the Paddle versions that saved old files.
        return g.concat([g.flatten(part) if part.shape == () else part for part in parts], axis)


@register("stack")
class Stack(Mapper):
    moves_data = True

    def opset7(self, g: Builder, x: list[Value], *, axis: int) -> Value:
        if x[0].is_sequence:
            return g.ConcatFromSequence(x[0], axis=axis, new_axis=1)
        if {part.shape for part in x} == {(), (1,)}:
            x = [g.flatten(part) for part in x]
        return g.stack(x, axis)


@register("split")
class Split(Mapper):
    """One section may be -1, and its length is then inferred."""

    moves_data = True

    def opset7(self, g: Builder, x: Value, sections: list[Int], axis: Int) -> list[Value]:
        if isinstance(axis, Value):
            folded, offsets = fold_around_axis(g, x, axis)
            return [unfold_around_axis(g, part, x, offsets) for part in self.opset7(g, folded, sections, 1)]
        inferred_length = g.size(x, axis) - sum(sections) - 1
        has_inferred_length = any(isinstance(length, int) and length == -1 for length in sections)

        def resolve_length(length: Int) -> Int:
            if isinstance(length, int):
                return inferred_length if length == -1 else length
            return length if has_inferred_length or g.is_size(length) else g.Where(length < 0, inferred_length, length)

        lengths = [resolve_length(length) for length in sections]
        if g.opset >= 13 or g.vector(lengths).is_constant:
            return g.split(x, lengths, axis)
        bounds: list[Int] = [0, *accumulate(lengths[:-1]), END]
        return [g.slice(x, [axis], start, end) for start, end in pairwise(bounds)]


@register("split_with_num")
class SplitEqually(Mapper):
    moves_data = True

    def opset7(self, g: Builder, x: Value, axis: Int, *, num: int) -> list[Value]:
        if not isinstance(results := self.op.results[0], list) or not 0 < num == len(results):
            raise Unsupported(f"num is {num}, which is not the number of its results")
        if isinstance(axis, Value):
            folded, offsets = fold_around_axis(g, x, axis)
            return [unfold_around_axis(g, part, x, offsets) for part in g.split(folded, num, 1)]
        return g.split(x, num, axis)


@register("unbind", "unstack")
class Unstack(Mapper):
    moves_data = True
    ignores = ("num",)

    def opset7(self, g: Builder, x: Value | None, input: Value | None, *, axis: int) -> list[Value]:
        operand, results = input if x is None else x, self.op.results[0]
        if operand is None or not isinstance(results, list) or not results:
            raise Unsupported("the operator has no input or no results")
        return [g.squeeze(part, [axis]) for part in g.split(operand, [1] * len(results), axis)]


@register("partial_concat", "partial_sum")
class Partial(Mapper):
    """Joins or adds the same columns of several matrices."""

    def opset7(self, g: Builder, x: list[Value], *, start_index: int, length: int) -> Value:
        end = END if length < 0 or start_index < 0 <= start_index + length else start_index + length
        parts = [part[:, start_index:end] for part in x]
        return g.concat(parts, 1) if self.op.name == "partial_concat" else sum(parts[1:], parts[0])


@register("multiplex")
class Multiplex(Mapper):
    """Row i comes from the tensor that index[i] names."""

    def opset7(self, g: Builder, inputs: list[Value], index: Value) -> Value:
        input_indices = g.cast(g.flatten(index), dtypes.INT64)
        return g.Gather(g.concat(inputs, 0), input_indices * g.size(inputs[0], 0) + g.arange(g.size(input_indices, 0)))
