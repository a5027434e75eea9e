"""Simplify layout operators again after other rewrites have changed their inputs."""

from __future__ import annotations

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule

_LAYOUT_OPS = ("Transpose", "Reshape")


@rewrite_rule(*_LAYOUT_OPS)
def cancel_layout_changes(rewriter: Rewriter, node: Node) -> list[Value] | None:
    """Transpose(Transpose(x)), Reshape(Reshape(x))  =>  one of them, or none"""
    return rewriter.g.emit(node.op, node.inputs, node.attrs) if node.get_input(0).get_producer(node.op) else None
