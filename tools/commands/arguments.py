"""Derive command-line flags from the declared options, and parse their values."""

from __future__ import annotations

import argparse
import math
from contextlib import suppress
from typing import Any

from paddlemap.core.errors import PaddlemapError
from paddlemap.options import types as option_types
from paddlemap.options.types import Option, Options


class _CollectPairs(argparse.Action):
    """Collect NAME=VALUE arguments into a dict."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, pair: Any, _: Any = None
    ) -> None:
        (name, value), pairs = pair, getattr(namespace, self.dest) or {}
        if pairs.get(name, value) != value:
            raise argparse.ArgumentError(self, f"{name!r} is given both {pairs[name]} and {value}; keep one")
        setattr(namespace, self.dest, pairs | {name: value})


def parse_nonempty(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it is empty; is a shell variable not set?")
    return text


def parse_output_path(text: str) -> str:
    if text in ("-", "/dev/stdout"):
        raise argparse.ArgumentTypeError("standard output is for the summary; name a file")
    return parse_nonempty(text)


def _parse_positive_number(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} should be a positive number, such as 0.01")


def _normalize_equals_sign(text: str) -> str:
    return text if "=" in text else text.replace("\N{FULLWIDTH EQUALS SIGN}", "=")


def _parse_rename(text: str) -> tuple[str, str]:
    old_name, equals_sign, new_name = _normalize_equals_sign(text).partition("=")
    if not (old_name and equals_sign and new_name):
        raise argparse.ArgumentTypeError(f"{text!r} should look like OLD=NEW")
    return old_name, new_name


def _parse_shape(text: str) -> tuple[str, str]:
    from paddlemap.core.editing import parse_input_shapes

    name, _, shape = _normalize_equals_sign(text).rpartition("=")
    try:
        parse_input_shapes({name: shape}, {name: None})
    except PaddlemapError as error:
        raise argparse.ArgumentTypeError(f"{text!r} should look like NAME=1,3,H,W: {error}") from None
    return name, shape


def _parse_names(text: str) -> list[str]:
    if not (names := option_types.Names().normalize(text)):
        raise argparse.ArgumentTypeError(f"{text!r} contains no name")
    return names


# The most specific base class of an option selects its `add_argument` keywords.
_ARGPARSE_SETTINGS: dict[type, dict[str, Any]] = {
    Option: {"type": parse_nonempty},
    option_types.Integer: {"type": int},
    option_types.PositiveNumber: {"type": _parse_positive_number},
    option_types.Ratio: {"type": float},
    option_types.ListOption: {"type": parse_nonempty, "action": "append"},
    option_types.Names: {"type": _parse_names, "action": "extend"},
    option_types.Renames: {"type": _parse_rename, "action": _CollectPairs},
    option_types.Shapes: {"type": _parse_shape, "action": _CollectPairs},
}


def add_options(parser: argparse.ArgumentParser, options_class: type[Options]) -> None:
    """Add a flag for each option of the class that has a help text."""
    groups: dict[str, argparse._ActionsContainer] = {"": parser}
    for name, option in options_class.get_declarations().items():
        if not option.help:
            continue
        if option.group not in groups:
            groups[option.group] = parser.add_argument_group(option.group)
        if isinstance(option, option_types.Boolean):
            settings: dict[str, Any] = {"action": "store_false" if option.default else "store_true"}
        else:
            base = next(base for base in type(option).__mro__ if base in _ARGPARSE_SETTINGS)
            settings = {"metavar": option.metavar, **_ARGPARSE_SETTINGS[base]}
        groups[option.group].add_argument(option.flag, dest=name, help=option.help, **settings)


def get_keywords(namespace: argparse.Namespace, options_class: type[Options]) -> dict[str, Any]:
    """Return the Python keywords for the flags that `add_options` added."""
    return {name: getattr(namespace, name) for name, option in options_class.get_declarations().items() if option.help}


def add_json_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
