"""Compare the speed of two models on a machine that may be noisy."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

_MIN_ROUNDS, _MAX_ROUNDS = 5, 400
_MIN_GAIN = 0.005  # two sessions of one model differ by about this much
_CONFIDENCE_ERRORS = 2.5  # standard errors
_MEDIAN_ERROR_FACTOR = 1.2533 * 1.4826  # from the median absolute deviation to the standard error of a median


class SpeedComparison(NamedTuple):
    speedup: float  # the baseline's time over the candidate's
    is_faster: bool  # beyond noise


def compare_speed(baseline: Callable[[], object], candidate: Callable[[], object], seconds: float) -> SpeedComparison:
    """Time both in alternating order for about `seconds`, or until one is clearly faster. Both must be warmed up."""
    deadline, log_ratios = time.perf_counter() + seconds, list[float]()
    while True:
        runs = (baseline, candidate) if len(log_ratios) % 2 else (candidate, baseline)
        durations = {id(run): _time_call(run) for run in runs}
        log_ratios.append(math.log(durations[id(baseline)] / durations[id(candidate)]))
        if len(log_ratios) < _MIN_ROUNDS:
            continue
        gain = statistics.median(log_ratios)
        deviation = statistics.median(abs(log_ratio - gain) for log_ratio in log_ratios)
        margin = _CONFIDENCE_ERRORS * _MEDIAN_ERROR_FACTOR * deviation / math.sqrt(len(log_ratios))
        is_decided = abs(gain - _MIN_GAIN) > 2 * margin  # wider, since it is tested after every round
        if is_decided or len(log_ratios) == _MAX_ROUNDS or time.perf_counter() > deadline:
            return SpeedComparison(math.exp(gain), gain > max(margin, _MIN_GAIN))


def _time_call(run: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    run()
    return time.perf_counter() - start_time
