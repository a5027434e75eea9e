"""Models with many operators or large weights: time must grow linearly, and memory must not grow with the weights."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import process
from bench import Bench, Row
from cases import Case
from synthetic import write_network

MAX_GROWTH, MAX_MIB = 12, 400


def run_benchmark(bench: Bench) -> Iterator[Row]:
    if bench.is_selected("scale/operators"):
        short_row, long_row = _export_networks(bench, {"5,000 operators": (1_000, 8), "50,000 operators": (10_000, 8)})
        yield short_row
        yield (
            long_row
            if short_row["error"]
            else {**long_row, "growth": long_row["seconds"] / short_row["seconds"], "max": MAX_GROWTH}
        )
    if bench.is_selected("scale/weights"):
        (large_weights_row,) = _export_networks(bench, {"2.5 GB of weights": (38, 4096)})
        yield {**large_weights_row, "max_mib": MAX_MIB}


def _export_networks(bench: Bench, networks: dict[str, tuple[int, int]]) -> list[Row]:
    """Export networks of (layers, width) in turn, and check each on ONNX Runtime against numpy."""
    with bench.create_temporary_directory() as temporary_directory:
        programs = {
            name: write_network(Path(temporary_directory, str(size[0])), *size) for name, size in networks.items()
        }
        output_paths = {name: program.with_suffix(".onnx") for name, program in programs.items()}
        jobs = {
            name: (bench.build_export_command("paddlemap", programs[name], output_path), output_path)
            for name, output_path in output_paths.items()
        }
        return [
            {
                "model": name,
                **measurement._asdict(),
                "error": measurement.error or bench.verify_model(Case(output_paths[name].parent), output_paths[name]),
            }
            for name, measurement in process.measure_interleaved(dict(jobs), bench.options.repeats).items()
        ]
