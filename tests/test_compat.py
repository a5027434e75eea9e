import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from paddlemap import PaddlemapError
from tests.oracle import assert_close, paddle, random_floats, run_onnx, save_model
from tests.programs import BIAS, write_bias_model

COMPAT = Path(__file__).resolve().parents[1] / "compat"


@pytest.fixture
def paddle2onnx(monkeypatch):
    monkeypatch.syspath_prepend(COMPAT)
    import paddle2onnx

    assert paddle2onnx.__version__.endswith("+paddlemap")
    return paddle2onnx


def test_paddle_onnx_export_matches_paddle(paddle2onnx, tmp_path):
    layer, x = paddle.nn.Linear(4, 2), random_floats(3, 4)
    spec = [paddle.static.InputSpec([None, 4], "float32", "x")]
    paddle.onnx.export(layer, str(tmp_path / "m"), spec, opset_version=11, enable_onnx_checker=True, clip_extra=False)
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    assert_close(run_onnx(tmp_path / "m.onnx", {"x": x}), [layer(paddle.to_tensor(x)).numpy()])


def test_export_accepts_both_positional_argument_orders(paddle2onnx, tmp_path):
    model = str(write_bias_model(tmp_path / "m", "legacy"))
    expected = paddle2onnx.export(model, "", opset_version=11)
    assert onnx.load_from_string(expected).opset_import[0].version == 11
    assert paddle2onnx.export(model, "", None, 11, True, True, True, True, True, {}, "onnxruntime") == expected
    assert paddle2onnx.export(model, "", None, 11, True, False, True, True, True, True, {}, "onnxruntime") == expected
    with pytest.raises(PaddlemapError, match="dist_prim_all"):
        paddle2onnx.export(model, "", None, 11, True, True, True, True, True, True, {})
    assert paddle2onnx.export(model, str(tmp_path / "m.pdiparams"), str(tmp_path / "m.onnx")) is None


def test_environment_variable_replaces_only_the_default_backend(paddle2onnx, tmp_path, monkeypatch):
    model = str(write_bias_model(tmp_path / "m"))
    monkeypatch.setenv("PADDLEMAP_TARGET", "openvino")
    assert b'"target": "openvino"' in paddle2onnx.export(model, "")
    assert b'"target": "tensorrt"' in paddle2onnx.export(model, "", deploy_backend="tensorrt")


def test_command_accepts_paddlex_arguments(tmp_path):
    write_bias_model(tmp_path / "inference")
    output_path = tmp_path / "onnx" / "inference.onnx"
    names = ["--model_filename", "inference.json", "--params_filename", "inference.pdiparams"]
    arguments = ["--model_dir", tmp_path, *names, "--save_file", output_path, "--opset_version", "7"]
    subprocess.run([sys.executable, "-m", "paddle2onnx.command", *arguments], cwd=COMPAT, check=True)
    assert [value.name for value in onnx.load(output_path).graph.input] == ["x"]


def test_export_accepts_absent_params_only_without_weights(paddle2onnx, tmp_path):
    model = str(save_model(paddle.tanh, [random_floats(2)], tmp_path))
    assert paddle2onnx.export(model, str(tmp_path / "absent.pdiparams"))
    with pytest.raises(PaddlemapError, match="absent"):
        paddle2onnx.export(str(write_bias_model(tmp_path / "m")), str(tmp_path / "absent.pdiparams"))


def test_rknn_backend_accepts_dynamic_batch_in_any_letter_case(paddle2onnx, tmp_path):
    model = paddle2onnx.export(str(write_bias_model(tmp_path / "m")), "", deploy_backend="RKNN")
    assert_close(run_onnx(model, {"x": np.zeros((2, 3), "float32")}), [np.stack([BIAS] * 2)])


def test_dygraph2onnx_ignores_unknown_keywords(paddle2onnx, tmp_path):
    spec = [paddle.static.InputSpec([None, 4], "float32", "x")]
    paddle2onnx.dygraph2onnx(paddle.nn.Tanh(), str(tmp_path / "m.onnx"), spec, enable_dev_version=True)
    assert [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node] == ["Tanh"]


def test_submodules_provide_paddle2onnx_names(paddle2onnx, tmp_path, capsys):
    from paddle2onnx import paddle2onnx_cpp2py_export as extension
    from paddle2onnx import utils
    from paddle2onnx.version import version

    model = str(write_bias_model(tmp_path / "m", "legacy"))
    options = 11, True, False, True, True, True, {}, "onnxruntime", "", "", False
    assert extension.export(model, "", *options) == paddle2onnx.export(model, "", None, 11)
    assert {"top_k_v2", "tril_triu"} <= {*utils.get_all_supported_operators()}
    utils.logging.info(version)
    assert capsys.readouterr().out.endswith(f"[INFO]\t{paddle2onnx.__version__}\n")
