import json
import os
import pickle
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.readers.paddle.locate import MAX_PROGRAM_BYTES, locate_model
from tests.programs import write_bias_model


def find_model_files(*arguments):
    with locate_model(*arguments) as files:
        return files


@pytest.fixture
def program(tmp_path):
    return write_bias_model(tmp_path / "模型 v1.0" / "inference")


@pytest.mark.parametrize("format", ["pir", "legacy"])
@pytest.mark.parametrize("model_path", ["det/inference{}", "det/inference.pdiparams", "det/inference", "det", "."])
def test_locate_accepts_file_prefix_or_directory(tmp_path, monkeypatch, format, model_path):
    monkeypatch.chdir(tmp_path)
    program = write_bias_model(Path("det/inference"), format)
    for unrelated_name in ("inference.yml", "config.json", "._inference.pdmodel", "inference.pdiparams.info"):
        Path("det", unrelated_name).write_text('{"labels": []}')
    expected = (program, format, Path("det/inference.pdiparams"), Path("det/inference.yml"), "det")
    assert find_model_files(model_path.format(program.suffix))[:5] == expected


def test_prefix_with_dots_is_the_name(tmp_path):
    write_bias_model(tmp_path / "net")
    program = write_bias_model(tmp_path / "net.v2")
    assert find_model_files(tmp_path / "net.v2")[:5] == (program, "pir", tmp_path / "net.v2.pdiparams", None, "net.v2")


@pytest.mark.parametrize("names", [("__model__", "__params__"), ("model", "params"), ("M.PDMODEL", "M.PDIPARAMS")])
def test_locate_accepts_paddle_1_and_uppercase_names(tmp_path, names):
    program = write_bias_model(tmp_path / "x", "legacy").rename(tmp_path / names[0])
    params = (tmp_path / "x.pdiparams").rename(tmp_path / names[1])
    for model_path in (tmp_path, program, params):
        assert find_model_files(model_path)[:3] == (program, "legacy", params)


def test_locate_accepts_explicit_or_absent_weights(program, tmp_path):
    params = program.with_suffix(".pdiparams").rename(tmp_path / "weights")
    assert find_model_files(program).params is None
    assert find_model_files(program.parent, params).params == params


@pytest.mark.parametrize("start", [b"\xef\xbb\xbf", b"\n", b"\n\n\t ", b"\xef\xbb\xbf\r\n"])
def test_locate_accepts_json_with_bom_or_whitespace(program, start):
    program.write_bytes(start + json.dumps(json.loads(program.read_text()), indent=2).encode())
    assert find_model_files(program.parent).format == "pir"


def test_locate_detects_protobuf_with_json_like_header(tmp_path):
    (tmp_path / "m.pdmodel").write_bytes(b"\n{\x08\x00" + bytes(121))
    assert find_model_files(tmp_path).format == "legacy"


def test_json_is_preferred_if_it_is_a_program(program):
    legacy = write_bias_model(program.with_suffix(""), "legacy")
    assert find_model_files(program.parent).program == program
    assert find_model_files(legacy).program == legacy
    program.write_text("{}")
    assert find_model_files(program.parent).program == legacy


@pytest.mark.parametrize("formats", [("pir", "legacy"), ("legacy", "pir")])
def test_stale_program_is_not_paired_with_newer_weights(tmp_path, formats):
    stale, current = (write_bias_model(tmp_path / "model" / "m", format) for format in formats)
    os.utime(stale, (0, current.stat().st_mtime - 5))
    with tarfile.open(tmp_path / "m.tar", "w") as archive:
        archive.add(stale.parent, "model")
    weights = stale.with_suffix(".pdiparams")
    implicit_paths = [stale.parent, stale.with_suffix(""), weights, tmp_path / "m.tar"] * (formats[0] == "pir")
    for path in (stale, *implicit_paths):
        with pytest.raises(PaddlemapError, match=f"{stale.name} is older than {current.name}"):
            find_model_files(path)
    assert (find_model_files(current).program, find_model_files(stale, weights).program) == (current, stale)


def test_two_models_are_listed(tmp_path):
    write_bias_model(tmp_path / "det" / "a")
    write_bias_model(tmp_path / "rec" / "b", "legacy")
    with pytest.raises(PaddlemapError, match=r"2 models: det.a\.json, rec.b\.pdmodel"):
        find_model_files(tmp_path)


def test_locate_rejects_swapped_program_and_weights(program):
    with pytest.raises(PaddlemapError, match="they are swapped"):
        find_model_files(program.with_suffix(".pdiparams"), program)


@pytest.mark.parametrize("suffix", [".json", ".pdiparams"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (pickle.dumps({}), r"checkpoint.*paddle\.jit\.save"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "HTML"),
        (b"\x08\x08\x12\x01a", "ONNX"),
        ('{"base_code": {}}'.encode("utf-16"), "UTF-16"),
        (b'{"base_c', "truncated"),
        (b"\x89PNG\r\n", "an image"),
        (b"7z\xbc\xaf\x27\x1c", "Unpack it first"),
        (b"Not Found", "unknown kind"),
    ],
)
def test_locate_names_unexpected_file_type(program, suffix, content, message):
    program.with_suffix(suffix).write_bytes(content)
    for model_path in (program, program.parent):
        with pytest.raises(PaddlemapError, match=f"inference{suffix} is not .*{message}"):
            find_model_files(model_path)


@pytest.mark.parametrize("model_path", ["best.PDPARAMS", "best", "."])
def test_locate_rejects_training_checkpoint(tmp_path, model_path):
    (tmp_path / "best.PDPARAMS").write_bytes(pickle.dumps({}))
    with pytest.raises(PaddlemapError, match=r"best\.PDPARAMS.*paddle\.jit\.save"):
        find_model_files(tmp_path / model_path)


def test_locate_rejects_missing_and_unreadable_paths(program, tmp_path):
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for arguments, message in [
        ([tmp_path / "no" / "such"], "such does not exist"),
        ([program, tmp_path / "gone"], "gone does not exist"),
        ([program / "below"], "below cannot be read"),
        ([tmp_path / "empty"], "holds no Paddle program"),
        ([tmp_path / "pipe"], "not a regular file"),
        ([program, tmp_path], "not a regular file"),
    ]:
        with pytest.raises(PaddlemapError, match=message):
            find_model_files(*arguments)


def test_locate_rejects_oversized_program(program):
    os.truncate(program, MAX_PROGRAM_BYTES + 1)
    with pytest.raises(PaddlemapError, match="limit of 256 MiB"):
        find_model_files(program)


def test_a_plain_model_imports_no_archive_or_yaml_module(program):
    code = """
import sys
before = set(sys.modules)
from paddlemap.core.files import atomic_write
from paddlemap.core.readers.paddle import locate, toolkit_config
with locate.locate_model(sys.argv[1]) as files:
    assert toolkit_config.load_config(files.config, None, None) is None
assert not {"tarfile", "zipfile", "tempfile", "yaml"} & (set(sys.modules) - before)
"""
    subprocess.run([sys.executable, "-c", code, program], check=True)
