"""Keep ONNX Runtime from reassociating scalar arithmetic whose rounding matters."""

from __future__ import annotations

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.passes.infrastructure.rounding import find_rounding_sensitive_values


@graph_pass
def prevent_runtime_conv_folding(graph: Graph, g: Builder) -> bool:
    """Floor(Conv(x) * c)  =>  Floor(c * Conv(x)), since the runtime folds only a second operand into the weight"""
    candidates = [node for node in graph.walk() if _is_foldable(node)]
    sensitive_values = find_rounding_sensitive_values(graph) if candidates else set()
    sensitive_nodes = [node for node in candidates if node.get_input(0) in sensitive_values]
    for node in sensitive_nodes:
        node.inputs.reverse()
    return bool(sensitive_nodes)


def _is_foldable(node: Node) -> bool:
    if node.op not in ("Add", "Mul") or node.domain:
        return False
    return node.get_input(1).is_constant and node.get_input(0).get_producer("Conv") is not None
