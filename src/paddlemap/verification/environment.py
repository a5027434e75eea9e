"""The verifier: a cached environment with Paddle and ONNX Runtime, for an interpreter that lacks either."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.files.lock import lock_file
from paddlemap.core.files.paths import PathLike
from paddlemap.runtimes.loading import RUNTIMES
from paddlemap.runtimes.process import WorkerExitedError, WorkerProcess

PADDLE_PYTHON = "3.13"  # the newest that Paddle has wheels for
_RUNTIMES = ("paddlepaddle>=3.3.1", "onnxruntime>=1.32", "opencv-python-headless>=5.1", "pillow>=13.1")
_MANIFEST = "requirements.txt"  # written last, so an interrupted installation has none
_TOOLCHAIN_LIST = "toolchains.txt"
_INSTALL_HINT = "Run `paddlemap install-verifier` once"


def get_verifier_directory() -> Path:
    from platformdirs import user_cache_path

    return user_cache_path("paddlemap", appauthor=False) / "verifier"


def _get_interpreter(directory: Path) -> Path:
    return directory / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def _list_requirements() -> str:
    """The verifier imports the caller's copy of paddlemap, so it needs that copy's dependencies."""
    dependencies = importlib.metadata.requires("paddlemap") or []
    return "\n".join(
        [*_RUNTIMES, *(line for line in dependencies if "extra ==" not in line and not line.startswith("uv"))]
    )


def find_verifier() -> Path | None:
    """Return the verifier's interpreter, or None if it is missing, incomplete or built for other requirements."""
    directory = get_verifier_directory()
    python, manifest = _get_interpreter(directory), directory / _MANIFEST
    return python if python.exists() and manifest.exists() and manifest.read_text() == _list_requirements() else None


def _list_installed_toolchains() -> set[str]:
    path = get_verifier_directory() / _TOOLCHAIN_LIST
    return {*(path.read_text().split() if path.exists() else ())} & RUNTIMES.keys() | {"onnxruntime", "opencv"}


def find_runtime_command(runtime: str) -> list[str] | None:
    """Return the command that starts an interpreter with `runtime`: this one, else the verifier's."""
    if all(map(is_importable, RUNTIMES[runtime].modules)):
        return [sys.executable, *["-I"] * sys.flags.isolated]
    verifier = find_verifier()
    return [str(verifier), "-I"] if verifier and runtime in _list_installed_toolchains() else None


def install_verifier(python: str | None = None, reinstall: bool = False, runtimes: Collection[str] = ()) -> Path:
    """Builds the verifier unless it is current, and returns its interpreter. Nothing else in paddlemap downloads.

    It gets the toolchains `runtimes`, and keeps those that it has.
    """
    directory = get_verifier_directory()
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with lock_file(directory.with_suffix(".lock")):
            _restore_backup(directory)
            toolchains = _list_installed_toolchains()
            if reinstall or python or not (find_verifier() and toolchains.issuperset(runtimes)):
                base_python = python or (sys.executable if sys.version_info < (3, 14) else PADDLE_PYTHON)
                with _replace_directory(directory) as staging_directory:
                    _build_verifier(staging_directory, base_python, sorted(toolchains.union(runtimes)))
    except OSError as error:
        raise PaddlemapError(f"Cannot install the verifier in {directory}: {error}") from None
    return _get_interpreter(directory)


@contextmanager
def _replace_directory(directory: Path) -> Iterator[Path]:
    """Yield a staging path, which replaces `directory` only if the body succeeds."""
    staging_directory = directory.with_suffix(".new")
    try:
        yield staging_directory
        if directory.exists():
            directory.rename(directory.with_suffix(".old"))
        staging_directory.rename(directory)
    finally:
        _restore_backup(directory)
        shutil.rmtree(staging_directory, ignore_errors=True)


