import json

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import to_array

import paddlemap
from paddlemap import PaddlemapError
from paddlemap.measurement import accuracy_guard, int8_search
from paddlemap.measurement.samples import Samples
from paddlemap.measurement.timing import SpeedComparison
from paddlemap.runtimes.onnx_runtime import create_session
from paddlemap.tools.cli import main
from tests.onnx_files import count_operators, parse_model, save_model
from tests.oracle import paddle, run_onnx, run_paddle
from tests.oracle import save_model as save_paddle_model
from tests.rewrites import random_floats

F, nn = paddle.nn.functional, paddle.nn
IMAGES, TOKENS = random_floats(24, 8, 10, 10), random_floats(40, 5, 64)


@pytest.fixture(autouse=True)
def skip_timing(monkeypatch):
    monkeypatch.setattr(int8_search, "measure_cpu_speedup", lambda *_: 1.0)
    monkeypatch.setattr(int8_search, "compare_speed", lambda *_: SpeedComparison(2.0, True))


def quantize_unchecked(model, path, samples, **options):
    return paddlemap.quantize(model, path, data={"x": samples}, min_agreement=0, threads=1, **options)


def load_graph(path):
    """Return the nodes, the producer of each tensor, and the constants."""
    graph = onnx.load(path).graph
    producers = {name: node for node in graph.node for name in node.output}
    return graph.node, producers, {tensor.name: to_array(tensor) for tensor in graph.initializer}


def assert_close_to_float(path, model_path, samples, tolerance):
    actual, expected = (run_onnx(file, {"x": samples})[0] for file in (path, model_path))
    assert get_relative_error(actual, expected) < tolerance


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


@pytest.mark.parametrize(
    ("target", "zero_point_dtype", "limit"),
    [("onnx", "uint8", 127), ("openvino", "uint8", 64), ("tensorrt", "int8", 127)],
)
def test_quantize_writes_per_channel_qdq_that_agrees_with_paddle(target, zero_point_dtype, limit, tmp_path):
    pytest.importorskip("openvino" if target == "openvino" else "onnxruntime")
    program, path = save_paddle_model(apply_network, [IMAGES], tmp_path, [[0]]), tmp_path / "int8.onnx"
    report = paddlemap.quantize(
        program, path, data={"x0": IMAGES}, target=target, min_agreement=0.9, check=False
    ).quantization
    assert (report.int8_layer_count, report.sample_count) == (5, 12)
    model = onnx.load(path)
    constants = {tensor.name: to_array(tensor) for tensor in model.graph.initializer}
    quantizers = [node for node in model.graph.node if node.op_type == "QuantizeLinear"]
    assert {constants[node.input[2]].dtype.name for node in quantizers} == {zero_point_dtype}
    first_weight = next(node for node in model.graph.node if constants.get(node.input[0], np.ones(1)).ndim == 4)
    assert np.abs(constants[first_weight.input[0]]).max() == limit
    if target == "onnx":  # with the runtime's integer kernels, on inputs that quantize never saw
        feed = {"x0": random_floats(4, 8, 10, 10, seed=1)}
        assert get_relative_error(run_onnx(path, feed)[0], run_paddle(program, feed)[0]) < 0.03


