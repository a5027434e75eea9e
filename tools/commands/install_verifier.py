"""Download Paddle and ONNX Runtime into a cached environment, which `verify` uses when this Python lacks either."""

from __future__ import annotations

import argparse

from paddlemap.tools import console
from paddlemap.tools.commands import arguments

EXAMPLES = """\
examples:
  paddlemap install-verifier
  paddlemap install-verifier --python /usr/bin/python3.12"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--python",
        type=arguments.parse_nonempty,
        metavar="PATH",
        help="the Python 3.12 or 3.13 to build it on (default: one that uv finds or downloads)",
    )
    parser.add_argument("--reinstall", action="store_true", help="build it again even if it is current")


def run_command(args: argparse.Namespace) -> None:
    from paddlemap.verification.environment import install_verifier

    console.print_message(f"The verifier is ready: {install_verifier(args.python, args.reinstall)}", "green")
