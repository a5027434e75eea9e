"""Find the tensors that are computed from dimensions and constants alone."""

from __future__ import annotations

from paddlemap.core.onnx_ir.graph import Graph, Value


def find_size_values(graph: Graph) -> set[Value]:
    """Return the non-constant values that depend on the shapes of tensors, and not on their elements."""
    size_values: set[Value] = set()
    for node in graph.walk():
        if node.op in ("Shape", "Size") or (
            node.operands and not node.subgraphs and all(x.is_constant or x in size_values for x in node.operands)
        ):
            size_values.update(node.outputs)
    return size_values
