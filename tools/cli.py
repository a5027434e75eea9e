"""The `paddlemap` command. Exit status: 0 on success, 1 for an invalid model or file, 2 for a usage error."""

from __future__ import annotations

import argparse
import atexit
import gc
import importlib
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from paddlemap import PaddlemapError, __version__
from paddlemap.core.errors import InvalidOptionError
from paddlemap.tools import console

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

COMMANDS = {
    "export": "convert Paddle models to ONNX",
    "export-ocr": "convert an OCR pipeline to one ONNX file: a page in, its text out",
    "optimize": "simplify, edit or retarget an ONNX file",
    "quantize": "convert a model to int8, where that is accurate and faster",
    "verify": "compare an export with Paddle, and find the first divergence",
    "install-verifier": "download Paddle and ONNX Runtime for verify",
    "inspect": "summarize a Paddle or ONNX model",
    "ops": "list the operators that convert",
    "new-mapper": "generate a plugin template for an operator",
    "measure-target": "measure what a target's toolchain computes correctly",
    "op-info": "check, build or generate Ascend op-info files",
}
EXAMPLES = """\
examples:
  paddlemap inspect ch_PP-OCRv4_det_infer
  paddlemap export ch_PP-OCRv4_det_infer -o det.onnx --verify
  paddlemap export --help

paddle2onnx's flags work too:
  paddlemap --model_dir ch_PP-OCRv4_det_infer --save_file det.onnx"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise _UsageError(self, message)


class _UsageError(Exception):
    """Holds the parser whose usage to show, and the message."""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] == ["--json"]:
        arguments.append(arguments.pop(0))
    if arguments and arguments[0].startswith("-") and arguments[0] not in ("-h", "--help", "--version", "--json"):
        return run_drop_in(arguments, "paddlemap")
    if arguments and arguments[0] in COMMANDS:  # building the other commands' parsers would cost a few milliseconds
        parser = _Parser(prog=f"paddlemap {arguments[0]}")
        _configure_parser(parser, arguments[0])
        return execute_command(parser, arguments[1:])
    parser = _Parser(
        prog="paddlemap",
        description="Export PaddlePaddle models to ONNX. Unsupported operators are reported by name.",
        epilog=EXAMPLES,
    )
    parser.add_argument("--version", action="version", version=f"paddlemap {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, description in COMMANDS.items():
        commands.add_parser(name, help=description)
    return execute_command(parser, arguments)


def run_drop_in(arguments: Sequence[str], program: str) -> int:
    """Run the command with paddle2onnx's flags."""
    parser = _Parser(prog=program)
    _configure_parser(parser, "drop-in")
    return execute_command(parser, arguments)


def _configure_parser(parser: argparse.ArgumentParser, command: str) -> None:
    module = importlib.import_module(f"paddlemap.tools.commands.{command.replace('-', '_')}")
    parser.description, parser.epilog = module.__doc__, module.EXAMPLES
    parser.set_defaults(run=module.run_command, usage_error=parser.error)
    module.add_arguments(parser)


def execute_command(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    """Call the parser's default for `run`, and convert errors to a message and an exit status."""
    try:
        args = parser.parse_args(arguments)
        return args.run(args) or 0
    except _UsageError as error:
        failed_parser, message = error.args
        failed_parser.print_usage(sys.stderr)
        status = 2
    except InvalidOptionError as error:
        message, status = str(error), 2
    except PaddlemapError as error:
        message, status = str(error), 1
    except KeyboardInterrupt:
        message, status = "Interrupted. Existing files are unchanged.", 130
    console.print_error(message)
    if "--json" in arguments:
        console.print_json({"error": message})
    return status


def start(run: Callable[[], int] = main) -> None:
    """Run `main` as the process entry point, with process-wide settings that a library must not change."""
    gc.disable()  # an export frees almost nothing before it exits, and collection would take a fifth of its time
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start a thread for each core as it loads
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it reports to Microsoft, and leaves temporary files
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A stream that the caller closed is None.
    sys.stdout, sys.stderr = (stream or open(os.devnull, "w") for stream in (sys.stdout, sys.stderr))  # noqa: SIM115
    try:
        status = run()
    except BrokenPipeError:  # as in `paddlemap ops | head`
        status = 141
    except console.OutputWriteError as error:
        console.print_error(error)
        status = 1
    with suppress(OSError):  # for what a plugin printed
        sys.stdout.flush()
    # Finalizing numpy and onnx would add a tenth to the time of a small export.
    atexit._run_exitfuncs()
    os._exit(status)
