"""The rule that computes each operator on padded tensors. No defined element of a result depends on the padding."""

from __future__ import annotations

import math
from collections.abc import Callable

from paddlemap.core.builder.tensor_builder import Int
from paddlemap.core.errors import Unsupported
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.legalization.kernel_faults import get_extreme_value
from paddlemap.core.passes.legalization.padding.tensors import Padded, PaddingBuilder, trace_element
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dtypes import BOOL, FLOAT32, INT64

type PaddingRule = Callable[..., Padded | list[Padded]]
RULES: dict[str, PaddingRule] = {}
PAD_BOXES = "PadBoxes"  # (boxes, scores) => boxes and scores with appended rows whose scores are -inf
_MAX_IOU_ELEMENTS = 2**26
_ELEMENTWISE_OPS = (
    "Abs Add And Cast Ceil Clip Div Equal Erf Exp Floor Greater GreaterOrEqual HardSigmoid HardSwish Identity "
    "LeakyRelu Less LessOrEqual Log Max Min Mul Neg Not Or Pow Reciprocal Relu Sigmoid Sqrt Sub Tanh Where Xor"
)


def _register_rule(ops: str) -> Callable[[PaddingRule], PaddingRule]:
    def add_rule(rule: PaddingRule) -> PaddingRule:
        RULES.update(dict.fromkeys(ops.split(), rule))
        return rule

    return add_rule


def _emit_node(padder: PaddingBuilder, node: Node, *operands: Padded | Value | None) -> list[Value]:
    values = [operand.value if isinstance(operand, Padded) else operand for operand in operands]
    return padder.g.emit(node.op, values, node.attrs, len(node.outputs))


def _require_form(node: Node, is_supported: object) -> None:
    if not is_supported:
        raise Unsupported(f"{node} cannot compute on padded tensors in this form")


def _get_axes(node: Node, axes: Padded | None, rank: int) -> list[int]:
    _require_form(node, axes is None or axes.value.ints)
    return list(range(rank)) if axes is None else [axis % rank for axis in axes.value.ints or ()]


def _remove_axes(x: Padded, axes: list[int]) -> dict[int, Value]:
    return {
        axis - sum(other_axis < axis for other_axis in axes): length
        for axis, length in x.lengths.items()
        if axis not in axes
    }


def _broadcast_operands(padder: PaddingBuilder, operands: list[Padded], dims: list[object]) -> list[Padded]:
    """Broadcast `operands` to equal lengths. `dims` holds each operand's shape before padding, or None."""
    g, operands, rank = padder.g, list(operands), max(x.value.rank for x in operands)
    for offset in range(-rank, 0):
        axes = {i: x.value.rank + offset for i, x in enumerate(operands) if x.value.rank >= -offset}
        axes = {i: axis for i, axis in axes.items() if axis in operands[i].lengths or operands[i].get_size(axis) != 1}
        if not any(axis in operands[i].lengths for i, axis in axes.items()):
            continue
        sizes = list(dict.fromkeys(operands[i].get_size(axis) for i, axis in axes.items()))
        bounds = [operands[i].value.known_size(axis) for i, axis in axes.items()]
        symbolic_dims = {shape[offset] if isinstance(shape := dims[i], tuple) else object() for i in axes}
        is_equal = len(sizes) == 1 or (len(symbolic_dims) == 1 and None not in symbolic_dims)
        size, bound = sizes[0], min(bounds) if is_equal else max(bounds)
        if static_sizes := [other_size for other_size in sizes if isinstance(other_size, int)]:
            size = bound = static_sizes[0]
        elif not is_equal:
            for other_size in sizes[1:]:
                size = g.Where(g.Equal(size, 1), other_size, size)
        for i, axis in axes.items():
            value, lengths = operands[i]
            if is_equal or axis not in lengths:
                value = padder.resize_axis(value, axis, bound)
            else:  # a length of 1 broadcasts
                value = g.Gather(value, padder.clamp_indices(g.arange(bound), lengths[axis] - 1), axis=axis)
            operands[i] = padder.create_padded_tensor(value, {**lengths, axis: size})
    return operands


