"""List the Paddle operators that convert, each with its lowest opset and its limits."""

from __future__ import annotations

import argparse

from paddlemap.core.errors import PaddlemapError, suggest_closest_name
from paddlemap.options.groups import PluginOptions
from paddlemap.tools import console
from paddlemap.tools.commands import arguments

EXAMPLES = """\
examples:
  paddlemap ops
  paddlemap ops top_k_v2
  paddlemap ops --unmapped"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    exclusive_group = parser.add_mutually_exclusive_group()
    exclusive_group.add_argument(
        "name", nargs="?", metavar="NAME", help="one operator, by its current or its legacy name"
    )
    exclusive_group.add_argument("--unmapped", action="store_true", help="list what does not convert instead, and why")
    arguments.add_options(parser, PluginOptions)
    arguments.add_json_flag(parser)


def run_command(args: argparse.Namespace) -> None:
    from paddlemap import mappers
    from paddlemap.compiler.plugins import load_plugins
    from paddlemap.tools.operator_list import list_operators

    registry = mappers.create_registry(load_plugins(args.plugins or ()))
    unmapped = {name: reason for name, reason in sorted(registry.unmapped.items()) if name not in registry}
    entries = list_operators(registry)
    if args.name:
        requested_name, supported_names = (
            args.name.removeprefix("pd_op.").removesuffix("_"),
            [entry.name for entry in entries],
        )
        entries = [entry for entry in entries if requested_name in (entry.name, *entry.legacy_names)]
        if not entries:
            detail = (
                f": {unmapped[requested_name]}."
                if requested_name in unmapped
                else f".{suggest_closest_name(requested_name.lower(), supported_names)}"
            )
            raise PaddlemapError(f"No mapper converts {requested_name!r}{detail}")
    if args.json:
        console.print_json(unmapped if args.unmapped else entries)
    elif args.unmapped:
        console.print_table(("operator", "reason"), unmapped.items())
    else:
        rows = [
            (e.name, e.get_min_opset, ", ".join(e.legacy_names), "; ".join(filter(None, (e.plugin, e.limits))))
            for e in entries
        ]
        console.print_table(("operator", "opset", "legacy names", "limits"), rows)
        if not args.name:
            console.print_message(f"{len(entries)} operators. `paddlemap ops --unmapped` lists the others, and why.")
