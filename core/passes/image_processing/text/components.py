"""The 8-connected components of a bitmap, computed on its horizontal runs."""

from __future__ import annotations

from typing import NamedTuple

from paddlemap.core.builder.builder import Builder
from paddlemap.core.builder.tensor_builder import Int
from paddlemap.core.onnx_ir.graph import Value
from paddlemap.core.passes.image_processing.text.segments import count_flags, find_indices
from paddlemap.core.tensors.dtypes import INT32, INT64


class Runs(NamedTuple):
    """Vectors with one element for each horizontal run of true pixels."""

    rows: Value
    first_columns: Value
    last_columns: Value
    component_ids: Value
    component_count: Int


def find_components(g: Builder, bitmap: Value) -> Runs:
    """The last component is an extra pixel below `bitmap`, so that no later tensor is empty."""
    height, width = g.sizes(bitmap)
    stride = width + 1  # a false pixel precedes each row
    pixels = g.flatten(g.Pad(bitmap, [0, 1, 1, 0]))
    is_transition = g.Xor(pixels[1:], pixels[:-1])
    sentinel = (height + 1) * stride
    transitions = g.concat([find_indices(g, is_transition), g.vector([sentinel, sentinel + 1])], 0)
    starts, ends = transitions[::2], transitions[1::2]  # an end is exclusive
    ends.shape = starts.shape
    run_ids = g.arange(g.size(starts, 0))
    transition_counts = g.CumSum(g.cast(is_transition, INT32), 0, exclusive=1)

    def find_first_neighbors(offset: Int) -> Value:
        """Return the leftmost run that touches each run in the row at `offset`, or else the run itself."""
        positions = g.Clip(starts + offset, 0, g.size(is_transition, 0) - 1)
        candidates = g.cast(g.Gather(transition_counts, positions), INT64) / 2
        return g.Where(g.Gather(starts, candidates) <= ends + offset, candidates, run_ids)

    # Of two runs that touch, at least one is the other's leftmost neighbor, so these edges are complete.
    neighbors = g.concat([find_first_neighbors(0 - stride), find_first_neighbors(stride)], 0)
    roots = _find_roots(g, run_ids, g.concat([run_ids, run_ids], 0), neighbors)
    root_counts, rows = count_flags(g, g.Equal(roots, run_ids)), starts / stride
    return Runs(
        rows, starts - rows * stride, ends - rows * stride - 1, g.Gather(root_counts, roots) - 1, root_counts[-1]
    )


def _has_difference(g: Builder, first: Value, second: Value) -> Value:
    return g.ReduceMax(g.cast(~g.Equal(first, second), INT32), keepdims=0) > 0


def _find_roots(g: Builder, vertices: Value, sources: Value, targets: Value) -> Value:
    """Return the smallest vertex of each vertex's component. Both loops take a logarithmic number of iterations."""

    def jump_pointers(_: Value, parents: Value) -> list[Value]:
        grandparents = g.Gather(parents, parents)
        return [_has_difference(g, parents, grandparents), grandparents]

    def merge_trees(_: Value, roots: Value) -> list[Value]:
        first, second = g.Gather(roots, sources), g.Gather(roots, targets)
        parents = g.ScatterElements(roots, g.Max(first, second), g.Min(first, second), reduction="min")
        return [_has_difference(g, first, second), *g.Loop(jump_pointers, [parents], condition=g.const(True))]

    roots: Value = g.Loop(merge_trees, [vertices], condition=g.const(True))[0]
    return roots
