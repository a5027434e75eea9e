"""Check Ascend AI CPU op-info files, build CANN's JSON from them, or generate one for a plugin."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from paddlemap.core.errors import PaddlemapError
from paddlemap.options.groups import PluginOptions
from paddlemap.tools import console
from paddlemap.tools.commands import arguments

EXAMPLES = """\
examples:
  paddlemap op-info check kernels/*.ini
  paddlemap op-info build kernels/*.ini -o cust_aicpu_kernel.json
  paddlemap op-info generate --plugin my_ops.py -o my_ops.ini"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    check_parser = actions.add_parser("check", help="list errors and warnings, with file and line")
    build_parser = actions.add_parser("build", help="write cust_aicpu_kernel.json")
    generate_parser = actions.add_parser("generate", help="write the .ini for a plugin's auto-mapped operators")
    for action_parser in (check_parser, build_parser):
        action_parser.add_argument("files", nargs="+", type=arguments.parse_nonempty, metavar="FILE.ini")
    arguments.add_json_flag(check_parser)
    build_parser.add_argument(
        "-o", "--output", type=arguments.parse_output_path, default="cust_aicpu_kernel.json", metavar="OUT.json"
    )
    arguments.add_options(generate_parser, PluginOptions)
    generate_parser.add_argument("-o", "--output", type=arguments.parse_output_path, required=True, metavar="OUT.ini")
    generate_parser.add_argument(
        "--kernel-so", default="libcust_aicpu_kernels.so", metavar="NAME", help="the kernels' library"
    )
    for action_parser in (build_parser, generate_parser):
        action_parser.add_argument("--force", action="store_true", help="replace an output that may contain your edits")


def run_command(args: argparse.Namespace) -> int:
    from paddlemap.core import op_info

    if args.action == "check":
        findings = op_info.check(args.files)
        error_count = sum(finding.severity == "error" for finding in findings)
        if args.json:
            console.print_json(findings)
        else:
            for finding in findings:
                console.print_message(finding, "red" if finding.severity == "error" else "")
            console.print_message(f"{error_count} errors, {len(findings) - error_count} warnings")
        return int(error_count > 0)
    if args.action == "build":
        _write_output(op_info.build(args.files), args, args.files)
        return 0
    from paddlemap.compiler.plugins import load_plugins
    from paddlemap.core.op_info.plugins import list_auto_mapped_operators

    operators = list_auto_mapped_operators(load_plugins(args.plugins or (), installed=not args.plugins))
    _write_output(op_info.render(operators, args.kernel_so).encode(), args, args.plugins)
    return 0


def _write_output(content: bytes, args: argparse.Namespace, inputs: Sequence[str]) -> None:
    from paddlemap.core.files.atomic_write import check_output
    from paddlemap.core.files.small_files import write_file

    path = Path(args.output)
    if os.path.isdir(path):
        raise PaddlemapError(f"Cannot write {path}: it is a directory. Name a file.")
    check_output(path, map(Path, inputs))
    if os.path.isfile(path) and not args.force and not _is_safe_to_overwrite(path, content):
        raise PaddlemapError(
            f"{path} exists, and may contain your edits. Choose another -o, or replace it with --force."
        )
    write_file(path, content)
    console.print_message(f"Wrote {path}", "green")


def _is_safe_to_overwrite(path: Path, content: bytes) -> bool:
    """Return True if overwriting `path` loses no edits. Users edit an .ini file, while the JSON is always generated."""
    try:
        with path.open("rb") as file:
            existing_content = file.read(len(content) + 1)
    except OSError:
        return False
    return existing_content in (b"", content) or existing_content[:1] == content[:1] == b"{"
