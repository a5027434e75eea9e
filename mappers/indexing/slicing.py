"""Reading and writing slices."""

from collections.abc import Sequence
from typing import NamedTuple

from paddlemap import Builder, Int, Mapper, Unsupported, Value, register
from paddlemap.core.builder.tensor_builder import END
from paddlemap.core.ops.layout_shapes import UNBOUNDED_END
from paddlemap.core.tensors import dtypes
from paddlemap.mappers.common.indices import (
    adjust_rank,
    broadcast_to_shape,
    count_elements,
    gather_slices,
    normalize_indices,
    require_length,
    scatter_slices,
)
from paddlemap.mappers.tensor.arrays import slice_array


class _AxisSlice(NamedTuple):
    axis: int
    start: Int
    end: Int
    step: Int


def _parse_slices(
    x: Value, axes: list[int], starts: list[Int], ends: list[Int], steps: Sequence[Int]
) -> list[_AxisSlice]:
    bounds = (require_length(len(axes), values, "starts, ends and steps") for values in (starts, ends, steps))
    return sorted(
        (_AxisSlice(x.normalize_axis(axis), *limits) for axis, *limits in zip(axes, *bounds)),
        key=lambda axis_slice: axis_slice.axis,
    )


def _select_int(g: Builder, condition: bool | Value, if_true: Int, if_false: Int) -> Int:
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return g.Where(condition, g.cast(if_true, dtypes.INT64), if_false)


def _convert_to_onnx_slice(
    g: Builder, x: Value, axis_slice: _AxisSlice, version: tuple[int, ...], excludes_first: bool = False
) -> _AxisSlice:
    """With a negative step, Paddle 3 slices as Python does. In older versions an end of -1 includes index 0."""
    axis, start, end, step = axis_slice
    if isinstance(step, int) and step > 0:
        return axis_slice
    size, reverse_end = g.size(x, axis), end
    if version < (3,):
        if excludes_first:
            reverse_end = _select_int(g, end < -size, 0, end)
        reverse_end = _select_int(g, end == -1 if isinstance(end, int) else g.Equal(end, -1), -END, reverse_end)
    else:
        reverse_end = _select_int(g, end >= UNBOUNDED_END, -1, end)  # ONNX Runtime would slice through index 0
        if not isinstance(start, int) or start < -1:
            reverse_end = _select_int(g, start < -size, 0, reverse_end)
    return _AxisSlice(axis, start, _select_int(g, step < 0, reverse_end, end), step)


def _apply_slices(g: Builder, x: Value, slices: Sequence[_AxisSlice]) -> Value:
    if g.opset < 10:  # Slice has no steps yet
        for axis, start, end, step in slices:
            if isinstance(step, int) and step != 1 and isinstance(size := x.dims[axis], int):
                x = g.Gather(x, g.slice(g.arange(size), [0], start, end, step), axis=axis)
            else:
                x = g.slice(x, [axis], start, end, step)
        return x
    return g.slice(x, *zip(*slices)) if slices else x


def _read_slices(g: Builder, x: Value, slices: list[_AxisSlice], dropped_axes: list[int]) -> Value:
    """An axis that is dropped is read at its start: Paddle writes x[-1] as the range from -1 to 0."""
    axes = {x.normalize_axis(axis) for axis in dropped_axes}
    if not axes <= {axis_slice.axis for axis_slice in slices}:
        raise Unsupported(f"decrease_axis {dropped_axes} names an axis that is not sliced")
    x = _apply_slices(g, x, [axis_slice for axis_slice in slices if axis_slice.axis not in axes])
    for axis_slice in reversed(slices):
        if axis_slice.axis in axes:
            x = gather_slices(g, x, g.cast(axis_slice.start, dtypes.INT64), axis_slice.axis)
    return x


@register("slice")
class Slice(Mapper):
    moves_data = True

    def opset7(
        self, g: Builder, input: Value, starts: list[Int], ends: list[Int], *, axes: list[int], decrease_axis: list[int]
    ) -> Value:
        if input.is_sequence:
            start, end = require_length(2, starts + ends, "the starts and ends of an array")
            return slice_array(g, input, start, end, is_single_item=bool(decrease_axis))
        return _read_slices(g, input, _parse_slices(input, axes, starts, ends, [1] * len(axes)), decrease_axis)


@register("strided_slice")
class StridedSlice(Mapper):
    moves_data = True
    limits = "no tensor arrays"

    def opset7(
        self,
        g: Builder,
        x: Value,
        starts: list[Int],
        ends: list[Int],
        strides: list[Int],
        *,
        axes: list[int],
        decrease_axis: list[int] | None,
    ) -> Value:
        if x.is_sequence:
            raise Unsupported("x is a tensor array, which cannot be sliced with a step")
        slices = _parse_slices(x, axes, starts, ends, strides)
        slices = [
            _convert_to_onnx_slice(g, x, axis_slice, self.program.version, excludes_first=True) for axis_slice in slices
        ]
        return _read_slices(g, x, slices, decrease_axis or [])


