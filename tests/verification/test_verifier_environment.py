"""The cached environment. Installing it downloads, so .ci/run tests that; here this interpreter stands in for it."""

import shlex
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import paddlemap
from paddlemap import PaddlemapError
from paddlemap.tools.cli import main
from paddlemap.verification import environment
from paddlemap.verification import verifier as verifier_module

MODEL = Path(__file__).resolve().parents[2] / "examples" / "classifier"
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in interpreter is a shell script")


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "get_verifier_directory", lambda: tmp_path / "verifier")
    return tmp_path / "verifier"


@pytest.fixture
def verifier(directory):
    """Returns the file that records each start of its interpreter."""
    python, log = directory / "bin" / "python", directory / "log"
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\necho "$@" >> {shlex.quote(str(log))}\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    (directory / "requirements.txt").write_text(environment._list_requirements())
    return log


def hide_modules(monkeypatch, *names):
    for module in (verifier_module, environment):
        monkeypatch.setattr(module, "is_importable", lambda name: name not in names)


@pytest.mark.parametrize(
    ("missing", "script"), [(["paddle"], "/worker.py"), (["paddle", "onnxruntime"], "/call_worker.py")]
)
def test_verify_uses_verifier_when_modules_are_missing(verifier, tmp_path, monkeypatch, missing, script):
    hide_modules(monkeypatch, *missing)
    np.savez(tmp_path / "data.npz", images=np.random.default_rng(0).random((3, 1, 12, 12), np.float32))
    with np.load(tmp_path / "data.npz") as data:
        result = paddlemap.export(MODEL, tmp_path / "out.onnx", verify=True, data=data).verification
    assert result.passed and result.inputs[0].shape == [3, 1, 12, 12]
    assert script in verifier.read_text()


def test_verifier_error_message_is_propagated(verifier, tmp_path, monkeypatch):
    hide_modules(monkeypatch, "onnxruntime")
    (tmp_path / "empty.npz").touch()
    with pytest.raises(PaddlemapError, match=r"^(?!The verifier).*empty\.npz"):
        paddlemap.export(MODEL, tmp_path / "out.onnx", verify=True, data=tmp_path / "empty.npz")
    assert verifier.exists()


@pytest.mark.parametrize("missing", ["paddle", "onnxruntime"])
def test_verify_names_the_command_and_installs_nothing(directory, tmp_path, monkeypatch, missing):
    hide_modules(monkeypatch, missing)
    with pytest.raises(PaddlemapError, match="paddlemap install-verifier"):
        paddlemap.export(MODEL, tmp_path / "out.onnx", verify=True)
    assert list(tmp_path.iterdir()) == []


def test_verifier_is_reused_only_if_requirements_match(verifier, directory):
    assert main(["install-verifier"]) == 0 and not verifier.exists()
    (directory / "requirements.txt").write_text("onnx>=1.19")
    assert environment.find_verifier() is None


def test_install_verifier_reports_missing_interpreter(directory, tmp_path, capsys):
    assert main(["install-verifier", "--python", str(tmp_path / "absent" / "python")]) == 1
    assert "Install Python 3.13" in capsys.readouterr().err and environment.find_verifier() is None


@pytest.mark.parametrize("error", [PaddlemapError("offline"), KeyboardInterrupt(), None])
def test_reinstall_replaces_verifier_only_on_success(verifier, directory, monkeypatch, error):
    def build_verifier(staging_directory, base_python, toolchains):
        assert environment.find_verifier()
        staging_directory.mkdir()
        (staging_directory / "marker").touch()
        if error:
            raise error

    monkeypatch.setattr(environment, "_build_verifier", build_verifier)
    with pytest.raises(type(error)) if error else nullcontext():
        environment.install_verifier(reinstall=True)
    assert (directory / "marker").exists() == (error is None) == (environment.find_verifier() is None)
    assert [path for path in directory.parent.iterdir() if path.is_dir()] == [directory]


def test_install_verifier_restores_backup_after_crash(verifier, directory):
    directory.rename(directory.with_suffix(".old"))
    assert environment.install_verifier() == environment.find_verifier() and not verifier.exists()
