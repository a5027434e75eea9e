"""A plugin's target on its own toolchain: the check, `verify --runtime` and the capability table."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import paddlemap
from paddlemap import PaddlemapError
from paddlemap.runtime_check import capabilities
from paddlemap.tools.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"
CLASSIFIER, PLUGIN = str(EXAMPLES / "classifier"), str(EXAMPLES / "plugin" / "example_target.py")
OPTIONS = {"plugins": PLUGIN, "target": "acme"}


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_model(body, path="in.onnx"):
    text = f'<ir_version: 8, opset_import: ["": 17]>\ng (float[2, 3] x) => (float[2, 3] y) {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def test_example_target_is_checked_on_its_toolchain():
    summary = paddlemap.export(CLASSIFIER, "acme.onnx", outputs="add_1", **OPTIONS)
    assert summary.check[:2] == ("The toolchain of acme", "passed")
    with pytest.raises(PaddlemapError, match=r"(?s)example_target.py:\d+ .* no kernel for Softplus.*\(Softplus\)"):
        paddlemap.optimize(save_model("h = Relu(x)\n y = Softplus(h)"), **OPTIONS)


@pytest.mark.parametrize("target", ["acme", "onnx"])
def test_verify_runs_a_file_on_the_toolchain_of_a_plugin(target):
    paddlemap.export(CLASSIFIER, "m.onnx", outputs="add_1", plugins=PLUGIN, target=target, check=False)
    result = paddlemap.verify(CLASSIFIER, "m.onnx", runtime="acme", plugins=PLUGIN)
    assert result.passed == (target == "acme") == ("(Sigmoid)" not in str(result))
    assert result.status_message.startswith("The toolchain of acme")
    assert [path.name for path in Path().iterdir() if path.name != "__pycache__"] == ["m.onnx"]


def test_measured_table_rejects_what_fails_without_a_run(monkeypatch):
    case = onnx.load(save_model("y = Erf(x)")), {"x": np.ones((2, 3), "float32")}
    monkeypatch.setattr(capabilities, "generate_standard_cases", lambda: [case])
    flags = ["--plugin", PLUGIN, "--target", "acme", "-o", "acme.json"]
    assert main(["measure-target", *flags]) == 0
    assert main(["measure-target", save_model("h = Relu(x)\n y = Softplus(h)"), *flags]) == 0
    statuses = {op: [*table.values()] for op, table in json.loads(Path("acme.json").read_text())["operators"].items()}
    assert statuses == {"Erf": ["works"], "Relu": ["works"], "Softplus": ["fails"]}
    Path("table.py").write_text("from paddlemap import *\nregister_target(Target('table', capabilities='acme.json'))")
    with pytest.raises(PaddlemapError, match="Softplus: table fails on it"):
        paddlemap.optimize("in.onnx", plugins="table.py", target="table")
    Path("acme.json").write_text('{"operators": {"Relu": {"": "ok"}}}')
    with pytest.raises(PaddlemapError, match="the status 'ok' is not works"):
        paddlemap.optimize("in.onnx", plugins="table.py", target="table")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("constraints=[TargetConstraint('reject', 'Relu', '')]", r"plugin.py:2 .*'reject'. Did you mean 'rejected'"),
        ("constraints=[TargetConstraint('rejected', 'Hardswish', '')]", "Did you mean 'HardSwish'"),
        ("constraints=[TargetConstraint('rejected', 'Relu,TopK', '')]", "spaces, not commas"),
        ("constraints=[TargetConstraint('rejected', ['Relu'], '')]", "one string"),
        ("graph_constraints=lambda graph: [TargetConstraint('rejected', 'Topk', '')]", "Did you mean 'TopK'"),
        ("avoid=frozenset({'Layernormalization'})", "Did you mean 'LayerNormalization'"),
        ("legalizations=[rewrite_rule('sigmoid')(print)]", "Did you mean 'Sigmoid'"),
        ("legalizations=[print]", "must be a @graph_pass"),
        ("index_dtype='i32'", "Did you mean 'int32'"),
        ("runtime='OpenVINO'", "Did you mean 'openvino'"),
        ("opsets=(11, 17)", "must be a range"),
        ("dynamic_shapes=TargetConstraint('rejected', '', 'no')", "Make them static with --input-shape images=1,1,"),
    ],
)
def test_target_errors_name_the_mistake(fields, message):
    Path("plugin.py").write_text(f"from paddlemap import *\nregister_target(Target('npu', {fields}))")
    with pytest.raises(PaddlemapError, match=message):
        paddlemap.export(CLASSIFIER, plugins="plugin.py", target="npu")
