import codecs
import json
import os
import re
import subprocess
import sys
from types import ModuleType

import numpy as np
import onnx
import pytest

import paddlemap
from paddlemap import PaddlemapError
from paddlemap.core.readers.paddle.locate import locate_model
from paddlemap.core.readers.paddle.reader import read_program
from paddlemap.tools.cli import main
from paddlemap.verification import segments
from paddlemap.verification.comparison import Tolerance
from paddlemap.verification.inputs import INPUT_PROFILES, generate_inputs
from paddlemap.verification.onnx_runner import OnnxRunner
from paddlemap.verification.paddle_process import PaddleProcess
from paddlemap.verification.paddle_runner import PaddleRunner
from paddlemap.verification.side_effects import find_side_effect_ops
from paddlemap.verification.tensor_mapping import get_declared_inputs
from tests import programs
from tests.old_output import OLD_MODEL
from tests.oracle import paddle, random_floats, save_model

F = paddle.nn.functional


def create_plugin(op, body, parameters="x: Value"):
    module = ModuleType("injected")
    source = f"""
from paddlemap import *
@register({op!r}, replace=True)
class Injected(Mapper):
    def opset11(self, g: Builder, {parameters}):
        return {body}
"""
    exec(source, vars(module))
    return module


def find_result_name(model, op):
    return next(tensor.name for tensor in paddlemap.inspect(model).tensors if tensor.op == op)


@pytest.fixture(scope="module")
def chain_model(tmp_path_factory):
    def forward(x):
        left, right = paddle.split(paddle.sin(x), 2, axis=1)
        return paddle.topk(paddle.exp(paddle.tanh(left) + right), 2)

    return save_model(forward, [random_floats(2, 8)], tmp_path_factory.mktemp("chain"), dynamic=[[0]])


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.onnx"


def test_verify_names_incorrect_mapper_after_renames(chain_model, output_path, capsys):
    rename = {"x0": "in", find_result_name(chain_model, "tanh"): "t"}
    paddlemap.export(chain_model, output_path, plugins=create_plugin("tanh", "g.Sigmoid(x)"), rename=rename)
    assert main(["verify", str(chain_model), str(output_path), "--json"]) == 1
    divergence = json.loads(capsys.readouterr().out)["divergence"]
    assert (divergence["op"], divergence["difference"]["name"], divergence["merged"]) == ("tanh", "t", [])


def test_verify_lists_identity_mapper_as_merged(chain_model, output_path):
    paddlemap.export(chain_model, output_path, plugins=create_plugin("tanh", "x"))
    assert paddlemap.verify(chain_model, output_path).divergence.merged[0].startswith("tanh")


def test_verify_overrides_computed_resize_sizes(tmp_path, output_path):
    def forward(x):
        return paddle.tanh(F.interpolate(F.avg_pool2d(x, 2), paddle.shape(x)[2:], mode="bilinear"))

    model = save_model(forward, [random_floats(1, 2, 4, 4)], tmp_path, dynamic=[[0, 2, 3]])
    paddlemap.export(model, output_path, plugins=create_plugin("tanh", "g.Sigmoid(x)"))
    assert paddlemap.verify(model, output_path).divergence.op == "tanh"


def test_export_mismatch_preserves_existing_output(chain_model, output_path):
    output_path.write_bytes(OLD_MODEL)
    with pytest.raises(PaddlemapError, match="diverges is exp"):
        paddlemap.export(chain_model, output_path, plugins=create_plugin("exp", "g.Exp(x) * 1.01"), verify=True)
    assert output_path.read_bytes() == OLD_MODEL


def test_verify_rejects_incorrect_topk_indices(chain_model, output_path):
    signature = "x: Value, k: Value, *, axis: int, largest: bool, sorted: bool"
    paddlemap.export(
        chain_model, output_path, plugins=create_plugin("topk", "g.TopK(x, 2)[0], g.TopK(-x, 2)[1]", signature)
    )
    assert paddlemap.verify(chain_model, output_path).divergence.op == "topk"


@pytest.mark.parametrize("options", [{"fp16": True}, {"index_dtype": "int32", "input_shape": {"x0": [3, 8]}}])
def test_other_precisions_and_shapes_pass(chain_model, output_path, options):
    assert paddlemap.export(chain_model, output_path, verify=True, **options).verification


