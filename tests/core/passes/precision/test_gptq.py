import numpy as np
import pytest

from paddlemap.core.passes.precision.gptq import round_with_gptq


def round_column(_, values):
    return np.round(values)


def test_gptq_reduces_the_output_error_on_correlated_inputs():
    random = np.random.default_rng(0)
    inputs = random.standard_normal((2, 1000, 20)) @ random.standard_normal((2, 20, 150))
    weight, calibration, test = random.standard_normal((2, 8, 150)) * 5, inputs[:, :500], inputs[:, 500:]
    rounded = round_with_gptq(weight, calibration.mT @ calibration, round_column)
    assert (rounded % 1 == 0).all()
    assert np.linalg.norm(test @ (rounded - weight).mT) < 0.5 * np.linalg.norm(test @ (np.round(weight) - weight).mT)


@pytest.mark.parametrize("hessian", [np.eye(3), np.zeros((3, 3)), np.full((3, 3), np.inf), 2 - np.eye(3)])
def test_gptq_rounds_to_nearest_without_usable_correlations(hessian):
    assert round_with_gptq(np.float32([[0.4, 0.4, 1.7]]), hessian, round_column).tolist() == [[0, 0, 2]]
