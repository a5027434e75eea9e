"""Decide whether a low-precision model is accurate enough, on samples that did not shape it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

import numpy as np

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.tensors.dtypes import Array
from paddlemap.measurement.pixel_noise import add_pixel_noise, is_image
from paddlemap.measurement.reference import Reference
from paddlemap.measurement.reports import AccuracyReport
from paddlemap.measurement.samples import Samples
from paddlemap.measurement.task_losses import SampleLoss, TaskMetric, select_metric
from paddlemap.runtimes.models import Model

DEFAULT_MIN_AGREEMENT = 0.99
_MIN_SPLIT_COUNT = 3
_MIN_TEST_SAMPLES, _TYPICAL_SAMPLE_COUNT = 5, 16
_MAX_CALIBRATION_SAMPLES, _MAX_SELECTION_SAMPLES = 64, 200
_SELECTION_BUDGET = 0.5  # of the allowed loss: selection overfits its samples
_MAX_NOISE_ALLOWANCE = 0.05  # bounds the allowance of a model that is unstable under noise
_CONFIDENCE, _BOOTSTRAP_COUNT = 0.95, 2000


class AccuracyGuard:
    """Splits the samples. Calibrate on `calibration`, choose with `is_accurate`, and call `run_final_test` once.

    The constructor raises PaddlemapError if the samples are too few for `min_agreement`. `directory` holds the
    outputs of `float_model`. The default `metric` is that of the samples' task.
    """

    def __init__(
        self,
        samples: Samples,
        float_model: Model,
        directory: Path,
        min_agreement: float | None = None,
        metric: TaskMetric | None = None,
    ) -> None:
        self.min_agreement = DEFAULT_MIN_AGREEMENT if min_agreement is None else min_agreement
        self._sample_count = len(samples.loaders)
        if self._sample_count < _MIN_SPLIT_COUNT:
            raise PaddlemapError(
                f"Quantization needs at least {_MIN_SPLIT_COUNT} samples, and has {self._sample_count}: separate ones "
                "calibrate, select the layers and test the result. A few hundred are typical."
            )
        self.calibration, selection, test = split_samples(samples)
        typical_outputs = (float_model(load_feed()) for load_feed in self.calibration.loaders[:_TYPICAL_SAMPLE_COUNT])
        self._metric = metric or select_metric(samples.config, typical_outputs)
        self._selection, self._test = (
            _Split(split, float_model, directory / name, self._metric)
            for name, split in (("selection", selection), ("test", test))
        )
        self._is_tested, self._noise_splits = False, [self._selection, self._test]
        self._check_sample_count()

    @property
    def selection_reference(self) -> Reference:
        """The float32 outputs that layers may be ranked on, as by `sensitivity.select_layers`."""
        return self._selection.reference

    def derive_guard(
        self, convert_samples: Callable[[Samples], Samples], float_model: Model, directory: Path
    ) -> AccuracyGuard:
        """Return a guard for a part of the model, whose samples `convert_samples` makes. It has no final test."""
        guard, selection = copy.copy(self), convert_samples(self._selection.samples)
        guard.calibration, guard._is_tested = convert_samples(self.calibration), True
        guard._selection = _Split(selection, float_model, directory / "selection", select_metric(selection.config))
        guard._noise_splits = [guard._selection]
        return guard

    @property
    def _noise_floor(self) -> float | None:
        """It depends on no quantized model, so both splits estimate it, and selection aims at the test's threshold."""
        totals = [total for split in self._noise_splits if (total := split.noise_total)]
        return _compute_agreement(_sum_losses(totals)) if totals else None

    @property
    def _noise_allowance(self) -> float:
        return 0 if self._noise_floor is None else min(1 - self._noise_floor, _MAX_NOISE_ALLOWANCE)

    def _check_sample_count(self) -> None:
        """One wrong result must be able to show a loss as small as the allowed one."""
        if not self.min_agreement:
            return
        result_count, test_count = self._test.float_total.result_count, self._test.sample_count
        if not result_count:
            raise PaddlemapError("The model finds nothing in the test samples, so they cannot show its accuracy.")
        required_results = round(1 / (1 - self.min_agreement)) if self.min_agreement < 1 else 1
        required_tests = max(math.ceil(test_count * required_results / result_count), _MIN_TEST_SAMPLES)
        if test_count < required_tests:
            required_count = min(2 * required_tests, required_tests + _MAX_CALIBRATION_SAMPLES + _MAX_SELECTION_SAMPLES)
            raise PaddlemapError(
                f"{self._sample_count} samples are too few to support --min-agreement {self.min_agreement:g}: the "
                f"final test needs {required_results} results in at least {_MIN_TEST_SAMPLES} samples, and has "
                f"{result_count} in {test_count}. Give at least {required_count} such samples, or lower "
                "--min-agreement."
            )

    def is_accurate(self, run_model: Model) -> bool:
        """Measure on the selection samples, with a margin for the final test. Call this any number of times."""
        if not self.min_agreement:
            return True
        split, loss, weight = self._selection, 0.0, 0.0
        allowed_loss = _SELECTION_BUDGET * (1 - self.min_agreement) + self._noise_allowance
        for sample in split.iterate_losses(run_model):
            loss, weight = loss + sample.loss, weight + sample.weight
            if loss > allowed_loss * (split.float_total.weight + loss):  # the remaining samples cannot make up for it
                return False
        return loss <= allowed_loss * weight

    def run_final_test(self, run_model: Model) -> AccuracyReport:
        """Measure on the test samples. Raise PaddlemapError if the weighted agreement is too low."""
        assert not self._is_tested, "a second test would let the test samples select the model"
        self._is_tested, split = True, self._test
        losses = np.array(list(split.iterate_losses(run_model)), np.float64)
        total = SampleLoss(*losses.sum(axis=0).tolist())
        report = AccuracyReport(
            metric=self._metric.plain_name,
            agreement=total.identical_count / total.compared_count if total.compared_count else 1,
            sample_count=split.sample_count,
            weighted_metric=self._metric.weighted_name,
            weighted_agreement=_compute_agreement(total),
            confidence_interval=compute_confidence_interval(losses[:, 0], losses[:, 1]),
            noise_floor=self._noise_floor,
            required_agreement=max(self.min_agreement - self._noise_allowance, 0),
        )
        if report.weighted_agreement < report.required_agreement:
            raise PaddlemapError(
                f"The quantized model fails the final test, which needs {report.required_agreement:.2%}. "
                f"{report.describe()} Give more samples, which select the layers more reliably, or lower "
                "--min-agreement."
            )
        return report


