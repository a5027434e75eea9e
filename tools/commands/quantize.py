"""Convert a Paddle model or an ONNX file to int8. Layers stay in float32 where accuracy or speed needs it."""

from __future__ import annotations

import argparse
import time

import paddlemap
from paddlemap.api.options import QuantizeOptions
from paddlemap.tools import console
from paddlemap.tools.commands import arguments
from paddlemap.tools.commands.report import show_passes, show_summary

EXAMPLES = """\
examples:
  paddlemap quantize PP-OCRv4_mobile_rec -o rec_int8.onnx --images lines/ --min-agreement 0.995
  paddlemap quantize resnet50.onnx -o resnet50_int8.onnx --data samples.npz --target tensorrt
  paddlemap quantize ernie -o ernie_int8.onnx --dynamic --data sentences.npz"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", type=arguments.parse_nonempty, metavar="MODEL", help="a Paddle model or an ONNX file"
    )
    parser.add_argument(
        "-o", "--output", type=arguments.parse_output_path, metavar="OUT.onnx", help="the file to write"
    )
    arguments.add_json_flag(parser)
    arguments.add_options(parser, QuantizeOptions)


def run_command(args: argparse.Namespace) -> int:
    keywords = arguments.get_keywords(args, QuantizeOptions)
    if args.list_passes:
        return show_passes(paddlemap.quantize(None, **keywords), args.json)
    if args.model is None or args.output is None:
        args.usage_error("the following arguments are required: MODEL, -o/--output")
    start_time = time.perf_counter()
    with console.show_progress(args.model) as progress:
        summary = paddlemap.quantize(args.model, args.output, progress=progress, **keywords)
    if args.json:
        console.print_json({"model": args.model, **summary._asdict()})
    else:
        show_summary(summary, time.perf_counter() - start_time)
    return 0
