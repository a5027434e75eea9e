import json
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import to_array

import paddlemap
from paddlemap import PaddlemapError
from paddlemap.measurement import int8_search, tuning
from paddlemap.measurement.timing import SpeedComparison
from paddlemap.tools.cli import main
from tests.onnx_files import count_operators, parse_model, save_model
from tests.oracle import paddle, run_onnx, run_paddle
from tests.oracle import save_model as save_paddle_model
from tests.rewrites import random_floats

F, nn = paddle.nn.functional, paddle.nn
IMAGES, TOKENS = random_floats(24, 8, 10, 10), random_floats(12, 5, 64)


@pytest.fixture
def int8_wins(monkeypatch):
    monkeypatch.setattr(tuning, "compare_speed", lambda *_: SpeedComparison(0.5, False))
    monkeypatch.setattr(int8_search, "compare_speed", lambda *_: SpeedComparison(2.0, True))


def apply_network(x):
    x = F.max_pool2d(F.relu(nn.Conv2D(8, 16, 3, padding=1)(x)), 2)
    y = F.hardswish(nn.Conv2D(16, 16, 1)(x)) * 1.5 + 0.2
    y = F.hardswish(nn.Conv2D(16, 16, 3, padding=1, groups=16)(y))
    x = F.relu(x + nn.Conv2D(16, 16, 1)(y))
    return nn.Linear(16, 100)(F.adaptive_avg_pool2d(x, 1).flatten(1))


def save_matmuls(directory, first_weight):
    text = "g (float[N,5,64] x) => (float[N,5,64] y) { h = MatMul(x, a) s = Tanh(h) y = MatMul(s, b) }"
    return save_model(parse_model(text, a=first_weight, b=random_floats(64, 64, seed=1)), directory)


def get_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("target", "zero_point_dtype", "limit"), [("onnx", "uint8", 64), ("tensorrt", "int8", 127)])
def test_quantize_writes_per_channel_qdq_that_agrees_with_paddle(target, zero_point_dtype, limit, tmp_path, int8_wins):
    program, path = save_paddle_model(apply_network, [IMAGES], tmp_path, [[0]]), tmp_path / "int8.onnx"
    report = paddlemap.quantize(program, path, data={"x0": IMAGES}, target=target).quantization
    assert (report.int8_layer_count, report.sample_count) == (5, 12)
    model = onnx.load(path)
    constants = {tensor.name: to_array(tensor) for tensor in model.graph.initializer}
    quantizers = [node for node in model.graph.node if node.op_type == "QuantizeLinear"]
    assert {constants[node.input[2]].dtype.name for node in quantizers} == {zero_point_dtype}
    first_weight = next(node for node in model.graph.node if constants.get(node.input[0], np.ones(1)).ndim == 4)
    assert (np.abs(constants[first_weight.input[0]]).max(axis=(1, 2, 3)) == limit).all()
    if target == "onnx":  # with the runtime's integer kernels, on inputs that quantize never saw
        feed = {"x0": random_floats(4, 8, 10, 10, seed=1)}
        assert get_relative_error(run_onnx(path, feed)[0], run_paddle(program, feed)[0]) < 0.03


def test_runtime_fuses_every_layer_into_an_integer_kernel(tmp_path, int8_wins):
    onnxruntime = pytest.importorskip("onnxruntime")
    program, path = save_paddle_model(apply_network, [IMAGES], tmp_path, [[0]]), tmp_path / "int8.onnx"
    paddlemap.quantize(program, path, data={"x0": IMAGES})
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(path, options)
    counts = count_operators(onnx.load(tmp_path / "fused.onnx"))
    assert (counts["QLinearConv"], counts["MatMulIntegerToFloat"], counts["QuantizeLinear"]) == (4, 1, 1)


def test_quantize_keeps_the_sensitive_layer_in_float32(tmp_path, int8_wins):
    weight, tokens = random_floats(64, 64) / 8, TOKENS.copy()
    weight[0], tokens[..., 0] = 0, 1000  # an outlier feature, which leaves no precision for the others
    path = tmp_path / "int8.onnx"
    report = paddlemap.quantize(save_matmuls(tmp_path, weight), path, data={"x": tokens}).quantization
    assert (report.int8_layer_count, report.sensitive_layer_count) == (1, 1)
    assert report.agreement >= 0.99
    assert {tensor.name: tensor.data_type for tensor in onnx.load(path).graph.initializer}[
        "a"
    ] == onnx.TensorProto.FLOAT


