"""Assign the nodes of a graph to stages that alternate between the accelerator and the host.

The nodes that need one device determine the number of stages. A minimum cut then places the others, so that few bytes
cross each boundary.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from paddlemap.core.files.manifest import ACCELERATOR, HOST
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.onnx_ir.origin import OPAQUE
from paddlemap.core.targets.conditions import has_data_dependent_shape
from paddlemap.core.targets.minimum_cut import SINK, SOURCE, FlowNetwork
from paddlemap.core.tensors import dimensions, dtypes

COMPUTE_OPS = frozenset(
    "Attention Conv ConvInteger ConvTranspose DeformConv Einsum Gemm GRU LSTM MatMul MatMulInteger QLinearConv "
    "QLinearMatMul RNN".split()
)
_DATA_DEPENDENT_OPS = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
# Costs are in bytes that cross a boundary.
_TENSOR_COST = 1024  # for each tensor, whatever its size
_NON_FLOAT_FACTOR = 8  # accelerators often lack integer and boolean inputs and outputs
_UNDECLARABLE_COST = 2**60  # a sequence, or a tensor of unknown rank
_HOST_DISCOUNT = 64  # computing a tensor on the host costs this many times less than transferring it
_ASSUMED_DIM = 64  # for a dynamic dimension


class Stage(NamedTuple):
    device: str
    nodes: list[Node]


def list_nested_nodes(node: Node) -> list[Node]:
    """Return `node` and the nodes of its subgraphs."""
    return [node, *(nested for subgraph in node.subgraphs for nested in subgraph.walk())]


def find_operands(graph: Graph) -> dict[Node, list[Value]]:
    """Return the graph inputs and node outputs of `graph` that each node reads, also within its subgraphs."""
    variables = {*graph.inputs, *(value for node in graph.nodes for value in node.outputs)}
    operands = {}
    for node in graph.nodes:
        nested_nodes = list_nested_nodes(node)
        values = [value for part in nested_nodes for value in part.operands]
        values += [value for part in nested_nodes for subgraph in part.subgraphs for value in subgraph.outputs]
        operands[node] = [value for value in dict.fromkeys(values) if value in variables]
    return operands


def find_data_dependent_nodes(operands: Mapping[Node, Sequence[Value]]) -> set[Node]:
    """Return the nodes that read or write a tensor whose shape depends on the data."""
    nodes, dependent_values = set[Node](), set[Value]()
    for node, values in operands.items():
        dynamic_outputs = [value for value in node.outputs if dimensions.get_static_shape(value.shape) is None]
        is_source = not node.domain and (node.op in _DATA_DEPENDENT_OPS or has_data_dependent_shape(node))
        if is_source or not dependent_values.isdisjoint(values):
            nodes.add(node)
            dependent_values.update(dynamic_outputs)
    return nodes


def assign_stages(
    graph: Graph, operands: Mapping[Node, Sequence[Value]], host_nodes: Collection[Node], cpu_nodes: Collection[Node]
) -> list[Stage]:
    """`host_nodes` must be on the host. `cpu_nodes` go there if that adds no stage and saves transfers."""
    if not host_nodes:
        return [Stage(ACCELERATOR, graph.nodes)]
    placement = _Placement(graph, operands, host_nodes, cpu_nodes)
    devices = min(map(placement.list_devices, [(ACCELERATOR, HOST), (HOST, ACCELERATOR)]), key=len)
    last_stages, pending_nodes, stages = placement.find_last_stages(devices), graph.nodes, []
    for index, device in enumerate(devices):
        due_nodes = {node for node in pending_nodes if last_stages[node] == index}
        selected_nodes = placement.select_nodes(pending_nodes, due_nodes, device)
        stages.append(Stage(device, [node for node in pending_nodes if node in selected_nodes]))
        pending_nodes = [node for node in pending_nodes if node not in selected_nodes]
    return stages


class _Placement:
    def __init__(
        self,
        graph: Graph,
        operands: Mapping[Node, Sequence[Value]],
        host_nodes: Collection[Node],
        cpu_nodes: Collection[Node],
    ) -> None:
        self.graph, self.cpu_nodes, self.operands = graph, cpu_nodes, operands
        self.producers = {node: [value.node for value in operands[node] if value.node] for node in graph.nodes}
        self.required_devices = {
            node: ACCELERATOR for node in graph.nodes if any(part.op in COMPUTE_OPS for part in list_nested_nodes(node))
        } | dict.fromkeys(host_nodes, HOST)

    def list_devices(self, cycle: tuple[str, str]) -> list[str]:
        """Return the device of each stage of the shortest schedule that starts with `cycle[0]`."""
        first_stages: dict[Node, int] = {}
        for node in self.graph.nodes:
            index = max((first_stages[producer] for producer in self.producers[node]), default=0)
            first_stages[node] = index + (not self._can_run(node, cycle[index % 2]))
        return [cycle[index % 2] for index in range(max(first_stages.values()) + 1)]

    def find_last_stages(self, devices: Sequence[str]) -> dict[Node, int]:
        last_stages = dict.fromkeys(self.graph.nodes, len(devices) - 1)
        for node in reversed(self.graph.nodes):
            last_stages[node] -= not self._can_run(node, devices[last_stages[node]])
            for producer in self.producers[node]:
                last_stages[producer] = min(last_stages[producer], last_stages[node])
        return last_stages

    def select_nodes(self, pending_nodes: Sequence[Node], due_nodes: set[Node], device: str) -> set[Node]:
        """Return the nodes of the next stage: `due_nodes`, and those that make its boundary smallest."""
        vertices: dict[Node | None, object] = {}  # a node of an earlier stage is absent
        for node in pending_nodes:
            is_blocked = not self._can_run(node, device) or SINK in map(vertices.get, self.producers[node])
            vertices[node] = SOURCE if node in due_nodes else SINK if is_blocked else node
        network, consumers = FlowNetwork(), defaultdict[Value, list[object]](list)
        for node in pending_nodes:
            vertex = vertices[node]
            for value in self.operands[node]:
                consumers[value].append(vertex)
                network.add_edge(vertex, vertices.get(value.node, SOURCE), math.inf)
            if node not in self.required_devices:
                preferred_device, cost = self._get_preference(node)
                tail, head = (SOURCE, vertex) if preferred_device == device else (vertex, SINK)
                network.add_edge(tail, head, cost)
        for value in self.graph.outputs if device == ACCELERATOR else ():
            consumers[value].append(SINK)
        for value, heads in consumers.items():
            network.add_edge(vertices.get(value.node, SOURCE), value, _get_transfer_cost(value))
            for head in heads:
                network.add_edge(value, head, math.inf)
        source_side = network.find_source_side()
        return {node for node in pending_nodes if vertices[node] in source_side}

    def _can_run(self, node: Node, device: str) -> bool:
        return self.required_devices.get(node, device) == device

    def _get_preference(self, node: Node) -> tuple[str, int]:
        """Return the better device for `node`, and the cost of using the other."""
        if node in self.cpu_nodes:  # the toolchain would transfer its operands and results itself
            return HOST, sum(map(_get_transfer_cost, (*self.operands[node], *node.outputs)))
        return ACCELERATOR, 1 + sum(map(_estimate_byte_count, node.outputs)) // _HOST_DISCOUNT


def _estimate_byte_count(value: Value) -> int:
    return value.dtype.itemsize * math.prod(dim if isinstance(dim, int) else _ASSUMED_DIM for dim in value.shape or ())


def _get_transfer_cost(value: Value) -> int:
    if value.shape is None or value.is_sequence or value.dtype == OPAQUE:
        return _UNDECLARABLE_COST
    return (_TENSOR_COST + _estimate_byte_count(value)) * (1 if dtypes.is_float(value.dtype) else _NON_FLOAT_FACTOR)
