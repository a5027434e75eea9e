"""Shared by all sections: the models, each converter's command line, and the cache of the peers' exports."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import process
from cases import Case, find_cases
from environments import LEGACY_PEER, PIR_PEER

Row = dict[str, Any]
PEER_OPSET = "17"


def get_case_title(case: Case) -> str:
    return f"{case.folder.parent.name}/{case.name}"


def select_peer(program: Path) -> str:
    return PIR_PEER if program.suffix == ".json" else LEGACY_PEER


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.envs: Path = options.envs
        self.paddlemap = self.envs / "paddlemap/bin/paddlemap"

    def is_selected(self, name: str) -> bool:
        return any(text in name for text in self.options.k or [""])

    def list_cases(self) -> list[Case]:
        suites = [self.options.conformance.resolve() / suite for suite in ("trained", "zoo")]
        return [case for case in find_cases(suites) if self.is_selected(get_case_title(case))]

    def create_temporary_directory(self) -> tempfile.TemporaryDirectory[str]:
        """Create it on the cache's disk, since the system's temporary directory may be in memory."""
        return tempfile.TemporaryDirectory(prefix="scratch-", dir=self.envs)

    def unpack_program(self, case: Case) -> Path:
        """Return the path of the case's program, which is unpacked on first use."""
        directory = self.envs / "models" / get_case_title(case)
        if not (directory / case.program.name).exists():  # written last
            case.unpack(directory)
        return directory / case.program.name

    def build_export_command(self, converter: str, program: Path, output_path: Path, *flags: str) -> process.Command:
        if converter == "paddlemap":
            if not self.options.stand_in:
                return [self.paddlemap, "export", program, "-o", output_path, *flags]
            converter = select_peer(program)
        bin_directory, params = self.envs / converter / "bin", program.with_suffix(".pdiparams")
        if converter == "p2o":
            return [bin_directory / "p2o", program, params, output_path, "--opset", PEER_OPSET]
        files: process.Command = ["--model_dir", program.parent, "--model_filename", program.name]
        weights = ["--params_filename", params.name] if params.exists() else []
        return [
            bin_directory / "paddle2onnx",
            *files,
            *weights,
            "--save_file",
            output_path,
            "--opset_version",
            PEER_OPSET,
        ]

    def run_in_engine(self, case: Case, models: dict[str, Path], engine: str, threads: int, seconds: float) -> Row:
        """Run `engines.compare_models` in a subprocess, since a runtime can abort."""
        paths = {name: str(path) for name, path in models.items()}
        job = {
            "case_directory": str(case.folder),
            "models": paths,
            "engine": engine,
            "thread_count": threads,
            "seconds": seconds,
        }
        script = str(Path(__file__).with_name("engines.py"))
        command = [sys.executable, script, self.options.conformance, json.dumps(job)]
        try:
            completed = subprocess.run(
                command, capture_output=True, text=True, timeout=process.TIMEOUT_SECONDS + seconds
            )
        except subprocess.TimeoutExpired:
            return {name: {"error": f"{engine} timed out"} for name in models}
        if completed.returncode:
            return {
                name: {"error": f"{engine} crashed: {process.truncate_message(completed.stderr)}"} for name in models
            }
        result: Row = json.loads(completed.stdout.splitlines()[-1])
        return result

    def verify_model(self, case: Case, model: Path) -> str | None:
        """Return an error message if the model's outputs on ONNX Runtime differ from Paddle's."""
        error: str | None = self.run_in_engine(case, {"model": model}, "onnxruntime", 1, 0)["model"]["error"]
        return error

    def get_peer_export(self, case: Case) -> tuple[Path, str | None]:
        """Return paddle2onnx's export of a case and its error message. Both are cached between runs."""
        directory = self.envs / "exports" / select_peer(case.program) / get_case_title(case)
        model, status_path = directory / "model.onnx", directory / "status.json"
        if not status_path.exists():
            directory.mkdir(parents=True, exist_ok=True)
            measurement = process.measure_command(
                self.build_export_command(select_peer(case.program), self.unpack_program(case), model)
            )
            status_path.write_text(json.dumps({"error": measurement.error or self.verify_model(case, model)}))
        return model, json.loads(status_path.read_text())["error"]
