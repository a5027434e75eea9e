"""The offsets of LoD tensors: variables of their own in a program, but parts of their tensors in Paddle."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from paddlemap.core.editing import get_named_tensors
from paddlemap.core.errors import PaddlemapError
from paddlemap.core.paddle_ir.lod import parse_lod_name
from paddlemap.core.paddle_ir.program import Block, Program, Var
from paddlemap.core.tensors.dtypes import Array


def remove_lod_boundary(program: Program) -> Program:
    """Return the program with only Paddle's own inputs and outputs."""
    args, results = ([var for var in side if not var.is_lod] for side in (program.body.args, program.body.results))
    body = Block(args, program.body.ops, results)
    return program._replace(body=body, output_names=program.output_names[: len(results)])


def find_lod_owner(program: Program, offsets: Var) -> tuple[Var, int]:
    """Return a tensor whose LoD has `offsets`, and their level."""
    output_names = dict(zip(program.body.results, program.output_names))
    name, level = parse_lod_name(output_names.get(offsets, offsets.name))
    if (owner := get_named_tensors(program).get(name)) is None:
        raise PaddlemapError(f"Paddle has no tensor for {offsets.name}. Verify a model without that input or output.")
    return owner, level


def get_fed_lod(feed: Mapping[Var, Array], tensor: Var) -> list[list[int]]:
    """Return the levels of offsets that `feed` has for `tensor`. Paddle does not validate them."""
    names = {var: parse_lod_name(var.name) for var in feed if var.is_lod}
    levels = sorted((var for var in names if names[var][0] == tensor.name), key=names.__getitem__)
    for index, var in enumerate(levels):
        offsets, end = feed[var], len(feed[levels[index + 1]]) - 1 if levels[index + 1 :] else len(feed[tensor])
        if len(offsets) < 2 or offsets[0] != 0 or offsets[-1] != end or (np.diff(offsets) < 0).any():
            raise PaddlemapError(f"The input {var.name} should hold offsets that ascend from 0 to {end}: {offsets}.")
    return [feed[var].tolist() for var in levels]


def generate_offsets(sequence_count: int, row_count: int) -> Array:
    """The last of several sequences has one row."""
    return np.append(np.linspace(0, row_count - 1, sequence_count).astype(np.int64), row_count)
