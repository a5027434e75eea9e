"""Create op-info entries for a plugin's operators, and check a graph's custom nodes against a library."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import ModuleType

from paddlemap.core.errors import PaddlemapError, escape_control_characters
from paddlemap.core.lowering.auto_mapping import AutoMapper, Ports
from paddlemap.core.lowering.registry import Registry
from paddlemap.core.onnx_ir.graph import Graph, Node
from paddlemap.core.op_info.library import Library
from paddlemap.core.op_info.nodes import CustomNode, check_node
from paddlemap.core.op_info.writer import Operator, Port

_RUNTIME_DOMAINS = ("com.microsoft", "ai.onnx.ml")


def list_auto_mapped_operators(plugins: Iterable[ModuleType]) -> list[Operator]:
    """Return the auto-mapped operators whose implementation is AI_CPU or unspecified."""
    operators = {
        mapper.op_type: Operator(
            mapper.op_type, _convert_ports(mapper.inputs, mapper.dtypes), _convert_ports(mapper.outputs, mapper.dtypes)
        )
        for mapper in (entry.mapper for entry in Registry((), plugins).values())
        if issubclass(mapper, AutoMapper) and mapper.implementation in (None, "AI_CPU")
    }
    if not operators:
        raise PaddlemapError(
            "No plugin has an AI CPU operator. Give --plugin one that passes operators through with auto_map."
        )
    return list(operators.values())


def _convert_ports(ports: Ports, dtypes: Sequence[str]) -> list[Port]:
    return [Port(name, name in ports.dynamic, dtypes) for name in ports.names or ports.dynamic]


def check_graph(graph: Graph, library: Library) -> None:
    custom_nodes = [node for node in graph.walk() if node.domain and node.domain not in _RUNTIME_DOMAINS]
    problems = [
        f"  {node.layer or node.op}: {problem}"
        for node in custom_nodes
        for problem in check_node(library, _describe_node(node))
    ]
    if problems:
        raise PaddlemapError(
            escape_control_characters("\n".join(["Custom nodes disagree with the op-info library:", *problems]))
        )


def _describe_node(node: Node) -> CustomNode:
    counts: list[dict[str, int]] = [{}, {}]
    with suppress(ValueError, LookupError, TypeError):  # only auto_map's nodes describe their ports
        counts = [dict(json.loads(node.doc)[key]) for key in ("dynamic_inputs", "dynamic_outputs")]
    inputs = [None if value is None else str(value.dtype) for value in node.inputs]
    return CustomNode(node.op, inputs, [str(value.dtype) for value in node.outputs], *counts)
