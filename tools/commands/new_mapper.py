"""Write a plugin for one operator, with its real inputs and attributes, and a test for it."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from paddlemap.tools import console
from paddlemap.tools.commands import arguments

EXAMPLES = """\
examples:
  paddlemap new-mapper scaled_tanh --from my_model -o plugins/
  paddlemap new-mapper svd"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "op", type=arguments.parse_nonempty, metavar="OP", help="the operator's name, as the export error prints it"
    )
    parser.add_argument(
        "--from",
        dest="model",
        type=arguments.parse_nonempty,
        metavar="MODEL",
        help="a model that contains the operator",
    )
    parser.add_argument("-o", "--output", type=Path, default=Path(), metavar="DIR", help="the directory to write to")


def run_command(args: argparse.Namespace) -> None:
    from paddlemap.tools.scaffold import write_scaffold

    mapper_path, test_path = write_scaffold(args.op, args.model, args.output)
    console.print_message(f"Wrote {mapper_path} and {test_path}", "green")
    test_command, plugin_flag = shlex.join(["pytest", str(test_path)]), shlex.join(["--plugin", str(mapper_path)])
    console.print_message(
        f"Fill in the mapper and the test's inputs or formula, run `{test_command}`, then export with `{plugin_flag}`."
    )
