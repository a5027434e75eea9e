"""Run Paddle and ONNX Runtime on the same inputs. On a mismatch, name the first operator that diverges, and exit 1."""

from __future__ import annotations

import argparse

import paddlemap
from paddlemap.api.options import VerifyOptions
from paddlemap.tools import console
from paddlemap.tools.commands import arguments
from paddlemap.tools.commands.report import show_verification

EXAMPLES = """\
examples:
  paddlemap verify ch_PP-OCRv4_det_infer det.onnx
  paddlemap verify picodet picodet.onnx --images photos/ --report report.html
  paddlemap verify ernie ernie.onnx --data batch.npz
  paddlemap verify det det.onnx --input-shape x=1,3,960,960 --python ~/paddle-env/bin/python"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=arguments.parse_nonempty, metavar="MODEL", help="the Paddle model, as `export` takes it"
    )
    parser.add_argument(
        "path",
        type=arguments.parse_nonempty,
        metavar="OUT.onnx",
        help="its export, from paddlemap or another converter",
    )
    arguments.add_options(parser, VerifyOptions)
    arguments.add_json_flag(parser)


def run_command(args: argparse.Namespace) -> int:
    if args.model.lower().endswith(".onnx") and not args.path.lower().endswith(".onnx"):
        args.usage_error("the Paddle model comes first, and the ONNX file second")
    with console.show_progress(args.path) as progress:
        verification = paddlemap.verify(
            args.model, args.path, progress=progress, **arguments.get_keywords(args, VerifyOptions)
        )
    (console.print_json if args.json else show_verification)(verification)
    return 0 if verification.passed else 1