@pytest.mark.parametrize("group_count", [1, 2, 8])
def test_equalization_preserves_small_channels(group_count, tmp_path, int8_wins):
    factors = np.float32([1, 60] * 4)
    nodes = f"h = Conv(x, a) r = Relu(h) y = Conv<group={group_count}>(r, b)"
    text = f"g (float[N,8,10,10] x) => (float[N,8,10,10] y) {{ {nodes} }}"
    first = random_floats(8, 8, 1, 1) * factors[:, None, None, None]
    second = random_floats(group_count, 8 // group_count, 8 // group_count) / factors.reshape(group_count, 1, -1)
    model_path = save_model(parse_model(text, a=first, b=second.reshape(8, -1, 1, 1)), tmp_path)
    paddlemap.quantize(model_path, tmp_path / "int8.onnx", data={"x": IMAGES}, min_agreement=0)
    actual, expected = (run_onnx(path, {"x": IMAGES})[0] for path in (tmp_path / "int8.onnx", model_path))
    assert get_relative_error(actual, expected) < 0.06


def test_quantize_refuses_an_unreachable_agreement(tmp_path):
    model_path, path = save_matmuls(tmp_path, random_floats(64, 64) / 8), tmp_path / "int8.onnx"
    with pytest.raises(PaddlemapError, match="No layer can run in int8 with an agreement of 1"):
        paddlemap.quantize(model_path, path, data={"x": TOKENS}, min_agreement=1)
    assert not path.exists()


def test_quantize_keeps_slower_layers_in_float32(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "compare_speed", lambda *_: SpeedComparison(2.0, True))
    model_path = save_matmuls(tmp_path, random_floats(64, 64) / 8)
    summary = paddlemap.quantize(model_path, tmp_path / "int8.onnx", data={"x": TOKENS}, tune_timeout=60)
    assert summary.quantization.slow_layer_count + summary.quantization.int8_layer_count == 2
    monkeypatch.setattr(int8_search, "compare_speed", lambda *_: SpeedComparison(0.9, False))
    summary = paddlemap.quantize(model_path, tmp_path / "int8.onnx", data={"x": TOKENS})
    assert (summary.quantization.slow_layer_count, Counter(summary.operators)["QuantizeLinear"]) == (2, 0)


def test_quantize_without_data_is_dynamic(tmp_path, int8_wins, capsys):
    model_path, path = save_matmuls(tmp_path, random_floats(64, 64) / 8), tmp_path / "int8.onnx"
    assert main(["quantize", str(model_path), "-o", str(path), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["operators"]["MatMulInteger"], summary["quantization"]["agreement"]) == (2, None)
    assert get_relative_error(run_onnx(path, {"x": TOKENS})[0], run_onnx(model_path, {"x": TOKENS})[0]) < 0.02
    with pytest.raises(PaddlemapError, match="already quantized"):
        paddlemap.quantize(path, tmp_path / "again.onnx")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": {"x": TOKENS[:1]}}, "at least 2 samples"),
        ({"data": {"x": TOKENS[:, :2]}}, r"shape \[12, 2, 64\] for the input x"),
        ({"data": {"y": TOKENS, "z": TOKENS}}, "no array for the input 'x'"),
        ({"target": "tensorrt"}, "needs calibrated scales"),
        ({"min_agreement": 0.5}, "needs `images` .* or `data`"),
        ({"opset": 11}, "needs opset 13"),
    ],
)
def test_quantize_rejects_unusable_options(tmp_path, options, message):
    with pytest.raises(PaddlemapError, match=message):
        paddlemap.quantize(save_matmuls(tmp_path, random_floats(64, 64)), tmp_path / "int8.onnx", **options)


def test_quantize_never_replaces_its_input(tmp_path):
    model_path = save_matmuls(tmp_path, random_floats(64, 64))
    with pytest.raises(PaddlemapError, match="it is the input"):
        paddlemap.quantize(model_path, model_path)