def test_verify_supports_extracted_subgraph(chain_model, output_path):
    start, end = find_result_name(chain_model, "sin"), find_result_name(chain_model, "exp")
    paddlemap.export(chain_model, output_path, inputs=[start], outputs=[end], plugins=create_plugin("tanh", "-x"))
    assert paddlemap.verify(chain_model, output_path, data={start: random_floats(5, 8)}).divergence.op == "tanh"
    assert paddlemap.export(chain_model, output_path, inputs=[start], outputs=[end], verify=True).verification


def test_verify_matches_third_party_outputs_by_index(chain_model, output_path):
    model = onnx.compose.add_prefix(onnx.load_from_string(paddlemap.export(chain_model)), "other.")
    model.producer_name = ""
    onnx.save(model, output_path)
    assert paddlemap.verify(chain_model, output_path)
    next(node for node in model.graph.node if node.op_type == "Sin").op_type = "Cos"
    onnx.save(model, output_path)
    result = paddlemap.verify(chain_model, output_path)
    assert not result and result.divergence is None


def test_verify_checks_consumers_of_random_operator(tmp_path, output_path):
    model = save_model(lambda x: paddle.tanh(x + paddle.rand([2, 3])), [random_floats(2, 3)], tmp_path)
    assert "Paddle's samples" in paddlemap.export(model, output_path, verify=True).verification.notes[0]
    paddlemap.export(model, output_path, plugins=create_plugin("tanh", "g.Sigmoid(x)"))
    assert paddlemap.verify(model, output_path).divergence.op == "tanh"


def test_verify_accepts_any_order_for_unsorted_topk(tmp_path, output_path):
    model = save_model(lambda x: paddle.topk(x, 20, sorted=False), [random_floats(3, 50)], tmp_path)
    paddlemap.export(model, output_path)
    assert paddlemap.verify(model, output_path).passed


def test_verify_accepts_near_tie(tmp_path, output_path):
    model = save_model(lambda x: paddle.argmax(paddle.tanh(x), 1), [random_floats(1, 2)], tmp_path)
    paddlemap.export(model, output_path, plugins=create_plugin("tanh", "g.Tanh(x) + [0, 1e-5]"))
    result = paddlemap.verify(model, output_path, data={"x0": [[0.5, 0.5]]})
    assert result and "near-tie" in result.notes[0]


@pytest.mark.parametrize("has_inexact_source", [False, True])
def test_verify_rejects_reordered_scalar_arithmetic(tmp_path, output_path, has_inexact_source):
    def forward(x):
        return paddle.floor(paddle.scale(paddle.maximum(x, -x) if has_inexact_source else x, 0.1, -10.0, False))

    model, data = save_model(forward, [random_floats(256)], tmp_path), {"x0": np.arange(256)}
    exported = onnx.load_from_string(paddlemap.export(model, optimize=False))
    onnx.save(exported, output_path)
    assert paddlemap.verify(model, output_path, data=data).notes == []
    *_, add, multiply = (node for node in exported.graph.node if node.op_type in ("Add", "Sub", "Mul"))
    for node, op_type, constant in ((add, "Mul", 0.099999994), (multiply, "Add", -1)):
        node.op_type, node.input[1] = op_type, f"{op_type}_constant"
        exported.graph.initializer.append(onnx.numpy_helper.from_array(np.array(constant, "float32"), node.input[1]))
    onnx.save(exported, output_path)
    result = paddlemap.verify(model, output_path, data=data)
    assert not result and result.divergence.op == "floor" and "no near-tie" in result.notes[0]


def test_verify_accepts_near_tie_before_scalar_arithmetic(tmp_path, output_path):
    model = save_model(lambda x: paddle.floor(paddle.exp(x) * 4), [random_floats(2)], tmp_path)
    paddlemap.export(model, output_path, plugins=create_plugin("exp", "g.Exp(x) * 0.99999"), optimize=False)
    result = paddlemap.verify(model, output_path, data={"x0": [0, 0.3]})
    assert result and "near-tie" in result.notes[0]


