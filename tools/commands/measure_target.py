"""Measure which nodes a target's toolchain computes correctly, and write the table that `capabilities` names.

Without models it runs ONNX's own test of each operator. An existing table keeps the signatures that are not measured.
"""

from __future__ import annotations

import argparse
from collections import Counter
from pathlib import Path

from paddlemap.api.options import MeasureTargetOptions
from paddlemap.tools import console
from paddlemap.tools.commands import arguments

EXAMPLES = """\
examples:
  paddlemap measure-target --plugin acme.py --target acme -o acme.json
  paddlemap measure-target det rec.onnx --plugin acme.py --target acme -o acme.json"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="*", type=arguments.parse_nonempty, metavar="MODEL", help="a Paddle model or an ONNX file"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=arguments.parse_output_path,
        metavar="TABLE.json",
        required=True,
        help="the file to write",
    )
    arguments.add_options(parser, MeasureTargetOptions)


def run_command(args: argparse.Namespace) -> None:
    from paddlemap.api.capabilities import measure_target

    with console.show_progress(args.target or "") as progress:
        options = MeasureTargetOptions(progress=progress, **arguments.get_keywords(args, MeasureTargetOptions))
        meter = measure_target(args.models, Path(args.output), options)
    counts = Counter(status for statuses in meter.statuses.values() for status in statuses.values())
    console.print_message(
        f"Wrote {args.output}. Of {counts.total()} signatures of {len(meter.statuses)} operators, {counts['works']} "
        f"work, {counts['fails']} fail and {counts['wrong']} are computed incorrectly.",
        "green",
    )
    for description in meter.unexplained_failures:
        console.print_message(f"A model fails although each of its nodes works alone: {description}", "yellow")
