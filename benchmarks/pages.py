"""Pages of text through RapidOCR, end to end, with each set of exported PP-OCR models."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import process
import text_images
from bench import Bench, Row
from rapidocr import RapidOCR

CASES = {"Det": "ppocrv4_det.legacy", "Cls": "ppocr_cls.legacy", "Rec": "ppocrv4_rec.legacy"}
# The sizes at which RapidOCR runs the models on these pages.
SHAPES = {"Det": (1, 3, 1216, 896), "Cls": (6, 3, 48, 192), "Rec": (6, 3, 48, 640)}
PAGE_COUNT = 8
CHARACTER_COUNT = 6623


def run_benchmark(bench: Bench) -> Iterator[Row]:
    cases = {case.name: case for case in bench.list_cases()}
    if not cases.keys() >= set(CASES.values()):
        return
    with bench.create_temporary_directory() as temporary_directory:
        directory = Path(temporary_directory)
        # Texts are only compared with each other, so any distinct characters can stand for the dictionary.
        dictionary = directory / "characters.txt"
        dictionary.write_text("\n".join(chr(0x4E00 + index) for index in range(CHARACTER_COUNT)))
        models = {"paddle2onnx": {stage: bench.get_peer_export(cases[name])[0] for stage, name in CASES.items()}}
        for label in ("default export", "tuned", "tuned, rec in int8"):
            models[label] = dict(models.get("tuned", {}))
            for stage in ["Rec"] if models[label] else CASES:
                models[label][stage] = path = directory / f"{label} {stage}.onnx"
                command = _build_command(bench, label, stage, bench.unpack_program(cases[CASES[stage]]), path)
                if error := process.measure_command(command).error:
                    yield {"models": label, "error": error}
                    return
        yield from _read_pages(bench, models, dictionary)


def _build_command(bench: Bench, label: str, stage: str, program: Path, path: Path) -> process.Command:
    timing = ["--threads", "1", "--tune-timeout", str(3 * bench.options.tune_timeout)]
    if "int8" in label:
        samples = text_images.list_quantization_flags(bench, CASES[stage], min_agreement=0)
        return [bench.paddlemap, "quantize", program, "-o", path, *timing, *samples]
    np.savez(data_path := path.with_suffix(".npz"), x=np.random.default_rng(0).random(SHAPES[stage], np.float32))
    flags = ["--target", "onnxruntime", "--tune", *timing, "--data", str(data_path)]
    return bench.build_export_command("paddlemap", program, path, *(flags if label == "tuned" else []))


def _read_pages(bench: Bench, models: dict[str, dict[str, Path]], dictionary: Path) -> Iterator[Row]:
    settings = {
        "Global.log_level": "error",
        "Rec.rec_keys_path": str(dictionary),
        "EngineConfig.onnxruntime.intra_op_num_threads": 1,
    }
    readers = {
        label: RapidOCR(params=settings | {f"{stage}.model_path": str(path) for stage, path in paths.items()})
        for label, paths in models.items()
    }
    # The seed differs from that of the calibration images.
    pages = sorted(text_images.get_image_directory(bench, "pages", PAGE_COUNT, seed=1).iterdir())
    seconds, lines = Counter[str](), {label: Counter[tuple[Path, str]]() for label in readers}
    for reader in readers.values():
        reader(pages[0])
    for page in pages:
        for label, reader in readers.items():
            start = time.perf_counter()
            texts = reader(page).txts
            seconds[label] += time.perf_counter() - start
            lines[label].update((page, text) for text in texts)
    for label in readers:
        yield {
            "models": label,
            "seconds": seconds[label] / len(pages),
            "speedup": seconds["paddle2onnx"] / seconds[label],
            "identical_lines": (lines[label] & lines["paddle2onnx"]).total(),
            "lines": lines["paddle2onnx"].total(),
        }
