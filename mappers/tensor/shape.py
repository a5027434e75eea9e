"""Reading and changing shapes."""

import math
from collections.abc import Sequence

from paddlemap import Builder, Int, Mapper, Unsupported, Value, register
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.dimensions import Dim
from paddlemap.mappers.common.indices import count_elements, require_length, require_positive
from paddlemap.mappers.common.operands import Tensor
from paddlemap.mappers.common.ranks import DYNAMIC_RANK_LIMIT, get_first_operand, squeeze_conditionally
from paddlemap.mappers.math.complex_numbers import get_real_part

_MAX_RANK = 9  # Paddle's


def _get_shape_length(shape: Value) -> int:
    """The length of a vector of sizes."""
    if (rank := shape.known_size(0)) > _MAX_RANK:
        raise Unsupported(f"the result has {rank} axes, and Paddle allows {_MAX_RANK}")
    return rank


@register("shape", "shape64")
class Shape(Mapper):
    def opset7(self, g: Builder, input: Tensor) -> Value:
        return g.cast(g.Shape(get_real_part(input)), dtypes.INT32 if self.op.name == "shape" else dtypes.INT64)


@register("numel")
class Numel(Mapper):
    def opset7(self, g: Builder, x: Tensor) -> Value:
        return g.Size(get_real_part(x))


@register("shape_broadcast")
class ShapeBroadcast(Mapper):
    def opset7(self, g: Builder, x: Value, y: Value) -> Value:
        rank = max(_get_shape_length(x), _get_shape_length(y))
        a, b = (g.vector([*[1] * (rank - shape.known_size(0)), shape]) for shape in (x, y))
        return g.cast(g.Where(g.Equal(a, 1), b, a), x.dtype)


@register("reshape", "legacy_reshape")
class Reshape(Mapper):
    """As in ONNX, 0 keeps the input's size. Since Paddle 3, it is a size of 0 if the input is empty."""

    moves_data = True

    def opset7(self, g: Builder, x: Value, shape: Value) -> Value:
        target = g.vector(shape)
        target_dims = target.elements
        if x.shape is None or target_dims is None or None in target_dims:
            return g.Reshape(x, target)
        if 0 in target_dims and 0 in x.shape and self.program.version >= (3,) and -1 not in target_dims:
            return g.reshape(x, target)
        if self.program.version >= (3,) and (explicit_dims := _infer_beside_copied_dims(g, x, target_dims)):
            return g.reshape(x, explicit_dims)
        if 0 in target_dims and -1 not in target_dims and not all(isinstance(dim, int) for dim in target_dims):
            # ONNX Runtime would replace the computed dimension with -1, which fails for an empty batch.
            return g.reshape(x, [g.size(x, axis) if dim == 0 else target[axis] for axis, dim in enumerate(target_dims)])
        if 0 in target_dims or -1 in target_dims:
            return g.Reshape(x, target)
        return g.reshape(x, target)


def _infer_beside_copied_dims(g: Builder, x: Value, target_dims: Sequence[Dim | None]) -> list[Int] | None:
    """Compute the -1 without the copied dimensions, as Paddle 3 does. ONNX cannot infer it for an empty batch."""
    copied_axes = [axis for axis, dim in enumerate(target_dims[: x.rank]) if dim in (0, x.dims[axis])]
    sizes = [dim for axis, dim in enumerate(target_dims) if axis not in copied_axes and isinstance(dim, int) and dim]
    if len(sizes) + len(copied_axes) < len(target_dims) or [size for size in sizes if size < 0] != [-1]:
        return None
    if all(isinstance(x.dims[axis], int) for axis in copied_axes):
        return None
    element_count = math.prod([g.size(x, axis) for axis in range(x.rank) if axis not in copied_axes])
    divisor = -math.prod(sizes)
    return [
        g.size(x, axis)
        if axis in copied_axes
        else dim
        if isinstance(dim, int) and dim != -1
        else element_count // divisor
        for axis, dim in enumerate(target_dims)
    ]


@register("flatten")
class Flatten(Mapper):
    moves_data = True

    def opset7(self, g: Builder, x: Value, *, start_axis: int, stop_axis: int) -> Value:
        if not x.rank:
            return g.flatten(x)
        start, stop, input_dims = x.normalize_axis(start_axis), x.normalize_axis(stop_axis) + 1, g.sizes(x)
        if start >= stop:
            raise Unsupported(f"start_axis {start_axis} is after stop_axis {stop_axis}")
        if (start, stop) == (1, x.rank) and x.rank > 2:
            return g.Flatten(x, axis=1)
        return g.reshape(x, [*input_dims[:start], count_elements(g, x, start, stop), *input_dims[stop:]])


@register("flatten2")
class FlattenToMatrix(Mapper):
    def opset7(self, g: Builder, x: Value, *, axis: int) -> Value:
        return g.Flatten(x, axis=axis)


@register("transpose", "trans_layout")
class Transpose(Mapper):
    moves_data = True
    ignores = ("data_format",)

    def opset7(self, g: Builder, x: Value, *, perm: list[int]) -> Value:
        return g.transpose(x, [axis + len(perm) if axis < 0 else axis for axis in perm])


