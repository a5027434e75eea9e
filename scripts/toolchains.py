"""Run recorded cases on real toolchains, for check_targets.py and measure_capabilities.py.

The cases, their comparison and the loaders come from the directory that holds the suites (cases.py, check.py and
runtimes.py). Each job runs in a child process, because toolchains crash and hang.
"""

from __future__ import annotations

import hashlib
import importlib
import importlib.metadata
import json
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import onnx

OK, REFUSED, WRONG, INVALID = "ok", "refused", "wrong", "invalid"
TIMEOUT_SECONDS = 240


class Toolchain(NamedTuple):
    distribution: str
    modules: tuple[str, ...]  # imported once, before forking


TOOLCHAINS = {
    "onnxruntime": Toolchain("onnxruntime", ()),
    "openvino": Toolchain("openvino", ("openvino",)),
    "opencv": Toolchain("opencv-python-headless", ("cv2",)),
    "mnn": Toolchain("mnn", ("MNN", "_tools")),
    "ncnn": Toolchain("ncnn", ("ncnn",)),
    "tensorrt-rtx": Toolchain("tensorrt-rtx-cu13", ("tensorrt_rtx",)),
}


class Result(NamedTuple):
    verdict: str
    reason: str = ""


class Harness:
    """Runs files on the toolchain `runtime`. `cache_directory` keeps results by the file's digest and the version."""

    def __init__(self, suites: list[Path], runtime: str, cache_directory: Path | None = None) -> None:
        sys.path.insert(0, str(suites[0].resolve().parent))
        self.cases, self.check, self.runtimes = map(importlib.import_module, ("cases", "check", "runtimes"))
        self.suites, self.runtime, self.cache_directory = suites, runtime, cache_directory
        toolchain = TOOLCHAINS[runtime]
        self.version = f"{toolchain.distribution} {importlib.metadata.version(toolchain.distribution)}"
        for module in ("onnxruntime", *toolchain.modules):
            importlib.import_module(module)

    def unpack_cases(self, pattern: str) -> Iterator[tuple[Any, Path]]:
        """Yield each case whose name matches `pattern`, with its program in a temporary directory."""
        for case in self.cases.find_cases(self.suites):
            if re.search(pattern, case.name):
                with tempfile.TemporaryDirectory() as directory:
                    yield case, case.unpack(Path(directory))

    def compare_outputs(
        self, paths: list[Path], runs: list[Any], meta: dict[str, Any], load: Callable[..., Any] | None = None
    ) -> Result:
        """Run `paths[0]` on each of `runs`. `paths` holds every file that determines the result."""
        digest = hashlib.sha256(self.version.encode())
        for path in paths:
            digest.update(path.read_bytes())
        for run in runs:
            for array in (*run.inputs.values(), *run.outputs):
                digest.update(array.tobytes())
        cache_path = self.cache_directory and self.cache_directory / digest.hexdigest()
        if cache_path and cache_path.exists():
            return Result(*json.loads(cache_path.read_text()))
        result = run_in_child_process(lambda: self._compare_outputs(paths[0], runs, dict(meta), load))
        if cache_path:
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            cache_path.write_text(json.dumps(result))
        return result

    def load_model(self, path: Path, inputs: dict[str, Any], runtime: str | None = None) -> Callable[..., list[Any]]:
        """Return a function that takes tensors by name, and passes on those that the model reads."""
        graph = onnx.load(path, load_external_data=False).graph
        names = [port.name for port in graph.input if port.name in inputs]
        run_model = self.runtimes.LOADERS[runtime or self.runtime](path, {name: inputs[name] for name in names})

        def run_with_inputs(tensors: dict[str, Any]) -> list[Any]:
            outputs = run_model({name: tensors[name] for name in names})
            return [array for array, port in zip(outputs, graph.output, strict=True) if ".lod" not in port.name]

        return run_with_inputs

    def _compare_outputs(
        self, path: Path, runs: list[Any], meta: dict[str, Any], load: Callable[..., Any] | None
    ) -> Result:
        os.chdir(path.parent)  # MNN's converter writes into the working directory
        run_model = (load or self.load_model)(path, runs[0].inputs)
        if self.runtime != "onnxruntime":  # the suite's own allowance for other kernels' rounding
            meta["tolerance"] = 10 * meta.get("tolerance", 1e-4)
        for run in runs:
            outputs = list(map(self.runtimes.restore_output_type, run_model(run.inputs), run.outputs))
            if meta.get("static_nms"):
                outputs = self.check.remove_nms_padding(outputs, run.outputs)
            if reason := self.cases.difference(run.outputs, outputs, meta):
                return Result(WRONG, reason)
        return Result(OK)


def select_fixed_shape_runs(case: Any) -> tuple[dict[str, list[int]], list[Any]]:
    """Return the input shapes of the case's first run, and the runs that have them."""
    runs = case.runs()
    shapes = [{name: list(array.shape) for name, array in run.inputs.items()} for run in runs]
    return shapes[0], [run for run, run_shapes in zip(runs, shapes) if run_shapes == shapes[0]]


def run_in_child_process(function: Callable[[], Result], timeout_seconds: float = TIMEOUT_SECONDS) -> Result:
    """Return the result of `function`, or `invalid` if it raises, crashes or exceeds `timeout_seconds`."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryFile("w+", errors="replace") as log:

        def run_function() -> None:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            try:
                sender.send(function())
            except Exception as error:  # each toolchain has exceptions of its own
                sender.send(Result(INVALID, " ".join(str(error).split())))
            os._exit(0)

        child = multiprocessing.get_context("fork").Process(target=run_function)
        child.start()
        sender.close()
        try:
            return receiver.recv() if receiver.poll(timeout_seconds) else Result(INVALID, "timeout")
        except EOFError:
            log.seek(0)
            return Result(INVALID, f"crash: {' '.join(log.read().split())[-150:]}")
        finally:
            child.kill()
            child.join()
