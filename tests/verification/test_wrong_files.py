"""Files that once passed `verify` although they compute another result."""

import json

import numpy as np
import onnx
import paddle
import paddle.nn.functional as F
import pytest

import paddlemap
from paddlemap.verification.onnx_runner import OnnxRunner
from tests import image_models
from tests.api.test_image_tasks import write_model
from tests.image_models import convolve
from tests.programs import (
    make_legacy_block,
    make_legacy_feed,
    make_legacy_fetch,
    make_legacy_op,
    make_legacy_var,
    write_legacy,
)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return image_models.write_images(tmp_path_factory.mktemp("images"))


@pytest.mark.parametrize("postprocess", [False, True])
def test_verify_rejects_embedded_file_of_another_checkpoint(images, tmp_path, postprocess):
    model, other_model = (
        write_model(
            tmp_path / name, lambda x, s=scale: F.softmax(convolve(x).mean([2, 3]) * s), image_models.CLASSIFIER_CONFIG
        )
        for name, scale in (("model", 2.0), ("other", 9.0))
    )
    paddlemap.export(other_model, tmp_path / "out.onnx", preprocess=True, postprocess=postprocess)
    result = paddlemap.verify(model, tmp_path / "out.onnx", images=images, report=tmp_path / "report.html")
    assert result.images.agreement == 1 and not result.passed
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "differs from" in page and f"Paddle model: {model}" in page and f"ONNX file: {tmp_path / 'out.onnx'}" in page


def test_verify_rejects_other_weights_that_read_only_empty_text(images, tmp_path):
    def read_blanks(x, sign):
        features = F.avg_pool2d(convolve(x * sign), [16, 4]).squeeze(2).transpose([0, 2, 1])
        return F.softmax(features + paddle.to_tensor([40.0, 0, 0, 0, 0, 0, 0]))

    model, other_model = (
        write_model(tmp_path / name, lambda x, s=sign: read_blanks(x, s), image_models.RECOGNIZER_CONFIG)
        for name, sign in (("model", 0.5), ("other", -0.5))
    )
    paddlemap.export(other_model, tmp_path / "out.onnx")
    result = paddlemap.verify(model, tmp_path / "out.onnx", images=images)
    assert result.images.total_count == 0 and result.divergence and not result.passed


def test_weight_that_onnx_runtime_quantizes_is_no_near_tie(tmp_path):
    weight = np.random.default_rng(0).normal(0, 0.1, (3, 3, 3, 3)).astype("float32")
    weight[0, 0, 0, 0] = 30
    weights = {"w": weight, "scale": np.float32([2])}

    def quantize(x, y):
        return make_legacy_op(
            "fake_quantize_dequantize_moving_average_abs_max",
            {"X": x, "InScale": "scale"},
            {"Out": y, "OutScale": f"{y}_scale"},
            is_test=True,
        )

    variables = [make_legacy_var(name, x.shape, x.dtype, persistable=True) for name, x in weights.items()]
    variables += [make_legacy_var("x", (1, 3, 8, 8)), *map(make_legacy_var, ["a", "b", "y", "a_scale", "y_scale"])]
    convolution = make_legacy_op("conv2d", {"Input": "a", "Filter": "w"}, {"Output": "b"})
    ops = [make_legacy_feed("x", 0), quantize("x", "a"), convolution, quantize("b", "y"), make_legacy_fetch("y", 0)]
    model = write_legacy(tmp_path / "model", [make_legacy_block(variables, ops)], weights)
    paddlemap.export(model, tmp_path / "out.onnx", disable_pass=["prevent_runtime_weight_quantization"])
    result = paddlemap.verify(model, tmp_path / "out.onnx")
    assert not result.passed and "quantizes the float32 weight w" in str(result)


@pytest.mark.parametrize("target", ["tensorrt", "rknn"])
def test_int8_file_for_accelerator_runs_without_saturating_kernels(tmp_path, target):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 13]>
        main (float[1, 64] x) => (float[1, 1] y)
        <float scale = {{1}}, uint8 u = {{0}}, int8 s = {{0}}, int8[64, 1] w = {{{", ".join(["127"] * 64)}}}> {{
            q = QuantizeLinear(x, scale, u)
            a = DequantizeLinear(q, scale, u)
            b = DequantizeLinear(w, scale, s)
            y = MatMul(a, b)
        }}""")
    onnx.helper.set_model_props(model, {"paddlemap.options": json.dumps({"target": target})})
    onnx.save(model, tmp_path / "int8.onnx")
    runner, feed = OnnxRunner(tmp_path / "int8.onnx"), {"x": np.full((1, 64), 255, "float32")}
    assert runner.run(feed, ["y"], {})["y"].item() == runner.load_model(1)(feed)[0].item() == 64 * 255 * 127