def test_float16_overflow_fails(tmp_path, output_path):
    def forward(x):
        for scale in (8, 1 / 64):
            weight = paddle.nn.initializer.Constant(scale)
            x = F.relu(paddle.nn.Linear(64, 64, weight_attr=weight)(x))
        return paddle.nn.Linear(64, 64, weight_attr=paddle.nn.initializer.Constant(1 / 4096))(x)

    model = save_model(forward, [random_floats(2, 64)], tmp_path)
    paddlemap.export(model, output_path, fp16=True)
    assert paddlemap.verify(model, output_path, data={"x0": np.full((2, 64), 100)})
    result = paddlemap.verify(model, output_path, data={"x0": np.full((2, 64), 200)})
    assert not result
    assert re.search(r"(?s)NaN or infinity.*65504", str(result))
    # With these samples, the layers that overflow stay in float32.
    assert paddlemap.export(model, output_path, fp16=True, verify=True, data={"x0": np.full((2, 64), 200)}).verification


@pytest.mark.parametrize("in_subgraph", [False, True])
def test_float16_tensors_are_rounded(output_path, in_subgraph):
    body = "h = Cast<to = 10>(x) s = Add(h, offset) d = Sub(s, offset) z = Cast<to = 1>(d)"
    if in_subgraph:
        branches = (
            f"then_branch = a () => (float[2] z) {{ {body} }}, else_branch = b () => (float[2] w) {{ w = Neg(x) }}"
        )
        body = f"total = ReduceSum<keepdims = 0>(x) c = Cast<to = 9>(total) y = If<{branches}>(c)"
    else:
        body += " y = Identity(z)"
    header = '<ir_version: 8, opset_import: ["" : 17]> g (float[2] x) => (float[2] y)'
    model = onnx.parser.parse_model(f"{header} {{ {body} }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float16([2048, 60000]), "offset"))
    onnx.save(model, output_path)
    assert OnnxRunner(output_path).run({"x": np.float32([0.5, 10000])}, ["y"], {}, round_float16=True)[
        "y"
    ].tolist() == [0, np.inf]


def test_every_repeated_data_option_is_used(chain_model, output_path, tmp_path, capsys):
    paddlemap.export(chain_model, output_path, plugins=create_plugin("sin", "g.Abs(g.Sin(x))"))
    for name, value in (("good", 1), ("bad", -1)):
        np.savez(tmp_path / name, x0=value * np.linspace(0.1, 1, 8)[None])
    good, bad = (["--data", str(tmp_path / f"{name}.npz")] for name in ("good", "bad"))
    assert main(["verify", str(chain_model), str(output_path), *good, *bad, *good]) == 1
    assert f"The mismatch is on {bad[1]}" in capsys.readouterr().out
    assert main(["verify", str(chain_model), str(output_path), *good, *good]) == 0
    assert "All 2 data sets pass" in capsys.readouterr().out


def test_segmented_run_matches_whole_program(tmp_path, monkeypatch):
    def forward(x):
        outputs, state, weight = [], x, paddle.nn.Linear(4, 4)
        for _ in range(4):
            left, right = paddle.split(paddle.tanh(weight(state) * 2 + x), 2, axis=1)
            state = paddle.concat([right, left], 1).reshape(paddle.shape(x))
            outputs.append(state)
        return outputs

    program = save_model(forward, [random_floats(2, 4)], tmp_path, dynamic=[[0]])
    with locate_model(program) as files, PaddleProcess(None) as process:
        runner = PaddleRunner(files, read_program(files), process)
        feed, results = {runner.program.body.args[0]: random_floats(2, 4)}, runner.program.body.results
        expected, run, fetched = runner.run(feed, results), runner.run, []
        monkeypatch.setattr(segments, "SEGMENT_LENGTH", len(runner.program.body.ops) // 2)
        monkeypatch.setattr(runner, "run", lambda feed, fetches: fetched.append(fetches) or run(feed, fetches))
        actual = segments.run_in_segments(runner, feed, results)
    assert len(fetched) > 1 and results not in fetched
    np.testing.assert_equal([actual[var] for var in results], [expected[var] for var in results])


def test_paddle_process_serves_many_jobs_and_restarts_after_a_failure(tmp_path, monkeypatch):
    program, start_worker, processes = (
        save_model(lambda x: x.reshape([-1, 4]), [random_floats(2, 4)], tmp_path, dynamic=True),
        PaddleProcess._start_worker,
        [],
    )
    monkeypatch.setattr(
        PaddleProcess, "_start_worker", lambda self: processes.append(start_worker(self)) or processes[-1]
    )
    with locate_model(program) as files, PaddleProcess(None) as process:
        runner = PaddleRunner(files, read_program(files), process)
        (x,), (y,) = runner.program.body.args, runner.program.body.results
        with pytest.raises(PaddlemapError, match="cannot run"):
            runner.run({x: random_floats(3, 3)}, [y])
        assert [runner.run({x: random_floats(count, 2)}, [y])[y].shape for count in (2, 4)] == [(1, 4), (2, 4)]
    assert [worker.poll() is not None for worker in processes] == [True, True]


def test_segment_size_does_not_grow_with_the_output_count(tmp_path):
    ops = [programs.make_pir_op("sin", [index], {index + 1: programs.make_pir_type([4])}) for index in range(1, 6001)]
    ops += [programs.make_pir_fetch(index + 2, index + 10_000, [4], col=index) for index in range(6000)]
    with locate_model(programs.write_pir(tmp_path / "m", [programs.make_pir_data(1, "x", [4]), *ops])) as files:
        program = read_program(files)
    plan = segments.plan_segments(program, program.body.args, program.body.results)
    assert max(len(tensors) for segment in plan for tensors in segment) == 1000
    assert {var for segment in plan for var in segment.outputs} >= set(program.body.results)


def test_verify_rejects_image_as_data(chain_model, output_path, tmp_path):
    (tmp_path / "page.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    with pytest.raises(PaddlemapError, match=r"it is an image\. Preprocess"):
        paddlemap.export(chain_model, output_path, verify=True, data=tmp_path / "page.png")


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
@pytest.mark.parametrize("max_inline_bytes", [0, 1 << 30])
def test_verify_accepts_gbk_file_names(tmp_path, monkeypatch, max_inline_bytes):
    monkeypatch.setattr("paddlemap.core.writer.model_writer.MAX_INLINE_BYTES", max_inline_bytes)
    save_model(lambda x: paddle.nn.Linear(40, 40)(x), [random_floats(2, 40)], tmp_path / "saved")
    name = os.fsdecode("识别".encode("gbk"))
    directory = (tmp_path / "saved").rename(tmp_path / name)
    for file in list(directory.iterdir()):
        file.rename(file.with_stem(name))
    assert main(["export", str(directory), "-o", str(directory / f"{name}.onnx")]) == 0
    assert main(["verify", str(directory), str(directory / f"{name}.onnx")]) == 0


def test_verify_compares_intermediates_when_output_is_near_zero(tmp_path, output_path):
    model = save_model(lambda x: F.sigmoid(paddle.tanh(x) - 30), [random_floats(2, 3)], tmp_path)
    paddlemap.export(model, output_path, plugins=create_plugin("tanh", "-x"))
    result = paddlemap.verify(model, output_path)
    assert not result and result.divergence.op == "tanh"


def save_without_producer(content, path):
    model = onnx.load_from_string(content)
    model.producer_name = ""
    onnx.save(model, path)
    return path


def test_verify_rejects_third_party_file_with_zero_outputs(tmp_path, output_path):
    model = save_model(lambda x: F.relu(paddle.log(x)), [random_floats(2)], tmp_path)
    incorrect_export = save_without_producer(
        paddlemap.export(model, plugins=create_plugin("log", "-g.Abs(x)")), output_path
    )
    with pytest.raises(PaddlemapError, match="proves nothing"):
        paddlemap.verify(model, incorrect_export, data={"x0": [0.5, 0.5]})


def test_verify_rejects_reordered_third_party_outputs(chain_model, output_path):
    reversed_names = [output.name for output in reversed(paddlemap.inspect(chain_model).outputs)]
    result = paddlemap.verify(
        chain_model, save_without_producer(paddlemap.export(chain_model, outputs=reversed_names), output_path)
    )
    assert not result and "reordered" in result.notes[0]


def test_verify_rejects_all_nan_outputs(chain_model, output_path):
    with pytest.raises(PaddlemapError, match="all NaN"):
        paddlemap.export(chain_model, output_path, verify=True, data={"x0": np.full((1, 8), np.nan)})


def test_verify_reports_accumulated_error_without_divergence(tmp_path, output_path):
    model = save_model(lambda x: paddle.exp(paddle.tanh(x) * 40), [random_floats(2, 3)], tmp_path)
    paddlemap.export(model, output_path, plugins=create_plugin("tanh", "g.Tanh(x) * 1.0005"))
    result = paddlemap.verify(model, output_path)
    assert not result and result.divergence is None
    assert "exceeds the tolerance at exp" in result.notes[0] and "--tolerance" in result.notes[1]


def test_verify_rejects_operators_with_side_effects(tmp_path, output_path):
    ops = [
        programs.make_legacy_feed("x"),
        programs.make_legacy_op("save", {"X": "x"}, {}, file_path=str(tmp_path / "written")),
        programs.make_legacy_op("relu", {"X": "x"}, {"Out": "y"}),
        programs.make_legacy_fetch("y"),
    ]
    block = programs.make_legacy_block([programs.make_legacy_var(name, [3]) for name in "xy"], ops)
    model = programs.write_legacy(tmp_path / "m", [block])
    onnx.save(
        onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["" : 11]> g (float[3] x) => (float[3] y) { y = Relu(x) }'
        ),
        output_path,
    )
    with pytest.raises(PaddlemapError, match="contains save"):
        paddlemap.verify(model, output_path)
    assert not (tmp_path / "written").exists()
    assert find_side_effect_ops(b'{"ops": [{"#": "1.relu"}, {"regions": [{"#": "1.load_combine"}]}]}', "pir") == [
        "load_combine"
    ]


def test_verify_in_model_directory_runs_no_local_code_and_cleans_up(tmp_path):
    directory, temporary = tmp_path / "模型", tmp_path / "tmp"
    temporary.mkdir()
    program = save_model(lambda x: paddle.nn.Linear(2, 2)(x), [random_floats(1, 2)], directory)
    if program.suffix == ".json":
        program.write_bytes(codecs.BOM_UTF8 + program.read_bytes())
    (directory / "paddle.py").write_text("raise SystemExit('this ran')")
    environment = os.environ | {"TMPDIR": str(temporary), "PYTHONPATH": ".", "LC_ALL": "C", "PYTHONUTF8": "0"}
    environment.pop("ORT_DISABLE_TELEMETRY", None)
    command = [sys.executable, "-m", "paddlemap", "export", directory, "-o", "m.onnx", "--verify"]
    subprocess.run(command, cwd=directory, env=environment, check=True)
    assert not os.listdir(temporary)


def test_verify_reports_attribute_that_paddle_ignores(tmp_path, output_path):
    swish = programs.make_legacy_op("swish", {"X": "x"}, {"Out": "y"}, beta=2.0)
    variables = [programs.make_legacy_var(name, [3]) for name in "xy"]
    block = programs.make_legacy_block(
        variables, [programs.make_legacy_feed("x"), swish, programs.make_legacy_fetch("y")]
    )
    with pytest.raises(PaddlemapError, match=r"(?s)diverges is swish.*beta=2"):
        paddlemap.export(programs.write_legacy(tmp_path / "m", [block]), output_path, verify=True)


def test_verify_supports_external_data(tmp_path, output_path, monkeypatch):
    monkeypatch.setattr("paddlemap.core.writer.model_writer.MAX_INLINE_BYTES", 0)
    model = save_model(lambda x: paddle.tanh(paddle.nn.Linear(40, 40)(x)) + 1, [random_floats(2, 40)], tmp_path)
    paddlemap.export(model, output_path, data_name="weights.bin", plugins=create_plugin("tanh", "-x"))
    assert (tmp_path / "weights.bin").is_file()
    assert paddlemap.verify(model, output_path).divergence.op == "tanh"


def test_verify_supports_separate_weight_files(tmp_path, output_path):
    programs.write_bias_model(tmp_path / "m", "legacy").rename(tmp_path / "__model__")
    (tmp_path / "m.pdiparams").rename(tmp_path / "bias")
    assert paddlemap.export(tmp_path, output_path, verify=True).verification


def test_generated_inputs_are_mutually_consistent(tmp_path):
    shapes = {
        "ids": [-1, -1],
        "seq_len": [-1],
        "attention_mask": [-1, -1],
        "image": [-1, 3, 64, -1],
        "im_shape": [-1, 2],
    }
    ops = [programs.make_pir_parameter(9, "table", table := random_floats(5, 2))]
    for number, (name, shape) in enumerate(shapes.items(), 1):
        ops.append(programs.make_pir_data(number, name, shape, "float32" if name.startswith("im") else "int64"))
    ops += [
        programs.make_pir_op("embedding", [1, 9], {10: programs.make_pir_type([-1, -1, 2])}),
        programs.make_pir_fetch(10, 11),
    ]
    with locate_model(programs.write_pir(tmp_path / "m", ops, {"table": table})) as files:
        program = read_program(files)
    feed = {
        var.name: array
        for var, array in generate_inputs(program, get_declared_inputs(program), INPUT_PROFILES[0]).items()
    }
    assert set(feed["ids"].flat) == set(range(5))
    assert feed["im_shape"].tolist() == [list(feed["image"].shape[2:])] * 2
    assert feed["seq_len"].tolist() == feed["attention_mask"].sum(1).tolist() == [24, 18]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x0": np.array([{}], object)}, "pickles are never loaded"),
        ({"x": random_floats(2, 8), "y": random_floats(1)}, "no array for the input 'x0'. Did you mean 'x'"),
        ({"x0": random_floats(2, 7)}, r"shape \[2, 7\]"),
        ({"x0": np.array(["a"])}, "cannot represent"),
    ],
)
def test_verify_rejects_invalid_data(chain_model, output_path, tmp_path, arrays, message):
    paddlemap.export(chain_model, output_path)
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(PaddlemapError, match=message):
        paddlemap.verify(chain_model, output_path, data=tmp_path / "data.npz")


