"""Match scaled dot-product attention, and the repetition of key and value heads for grouped queries."""

from __future__ import annotations

from typing import NamedTuple

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.general.elementwise import get_commutative_operand_pairs
from paddlemap.core.passes.infrastructure.rewriter import Rewriter
from paddlemap.core.tensors import dtypes

_MAX_ABSORBING_FILL = -1e30  # adding a score to it changes nothing in float32
_MAX_MASK_COUNT = 4


class Heads(NamedTuple):
    """`Transpose(source, perm)`, in which each head along axis 1 is then repeated `group_size` times."""

    source: Value
    perm: tuple[int, ...]
    group_size: int

    def emit_unrepeated(self, g: Builder, swaps_last_axes: bool = False) -> Value:
        first, second, third, fourth = self.perm
        return g.transpose(self.source, (first, second, fourth, third) if swaps_last_axes else self.perm)


class Attention(NamedTuple):
    """`Softmax(query @ key * scale + masks) @ value`. `key` has its features before its positions."""

    query: Value
    key: Value
    value: Value
    scale: float
    masks: list[tuple[Node, Value]]  # each Add or Where, with its operand that holds the scores
    scores: Value
    probabilities: Value

    def emit_mask(self, g: Builder) -> Value | None:
        """Return the sum of the masks, as one that is added to the scores."""
        mask = None
        for node, scores in reversed(self.masks):
            if node.op == "Add":
                term = next(value for value in node.operands if value is not scores)
                mask = term if mask is None else mask + term
            else:
                kept = g.const(0, scores.dtype) if mask is None else mask
                mask = g.Where(*(kept if value is scores else value for value in node.operands))
        return mask


def strip_scale(rewriter: Rewriter, value: Value) -> tuple[Value, float]:
    if node := rewriter.get_single_use_producer(value, "Mul", "Div"):
        for x, factor in get_commutative_operand_pairs(node)[: 2 if node.op == "Mul" else 1]:
            if factor.scalar and x.shape == value.shape:
                return x, factor.scalar if node.op == "Mul" else 1 / factor.scalar
    return value, 1.0


def match_heads(value: Value) -> Heads:
    """`value` must have rank 4. The result has a `group_size` of 1 unless adjacent heads are copies of one."""
    transpose = value.get_producer("Transpose")
    perm = tuple(transpose.attrs.get("perm", (3, 2, 1, 0))) if transpose else (0, 1, 2, 3)
    merged, axis = transpose.get_input(0) if transpose else value, perm[1]
    unrepeated = Heads(merged, perm, 1)
    reshape = merged.get_producer("Reshape")
    repeat = reshape and reshape.get_input(0).get_producer("Expand", "Tile")
    unsqueeze = repeat and repeat.get_input(0).get_producer("Unsqueeze")
    if not (repeat and unsqueeze):
        return unrepeated
    source, copies = unsqueeze.get_input(0), repeat.output.shape
    if source.shape is None or copies is None or (source.rank, len(copies)) != (4, 5):
        return unrepeated
    before, head_count, after, group_size = (
        source.dims[:axis],
        source.dims[axis],
        source.dims[axis + 1 :],
        copies[axis + 1],
    )
    is_repeated = (
        isinstance(head_count, int)
        and isinstance(group_size, int)
        and group_size > 1
        and unsqueeze.output.shape == (*before, head_count, 1, *after)
        and copies == (*before, head_count, group_size, *after)
        and merged.shape == (*before, head_count * group_size, *after)
    )
    return Heads(source, perm, repeat.output.known_size(axis + 1)) if is_repeated else unrepeated


def match_attention(rewriter: Rewriter, node: Node) -> Attention | None:
    """`node` is the MatMul of the probabilities and the values. All tensors are float32 and have rank 4."""
    probabilities, value = node.operands
    softmax = rewriter.get_single_use_producer(probabilities, "Softmax")
    if softmax is None or value.dtype != dtypes.FLOAT32 or softmax.attrs.get("axis", -1) not in (-1, 3):
        return None
    if not (match := _match_scores(rewriter, softmax.get_input(0), [])):
        return None
    matmul, scale, masks = match
    (query, query_scale), (key, key_scale) = (strip_scale(rewriter, operand) for operand in matmul.operands)
    if any(len(tensor.shape or ()) != 4 for tensor in (query, key, value, probabilities)):
        return None
    return Attention(query, key, value, float(scale * query_scale * key_scale), masks, matmul.output, probabilities)


def _match_scores(
    rewriter: Rewriter, value: Value, masks: list[tuple[Node, Value]]
) -> tuple[Node, float, list[tuple[Node, Value]]] | None:
    scores, scale = strip_scale(rewriter, value)
    if matmul := rewriter.get_single_use_producer(scores, "MatMul"):
        return matmul, scale, masks
    node = rewriter.get_single_use_producer(value, "Add", "Where")
    if node is None or len(masks) == _MAX_MASK_COUNT:
        return None
    first, second = node.operands[-2:]
    for scores, other in ((first, second), (second, first)):
        is_mask = other is not scores and (node.op == "Add" or _is_absorbing_fill(other))
        if is_mask and (match := _match_scores(rewriter, scores, [*masks, (node, scores)])):
            return match
    return None


def _is_absorbing_fill(value: Value) -> bool:
    if node := value.get_producer("ConstantOfShape", "Expand"):
        fill = node.attrs.get("value") if node.op == "ConstantOfShape" else node.get_input(0).const
    else:
        fill = value.const
    return fill is not None and bool((fill <= _MAX_ABSORBING_FILL).all())
