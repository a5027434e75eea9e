"""How fast the exported models run, beside paddle2onnx's export of the same model and the alternatives to it."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import process
import text_images
from bench import Bench, Row, get_case_title
from cases import Case
from engines import create_timing_feed

# The few trained models have targets of their own, so they get more time, and every engine.
TRAINED_BUDGET_FACTOR = 4
OWN_EXPORTS = ("default", "target", "tuned", "int8")  # not guarded_int8, which the accuracy guard may refuse
MIN_AGREEMENT = 0.995


def run_benchmark(bench: Bench) -> Iterator[Row]:
    measured_architectures = set()
    for case in sorted(bench.list_cases(), key=lambda case: ("zoo" in case.folder.parts, "legacy" in case.name)):
        architecture = case.name.partition(".")[0].removesuffix("_p30")
        if architecture in measured_architectures:  # the formats of one model export to the same graph
            continue
        peer, peer_error = bench.get_peer_export(case)
        print(get_case_title(case), "is left out: paddle2onnx fails" if peer_error else "", file=sys.stderr, flush=True)
        if not peer_error:
            measured_architectures.add(architecture)
            with bench.create_temporary_directory() as temporary_directory:
                yield from _CaseBenchmark(bench, case, peer, Path(temporary_directory)).measure_settings()


def _read_tuning_choices(path: Path) -> str | None:
    return next((entry.value for entry in onnx.load(path).metadata_props if entry.key == "paddlemap.tuning"), None)


class _CaseBenchmark:
    def __init__(self, bench: Bench, case: Case, peer: Path, directory: Path) -> None:
        self.bench, self.case, self.peer, self.directory = bench, case, peer, directory
        self.program = bench.unpack_program(case)
        self.is_trained = get_case_title(case).startswith("trained/")
        self.budget_factor = TRAINED_BUDGET_FACTOR if self.is_trained else 1
        feed = create_timing_feed(case)
        self.data_path = directory / "data.npz"
        np.savez(self.data_path, **feed)
        # Token ids have no range to calibrate, so transformers are quantized dynamically, by both quantizers.
        self.is_dynamic = not any(array.dtype.kind == "f" for array in feed.values())

    def _list_commands(self, engine: str) -> dict[str, process.Command]:
        bench, target = self.bench, ("--target", engine)
        timing = ("--threads", "1", "--tune-timeout", str(bench.options.tune_timeout * self.budget_factor))
        flags = {"default": (), "target": target}
        if engine == "onnxruntime" or self.is_trained:
            flags["tuned"] = (*target, "--tune", *timing, "--data", str(self.data_path))
        commands = {
            name: bench.build_export_command("paddlemap", self.program, self.directory / f"{name}.onnx", *arguments)
            for name, arguments in flags.items()
        }
        if engine == "onnxruntime":
            # Without the accuracy guard, like ONNX Runtime's quantizer. Seeded weights have no accuracy to keep.
            samples = {"int8": [*("--data", self.data_path) * 3, "--min-agreement=0", *["--dynamic"] * self.is_dynamic]}
            if self.is_trained:
                samples["guarded_int8"] = text_images.list_quantization_flags(bench, self.case.name, MIN_AGREEMENT)
            for name, arguments in samples.items():
                output_path = self.directory / f"{name}.onnx"
                commands[name] = [bench.paddlemap, "quantize", self.program, "-o", output_path, *timing, *arguments]
        return {name: command for name, command in commands.items() if name in bench.options.exports}

    def _create_alternative(self, name: str) -> tuple[Path, str | None]:
        """Return paddle2onnx's export after another tool, and the error message. Both are cached between runs."""
        model, status_path = self.peer.with_name(f"{name}.onnx"), self.peer.with_name(f"{name}.json")
        if not status_path.exists():
            tool = "dynamic" if name == "peer_int8" and self.is_dynamic else name
            script = Path(__file__).with_name("alternatives.py")
            measurement = process.measure_command([sys.executable, script, tool, self.peer, model, self.data_path])
            status_path.write_text(json.dumps({"error": measurement.error}))
        return model, json.loads(status_path.read_text())["error"]

    def measure_settings(self) -> Iterator[Row]:
        """Yield one row for each engine and thread count."""
        options = self.bench.options
        for engine in options.engines:
            files = {
                name: (self.directory / f"{name}.onnx", process.measure_command(command).error)
                for name, command in self._list_commands(engine).items()
            }
            if engine == "onnxruntime":
                names = [name for name in ("peer_slim", "peer_int8") if name in options.exports]
                files |= {name: self._create_alternative(name) for name in names}
            models = {"peer": self.peer} | {name: path for name, (path, error) in files.items() if not error}
            failures = {name: {"error": error} for name, (_, error) in files.items() if error}
            choices = _read_tuning_choices(models["tuned"]) if "tuned" in models else None
            if engine == "onnxruntime" and "paddle" in options.exports:
                models["paddle"] = self.program
            seconds = options.budget * self.budget_factor / len(options.engines) / len(options.threads)
            for thread_count in options.threads:
                # Every setting of every zoo model would take hours.
                is_targeted = (engine, thread_count) == ("onnxruntime", 1)
                names = [name for name in models if is_targeted or self.is_trained or name in ("peer", *OWN_EXPORTS)]
                selected = {name: models[name] for name in names}
                exports = self.bench.run_in_engine(self.case, selected, engine, thread_count, seconds) | failures
                # Only ONNX Runtime errors count: another engine may lack an operator, or compute it less exactly.
                checked = [name for name in OWN_EXPORTS if name in (exports if engine == "onnxruntime" else failures)]
                error = next(filter(None, (exports[name]["error"] for name in checked)), None)
                setting = {"model": get_case_title(self.case), "engine": engine, "threads": thread_count}
                yield {**setting, "exports": exports, "tuning": choices, "error": error}
