"""Find the tuning choices with which a model runs fastest."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.passes.infrastructure.choices import TuningChoices, get_rule_name
from paddlemap.measurement.timing import compare_speed

type Run = Callable[[], object]

DEFAULT_TIMEOUT_SECONDS = 120
_COMPARISON_SECONDS = 1.0


class TuningResult(NamedTuple):
    choices: dict[str, bool]  # those that differ from the default
    speedup: float  # over the defaults
    trial_count: int
    timed_out: bool


def tune_choices(
    load_variant: Callable[[TuningChoices], Run],
    timeout: float,
    progress: Callable[[str], object],
) -> TuningResult:
    """Flip whole rules and then single layer signatures, and keep each change that wins beyond noise.

    `load_variant` compiles and loads the model with these choices, and returns a function that runs it once. No trial
    starts that would end after `timeout` seconds, judging by the previous one.
    """
    start_time = time.perf_counter()
    best_choices = TuningChoices()
    default_run = best_run = _load_and_warm_up(load_variant, best_choices)
    trial_count, timed_out, trial_seconds = 0, False, time.perf_counter() - start_time

    def get_defaults() -> dict[str, bool]:
        return best_choices.defaults

    for keys in _list_trials(get_defaults):
        trial_start_time = time.perf_counter()
        if timed_out := trial_start_time + trial_seconds > start_time + timeout:
            break
        trial_count += 1
        progress(f"tuning, trial {trial_count}: {get_rule_name(keys[0])}")
        is_applied = best_choices.overrides.get(keys[0], best_choices.defaults[keys[0]])
        choices = TuningChoices(best_choices.overrides | dict.fromkeys(keys, not is_applied))
        try:
            run = _load_and_warm_up(load_variant, choices)
        except PaddlemapError:  # the runtime cannot run this variant
            continue
        if compare_speed(best_run, run, _COMPARISON_SECONDS).is_faster:
            best_choices, best_run = choices, run
        del run
        trial_seconds = time.perf_counter() - trial_start_time
    # The best of many noisy trials is biased, so it is measured once more.
    comparison = None if best_run is default_run else compare_speed(default_run, best_run, _COMPARISON_SECONDS)
    if comparison is None or not comparison.is_faster:
        return TuningResult({}, 1.0, trial_count, timed_out)
    defaults = best_choices.defaults
    changes = {key: value for key, value in best_choices.overrides.items() if defaults.get(key, value) != value}
    return TuningResult(changes, comparison.speedup, trial_count, timed_out)


def _load_and_warm_up(load_variant: Callable[[TuningChoices], Run], choices: TuningChoices) -> Run:
    run = load_variant(choices)
    run()
    return run


def _list_trials(get_defaults: Callable[[], dict[str, bool]]) -> Iterator[list[str]]:
    """Yield the keys to flip together. A rewrite changes which layers exist, so the keys are read again each time."""
    tried_groups: set[tuple[str, ...]] = set()
    for is_per_layer in (False, True):
        tried_names: set[str] = set()
        while True:
            defaults = get_defaults()
            # Candidates that are off by default promise the most.
            names = [key if is_per_layer else get_rule_name(key) for key in sorted(defaults, key=defaults.__getitem__)]
            if (name := next((name for name in names if name not in tried_names), None)) is None:
                break
            tried_names.add(name)
            keys = [key for key in defaults if name in (key, get_rule_name(key))]
            if tuple(keys) not in tried_groups:
                tried_groups.add(tuple(keys))
                yield keys
