"""What each operator computes on padded tensors. No defined element of a result depends on the padding."""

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
PAD_BOXES = "PadBoxes"  # (boxes, scores) => the same with any number of further rows whose scores are -inf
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


def _emit_node(p: PaddingBuilder, node: Node, *operands: Padded | Value | None) -> list[Value]:
    values = [operand.value if isinstance(operand, Padded) else operand for operand in operands]
    return p.g.emit(node.op, values, node.attrs, len(node.outputs))


def _require(node: Node, is_supported: object) -> None:
    if not is_supported:
        raise Unsupported(f"{node} cannot compute on padded tensors in this form")


def _get_axes(node: Node, axes: Padded | None, rank: int) -> list[int]:
    _require(node, axes is None or axes.value.ints)
    return list(range(rank)) if axes is None else [axis % rank for axis in axes.value.ints or ()]


def _remove_axes(x: Padded, axes: list[int]) -> dict[int, Value]:
    return {axis - sum(other < axis for other in axes): n for axis, n in x.lengths.items() if axis not in axes}


def _broadcast_operands(p: PaddingBuilder, operands: list[Padded], dims: list[object]) -> list[Padded]:
    """Give the operands equal lengths. `dims` holds each one's shape before padding, where that is known."""
    g, operands, rank = p.g, list(operands), max(x.value.rank for x in operands)
    for offset in range(-rank, 0):
        axes = {i: x.value.rank + offset for i, x in enumerate(operands) if x.value.rank >= -offset}
        axes = {i: axis for i, axis in axes.items() if axis in operands[i].lengths or operands[i].get_size(axis) != 1}
        if not any(axis in operands[i].lengths for i, axis in axes.items()):
            continue
        sizes = list(dict.fromkeys(operands[i].get_size(axis) for i, axis in axes.items()))
        bounds = [operands[i].value.known_size(axis) for i, axis in axes.items()]
        symbols = {shape[offset] if isinstance(shape := dims[i], tuple) else object() for i in axes}
        is_equal = len(sizes) == 1 or (len(symbols) == 1 and None not in symbols)
        size, bound = sizes[0], min(bounds) if is_equal else max(bounds)
        if static_sizes := [other for other in sizes if isinstance(other, int)]:
            size = bound = static_sizes[0]
        elif not is_equal:
            for other in sizes[1:]:
                size = g.Where(g.Equal(size, 1), other, size)
        for i, axis in axes.items():
            value, lengths = operands[i]
            if is_equal or axis not in lengths:
                value = p.resize_axis(value, axis, bound)
            else:  # a length of 1 broadcasts
                value = g.Gather(value, p.clamp(g.arange(bound), lengths[axis] - 1), axis=axis)
            operands[i] = p.create_padded(value, {**lengths, axis: size})
    return operands


@_register_rule(_ELEMENTWISE_OPS)
def _pad_elementwise(p: PaddingBuilder, node: Node, *operands: Padded | None) -> Padded:
    present = _broadcast_operands(p, [x for x in operands if x is not None], [x.shape for x in node.operands])
    remaining_values = (x.value for x in present)
    values = [None if x is None else next(remaining_values) for x in operands]
    if node.op == "Div" and not dtypes.is_float((divisor := present[1].value).dtype):
        values[1] = p.g.Where(p.g.Equal(divisor, 0), 1, divisor)
    (y,) = _emit_node(p, node, *values)
    return Padded(y, {axis + y.rank - x.value.rank: n for x in present for axis, n in x.lengths.items()})


@_register_rule("Shape Size")
def _pad_shape(p: PaddingBuilder, node: Node, x: Padded) -> Padded:
    sizes = [x.get_size(axis) for axis in range(x.value.rank)][node.attrs.get("start") : node.attrs.get("end")]
    return Padded(p.g.vector(sizes) if node.op == "Shape" else p.g.cast(math.prod(sizes), INT64), {})


@_register_rule("Gather")
def _pad_gather(p: PaddingBuilder, node: Node, x: Padded, indices: Padded) -> Padded:
    g, axis, index = p.g, x.value.normalize_axis(node.attrs.get("axis", 0)), indices.value
    index = index + g.cast(index < 0, index.dtype) * g.cast(x.get_size(axis), index.dtype)
    lengths = {other + (index.rank - 1) * (other > axis): n for other, n in x.lengths.items() if other != axis}
    y = g.Gather(x.value, p.clamp(index, x.value.known_size(axis) - 1), axis=axis)
    return Padded(y, lengths | {axis + other: n for other, n in indices.lengths.items()})


