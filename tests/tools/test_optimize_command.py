import json

import onnx

from paddlemap.tools.cli import main
from tests.onnx_files import parse_model, save_model

TOP_K = "g (float[n,8] x) => (float[n,2] y) <int64[1] k = {2}> { v, i = TopK(x, k) f = Cast<to=1>(i) y = Add(v, f) }"


def test_optimize_applies_edits_and_target(tmp_path, capsys):
    source, output = save_model(parse_model(TOP_K), tmp_path), tmp_path / "out.onnx"
    flags = ["--input-shape", "x=1,8", "--rename", "y=scores", "--target", "horizon-j6b", "--json"]
    assert main(["optimize", str(source), "-o", str(output), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["outputs"] == [{"name": "scores", "dtype": "float32", "shape": [1, 2]}]
    casts = [node.attribute[0].i for node in onnx.load(output).graph.node if node.op_type == "Cast"]
    assert casts == [onnx.TensorProto.INT32, onnx.TensorProto.FLOAT]


def test_optimize_reports_missing_file(tmp_path, capsys):
    assert main(["optimize", str(tmp_path / "gone.onnx"), "-o", str(tmp_path / "out.onnx")]) == 1
    assert "gone.onnx" in capsys.readouterr().err
