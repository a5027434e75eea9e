"""Represent sequences as plain tensors, for a runtime that has no sequence type."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from paddlemap.core.builder.builder import Builder
from paddlemap.core.builder.tensor_builder import Int
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dtypes import INT64

_MIN_OPSET = 14  # from which Reshape can produce a dimension of 0


class _PackedSequence(NamedTuple):
    """Three vectors: the elements of all items, their shapes, and their offsets (starting with 0)."""

    elements: Value
    shapes: Value
    offsets: Value


@graph_pass
def pack_sequences(graph: Graph, g: Builder) -> bool:
    """Pack all the graph's sequences into tensors, or none if one has a use that cannot be rewritten."""
    sequence_nodes = [
        node for node in graph.walk() if any(value.is_sequence for value in (*node.operands, *node.outputs))
    ]
    has_sequence_input_or_output = any(value.is_sequence for value in (*graph.inputs, *graph.outputs))
    if (
        not sequence_nodes
        or has_sequence_input_or_output
        or g.opset < _MIN_OPSET
        or not all(map(_can_rewrite, sequence_nodes))
    ):
        return False
    g.clear_cache()
    _SequencePacker(g).convert_graph(graph)
    graph.prune()
    return True


def _can_rewrite(node: Node) -> bool:
    if node.domain:
        return False
    if node.op == "SequenceInsert":
        return node.get_optional_input(2) is None
    if node.op == "SequenceAt":
        return node.output.shape is not None
    if node.op == "ConcatFromSequence":
        return node.output.shape is not None and bool(node.attrs.get("new_axis") or node.attrs["axis"] == 0)
    return node.op in ("If", "Loop", "SequenceConstruct", "SequenceEmpty", "SequenceLength")


class _SequencePacker:
    def __init__(self, g: Builder) -> None:
        self.g = g
        self.parts: dict[Value | None, tuple[Value, ...]] = {}  # a sequence's vectors, or a tensor's replacement

    def convert_graph(self, graph: Graph) -> None:
        with self.g.enter_subgraph() as nodes:
            graph.inputs = self._declare_values(graph.inputs)
            for node in graph.nodes:
                for subgraph in node.subgraphs:
                    self.convert_graph(subgraph)
                self.g.layer = node.layer
                if node.subgraphs or not any(value.is_sequence for value in (*node.operands, *node.outputs)):
                    node.inputs = [part for value in node.inputs for part in self.parts.get(value, (value,))]
                    node.outputs = self._declare_values(node.outputs)
                    nodes.append(node)
                else:
                    self.parts[node.output] = self._convert_node(node)
        graph.nodes, graph.outputs = nodes, self._expand_values(graph.outputs)

    def _expand_values(self, values: Iterable[Value]) -> list[Value]:
        return [part for value in values for part in self.parts.get(value, (value,))]

    def _declare_values(self, values: list[Value]) -> list[Value]:
        for value in values:
            if value.is_sequence:
                self.parts[value] = tuple(
                    Value(self.g, t, dimensions.create_dynamic_shape(1)) for t in (value.dtype, INT64, INT64)
                )
                for part in self.parts[value]:
                    part.node = value.node
        return self._expand_values(values)

    def _convert_node(self, node: Node) -> tuple[Value, ...]:
        g, operands, result = self.g, self._expand_values(node.operands), node.output
        if result.is_sequence:
            if node.op != "SequenceInsert":
                operands = [g.const([], result.dtype), g.const([], INT64), g.const([0]), *operands]
            packed = _PackedSequence(*operands[:3])
            for item in operands[3:]:
                elements = g.concat([packed.elements, g.flatten(item)], 0)
                shapes = g.concat([packed.shapes, g.Shape(item)], 0)
                packed = _PackedSequence(elements, shapes, g.concat([packed.offsets, g.Shape(elements)], 0))
            return packed
        tensor = self._read_sequence(node, _PackedSequence(*operands[:3]), *operands[3:])
        if tensor.node is not None and not tensor.name:
            tensor.name, tensor.shape = result.name, result.shape
        return (tensor,)

    def _read_sequence(self, node: Node, packed: _PackedSequence, position: Value | None = None) -> Value:
        g, (elements, shapes, offsets) = self.g, packed
        item_count, rank = g.cast(g.size(offsets, 0) - 1, INT64), node.output.rank
        if node.op == "SequenceLength":
            return item_count
        dims = list(node.output.dims)
        if position is not None:
            index = g.cast(g.as_scalar(position), INT64) % item_count
            return g.reshape(elements[offsets[index] : offsets[index + 1]], _resolve_dims(dims, shapes, index * rank))
        if node.attrs.get("new_axis"):
            del dims[node.attrs["axis"]]
            return g.move_axis(
                g.reshape(elements, [item_count, *_resolve_dims(dims, shapes, 0)]), 0, node.attrs["axis"]
            )
        return g.reshape(elements, [g.ReduceSum(shapes[::rank]), *_resolve_dims(dims[1:], shapes, 1)])


def _resolve_dims(dims: list[dimensions.Dim], shapes: Value, offset: Int) -> list[Int]:
    """Read the dynamic dimensions from `shapes`, starting at `offset`."""
    return [dim if isinstance(dim, int) else shapes[offset + axis] for axis, dim in enumerate(dims)]
