import numpy as np
import pytest

from paddlemap.measurement.reference import Reference
from paddlemap.measurement.samples import Samples


def create_reference(rows, directory):
    loaders = [lambda row=row: {"x": np.array([row], "float32")} for row in rows]
    return Reference(Samples(loaders), lambda feed: [feed["x"]], directory)


def test_error_of_logits_near_zero_is_relative_to_the_typical_logit(tmp_path):
    reference = create_reference([[2, -2], [-2, 2], [0.02, -0.02]], tmp_path)
    assert reference.measure_agreement(lambda feed: [feed["x"] + 0.1]) == pytest.approx(1 - 0.1**2 / 2**2)


def test_changed_top_1_counts_as_disagreement(tmp_path):
    reference = create_reference([[2, -2], [0.02, -0.02]], tmp_path)
    assert reference.measure_agreement(lambda feed: [feed["x"] + [0, 0.05]]) == pytest.approx(0.5, abs=1e-3)


def test_failing_model_runs_only_on_its_worst_sample(tmp_path):
    reference, feeds = create_reference([[2, -2], [3, -3], [1, 0]], tmp_path), []

    def run_model(feed):
        feeds.append(feed["x"].tolist())
        return [np.where(feed["x"] == 0, 1.5, feed["x"])]

    reference.sort_by_error(run_model)
    feeds.clear()
    assert reference.measure_agreement(run_model, minimum=0.9) < 0.9
    assert feeds == [[[1, 0]]]
