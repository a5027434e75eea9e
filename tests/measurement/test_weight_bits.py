"""`quantize --weight-bits`."""

import json

import numpy as np
import onnx
import pytest

import paddlemap
from paddlemap.core.passes.precision.block_weights import round_matrix
from tests.oracle import paddle, run_onnx, run_paddle, save_model

RANDOM = np.random.default_rng(0)
SAMPLES = (RANDOM.standard_normal((60, 16, 6)) @ RANDOM.standard_normal((6, 75))).astype("float32")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    def apply_layers(x):
        hidden = paddle.nn.Linear(75, 65)(x).tanh()
        return paddle.nn.Linear(65, 33)(hidden.reshape([-1, 65])).reshape([-1, 16, 33])

    return save_model(apply_layers, [SAMPLES[:1]], tmp_path_factory.mktemp("model"), [[0]])


def measure_error(model, program):
    (actual,), (expected,) = run_onnx(model, {"x0": SAMPLES}), run_paddle(program, {"x0": SAMPLES})
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("target", "op"), [("onnx", "DequantizeLinear"), ("onnxruntime", "MatMulNBits")])
@pytest.mark.parametrize(("bits", "max_error"), [(4, 0.2), (8, 0.03)])
def test_weights_are_stored_in_blocks(program, target, op, bits, max_error, tmp_path):
    summary = paddlemap.quantize(program, tmp_path / "out.onnx", target=target, weight_bits=bits, min_agreement=0)
    assert summary.operators[op] == 2
    assert summary.weight_bytes < 2 * (75 * 65 + 65 * 33) * bits / 8 + 1000
    assert measure_error(summary.path, program) < max_error
    metadata = {entry.key: entry.value for entry in onnx.load(summary.path).metadata_props}
    assert [*json.loads(metadata["paddlemap.weight_quantization"])["bits"].values()] == [bits, bits]


def test_samples_reduce_the_rounding_error_of_an_onnx_file(program, tmp_path):
    paddlemap.export(program, path := tmp_path / "float.onnx")
    nearest, compensated = (
        measure_error(paddlemap.quantize(path, weight_bits=4, min_agreement=0, **options), program)
        for options in ({}, {"data": {"x0": SAMPLES}})
    )
    assert compensated < 0.7 * nearest


def test_guard_gives_layers_more_bits(program, tmp_path):
    options = {"target": "onnxruntime", "weight_bits": 4, "data": {"x0": SAMPLES}}
    lenient, strict = (
        paddlemap.quantize(program, tmp_path / "out.onnx", min_agreement=agreement, **options).weight_quantization
        for agreement in (0.9, 0.997)
    )
    assert (lenient.int4_layer_count, lenient.int8_layer_count) == (2, 0)
    assert strict.int8_layer_count > 0
    assert strict.accuracy.weighted_agreement >= 0.997


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_bits": 3}, "4 or 8"),
        ({"weight_bits": 4, "opset": 17}, "needs opset 21"),
        ({"weight_bits": 4, "dynamic": True}, "dynamic"),
        ({"weight_bits": 4}, "Give typical inputs"),
        ({"weight_bits": 8, "min_agreement": 1, "data": {"x0": SAMPLES}}, "No weight can be quantized"),
    ],
)
def test_refusals(program, options, message):
    with pytest.raises(paddlemap.PaddlemapError, match=message):
        paddlemap.quantize(program, **options)


@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_is_within_one_step_and_keeps_zero_blocks(bits):
    matrix = RANDOM.standard_normal((5, 70)).astype("float32")
    matrix[0] = 0
    integers, scales = round_matrix(matrix, bits)
    steps = np.repeat(scales, 32, 1)[:, :70]
    assert (np.abs(integers * steps - matrix) <= np.abs(steps)).all()
    assert not integers[0].any()