@register("set_value", "set_value_with_tensor")
class SetValue(Mapper):
    """x[ranges] = values."""

    moves_data = True

    def opset7(
        self,
        g: Builder,
        x: Value,
        values: Value,
        starts: list[Int],
        ends: list[Int],
        steps: list[Int],
        *,
        axes: list[int],
        decrease_axes: list[int],
        none_axes: list[int],
        shape: list[int] | None,
    ) -> Value:
        slices = _parse_slices(x, axes, starts, ends, steps or [1] * len(axes))
        dropped_axes = sorted({x.normalize_axis(axis) for axis in decrease_axes})
        slices = [
            _to_single_index(g, x, axis_slice)
            if axis_slice.axis in dropped_axes
            else _convert_to_onnx_slice(g, x, axis_slice, self.program.version)
            for axis_slice in slices
        ]
        values = g.cast(values, x.dtype)
        if shape and self.op.name == "set_value":
            values = g.reshape(values, shape)
        return _write_slices(g, x, slices, _align_values(g, values, x.rank, dropped_axes, none_axes))


def _to_single_index(g: Builder, x: Value, axis_slice: _AxisSlice) -> _AxisSlice:
    start = normalize_indices(g, g.cast(axis_slice.start, dtypes.INT64), g.size(x, axis_slice.axis))
    return _AxisSlice(axis_slice.axis, start, start + 1, 0)  # a step of 0 marks a single index


def _align_values(g: Builder, values: Value, rank: int, dropped_axes: list[int], added_axes: list[int]) -> Value:
    """The values are shaped for x[key], which lacks the dropped axes and has one for each None in the key."""
    is_added = [False] * rank
    for new_axis in sorted(added_axes):
        is_added.insert(new_axis, True)
    input_axes = iter(range(rank))
    result_axes = [is_new for is_new in is_added if is_new or next(input_axes) not in dropped_axes]
    values = adjust_rank(g, values, len(result_axes))
    return g.unsqueeze(g.squeeze(values, [axis for axis, is_new in enumerate(result_axes) if is_new]), dropped_axes)


def _write_slices(g: Builder, x: Value, slices: Sequence[_AxisSlice], values: Value) -> Value:
    if not slices:
        return broadcast_to_shape(g, values, g.sizes(x))
    (axis, start, end, step), size = slices[0], g.size(x, slices[0].axis)
    if isinstance(step, int) and step == 0:
        indices = g.vector(start)
        region = g.Gather(x, indices, axis=axis)
    else:
        region = _apply_slices(g, x, slices[:1])
        if region is x:
            return _write_slices(g, x, slices[1:], values)
        indices = g.slice(g.arange(size), [0], start, end, step)
    region = _write_slices(g, region, slices[1:], values)
    static_indices = indices.ints
    if static_indices == []:
        return x
    if (
        static_indices
        and isinstance(size, int)
        and static_indices == list(range(static_indices[0], static_indices[-1] + 1))
    ):
        return g.concat(
            [g.slice(x, [axis], 0, static_indices[0]), region, g.slice(x, [axis], static_indices[-1] + 1, size)], axis
        )
    if axis == 0 and g.opset >= 11:
        return g.ScatterND(x, indices[:, None], region)
    return scatter_slices(g, x, indices, region, axis)


@register("crop", "legacy_crop")
class Crop(Mapper):
    """A size of -1 extends to the end of the axis."""

    def opset7(self, g: Builder, x: Value, y: Value | None, shape: list[Int], offsets: list[Int]) -> Value:
        lengths = require_length(x.rank, shape if y is None else g.sizes(y), "shape")
        starts = require_length(x.rank, offsets or [0] * x.rank, "offsets")
        ends = [_select_int(g, length < 0, END, start + length) for start, length in zip(starts, lengths)]
        return g.slice(x, range(x.rank), starts, ends)


@register("flip", "reverse")
class Flip(Mapper):
    moves_data = True

    def opset7(self, g: Builder, x: Value, axis: list[int]) -> Value:
        if x.is_sequence:
            raise Unsupported("x is a tensor array, which cannot be reversed")
        return _apply_slices(
            g, x, [_AxisSlice(a, -1, -END, -1) for a in sorted({x.normalize_axis(a) for a in axis if x.rank})]
        )


@register("roll")
class Roll(Mapper):
    moves_data = True

    def opset7(self, g: Builder, x: Value, shifts: list[Int], *, axis: list[int]) -> Value:
        rolled = x if axis else g.reshape(x, [count_elements(g, x)])
        for roll_axis, shift in zip(axis or [0], require_length(len(axis) or 1, shifts, "shifts")):
            size = g.size(rolled, roll_axis)
            if not (isinstance(size, int) and isinstance(shift, int)):
                period = max(size, 1) if isinstance(size, int) else g.Max(size, 1)
                rolled = g.Gather(rolled, (g.arange(size) - shift) % period, axis=roll_axis)
            elif size:
                split_index = -shift % size
                rolled = g.concat(
                    [g.slice(rolled, [roll_axis], split_index, size), g.slice(rolled, [roll_axis], 0, split_index)],
                    roll_axis,
                )
        return rolled if axis else g.reshape(rolled, g.sizes(x))
