"""Export recorded models for each target, and compare what the files compute with what Paddle did.

    python scripts/check_targets.py ../shared/conformance/zoo
    python scripts/check_targets.py ../shared/conformance/zoo --target openvino --runtime openvino

Where a target needs static shapes, they are those of the case's first run. A refused model is retried with the outputs
that the error suggests. Exits with 1 if a file is wrong or does not run; a refusal is not a failure.
"""

from __future__ import annotations

import argparse
import hashlib
import importlib
import re
import shlex
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import paddlemap
from paddlemap.core.targets.registry import get_target
from paddlemap.core.targets.target import REJECTED
from paddlemap.core.tensors.dtypes import Array
from paddlemap.runtimes.onnx_runtime import create_session

Model = Callable[[dict[str, Array]], list[Array]]
TARGETS = ("openvino", "tensorrt", "rknn", "horizon-j6b", "ascend")


def load_in_onnxruntime(path: Path) -> Model:

    # ONNX Runtime's integer kernels only approximate the file
    session = create_session(path, thread_count=1, config={"session.disable_quant_qdq": "1"})
    return lambda feed: session.run(None, {port.name: feed[port.name] for port in session.get_inputs()})


def load_in_openvino(path: Path) -> Model:
    import openvino

    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1})

    def run_model(feed: dict[str, Array]) -> list[Array]:
        results = model({name: feed[name] for port in model.inputs for name in port.names & feed.keys()})
        return [np.array(results[port]) for port in model.outputs]

    return run_model


RUNTIMES = {"onnxruntime": load_in_onnxruntime, "openvino": load_in_openvino}


class Checker:
    def __init__(self, cases: Any, load: Callable[[Path], Model]) -> None:
        self.cases, self.load = cases, load
        self.results_by_digest: dict[str, tuple[str, str]] = {}  # by the file's digest

    def check_case(self, case: Any, program: Path, target: str) -> tuple[str, str]:
        runs, path = case.runs(), program.with_name("out.onnx")
        options: dict[str, Any] = {"target": target}
        if (limit := get_target(target).dynamic_shapes) and limit.status == REJECTED:
            shapes = options["input_shape"] = {name: x.shape for name, x in runs[0].inputs.items()}
            runs = [run for run in runs if {name: x.shape for name, x in run.inputs.items()} == shapes]
        try:
            paddlemap.export(program, path, **options)
        except paddlemap.PaddlemapError as error:
            return "refused", _extract_reason(error) + _try_suggested_outputs(program, path, options, str(error))
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        if digest not in self.results_by_digest:
            self.results_by_digest[digest] = self._compare_outputs(path, runs, case.meta)
        return self.results_by_digest[digest]

    def _compare_outputs(self, path: Path, runs: list[Any], meta: dict[str, Any]) -> tuple[str, str]:
        try:
            model = self.load(path)
            results = [model(run.inputs) for run in runs]
        except Exception as error:  # each runtime has exceptions of its own
            return "FAILS", " ".join(str(error).split())[-400:]
        differences = (self.cases.difference(run.outputs, actual, meta) for run, actual in zip(runs, results))
        return next((("WRONG", reason) for reason in differences if reason), ("ok", ""))


def _extract_reason(error: Exception) -> str:
    return ", ".join(dict.fromkeys(re.findall(r"^  (\w+): ", str(error), re.M))) or " ".join(str(error).split())


def _try_suggested_outputs(program: Path, path: Path, options: dict[str, Any], error_message: str) -> str:
    suggestion_match = re.search(r"--outputs (.+) and compute", error_message)
    if suggestion_match is None:
        return ""
    (outputs,) = shlex.split(suggestion_match[1])
    try:
        paddlemap.export(program, path, outputs=outputs.split(","), **options)
    except paddlemap.PaddlemapError as error:
        return f"; THE SUGGESTED OUTPUTS ARE REFUSED TOO: {_extract_reason(error)}"
    return f"; exports with {outputs.count(',') + 1} suggested outputs"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", type=Path, help="a directory of cases, beside the cases.py that reads them")
    parser.add_argument("-k", default="", help="only cases whose name matches this regular expression")
    parser.add_argument("--target", action="append", choices=TARGETS)
    parser.add_argument("--runtime", choices=RUNTIMES, default="onnxruntime")
    args = parser.parse_args()
    sys.path.insert(0, str(args.suite.resolve().parent))
    cases = importlib.import_module("cases")
    checker = Checker(cases, RUNTIMES[args.runtime])
    counts = {target: Counter[str]() for target in args.target or TARGETS}
    for case in cases.find_cases([args.suite]):
        if re.search(args.k, case.name):
            with tempfile.TemporaryDirectory() as temporary_directory:
                program = case.unpack(Path(temporary_directory))
                for target, count in counts.items():
                    status, reason = checker.check_case(case, program, target)
                    count[status] += 1
                    print(f"{status:8}{target:12}{case.name} {reason}", flush=True)
    for target, count in counts.items():
        print(f"{target}:", ", ".join(f"{number} {status}" for status, number in sorted(count.items())))
    return int(any(count["WRONG"] or count["FAILS"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
