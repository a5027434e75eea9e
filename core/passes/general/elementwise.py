"""Fuse elementwise operators, to read large tensors fewer times."""

from __future__ import annotations

import math

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.infrastructure.convolution_matching import FOLDABLE_DTYPES
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors import dimensions


def get_commutative_operand_pairs(node: Node) -> tuple[tuple[Value, Value], tuple[Value, Value]]:
    a, b = node.operands
    return (a, b), (b, a)


def is_close_to(value: Value | None, number: float) -> bool:
    """Return True if `value` is a one-element constant equal to `number` within float32 rounding."""
    scalar = None if value is None else value.scalar
    return scalar is not None and math.isclose(scalar, number, rel_tol=2e-7)


def match_constant_operand(node: Node | None, number: float) -> Value | None:
    """Return the operand that `node` combines with the constant `number`. For Sub and Div the constant is second."""
    if node is not None:
        for x, constant in get_commutative_operand_pairs(node)[: 2 if node.op in ("Add", "Mul") else 1]:
            if is_close_to(constant, number) and (constant.shape == () or x.shape == node.output.shape is not None):
                return x
    return None


def _is_hard_gate(gate: Value, x: Value) -> bool:
    node = gate.get_producer("HardSigmoid")
    slope, offset = (node.attrs.get("alpha", 0.2), node.attrs.get("beta", 0.5)) if node else (0, 0)
    return node is not None and node.inputs[0] is x and math.isclose(slope, 1 / 6, rel_tol=3e-7) and offset == 0.5


def _is_shifted_relu6(gate: Value, x: Value) -> bool:
    clip = gate.get_producer("Clip")
    is_relu6 = (
        clip is not None and is_close_to(clip.get_optional_input(1), 0) and is_close_to(clip.get_optional_input(2), 6)
    )
    return clip is not None and is_relu6 and match_constant_operand(clip.get_input(0).get_producer("Add"), 3) is x


@rewrite_rule("Mul", "Div", reassociates=True)
def fuse_hard_swish(rewriter: Rewriter, node: Node) -> Value | None:
    """x * HardSigmoid(x), or x * Clip(x + 3, 0, 6) / 6  =>  HardSwish(x)"""
    if node.output.dtype not in FOLDABLE_DTYPES:
        return None
    if node.op == "Mul" and rewriter.g.opset >= 14:
        for x, gate in get_commutative_operand_pairs(node):
            if _is_hard_gate(gate, x):
                return rewriter.g.HardSwish(x)
    product = match_constant_operand(node, 6 if node.op == "Div" else 1 / 6)
    if product is not None and (multiplication := rewriter.get_single_use_producer(product, "Mul")):
        for x, gate in get_commutative_operand_pairs(multiplication):
            if _is_shifted_relu6(gate, x):
                return rewriter.g.HardSwish(x)
    return None


def is_per_channel(gate: Value, x: Value) -> bool:
    """Return True if `gate` has one element for each image and channel of the larger `x`."""
    return bool(
        gate.shape
        and x.shape
        and gate.rank == x.rank > 2
        and dimensions.multiply_dims(gate.shape[2:]) == 1 != dimensions.multiply_dims(x.shape[2:])
    )


@rewrite_rule("Add", reassociates=True)
def factor_gated_residual(rewriter: Rewriter, node: Node) -> Value | None:
    """x + x * s  =>  x * (1 + s), where s is a squeeze-and-excite gate and so much smaller than x."""
    for x, gated_value in get_commutative_operand_pairs(node):
        if node.output.dtype in FOLDABLE_DTYPES and (product := rewriter.get_single_use_producer(gated_value, "Mul")):
            for operand, gate in get_commutative_operand_pairs(product):
                if operand is x and is_per_channel(gate, x):
                    return x * (gate + 1)
    return None
