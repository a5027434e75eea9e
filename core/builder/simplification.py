"""Algebraic simplifications. A rule returns the simpler value, or None to keep the node."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from paddlemap.core.builder.tensor_builder import TensorBuilder
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.ops.layout_shapes import UNBOUNDED_END, get_elements, get_slice_bounds
from paddlemap.core.ops.shapes import REDUCTIONS
from paddlemap.core.tensors import dimensions, dtypes

type Rule = "Callable[[TensorBuilder, Node], Value | None]"
RULES: dict[str, Rule] = {}
_MAX_STATIC_ITEMS = 256  # beyond this a sequence is left to the runtime, as each insertion copies the list
_IDENTITY_ELEMENTS = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": True, "Or": False}


def register_simplification(*ops: str) -> Callable[[Rule], Rule]:
    def add_rule(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return add_rule


def _has_output_shape(node: Node, value: Value) -> bool:
    return value.shape is not None and value.shape == node.output.shape


@register_simplification("Identity", "Concat", "Max", "Min", "Sum", "Mean")
def _simplify_single_operand(g: TensorBuilder, node: Node) -> Value | None:
    parts = node.operands
    if node.op == "Concat" and node.output.shape is not None:
        parts = [part for part in parts if part.shape is None or part.shape[node.attrs["axis"]] != 0] or parts[:1]
        if 1 < len(parts) < len(node.inputs):
            return g.concat(parts, node.attrs["axis"])
    return parts[0] if len(parts) == 1 else None


@register_simplification(*_IDENTITY_ELEMENTS)
def _remove_identity_operand(g: TensorBuilder, node: Node) -> Value | None:
    a, b = node.operands
    for operand, constant in [(a, b)] if node.op in ("Sub", "Div", "Pow") else [(a, b), (b, a)]:
        if constant.scalar == _IDENTITY_ELEMENTS[node.op] and (
            constant.shape == () or _has_output_shape(node, operand)
        ):
            return operand
    return a * a if node.op == "Pow" and b.scalar == 2 and b.shape == () else None


@register_simplification("Not", "Neg")
def _remove_double_negation(g: TensorBuilder, node: Node) -> Value | None:
    producer = node.get_input(0).get_producer(node.op)
    return None if producer is None else producer.get_input(0)


@register_simplification("Equal")
def _simplify_boolean_comparison(g: TensorBuilder, node: Node) -> Value | None:
    x, constant = sorted(node.operands, key=lambda operand: operand.is_constant)
    if x.dtype != dtypes.BOOL or x.is_constant or constant.scalar is None or not _has_output_shape(node, x):
        return None
    return x if constant.scalar else ~x


@register_simplification("Where")
def _simplify_constant_where(g: TensorBuilder, node: Node) -> Value | None:
    condition, if_true, if_false = node.operands
    if condition.scalar is None:
        return None
    value = if_true if condition.scalar else if_false
    return value if _has_output_shape(node, value) else None


@register_simplification("Cast")
def _remove_redundant_cast(g: TensorBuilder, node: Node) -> Value | None:
    x, dtype = node.get_input(0), node.output.dtype
    if x.dtype == dtype:
        return x
    producer = x.get_producer("Cast")
    if producer is None or x.dtype == dtypes.BFLOAT16:
        return None
    source = producer.get_input(0)
    # numpy calls int64 to float64 safe, but it rounds.
    is_lossless = np.can_cast(source.dtype, x.dtype) and source.dtype.itemsize < x.dtype.itemsize + (
        source.dtype == bool
    )
    return g.cast(source, dtype) if is_lossless else None


@register_simplification("Transpose")
def _simplify_transpose(g: TensorBuilder, node: Node) -> Value | None:
    x, perm = node.get_input(0), node.attrs.get("perm")
    if perm is None:
        return None
    if list(perm) == sorted(perm):
        return x
    producer = x.get_producer("Transpose")
    if producer is not None and "perm" in producer.attrs:
        return g.Transpose(producer.get_input(0), perm=[producer.attrs["perm"][axis] for axis in perm])
    return None


@register_simplification("Expand", "Tile")
def _remove_noop_expansion(g: TensorBuilder, node: Node) -> Value | None:
    x = node.get_input(0)
    return (
        x if _has_output_shape(node, x) and (node.op == "Expand" or set(node.get_input(1).ints or [0]) == {1}) else None
    )


@register_simplification("Pad")
def _remove_noop_pad(g: TensorBuilder, node: Node) -> Value | None:
    pads = node.get_input(1).ints
    return node.get_input(0) if pads is not None and not any(pads) else None


@register_simplification("Slice")
def _simplify_slice(g: TensorBuilder, node: Node) -> Value | None:
    x, bounds = node.get_input(0), get_slice_bounds(node)
    if bounds is None or any(step != 1 for *_, step in bounds):
        return None
    is_unbounded = all(start == 0 and isinstance(end, int) and end >= UNBOUNDED_END for _, start, end, _ in bounds)
    if is_unbounded or _has_output_shape(node, x):
        return x
    node.inputs[4:] = []
    return _normalize_axes(g, node, 3, x.shape)


def _normalize_axes(g: TensorBuilder, node: Node, index: int, shape: dimensions.Shape | None) -> Value | None:
    """Make constant axes non-negative: opsets before 11 require it, and equal nodes then compare equal."""
    axes_input = node.get_optional_input(index)
    axes = None if axes_input is None else axes_input.ints
    if axes and shape and min(axes) < 0:
        node.inputs[index] = g.const([axis % len(shape) for axis in axes])
    return None


@register_simplification(*REDUCTIONS)
def _simplify_reduction(g: TensorBuilder, node: Node) -> Value | None:
    x = node.get_input(0)
    if node.op in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd") and _has_output_shape(node, x):
        return x
    return _normalize_axes(g, node, 1, x.shape)


def _skip_reshapes(x: Value) -> Value:
    for _ in range(4):
        producer = x.get_producer("Reshape", "Flatten", "Squeeze", "Unsqueeze")
        x = x if producer is None else producer.get_input(0)
    return x


@register_simplification("Squeeze", "Unsqueeze", "Flatten")
def _cancel_reshapes(g: TensorBuilder, node: Node) -> Value | None:
    x = node.get_input(0)
    producer = x.get_producer("Reshape", "Flatten", "Squeeze", "Unsqueeze")
    for candidate in (x, x if producer is None else producer.get_input(0), _skip_reshapes(x)):
        if _has_output_shape(node, candidate):
            return candidate
    return _normalize_axes(g, node, 1, node.output.shape if node.op == "Unsqueeze" else x.shape)


@register_simplification("Reshape")
def _simplify_reshape(g: TensorBuilder, node: Node) -> Value | None:
    """Merge consecutive reshapes, and use a constant shape if 0 (copy) and -1 (infer) can express it."""
    x, shape = node.get_input(0), node.output.shape
    source = _skip_reshapes(x)
    if shape is None:
        return None
    for candidate in (x, source):
        if candidate.shape == shape:
            return candidate
    requested_dims = get_elements(node.get_input(1)) or ()
    for candidate in (source, x):
        if (
            target := _get_constant_target_shape(
                candidate.shape or (), shape, node.get_input(1).is_constant and -1 in requested_dims
            )
        ) is not None:
            node.inputs[:] = candidate, g.const(target, dtypes.INT64)
            node.attrs.pop("allowzero", None)
            return None
    return None


def _get_constant_target_shape(
    input_shape: dimensions.Shape, output_shape: dimensions.Shape, had_inferred_dim: bool
) -> list[int] | None:
    target = [
        dim if isinstance(dim, int) else 0 if input_shape[i : i + 1] == (dim,) else -1
        for i, dim in enumerate(output_shape)
    ]
    if 0 in output_shape or target.count(-1) > 1:
        return None
    # -1 is ambiguous if another dimension is 0, as in an empty batch.
    if (
        -1 in target
        and not had_inferred_dim
        and dimensions.is_possibly_empty(dim for dim, n in zip(output_shape, target) if n == 0)
    ):
        return None
    return target


def get_static_items(sequence: Value) -> list[Value] | None:
    """Return the tensors of a sequence if they are known at export, else None."""
    node = sequence.get_producer("SequenceEmpty", "SequenceConstruct")
    return None if node is None else node.operands


@register_simplification("SequenceInsert", "SequenceErase", "SequenceAt", "SequenceLength", "ConcatFromSequence")
def _simplify_static_sequence(g: TensorBuilder, node: Node) -> Value | None:
    items = get_static_items(node.get_input(0))
    if items is None or len(items) > _MAX_STATIC_ITEMS:
        return None
    if node.op == "SequenceLength":
        return g.const(len(items))
    if node.op == "ConcatFromSequence":
        join = g.stack if node.attrs.get("new_axis") else g.concat
        return join(items, node.attrs["axis"]) if items else None
    is_insert = node.op == "SequenceInsert"
    index_input = node.get_optional_input(1 + is_insert)
    index = len(items) - 1 + is_insert if index_input is None else index_input.scalar
    if not isinstance(index, int) or not -len(items) <= index < len(items) + is_insert:
        return None
    if node.op == "SequenceAt":
        return items[index]
    if is_insert:
        items.insert(index, node.get_input(1))
    else:
        del items[index]
    return g.SequenceConstruct(*items) if items else g.SequenceEmpty(dtype=dtypes.to_onnx(node.output.dtype))
