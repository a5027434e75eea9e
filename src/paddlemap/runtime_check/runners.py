"""Run files on a runtime in a subprocess."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from paddlemap.compiler.plugins import load_plugins
from paddlemap.core.errors import PaddlemapError, create_plugin_error
from paddlemap.core.targets.registry import get_target
from paddlemap.core.targets.target import Target
from paddlemap.core.tensors.dtypes import Array
from paddlemap.runtimes import loading
from paddlemap.runtimes.models import Feed, Model
from paddlemap.runtimes.onnx_runtime import create_session
from paddlemap.runtimes.process import WorkerExitedError, WorkerProcess
from paddlemap.verification import float16_rounding
from paddlemap.verification.environment import find_runtime_command

_TIMEOUT_SECONDS = 900  # for each load and each run
_loaded_models: list[Model] = []  # in the subprocess


class NotCheckedError(Exception):
    """The check cannot run. The message says why, and how to run it."""


class Runner(WorkerProcess):
    """One file is loaded at a time, and all its feeds run in one session. Failures raise PaddlemapError."""

    def __init__(self, command: Sequence[str], name: str, load: Any, computes: bool = True) -> None:
        super().__init__(command)
        self.name, self._load, self.computes = name, load, computes

    def run_file(self, path: Path, feeds: Sequence[Feed], **settings: bool) -> list[list[Array]]:
        self.load_file(path, feeds[0], **settings)
        return [self.run_feed(feed) for feed in feeds]

    def load_file(self, path: Path, feed: Feed, **settings: bool) -> None:
        self._call_runtime(_load_file, partial(self._load, **settings), Path(os.path.abspath(path)), feed)

    def run_feed(self, feed: Feed) -> list[Array]:
        return list(self._call_runtime(_run_loaded_model, feed))

    def _call_runtime(self, function: Any, *arguments: Any) -> Any:
        try:
            return self.call(function, *arguments, timeout=_TIMEOUT_SECONDS)
        except WorkerExitedError as error:
            raise PaddlemapError(f"{self.name} {error}") from None


def create_reference_runner() -> Runner:
    return Runner(_find_command("onnxruntime"), "ONNX Runtime", _load_reference)


def create_runner(target: Target, plugins: Sequence[ModuleType]) -> Runner:
    """Return the runner of `target.runtime`, whose name has the runtime's version."""
    if isinstance(runtime := target.runtime, str):
        load = partial(_load_built_in, runtime)
        runner = Runner(_find_command(runtime), loading.RUNTIMES[runtime].name, load, runtime != "tensorrt-rtx")
        try:
            runner.name = runner.call(loading.describe_runtime, runtime)
        except PaddlemapError as error:
            runner.close()
            raise NotCheckedError(f"{runner.name} is installed, but does not start: {error}") from None
        return runner
    # Importing the running script again would repeat the export.
    if any(module.__name__ == "__main__" for module in plugins):
        raise NotCheckedError(f"The target {target.name} is defined in the running script. Move it to a plugin file.")
    references = [module.__name__ if module.__spec__ else os.path.abspath(module.__file__ or "") for module in plugins]
    load = partial(_load_with_plugin, target.name, references, [*map(os.path.abspath, sys.path)])
    return Runner([sys.executable], f"The toolchain of {target.name}", load)


def _find_command(runtime: str) -> list[str]:
    if command := find_runtime_command(runtime):
        return command
    flag = "" if runtime in ("onnxruntime", "opencv") else f" --runtime {runtime}"
    name = loading.RUNTIMES[runtime].name
    raise NotCheckedError(f"{name} is not installed. To run it, use `paddlemap install-verifier{flag}` once.")


# The functions below run in the subprocess.


def _load_file(load: Any, path: Path, feed: Feed) -> None:
    _loaded_models.clear()
    _loaded_models.append(load(path, feed))


def _run_loaded_model(feed: Feed) -> list[Array]:
    return _loaded_models[0](feed)


def _load_reference(path: Path, _: Feed, rounds_float16: bool = False) -> Model:
    """No operators are fused, since ONNX Runtime's own integer kernels can saturate."""
    with loading.translate_errors("onnxruntime", "load", path):
        run_model = (
            float16_rounding.load_with_rounding(path)
            if rounds_float16
            else partial(
                create_session(path, optimize=False, config={"session.intra_op.allow_spinning": "0"}).run, None
            )
        )
    return loading.translate_errors("onnxruntime", "run", path)(run_model)


def _load_built_in(runtime: str, path: Path, feed: Feed) -> Model:
    if runtime != "tensorrt-rtx":
        return loading.load_model(path, runtime)
    from paddlemap.runtimes.tensorrt import build_engine

    module = loading.import_runtime(runtime)
    with loading.translate_errors(runtime, "build", path):
        build_engine(module, path, feed)
    return lambda _: []


def _load_with_plugin(target_name: str, plugins: list[str], search_path: list[str], path: Path, feed: Feed) -> Model:
    sys.path[:] = search_path
    load = get_target(target_name, load_plugins(plugins, installed=False)).runtime
    assert callable(load)

    def call_plugin(function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            file = getattr(getattr(load, "__code__", None), "co_filename", target_name)
            raise create_plugin_error(error, file, f"running the toolchain of {target_name}") from error

    run_model = call_plugin(load, path, feed)
    return lambda feed: [np.asarray(output) for output in call_plugin(run_model, feed)]