class _Split:
    def __init__(self, samples: Samples, float_model: Model, directory: Path, metric: TaskMetric) -> None:
        self.samples, self._float_model, self._directory, self._metric = samples, float_model, directory, metric
        self.sample_count = len(samples.loaders)

    @cached_property
    def reference(self) -> Reference:
        self._directory.mkdir(parents=True, exist_ok=True)
        return Reference(self.samples._replace(metric=None), self._float_model, self._directory)

    def iterate_losses(self, run_model: Model) -> Iterable[SampleLoss]:
        return (self._metric.compute_loss(*pair) for pair in self.reference.iterate_pairs(run_model))

    @cached_property
    def float_total(self) -> SampleLoss:
        return _sum_losses(self._metric.compute_loss(outputs, outputs) for outputs in self.reference.iterate_outputs())

    @cached_property
    def noise_total(self) -> SampleLoss | None:
        """The float32 model's loss under pixel noise. None unless it takes an image."""
        if not any(map(is_image, self.samples.loaders[0]().values())):
            return None
        random = np.random.default_rng(0)
        return _sum_losses(self.iterate_losses(lambda feed: self._float_model(add_pixel_noise(feed, random))))


def _sum_losses(losses: Iterable[SampleLoss]) -> SampleLoss:
    return SampleLoss(*map(sum, zip(*losses)))


def _compute_agreement(total: SampleLoss) -> float:
    return 1 - total.loss / total.weight if total.weight else 1


def split_samples(samples: Samples) -> tuple[Samples, Samples, Samples]:
    """Return disjoint random samples for calibration, selection and the final test, which gets at least half."""
    loaders = [samples.loaders[index] for index in np.random.default_rng(0).permutation(len(samples.loaders)).tolist()]
    calibration_count = min(max(len(loaders) // 4, 1), _MAX_CALIBRATION_SAMPLES)
    test_start = calibration_count + min(max(len(loaders) // 2 - calibration_count, 1), _MAX_SELECTION_SAMPLES)
    return (
        samples._replace(loaders=loaders[:calibration_count]),
        samples._replace(loaders=loaders[calibration_count:test_start]),
        samples._replace(loaders=loaders[test_start:]),
    )


def compute_confidence_interval(losses: Array, weights: Array) -> tuple[float, float]:
    """Return the 95% interval of 1 - sum(losses) / sum(weights) over new samples.

    This is a Bayesian bootstrap over whole samples, with one more that is entirely wrong for the lower bound and
    entirely right for the upper (Gaffke's bound). For losses of 0 and 1 it is the Clopper-Pearson interval.
    """
    random, extra_weight = np.random.default_rng(0), weights[weights > 0].mean() if weights.any() else 1
    columns = np.c_[losses, weights]
    sums = np.array([random.exponential(size=len(losses)) @ columns for _ in range(_BOOTSTRAP_COUNT)])
    extra_weights = random.exponential(extra_weight, _BOOTSTRAP_COUNT)
    total_weights, tail = sums[:, 1] + extra_weights, (1 - _CONFIDENCE) / 2
    return (
        1 - float(np.quantile((sums[:, 0] + extra_weights) / total_weights, 1 - tail)),
        1 - float(np.quantile(sums[:, 0] / total_weights, tail)),
    )