@_register_rule("Transpose")
def _pad_transpose(p: PaddingBuilder, node: Node, x: Padded) -> Padded:
    perm = list(node.attrs.get("perm") or range(x.value.rank)[::-1])
    return Padded(_emit_node(p, node, x)[0], {perm.index(axis): n for axis, n in x.lengths.items()})


@_register_rule("Unsqueeze")
def _pad_unsqueeze(p: PaddingBuilder, node: Node, x: Padded, axes: Padded) -> Padded:
    (y,) = _emit_node(p, node, x, axes)
    old_axes = sorted(set(range(y.rank)).difference(_get_axes(node, axes, y.rank)))
    return Padded(y, {old_axes[axis]: n for axis, n in x.lengths.items()})


@_register_rule("Squeeze")
def _pad_squeeze(p: PaddingBuilder, node: Node, x: Padded, axes: Padded | None = None) -> Padded:
    _require(node, axes is not None)
    squeezed_axes, value = _get_axes(node, axes, x.value.rank), x.value
    for axis in squeezed_axes:
        value = p.resize_axis(value, axis, 1)
    return Padded(p.g.squeeze(value, squeezed_axes), _remove_axes(x, squeezed_axes))


@_register_rule("LogSoftmax Softmax Split")
def _pad_along_static_axis(p: PaddingBuilder, node: Node, x: Padded, *arguments: Padded) -> list[Padded]:
    axis = x.value.normalize_axis(node.attrs.get("axis", 0 if node.op == "Split" else -1))
    _require(node, axis not in x.lengths and (p.g.opset >= 13 or max(x.lengths, default=-1) < axis))
    return [Padded(y, x.lengths) for y in _emit_node(p, node, x, *arguments)]


@_register_rule("AveragePool BatchNormalization Conv ConvTranspose GlobalAveragePool MatMul MaxPool")
def _pad_batch(p: PaddingBuilder, node: Node, x: Padded, *weights: Padded) -> Padded:
    _require(node, x.lengths.keys() <= {0} and not any(weight.lengths for weight in weights))
    _require(node, len(node.outputs) == 1 and x.value.rank > 1 and (node.op != "MatMul" or weights[0].value.rank == 2))
    value = p.fill_padding(x, [0], 0)  # a fast matrix product, such as Strassen's, spreads a NaN to other rows
    return Padded(_emit_node(p, node, value, *weights)[0], x.lengths)


