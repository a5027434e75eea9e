"""Compare a runtime's outputs with the reference's, allowing what rounding errors alone can cause."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.tensors.dtypes import Array
from paddlemap.runtime_check.feeds import Case, is_float_array
from paddlemap.runtime_check.perturbation import write_perturbed_model
from paddlemap.runtime_check.runners import Runner
from paddlemap.runtimes.models import read_signature
from paddlemap.verification.comparison import Tolerance, find_mismatches

_NOISE_RATIO = 0.03  # of the tolerance, for each operator; several hundred times float32's rounding
_TRIAL_COUNT = 2  # for each sign of the noise
_ERROR_MARGIN = 3  # times the largest error of a trial
_MAX_ROW_COUNT, _MAX_ROW_WIDTH = 4096, 16


class Reference:
    """The outputs of the file `path` on ONNX Runtime."""

    def __init__(self, runner: Runner, path: Path, cases: Sequence[Case], tolerance: Tolerance) -> None:
        self.runner, self.path, self.cases, self.tolerance = runner, path, cases, tolerance
        self._trials: dict[tuple[int, int, bool], list[list[Array]]] = {}
        self.failed_case_index = len(cases) - 1  # of the last failure that was found

    def find_failure(self, runner: Runner, path: Path, **settings: bool) -> str | None:
        """Run the file `path` on every case in one session. Describe the first error or mismatch."""
        all_outputs = []
        try:
            runner.load_file(path, self.cases[0].feed, **settings)
        except PaddlemapError as error:
            return str(error)
        for index, case in enumerate(self.cases if runner.computes else ()):
            try:
                all_outputs.append(runner.run_feed(case.feed))
            except PaddlemapError as error:
                self.failed_case_index = index
                return f"On {case.description}: {error}"
        for index, outputs in enumerate(all_outputs):
            if mismatch := self.find_mismatch(index, outputs):
                self.failed_case_index = index
                return f"On {self.cases[index].description}, {mismatch}."
        return None

    def reduce_cases(self, runner: Runner, path: Path) -> Reference:
        """Return the reference for only the case on which `path` has just failed, unless it needs the earlier runs."""
        reduced = Reference(self.runner, self.path, [self.cases[self.failed_case_index]], self.tolerance)
        return reduced if len(self.cases) > 1 and reduced.find_failure(runner, path) else self

    def find_mismatch(self, case_index: int, outputs: Sequence[Array]) -> str | None:
        expected_outputs = self.cases[case_index].expected
        if len(outputs) != len(expected_outputs):
            return f"there are {len(outputs)} outputs instead of {len(expected_outputs)}"
        for index, (actual, expected) in enumerate(zip(outputs, expected_outputs)):
            if not isinstance(expected, np.ndarray) or expected.dtype.kind not in "biuf":
                continue  # a sequence or text
            actual = _normalize_output(actual, expected)
            if (difference := self.tolerance.compare("", actual, expected, is_saturated=True)).passed:
                continue
            errors, limits = self._measure_errors(actual, expected), self._measure_errors(expected, expected)
            for trial in self._iterate_trials(case_index):
                perturbed = _normalize_output(trial[index], expected)
                # Noise that turns finite values into NaN says nothing about rounding.
                if not is_float_array(perturbed) or np.isnan(perturbed).any() <= np.isnan(expected).any():
                    limits = np.maximum(limits, self._measure_errors(perturbed, expected))
                if (errors <= _ERROR_MARGIN * limits).all():
                    break
            else:
                return f"the output {difference._replace(name=read_signature(self.path)[1][index].name)}"
        return None

    def _iterate_trials(self, case_index: int) -> Iterator[list[Array]]:
        """Yield the outputs with noise. The first trial usually explains a near-tie, so each runs only on demand."""
        for seed, is_negated in itertools.product(range(_TRIAL_COUNT), (False, True)):
            if (key := (case_index, seed, is_negated)) not in self._trials:
                path = write_perturbed_model(self.path, _NOISE_RATIO * self.tolerance.relative, seed, is_negated)
                try:
                    self._trials[key] = self.runner.run_file(path, [self.cases[case_index].feed])
                except PaddlemapError:  # the noise changed a shape that the model depends on
                    self._trials[key] = []
            yield from self._trials[key]

    def _measure_errors(self, actual: Array, expected: Array) -> Array:
        """Return several sizes of the error, each 0 within the tolerance. The last three ignore the order of rows."""
        if actual.ndim != expected.ndim:
            return np.full(6, math.inf)
        size_error = sum(abs(a - b) for a, b in zip(actual.shape, expected.shape))
        elementwise_errors = (math.inf, math.inf) if size_error else self._compare_elements(actual, expected)
        width = expected.shape[-1] if expected.ndim > 1 and expected.shape[-1] <= _MAX_ROW_WIDTH else 1
        if actual.size % max(width, 1) or not (actual.size and expected.size):
            return np.array([size_error, *elementwise_errors, *[math.inf if size_error else 0] * 3])
        actual_rows, expected_rows = actual.reshape(-1, width), expected.reshape(-1, width)
        # The highest values of each column, such as the best scores, do not depend on which rows are selected.
        count = min(len(actual_rows), len(expected_rows))
        actual_columns, expected_columns = (np.sort(rows, axis=0)[-count:].T for rows in (actual_rows, expected_rows))
        column_errors = [self._compare_elements(*pair)[1] for pair in zip(actual_columns, expected_columns)]
        fractional_errors = [
            error for error, column in zip(column_errors, expected_columns) if (column != np.trunc(column)).any()
        ]
        unmatched_count = self._count_unmatched_rows(actual_rows, expected_rows)
        return np.array(
            [size_error, *elementwise_errors, unmatched_count, max(column_errors), min(fractional_errors, default=0)]
        )

    def _get_absolute_tolerance(self, expected: Array) -> Array:
        magnitudes = np.nan_to_num(np.abs(expected, dtype=np.float64), posinf=0)
        scale = magnitudes.max(axis=0) if self.tolerance.is_16_bit else magnitudes.mean(axis=0)
        return np.asarray(self.tolerance.relative * (scale + self.tolerance.relative))

    def _compare_elements(self, actual: Array, expected: Array) -> tuple[float, float]:
        """Return the number of mismatches, and their largest absolute error."""
        actual, expected = actual.ravel(), expected.ravel()
        if not expected.size:
            return 0, 0
        mismatches = find_mismatches(actual, expected, self.tolerance.relative, self._get_absolute_tolerance(expected))
        errors = np.abs(actual[mismatches].astype(np.float64) - expected[mismatches])
        return int(np.count_nonzero(mismatches)), np.nan_to_num(errors, nan=math.inf, posinf=math.inf).max(initial=0)

    def _count_unmatched_rows(self, actual: Array, expected: Array) -> float:
        if max(len(actual), len(expected)) > _MAX_ROW_COUNT:
            return 0
        tolerances = self.tolerance.relative, self._get_absolute_tolerance(expected)
        return sum(bool(find_mismatches(actual, row, *tolerances).any(axis=1).all()) for row in expected)


def _normalize_output(actual: Array, expected: Array) -> Array:
    """Undo what a runtime without int64, bool or rank 0 does. Where `expected` is NaN, any result is accepted."""
    actual = np.asarray(actual)
    if actual.size == expected.size <= 1:
        actual = actual.reshape(expected.shape)
    if (actual.dtype.kind == "f") == (expected.dtype.kind == "f"):
        actual = actual.astype(expected.dtype)
    if is_float_array(expected) and actual.shape == expected.shape:
        actual = np.where(np.isnan(expected), expected, actual)
    return actual
