"""Shape inference for creation, layout, indexing and sequence operators."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import reduce

from paddlemap.core.errors import Unsupported
from paddlemap.core.onnx_ir.graph import MAX_ELEMENTS, Elements, Node, Value
from paddlemap.core.ops.inference import Type, register_inference
from paddlemap.core.ops.shapes import broadcast_shapes
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.dimensions import Dim, Shape, SymbolicDim

UNBOUNDED_END = 2**31 - 1  # a slice bound of at least this magnitude means the end of a dynamic dimension


def get_elements(vector: Value) -> Elements | None:
    """One entry for each element of an integer vector, or None if its length is unknown."""
    if vector.elements is not None:
        return vector.elements
    if vector.is_constant:
        return tuple(vector.ints or ())
    length = None if vector.shape is None else dimensions.multiply_dims(vector.shape)
    return (None,) * length if isinstance(length, int) and length <= MAX_ELEMENTS else None


def _convert_to_shape(elements: Iterable[Dim | None] | None) -> Shape | None:
    if elements is None:
        return None
    shape = tuple(dimensions.create_unique_dim() if dim is None else dim for dim in elements)
    if any(isinstance(dim, int) and dim < 0 for dim in shape):
        raise Unsupported(f"the shape {dimensions.format_shape(shape)} has a negative size")
    return shape


def _replace_dim(shape: Shape, axis: int, dims: Iterable[Dim]) -> Shape:
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def _select_static_dim(dims: Iterable[Dim]) -> Dim:
    """Return a static dimension, if there is one, among `dims` that must be equal."""
    return min(dims, key=lambda dim: not isinstance(dim, int))


@register_inference("Shape")
def _infer_shape(node: Node) -> Type:
    shape = node.get_input(0).shape
    length = (
        dimensions.create_unique_dim() if shape is None else len(shape[node.attrs.get("start") : node.attrs.get("end")])
    )
    return Type(dtypes.INT64, (length,))


@register_inference("Size", "SequenceLength")
def _infer_count(node: Node) -> Type:
    return Type(dtypes.INT64, ())


@register_inference("Reshape")
def _infer_reshape(node: Node) -> Type:
    x, target = node.get_input(0), get_elements(node.get_input(1))
    if target is None:
        return Type(x.dtype, None)
    dims = list(target)
    if not node.attrs.get("allowzero"):
        if x.shape is not None and 0 in dims[x.rank :]:
            raise Unsupported(
                f"a 0 in the shape {dimensions.format_shape(_mark_unknown_dims(target))} copies an axis that {x} lacks"
            )
        dims = [(x.shape[i] if x.shape and i < x.rank else None) if dim == 0 else dim for i, dim in enumerate(dims)]
    inferred_axes = [i for i, dim in enumerate(dims) if dim is None or dim == -1]
    count = None if x.shape is None else dimensions.multiply_dims(x.shape)
    if len(inferred_axes) == 1 and count is not None:
        remaining_size = dimensions.multiply_dims(dim for dim in dims if dim is not None and dim != -1)
        dims[inferred_axes[0]] = None if remaining_size == 0 else dimensions.divide_dims(count, remaining_size)
    shape = _convert_to_shape(None if dim == -1 else dim for dim in dims) or ()
    if (
        isinstance(count, int)
        and dimensions.get_static_shape(shape) is not None
        and dimensions.multiply_dims(shape) != count
    ):
        raise Unsupported(f"{x} cannot be reshaped to {dimensions.format_shape(_mark_unknown_dims(target))}")
    return Type(x.dtype, shape)


def _mark_unknown_dims(elements: Elements) -> Shape:
    return tuple(-1 if dim is None else dim for dim in elements)


@register_inference("Flatten")
def _infer_flatten(node: Node) -> Type:
    x, axis = node.get_input(0), node.attrs.get("axis", 1)
    if x.shape is None:
        return Type(x.dtype, dimensions.create_dynamic_shape(2))
    return Type(x.dtype, (dimensions.multiply_dims(x.shape[:axis]), dimensions.multiply_dims(x.shape[axis:])))


@register_inference("Squeeze")
def _infer_squeeze(node: Node) -> Type:
    x, axes_input = node.get_input(0), node.get_optional_input(1)
    if axes_input is None:
        shape = dimensions.get_static_shape(x.shape)
        return Type(x.dtype, shape and tuple(dim for dim in shape if dim != 1))
    if x.shape is None or (requested_axes := axes_input.ints) is None:
        return Type(x.dtype, None)
    axes = {x.normalize_axis(axis) for axis in requested_axes}
    if any(isinstance(x.shape[axis], int) and x.shape[axis] != 1 for axis in axes):
        raise Unsupported(f"axes {requested_axes} of {x} do not have size 1")
    return Type(x.dtype, tuple(dim for i, dim in enumerate(x.shape) if i not in axes))


@register_inference("Unsqueeze")
def _infer_unsqueeze(node: Node) -> Type:
    x, requested_axes = node.get_input(0), node.get_input(1).ints
    if x.shape is None or requested_axes is None:
        return Type(x.dtype, None)
    rank, dims = x.rank + len(requested_axes), iter(x.shape)
    axes = {axis % rank for axis in requested_axes if -rank <= axis < rank}
    if len(axes) < len(requested_axes):
        raise Unsupported(f"axes {requested_axes} cannot be added to {x}")
    return Type(x.dtype, tuple(1 if i in axes else next(dims) for i in range(rank)))


@register_inference("Transpose")
def _infer_transpose(node: Node) -> Type:
    x, perm = node.get_input(0), node.attrs.get("perm")
    if x.shape is None:
        return Type(x.dtype, perm and dimensions.create_dynamic_shape(len(perm)))
    if perm is not None and sorted(perm) != list(range(x.rank)):
        raise Unsupported(f"{list(perm)} is not a permutation of the axes of {x}")
    return Type(x.dtype, x.shape[::-1] if perm is None else tuple(x.shape[axis] for axis in perm))


@register_inference("Concat")
def _infer_concat(node: Node) -> Type:
    parts = node.operands
    ranked_parts = [part for part in parts if part.shape is not None]
    if not ranked_parts:
        return Type(parts[0].dtype, None)
    axis = ranked_parts[0].normalize_axis(node.attrs["axis"])
    columns = list(zip(*(part.dims for part in ranked_parts)))
    if len({part.rank for part in ranked_parts}) > 1 or any(
        len({dim for dim in column if isinstance(dim, int)}) > 1 for i, column in enumerate(columns) if i != axis
    ):
        raise Unsupported(f"{', '.join(map(str, parts[:8]))} cannot be joined along axis {axis}")
    length = dimensions.sum_dims(columns[axis]) if len(ranked_parts) == len(parts) else dimensions.create_unique_dim()
    return Type(parts[0].dtype, _replace_dim(tuple(map(_select_static_dim, columns)), axis, [length]))


@register_inference("Split")
def _infer_split(node: Node) -> list[Type]:
    x, lengths_input, count = node.get_input(0), node.get_optional_input(1), len(node.outputs)
    if x.shape is None:
        return [Type(x.dtype, None)] * count
    axis = x.normalize_axis(node.attrs.get("axis", 0))
    size = x.shape[axis]
    if isinstance(size, int) and size >= 2**31:
        raise Unsupported(f"axis {axis} of {x} is too long for ONNX to split")
    lengths: Sequence[Dim] = [dimensions.divide_dims(size, count)] * count
    if lengths_input is not None:
        lengths = _convert_to_shape(lengths_input.elements or (None,) * count) or ()
    elif isinstance(size, int):
        step = -(-size // count)
        lengths = [step] * (count - 1) + [size - step * (count - 1)]
    elif "num_outputs" in node.attrs and size.factor % count:
        step_size = dimensions.derive_dim("split", size, count)
        lengths = [step_size] * (count - 1) + [dimensions.derive_dim("last split", size, count)]
    if len(lengths) != count or (
        dimensions.get_static_shape((size, *lengths)) and dimensions.sum_dims(lengths) != size
    ):
        raise Unsupported(f"axis {axis} of {x} cannot be split into {dimensions.format_shape(tuple(lengths))}")
    return [Type(x.dtype, _replace_dim(x.shape, axis, [length])) for length in lengths]


def get_slice_bounds(node: Node) -> list[tuple[int, Dim | None, Dim | None, Dim | None]] | None:
    """Axis, start, end and step for each sliced axis, if the axes are known."""
    starts, ends = get_elements(node.get_input(1)), get_elements(node.get_input(2))
    requested_axes, strides = node.get_optional_input(3), node.get_optional_input(4)
    axes = (None if starts is None else range(len(starts))) if requested_axes is None else requested_axes.ints
    if axes is None:
        return None
    unknown_bounds = (None,) * len(axes)
    steps = (1,) * len(axes) if strides is None else get_elements(strides)
    if any(bounds is not None and len(bounds) != len(axes) for bounds in (starts, ends, steps)) or 0 in (steps or ()):
        raise Unsupported("a slice needs one start, end and non-zero step for each axis")
    return list(zip(axes, starts or unknown_bounds, ends or unknown_bounds, steps or unknown_bounds))


def get_slice_indices(size: int, start: int, end: int, step: int) -> range:
    """Slice as Python does, except that ONNX clamps `start` to 0 when `step` is negative."""
    return range(size)[max(start, -size) if step < 0 else start : end : step]


@register_inference("Slice")
def _infer_slice(node: Node) -> Type:
    x, bounds = node.get_input(0), get_slice_bounds(node)
    if x.shape is None or bounds is None:
        return Type(x.dtype, x.shape and dimensions.create_dynamic_shape(x.rank))
    shape = list(x.shape)
    for axis, start, end, step in bounds:
        shape[axis] = _infer_sliced_dim(shape[x.normalize_axis(axis)], start, end, step)
    return Type(x.dtype, tuple(shape))


def _infer_sliced_dim(size: Dim, start: Dim | None, end: Dim | None, step: Dim | None) -> Dim:
    if start is None or end is None or step is None:
        return dimensions.create_unique_dim()
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
        return len(get_slice_indices(size, start, end, step))
    is_full_forward = (start, step) == (0, 1) and (end == size or (isinstance(end, int) and end >= UNBOUNDED_END))
    is_full_reverse = step == -1 and isinstance(start, int) and isinstance(end, int) and end <= -UNBOUNDED_END
    if is_full_forward or (is_full_reverse and (start == -1 or start >= UNBOUNDED_END)):  # type: ignore[operator]
        return size
    # A prefix of a non-empty axis is non-empty.
    has_positive_step = isinstance(step, SymbolicDim) or step > 0
    is_prefix = (
        start == 0
        and has_positive_step
        and not dimensions.is_possibly_zero(end)
        and (isinstance(end, SymbolicDim) or end > 0)
    )
    return dimensions.derive_dim("slice", size, start, end, step, allow_zero=not is_prefix)


@register_inference("Gather")
def _infer_gather(node: Node) -> Type:
    x, indices = node.operands
    if x.shape is None or indices.shape is None:
        return Type(x.dtype, None)
    axis = x.normalize_axis(node.attrs.get("axis", 0))
    size = x.shape[axis]
    if isinstance(size, int) and any(isinstance(i, int) and not -size <= i < size for i in indices.elements or ()):
        raise Unsupported(f"an index of {list(indices.elements or ())} is out of range for axis {axis} of {x}")
    return Type(x.dtype, _replace_dim(x.shape, axis, indices.shape))


@register_inference("GatherElements")
def _infer_gather_elements(node: Node) -> Type:
    return Type(node.get_input(0).dtype, node.get_input(1).shape)


@register_inference("Expand")
def _infer_expand(node: Node) -> Type:
    x = node.get_input(0)
    return Type(x.dtype, broadcast_shapes([x.shape, _convert_to_shape(get_elements(node.get_input(1)))]))


@register_inference("Tile")
def _infer_tile(node: Node) -> Type:
    x, repeats = node.get_input(0), _convert_to_shape(get_elements(node.get_input(1)))
    if x.shape is None or repeats is None:
        return Type(x.dtype, x.shape and dimensions.create_dynamic_shape(x.rank))
    if len(repeats) != x.rank:
        raise Unsupported(f"{x} cannot be tiled by {dimensions.format_shape(repeats)}")
    return Type(x.dtype, tuple(map(dimensions.multiply_dims, zip(x.shape, repeats))))


@register_inference("ConstantOfShape")
def _infer_constant_of_shape(node: Node) -> Type:
    dtype = node.attrs["value"].dtype if "value" in node.attrs else dtypes.FLOAT32
    return Type(dtype, _convert_to_shape(get_elements(node.get_input(0))))


@register_inference("Range")
def _infer_range(node: Node) -> Type:
    dtype = node.get_input(0).dtype
    start, limit, delta = (value.scalar if value.elements is None else value.elements[0] for value in node.operands)
    if isinstance(start, (int, float)) and isinstance(limit, (int, float)) and isinstance(delta, (int, float)):
        if delta == 0 or not math.isfinite((limit - start) / delta):
            raise Unsupported(f"the range from {start} to {limit} by {delta} has no end")
        steps = -((start - limit) // delta) if dtypes.is_integer(dtype) else math.ceil((limit - start) / delta)
        return Type(dtype, (max(int(steps), 0),))
    return Type(
        dtype,
        (limit if (start, delta) == (0, 1) and isinstance(limit, SymbolicDim) else dimensions.create_unique_dim(),),
    )


@register_inference("Pad")
def _infer_pad(node: Node) -> Type | None:
    x, pads = node.get_input(0), get_elements(node.get_input(1))
    if x.shape is None or pads is None or len(pads) != 2 * x.rank or node.get_optional_input(3) is not None:
        return None
    padded_dims = zip(x.shape, pads, pads[x.rank :])
    return Type(
        x.dtype,
        _convert_to_shape(
            None if a is None or b is None else dimensions.sum_dims([dim, a, b]) for dim, a, b in padded_dims
        ),
    )


@register_inference("SequenceEmpty")
def _infer_sequence_empty(node: Node) -> Type:
    return Type(dtypes.from_onnx(node.attrs.get("dtype", 1)), None, True)


@register_inference("SequenceConstruct")
def _infer_sequence_construct(node: Node) -> Type:
    return Type(node.get_input(0).dtype, reduce(dimensions.merge_shapes, [item.shape for item in node.operands]), True)


@register_inference("SequenceInsert")
def _infer_sequence_insert(node: Node) -> Type:
    items, item = node.get_input(0), node.get_input(1)
    if items.elements == ():
        return Type(item.dtype, item.shape, True)
    if item.dtype != items.dtype:
        raise Unsupported(f"a {items} cannot hold {item}")
    return Type(item.dtype, dimensions.merge_shapes(items.shape, item.shape), True)


@register_inference("SequenceErase")
def _infer_sequence_erase(node: Node) -> Type:
    return Type(node.get_input(0).dtype, node.get_input(0).shape, True)


def _get_item_shape(items: Value) -> Shape | None:
    """A dynamic dimension of a sequence may differ between items, so each item gets a new symbol."""
    return items.shape and tuple(
        dimensions.create_unique_dim() if dimensions.is_possibly_zero(dim) and dim else dim for dim in items.shape
    )


@register_inference("SequenceAt")
def _infer_sequence_at(node: Node) -> Type:
    return Type(node.get_input(0).dtype, _get_item_shape(node.get_input(0)))


@register_inference("ConcatFromSequence")
def _infer_concat_from_sequence(node: Node) -> Type:
    items, new_axis = node.get_input(0), node.attrs.get("new_axis", 0)
    shape = _get_item_shape(items)
    if shape is None or not shape + (1,) * new_axis:
        return Type(items.dtype, None)
    axis = node.attrs["axis"] % (len(shape) + new_axis)
    return Type(items.dtype, (*shape[:axis], dimensions.create_unique_dim(), *shape[axis + 1 - new_axis :]))
