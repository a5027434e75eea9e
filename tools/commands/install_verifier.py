"""Download Paddle and ONNX Runtime into a cached environment, which `verify` uses when this Python lacks either.

With --runtime it also gets a toolchain, on which exports for that target are then checked.
"""

from __future__ import annotations

import argparse

from paddlemap.core.targets import RUNTIME_NAMES
from paddlemap.tools import console
from paddlemap.tools.commands import arguments

EXAMPLES = """\
examples:
  paddlemap install-verifier
  paddlemap install-verifier --runtime openvino --runtime mnn
  paddlemap install-verifier --python /usr/bin/python3.12"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--python",
        type=arguments.parse_nonempty,
        metavar="PATH",
        help="the Python 3.12 or 3.13 to build it on (default: one that uv finds or downloads)",
    )
    parser.add_argument("--reinstall", action="store_true", help="build it again even if it is current")
    parser.add_argument(
        "--runtime",
        action="append",
        default=[],
        type=str.lower,
        choices=RUNTIME_NAMES,
        metavar="NAME",
        help=f"also install one of {', '.join(RUNTIME_NAMES)}; repeatable",
    )


def run_command(args: argparse.Namespace) -> None:
    from paddlemap.verification.environment import install_verifier

    interpreter = install_verifier(args.python, args.reinstall, args.runtime)
    console.print_message(f"The verifier is ready: {interpreter}", "green")
