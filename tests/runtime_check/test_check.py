"""The check of a file on its runtime. A plugin's toolchain stands in for a faulty runtime."""

import textwrap
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx
import pytest

import paddlemap
from paddlemap import PaddlemapError
from paddlemap.core.targets.target import REJECTED, TargetConstraint
from paddlemap.runtime_check import runners
from paddlemap.tools.cli import main

CLASSIFIER = str(Path(__file__).parents[2] / "examples" / "classifier")
PLUGIN = """
import os
import numpy as np
import onnx
import onnxruntime
from paddlemap import *

def load_model(path, example_inputs):
    model = onnx.load(path)
    ops = [node.op_type for node in model.graph.node]
{on_load}
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def run_model(inputs):
        outputs = session.run(None, inputs)
{on_run}
        return outputs

    return run_model

@rewrite_rule("Sigmoid")
def replace_sigmoid(rewriter, node):
    return {sigmoid}

register_target(Target("faulty", runtime=load_model, optimizations=[replace_sigmoid], constraints=[{constraint}]))
"""
REPLACE_OPERATOR = "for node in model.graph.node:\n    node.op_type = node.op_type.replace({!r}, {!r})"


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_options(on_load="", on_run="", sigmoid="None", constraint=""):
    on_load, on_run = textwrap.indent(on_load, " " * 4), textwrap.indent(on_run, " " * 8)
    Path("plugin.py").write_text(PLUGIN.format(on_load=on_load, on_run=on_run, sigmoid=sigmoid, constraint=constraint))
    return {"plugins": "plugin.py", "target": "faulty"}


def save_model(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]>\n{text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(x), name) for name, x in weights.items())
    onnx.save(model, "in.onnx")
    return "in.onnx"


def test_check_passes_and_does_not_change_the_bytes():
    summary = paddlemap.export(CLASSIFIER, "out.onnx", **create_options())
    assert summary.check[1:] == ("passed", "", 2)
    assert Path("out.onnx").read_bytes() == paddlemap.export(CLASSIFIER, check=False, **create_options())


def test_mismatch_names_the_first_diverging_node_and_writes_nothing():
    with pytest.raises(PaddlemapError, match=r"(?s)values differ.*diverges is \S*Swish\S* \(Sigmoid\)") as error:
        paddlemap.export(CLASSIFIER, "out.onnx", **create_options(REPLACE_OPERATOR.format("Sigmoid", "Tanh")))
    assert "The pass" not in str(error.value) and not Path("out.onnx").exists()


def test_mismatch_names_the_pass_whose_result_the_runtime_miscomputes():
    sigmoid = "rewriter.g.Tanh(node.get_input(0) * 0.5) * 0.5 + 0.5"
    with pytest.raises(PaddlemapError, match=r"(?s)\(Tanh\).*The pass replace_sigmoid causes it"):
        paddlemap.export(CLASSIFIER, **create_options(REPLACE_OPERATOR.format("Tanh", "Sin"), sigmoid=sigmoid))


def test_mismatch_names_the_pass_that_is_wrong_on_every_runtime():
    with pytest.raises(PaddlemapError, match="The pass replace_sigmoid causes it"):
        paddlemap.export(CLASSIFIER, **create_options(sigmoid="rewriter.g.Tanh(node.get_input(0))"))


def test_crash_on_an_input_without_detections_is_refused():
    model = save_model("g (float[N] x) => (int64[1, M] y) { mask = Greater(x, limit)\n y = NonZero(mask) }", limit=0.5)
    with pytest.raises(PaddlemapError, match=r"(?s)no detections: .* crashed \(Aborted\).*\(NonZero\)"):
        data = {"x": np.float32([1, 0, 1])}
        paddlemap.optimize(model, data=data, **create_options(on_run="outputs[0].size or os.abort()"))


def test_second_run_of_a_session_is_smaller_in_every_dynamic_dimension():
    model = save_model("g (float[N, 3, H, W] x) => (float[N, 3, H, W] y) { y = Relu(x) }")
    on_run = "shapes.append(inputs['x'].shape)\nassert len(shapes) < 2 or (np.less(*shapes[::-1]).sum() == 3)"
    assert paddlemap.optimize(model, "out.onnx", **create_options("shapes = []", on_run)).check.input_count == 2


@pytest.mark.parametrize(("second_weight", "is_accepted"), [(1 + 1e-7, True), (1.01, False)])
def test_only_a_near_tie_may_be_resolved_otherwise(second_weight, is_accepted):
    text = "g (float[1, 1] x) => (int64[1, 1] y) { scores = MatMul(x, w)\n y = ArgMax<axis=1>(scores) }"
    model = save_model(text, w=[[1, second_weight]])
    options = create_options(on_run="outputs[0] = 1 - outputs[0] if 'ArgMax' in ops else outputs[0]")
    if is_accepted:
        assert paddlemap.optimize(model, "out.onnx", **options).check.status == "passed"
    else:
        with pytest.raises(PaddlemapError, match=r"\(ArgMax\)"):
            paddlemap.optimize(model, **options)


