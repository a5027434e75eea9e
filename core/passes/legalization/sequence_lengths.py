"""Recurrent layers over padded batches, without `sequence_lens`, which OpenVINO, OpenCV and MNN ignore."""

from __future__ import annotations

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors.dtypes import FLOAT32, INT64

_SATURATING_WEIGHT = 1e30  # saturates a gate to exactly 0 or 1


def has_sequence_lengths(node: Node) -> bool:
    return node.get_optional_input(4) is not None


@rewrite_rule("GRU", "LSTM", "RNN")
def mask_padded_steps(rewriter: Rewriter, node: Node) -> list[Value] | None:
    """RNN(x, lengths)  =>  for each direction, a forward RNN over all steps, with the padding masked out afterwards"""
    g, x, attrs = rewriter.g, node.get_input(0), node.attrs
    if not has_sequence_lengths(node) or attrs.get("layout") or x.shape is None:
        return None
    outputs_cell_state = len(node.outputs) > 2 and bool(rewriter.get_consumers(node.outputs[2]))
    if attrs.keys() & {"activation_alpha", "activation_beta"} or (outputs_cell_state and not _can_hold_cell(node)):
        return None
    direction = attrs.get("direction", "forward")
    is_reverse = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    direction_outputs = [
        _emit_direction(g, node, i, len(is_reverse), reverse, outputs_cell_state)
        for i, reverse in enumerate(is_reverse)
    ]
    return [g.concat(parts, 0 if output_index else 1) for output_index, parts in enumerate(zip(*direction_outputs))]


def _can_hold_cell(node: Node) -> bool:
    gates_are_plain = set(node.attrs.get("activations", ())[::3]) <= {"Sigmoid"} and "clip" not in node.attrs
    return gates_are_plain and not node.attrs.get("input_forget") and node.get_input(0).dtype == FLOAT32


def _emit_direction(
    g: Builder, node: Node, index: int, direction_count: int, is_reverse: bool, outputs_cell_state: bool
) -> list[Value]:
    x, lengths = node.get_input(0), g.cast(node.get_input(4), INT64)
    inputs = [None if v is None or i in (0, 4) else v[index : index + 1] for i, v in enumerate(node.inputs)]
    attrs = node.attrs | {"direction": "forward"}
    if activations := attrs.get("activations"):
        attrs["activations"] = activations[index * len(activations) // direction_count :][
            : len(activations) // direction_count
        ]
    step = g.arange(g.size(x, 0))[:, None]
    is_valid_step = (step < lengths)[:, :, None]
    reversed_step = g.Max(lengths - 1 - step, 0)
    x = _gather_steps(g, x, reversed_step) if is_reverse else x
    if outputs_cell_state:
        # An extra feature marks the padding, where it closes the input gate and opens the forget gate.
        weights = node.get_input(1)[index : index + 1]
        gates = np.repeat([-_SATURATING_WEIGHT, 0, _SATURATING_WEIGHT, 0], weights.known_size(1) // 4).reshape(1, -1, 1)
        x, inputs[1] = (
            g.concat([g.Where(is_valid_step, x, 0), g.cast(~is_valid_step, x.dtype)], 2),
            g.concat([weights, g.const(gates, x.dtype)], 2),
        )
    steps, *states = g.emit(node.op, [x, *inputs[1:]], attrs, 3 if node.op == "LSTM" else 2)
    steps = g.squeeze(steps, [1])
    results = [
        g.Where(is_valid_step, _gather_steps(g, steps, reversed_step) if is_reverse else steps, 0)[:, None],
        g.Where(is_valid_step[:1], _gather_steps(g, steps, g.Max(lengths - 1, 0)[None]), 0),
    ]
    return [*results, g.Where(is_valid_step[:1], states[1], 0)] if outputs_cell_state else results


def _gather_steps(g: Builder, x: Value, step: Value) -> Value:
    """Return `x[step[i, n], n]` as [i, n, feature]. OpenCV has no ReverseSequence."""
    batch_size = g.size(x, 1)
    return g.Gather(g.Flatten(x, axis=2), step * batch_size + g.arange(batch_size))
