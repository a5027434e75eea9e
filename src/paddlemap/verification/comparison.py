"""Compare tensors: `Tolerance.compare` reports a difference, and `assert_tensors_close` raises on one."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dtypes import Array

RowOrder = Literal["fixed", "ranked", "any"]

_MAX_REORDERED_ROWS = 4096
NEAR_ZERO = "empty or near zero on these inputs"
NON_FINITE = "with NaN or infinity"


def find_mismatches(actual: Array, expected: Array, rtol: float, atol: float | Array) -> Array:
    """Return a mask of the floats whose error exceeds `atol + rtol * |expected|`, or of other unequal elements."""
    if expected.dtype.kind != "f":
        return np.asarray(actual != expected)
    with np.errstate(all="ignore"):
        return ~np.isclose(actual.astype(np.float64), expected.astype(np.float64), rtol, atol, equal_nan=True)


def match_rows(actual: Array, expected: Array, rtol: float, atol: float | Array) -> list[int] | None:
    """Return the index of a distinct matching row of `actual` for each row of `expected`, or None if one has none."""
    order: list[int] = []
    is_unused = np.ones(len(actual), bool)
    for row in expected:
        candidates = np.flatnonzero(is_unused & ~find_mismatches(actual, row, rtol, atol).any(axis=1))
        if not candidates.size:
            return None
        if candidates.size > 1 and rtol and expected.dtype.kind == "f":
            distances = _compute_errors(actual[candidates], row, atol / rtol)[1].max(axis=1)
            candidates = candidates[[distances.argmin()]]
        order.append(int(candidates[0]))
        is_unused[candidates[0]] = False
    return order


def assert_tensors_close(
    actual: Array,
    expected: Array,
    *,
    rtol: float,
    atol: float = 0,
    mean_rtol: float = 0,
    any_row_order: bool = False,
    name: str = "the tensor",
) -> None:
    """Raise AssertionError unless dtypes and shapes are equal and `find_mismatches` finds none.

    `mean_rtol` times the mean finite magnitude of `expected` (per column with `any_row_order`) is added to `atol`.
    """
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise AssertionError(f"{name} is {actual.dtype}{[*actual.shape]}, not {expected.dtype}{[*expected.shape]}")
    if not expected.size:
        return
    column_count = expected.shape[-1] if any_row_order and expected.ndim > 1 else 1
    actual_rows, expected_rows = actual.reshape(-1, column_count), expected.reshape(-1, column_count)
    total_atol: float | Array = atol
    if mean_rtol and expected.dtype.kind == "f":
        is_finite = np.isfinite(expected_rows)
        magnitude_sums = np.abs(expected_rows, dtype=np.float64).sum(axis=0, where=is_finite)
        total_atol = atol + mean_rtol * magnitude_sums / np.maximum(is_finite.sum(axis=0), 1)
    mismatch_count = np.count_nonzero(find_mismatches(actual_rows, expected_rows, rtol, total_atol))
    if mismatch_count and not (any_row_order and match_rows(actual_rows, expected_rows, rtol, total_atol)):
        raise AssertionError(f"{name} differs in {mismatch_count} values:\n{actual}\ninstead of\n{expected}")


class Difference(NamedTuple):
    name: str
    passed: bool
    absolute_error: float | None = None  # the maximum; None if there are no values to compare
    relative_error: float | None = None
    note: str = ""

    def __str__(self) -> str:
        errors = [] if self.relative_error is None else [f"relative error {self.relative_error:.1e}"]
        return f"{self.name}: {', '.join(filter(None, [*errors, self.note]))}"


class Tolerance(NamedTuple):
    """An error is relative to the element's magnitude plus the scale of its tensor. Integers must be equal."""

    relative: float
    is_16_bit: bool  # the scale is then the maximum magnitude instead of the mean, as rounding errors follow it

    def compare(
        self, name: str, actual: Array, expected: Array, row_order: RowOrder = "fixed", is_saturated: bool = False
    ) -> Difference:
        if actual.shape != expected.shape:
            return Difference(name, False, note=f"the shape is {list(actual.shape)}, not {list(expected.shape)}")
        if not expected.size:
            return Difference(name, True, note=NEAR_ZERO)
        is_float = dtypes.is_float(expected.dtype)
        by_column = row_order != "fixed" and is_float and expected.ndim > 1
        actual, expected = (array.reshape(-1, expected.shape[-1] if by_column else 1) for array in (actual, expected))
        if is_float:
            expected = expected.astype(np.float64)
        magnitudes = np.nan_to_num(np.abs(expected, dtype=np.float64), posinf=0)
        min_scale = self._get_min_scale(magnitudes.max(), is_saturated)
        scale = (magnitudes.max(axis=0) if self.is_16_bit else magnitudes.mean(axis=0)) + min_scale
        absolute_errors, relative_errors = _compute_errors(actual, expected, scale)
        difference = Difference(name, False, _get_finite_max(absolute_errors), _get_finite_max(relative_errors))
        mismatches = find_mismatches(actual, expected, self.relative, self.relative * scale)
        if not mismatches.any():
            return difference._replace(passed=True, note=NEAR_ZERO if magnitudes.max() < min_scale / 10 else "")
        if (
            by_column
            and _is_reorderable(expected, mismatches, row_order)
            and (order := match_rows(actual, expected, self.relative, self.relative * scale))
        ):
            note = "rows with tied scores" if row_order == "ranked" else "the same detections"
            difference = self.compare(name, actual[order], expected, row_order, is_saturated)
            return difference._replace(note=f"{note} in another order")
        suffix = f", {NON_FINITE}" if np.isinf(absolute_errors).any() else ""
        return difference._replace(note=f"{np.count_nonzero(mismatches)} of {expected.size} values differ{suffix}")

    def _get_min_scale(self, max_magnitude: float, is_saturated: bool) -> float:
        """Return the lower bound of the scale. It follows a tensor of tiny values, within the range of its dtype."""
        lower, upper = (1e-5, 1e-2) if self.is_16_bit else (1e-30, 1e-3)
        return upper if is_saturated or not max_magnitude else min(max(max_magnitude, lower), upper)


def _is_reorderable(expected: Array, mismatches: Array, row_order: RowOrder) -> bool:
    """Ranked rows may be permuted only among equal scores, so a score column must match in the original order."""
    is_matching_score = (expected != np.round(expected)).any(axis=0) & ~mismatches.any(axis=0)
    return len(expected) <= _MAX_REORDERED_ROWS and (row_order != "ranked" or bool(is_matching_score.any()))


def _compute_errors(actual: Array, expected: Array, scale: float | Array) -> tuple[Array, Array]:
    """Return the absolute and the relative error of each element."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        errors = np.where((actual == expected) | (np.isnan(actual) & np.isnan(expected)), 0, np.abs(actual - expected))
        errors[np.isnan(errors)] = np.inf
        return errors, errors / (np.nan_to_num(np.abs(expected), posinf=0) + scale)


def _get_finite_max(errors: Array) -> float:
    return float(np.max(errors, where=np.isfinite(errors), initial=0))