def test_one_near_tie_does_not_excuse_other_rows():
    text = "g (float[1, 1] x) => (int64[8] y) <int64[2] shape = {8, 2}> {"
    text += " h = MatMul(x, w)\n scores = Reshape(h, shape)\n y = ArgMax<axis=1, keepdims=0>(scores) }"
    model = save_model(text, w=[[1, 1 + 1e-7, *[1, 2, 2, 1] * 3, 1, 2]])
    with pytest.raises(PaddlemapError, match="8 of 8 values differ"):
        paddlemap.optimize(
            model, **create_options(on_run="outputs[0] = 1 - outputs[0] if 'ArgMax' in ops else outputs[0]")
        )


@pytest.mark.parametrize("factor", [1, 1.02])
def test_tied_detections_may_be_reordered_but_not_scored_otherwise(factor):
    text = """g (float[1, 1] x) => (float[8, 2] y) <int64[1] k = {8}> {
        scores = MatMul(w, x)\n best, indices = TopK<axis=0>(scores, k)\n labels = Cast<to=1>(indices)
        y = Concat<axis=1>(labels, best) }"""
    model = save_model(text, w=np.ones((8, 1)))
    options = create_options(
        on_run=f"outputs[0] = outputs[0][::-1] * np.float32([1, {factor}]) if 'Concat' in ops else outputs[0]"
    )
    with nullcontext() if factor == 1 else pytest.raises(PaddlemapError, match="the output y"):
        assert paddlemap.optimize(model, "out.onnx", **options).check.status == "passed"


def test_partition_of_the_accelerator_is_checked_and_the_host_is_not():
    options = {
        "partition": True,
        **create_options("assert 'TopK' not in ops", constraint='TargetConstraint("rejected", "TopK", "")'),
    }
    assert paddlemap.export(CLASSIFIER, "out.onnx", **options).check.status == "passed"
    create_options(REPLACE_OPERATOR.format("Sigmoid", "Tanh"), constraint='TargetConstraint("rejected", "TopK", "")')
    with pytest.raises(PaddlemapError, match=r"\(Sigmoid\)"):
        paddlemap.export(CLASSIFIER, "out.onnx", **options)


@pytest.mark.parametrize("is_unmeasured", [True, False])
def test_passing_run_accepts_only_unmeasured_nodes(is_unmeasured):
    constraint = TargetConstraint(REJECTED, "TopK", "unknown")[:3]
    options = create_options(constraint=f"TargetConstraint(*{constraint}, is_unmeasured={is_unmeasured})")
    with pytest.raises(PaddlemapError, match="TopK: unknown" + "(?s:.*)leave out --no-check" * is_unmeasured):
        paddlemap.export(CLASSIFIER, check=not is_unmeasured, **options)
    assert not is_unmeasured or paddlemap.export(CLASSIFIER, "out.onnx", **options).findings == []


def test_summary_says_how_to_run_a_missing_toolchain(monkeypatch, capsys):
    find_command = runners.find_runtime_command
    monkeypatch.setattr(runners, "find_runtime_command", lambda name: None if name == "mnn" else find_command(name))
    assert main(["export", CLASSIFIER, "--target", "mnn"]) == 0
    assert "not run. MNN is not installed. To run it, use `paddlemap install-verifier --runtime mnn`" in " ".join(
        capsys.readouterr().out.split()
    )


def test_default_export_runs_nothing(monkeypatch):
    monkeypatch.setattr(runners.Runner, "start", None)
    assert paddlemap.export(CLASSIFIER, "out.onnx").check is None


TWO_LAYERS = (
    "g (float[N, 4] x) => (float[N, 4] y) { h = MatMul(x, a)\n r = Relu(h)\n z = MatMul(r, b)\n y = Softmax(z) }"
)


@pytest.mark.parametrize(
    ("first_scale", "second_scale", "message"),
    [(1, 1, None), (5e4, 1e-4, "the tensor h exceeds 65504"), (1, 1e-4, "responds only from about")],
)
def test_fp16_without_samples_refuses_overflow(first_scale, second_scale, message):
    a, b = np.random.default_rng(0).uniform(-1.2, 1.2, (2, 4, 4))
    model = save_model(TWO_LAYERS.replace("N", "16"), a=a * first_scale, b=b * second_scale)
    if message is None:
        assert paddlemap.optimize(model, "out.onnx", fp16=True).check.status == "passed"
    else:
        with pytest.raises(PaddlemapError, match=f"(?s)overflows in float16.*{message}"):
            paddlemap.optimize(model, fp16=True)