@_register_rule("Flatten Reshape")
def _pad_reshape(p: PaddingBuilder, node: Node, x: Padded, shape: Padded | None = None) -> Padded:
    g, dims = p.g, [x.value.known_size(axis) for axis in range(x.value.rank)]
    if not x.lengths:
        return Padded(_emit_node(p, node, x, shape)[0], {})
    _require(node, x.lengths.keys() == {0} and (shape is not None or node.attrs.get("axis", 1) > 0))
    row_size = math.prod(dims[1:])
    if shape is None:
        sizes: list[Int] = [-1, math.prod(dims[node.attrs.get("axis", 1) :])]
    else:
        sizes = g.unpack_vector(shape.value)
        if not node.attrs.get("allowzero"):
            sizes = [x.get_size(axis) if size == 0 else size for axis, size in enumerate(sizes)]
    row_shape = [size for size in sizes[1:] if isinstance(size, int)]
    _require(node, len(row_shape) == len(sizes) - 1 and 0 not in row_shape)
    if -1 in row_shape:
        _require(node, sizes[0] is x.lengths[0])
        return Padded(g.reshape(x.value, [dims[0], *row_shape]), x.lengths)
    _require(node, row_size % math.prod(row_shape) == 0)
    return p.create_padded(g.reshape(x.value, [-1, *row_shape]), {0: x.lengths[0] * (row_size // math.prod(row_shape))})


@_register_rule("ReduceMax ReduceMin ReduceSum")
def _pad_reduction(p: PaddingBuilder, node: Node, x: Padded, axes: Padded | None = None) -> Padded:
    _require(node, axes is not None or not node.attrs.get("noop_with_empty_axes"))
    reduced_axes = _get_axes(node, axes, x.value.rank)
    identity = 0 if node.op == "ReduceSum" else get_extreme_value(x.value.dtype, node.op == "ReduceMax")
    (y,) = _emit_node(p, node, p.fill_padding(x, reduced_axes, identity), axes)
    kept_lengths = {axis: n for axis, n in x.lengths.items() if axis not in reduced_axes}
    return Padded(y, kept_lengths if node.attrs.get("keepdims", 1) else _remove_axes(x, reduced_axes))


@_register_rule("TopK")
def _pad_top_k(p: PaddingBuilder, node: Node, x: Padded, k: Padded) -> list[Padded]:
    g, axis = p.g, x.value.normalize_axis(node.attrs.get("axis", -1))
    (count,) = g.unpack_vector(k.value)
    value = p.fill_padding(x, [axis], get_extreme_value(x.value.dtype, node.attrs.get("largest", 1)))
    bound = min(p.get_bound(count), value.known_size(axis))
    results = g.TopK(value, bound, axis=axis, largest=node.attrs.get("largest"))
    return [p.create_padded(y, {**x.lengths, axis: g.Min(g.cast(count, INT64), bound)}) for y in results]


@_register_rule("Concat")
def _pad_concat(p: PaddingBuilder, node: Node, *parts: Padded) -> Padded:
    g, axis = p.g, parts[0].value.normalize_axis(node.attrs["axis"])
    values, sizes = [part.value for part in parts], dict[int, Int]()
    for other in sorted({other for part in parts for other in part.lengths} - {axis}):
        bound = min(value.known_size(other) for value in values)
        values, sizes[other] = [p.resize_axis(value, other, bound) for value in values], parts[0].get_size(other)
    y = g.concat(values, axis)
    if any(axis in part.lengths for part in parts):
        indices = positions = g.arange(y.known_size(axis))
        end = g.const(0)
        for part in parts[:-1]:
            end = end + part.get_size(axis)
            indices = indices + g.cast(positions >= end, INT64) * (part.value.known_size(axis) - part.get_size(axis))
        y = g.Gather(y, p.clamp(indices, y.known_size(axis) - 1), axis=axis)
        sizes[axis] = end + parts[-1].get_size(axis)
    return p.create_padded(y, sizes)


def _find_slice_bound(p: PaddingBuilder, start: Value, end: Value) -> Value | None:
    """Return a bound of the length of `x[start:end]`: that of `n` for `x[start:start + n]`, else that of `end`."""
    total = trace_element(end).get_producer("Add")
    if total and p.find_bound(start) is not None and trace_element(total.get_input(0)) is trace_element(start):
        return p.find_bound(total.get_input(1))
    return p.find_bound(end)


@_register_rule("Slice")
def _pad_slice(
    p: PaddingBuilder,
    node: Node,
    x: Padded,
    starts: Padded,
    ends: Padded,
    axes: Padded | None = None,
    steps: Padded | None = None,
) -> Padded:
    g, bounds = p.g, list(zip(p.g.unpack_vector(starts.value), p.g.unpack_vector(ends.value)))
    strides = [1] * len(bounds) if steps is None else g.unpack_vector(steps.value)
    for axis, limits, step in zip(_get_axes(node, axes, x.value.rank), bounds, strides):
        if axis not in x.lengths and all(isinstance(limit, int) for limit in (*limits, step)):
            x = Padded(g.slice(x.value, [axis], limits[0], limits[1], step), x.lengths)
            continue
        _require(node, step == 1)
        size, bound = g.cast(x.get_size(axis), INT64), x.value.known_size(axis)
        near_limits = (g.cast(max(min(n, bound), -bound) if isinstance(n, int) else n, INT64) for n in limits)
        start, end = (p.clamp(n + g.cast(n < 0, INT64) * size, size) for n in near_limits)
        if (length_bound := _find_slice_bound(p, *(g.cast(limit, INT64) for limit in limits))) is not None:
            bound = max(min(bound, int(length_bound.scalar or 0)), 1)
        value = g.Gather(x.value, p.clamp(g.arange(bound) + start, x.value.known_size(axis) - 1), axis=axis)
        x = p.create_padded(value, {**x.lengths, axis: g.Max(end - start, 0)})
    return x


@_register_rule("Range")
def _pad_range(p: PaddingBuilder, node: Node, start: Padded, limit: Padded, delta: Padded) -> Padded:
    if all(x.value.is_constant for x in (start, limit, delta)):
        return Padded(_emit_node(p, node, start, limit, delta)[0], {})
    _require(node, (start.value.scalar, delta.value.scalar) == (0, 1) and not dtypes.is_float(limit.value.dtype))
    return p.create_padded(p.g.arange(p.get_bound(limit.value), limit.value.dtype), {0: limit.value})


@_register_rule("ConstantOfShape")
def _pad_constant_of_shape(p: PaddingBuilder, node: Node, shape: Padded) -> Padded:
    sizes = p.g.unpack_vector(shape.value)
    return p.create_padded(_emit_node(p, node, p.g.vector(list(map(p.get_bound, sizes))))[0], dict(enumerate(sizes)))


@_register_rule("Expand")
def _pad_expand(p: PaddingBuilder, node: Node, x: Padded, shape: Padded) -> Padded:
    g, sizes = p.g, p.g.unpack_vector(shape.value)
    template = p.create_padded(g.full(list(map(p.get_bound, sizes)), 0.0), dict(enumerate(sizes)))
    x, template = _broadcast_operands(p, [x, template], [None, None])
    y = g.expand(x.value, g.sizes(template.value))
    return Padded(y, {axis + y.rank - t.value.rank: n for t in (x, template) for axis, n in t.lengths.items()})


@_register_rule("NonZero")
def _pad_non_zero(p: PaddingBuilder, node: Node, x: Padded) -> Padded:
    _require(node, x.value.rank == 1)
    mask = p.g.cast(x.value, BOOL) & (p.g.arange(x.value.known_size(0)) < x.get_size(0))
    indices = p.find_true_indices(mask, mask.known_size(0))
    return p.create_padded(indices.value[None], {1: indices.get_size(0)})


@_register_rule("RoiAlign")
def _pad_roi_align(p: PaddingBuilder, node: Node, x: Padded, boxes: Padded, images: Padded) -> Padded:
    _require(node, not x.lengths)
    bound = min(part.value.known_size(0) for part in (boxes, images))
    regions = (p.resize_axis(p.fill_padding(part, [0], 0), 0, bound) for part in (boxes, images))
    return Padded(_emit_node(p, node, x, *regions)[0], boxes.lengths)


@_register_rule(PAD_BOXES)
def _pad_boxes(p: PaddingBuilder, node: Node, boxes: Padded, scores: Padded) -> list[Padded]:
    _require(node, boxes.lengths.keys() | scores.lengths.keys() <= {0})
    bound = min(part.value.known_size(0) for part in (boxes, scores))
    parts = ((boxes, 0), (scores, -math.inf))
    return [Padded(p.resize_axis(p.fill_padding(part, [0], fill), 0, bound), {}) for part, fill in parts]


@_register_rule("NonMaxSuppression")
def _pad_suppression(p: PaddingBuilder, node: Node, boxes: Padded, scores: Padded, *arguments: Padded) -> Padded:
    """Iterates "a candidate is kept unless a kept one suppresses it"; the only fixed point is greedy NMS."""
    g, (image_count, class_count, size) = p.g, (scores.value.known_size(axis) for axis in range(3))
    _require(node, len(arguments) == 3 and class_count == 1 and image_count * size**2 <= _MAX_IOU_ELEMENTS)
    limit, iou_threshold, score_threshold = (g.as_scalar(argument.value) for argument in arguments)
    _require(node, limit.scalar and not (boxes.lengths or scores.lengths or node.attrs.get("center_point_box")))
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

    def update_kept(_: Value, kept: Value) -> list[Value]:
        next_kept = candidates * g.Relu(1 - g.MatMul(kept, suppressions))
        return [g.ReduceMax(g.Abs(next_kept - kept), keepdims=False) > 0, next_kept]

    kept = g.reshape(g.Loop(update_kept, [candidates], condition=g.const(True), count=size)[0], [image_count, size])
    is_selected = kept * g.cast(g.CumSum(kept, 1) <= max_count, FLOAT32) > 0
    indices, lengths = p.find_true_indices(g.flatten(is_selected), image_count * max_count)
    columns = [indices / size, g.full_like(indices, 0), g.Gather(g.flatten(order), indices)]
    return Padded(g.stack(columns, 1), lengths)
