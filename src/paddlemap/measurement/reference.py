"""Compare a low-precision model with the float32 model on the samples."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.files.paths import PathLike
from paddlemap.core.tensors.dtypes import Array
from paddlemap.imaging.agreement import Agreement
from paddlemap.measurement.samples import Samples
from paddlemap.measurement.task_losses import compute_mean_square, compute_relative_error
from paddlemap.runtimes.models import Model

_MAX_LOGIT_COUNT = 64  # a wider output that does not sum to 1 may be an embedding, whose ArgMax means nothing


class Reference:
    """The float32 model's outputs for some samples. They are kept in `directory`, so that memory does not grow."""

    def __init__(self, samples: Samples, run_model: Model, directory: PathLike) -> None:
        self.samples, self._result_count, mean_squares = samples, 0, []
        self._entries = [(Path(directory, f"reference-{i}.npz"), load) for i, load in enumerate(samples.loaders)]
        for path, load_feed in self._entries:
            np.savez(path, *(outputs := run_model(load_feed())))
            self._result_count += samples.metric(outputs, outputs).total_count if samples.metric else 1
            mean_squares.append([compute_mean_square(output) for output in outputs])
        # Logits near a decision boundary are near 0, so an error is relative to at least the output's typical size.
        self._typical_mean_squares = np.median(mean_squares, axis=0)

    def iterate_outputs(self) -> Iterator[list[Array]]:
        for path, _ in self._entries:
            with np.load(path) as stored:
                yield list(stored.values())

    def iterate_pairs(self, run_model: Model, count: int | None = None) -> Iterator[tuple[list[Array], list[Array]]]:
        """Yield the expected outputs and those of `run_model`, for the first `count` samples."""
        for (_, load_feed), outputs in zip(self._entries[:count], self.iterate_outputs()):
            yield outputs, run_model(load_feed())

    def measure_errors(self, run_model: Model, count: int | None = None) -> list[float]:
        """Return each sample's sum of the outputs' relative squared errors."""
        pairs = self.iterate_pairs(run_model, count)
        return [sum(map(compute_relative_error, *pair, self._typical_mean_squares)) for pair in pairs]

    def sort_by_error(self, run_model: Model) -> None:
        """Put the samples first on which `run_model` differs most. Errors are concentrated in a few of them."""
        self._entries.sort(key=dict(zip(self._entries, self.measure_errors(run_model))).__getitem__, reverse=True)

    def compare_outputs(self, expected: Sequence[Array], actual: Sequence[Array]) -> Agreement:
        """Return the task's agreement, or the lowest similarity of any output if the task is unknown."""
        if self.samples.metric:
            return self.samples.metric(expected, actual)
        return Agreement(min(map(_compute_similarity, expected, actual, self._typical_mean_squares)), 1)

    def measure_agreement(self, run_model: Model, minimum: float = 0) -> float:
        """Return the agreement, or an upper bound as soon as that is below `minimum`."""
        matched_count = total_count = 0.0
        for agreement in itertools.starmap(self.compare_outputs, self.iterate_pairs(run_model)):
            matched_count, total_count = matched_count + agreement.matched_count, total_count + agreement.total_count
            if self._result_count < minimum * (best_total := self._result_count + total_count - matched_count):
                return self._result_count / best_total
        if not total_count:
            raise PaddlemapError("The model finds nothing in these samples, so they cannot show its accuracy.")
        return matched_count / total_count


def _compute_similarity(expected: Array, actual: Array, min_mean_square: float) -> float:
    """Integers: the equal fraction. Floats: 1 - relative squared error; class scores need the same top-1 too."""
    if expected.shape != actual.shape or not expected.size:
        return float(expected.shape == actual.shape)
    if expected.dtype.kind != "f":
        return float((expected == actual).mean())
    similarity = 1 - compute_relative_error(expected, actual, min_mean_square)
    if expected.ndim == 2 and (
        expected.shape[1] <= _MAX_LOGIT_COUNT or np.allclose(expected.sum(axis=1), 1, atol=1e-3)
    ):
        return min(similarity, float((expected.argmax(axis=1) == actual.argmax(axis=1)).mean()))
    return similarity
