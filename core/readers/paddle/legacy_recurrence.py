"""Rewrite the `recurrent` operator, which StaticRNN and the cell-based layers before Paddle 2.5 save, as a `while`.

    t = 0; state = initial
    while t < len(sequence): step = sequence[t]; ...; array[t] = output; state = next_state; t += 1
    outputs = stack(array)

The step block knows each sequence and each output by the name that it has outside.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from paddlemap.core.paddle_ir.program import Block, Op, Port, Var


def convert_to_while(
    inputs: Mapping[str, list[Var]],
    attrs: Mapping[str, Any],
    outputs: list[Var],
    step: Block,
    find_step_var: Callable[[str], Var],
) -> list[Op]:
    """`find_step_var` looks up a variable of the step block by name."""
    ops: list[Op] = []

    def emit_op(name: str, op_inputs: dict[str, Port], destination: Var | None = None, **attributes: Any) -> Var:
        result = destination or Var(f"recurrent_{name}", None, None)
        ops.append(Op(name, op_inputs, attributes, [result]))
        return result

    def apply_direction(sequence: Var) -> Var:
        return emit_op("flip", {"x": sequence}, axis=[0]) if attrs.get("reverse") else sequence

    sequences = {find_step_var(var.name): apply_direction(var) for var in inputs["inputs"]}
    states = [find_step_var(name) for name in attrs.get("ex_states", ())]
    for state, initial in zip(states, inputs.get("initial_states", ()), strict=True):
        emit_op("assign", {"x": initial}, state)
    arrays = [emit_op("create_array", {}, Var(f"{var.name}_steps", var.dtype, None, True)) for var in outputs]
    step_index = emit_op("full", {}, shape=[], value=0, dtype="int64")
    length = emit_op("gather", {"x": emit_op("shape64", {"input": inputs["inputs"][0]}), "index": step_index}, axis=0)
    condition = emit_op("less_than", {"x": step_index, "y": length})
    loop = Op("while", {"condition": condition, "initial": []}, {}, [])

    start = len(ops)
    for item, sequence in sequences.items():
        emit_op("gather", {"x": sequence, "index": step_index}, item, axis=0)
    ops += step.ops
    for array, var in zip(arrays, outputs):
        emit_op(
            "array_write",
            {"array": array, "x": find_step_var(var.name), "i": emit_op("array_length", {"x": array})},
            array,
        )
    next_states = [emit_op("assign", {"x": find_step_var(name)}) for name in attrs.get("states", ())]
    for state, value in zip(states, next_states, strict=True):
        emit_op("assign", {"x": value}, state)
    emit_op("less_than", {"x": emit_op("increment", {"x": step_index}, step_index, value=1.0), "y": length}, condition)
    loop.blocks = (Block([], ops[start:], [condition]),)
    ops[start:] = [loop]

    for array, var in zip(arrays, outputs):
        emit_op("assign", {"x": apply_direction(emit_op("array_to_tensor", {"x": array}, axis=0, use_stack=True))}, var)
    return ops
