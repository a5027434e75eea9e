import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import paddlemap
from paddlemap import PaddlemapError
from paddlemap.core.passes.general import hoisting
from paddlemap.tools.cli import main
from tests.oracle import assert_close, run_onnx

EXAMPLES = Path(__file__).parents[2] / "examples"
CLASSIFIER, TARGET_PLUGIN = str(EXAMPLES / "classifier"), str(EXAMPLES / "plugin" / "example_target.py")
FEED = {"images": np.random.default_rng(0).random((2, 1, 12, 12), "float32")}
FAULTY_PASS = """
from paddlemap import register_pass, rewrite_rule

@register_pass
@rewrite_rule("Sigmoid")
def approximate_sigmoid(rewriter, node):
    return {result}
"""


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_plugin(source):
    Path("plugin.py").write_text(source)
    return "plugin.py"


def list_operators(model):
    return [node.op_type for node in onnx.load_from_string(model).graph.node]


@pytest.mark.parametrize("command", ["export", "optimize"])
def test_list_passes_follows_the_options(command, capsys):
    assert main([command, "--list-passes", "--json", "--target", "onnxruntime", "--fp16"]) == 0
    passes = {entry["name"]: entry["description"] for entry in json.loads(capsys.readouterr().out)}
    assert passes == getattr(paddlemap, command)(list_passes=True, target="onnxruntime", fp16=True)
    assert {"fuse_attention", "convert_to_float16"} <= passes.keys() - paddlemap.export(list_passes=True).keys()
    assert all(passes.values())


def test_disable_pass_skips_it():
    assert "Add" in list_operators(paddlemap.export(CLASSIFIER, disable_pass="fold_affine_after_conv"))[:2]
    assert "Add" not in list_operators(paddlemap.export(CLASSIFIER))[:2]


def test_disable_pass_rejects_unknown_name(capsys):
    assert main(["export", CLASSIFIER, "--disable-pass", "fuse_hardswish"]) == 2
    assert "Did you mean 'fuse_hard_swish'?" in capsys.readouterr().err


def test_time_passes_reports_every_pass(capsys):
    assert paddlemap.export(CLASSIFIER, "m.onnx", time_passes=True).pass_seconds.keys() == (
        paddlemap.export(list_passes=True).keys()
    )
    assert main(["optimize", "m.onnx", "-o", "n.onnx", "--time-passes"]) == 0
    assert "hoist_invariants" in capsys.readouterr().out


def test_dump_passes_writes_a_runnable_model_after_each_change():
    expected = run_onnx(paddlemap.export(CLASSIFIER, dump_passes="dumps"), FEED)
    paths = sorted(Path("dumps").iterdir())
    assert paths[0].name == "00-input.onnx"
    assert "fold_affine_after_conv" in paths[1].name
    for path in paths:
        assert_close(run_onnx(path, FEED), expected)


def test_exception_in_plugin_pass_names_the_pass_and_line():
    with pytest.raises(PaddlemapError, match=r"plugin.py:7 while running the pass approximate_sigmoid: ZeroDivision"):
        paddlemap.export(CLASSIFIER, plugins=write_plugin(FAULTY_PASS.format(result="1 / 0")))


def test_exception_in_built_in_pass_names_the_pass(monkeypatch):
    monkeypatch.setattr(hoisting, "_hoist_from_graph", None)
    with pytest.raises(TypeError, match="Raised by the pass hoist_invariants"):
        paddlemap.export(CLASSIFIER)


def test_verify_bisects_to_the_faulty_pass():
    plugin = write_plugin(FAULTY_PASS.format(result="rewriter.g.HardSigmoid(node.get_input(0))"))
    with pytest.raises(PaddlemapError, match="The pass approximate_sigmoid causes the mismatch"):
        paddlemap.export(CLASSIFIER, "m.onnx", plugins=plugin, verify=True)
    paddlemap.export(CLASSIFIER, "m.onnx", plugins=plugin, opset=13, input_shape={"images": [1, 1, 12, 12]})
    assert paddlemap.verify(CLASSIFIER, "m.onnx", plugins=plugin).faulty_pass == "approximate_sigmoid"


def test_plugin_target_legalizes_and_refuses():
    options = {"plugins": TARGET_PLUGIN, "target": "acme"}
    with pytest.raises(PaddlemapError, match=r"(?s)target acme cannot take.*TopK: the Acme compiler.*--outputs"):
        paddlemap.export(CLASSIFIER, **options)
    model = paddlemap.export(CLASSIFIER, outputs="add_1", **options)
    assert "Sigmoid" not in list_operators(model)
    assert_close(run_onnx(model, FEED), run_onnx(paddlemap.export(CLASSIFIER, outputs="add_1"), FEED))
    assert main(["export", CLASSIFIER, "--target", "acme"]) == 2


def test_no_optimize_skips_only_plugin_optimizations():
    passes = paddlemap.export(list_passes=True, plugins=TARGET_PLUGIN, target="acme", optimize=False)
    assert list(passes) == ["replace_sigmoid_with_tanh"]
    assert "remove_repeated_relu" in paddlemap.export(list_passes=True, plugins=TARGET_PLUGIN)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("register_target(Target('RKNN'))", "target RKNN is defined twice"),
        ("@register_pass\n@graph_pass\ndef hoist_invariants(graph, g): ...", "Two passes are called hoist_invariants"),
    ],
)
def test_export_rejects_duplicate_plugin_names(source, message):
    with pytest.raises(PaddlemapError, match=message):
        paddlemap.export(CLASSIFIER, plugins=write_plugin(f"from paddlemap import *\n{source}"))
