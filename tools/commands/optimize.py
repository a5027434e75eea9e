"""Simplify, edit or retarget an ONNX file from any converter. Unknown operators are preserved."""

from __future__ import annotations

import argparse
import time

import paddlemap
from paddlemap.api.options import OptimizeOptions
from paddlemap.tools import console
from paddlemap.tools.commands import arguments
from paddlemap.tools.commands.report import show_passes, show_summary

EXAMPLES = """\
examples:
  paddlemap optimize det.onnx -o det_fixed.onnx --input-shape x=1,3,640,640
  paddlemap optimize detr.onnx -o detr_j6b.onnx --target horizon-j6b
  paddlemap optimize rec.onnx -o rec_half.onnx --fp16"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        type=arguments.parse_nonempty,
        metavar="IN.onnx",
        help="the ONNX file, which is not modified",
    )
    parser.add_argument(
        "-o", "--output", type=arguments.parse_output_path, metavar="OUT.onnx", help="the file to write"
    )
    arguments.add_json_flag(parser)
    arguments.add_options(parser, OptimizeOptions)


def run_command(args: argparse.Namespace) -> int:
    keywords = arguments.get_keywords(args, OptimizeOptions)
    if args.list_passes:
        return show_passes(paddlemap.optimize(None, **keywords), args.json)
    if args.model is None or args.output is None:
        args.usage_error("the following arguments are required: IN.onnx, -o/--output")
    start_time = time.perf_counter()
    with console.show_progress(args.model) as progress:
        summary = paddlemap.optimize(args.model, args.output, progress=progress, **keywords)
    if args.json:
        console.print_json({"model": args.model, **summary._asdict()})
    else:
        show_summary(summary, time.perf_counter() - start_time)
    return 0
