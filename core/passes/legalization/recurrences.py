"""A recurrent layer as a Loop over its steps, for a runtime whose own kernel is incorrect."""

from __future__ import annotations

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Node, Value

_DEFAULT_ACTIVATIONS = {"GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh"), "RNN": ("Tanh",)}
_UNSUPPORTED_ATTRIBUTES = ("activation_alpha", "activation_beta", "clip", "input_forget", "layout")


def emit_recurrence_loop(g: Builder, node: Node) -> list[Value] | None:
    """Return the outputs of a GRU, LSTM or RNN. Return None if `node` has lengths, peepholes or rare attributes."""
    has_other_inputs = any(node.get_optional_input(index) is not None for index in (4, 7))
    has_other_activations = set(node.attrs.get("activations", ())) - {"Relu", "Sigmoid", "Tanh"}
    if has_other_inputs or has_other_activations or any(map(node.attrs.get, _UNSUPPORTED_ATTRIBUTES)):
        return None
    direction = node.attrs.get("direction", "forward")
    reverse_flags = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    outputs = zip(*(_emit_direction(g, node, index, is_reverse) for index, is_reverse in enumerate(reverse_flags)))
    return [g.stack(parts, 0 if index else 1) for index, parts in enumerate(outputs)][: len(node.outputs)]


def _emit_direction(g: Builder, node: Node, index: int, is_reverse: bool) -> list[Value]:
    """Return the hidden state of each step, and the final states."""
    x, size = node.get_input(0), node.get_input(2).known_size(2)
    weight, recurrent_weight = (g.transpose(node.get_input(position)[index], [1, 0]) for position in (1, 2))
    biases, defaults = node.get_optional_input(3), _DEFAULT_ACTIVATIONS[node.op]
    bias, recurrent_bias = g.split(
        g.full([2 * weight.known_size(1)], 0, x.dtype) if biases is None else biases[index], 2, 0
    )
    activations = node.attrs.get("activations", defaults * 2)[index * len(defaults) :]
    step_count = g.size(x, 0)
    reversed_steps = step_count - 1 - g.arange(step_count)
    projections = g.MatMul(g.Gather(x, reversed_steps) if is_reverse else x, weight) + bias

    def apply_activation(position: int, value: Value) -> Value:
        return g.emit(activations[position], [value])[0]

    def run_step(step: Value, hidden: Value, *cell: Value) -> list[Value | None]:
        input_term, hidden_term = g.Gather(projections, step), g.MatMul(hidden, recurrent_weight) + recurrent_bias
        if node.op == "RNN":
            states = [apply_activation(0, input_term + hidden_term)]
        elif node.op == "LSTM":
            gates, candidate = g.split(input_term + hidden_term, [3 * size, size], 1)
            input_gate, output_gate, forget_gate = g.split(apply_activation(0, gates), 3, 1)
            next_cell = forget_gate * cell[0] + input_gate * apply_activation(1, candidate)
            states = [output_gate * apply_activation(2, next_cell), next_cell]
        else:
            update_gate, reset_gate = g.split(apply_activation(0, (input_term + hidden_term)[:, : 2 * size]), 2, 1)
            if node.attrs.get("linear_before_reset"):
                reset_term = reset_gate * hidden_term[:, 2 * size :]
            else:
                reset_term = g.MatMul(reset_gate * hidden, recurrent_weight[:, 2 * size :]) + recurrent_bias[2 * size :]
            candidate = apply_activation(1, input_term[:, 2 * size :] + reset_term)
            states = [candidate + update_gate * (hidden - candidate)]
        return [None, *states, states[0]]

    initial_states = [
        g.full([g.size(x, 1), size], 0, x.dtype) if state is None else state[index]
        for state in map(node.get_optional_input, (5, 6) if node.op == "LSTM" else (5,))
    ]
    *final_states, steps = g.Loop(run_step, initial_states, count=step_count)
    return [g.Gather(steps, reversed_steps) if is_reverse else steps, *final_states]
