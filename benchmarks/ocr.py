"""`export-ocr` beside RapidOCR on paddle2onnx's exports: errors and speed on rendered pages, and growth with lines."""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import environments
import numpy as np
import ocr_pages
import onnxruntime
import process
from bench import Bench, Row
from pages import CASES
from rapidocr import RapidOCR

PAGE_COUNT, SEED = 30, "held out"
LINE_COUNTS = (125, 250, 500, 1000)
# The values of the preset ppocr-det, so that both read the same probability map with the same thresholds.
PEER_SETTINGS = {
    "Global.log_level": "error",
    "EngineConfig.onnxruntime.intra_op_num_threads": 1,
    "Det.limit_type": "max",
    "Det.limit_side_len": 960,
    "Det.mean": [0.485, 0.456, 0.406],
    "Det.std": [0.229, 0.224, 0.225],
    "Det.thresh": 0.3,
    "Det.box_thresh": 0.6,
    "Det.unclip_ratio": 1.5,
    "Det.use_dilation": False,
}
READ_TABLE = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
boxes, _, _ = onnxruntime.InferenceSession(sys.argv[1], options).run(None, {"image": numpy.load(sys.argv[2])})
sys.exit(0 if abs(len(boxes) / int(sys.argv[3]) - 1) < 0.02 else f"found {len(boxes)} lines")
"""

type Reader = Callable[[Any], tuple[Sequence[Any], Sequence[str]]]  # from an RGB image to its boxes and lines


def run_benchmark(bench: Bench) -> Iterator[Row]:
    cases = {case.name: case for case in bench.list_cases()}
    if not cases.keys() >= set(CASES.values()):
        return
    dictionary = environments.install_dictionary(bench.envs)
    programs = {stage: bench.unpack_program(cases[name]) for stage, name in CASES.items()}
    command = [bench.paddlemap, "export-ocr", programs["Det"], programs["Rec"], "--classifier", programs["Cls"]]
    with bench.create_temporary_directory() as directory:
        page_model, table_model = Path(directory, "pages.onnx"), Path(directory, "tables.onnx")
        for flags in (["-o", str(page_model)], ["-o", str(table_model), "--detector-side", "4000"]):
            if error := process.measure_command([*command, "--labels", dictionary, *flags]).error:
                yield {"pages": "export-ocr", "error": error}
                return
        peer_models = {stage: bench.get_peer_export(cases[name])[0] for stage, name in CASES.items()}
        readers = {
            "paddlemap": _load_reader(page_model),
            "RapidOCR": _load_peer(peer_models, dictionary, uses_arena=False),  # its default
            "RapidOCR with arena": _load_peer(peer_models, dictionary, uses_arena=True),
        }
        yield from _compare_readers(readers)
        yield from _measure_growth(table_model)


def _load_reader(path: Path) -> Reader:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)

    def read_page(image: Any) -> tuple[Sequence[Any], Sequence[str]]:
        boxes, _, text = session.run(None, {"image": image})
        return boxes, text.tobytes().decode().splitlines()

    return read_page


def _load_peer(models: dict[str, Path], dictionary: Path, uses_arena: bool) -> Reader:
    cv2.setNumThreads(1)
    paths = {f"{stage}.model_path": str(path) for stage, path in models.items()}
    settings = {"Rec.rec_keys_path": str(dictionary), "EngineConfig.onnxruntime.enable_cpu_mem_arena": uses_arena}
    engine = RapidOCR(params=PEER_SETTINGS | paths | settings)

    def read_page(image: Any) -> tuple[Sequence[Any], Sequence[str]]:
        result = engine(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
        return (result.boxes, result.txts) if getattr(result, "txts", None) else ([], [])

    return read_page


def _compare_readers(readers: dict[str, Reader]) -> Iterator[Row]:
    """The readers take turns on each page, and are timed in CPU seconds."""
    pages, totals = ocr_pages.draw_pages(PAGE_COUNT, SEED), dict[str, Counter[str]]()
    for read_page in readers.values():
        read_page(ocr_pages.draw_page("english", "warm-up").image)
    for page in pages:
        counts: Any = {"page_count": 1, "characters": sum(map(len, page.lines))}
        for name, read_page in readers.items():
            start = time.process_time()
            boxes, lines = read_page(page.image)
            counts[f"{name} seconds"] = time.process_time() - start
            counts[f"{name} errors"] = ocr_pages.count_errors(page, boxes, lines)
        for kind in (page.kind, "all"):
            totals.setdefault(kind, Counter()).update(counts)
    for kind in (*ocr_pages.PAGE_KINDS, "all"):
        yield {"pages": kind, **totals[kind]}


def _measure_growth(model: Path) -> Iterator[Row]:
    for line_count in LINE_COUNTS:
        np.save(image_path := model.with_suffix(".npy"), ocr_pages.draw_table(line_count).image)
        measurement = process.measure_command([sys.executable, "-c", READ_TABLE, model, image_path, str(line_count)])
        yield {"line_count": line_count, **measurement._asdict()}
