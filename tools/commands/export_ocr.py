"""Convert a text detector and a recognizer to one ONNX file that takes a page and returns its lines as UTF-8."""

from __future__ import annotations

import argparse
import time

import paddlemap
from paddlemap.api.options import ExportOcrOptions
from paddlemap.tools import console
from paddlemap.tools.commands import arguments
from paddlemap.tools.commands.report import show_summary

EXAMPLES = """\
examples:
  paddlemap export-ocr PP-OCRv5_mobile_det_infer.tar PP-OCRv5_mobile_rec_infer.tar -o ocr.onnx
  paddlemap export-ocr det.tar rec.tar --classifier cls.tar --labels ppocr_keys_v1.txt --verify --images pages/"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for role in ("detector", "recognizer"):
        parser.add_argument(
            role, type=arguments.parse_nonempty, metavar=role.upper(), help=f"the text {role}, as `export` takes it"
        )
    parser.add_argument(
        "-o",
        "--output",
        type=arguments.parse_output_path,
        default="ocr.onnx",
        metavar="OUT",
        help="the ONNX file (default: ocr.onnx)",
    )
    arguments.add_json_flag(parser)
    arguments.add_options(parser, ExportOcrOptions)


def run_command(args: argparse.Namespace) -> None:
    start_time, keywords = time.perf_counter(), arguments.get_keywords(args, ExportOcrOptions)
    with console.show_progress(args.output) as progress:
        summary = paddlemap.export_ocr(args.detector, args.recognizer, args.output, progress=progress, **keywords)
    if args.json:
        console.print_json(summary)
    else:
        show_summary(summary, time.perf_counter() - start_time)
