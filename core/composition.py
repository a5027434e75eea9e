"""Use a whole model as a function inside another graph."""

from __future__ import annotations

from collections import defaultdict

from paddlemap.core.builder.builder import Builder
from paddlemap.core.errors import PaddlemapError
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.ops.inference import Type
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dimensions import SymbolicDim


class ComponentModel:
    """A compiled graph whose nodes are copied unchanged, so that they keep the forms that its passes chose.

    The names of its layers and values get the prefix `name`. All copies share one set of constants.
    """

    def __init__(self, g: Builder, name: str, graph: Graph) -> None:
        if graph.builder.opset != g.opset:
            raise PaddlemapError(f"The {name} has opset {graph.builder.opset}, and the composed model {g.opset}.")
        self.g, self.name, self.graph = g, name, graph
        self._constants: dict[Value, Value] = {}

    def emit_call(self, *arguments: Value) -> list[Value]:
        """Emit a copy of the graph in the current scope with `arguments` as its inputs, and return its outputs."""
        g = self.g
        values = dict(zip(self.graph.inputs, arguments, strict=True))
        # Another call may have other sizes, so each call has its own symbols.
        dims: dict[SymbolicDim, SymbolicDim] = defaultdict(dimensions.create_unique_dim)
        for parameter, argument in values.items():
            self._check_argument(parameter, argument)
        g.domains |= self.graph.builder.domains

        def copy_type(value: Value) -> Type:
            shape = value.shape and tuple(dim if isinstance(dim, int) else dims[dim] for dim in value.shape)
            return Type(value.dtype, shape, value.is_sequence)

        def get_copy(value: Value) -> Value:
            return values[value] if value.data is None else self._copy_constant(value)

        def copy_nodes(graph: Graph) -> None:
            for node in graph.nodes:
                inputs = [None if value is None else get_copy(value) for value in node.inputs]
                attrs = {key: copy_subgraph(x) if isinstance(x, Graph) else x for key, x in node.attrs.items()}
                copy = Node(node.op, inputs, attrs, self._add_prefix(node.layer) or self.name)
                copy.domain, copy.doc = node.domain, node.doc
                for value, output in zip(node.outputs, g.append_node(copy, [*map(copy_type, node.outputs)])):
                    values[value], output.name = output, self._add_prefix(value.name)

        def copy_subgraph(graph: Graph) -> Graph:
            with g.enter_subgraph() as nodes:
                for value in graph.inputs:
                    values[value] = Value(g, value.dtype, copy_type(value).shape)
                    values[value].is_sequence = value.is_sequence
                copy_nodes(graph)
            return Graph(g, [*map(get_copy, graph.inputs)], nodes, [*map(get_copy, graph.outputs)])

        copy_nodes(self.graph)
        return [*map(get_copy, self.graph.outputs)]

    def _check_argument(self, parameter: Value, argument: Value) -> None:
        is_compatible = parameter.shape is None or (
            parameter.rank == argument.rank
            and all(a == b or SymbolicDim in (type(a), type(b)) for a, b in zip(parameter.dims, argument.dims))
        )
        if parameter.dtype != argument.dtype or not is_compatible:
            raise PaddlemapError(f"The {self.name}'s input {parameter.name} is {parameter}, but gets {argument}.")

    def _add_prefix(self, name: str) -> str:
        return name and f"{self.name}/{name}"

    def _copy_constant(self, value: Value) -> Value:
        if value not in self._constants:
            copy = self._constants[value] = Value(self.g, value.dtype, value.shape, self._add_prefix(value.name))
            copy.data, copy.elements = value.data, value.elements
        return self._constants[value]
