"""Reverse-mode differentiation of the nodes that a function emits."""

from collections.abc import Callable, Collection, Sequence

from paddlemap import Builder, Graph, Node, Unsupported, Value
from paddlemap.core.tensors import dtypes
from paddlemap.mappers.gradients.derivatives import RULES

type Function = Callable[[Builder, list[Value]], list[Value]]

# They are decomposed into operators that have a derivative.
_COMPOSITE_OPS = frozenset({"Celu", "Einsum", "Gelu", "HardSwish", "LayerNormalization", "Mish", "Softsign"})


def backpropagate(
    g: Builder,
    function: Function,
    arguments: Sequence[Value],
    variable_indices: Collection[int],
    output_gradients: Sequence[Value | None],
) -> dict[int, Value]:
    """Return the gradient of each of the `arguments` at `variable_indices`, given those of the function's results.

    The function runs on a builder of its own, where no variable is constant-folded or shared with another.
    """
    tracer = Builder(g.opset, avoid=g.avoid | _COMPOSITE_OPS)
    parameters = [
        tracer.const(value.data)
        if index not in variable_indices and value.data is not None
        else tracer.add_input(value.dtype, value.shape)
        for index, value in enumerate(arguments)
    ]
    trace = Graph(tracer, parameters, tracer.nodes, function(tracer, parameters))
    trace.prune()
    values, nodes = _replay_trace(g, trace, arguments)
    variables = {parameters[index] for index in variable_indices}
    for node in trace.nodes:
        if not variables.isdisjoint(node.inputs):
            variables.update(value for value in node.outputs if dtypes.is_float(value.dtype))
    gradients: dict[Value, Value] = {}

    def accumulate_gradient(value: Value, gradient: Value | None) -> None:
        if gradient is not None and value in variables:
            gradients[value] = gradients[value] + gradient if value in gradients else gradient

    def get_gradient(value: Value) -> Value:
        return gradients[value] if value in gradients else g.full_like(values[value], 0)

    for output, output_gradient in zip(trace.outputs, output_gradients):
        accumulate_gradient(output, output_gradient)
    for node in reversed(trace.nodes):
        if gradients.keys().isdisjoint(node.outputs):
            continue
        if node.op not in RULES:
            raise Unsupported(f"the derivative of {node.op} is not mapped")
        node_gradients = [*map(get_gradient, node.outputs)]
        for index, operand in enumerate(node.inputs):
            if operand is not None and operand in variables:
                accumulate_gradient(operand, RULES[node.op](g, nodes[node], node_gradients, index))
    return {index: get_gradient(parameters[index]) for index in variable_indices}


def _replay_trace(g: Builder, trace: Graph, arguments: Sequence[Value]) -> tuple[dict[Value, Value], dict[Node, Node]]:
    """Emit the trace on `arguments`. Return the counterpart of each value, and each node with its counterparts."""
    values, nodes = dict(zip(trace.inputs, arguments)), {}
    for node in trace.nodes:
        if node.subgraphs or node.domain:
            raise Unsupported(f"the derivative of {node.op} is not mapped")
        inputs = [None if x is None else values[x] if x in values else g.const(x.data) for x in node.inputs]
        nodes[node] = Node(node.op, inputs, node.attrs)
        nodes[node].outputs = g.emit(node.op, inputs, node.attrs, len(node.outputs))
        values.update(zip(node.outputs, nodes[node].outputs))
    return values, nodes