def test_runtime_fuses_every_layer_into_an_integer_kernel(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    program, path = save_paddle_model(apply_network, [IMAGES], tmp_path, [[0]]), tmp_path / "int8.onnx"
    paddlemap.quantize(program, path, data={"x0": IMAGES}, min_agreement=0)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(path, options)
    counts = count_operators(onnx.load(tmp_path / "fused.onnx"))
    assert (counts["QLinearConv"], counts["DynamicQuantizeMatMul"], counts["QuantizeLinear"]) == (4, 1, 1)


def test_quantize_keeps_the_sensitive_layer_in_float32(tmp_path):
    weight, tokens = random_floats(64, 64) / 8, TOKENS.copy()
    weight[0], tokens[..., 0] = 0, 1000  # an outlier feature, which leaves no precision for the others
    path = tmp_path / "int8.onnx"
    report = paddlemap.quantize(save_matmuls(tmp_path, weight), path, data={"x": tokens}).quantization
    assert (report.int8_layer_count, report.sensitive_layer_count) == (1, 1)
    assert report.accuracy.weighted_agreement >= 0.99
    assert {tensor.name: tensor.data_type for tensor in onnx.load(path).graph.initializer}[
        "a"
    ] == onnx.TensorProto.FLOAT


@pytest.mark.parametrize("group_count", [1, 2, 8])
def test_equalization_preserves_small_channels(group_count, tmp_path):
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


def test_quantize_keeps_a_slower_kind_in_float32_and_refuses_a_slower_model(tmp_path, monkeypatch):
    program, path = save_paddle_model(apply_network, [IMAGES], tmp_path, [[0]]), tmp_path / "int8.onnx"
    speedups = iter([2, 1, 0.5])  # of float32 for the depthwise layer, for the matmul, and for the whole model
    monkeypatch.setattr(int8_search, "measure_cpu_speedup", lambda *_: next(speedups))
    monkeypatch.setattr(int8_search, "compare_speed", lambda *_: SpeedComparison(0.5, False))  # a busy machine
    report = quantize_unchecked(program, path, IMAGES).quantization
    assert (report.int8_layer_count, report.slow_layer_count) == (4, 1)
    monkeypatch.setattr(int8_search, "measure_cpu_speedup", lambda *_: 2)
    with pytest.raises(PaddlemapError, match=r"float32 is 2\.00 times as fast as int8"):
        quantize_unchecked(program, tmp_path / "slow.onnx", IMAGES)


@pytest.mark.parametrize("shaped_by", ["calibration", "calibration and selection"])
def test_quantize_rejects_scales_that_fit_only_the_samples_that_shaped_them(shaped_by, tmp_path):
    text = "g (float[N,8,10,10] x) => (float[N,8,10,10] y) { y = Conv(x, a) }"
    model_path, images = save_model(parse_model(text, a=random_floats(8, 8, 1, 1)), tmp_path), IMAGES.copy()
    _, selection, test = accuracy_guard.split_samples(Samples(range(len(images))))
    images[test.loaders + (selection.loaders if shaped_by == "calibration" else [])] *= 10
    with pytest.raises(PaddlemapError, match="No layer can" if shaped_by == "calibration" else "fails the final test"):
        paddlemap.quantize(model_path, tmp_path / "int8.onnx", data={"x": images})
    assert not (tmp_path / "int8.onnx").exists()


def test_quantize_without_data_checks_a_token_model_on_generated_ids(tmp_path, capsys):
    text = "g (int64[N,T] x) => (float[N,T,64] y) { h = Gather(table, x) y = MatMul(h, a) }"
    model = parse_model(text, table=random_floats(50, 64), a=random_floats(64, 64, seed=1))
    model_path, path = save_model(model, tmp_path), tmp_path / "int8.onnx"
    assert main(["quantize", str(model_path), "-o", str(path), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["operators"]["MatMulInteger"], summary["quantization"]["has_generated_samples"]) == (1, True)
    assert summary["quantization"]["sample_count"] == 150
    with pytest.raises(PaddlemapError, match="already quantized"):
        paddlemap.quantize(path, tmp_path / "again.onnx")


def test_dynamic_matmul_has_a_scale_for_each_token(tmp_path):
    text = "g (float[N,5,64] x) => (float[N,5,64] y) { y = MatMul(x, a) }"
    model_path, path = save_model(parse_model(text, a=random_floats(64, 64)), tmp_path), tmp_path / "int8.onnx"
    assert paddlemap.quantize(model_path, path, min_agreement=0).quantization.agreement is None
    tokens = TOKENS * np.float32([1000, 1, 1, 0, 1])[:, None]
    actual, expected = (run_onnx(file, {"x": tokens})[0] for file in (path, model_path))
    assert get_relative_error(actual[:, 1:], expected[:, 1:]) < 0.02


@pytest.mark.parametrize("target", ["onnx", "tensorrt", "ascend"])
@pytest.mark.parametrize("is_transposed", [0, 1])
def test_quantize_converts_gemm_and_conv_transpose(target, is_transposed, tmp_path):
    nodes = f"h = ConvTranspose<strides=[2,2]>(x, a) f = Flatten(h) y = Gemm<transB={is_transposed}>(f, b, c)"
    matrix = random_floats(1600, 6, seed=1)
    weights = {"a": random_floats(8, 4, 2, 2), "b": matrix.T if is_transposed else matrix, "c": random_floats(6) * 50}
    model = parse_model(f"g (float[2,8,10,10] x) => (float[2,6] y) {{ {nodes} }}", **weights)
    model_path, path = save_model(model, tmp_path), tmp_path / "int8.onnx"
    summary = quantize_unchecked(model_path, path, IMAGES, target=target)
    assert summary.quantization.int8_layer_count == (1 if target == "onnx" else 2)  # ONNX Runtime has no such kernel
    assert not [finding for finding in summary.findings if finding.status != "note"]
    feed = {"x": IMAGES[:2]}
    actual = create_session(path, optimize=target == "onnx").run(None, feed)[0]
    assert get_relative_error(actual, run_onnx(model_path, feed)[0]) < 0.08
    if target != "onnx":
        nodes, producers, constants = load_graph(path)
        assert constants[producers[nodes[-1].input[1]].input[1]].size == (1 if target == "ascend" else 6)


def save_residual_network(directory, factors, extra_output=""):
    nodes = "h = Conv(x, a) r = Relu(h) m = Conv(r, b) s = Add(m, r) t = Relu(s) y = Conv(t, c)"
    a, b, c = (random_floats(8, 8, 1, 1, seed=seed) / 3 for seed in range(3))
    rows, columns = factors[:, None, None, None], factors[:, None, None]
    text = f"g (float[N,8,10,10] x) => ({extra_output} float[N,8,10,10] y) {{ {nodes} }}"
    return save_model(parse_model(text, a=a * rows, b=b * rows / columns, c=c / columns), directory)


def test_equalization_crosses_a_residual_connection(tmp_path):
    model_path, path = save_residual_network(tmp_path, np.float32([1, 60] * 4)), tmp_path / "int8.onnx"
    quantize_unchecked(model_path, path, IMAGES)
    assert_close_to_float(path, model_path, IMAGES, 0.15)


def test_equalization_leaves_a_graph_output_unscaled(tmp_path):
    model_path = save_residual_network(tmp_path, np.float32([1, 4] * 4), "float[N,8,10,10] t,")
    quantize_unchecked(model_path, tmp_path / "int8.onnx", IMAGES)
    assert_close_to_float(tmp_path / "int8.onnx", model_path, IMAGES, 0.15)


def test_tensorrt_format_quantizes_only_the_residual_operand_of_an_add(tmp_path):
    model_path, path = save_residual_network(tmp_path, np.ones(8, "float32")), tmp_path / "int8.onnx"
    assert all(x.status == "note" for x in quantize_unchecked(model_path, path, IMAGES, target="tensorrt").findings)
    nodes, producers, _ = load_graph(path)
    add = next(node for node in nodes if node.op_type == "Add")
    assert [producers[name].op_type for name in add.input] == ["Conv", "DequantizeLinear"]


@pytest.mark.parametrize("gain", [0.05, 1, 4])
def test_hard_swish_and_a_channel_gate_stay_accurate_at_any_range(gain, tmp_path):
    nodes = """h = Conv(x, a) s = HardSwish(h) m = Mul(s, k) n = Add(m, k) p = GlobalAveragePool(n) q = Conv(p, b)
        e = HardSigmoid(q) z = Mul(n, e) y = Conv(z, b)"""
    weights = {
        "a": random_floats(8, 8, 1, 1) * gain,
        "b": random_floats(8, 8, 1, 1, seed=1) / 8,
        "k": np.float32([-0.5]),
    }
    model_path = save_model(
        parse_model(f"g (float[N,8,10,10] x) => (float[N,8,10,10] y) {{ {nodes} }}", **weights), tmp_path
    )
    summary = quantize_unchecked(model_path, tmp_path / "int8.onnx", IMAGES)
    assert ("Clip" in summary.operators) == (gain > 0.05)
    assert_close_to_float(tmp_path / "int8.onnx", model_path, IMAGES, 0.06)


@pytest.mark.parametrize(
    ("node", "weight_shape", "size"),
    [
        ("Conv<pads=[1,1,1,1]>", (16, 8, 3, 3), 6),
        ("Conv", (16, 6, 3, 3), 6),
        ("Conv", (16, 3, 3, 3), 6),
        ("Conv<group=2>", (16, 6, 3, 3), 6),
        ("Conv<group=16>", (16, 1, 3, 3), 6),
        ("Conv", (10, 32, 1, 1), 1),
        ("MatMul", (1030, 16), 1),
        ("MatMul", (64, 16), 9),
    ],
)
def test_integer_kernels_do_not_saturate_on_the_largest_input(node, weight_shape, size, tmp_path):
    """Only a CPU without VNNI can saturate, so this also checks the bound that prevents it."""
    is_conv, group_count = node != "MatMul", int(node[11:-1]) if "group" in node else 1
    shape = (weight_shape[1] * group_count, size, size) if is_conv else (size, weight_shape[0])
    weight = np.float32(np.where(random_floats(*weight_shape) > 0, 1, 0.01))
    pairs = np.moveaxis(weight, int(is_conv), 0)
    pairs[1::2] = 1.01 - pairs[:-1:2]  # large weights, which saturate a kernel that pairs them in any other way
    text = f"g (float[N,{','.join(map(str, shape))}] x) => (float[{'?,' * len(shape)}?] y) {{ y = {node}(x, w) }}"
    model_path, path = save_model(parse_model(text, w=weight), tmp_path), tmp_path / "int8.onnx"
    samples = np.ones((4, *shape), "float32")
    quantize_unchecked(model_path, path, samples)
    assert_close_to_float(path, model_path, samples[:1], 0.015)
    pairs = np.moveaxis(load_graph(path)[2]["w"].astype(int), int(is_conv), 0)
    assert pairs.max() == (64 if len(pairs) == 3 else 127)
    assert (pairs[:-1:2] + pairs[1::2] <= 128).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": {"x": TOKENS[:1]}}, "at least 3 samples"),
        ({"data": {"x": TOKENS[:12]}}, "Give at least 40 such samples"),
        ({}, "cannot be checked on generated ones"),
        ({"target": "horizon-j6b"}, "takes no quantized ONNX file.*hb_compile"),
        ({"target": "ncnn"}, "ncnn2int8"),
        ({"target": "mnn"}, "mnnquant"),
        ({"data": {"x": TOKENS[:, :2]}}, r"shape \[40, 2, 64\] for the input x"),
        ({"data": {"y": TOKENS, "z": TOKENS}}, "no array for the input 'x'"),
        ({"target": "tensorrt"}, "needs calibrated scales"),
        ({"target": "tensorrt", "data": {"x": TOKENS}, "dynamic": True}, "without --dynamic"),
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