@register("squeeze")
class Squeeze(Mapper):
    """An axis whose size is not 1 stays."""

    moves_data = True
    limits = DYNAMIC_RANK_LIMIT

    def opset7(self, g: Builder, x: Value, axis: list[int]) -> Value:
        if not axis and not g.requires_static_ranks and (x.shape is None or any(map(_is_possibly_one, x.shape))):
            return g.Squeeze(x)
        axes = sorted({x.normalize_axis(a) for a in axis} if axis and x.rank else range(x.rank))
        dims = {a: self._get_dim(x, a) for a in axes}
        unit_axes = [a for a in axes if dims[a] == 1]
        conditions = {
            a - sum(unit_axis < a for unit_axis in unit_axes): g.Equal(g.size(x, a), 1)
            for a in axes
            if _is_possibly_one(dims[a])
        }
        x = g.squeeze(x, unit_axes)
        return squeeze_conditionally(self, g, x, conditions) if conditions else x

    def _get_dim(self, x: Value, axis: int) -> Dim:
        """Take a dimension that type inference lost from Paddle's declaration, if that is 1."""
        dim, operand = x.dims[axis], get_first_operand(self.op)
        declared = (operand and operand.shape) or ()
        is_lost = not isinstance(dim, int) and all(atom[0] == "?" for atom in dim.atoms)
        return 1 if is_lost and len(declared) == x.rank and declared[axis] == 1 else dim


def _is_possibly_one(dim: dimensions.Dim) -> bool:
    return isinstance(dim, dimensions.SymbolicDim) and dim.factor == 1


@register("unsqueeze")
class Unsqueeze(Mapper):
    """Paddle inserts the axes one after another."""

    moves_data = True

    def opset7(self, g: Builder, x: Value, axis: list[int]) -> Value:
        is_new = [False] * x.rank
        for new_axis in axis:
            if not -len(is_new) - 1 <= new_axis <= len(is_new):
                raise Unsupported(f"axes {axis} cannot be added to {x}")
            is_new.insert(new_axis % (len(is_new) + 1), True)
        return g.unsqueeze(x, [new_axis for new_axis, is_inserted in enumerate(is_new) if is_inserted])


@register("expand")
class Expand(Mapper):
    """Paddle keeps a size with -1, and ONNX with 1."""

    moves_data = True

    def opset7(self, g: Builder, x: Value, shape: Value) -> Value:
        target = g.vector(shape)
        if target.elements is None or None in target.elements:
            return g.expand(x, g.Abs(target))
        if any(isinstance(size, int) and size < -1 for size in target.elements):
            raise Unsupported("shape has a size below -1")
        return g.expand(x, [abs(size) if isinstance(size, int) else size for size in g.unpack_vector(target)])


@register("expand_as")
class ExpandAs(Mapper):
    moves_data = True

    def opset7(self, g: Builder, x: Value, y: Value | None, *, target_shape: list[int]) -> Value:
        return g.expand(x, [abs(size) for size in target_shape] if y is None else g.Shape(y))


@register("broadcast_tensors")
class BroadcastTensors(Mapper):
    def opset7(self, g: Builder, input: list[Value]) -> list[Value]:
        broadcast_result = input[0]
        for operand in input[1:]:
            broadcast_result = g.expand(broadcast_result, g.Shape(operand))
        return [broadcast_result, *(g.expand(operand, g.Shape(broadcast_result)) for operand in input[1:])]


@register("tile")
class Tile(Mapper):
    moves_data = True

    def opset7(self, g: Builder, x: Value, repeat_times: Value) -> Value:
        repeats = g.vector(repeat_times)
        extra_rank = _get_shape_length(repeats) - x.rank
        x = g.unsqueeze(x, range(extra_rank))
        return g.Tile(x, g.vector([*[1] * -extra_rank, repeats])) if x.rank else x


@register("legacy_expand")
class LegacyExpand(Mapper):
    """Paddle 1's name for tile."""

    def opset7(self, g: Builder, x: Value, shape: Value) -> Value:
        return g.Tile(x, g.vector(shape))


@register("legacy_expand_as")
class LegacyExpandAs(Mapper):
    """Tiles up to the target's shape."""

    def opset7(self, g: Builder, x: Value, target_tensor: Value) -> Value:
        target_sizes = require_length(x.rank, g.sizes(target_tensor), "the target's shape")
        require_positive("each size", *(dim for dim in x.dims if isinstance(dim, int)))
        return g.Tile(x, g.vector([size // input_size for size, input_size in zip(target_sizes, g.sizes(x))]))


@register("repeat_interleave")
class RepeatInterleave(Mapper):
    moves_data = True
    ignores = ("output_size",)

    def opset7(self, g: Builder, x: Value, *, repeats: int, axis: int) -> Value:
        return repeat_elements(g, x, repeats, x.normalize_axis(axis))


def repeat_elements(g: Builder, x: Value, repeats: Int, axis: int) -> Value:
    if isinstance(repeats, int) and repeats == 1:
        return x
    shape = g.sizes(x)
    shape[axis] = shape[axis] * repeats
    copies = g.expand(g.unsqueeze(x, [axis + 1]), [repeats, *[1] * (x.rank - axis - 1)])
    return g.reshape(copies, shape)


@register("repeat_interleave_with_tensor_index")
class RepeatInterleaveByTensor(Mapper):
    moves_data = True
    ignores = ("output_size",)

    def opset9(self, g: Builder, x: Value, repeats: Value, *, axis: int) -> Value:
        counts = g.expand(g.vector(repeats), g.size(x, axis))
        max_count = g.ReduceMax(g.cast(g.vector([0, counts]), dtypes.INT32), keepdims=0)
        return g.Gather(x, g.NonZero(g.arange(max_count) < counts[:, None])[0], axis=axis)
