"""Keep Paddle's rounding in the arithmetic that reaches a discontinuous operator, where OpenVINO would change it."""

from __future__ import annotations

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, Rule
from paddlemap.core.passes.infrastructure.rounding import find_rounding_sensitive_values
from paddlemap.core.tensors.dtypes import FLOAT32

_ARITHMETIC_OPS = ("Add", "Sub", "Mul", "Div")


@graph_pass
def hide_sensitive_constants(graph: Graph, g: Builder) -> bool:
    """Floor(x * a * b)  =>  Floor(x * a * Where(IsNaN(x * a), x * a, b)), whose constants a runtime cannot merge"""
    candidates = [node for node in graph.walk() if _is_reassociable(node)]
    sensitive_values = find_rounding_sensitive_values(graph) if candidates and g.opset >= 9 else set()
    sensitive_nodes = {node for node in candidates if node.output in sensitive_values}

    def hide_constant(rewriter: Rewriter, node: Node) -> Value | None:
        if node not in sensitive_nodes or (x := _get_variable_operand(node)) is None:
            return None
        return g.emit(node.op, [value if value is x else g.Where(g.IsNaN(x), x, value) for value in node.operands])[0]

    return bool(sensitive_nodes) and Rule(_ARITHMETIC_OPS, hide_constant)(graph)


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


def _get_variable_operand(node: Node | None) -> Value | None:
    """Return x of `x + c`, `c - x` and the like, in float32."""
    if node is None or node.op not in _ARITHMETIC_OPS or node.domain or node.output.dtype != FLOAT32:
        return None
    variables = [value for value in node.operands if not value.is_constant]
    return variables[0] if len(variables) == 1 else None


def _is_reassociable(node: Node) -> bool:
    x = _get_variable_operand(node)
    return x is not None and _get_variable_operand(x.node) is not None