def _restore_backup(directory: Path) -> None:
    """Roll back a replacement that was interrupted between its two renames, or remove a completed one's backup."""
    backup_directory = directory.with_suffix(".old")
    if backup_directory.exists() and not directory.exists():
        backup_directory.rename(directory)
    shutil.rmtree(backup_directory, ignore_errors=True)


def _build_verifier(directory: Path, base_python: str, toolchains: Sequence[str]) -> None:
    from uv import find_uv_bin

    uv, python, requirements = find_uv_bin(), _get_interpreter(directory), _list_requirements()
    # A pyenv shim starts only the selected version.
    environment = os.environ | {"PYENV_VERSION": PADDLE_PYTHON, "ORT_DISABLE_TELEMETRY": "1"}

    def run_step(error_message: str, command: list[PathLike]) -> None:
        # In the cache directory, uv reads no settings of the project that the user happens to be in.
        if subprocess.run(command, cwd=directory.parent, env=environment, stdin=subprocess.DEVNULL).returncode:
            raise PaddlemapError(error_message)

    venv_flags = ["--quiet", "--clear", "--relocatable", "--no-project"]
    run_step(
        f"uv cannot find or download Python {base_python}. Install Python {PADDLE_PYTHON}, or name it with --python.",
        [uv, "venv", *venv_flags, "--python", _resolve_command(base_python), directory],
    )
    run_step(
        f"uv cannot install Paddle and ONNX Runtime, which need Python 3.12 or {PADDLE_PYTHON}. "
        "To use a mirror of PyPI, set UV_DEFAULT_INDEX.",
        [uv, "pip", "install", "--compile-bytecode", "--python", python, *requirements.splitlines()],
    )
    run_step(
        "Paddle and ONNX Runtime were installed, but one of them cannot be imported.",
        [python, "-I", "-W", "ignore", "-c", "import onnxruntime, paddle"],
    )
    for name, modules, distributions, needs_dependencies in map(RUNTIMES.__getitem__, toolchains):
        flags = [] if needs_dependencies else ["--no-deps"]
        run_step(f"uv cannot install {name}.", [uv, "pip", "install", *flags, "--python", python, *distributions])
        run_step(f"{name} was installed, but cannot be imported.", [python, "-I", "-c", f"import {modules[0]}"])
    (directory / _TOOLCHAIN_LIST).write_text("\n".join(toolchains))
    (directory / _MANIFEST).write_text(requirements)


def _resolve_command(command: str) -> str:
    return os.path.abspath(command) if os.path.dirname(command) else command


def is_importable(name: str) -> bool:
    """Return True if module `name` is installed. A namespace directory on sys.path does not count."""
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin is not None


def get_paddle_command(python: PathLike | None) -> list[str]:
    """The command that starts an interpreter with Paddle: `python`, else this one, else the verifier's."""
    if python:
        return [_resolve_command(os.fspath(python))]
    if is_importable("paddle"):
        return [sys.executable, *["-I"] * sys.flags.isolated]
    if verifier := find_verifier():
        return [str(verifier), "-I"]  # PYTHONPATH may hold extension modules for another Python
    raise PaddlemapError(
        f"Verifying needs Paddle, which this Python lacks. {_INSTALL_HINT}, or name a Python that has it with --python."
    )


def select_paddle_python(python: PathLike | None) -> PathLike | None:
    """Return the `python` for a call in the verifier, so that it uses this interpreter's Paddle if there is one."""
    return python or (sys.executable if is_importable("paddle") else None)


def call_in_verifier[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)` in the verifier's interpreter. The arguments and the result are pickled."""
    if (verifier := find_verifier()) is None:
        raise PaddlemapError(f"Verifying needs ONNX Runtime, which this Python lacks. {_INSTALL_HINT}.")
    with WorkerProcess([str(verifier), "-I"], keeps_working_directory=True) as worker:
        try:
            return worker.call(function, *arguments)
        except WorkerExitedError as error:
            raise PaddlemapError(
                f"The verifier {error}\nIf it is damaged, run `paddlemap install-verifier --reinstall`."
            ) from None
