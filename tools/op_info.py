"""The public API for Ascend op-info files, documented in docs/op-info.md."""

from paddlemap.core.op_info import CustomNode, Operator, Port, build, check, check_node, load, render

__all__ = ["CustomNode", "Operator", "Port", "build", "check", "check_node", "load", "render"]
