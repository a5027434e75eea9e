"""Run a long Paddle program as consecutive segments.

Paddle's executor stores, for each operator, every operator before and after it, so its memory is quadratic in the
length of a program. Each output adds to that length.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.paddle_ir.program import Op, Program, Var, flatten_ports
from paddlemap.core.tensors.dtypes import Array
from paddlemap.verification import operators
from paddlemap.verification.paddle_runner import PaddleRunner

SEGMENT_LENGTH = 3000  # in operators; a program of up to twice that length runs whole
_OPS_PER_FETCH = 2  # an assign and a fetch


class Segment(NamedTuple):
    inputs: list[Var]
    outputs: list[Var]


def run_in_segments(paddle: PaddleRunner, feed: Mapping[Var, Array], fetches: Sequence[Var]) -> dict[Var, Array]:
    """Returns what `paddle.run(feed, fetches)` does."""
    segments = plan_segments(paddle.program, feed, fetches)
    if len(segments) > 1:
        values = dict(feed)
        with suppress(PaddlemapError):  # only a failure of the whole program is reported
            for segment in segments:
                values |= paddle.run({var: values[var] for var in segment.inputs}, segment.outputs)
            return {var: values[var] for var in (*feed, *fetches)}
    return paddle.run(feed, fetches)


def plan_segments(program: Program, inputs: Collection[Var], fetches: Sequence[Var]) -> list[Segment]:
    """Return no segments for a short `program`. Each segment recomputes the input-independent tensors it reads."""
    ops, fetched_vars = operators.find_upstream_ops(program, fetches, inputs), set(fetches)
    if len(ops) + _OPS_PER_FETCH * len(fetched_vars) <= 2 * SEGMENT_LENGTH:
        return []
    input_dependent_vars = operators.find_downstream_vars(
        ops, lambda op: operators.is_random(op) or any(var in inputs for var in operators.get_operands(op))
    ).union(inputs)
    last_use = {
        var: index for index, op in enumerate(ops) for var in operators.get_operands(op) if var in input_dependent_vars
    }
    segments, produced_vars = list[Segment](), set(inputs)
    start = length = blocked_until = 0
    for index, op in enumerate(ops):
        results = flatten_ports(op.results)
        fetch_count = sum(var in fetched_vars or last_use.get(var, 0) >= index + SEGMENT_LENGTH for var in results)
        length += 1 + _OPS_PER_FETCH * fetch_count
        blocked_until = max([blocked_until, *(last_use.get(var, 0) for var in results if not _is_feedable(op, var))])
        if index == len(ops) - 1 or (length >= SEGMENT_LENGTH and index >= blocked_until):
            segment_ops = ops[start : index + 1]
            consumed_vars = dict.fromkeys(
                var for segment_op in segment_ops for var in operators.get_operands(segment_op)
            )
            result_vars = [
                var for segment_op in segment_ops for var in flatten_ports(segment_op.results) if var not in inputs
            ]
            outputs = [var for var in result_vars if var in fetched_vars or last_use.get(var, 0) > index]
            segments.append(
                Segment([var for var in consumed_vars if var in input_dependent_vars and var in produced_vars], outputs)
            )
            produced_vars.update(outputs)
            start, length = index + 1, 0
    if segments:
        segments[-1].outputs.extend(var for var in fetches if var not in produced_vars)  # weights
    return segments


def _is_feedable(op: Op, var: Var) -> bool:
    is_plain_tensor = not var.is_array and var.dtype is not None and var.dtype.kind in "bif"
    return is_plain_tensor and op.file_index >= 0 and not op.blocks
