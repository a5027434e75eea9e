"""Merge MatMul nodes into fewer and larger ones."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.general.elementwise import get_commutative_operand_pairs
from paddlemap.core.passes.infrastructure.convolution_matching import (
    FOLDABLE_DTYPES,
    create_lazy_tensor,
    create_named_constant,
)
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dtypes import Array


class Linear(NamedTuple):
    """`result = x @ weight + bias`, with a single-use weight."""

    x: Value
    weight: Value
    bias: Value | None
    result: Value
    input_width: int
    output_width: int

    def load_bias(self) -> Array:
        return np.zeros(self.output_width, self.weight.dtype) if self.bias is None else np.asarray(self.bias.const)


def _match_matmul(rewriter: Rewriter, node: Node | None) -> Linear | None:
    if node is None or node.op != "MatMul" or node.domain:
        return None
    x, weight = node.operands
    shape = (
        dimensions.get_static_shape(weight.shape) if weight.is_constant and weight.dtype in FOLDABLE_DTYPES else None
    )
    return (
        Linear(x, weight, None, node.output, *shape)
        if shape and len(shape) == 2 and rewriter.is_single_use(weight)
        else None
    )


def _match_bias(linear: Linear, add: Node | None) -> Linear | None:
    for product, bias in get_commutative_operand_pairs(add) if add and add.op == "Add" else ():
        if add and product is linear.result and bias.is_constant and bias.shape == (linear.output_width,):
            return linear._replace(bias=bias, result=add.output)
    return None


def match_linear(rewriter: Rewriter, result: Value) -> Linear | None:
    if add := result.get_producer("Add"):
        matmuls = (_match_matmul(rewriter, rewriter.get_single_use_producer(term, "MatMul")) for term in add.operands)
        return next((_match_bias(linear, add) for linear in matmuls if linear), None)
    return _match_matmul(rewriter, result.node)


@rewrite_rule("MatMul", "Add", reassociates=True)
def merge_consecutive_matmuls(rewriter: Rewriter, node: Node) -> Value | None:
    """(x @ a + s) @ b + t  =>  x @ (a @ b) + (s @ b + t), unless the pair is a bottleneck and so cheaper."""
    second = match_linear(rewriter, node.output)
    first = second and rewriter.is_single_use(second.x) and match_linear(rewriter, second.x)
    if not (first and second) or (second.bias is None and _match_bias(second, rewriter.get_only_consumer(node.output))):
        return None
    if first.input_width * second.output_width > first.output_width * (first.input_width + second.output_width):
        return None
    weight = create_lazy_tensor(np.matmul, (first.input_width, second.output_width), first.weight, second.weight)
    first_bias, second_bias = first.load_bias(), second.load_bias()
    bias = create_lazy_tensor(lambda b: first_bias @ b + second_bias, (second.output_width,), second.weight)
    return rewriter.g.MatMul(first.x, weight) + bias


@rewrite_rule("MatMul", tunable=True)
def merge_sibling_matmuls(rewriter: Rewriter, node: Node) -> dict[Value, Value] | None:
    """x @ q + a, x @ k + b, x @ v + c  =>  Split(x @ [q k v] + [a b c]), as attention begins."""
    g, x = rewriter.g, node.get_input(0)
    if not 3 <= rewriter.count_consumers(x) <= 8 or not (matmul := _match_matmul(rewriter, node)) or x.shape is None:
        return None
    siblings = [
        _match_matmul(rewriter, user)
        for user in rewriter.get_consumers(x)
        if isinstance(user, Node) and user in rewriter.unvisited_nodes
    ]
    linears = [
        _match_bias(linear, rewriter.get_only_consumer(linear.result)) or linear
        for linear in siblings
        if linear and linear.x is x
    ]
    if len(linears) != 3 or len({linear.output_width for linear in linears}) > 1:
        return None
    weight = create_lazy_tensor(
        lambda *parts: np.concatenate(parts, 1),
        (matmul.input_width, 3 * matmul.output_width),
        *(linear.weight for linear in linears),
    )
    merged_output = g.MatMul(x, weight)
    if biases := [linear.bias for linear in linears if linear.bias is not None]:
        merged_output += create_named_constant(
            g, np.concatenate([linear.load_bias() for linear in linears]), biases[0].name
        )
    return {linear.result: part for linear, part in zip(linears, g.split(merged_output, 3, -1))}
