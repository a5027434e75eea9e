"""Match RMS normalization over the last axis."""

from __future__ import annotations

from typing import NamedTuple

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.general.elementwise import get_commutative_operand_pairs
from paddlemap.core.passes.infrastructure.rewriter import Rewriter
from paddlemap.core.tensors import dtypes


class RmsNorm(NamedTuple):
    """`result = x / Sqrt(ReduceMean(x * x) + epsilon) * weight`"""

    x: Value
    epsilon: float
    weight: Value | None
    result: Value


def match_rms_norm(rewriter: Rewriter, node: Node) -> RmsNorm | None:
    """`node` is the Mul or Div that normalizes `x`. The multiplication by a weight may follow it."""
    for x, factor in get_commutative_operand_pairs(node)[: 2 if node.op == "Mul" else 1]:
        radicand = _match_root(factor) if node.op == "Div" else _match_inverse_root(factor)
        add = None if radicand is None else radicand.get_producer("Add")
        if not (add and x.dtype == dtypes.FLOAT32 and x.shape and isinstance(x.dims[-1], int)):
            continue
        for mean, epsilon in get_commutative_operand_pairs(add):
            if epsilon.scalar is not None and node.output.shape == x.shape and _is_mean_square(mean, x):
                return _match_weight(rewriter, RmsNorm(x, epsilon.scalar, None, node.output))
    return None


def _match_power(value: Value, exponent: float) -> Value | None:
    power = value.get_producer("Pow")
    return power.get_input(0) if power and power.get_input(1).scalar == exponent else None


def _match_root(value: Value) -> Value | None:
    return root.get_input(0) if (root := value.get_producer("Sqrt")) else _match_power(value, 0.5)


def _match_inverse_root(value: Value) -> Value | None:
    inverse = value.get_producer("Reciprocal", "Div")
    if inverse and (inverse.op == "Reciprocal" or inverse.get_input(0).scalar == 1):
        return _match_root(inverse.operands[-1])
    return _match_power(value, -0.5)


def _is_mean_square(value: Value, x: Value) -> bool:
    mean = value.get_producer("ReduceMean")
    axes = mean.get_optional_input(1) if mean and mean.attrs.get("keepdims", 1) else None
    if mean is None or axes is None or axes.ints not in ([-1], [x.rank - 1]):
        return False
    square, product = mean.get_input(0), mean.get_input(0).get_producer("Mul")
    return square.shape == x.shape and (product.operands == [x, x] if product else _match_power(square, 2) is x)


def _match_weight(rewriter: Rewriter, norm: RmsNorm) -> RmsNorm:
    product = rewriter.get_only_consumer(norm.result)
    for _, weight in get_commutative_operand_pairs(product) if product and product.op == "Mul" else ():
        if product and weight.is_constant and weight.shape == norm.x.dims[-1:]:
            return norm._replace(weight=weight, result=product.output)
    return norm
