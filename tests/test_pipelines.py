"""End-to-end guarantees of the command and the library for release pipelines."""

import gzip
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import paddlemap
from paddlemap.core.readers.paddle.locate import MAX_PROGRAM_BYTES
from paddlemap.tools.cli import main
from tests.old_output import OLD_MODEL
from tests.programs import BIAS, encode_weight_record, write_bias_model

ROOT = Path(__file__).parents[1]
CLASSIFIER = ROOT / "examples" / "classifier"
PROGRAM, WEIGHTS, OUTPUT_PATH = Path("m/model.json"), Path("m/model.pdiparams"), Path("out/old.onnx")


@pytest.fixture(autouse=True)
def model_and_old_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_bias_model(PROGRAM.with_suffix(""))
    OUTPUT_PATH.parent.mkdir()
    OUTPUT_PATH.write_bytes(OLD_MODEL)


def snapshot_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def replace_in_file(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


def swap_program_and_weights():
    program, weights = PROGRAM.read_bytes(), WEIGHTS.read_bytes()
    PROGRAM.write_bytes(weights)
    WEIGHTS.write_bytes(program)


def replace_with_checkpoint():
    PROGRAM.unlink()
    WEIGHTS.rename(WEIGHTS.with_suffix(".pdparams")).write_bytes(pickle.dumps({"bias": BIAS}))


def export_with_ulimit(limit, *arguments):
    command = [sys.executable, "-m", "paddlemap", "export", *arguments, "-o", OUTPUT_PATH]
    return subprocess.run(["sh", "-c", f'ulimit {limit}; exec "$@"', "sh", *command], capture_output=True, text=True)


# Each entry: a function that corrupts the model, then the file, the cause and the fix that the message must name.
CORRUPTIONS = {
    "truncated weights": (lambda: os.truncate(WEIGHTS, 30), "model.pdiparams", "truncated", "download it again"),
    "empty weights": (lambda: os.truncate(WEIGHTS, 0), "model.pdiparams", "empty", "Download"),
    "no weights": (WEIGHTS.unlink, "model.pdiparams", "missing", "--params"),
    "long weights": (lambda: os.truncate(WEIGHTS, 99), "model.pdiparams", "too long", "saved with this program"),
    "other weights": (
        lambda: WEIGHTS.write_bytes(encode_weight_record(np.ones(7, "float32"))),
        *("model.pdiparams", "does not belong", "saved with this program"),
    ),
    "swapped": (swap_program_and_weights, "model.json", "swapped", "Exchange"),
    "checkpoint": (replace_with_checkpoint, "model.pdparams", "training checkpoint", "paddle.jit.save"),
    "pointer": (
        lambda: WEIGHTS.write_text("version https://git-lfs.github.com/spec/v1\n"),
        *("model.pdiparams", "LFS pointer", "git lfs pull"),
    ),
    "error page": (lambda: PROGRAM.write_text("<!DOCTYPE html>"), "model.json", "HTML", "Download"),
    "truncated program": (lambda: os.truncate(PROGRAM, 200), "model.json", "truncated", "download it again"),
    "empty program": (lambda: os.truncate(PROGRAM, 0), "model.json", "empty", "Download"),
    "two models": (lambda: write_bias_model(Path("m/other")), "other.json", "2 models", "Pass one"),
    "new operator": (
        lambda: replace_in_file(PROGRAM, b'"1.add"', b'"1.future"'),
        "model.json",
        "future: no mapper",
        "upgrade",
    ),
    "new attribute": (
        lambda: replace_in_file(
            PROGRAM, b'"1.add", "A": [', b'"1.add", "A": [{"N": "new", "AT": {"#": "0.a_i32", "D": 2}}'
        ),
        *("model.json", "attribute new=2", "upgrade paddlemap"),
    ),
    "new version": (
        lambda: replace_in_file(PROGRAM, b'"version": 1', b'"version": 9'),
        "model.json",
        "newer",
        "Upgrade",
    ),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_export_of_corrupt_model_names_cause_and_changes_no_file(corruption, capsys):
    corrupt_model, *expected_parts = CORRUPTIONS[corruption]
    corrupt_model()
    files_before = snapshot_files()
    assert main(["export", "m", "-o", str(OUTPUT_PATH)]) == 1
    message = " ".join(capsys.readouterr().err.split())
    assert [part for part in expected_parts if part not in message] == [], message
    assert snapshot_files() == files_before


@pytest.mark.parametrize("out", [PROGRAM, WEIGHTS, "m/inference.yml", "old/bias", "plugin.py", "ops.ini", "data.npz"])
def test_export_refuses_to_overwrite_an_input(out):
    Path("m/inference.yml").write_text("Global: {}")
    shutil.copy(ROOT / "examples" / "plugin" / "example_mappers.py", "plugin.py")
    Path("ops.ini").touch()
    np.savez("data.npz", x=BIAS[None])
    write_bias_model(Path("old/model"), "legacy").with_suffix(".pdiparams").rename("old/bias")
    files_before, options = (
        snapshot_files(),
        {"plugins": "plugin.py", "op_info": "ops.ini", "verify": True, "data": "data.npz"},
    )
    with pytest.raises(paddlemap.PaddlemapError, match="it is the input"):
        paddlemap.export("old" if out == "old/bias" else "m", out, **options)
    assert snapshot_files() == files_before


def test_export_on_full_disk_preserves_existing_output():
    completed = export_with_ulimit("-f 1", CLASSIFIER)
    assert (completed.returncode, "Free some space" in completed.stderr, "Traceback" in completed.stderr) == (
        1,
        True,
        False,
    )
    assert (list(OUTPUT_PATH.parent.iterdir()), OUTPUT_PATH.read_bytes()) == ([OUTPUT_PATH], OLD_MODEL)


def create_oversized_program():
    os.truncate(PROGRAM, MAX_PROGRAM_BYTES * 16)
    return "m"


def create_archive_bomb():
    member = tarfile.TarInfo("model.pdiparams")
    member.size = 4 << 30
    Path("bomb.tgz").write_bytes(gzip.compress(member.tobuf()) + gzip.compress(bytes(1 << 24)) * 256)
    return "bomb.tgz"


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit")
@pytest.mark.parametrize("create_model", [create_oversized_program, create_archive_bomb])
def test_export_rejects_oversized_input_within_memory_limit(create_model):
    completed = export_with_ulimit(f"-v {2 << 20}", create_model())
    assert (completed.returncode, "than the limit of" in completed.stderr) == (1, True), completed.stderr


def test_export_never_executes_files_in_model_directory():
    class PicklePayload:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    for name in ("model.pdiparams.info", "model.pdparams", "model.pdopt"):
        Path("m", name).write_bytes(pickle.dumps(PicklePayload()))
    for name in ("model.py", "__init__.py", "sitecustomize.py", "yaml.py"):
        Path("m", name).write_text("import os; os.mkdir('executed')")
    Path("m/inference.yml").write_text(
        "a: !!python/object/apply:os.mkdir [executed]\nPostProcess: {character_dict: [a]}"
    )
    assert main(["export", "m", "-o", str(OUTPUT_PATH)]) == main(["inspect", "m"]) == 0
    assert main(["export", "m/model.pdparams", "-o", str(OUTPUT_PATH)]) == 1
    assert not Path("executed").exists()


GLOBAL_STATE_SCRIPT = """
import gc, logging, os, random, signal, sys, threading, warnings
import numpy, onnx

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    generators = random.getstate(), numpy.random.get_state()[1].tolist()
    process = dict(os.environ), os.getcwd(), os.umask(0o22), threading.active_count(), handlers, gc.isenabled()
    python = [*sys.path], sys.getrecursionlimit(), sys.excepthook, [*warnings.filters], [*logging.root.handlers]
    return generators, process, python, numpy.geterr(), numpy.get_printoptions()

os.umask(0o22)
before = state()
import paddlemap
paddlemap.export(sys.argv[1], "new.onnx", fp16=True)
paddlemap.optimize("new.onnx", target="onnxruntime")
paddlemap.inspect("new.onnx")
try:
    paddlemap.export(sys.argv[1], outputs=["nothing"])
except paddlemap.PaddlemapError:
    assert state() == before
    sys.exit(7)
"""


def test_library_calls_print_nothing_and_preserve_global_state():
    completed = subprocess.run([sys.executable, "-c", GLOBAL_STATE_SCRIPT, CLASSIFIER], capture_output=True, text=True)
    assert (completed.returncode, completed.stdout, completed.stderr) == (7, "", "")


def test_export_accepts_non_ascii_and_uppercase_paths():
    directory = Path("模型 é")
    directory.mkdir()
    shutil.copy(PROGRAM, directory / "MODEL.JSON")
    shutil.copy(WEIGHTS, directory / "MODEL.PDIPARAMS")
    (directory / "._MODEL.PDMODEL").write_bytes(b"\0\5")
    assert main(["export", str(directory), "-o", "not yet/输出/M.ONNX"]) == 0
    assert Path("not yet/输出/M.ONNX").read_bytes() == paddlemap.export("m")
