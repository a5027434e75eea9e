"""ONNX's reference runtime computes in real float16, where ONNX Runtime would quietly use float32."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

from tests.onnx_files import count_operators, generate_feed, optimize_model, parse_model, run_model
from tests.rewrites import assert_same_tensor, random_floats

WEIGHTS = {"w": random_floats(64, 64) / 4, "v": random_floats(64, 64, seed=1) / 4}
FLOAT16 = onnx.TensorProto.FLOAT16


def convert_and_compare(directory, model, feed=None):
    feed = generate_feed(model) | (feed or {})
    result = optimize_model(model, directory, fp16=True, optimize=False)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    for outputs in (ReferenceEvaluator(result).run(None, feed), run_model(result, feed)):
        for actual, expected in zip(outputs, run_model(model, feed), strict=True):
            assert_same_tensor(actual, expected, rtol=0, atol=5e-3 * np.abs(expected).max())
    return result


def list_float16_ops(model):
    names = {info.name for info in model.graph.value_info if info.type.tensor_type.elem_type == FLOAT16}
    return [node.op_type for node in model.graph.node if node.output[0] in names and node.op_type != "Cast"]


def build_between_matmuls(middle, constants="", inputs="", **weights):
    body = f"h = MatMul(x, w) {middle} y = MatMul(m, v)"
    return parse_model(f"g (float[4,64] x {inputs}) => (float[4,64] y) <{constants}> {{ {body} }}", **WEIGHTS | weights)


def test_fp16_halves_file_and_casts_only_inputs_and_outputs(tmp_path):
    model = build_between_matmuls("r = Relu(h) m = Add(r, h)")
    result = convert_and_compare(tmp_path, model)
    assert count_operators(result)["Cast"] == 2
    assert list_float16_ops(result) == ["MatMul", "Relu", "Add", "MatMul"]
    assert result.ByteSize() < 0.53 * model.ByteSize()


@pytest.mark.parametrize(
    ("middle", "constants"),
    [
        ("s = Add(h, mask) t = Sub(s, mask) m = Softmax(t)", "float mask = {-1e9}"),
        ("z = Mul(h, zero) s = Add(z, tiny) m = Div(z, s)", "float zero = {0}, float tiny = {1e-12}"),
        ("b = Mul(h, k) q = Mul(b, b) s = ReduceMean<axes=[1]>(q) r = Sqrt(s) m = Div(b, r)", "float k = {500}"),
        ("b = Mul(h, k) e = Exp(b) s = ReduceSum(e) m = Div(e, s)", "float k = {20}"),
        ("a = Abs(h) b = Mul(a, k) s = ReduceSum(b) m = Div(b, s)", "float k = {2000}"),
        ("b = Mul(h, k) q = ReduceSumSquare(b) s = Sqrt(q) r = Reciprocal(s) m = Mul(b, r)", "float k = {500}"),
    ],
)
def test_fp16_keeps_overflowing_nodes_in_float32(tmp_path, middle, constants):
    assert (
        list_float16_ops(convert_and_compare(tmp_path, build_between_matmuls(middle, constants))).count("MatMul") == 2
    )


@pytest.mark.parametrize("factor", [1e7, 1e-7])
def test_fp16_keeps_out_of_range_weights_in_float32(tmp_path, factor):
    result = convert_and_compare(tmp_path, build_between_matmuls("m = Relu(h)", w=WEIGHTS["w"] * factor))
    assert {tensor.name: tensor.data_type for tensor in result.graph.initializer}["w"] == onnx.TensorProto.FLOAT


def test_fp16_keeps_tiny_variance_in_float32(tmp_path):
    small, zeros = np.full(64, 1e-9, "float32"), np.zeros(64, "float32")
    middle = "m = BatchNormalization<epsilon=1e-12>(h, gain, zeros, zeros, small)"
    model = build_between_matmuls(middle, small=small, zeros=zeros, gain=zeros + 1e-4)
    assert list_float16_ops(convert_and_compare(tmp_path, model)) == ["MatMul", "MatMul"]


def test_fp16_does_not_round_indices(tmp_path):
    text = """g (float[4,64] x, int64[4,64] place) => (int64[4,64] y) { h = MatMul(x, w) s = Sign(h)
        wide = Cast<to=1>(place) moved = Add(wide, s) whole = Floor(moved) y = Cast<to=7>(whole) }"""
    model, feed = (
        parse_model(text, w=np.abs(WEIGHTS["w"])),
        {"x": random_floats(4, 64, low=0), "place": np.full((4, 64), 100_000)},
    )
    assert (ReferenceEvaluator(convert_and_compare(tmp_path, model, feed)).run(None, feed)[0] == 100_001).all()


def test_fp16_keeps_coordinates_in_float32(tmp_path):
    text = """g (float[1,2,4,4] x) => (float[1,2,8,8] y) <float[4] scales = {1, 1, 2, 2}, float k = {0.1}> {
        c = Conv(x, w) big = Resize(c, "", scales) d = Conv(big, w) t = Transpose<perm=[0,2,3,1]>(d)
        grid = Mul(t, k) s = GridSample(d, grid) y = Conv(s, w) }"""
    result = optimize_model(parse_model(text, w=random_floats(2, 2, 1, 1)), tmp_path, fp16=True)
    assert list_float16_ops(result) == ["Conv", "Resize", "Conv", "Conv"]
    assert {tensor.name: tensor.data_type for tensor in result.graph.initializer}["scales"] == onnx.TensorProto.FLOAT


def test_fp16_loop_casts_outer_values_once(tmp_path):
    text = """g (float[4,64] x) => (float[4,64] y) <int64 count = {3}, bool go = {1}> { r = Relu(x)
        y = Loop<body = b (int64 i, bool c, float[4,64] s) => (bool again, float[4,64] next) { again = Identity(c)
            h = MatMul(s, w) a = Mul(h, r) next = MatMul(a, v) }>(count, go, x) }"""
    result = convert_and_compare(tmp_path, parse_model(text, **WEIGHTS))
    body = result.graph.node[-1].attribute[0].g
    assert [node.op_type for node in body.node] == ["Cast", "MatMul", "Mul", "MatMul", "Cast", "Identity"]


def test_fp16_matmul_after_batch_transpose_loads(tmp_path):
    text = """g (float[a,b,64] x) => (float[b,a,64] y) {
        h = MatMul(x, w) t = Transpose<perm=[1,0,2]>(h) y = MatMul(t, v) }"""
    result = convert_and_compare(tmp_path, parse_model(text, **WEIGHTS))
    assert list_float16_ops(result) == ["MatMul", "MatMul"]
    onnxruntime.InferenceSession(result.SerializeToString())
