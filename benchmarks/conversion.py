"""Conversion as a whole process, with default options."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import process
from bench import Bench, Row, get_case_title
from environments import LEGACY_PEER, PIR_PEER

MAX_MIB = 250
# How many times faster than each peer; None: reported, with no target.
TARGETS: dict[str, dict[str, float | None]] = {
    "zoo/resnet50.pir": {PIR_PEER: 10, "p2o": None},
    "zoo/ppocr_v4_mobile_rec.pir": {PIR_PEER: 10, "p2o": None},
    "zoo/ernie_base.pir": {PIR_PEER: 30, "p2o": 2},
    "zoo/resnet50.legacy": {LEGACY_PEER: 4},
    "trained/ppocrv4_rec.legacy": {LEGACY_PEER: 4},
}


def run_benchmark(bench: Bench) -> Iterator[Row]:
    for case in bench.list_cases():
        if not (targets := TARGETS.get(get_case_title(case))):
            continue
        program = bench.unpack_program(case)
        with bench.create_temporary_directory() as temporary_directory:
            output_paths = {name: Path(temporary_directory, f"{name}.onnx") for name in ("paddlemap", *targets)}
            jobs = {
                name: (bench.build_export_command(name, program, output_path), output_path)
                for name, output_path in output_paths.items()
            }
            measurements = {
                name: measurement._replace(
                    error=measurement.error or bench.verify_model(case, output_paths[name])
                )._asdict()
                for name, measurement in process.measure_interleaved(dict(jobs), bench.options.repeats).items()
            }
        peers = {name: {**measurements[name], "target": target} for name, target in targets.items()}
        yield {"model": get_case_title(case), **measurements["paddlemap"], "max_mib": MAX_MIB, "peers": peers}
