"""Match rotary position embeddings by what they compute, since models slice, stack and gather in many ways."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.general.elementwise import get_commutative_operand_pairs
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.dtypes import Array

_FEATURE_AXIS = 3
_MAX_HEAD_SIZE = 1 << 14
_MAX_TRACE_DEPTH, _MAX_TABLE_DEPTH = 6, 12
_RESHAPING_OPS = ("Reshape", "Squeeze", "Unsqueeze")


class Rotary(NamedTuple):
    """`x * cos + x[..., partners] * signs * sin`, which rotates each pair of features by one angle."""

    x: Value
    cos: Value
    sin: Value
    signs: Array
    is_interleaved: bool  # a pair is adjacent, instead of one feature from each half
    head_axis: int  # 1 or 2; the other one has the positions

    def emit_operands(self, g: Builder) -> tuple[Value, Value, Value]:
        """Return x as [batch, heads, length, size] or [batch, length, heads * size], and tables of half that size."""
        size, sequence_axis = len(self.signs), 3 - self.head_axis
        second = slice(1, None, 2) if self.is_interleaved else slice(size // 2, None)
        x, tables = self.x, [self.cos[..., second], self.sin[..., second] * self.signs[second].astype(np.float32)]
        tables = [g.unsqueeze(table, range(4 - table.rank)) for table in tables]
        for table in tables:
            if any(dim not in (1, x_dim) for dim, x_dim in zip(table.dims[:3], x.dims)):
                x = g.expand(x, [*g.sizes(table)[:3], 1])
        shape = [g.size(x, 0), g.size(x, sequence_axis), 1]
        cos, sin = (g.expand(g.squeeze(table, [self.head_axis]), shape) for table in tables)
        return x if self.head_axis == 1 else g.Reshape(x, [0, 0, x.known_size(2) * size]), cos, sin

    def restore_shape(self, g: Builder, result: Value) -> Value:
        return result if self.head_axis == 1 else g.Reshape(result, [0, 0, self.x.known_size(2), len(self.signs)])


def match_rotary(add: Node) -> Rotary | None:
    first, second = (term.get_producer("Mul") for term in add.operands)
    if not (first and second) or add.output.dtype != dtypes.FLOAT32 or len(add.output.shape or ()) != 4:
        return None
    matches = (
        _match_operands(x, cos, partners, sin)
        for direct, crossed in ((first, second), (second, first))
        for x, cos in get_commutative_operand_pairs(direct)
        for partners, sin in get_commutative_operand_pairs(crossed)
    )
    return next(filter(None, matches), None)


def _match_operands(x: Value, cos: Value, partners: Value, sin: Value) -> Rotary | None:
    size = x.dims[_FEATURE_AXIS] if len(x.shape or ()) == 4 else None
    if not isinstance(size, int) or size % 2 or not 0 < size <= _MAX_HEAD_SIZE:
        return None
    if any(not table.shape or table.dims[-1] != size for table in (cos, sin)):
        return None
    features = _trace_features(partners, x, _MAX_TRACE_DEPTH)
    if features is None or features.shape != (size,):
        return None
    indices, signs = np.abs(features) - 1, np.sign(features)
    is_interleaved = np.array_equal(indices, np.arange(size) ^ 1)
    if not (is_interleaved or np.array_equal(indices, np.roll(np.arange(size), size // 2))):
        return None
    sin_parity, sign_parity = _get_parity(sin, indices, _MAX_TABLE_DEPTH), _get_array_parity(signs, indices)
    if _get_parity(cos, indices, _MAX_TABLE_DEPTH) != 1 or sin_parity * sign_parity != -1:
        return None
    for axis in (1, 2):
        if isinstance(x.dims[axis], int) and all((1, 1, 1, *table.dims)[axis - 4] == 1 for table in (cos, sin)):
            return Rotary(x, cos, sin, signs, is_interleaved, axis)
    return None


def _trace_features(value: Value, x: Value, depth: int) -> Array | None:
    """If `value` only rearranges and negates the features of `x`, return their signed indices, counted from 1."""
    if value is x:
        return np.arange(1, x.known_size(_FEATURE_AXIS) + 1)
    node = value.get_producer("Concat", "Gather", "Mul", "Neg", "Slice", "Split", *_RESHAPING_OPS)
    if node is None or not depth or value.shape is None or value.shape[:_FEATURE_AXIS] != x.dims[:_FEATURE_AXIS]:
        return None
    shape, axis = dimensions.get_static_shape(value.shape[_FEATURE_AXIS:]), node.attrs.get("axis", 0) - _FEATURE_AXIS
    if shape is None or (node.op in ("Concat", "Gather", "Split") and axis < 0):
        return None
    if node.op == "Concat":
        parts = [part for operand in node.operands if (part := _trace_features(operand, x, depth - 1)) is not None]
        return np.concatenate(parts, axis) if len(parts) == len(node.operands) else None
    source, *arguments = sorted(node.operands, key=lambda operand: operand.is_constant)
    if source is not node.get_input(0) and node.op != "Mul":
        return None
    if (features := _trace_features(source, x, depth - 1)) is None:
        return None
    if node.op in _RESHAPING_OPS:
        return features.reshape(shape) if features.size == np.prod(shape) else None
    if not all(argument.is_constant for argument in arguments):
        return None
    if node.op in ("Mul", "Neg"):
        return -features.reshape(shape) if node.op == "Neg" or arguments[0].scalar == -1 else None
    if node.op == "Gather":
        return np.asarray(np.take(features, np.asarray(arguments[0].const), axis, mode="wrap"))
    if node.op == "Split":
        start = sum(part.known_size(axis + _FEATURE_AXIS) for part in node.outputs[: node.outputs.index(value)])
        return np.asarray(np.take(features, range(start, start + shape[axis]), axis))
    starts, ends, axes, steps = (_get_constant_input(node, index) for index in range(1, 5))
    if not (starts and ends and axes) or len(axes) != 1 or (axis := source.normalize_axis(axes[0]) - _FEATURE_AXIS) < 0:
        return None
    return np.asarray(features[(slice(None),) * axis + (slice(starts[0], ends[0], steps[0] if steps else 1),)])


def _get_array_parity(array: Array, partners: Array) -> int:
    swapped = array[..., partners]
    return 1 if np.array_equal(swapped, array) else -1 if np.array_equal(swapped, -array) else 0


def _get_parity(table: Value, partners: Array, depth: int) -> int:
    """Return 1 if each feature of `table` provably equals its partner, -1 if it is its negation, and else 0."""
    if table.shape is not None and table.shape[-1:] in ((), (1,)):
        return 1
    if table.shape is None or table.shape[-1] != len(partners) or not depth:
        return 0
    if (array := table.const) is not None:
        return _get_array_parity(array, partners)
    if (node := table.node) is None or node.domain or not node.operands or (source := node.get_input(0)).shape is None:
        return 0
    is_interleaved = partners[0] == 1
    if node.op == "Concat" and node.attrs["axis"] == table.rank - 1:
        return int(node.operands == [source, source] and (not is_interleaved or len(partners) == 2))
    if node.op == "Reshape" and source.dims[-1:] == (2,) and is_interleaved:
        return _get_parity(source, np.array([1, 0]), depth - 1)
    if node.op == "Mul":
        parity = _get_parity(source, partners, depth // 2 + depth // 4)
        return parity and parity * _get_parity(node.get_input(1), partners, depth // 2 + depth // 4)
    if node.op in ("Cos", "Sin") or (node.op == "Cast" and dtypes.is_float(table.dtype)):
        parity = _get_parity(source, partners, depth - 1)
        return abs(parity) if node.op == "Cos" else parity
    return _get_parity(source, partners, depth - 1) if _keeps_last_axis(node, source) else 0


def _keeps_last_axis(node: Node, source: Value) -> bool:
    """Return True if each vector along the last axis of the output is one of `source`, or a broadcast element."""
    if node.op in ("Expand", "Tile"):
        return True
    if source.dims[-1:] != node.output.dims[-1:]:
        return False
    if node.op == "Gather":
        return bool(node.attrs.get("axis", 0) < source.rank - 1)
    if node.op == "GatherND":
        index_size = (node.get_input(1).shape or (None,))[-1]
        return isinstance(index_size, int) and index_size + node.attrs.get("batch_dims", 0) < source.rank
    if node.op == "Slice":
        axes = _get_constant_input(node, 3)
        return axes is not None and source.rank - 1 not in map(source.normalize_axis, axes)
    if node.op == "Transpose":
        return bool(node.attrs.get("perm", (0,))[-1] == source.rank - 1)
    return node.op in _RESHAPING_OPS


def _get_constant_input(node: Node, index: int) -> list[int] | None:
    value = node.get_optional_input(index)
    return None if value is None else value.ints
