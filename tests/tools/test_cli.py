import io
import json
import os
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

import onnx
import pytest

import paddlemap
from paddlemap.tools.cli import COMMANDS, main
from tests.programs import make_pir_data, make_pir_fetch, make_pir_op, make_pir_type, write_bias_model, write_pir

CLASSIFIER = str(Path(__file__).resolve().parents[2] / "examples" / "classifier")


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_unsupported_model(name="mystery"):
    vector = make_pir_type([2])
    ops = [make_pir_op("relu", [1], {2: vector}), make_pir_op(f"custom_op.{name}", [2], {3: vector}, flag=True)]
    return str(write_pir(Path("odd/odd"), [make_pir_data(1, "x", [2]), *ops, make_pir_fetch(3, 4, [2])]))


def read_json_output(capsys):
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("flags", "path"), [([], "classifier.onnx"), (["-o", "a/"], "a/classifier.onnx"), (["-o", "a/b"], "a/b")]
)
def test_export_derives_output_path_from_flags(flags, path):
    assert main(["export", CLASSIFIER, *flags]) == 0
    assert Path(path).is_file()


def test_batch_export_uses_unique_names_and_continues_after_failure(capsys):
    models = [str(write_bias_model(Path(prefix))) for prefix in ("a/net", "b/Net", "c/net-2")]
    with tarfile.open("zoo.tar", "w") as archive:
        archive.add("a")
    assert main(["export", "missing", write_unsupported_model(), *models, "zoo.tar", "-o", "out", "--json"]) == 1
    assert ["error" in report for report in read_json_output(capsys)] == [True, True, False, False, False, False]
    assert set(os.listdir("out")) == {"net.onnx", "Net-2.onnx", "net-2-2.onnx", "zoo.onnx"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("export M M -o one.onnx", "must be a directory"),
        ("export M M --params p", "belongs to one model"),
        ("export M --data d.npz", "needs verify=True (--verify)"),
        ("export M out.onnx", "put -o before it"),
        ("export M -o ''", "it is empty"),
        ("export M -o -", "name a file"),
        ("export M --outputs ''", "contains no name"),
        ("export M --opset 99", "7 to 29"),
        ("export M --input-shape images=1x1x8x8", "NAME=1,3,H,W"),
        ("export M --input-shape images=1,1,8,8 --input-shape images=2,1,8,8", "keep one"),
        ("export M --rename images=a --rename images=b", "keep one"),
        ("verify m.onnx M", "comes first"),
        ("verify M m.onnx --tolerance nan", "positive number"),
        ("ops relu --unmapped", "not allowed"),
        ("exprot M", "invalid choice"),
    ],
)
def test_usage_error_exits_2_and_writes_nothing(line, message, capsys):
    assert main(["--json", *(CLASSIFIER if word == "M" else word for word in shlex.split(line))]) == 2
    assert message in read_json_output(capsys)["error"]
    assert not os.listdir()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize(("redirection", "status"), [(">&-", 0), (">/dev/full", 1)])
def test_unwritable_stdout_gives_no_traceback(redirection, status):
    command = shlex.join([sys.executable, "-m", "paddlemap", "export", CLASSIFIER])
    completed = subprocess.run(f"{command} {redirection}", shell=True, capture_output=True, text=True)
    assert (completed.returncode, "Traceback" in completed.stderr) == (status, False)