def test_verify_rejects_data_larger_than_memory(chain_model, output_path, tmp_path):
    paddlemap.export(chain_model, output_path)
    with (tmp_path / "huge.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**15, 8)})
    with pytest.raises(PaddlemapError, match="more elements than fit in memory"):
        paddlemap.verify(chain_model, output_path, data=tmp_path / "huge.npy")


@pytest.mark.parametrize(
    ("stub_source", "message"),
    [
        ("raise ModuleNotFoundError('paddle')", "Verifying needs Paddle"),
        ("__version__ = '2.0.0'", "Paddle 2.0.0 is too old"),
        ("import os\n__version__ = '9.0.0'\ndef __getattr__(name): os._exit(134)", "cannot load.*status 134"),
    ],
)
def test_verify_reports_broken_paddle_installation(
    chain_model, output_path, tmp_path, monkeypatch, stub_source, message
):
    (tmp_path / "paddle.py").write_text(stub_source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(PaddlemapError, match=message):
        paddlemap.export(chain_model, output_path, verify=True)


def test_verify_reports_missing_onnxruntime(chain_model, output_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(PaddlemapError, match="needs ONNX Runtime"):
        paddlemap.export(chain_model, output_path, verify=True)


def test_compare_reorders_ranked_rows_only_for_tied_scores():
    rows = np.float32([[1, 0.9, 10.5, 20.5], [2, 0.5, 30.5, 40.5], [3, 0.500001, 50.5, 60.5]])
    compare = Tolerance(1e-3, is_16_bit=False).compare
    assert compare("boxes", rows[[0, 2, 1]], rows, "ranked").passed
    assert not compare("boxes", rows[[0, 2, 1]], rows).passed
    assert not compare("boxes", rows[[1, 0, 2]], rows, "ranked").passed
    assert compare("boxes", rows[[1, 0, 2]], rows, "any").passed
    assert not compare("boxes", rows[[0, 1, 1]], rows, "any").passed


@pytest.mark.parametrize(
    ("actual", "expected", "should_pass"),
    [
        ([np.nan], [1.0], False),
        ([1.0], [np.inf], False),
        ([np.nan, np.inf], [np.nan, np.inf], True),
        ([10**6], [10**6 + 1], False),
        ([[[1.0]]], [1.0], False),
        ([0.0, 0.0], [1e-8, 2e-8], False),
        ([1e-8, 2.0001e-8], [1e-8, 2e-8], True),
    ],
)
def test_compare_handles_non_finite_integer_and_tiny_values(actual, expected, should_pass):
    assert Tolerance(1e-3, is_16_bit=False).compare("y", np.array(actual), np.array(expected)).passed == should_pass
