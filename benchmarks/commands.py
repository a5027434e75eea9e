"""Every other way to call paddlemap, on a small and on a large model."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import process
import text_images
from bench import Bench, Row, get_case_title
from cases import Case
from engines import create_timing_feed

MODELS = ("trained/ppocr_cls.legacy", "zoo/ernie_base.pir")
TARGETS = ("onnxruntime", "openvino", "tensorrt", "rknn", "horizon-j6b", "ascend")
STATIC_TARGETS = ("rknn", "horizon-j6b")
DETECTORS = ("zoo/picodet_s.pir", "zoo/ppyoloe_plus_s.pir")
RECOGNIZER, IMAGE_COUNTS = "trained/ppocrv4_rec.legacy", (30, 300)
MAX_HELP_SECONDS = 0.1
FP16_TOLERANCE = 0.05  # the cases' own tolerances are for float32
API_CALL = "import sys, paddlemap; paddlemap.export(*sys.argv[1:])"


def run_benchmark(bench: Bench) -> Iterator[Row]:
    measurement = process.measure_interleaved({"": ([bench.paddlemap, "--help"], None)}, 5 * bench.options.repeats)[""]
    yield {"model": "", "command": "--help", **measurement._asdict(), "max_seconds": MAX_HELP_SECONDS}
    for case in bench.list_cases():
        if (title := get_case_title(case)) in (*MODELS, *DETECTORS, RECOGNIZER):
            with bench.create_temporary_directory() as temporary_directory:
                if title in MODELS:
                    yield from _measure_case(bench, case, Path(temporary_directory))
                for name, command in _list_long_commands(bench, case, Path(temporary_directory)):
                    yield {"model": title, "command": name, **process.measure_command(command)._asdict()}


def _list_long_commands(bench: Bench, case: Case, directory: Path) -> Iterator[tuple[str, process.Command]]:
    """These run once each, and check their own results or have outputs that differ from the case's."""
    title, program, output_path = get_case_title(case), bench.unpack_program(case), directory / "out.onnx"
    export = bench.build_export_command("paddlemap", program, output_path)
    shapes = [f"--input-shape={name}={','.join(map(str, x.shape))}" for name, x in create_timing_feed(case).items()]
    if title in DETECTORS:
        yield "export --static-nms", [*export, *shapes, "--static-nms"]
        yield "export --partition --target rknn", [*export, *shapes, "--partition", "--target", "rknn"]
    elif title in MODELS:
        yield "export --tune", [*export, *shapes, "--tune", "--target", "onnxruntime", "--threads", "1"]
    else:
        yield "export", export
        for count in IMAGE_COUNTS:
            images = ["--config", "ppocr-rec", "--images", text_images.get_image_directory(bench, "lines", count)]
            yield f"verify --images ({count})", [bench.paddlemap, "verify", program, output_path, *images]
            quantize = [bench.paddlemap, "quantize", program, "-o", directory / "int8.onnx"]
            yield f"quantize --images ({count})", [*quantize, *images, "--min-agreement=0.9", "--threads=1"]


def _measure_case(bench: Bench, case: Case, temporary_directory: Path) -> Iterator[Row]:
    program, default_export, output_path = (
        bench.unpack_program(case),
        temporary_directory / "plain.onnx",
        temporary_directory / "out.onnx",
    )
    inputs: Row = case.runs()[0].inputs
    np.savez(temporary_directory / "data.npz", **inputs)
    shapes = [f"--input-shape={name}={','.join(map(str, array.shape))}" for name, array in inputs.items()]

    def create_export_job(*flags: str) -> tuple[process.Command, Path]:
        return bench.build_export_command("paddlemap", program, output_path, *flags), output_path

    jobs: dict[str, tuple[process.Command, Path | None]] = {
        "export": (bench.build_export_command("paddlemap", program, default_export), default_export),
        "paddlemap.export()": ([sys.executable, "-c", API_CALL, program, output_path], output_path),
        "inspect": ([bench.paddlemap, "inspect", program], None),
        "verify": (
            [bench.paddlemap, "verify", program, default_export, "--data", temporary_directory / "data.npz"],
            None,
        ),
        "optimize": ([bench.paddlemap, "optimize", default_export, "-o", output_path], output_path),
        "export --fp16": create_export_job("--fp16", "--no-check"),
        **{
            f"export --target {t}": create_export_job(
                "--no-check", "--target", t, *(shapes if t in STATIC_TARGETS else [])
            )
            for t in TARGETS
        },
    }
    for name, (command, written_path) in jobs.items():
        measurement = process.measure_interleaved({name: (command, written_path)}, bench.options.repeats)[name]
        if written_path and not measurement.error:
            reference_case = _extract_first_run(
                case, temporary_directory, FP16_TOLERANCE if "--fp16" in command else None
            )
            measurement = measurement._replace(error=bench.verify_model(reference_case, written_path))
        yield {"model": get_case_title(case), "command": name, **measurement._asdict()}


def _extract_first_run(case: Case, directory: Path, tolerance: float | None) -> Case:
    """Return a copy of the case with only its first run, since an export with static shapes accepts no other."""
    with np.load(case.folder / "io.npz") as arrays:
        np.savez(
            directory / "io.npz", **{key: arrays[key] for key in arrays.files if key.startswith(("in0/", "out0/"))}
        )
    (directory / "case.json").write_text(json.dumps({**case.meta, **({"tolerance": tolerance} if tolerance else {})}))
    return Case(directory)
