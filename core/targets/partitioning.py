"""Split a graph into the parts that a target takes and the parts that the host runs."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from paddlemap.core.errors import PaddlemapError, escape_control_characters
from paddlemap.core.files.manifest import ACCELERATOR, HOST
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.onnx_ir.origin import OPAQUE
from paddlemap.core.targets import placement
from paddlemap.core.targets.findings import find_violations
from paddlemap.core.targets.target import CPU, REJECTED, Target


class PartitionGraph(NamedTuple):
    device: str
    graph: Graph


def partition_graph(graph: Graph, target: Target, value_names: Mapping[Value | None, str]) -> list[PartitionGraph]:
    """Return graphs that compute `graph` when run in order. Each value is renamed to its unique `value_names` entry."""
    for value, name in value_names.items():
        if value is not None:
            value.name = name
    operands = placement.find_operands(graph)
    host_nodes, cpu_nodes = _classify_nodes(graph, target)
    host_nodes |= placement.find_data_dependent_nodes(operands)
    while True:
        partitions = _build_graphs(graph, operands, placement.assign_stages(graph, operands, host_nodes, cpu_nodes))
        # A constraint may apply only once a node's operand has become a graph input.
        accelerator_graphs = [partition.graph for partition in partitions if partition.device == ACCELERATOR]
        if not (rejected_nodes := {node for part in accelerator_graphs for node in _classify_nodes(part, target)[0]}):
            return partitions
        host_nodes |= rejected_nodes


def _classify_nodes(graph: Graph, target: Target) -> tuple[set[Node], set[Node]]:
    """Return the top-level nodes of `graph` that must run on the host, and the nodes that prefer the host."""
    owners = {nested: node for node in graph.nodes for nested in placement.list_nested_nodes(node)}
    host_nodes, cpu_nodes = set[Node](), set[Node]()
    for node, constraint in find_violations(target, graph):
        is_known_fallback = constraint.status == CPU and constraint.is_verified
        if constraint.status == REJECTED or (is_known_fallback and not target.keeps_cpu_nodes):
            host_nodes.add(owners[node])
        elif constraint.status == CPU:
            cpu_nodes.add(owners[node])
    return host_nodes, cpu_nodes


def _build_graphs(
    graph: Graph, operands: Mapping[Node, Sequence[Value]], stages: Sequence[placement.Stage]
) -> list[PartitionGraph]:
    stage_indices: dict[Node | None, int] = {node: index for index, stage in enumerate(stages) for node in stage.nodes}
    # An output that is a constant or a graph input has no producer.
    copying_stage = next((index for index, stage in enumerate(stages) if stage.device == HOST), 0)
    boundary_values = {
        value: None
        for node, values in operands.items()
        for value in values
        if value.node and stage_indices[value.node] != stage_indices[node]
    }
    for value in boundary_values:
        if value.dtype == OPAQUE and not (graph.origin and value in graph.origin.types):
            problem = f"The tensor {value.name} passes between two partitions, and its type is unknown."
            raise PaddlemapError(escape_control_characters(f"{problem} Declare it in the model's value_info."))
    partitions = []
    for index, (device, nodes) in enumerate(stages):
        output_indices = [
            i for i, value in enumerate(graph.outputs) if stage_indices.get(value.node, copying_stage) == index
        ]
        outputs = {graph.output_names[i]: graph.outputs[i] for i in output_indices}
        read_values = {*outputs.values(), *(value for node in nodes for value in operands[node])}
        inputs = [
            v for v in (*graph.inputs, *boundary_values) if v in read_values and stage_indices.get(v.node) != index
        ]
        outputs |= {value.name: value for value in boundary_values if stage_indices[value.node] == index}
        part = Graph(graph.builder, inputs, nodes, list(outputs.values()))
        part.output_names = list(outputs)
        if graph.origin:
            part.origin = copy.copy(graph.origin)
            declared_types = graph.origin.output_types
            part.origin.output_types = [declared_types[i] for i in output_indices if i < len(declared_types)]
        partitions.append(PartitionGraph(device, part))
    return partitions