@_register_rule(_ELEMENTWISE_OPS)
def _pad_elementwise(padder: PaddingBuilder, node: Node, *operands: Padded | None) -> Padded:
    present_operands = _broadcast_operands(
        padder, [x for x in operands if x is not None], [x.shape for x in node.operands]
    )
    remaining_values = (x.value for x in present_operands)
    values = [None if x is None else next(remaining_values) for x in operands]
    if node.op == "Div" and not dtypes.is_float((divisor := present_operands[1].value).dtype):
        values[1] = padder.g.Where(padder.g.Equal(divisor, 0), 1, divisor)
    (y,) = _emit_node(padder, node, *values)
    return Padded(
        y, {axis + y.rank - x.value.rank: length for x in present_operands for axis, length in x.lengths.items()}
    )


@_register_rule("Shape Size")
def _pad_shape(padder: PaddingBuilder, node: Node, x: Padded) -> Padded:
    sizes = [x.get_size(axis) for axis in range(x.value.rank)][node.attrs.get("start") : node.attrs.get("end")]
    return Padded(padder.g.vector(sizes) if node.op == "Shape" else padder.g.cast(math.prod(sizes), INT64), {})


@_register_rule("Gather")
def _pad_gather(padder: PaddingBuilder, node: Node, x: Padded, indices: Padded) -> Padded:
    g, axis, index = padder.g, x.value.normalize_axis(node.attrs.get("axis", 0)), indices.value
    index = index + g.cast(index < 0, index.dtype) * g.cast(x.get_size(axis), index.dtype)
    lengths = {
        other_axis + (index.rank - 1) * (other_axis > axis): length
        for other_axis, length in x.lengths.items()
        if other_axis != axis
    }
    y = g.Gather(x.value, padder.clamp_indices(index, x.value.known_size(axis) - 1), axis=axis)
    return Padded(y, lengths | {axis + other_axis: length for other_axis, length in indices.lengths.items()})


@_register_rule("Transpose")
def _pad_transpose(padder: PaddingBuilder, node: Node, x: Padded) -> Padded:
    perm = list(node.attrs.get("perm") or range(x.value.rank)[::-1])
    return Padded(_emit_node(padder, node, x)[0], {perm.index(axis): length for axis, length in x.lengths.items()})


@_register_rule("Unsqueeze")
def _pad_unsqueeze(padder: PaddingBuilder, node: Node, x: Padded, axes: Padded) -> Padded:
    (y,) = _emit_node(padder, node, x, axes)
    old_axes = sorted(set(range(y.rank)).difference(_get_axes(node, axes, y.rank)))
    return Padded(y, {old_axes[axis]: length for axis, length in x.lengths.items()})


@_register_rule("Squeeze")
def _pad_squeeze(padder: PaddingBuilder, node: Node, x: Padded, axes: Padded | None = None) -> Padded:
    _require_form(node, axes is not None)
    squeezed_axes, value = _get_axes(node, axes, x.value.rank), x.value
    for axis in squeezed_axes:
        value = padder.resize_axis(value, axis, 1)
    return Padded(padder.g.squeeze(value, squeezed_axes), _remove_axes(x, squeezed_axes))


@_register_rule("LogSoftmax Softmax Split")
def _pad_along_static_axis(padder: PaddingBuilder, node: Node, x: Padded, *arguments: Padded) -> list[Padded]:
    axis = x.value.normalize_axis(node.attrs.get("axis", 0 if node.op == "Split" else -1))
    _require_form(node, axis not in x.lengths and (padder.g.opset >= 13 or max(x.lengths, default=-1) < axis))
    return [Padded(y, x.lengths) for y in _emit_node(padder, node, x, *arguments)]


@_register_rule("AveragePool BatchNormalization Conv ConvTranspose GlobalAveragePool MatMul MaxPool")
def _pad_batch(padder: PaddingBuilder, node: Node, x: Padded, *weights: Padded) -> Padded:
    _require_form(node, x.lengths.keys() <= {0} and not any(weight.lengths for weight in weights))
    _require_form(
        node, len(node.outputs) == 1 and x.value.rank > 1 and (node.op != "MatMul" or weights[0].value.rank == 2)
    )
    value = padder.fill_padding(x, [0], 0)  # a fast matmul, such as Strassen's, spreads a NaN to other rows
    return Padded(_emit_node(padder, node, value, *weights)[0], x.lengths)


