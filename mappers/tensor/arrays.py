"""Tensor arrays and the selection between branches. `if` and `while` themselves are lowered by the core."""

from paddlemap import Builder, DType, Int, Mapper, Unsupported, Value, Values, register
from paddlemap.core.builder.simplification import get_static_items
from paddlemap.core.paddle_ir.program import flatten_ports
from paddlemap.core.tensors import dtypes

_MAX_SELECT_INPUTS = 16  # each nests one more If; Paddle itself writes two


@register("select_input")
class SelectInput(Mapper):
    limits = f"up to {_MAX_SELECT_INPUTS} inputs"

    def opset7(self, g: Builder, x: list[Value], mask: Int) -> Value:
        if len(x) > _MAX_SELECT_INPUTS:
            raise Unsupported(f"x has {len(x)} inputs; the limit is {_MAX_SELECT_INPUTS}")

        def select_from(first: int) -> Value:
            if first == len(x) - 1:
                return x[first]
            selected: Value = g.If(
                g.Equal(g.cast(mask, dtypes.INT64), first), lambda: [x[first]], lambda: [select_from(first + 1)]
            )[0]
            return selected

        return select_from(0)


@register("create_array")
class CreateArray(Mapper):
    def opset11(self, g: Builder, *, dtype: DType | None) -> Value:
        return g.SequenceEmpty(dtype=dtype or flatten_ports(self.op.results)[0].dtype or dtypes.FLOAT32)


@register("array_length")
class ArrayLength(Mapper):
    def opset11(self, g: Builder, x: Value) -> Value:
        return g.vector(g.SequenceLength(x))


@register("array_write")
class ArrayWrite(Mapper):
    """An index past the end leaves a gap, whose items Paddle cannot read. Here they are copies of x."""

    def opset11(self, g: Builder, array: Value, x: Value, i: Int) -> Value:
        length, index = g.SequenceLength(array), g.cast(i, dtypes.INT64)
        if index is length:
            return g.SequenceInsert(array, x)
        if isinstance(i, int) and (items := get_static_items(array)) is not None and len(items) < i < 256:
            return g.SequenceConstruct(*items, *[x] * (i + 1 - len(items)))

        def fill_gap() -> list[Value]:
            return g.Loop(lambda _, items: [None, g.SequenceInsert(items, x)], [array], count=index - length + 1)

        written: Value = g.If(
            index < length,
            lambda: [g.SequenceErase(g.SequenceInsert(array, x, index), index + 1)],
            lambda: g.If(index > length, fill_gap, lambda: [g.SequenceInsert(array, x)]),
        )[0]
        return written


@register("array_read")
class ArrayRead(Mapper):
    def opset11(self, g: Builder, array: Value, i: Int) -> Value:
        return g.SequenceAt(array, i)


@register("array_pop")
class ArrayPop(Mapper):
    def opset11(self, g: Builder, array: Value, *, index: int) -> Values:
        return g.SequenceErase(array, index), g.SequenceAt(array, index)


def slice_array(g: Builder, array: Value, start: Int, end: Int, is_single_item: bool) -> Value:
    if is_single_item:
        return g.SequenceAt(array, start)
    empty = g.SequenceEmpty(dtype=array.dtype)
    indices = g.slice(g.arange(g.SequenceLength(array)), [0], start, end)
    if (static_indices := indices.ints) is not None:
        return (
            g.SequenceConstruct(*(g.SequenceAt(array, index) for index in static_indices)) if static_indices else empty
        )

    def append_item(i: Value, items: Value) -> list[Value | None]:
        return [None, g.SequenceInsert(items, g.SequenceAt(array, indices[i]))]

    sliced_array: Value = g.Loop(append_item, [empty], count=g.size(indices, 0))[0]
    return sliced_array


@register("slice_array", "slice_array_dense")
class SliceArray(Mapper):
    def opset11(self, g: Builder, input: Value, starts: Int, ends: Int = 0) -> Value:
        return slice_array(g, input, starts, ends, is_single_item=self.op.name == "slice_array_dense")


@register("array_to_tensor")
class ArrayToTensor(Mapper):
    """The second result holds each tensor's size along the axis."""

    def opset11(self, g: Builder, x: Value, *, axis: int, use_stack: bool) -> Values:
        if get_static_items(x) == []:
            raise Unsupported("the array is empty")
        concatenated = g.ConcatFromSequence(x, axis=axis, new_axis=use_stack)
        if not self.op.is_used(1):
            return (concatenated,)

        def get_item_size(i: Value) -> list[Value | None]:
            return [None, g.cast(g.size(g.SequenceAt(x, i), axis), dtypes.INT32)]

        return concatenated, g.Loop(get_item_size, [], count=g.SequenceLength(x))[0]
