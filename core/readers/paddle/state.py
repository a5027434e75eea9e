"""A model that overwrites a weight keeps state from one run to the next, which ONNX cannot."""

from __future__ import annotations

from collections.abc import Mapping

from paddlemap.core.errors import PaddlemapError, escape_control_characters
from paddlemap.core.paddle_ir.program import Block, Op, Var, flatten_ports, walk_ops

# These operators list a weight as an output for training, and do not modify it in inference.
_RUNNING_STATISTICS = ("batch_norm", "quantize", "moving_average", "rnn", "cudnn_lstm", "spectral_norm", "data_norm")
_MAX_CACHES = 256  # each costs a walk through the program


def find_weight_writers(body: Block) -> dict[Var, Op]:
    """Return a statement of `body` that overwrites the weight, for each weight that is overwritten."""
    return {
        var: op
        for op in walk_ops(body)
        for var in flatten_ports(op.results)
        if var.weight is not None and not any(word in op.name for word in _RUNNING_STATISTICS)
    }


def find_cache_weights(body: Block, last_values: Mapping[Var, Var]) -> set[Var]:
    """Return the weights that are either unchanged or recomputed from shapes alone when they are too small.

    Speech and language models extend positional encodings this way. Each run can start from the saved weight.
    """
    if not 0 < len(last_values) <= _MAX_CACHES:
        return set()
    producers = {var: (op, index) for op in walk_ops(body) for index, var in enumerate(flatten_ports(op.results))}
    inputs = set(body.args)
    return {weight for weight, last_value in last_values.items() if _is_cache(weight, last_value, producers, inputs)}


def _is_cache(weight: Var, last_value: Var, producers: Mapping[Var, tuple[Op, int]], inputs: set[Var]) -> bool:
    pending, visited, is_shape_read = [(last_value, True)], set[tuple[Var, bool]](), False
    while pending:
        var, is_copied = step = pending.pop()
        if var in inputs or (var is weight and not is_copied):
            return False
        is_new = step not in visited
        visited.add(step)
        if not is_new or var not in producers:
            continue
        op, index = producers[var]
        operands = flatten_ports(op.inputs.values())
        if op.name == "while":
            return False
        if op.name in ("shape", "shape64"):
            is_shape_read |= weight in operands
        else:
            pending += [(operand, is_copied and op.name == "assign") for operand in operands]
            pending += [(branch.results[index], is_copied) for branch in op.blocks]
    return is_shape_read and (weight, True) in visited


def create_stateful_error(weight: Var, writer: Op) -> PaddlemapError:
    return PaddlemapError(
        escape_control_characters(
            f"The model reads its weight {weight.name}, "
            f"and {writer.name} ({writer.format_location()}) overwrites it. So it "
            "keeps state from one run to the next, which ONNX cannot. Make that tensor an input and an output of the "
            "model, or clone it before writing. If it is a cache, save the model before it has run."
        )
    )
