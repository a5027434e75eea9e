"""`optimize` at another opset, and on quantized files."""

import numpy as np
import onnx
import pytest

from paddlemap import PaddlemapError
from paddlemap.api.options import ExportOptions
from paddlemap.compiler.plan import create_plan
from tests.onnx_files import count_operators, optimize_and_compare, optimize_model, parse_model, run_model

WEIGHT = np.arange(-128, 128, dtype=np.int8).reshape(16, 16)


def build_quantized_model(opset, operand="rounded", scale=0.5):
    text = f"""g (float[2, 16] x) => (float[2, 16] y) {{
        q = QuantizeLinear(x, step, zero)
        rounded = DequantizeLinear(q, step, zero)
        wide = DequantizeLinear(w, scale, zeros)
        y = MatMul({operand}, wide)
    }}"""
    scale = np.float32(scale)
    constants = {"step": np.float32(0.02), "zero": np.int8(0), "zeros": np.zeros_like(scale, np.int8)}
    return parse_model(text, opset, w=WEIGHT, scale=scale, **constants)


@pytest.mark.parametrize("operand", ["rounded", "x"])
@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"target": "onnxruntime"}, {"opset": 11}])
def test_int8_weights_are_kept(tmp_path, operand, options):
    graph = optimize_and_compare(build_quantized_model(17, operand), tmp_path, **options).graph
    (weight,) = (tensor for tensor in graph.initializer if len(tensor.dims) == 2)
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(weight), WEIGHT, strict=True)
    assert [node.op_type for node in graph.node if weight.name in node.input] == ["DequantizeLinear"]


def test_per_channel_scales_need_opset_13(tmp_path):
    with pytest.raises(PaddlemapError, match=r"needs opset 13 .* per channel"):
        optimize_model(build_quantized_model(17, scale=np.arange(1, 17)), tmp_path, opset=11)


def test_an_opset_without_a_kernel_is_refused(tmp_path):
    optimize_and_compare(build_quantized_model(17), tmp_path, opset=27)
    with pytest.raises(PaddlemapError, match=r"QuantizeLinear.*--opset 27 or lower"):
        optimize_model(build_quantized_model(17), tmp_path, opset=28)
    with pytest.raises(PaddlemapError, match=r"Bernoulli.*--opset 21 or lower"):
        optimize_model(parse_model("g (float[2] x) => (float[2] y) { y = Bernoulli(x) }"), tmp_path, opset=22)


def test_opset_29_is_read_and_written(tmp_path):
    model = parse_model("g (float[2, 2] x) => (float[2, 2] y) { a = Identity(x)  y = Gemm(a, x) }")
    raised = optimize_model(model, tmp_path, opset=29)
    assert optimize_model(raised, tmp_path).opset_import[0].version == 29
    lowered, x = optimize_model(raised, tmp_path, opset=17), np.float32([[1, 2], [3, 4]])
    assert count_operators(lowered) == {"Gemm": 1}
    np.testing.assert_array_equal(run_model(lowered, {"x": x})[0], x @ x)


def test_opset_29_keeps_the_hamming_coefficients(tmp_path):
    model = parse_model("g (int64 n) => (float[N] y) { y = HammingWindow(n) }")
    raised = optimize_model(model, tmp_path, opset=29)
    coefficients = {attribute.name: attribute.f for attribute in raised.graph.node[0].attribute}
    assert coefficients == pytest.approx({"alpha": 25 / 46, "beta": 21 / 46})
    with pytest.raises(PaddlemapError, match="needs opset 29"):
        optimize_model(raised, tmp_path, opset=28)


def get_opsets(opset=None, min_opset=None):
    return create_plan(ExportOptions(opset=opset, min_opset=min_opset)).opsets


def test_opset_29_is_chosen_only_on_request():
    assert (get_opsets().last, get_opsets(min_opset=29), get_opsets(opset=29)) == (28, (29, 29), (29, 29))


def test_opset_below_min_opset_is_refused():
    assert get_opsets(opset=13, min_opset=11) == (13, 13)
    with pytest.raises(PaddlemapError, match="opset=11 is below min_opset=13"):
        get_opsets(opset=11, min_opset=13)