def test_table_escapes_non_ascii_on_ascii_terminal(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    assert main(["export", CLASSIFIER, "--rename", "images=图"]) == 0
    assert rb"\u56fe" in terminal.buffer.getvalue()


def test_op_info_does_not_overwrite_edited_files():
    plugin = str(Path(CLASSIFIER).parent / "plugin" / "example_passthrough.py")
    generate = ["op-info", "generate", "--plugin", plugin, "-o", "a.ini"]
    assert main(generate) == main(generate) == 0
    edited = Path("a.ini").read_text().replace("DT_FLOAT", "DT_INT32")
    for name in ("a.ini", "b.ini"):
        Path(name).write_text(edited)
    assert main(generate) == main(["op-info", "build", "a.ini", "-o", "b.ini"]) == 1
    assert Path("a.ini").read_text() == Path("b.ini").read_text() == edited
    assert (
        main(["op-info", "build", "a.ini"]) == main([*generate, "--force"]) == main(["op-info", "build", "a.ini"]) == 0
    )
    assert "DT_FLOAT" in Path("cust_aicpu_kernel.json").read_text()


def test_new_mapper_accepts_dialect_prefix_and_rejects_control_flow():
    assert main(["new-mapper", "pd_op.swish", "--from", CLASSIFIER]) == 0
    assert main(["new-mapper", "while"]) == 1
    assert set(os.listdir()) == {"swish_mapper.py", "test_swish_mapper.py"}


@pytest.mark.parametrize("command", [["export"], ["inspect"], ["verify", "m.onnx"]])
def test_json_flag_prints_errors_as_json(command, capsys):
    assert main([command[0], "missing", *command[1:], "--json"]) == 1
    assert "does not exist" in read_json_output(capsys)["error"]


@pytest.mark.parametrize("arguments", [[], *([name] for name in COMMANDS), ["-m", "x"]])
def test_help_has_examples_and_imports_no_slow_modules(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "paddlemap", *arguments, "--help"]
    completed = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "examples:" in completed.stdout
    assert not {line.split()[-1] for line in completed.stderr.splitlines()} & {"numpy", "onnx", "rich"}


def test_piped_export_prints_plain_text_and_skips_slow_imports():
    command = [sys.executable, "-X", "importtime", "-m", "paddlemap", "export", CLASSIFIER]
    completed = subprocess.run(command, capture_output=True, text=True, check=True)
    assert completed.stdout.startswith("Wrote classifier.onnx") and "\x1b" not in completed.stdout
    assert not {line.split()[-1] for line in completed.stderr.splitlines()} & {"paddle", "onnxruntime", "rich"}


def test_inspect_describes_paddle_model_and_its_export():
    inspection = paddlemap.inspect(CLASSIFIER, input_shape={"images": [5, 1, 9, 9]})
    assert (inspection.format, inspection.parameters, inspection.operators["topk"]) == ("pir", 148, 1)
    assert inspection.outputs[1] == ("fetch_name_1", "int64", [5, 2])
    summary = paddlemap.export(CLASSIFIER, "m.onnx", opset=inspection.opset)
    exported = paddlemap.inspect("m.onnx")
    assert (exported.opset, exported.operators, exported.inputs) == (
        inspection.opset,
        summary.operators,
        summary.inputs,
    )


@pytest.mark.parametrize("model", [CLASSIFIER, "m.onnx"])
def test_inspect_reports_target_findings(model):
    paddlemap.export(CLASSIFIER, "m.onnx")
    assert "images" in [finding.node for finding in paddlemap.inspect(model, target="rknn").findings]
    static_inspection = paddlemap.inspect(model, target="rknn", input_shape={"images": [1, 1, 8, 8]})
    assert "images" not in [finding.node for finding in static_inspection.findings]


def test_inspect_suggests_outputs_before_unsupported_operator(capsys):
    model = write_unsupported_model("mys\x1b[2Jtery")
    assert main(["inspect", model]) == 0
    text = capsys.readouterr().out
    assert "unsupported: mys" in text and "--outputs relu_0" in text and "\x1b" not in text
    assert main(["export", model, "--outputs", "relu_0"]) == 0


def test_inspect_rejects_truncated_file(capsys):
    Path("m.onnx").write_bytes(paddlemap.export(CLASSIFIER)[:300])
    assert main(["inspect", "m.onnx"]) == 1
    assert "truncated" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        "--model_filename model.json --params_filename model.pdiparams --opset_version 7",
        "-mf model.json -pf model.pdiparams -ov=12 --enable_auto_update_opset False --enable_onnx_checker 0",
        "-d others --save_calibration_file c --external_filename e --custom_ops {} --enable_paddle_fallback True",
        "--optimize_tool None --enable_dist_prim_all False --enable_verbose True --export_fp16 True",
        "--enable_dev_version True --input_shape_dict {'images':[1,1,8,8]} -d rknn",
    ],
)
def test_paddle2onnx_flags_produce_valid_model(flags):
    assert main(["--model_dir", CLASSIFIER, "--save_file", "a/b/m.onnx", *flags.split()]) == 0
    onnx.checker.check_model("a/b/m.onnx")


def test_paddle2onnx_opset_is_a_lower_bound(capsys):
    arguments = ["-m", CLASSIFIER, "-s", "m.onnx"]
    for requested_opset, expected_opset in ((7, paddlemap.inspect(CLASSIFIER).opset), (19, 19)):
        assert main([*arguments, "-ov", str(requested_opset)]) == 0
        assert onnx.load("m.onnx").opset_import[0].version == expected_opset
    assert main([*arguments, "--enable_dist_prim_all", "True"]) == 1


def test_paddle2onnx_custom_ops_apply_only_to_unmapped_operators():
    write_unsupported_model()
    assert main(["-m", "odd", "-s", "m.onnx", "--custom_ops", "{'mystery': 'Mystery', 'relu': 'Mine'}"]) == 0
    relu, mystery = onnx.load("m.onnx").graph.node
    assert (relu.op_type, mystery.domain, mystery.op_type, mystery.attribute[0].i) == ("Relu", "Paddle", "Mystery", 1)


def test_paddle2onnx_calibration_files_are_refused(capsys):
    ops = [
        make_pir_data(1, "x", [2]),
        make_pir_op("quantize_linear", [1], {2: make_pir_type([2])}),
        make_pir_fetch(2, 3, [2]),
    ]
    write_pir(Path("q/q"), ops)
    assert main(["-m", "q", "-s", "m.onnx", "-d", "tensorrt"]) == 1
    assert "file of scales" in capsys.readouterr().err