@_register_rule("Flatten Reshape")
def _pad_reshape(padder: PaddingBuilder, node: Node, x: Padded, shape: Padded | None = None) -> Padded:
    g, dims = padder.g, [x.value.known_size(axis) for axis in range(x.value.rank)]
    if not x.lengths:
        return Padded(_emit_node(padder, node, x, shape)[0], {})
    _require_form(node, x.lengths.keys() == {0} and (shape is not None or node.attrs.get("axis", 1) > 0))
    row_size = math.prod(dims[1:])
    if shape is None:
        sizes: list[Int] = [-1, math.prod(dims[node.attrs.get("axis", 1) :])]
    else:
        sizes = g.unpack_vector(shape.value)
        if not node.attrs.get("allowzero"):
            sizes = [x.get_size(axis) if size == 0 else size for axis, size in enumerate(sizes)]
    row_shape = [size for size in sizes[1:] if isinstance(size, int)]
    _require_form(node, len(row_shape) == len(sizes) - 1 and 0 not in row_shape)
    if -1 in row_shape:
        _require_form(node, sizes[0] is x.lengths[0])
        return Padded(g.reshape(x.value, [dims[0], *row_shape]), x.lengths)
    _require_form(node, row_size % math.prod(row_shape) == 0)
    return padder.create_padded_tensor(
        g.reshape(x.value, [-1, *row_shape]), {0: x.lengths[0] * (row_size // math.prod(row_shape))}
    )


@_register_rule("ReduceMax ReduceMin ReduceSum")
def _pad_reduction(padder: PaddingBuilder, node: Node, x: Padded, axes: Padded | None = None) -> Padded:
    _require_form(node, axes is not None or not node.attrs.get("noop_with_empty_axes"))
    reduced_axes = _get_axes(node, axes, x.value.rank)
    identity = 0 if node.op == "ReduceSum" else get_extreme_value(x.value.dtype, node.op == "ReduceMax")
    (y,) = _emit_node(padder, node, padder.fill_padding(x, reduced_axes, identity), axes)
    kept_lengths = {axis: length for axis, length in x.lengths.items() if axis not in reduced_axes}
    return Padded(y, kept_lengths if node.attrs.get("keepdims", 1) else _remove_axes(x, reduced_axes))


@_register_rule("TopK")
def _pad_top_k(padder: PaddingBuilder, node: Node, x: Padded, k: Padded) -> list[Padded]:
    g, axis = padder.g, x.value.normalize_axis(node.attrs.get("axis", -1))
    (count,) = g.unpack_vector(k.value)
    value = padder.fill_padding(x, [axis], get_extreme_value(x.value.dtype, node.attrs.get("largest", 1)))
    bound = min(padder.get_bound(count), value.known_size(axis))
    results = g.TopK(value, bound, axis=axis, largest=node.attrs.get("largest"))
    return [padder.create_padded_tensor(y, {**x.lengths, axis: g.Min(g.cast(count, INT64), bound)}) for y in results]


@_register_rule("Concat")
def _pad_concat(padder: PaddingBuilder, node: Node, *parts: Padded) -> Padded:
    g, axis = padder.g, parts[0].value.normalize_axis(node.attrs["axis"])
    values, sizes = [part.value for part in parts], dict[int, Int]()
    for other_axis in sorted({other_axis for part in parts for other_axis in part.lengths} - {axis}):
        bound = min(value.known_size(other_axis) for value in values)
        values, sizes[other_axis] = (
            [padder.resize_axis(value, other_axis, bound) for value in values],
            parts[0].get_size(other_axis),
        )
    y = g.concat(values, axis)
    if any(axis in part.lengths for part in parts):
        indices = output_indices = g.arange(y.known_size(axis))
        end = g.const(0)
        for part in parts[:-1]:
            end = end + part.get_size(axis)
            indices = indices + g.cast(output_indices >= end, INT64) * (
                part.value.known_size(axis) - part.get_size(axis)
            )
        y = g.Gather(y, padder.clamp_indices(indices, y.known_size(axis) - 1), axis=axis)
        sizes[axis] = end + parts[-1].get_size(axis)
    return padder.create_padded_tensor(y, sizes)


def _find_slice_bound(padder: PaddingBuilder, start: Value, end: Value) -> Value | None:
    """Return an upper bound of the length of `x[start:end]`: n's bound if `end` is `start + n`, else `end`'s."""
    sum_node = trace_element(end).get_producer("Add")
    if (
        sum_node
        and padder.find_bound(start) is not None
        and trace_element(sum_node.get_input(0)) is trace_element(start)
    ):
        return padder.find_bound(sum_node.get_input(1))
    return padder.find_bound(end)


@_register_rule("Slice")
def _pad_slice(
    padder: PaddingBuilder,
    node: Node,
    x: Padded,
    starts: Padded,
    ends: Padded,
    axes: Padded | None = None,
    steps: Padded | None = None,
) -> Padded:
    g, bounds = padder.g, list(zip(padder.g.unpack_vector(starts.value), padder.g.unpack_vector(ends.value)))
    strides = [1] * len(bounds) if steps is None else g.unpack_vector(steps.value)
    for axis, limits, step in zip(_get_axes(node, axes, x.value.rank), bounds, strides):
        if axis not in x.lengths and all(isinstance(limit, int) for limit in (*limits, step)):
            x = Padded(g.slice(x.value, [axis], limits[0], limits[1], step), x.lengths)
            continue
        _require_form(node, step == 1)
        size, bound = g.cast(x.get_size(axis), INT64), x.value.known_size(axis)
        clamped_limits = (g.cast(max(min(i, bound), -bound) if isinstance(i, int) else i, INT64) for i in limits)
        start, end = (padder.clamp_indices(i + g.cast(i < 0, INT64) * size, size) for i in clamped_limits)
        if (length_bound := _find_slice_bound(padder, *(g.cast(limit, INT64) for limit in limits))) is not None:
            bound = max(min(bound, int(length_bound.scalar or 0)), 1)
        value = g.Gather(
            x.value, padder.clamp_indices(g.arange(bound) + start, x.value.known_size(axis) - 1), axis=axis
        )
        x = padder.create_padded_tensor(value, {**x.lengths, axis: g.Max(end - start, 0)})
    return x


@_register_rule("Range")
def _pad_range(padder: PaddingBuilder, node: Node, start: Padded, limit: Padded, delta: Padded) -> Padded:
    if all(x.value.is_constant for x in (start, limit, delta)):
        return Padded(_emit_node(padder, node, start, limit, delta)[0], {})
    _require_form(node, (start.value.scalar, delta.value.scalar) == (0, 1) and not dtypes.is_float(limit.value.dtype))
    return padder.create_padded_tensor(
        padder.g.arange(padder.get_bound(limit.value), limit.value.dtype), {0: limit.value}
    )


@_register_rule("ConstantOfShape")
def _pad_constant_of_shape(padder: PaddingBuilder, node: Node, shape: Padded) -> Padded:
    sizes = padder.g.unpack_vector(shape.value)
    return padder.create_padded_tensor(
        _emit_node(padder, node, padder.g.vector(list(map(padder.get_bound, sizes))))[0], dict(enumerate(sizes))
    )


@_register_rule("Expand")
def _pad_expand(padder: PaddingBuilder, node: Node, x: Padded, shape: Padded) -> Padded:
    g, sizes = padder.g, padder.g.unpack_vector(shape.value)
    template = padder.create_padded_tensor(g.full(list(map(padder.get_bound, sizes)), 0.0), dict(enumerate(sizes)))
    x, template = _broadcast_operands(padder, [x, template], [None, None])
    y = g.expand(x.value, g.sizes(template.value))
    return Padded(
        y,
        {
            axis + y.rank - tensor.value.rank: length
            for tensor in (x, template)
            for axis, length in tensor.lengths.items()
        },
    )


@_register_rule("NonZero")
def _pad_non_zero(padder: PaddingBuilder, node: Node, x: Padded) -> Padded:
    _require_form(node, x.value.rank == 1)
    mask = padder.g.cast(x.value, BOOL) & (padder.g.arange(x.value.known_size(0)) < x.get_size(0))
    indices = padder.find_true_indices(mask, mask.known_size(0))
    return padder.create_padded_tensor(indices.value[None], {1: indices.get_size(0)})


@_register_rule("RoiAlign")
def _pad_roi_align(padder: PaddingBuilder, node: Node, x: Padded, boxes: Padded, images: Padded) -> Padded:
    _require_form(node, not x.lengths)
    bound = min(part.value.known_size(0) for part in (boxes, images))
    regions = (padder.resize_axis(padder.fill_padding(part, [0], 0), 0, bound) for part in (boxes, images))
    return Padded(_emit_node(padder, node, x, *regions)[0], boxes.lengths)


@_register_rule(PAD_BOXES)
def _pad_boxes(padder: PaddingBuilder, node: Node, boxes: Padded, scores: Padded) -> list[Padded]:
    _require_form(node, boxes.lengths.keys() | scores.lengths.keys() <= {0})
    bound = min(part.value.known_size(0) for part in (boxes, scores))
    parts = ((boxes, 0), (scores, -math.inf))
    return [
        Padded(padder.resize_axis(padder.fill_padding(part, [0], fill_value), 0, bound), {})
        for part, fill_value in parts
    ]


@_register_rule("NonMaxSuppression")
def _pad_suppression(padder: PaddingBuilder, node: Node, boxes: Padded, scores: Padded, *arguments: Padded) -> Padded:
    """Iterate "keep each box that no kept box suppresses", whose only fixed point is the result of greedy NMS."""
    g, (image_count, class_count, size) = padder.g, (scores.value.known_size(axis) for axis in range(3))
    _require_form(node, len(arguments) == 3 and class_count == 1 and image_count * size**2 <= _MAX_IOU_ELEMENTS)
    limit, iou_threshold, score_threshold = (g.as_scalar(argument.value) for argument in arguments)
    _require_form(node, limit.scalar and not (boxes.lengths or scores.lengths or node.attrs.get("center_point_box")))
    max_count = min(int(limit.scalar or 0), size)
    sorted_scores, order = g.TopK(g.reshape(scores.value, [image_count, size]), size, axis=1)
    corners = g.split(g.Gather(g.reshape(boxes.value, [-1, 4]), order + g.arange(image_count)[:, None] * size), 4, 2)
    areas, sides = [], []
    for first, second in (corners[0::2], corners[1::2]):
        low, high = g.Min(first, second), g.Max(first, second)
        areas.append(high - low)
        sides.append(g.Relu(g.Min(high, g.swap_axes(high, 1, 2)) - g.Max(low, g.swap_axes(low, 1, 2))))
    area, intersection = areas[0] * areas[1], sides[0] * sides[1]
    iou = intersection / g.Where(intersection > 0, area + g.swap_axes(area, 1, 2) - intersection, 1)
    is_before = g.cast(g.arange(size)[:, None] < g.arange(size), FLOAT32)
    suppressions = g.cast(iou > iou_threshold, FLOAT32) * is_before
    candidates = g.cast(sorted_scores > score_threshold, FLOAT32)[:, None]

    def update_kept_mask(_: Value, kept_mask: Value) -> list[Value]:
        next_kept_mask = candidates * g.Relu(1 - g.MatMul(kept_mask, suppressions))
        return [g.ReduceMax(g.Abs(next_kept_mask - kept_mask), keepdims=False) > 0, next_kept_mask]

    kept_mask = g.reshape(
        g.Loop(update_kept_mask, [candidates], condition=g.const(True), count=size)[0], [image_count, size]
    )
    is_selected = kept_mask * g.cast(g.CumSum(kept_mask, 1) <= max_count, FLOAT32) > 0
    indices, lengths = padder.find_true_indices(g.flatten(is_selected), image_count * max_count)
    columns = [indices / size, g.full_like(indices, 0), g.Gather(g.flatten(order), indices)]
    return Padded(g.stack(columns, 1), lengths)
