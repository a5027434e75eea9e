"""Convert Paddle models to ONNX. With no --opset, the export uses 17, or the lowest higher one that the model needs."""

from __future__ import annotations

import argparse
import gc
import itertools
import os
import time
from pathlib import Path

import paddlemap
from paddlemap.api.options import ExportOptions
from paddlemap.core.errors import InvalidOptionError
from paddlemap.tools import console
from paddlemap.tools.commands import arguments
from paddlemap.tools.commands.report import show_passes, show_summary

EXAMPLES = """\
examples:
  paddlemap export ch_PP-OCRv4_det_infer -o det.onnx --verify
  paddlemap export rec -o rec.onnx --preprocess --postprocess --verify --images lines/
  paddlemap export det.tar rec.tar cls.tar -o models/
  paddlemap export det --input-shape x=1,3,640,640 --target rknn"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        type=arguments.parse_nonempty,
        metavar="MODEL",
        help="a program file, a path prefix, a directory, a .tar or a .zip",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=arguments.parse_output_path,
        metavar="OUT",
        help="the ONNX file, or a directory for NAME.onnx (default: this directory)",
    )
    arguments.add_json_flag(parser)
    arguments.add_options(parser, ExportOptions)


def run_command(args: argparse.Namespace) -> int:
    if args.list_passes:
        return show_passes(paddlemap.export(None, **arguments.get_keywords(args, ExportOptions)), args.json)
    if not args.models:
        args.usage_error("the following arguments are required: MODEL")
    is_batch, output = len(args.models) > 1, args.output
    is_directory = output is None or output.endswith(("/", os.sep)) or os.path.isdir(output)
    if is_batch and not is_directory and (output.lower().endswith(".onnx") or os.path.exists(output)):
        args.usage_error("with several models, -o must be a directory")
    if is_batch and output is None and args.models[-1].lower().endswith(".onnx"):
        args.usage_error(f"to write {args.models[-1]}, put -o before it")
    if is_batch and args.params:
        args.usage_error("--params belongs to one model")
    if is_batch and (args.labels or args.report):
        args.usage_error("--labels and --report belong to one model")
    reports, used_names = list[dict[str, object]](), set[str]()
    for model in args.models:
        if reports:
            gc.collect()  # the command runs without the collector
        try:
            path = (
                Path(output or "", _allocate_file_name(model, args.params, used_names))
                if is_directory or is_batch
                else output
            )
            reports.append({"model": model, **_export_model(model, path, args)})
        except InvalidOptionError:
            raise
        except paddlemap.PaddlemapError as error:
            reports.append({"model": model, "error": str(error)})
            console.print_error(f"{model}: {error}" if is_batch else error)
    failure_count = sum("error" in report for report in reports)
    if args.json:
        console.print_json(reports if is_batch else reports[0])
    elif is_batch:
        console.print_message(
            f"Exported {len(reports) - failure_count} of {len(reports)} models.", "red" if failure_count else "green"
        )
    return 1 if failure_count else 0


def _allocate_file_name(model: str, params: str | None, used_names: set[str]) -> str:
    """Return NAME.onnx, or NAME-2.onnx for a second model of that name. Some file systems are case-insensitive."""
    from paddlemap.core.readers.paddle.locate import get_model_name

    stem = get_model_name(model, params)
    names = (f"{stem}-{number}.onnx" if number > 1 else f"{stem}.onnx" for number in itertools.count(1))
    name = next(name for name in names if name.casefold() not in used_names)
    used_names.add(name.casefold())
    return name


def _export_model(model: str, path: str | Path, args: argparse.Namespace) -> dict[str, object]:
    start_time = time.perf_counter()
    with console.show_progress(model) as progress:
        summary = paddlemap.export(model, path, progress=progress, **arguments.get_keywords(args, ExportOptions))
    if not args.json:
        show_summary(summary, time.perf_counter() - start_time)
    return summary._asdict()
