"""Find the layers that must stay in float32 for a low-precision model to be accurate enough."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Collection, Mapping

from paddlemap.measurement.reference import Reference
from paddlemap.runtimes.models import Model

_MAX_GROUP_COUNT = 48  # each costs one compilation, so deeper models are ranked by runs of adjacent layers
_RANKING_SAMPLE_COUNT = 6


def select_layers(
    gains: Mapping[int, float],
    load_variant: Callable[[Collection[int]], Model],
    is_accurate: Callable[[Model], bool],
    reference: Reference,
    progress: Callable[[str], object],
    load_probe: Callable[[Collection[int]], Model] | None = None,
) -> set[int]:
    """Return as many of the layers as can run in low precision, or none.

    `gains` has the work that each layer would save, and `load_variant` loads the model with these layers converted.
    The layers that add the most error for their gain return to float32 first. The error is measured against
    `reference`, on the models of `load_probe` if it is given.
    """
    progress("measuring the agreement")
    if is_accurate(run_model := load_variant(gains.keys())):
        return set(gains)
    reference.sort_by_error(load_probe(gains.keys()) if load_probe else run_model)
    del run_model
    groups = list(itertools.batched(gains, -(-len(gains) // _MAX_GROUP_COUNT)))
    costs = {}
    for number, group in enumerate(groups, 1):
        progress(f"measuring the sensitivity of layers, {number} of {len(groups)}")
        errors = reference.measure_errors((load_probe or load_variant)(group), _RANKING_SAMPLE_COUNT)
        costs[group] = sum(errors) / sum(gains[layer] for layer in group)
    groups.sort(key=costs.__getitem__, reverse=True)

    def list_layers(float_group_count: int) -> set[int]:
        return {layer for group in groups[float_group_count:] for layer in group}

    def is_accurate_without(float_group_count: int) -> bool:
        layers = list_layers(float_group_count)
        progress(f"measuring the agreement with {len(gains) - len(layers)} layers in float32")
        return is_accurate(load_variant(layers))

    return list_layers(bisect.bisect_left(range(len(groups)), True, lo=1, key=is_accurate_without))
