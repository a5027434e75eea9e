"""Store and compute in float16, except where that would overflow, underflow or round a coordinate."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from paddlemap.core.builder.builder import Builder, get_builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.ops.schemas import get_schema
from paddlemap.core.passes.analysis.float16_safety import (
    DTYPE_PRESERVING_OPS,
    Float16SafetyAnalysis,
    filter_float32,
    get_data_inputs,
    is_compute_bound,
)
from paddlemap.core.passes.infrastructure.choices import ChoicePass, TuningChoices, create_tensor_keys
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dtypes import FLOAT16, FLOAT32, Array, DType
from paddlemap.core.tensors.weights import Weight, get_raw_bytes

_MIN_CAST_WEIGHT_SIZE = 1024  # elements; a float32 node's weight above this is stored in float16
_INDEXED_KEY = re.compile(r"convert_to_float16: node (\d{1,9}), (.*)", re.DOTALL)


@ChoicePass
def convert_to_float16(graph: Graph, g: Builder, choices: TuningChoices) -> None:
    """Conv(x, w)  =>  Cast(Conv(Cast(x), float16 w)). Graph and subgraph inputs and outputs keep their dtypes.

    A node stays in float32 if `choices` maps its key in `create_layer_keys` to False.
    """
    float32_nodes = set[Node]()
    if choices.overrides:
        float32_nodes = {node for node, key in create_layer_keys(graph).items() if not choices.get_choice(key, True)}
        float32_nodes |= _find_nodes_of_indexed_keys(graph, choices)
    converter = _Float16Converter(graph, float32_nodes)
    converter.convert_graph(graph)
    converter.insert_casts(graph, converter.casts.pop(None, []))
    graph.prune()
    g.clear_cache()


def create_layer_keys(graph: Graph) -> dict[Node, str]:
    tensor_keys = create_tensor_keys(graph)
    return {node: f"convert_to_float16: tensor {tensor_keys[node.output]}" for node in graph.nodes}


def _find_nodes_of_indexed_keys(graph: Graph, choices: TuningChoices) -> set[Node]:
    """Read the keys of metadata version 1, `node INDEX, OP in LAYER`.

    If any index has moved, every node with that operator and layer stays in float32.
    """
    indices_by_description = defaultdict[str, list[int]](list)
    for index, node in enumerate(graph.nodes):
        indices_by_description[f"{node.op} in {node.layer}"].append(index)
    matches = [match for key in choices.overrides if (match := _INDEXED_KEY.fullmatch(key))]
    has_same_indices = all(int(match[1]) in indices_by_description[match[2]] for match in matches)
    return {
        graph.nodes[index]
        for match in matches
        for index in ([int(match[1])] if has_same_indices else indices_by_description[match[2]])
        if not choices.get_choice(match[0], True)
    }


class _Float16Tensor(Weight):
    """A float32 constant as float16, converted chunk by chunk while it is written."""

    __slots__ = ("source",)

    def __init__(self, source: Array | Weight) -> None:
        super().__init__(FLOAT16, source.shape)
        self.source = source

    def load(self) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self.source.load() if isinstance(self.source, Weight) else self.source, FLOAT16)

    def iterate_chunks(self) -> Iterator[memoryview]:
        if not isinstance(self.source, Weight):
            return super().iterate_chunks()
        return (get_raw_bytes(np.frombuffer(chunk, FLOAT32).astype(FLOAT16)) for chunk in self.source.iterate_chunks())


class _Float16Converter:
    def __init__(self, graph: Graph, excluded_nodes: set[Node]) -> None:
        self.excluded_nodes = excluded_nodes
        self.g, self.safety = get_builder(graph), Float16SafetyAnalysis(graph)
        self.subgraph_inputs = {
            value for node in graph.walk() for subgraph in node.subgraphs for value in subgraph.inputs
        }
        self.float32_transposes = {
            value.node
            for node in graph.walk()
            if node.op == "MatMul"
            for value in node.operands
            if _triggers_runtime_crash(node, value)
        }
        self.float16_values: dict[Value, Value] = {}  # by float32 value
        self.converted_values: set[Value] = set()  # the float32 values whose producer now computes in float16
        self.upcast_weights: dict[Value, Value] = {}  # by weight, its float16 copy cast back to float32
        self.casts: dict[Value | None, list[Node]] = defaultdict(
            list
        )  # by the value they follow; None is the graph's start

    def convert_graph(self, graph: Graph) -> None:
        for node in graph.nodes:
            for subgraph in node.subgraphs:
                self.convert_graph(subgraph)
            if node in self.excluded_nodes:
                continue
            if self._can_run_in_float16(node):
                data_inputs = get_data_inputs(node)
                node.inputs = [
                    self._get_float16_value(value) if value is not None and value in data_inputs else value
                    for value in node.inputs
                ]
                node.outputs = [self._convert_output(v) if v.dtype == FLOAT32 else v for v in node.outputs]
            elif node.op in ("Shape", "Size") and not node.domain and node.get_input(0) in self.converted_values:
                node.inputs = [self.float16_values[node.get_input(0)]]
            elif is_compute_bound(node) or (node.op == "DeformConv" and not node.domain):
                node.inputs = [None if value is None else self._store_in_float16(value) for value in node.inputs]

    def _can_run_in_float16(self, node: Node) -> bool:
        if (
            node.domain
            or node in self.safety.float32_nodes
            or not (data_inputs := get_data_inputs(node))
            or not filter_float32(node.outputs)
        ):
            return False
        op_schema = get_schema(node.op, self.g.opset)
        if op_schema is None or FLOAT16 not in op_schema.get_allowed_dtypes(op_schema.output_types[0]):
            return False
        if is_compute_bound(node):  # runtimes fuse quantized operands into integer kernels
            return not any(value.get_producer("DequantizeLinear") for value in data_inputs)
        return (
            node.op in DTYPE_PRESERVING_OPS
            and not self.converted_values.isdisjoint(data_inputs)
            and node not in self.float32_transposes
        )

    def _convert_output(self, value: Value) -> Value:
        """Make the producer output float16, and add a Cast that gives the original value to its remaining consumers."""
        node = value.node
        assert node is not None
        float16_value = self.float16_values[value] = Value(self.g, FLOAT16, value.shape, value.name)
        float16_value.node, value.name = node, ""
        self.converted_values.add(value)
        self._add_cast(float16_value, value, node.layer)
        return float16_value

    def _get_float16_value(self, value: Value) -> Value:
        if value not in self.float16_values:
            if value.data is not None:
                float16_value = self.g.const(_Float16Tensor(value.data))
                float16_value.name = value.name
            else:
                cast = value.get_producer("Cast")
                source = cast.get_input(0) if cast and _is_exact_in_float16(cast.get_input(0).dtype) else value
                float16_value = source
                if source.dtype != FLOAT16:
                    float16_value = Value(self.g, FLOAT16, value.shape)
                    self._add_cast(source, float16_value, value.node.layer if value.node else value.name)
            self.float16_values[value] = float16_value
        return self.float16_values[value]

    def _store_in_float16(self, value: Value) -> Value:
        tensor = value.data
        if (
            tensor is None
            or value.dtype != FLOAT32
            or tensor.size <= _MIN_CAST_WEIGHT_SIZE
            or not self.safety.is_in_range(value)
        ):
            return value
        if value not in self.upcast_weights:
            self.upcast_weights[value] = Value(self.g, FLOAT32, value.shape)
            self._add_cast(self._get_float16_value(value), self.upcast_weights[value], value.name)
        return self.upcast_weights[value]

    def _add_cast(self, source: Value, result: Value, layer: str) -> None:
        node = result.node = Node("Cast", [source], {"to": dtypes.to_onnx(result.dtype)}, layer)
        node.outputs = [result]
        self.casts[source if source.node is not None or source in self.subgraph_inputs else None].append(node)

    def insert_casts(self, graph: Graph, leading_casts: list[Node]) -> None:
        """Insert each Cast directly after its source, so that it is outside as many loops as possible."""
        nodes = leading_casts + [cast for value in graph.inputs for cast in self.casts.pop(value, ())]
        for node in graph.nodes:
            for subgraph in node.subgraphs:
                self.insert_casts(subgraph, [])
            nodes += [node, *(cast for value in node.outputs for cast in self.casts.pop(value, ()))]
        graph.nodes = nodes


def _triggers_runtime_crash(matmul: Node, operand: Value) -> bool:
    """ONNX Runtime 1.24 and later crash on x86 as they load MatMul(Cast(Transpose(x)), y), if the Transpose moves
    the batch axis inwards and the operands differ in rank. They add that Cast themselves after a float16 Transpose.
    """
    perm: tuple[int, ...] = node.attrs.get("perm", ()) if (node := operand.get_producer("Transpose")) else ()
    return len(perm) > 2 and perm[0] == 1 and any(len(value.shape or ()) != len(perm) for value in matmul.operands)


def _is_exact_in_float16(dtype: DType) -> bool:
    return dtype == FLOAT16 or (dtype.itemsize == 1 and dtype.kind in "biu")
