"""Keep Paddle's rounding in the arithmetic that reaches a discontinuous operator, where OpenVINO would change it."""

from __future__ import annotations

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, Rule
from paddlemap.core.passes.infrastructure.rounding import find_rounding_sensitive_values
from paddlemap.core.tensors.dtypes import FLOAT32


@graph_pass
def restore_integer_quotients(graph: Graph, g: Builder) -> bool:
    """Floor(a / b)  =>  Floor(Where(n * b == a, n, a / b)) with n = Round(a / b), as OpenVINO computes a * (1 / b)"""
    has_division = g.opset >= 11 and any(node.op == "Div" for node in graph.walk())
    sensitive_values = find_rounding_sensitive_values(graph) if has_division else set()

    def restore_quotient(rewriter: Rewriter, node: Node) -> Value | None:
        if node.output not in sensitive_values or node.output.dtype != FLOAT32:
            return None
        a, b = node.operands
        nearest_integer = g.Round(quotient := g.Div(a, b))
        return g.Where(g.Equal(nearest_integer * b, a), nearest_integer, quotient)

    return has_division and Rule(("Div",), restore_quotient)(graph)
