"""Load int8 variants of one graph without compiling again, for errors that change smoothly with the layers."""

from __future__ import annotations

from collections.abc import Callable

from paddlemap.core.builder.builder import get_builder
from paddlemap.core.onnx_ir.graph import Graph, Value
from paddlemap.core.passes.legalization.float_weights import prevent_runtime_weight_quantization
from paddlemap.core.passes.precision.int8_weights import is_quantizable
from paddlemap.core.passes.precision.quantization_pass import QuantizationChoices, convert_layers
from paddlemap.core.tensors.dtypes import FLOAT32
from paddlemap.runtimes.models import Model

_SELECTING_OPS = frozenset({"ArgMax", "ArgMin", "Greater", "Less", "NonMaxSuppression", "NonZero", "TopK"})


def load_probe(graph: Graph, choices: QuantizationChoices, load_graph: Callable[[Graph], Model]) -> Model:
    """Load the equalized `graph` with `choices` applied, and with `list_continuous_outputs` as its outputs."""
    graph_states = [
        (x, list(x.nodes), list(x.outputs)) for x in (graph, *(y for n in graph.walk() for y in n.subgraphs))
    ]
    node_states = [(node, node.op, list(node.inputs), node.attrs) for node in graph.walk()]
    try:
        graph.outputs = list_continuous_outputs(graph)
        graph.output_names = [f"probe_{index}" for index in range(len(graph.outputs))]
        convert_layers(graph, get_builder(graph), choices)
        prevent_runtime_weight_quantization(graph)
        return load_graph(graph)
    finally:
        for saved_graph, nodes, outputs in graph_states:
            saved_graph.nodes, saved_graph.outputs = nodes, outputs
        for node, op, inputs, attrs in node_states:
            node.op, node.inputs, node.attrs = op, inputs, attrs


def list_continuous_outputs(graph: Graph) -> list[Value]:
    """Return the last values that depend on a layer but on no selection such as NMS, and a final Softmax's input."""
    continuous_values, selected_values, outputs = set[Value](), set[Value](), list[Value]()
    for node in graph.nodes:
        operands = [value for value in node.operands if value in continuous_values]
        if not selected_values.isdisjoint(node.operands) or (operands and node.op in _SELECTING_OPS):
            selected_values.update(node.outputs)
            outputs += operands
        elif operands or node.subgraphs or is_quantizable(node):
            continuous_values.update(value for value in node.outputs if value.dtype == FLOAT32)
    for value in graph.outputs:
        softmax = value.get_producer("Softmax")
        outputs += [softmax.get_input(0) if softmax else value] if value in continuous_values else []
    if any(is_quantizable(node) and node.output in selected_values for node in graph.nodes):
        outputs += graph.outputs
    return [value for value in dict.fromkeys(outputs or graph.outputs) if not value.is_sequence]
