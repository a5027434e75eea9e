"""Keep the quotients that are rounded to integers exact, although OpenVINO computes a / b as a * (1 / b)."""

from __future__ import annotations

import math

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.analysis.size_values import find_size_values
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, Rule
from paddlemap.core.passes.infrastructure.rounding import find_rounding_sensitive_values
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dtypes import FLOAT32

_SPLIT_FACTOR = 2**12 + 1  # splits a float32 into two halves whose products are exact (Veltkamp)


@graph_pass
def restore_integer_quotients(graph: Graph, g: Builder) -> bool:
    """Floor(a / b)  =>  Floor(Where(n * b == a, n, a / b)) with n = Round(a / b)"""

    def restore_quotient(rewriter: Rewriter, node: Node) -> Value | None:
        if not _is_inexact_division(node) or not _is_rounded(rewriter, node.output):
            return None
        a, b = node.operands
        nearest_integer = g.Round(quotient := g.Div(a, b))
        return g.Where(g.Equal(nearest_integer * b, a), nearest_integer, quotient)

    return g.opset >= 11 and Rule(("Div",), restore_quotient)(graph)


@graph_pass
def refine_size_ratios(graph: Graph, g: Builder) -> bool:
    """a / b of dynamic dimensions  =>  q + (a - q * b) / b with q = a / b, where its last bit can select an index"""
    ratios = {value for value in find_size_values(graph) if value.node and _is_inexact_division(value.node)}
    ratios &= find_rounding_sensitive_values(graph) if ratios else set()

    def split_mantissa(x: Value) -> tuple[Value, Value]:
        scaled = x * _SPLIT_FACTOR
        high = scaled - (scaled - x)
        return high, x - high

    def refine_ratio(rewriter: Rewriter, node: Node) -> Value | None:
        if node.output not in ratios:
            return None
        residual, divisor = node.operands
        quotient = residual / divisor
        for quotient_part in split_mantissa(quotient):
            for divisor_part in split_mantissa(divisor):
                residual = residual - quotient_part * divisor_part
        return quotient + residual / divisor

    return bool(ratios) and Rule(("Div",), refine_ratio)(graph)


def _is_inexact_division(node: Node) -> bool:
    """The reciprocal of a power of two is exact."""
    if node.op != "Div" or node.output.dtype != FLOAT32:
        return False
    return abs(math.frexp(node.get_input(1).scalar or 0)[0]) != 0.5


def _is_rounded(rewriter: Rewriter, value: Value) -> bool:
    """Return True if `value` is truncated, directly or after a change of shape or a Clip."""
    for consumer in rewriter.get_consumers(value):
        if isinstance(consumer, Node):
            if consumer.op in ("Ceil", "Floor") or (consumer.op == "Cast" and dtypes.is_integer(consumer.output.dtype)):
                return True
            keeps_integers = consumer.op in "Abs Clip Concat Neg Reshape Squeeze Transpose Unsqueeze".split()
            if keeps_integers and _is_rounded(rewriter, consumer.output):
                return True
    return False
