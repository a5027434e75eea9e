"""Operators whose results in Paddle 3.0 to 3.2 differ from other releases, in programs built by the tests."""

import numpy as np
import pytest

import paddlemap
from tests.oracle import assert_close, random_floats, random_ints, run_onnx
from tests.programs import make_pir_data, make_pir_fetch, make_pir_op, make_pir_type, write_pir


def run_operator(directory, format_version, name, inputs, **attrs):
    ops = [make_pir_data(i, key, array.shape, array.dtype) for i, (key, array) in enumerate(inputs.items(), 1)]
    ops += [make_pir_op(name, range(1, len(inputs) + 1), {8: make_pir_type([-1])}, **attrs), make_pir_fetch(8, 9)]
    paddlemap.export(write_pir(directory / "model", ops, version=format_version), directory / "model.onnx")
    return run_onnx(directory / "model.onnx", inputs)


def test_sigmoid_cross_entropy_of_paddle_3_0_weights_entire_positive_term(tmp_path):
    x, label, weight = random_floats(5), random_floats(5, low=0, high=1), random_floats(5, low=1, high=3)
    inputs = {"x": x, "label": label, "weight": weight}
    actual = run_operator(tmp_path, 1, "sigmoid_cross_entropy_with_logits", inputs, normalize=False, ignore_index=-100)
    assert_close(actual, (1 - label) * x + weight * np.log1p(np.exp(-x)))


@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_take_along_axis_rejects_smaller_indices_before_3_3(tmp_path, format_version):
    inputs = {"x": random_floats(2, 4, 5), "indices": random_ints(2, 2, 3, low=0, high=5)}
    with pytest.raises(paddlemap.PaddlemapError, match="misplaces"):
        run_operator(tmp_path, format_version, "take_along_axis", inputs, axis=2)
