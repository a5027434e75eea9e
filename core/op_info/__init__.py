"""Ascend AI CPU op-info files: validate and write them, build CANN's JSON from them, and check nodes against them."""

from paddlemap.core.op_info.ini import Finding, Location, Section, parse_file
from paddlemap.core.op_info.library import Library, build, check, load
from paddlemap.core.op_info.nodes import CustomNode, check_node
from paddlemap.core.op_info.writer import Operator, Port, render

__all__ = [
    "CustomNode",
    "Finding",
    "Library",
    "Location",
    "Operator",
    "Port",
    "Section",
    "build",
    "check",
    "check_node",
    "load",
    "parse_file",
    "render",
]
