"""Generate docs/api-reference.md and docs/options.md from the signatures, docstrings and options of the public API."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAliasType

import paddlemap
from paddlemap import testing
from paddlemap.api import options
from paddlemap.core.builder.operators import OnnxOperators

PAGE_PATH = Path(__file__).parents[1] / "docs" / "api-reference.md"
HEADER = """# API reference

The public names of `paddlemap` and `paddlemap.testing`. [Python API](python-api.md) and [Plugins](plugins.md) have
examples. The builder also has one method for each ONNX operator, which editors complete and type checkers check.

`python scripts/generate_api_reference.py` generates this page."""
OPTIONS_PATH = PAGE_PATH.with_name("options.md")
OPTIONS_HEADER = """# Options

Each flag of a command is a keyword of the Python function of the same name. A flag that starts with `--no-` is the
keyword set to False. An option that nothing would use is an error, which names what it needs.

`python scripts/generate_api_reference.py` generates this page."""
OPTION_CLASSES = {
    "export": options.ExportOptions,
    "optimize": options.OptimizeOptions,
    "quantize": options.QuantizeOptions,
    "export_ocr": options.ExportOcrOptions,
    "verify": options.VerifyOptions,
    "inspect": options.InspectOptions,
}
# A type alias cannot have a docstring.
ALIAS_DESCRIPTIONS = {
    "DType": "A NumPy dtype.",
    "Int": "A Python int if it is known at export, else an int64 `Value` of rank 0.",
    "Number": "A Python number if it is known at export, else a `Value` of rank 0.",
    "Values": "A mapper's results, in Paddle's order. Each is a `Value`, a `Complex`, a sequence of either, or None.",
}


def get_public_objects() -> dict[str, Any]:
    """Map each qualified public name to its function, class or type alias."""
    objects = {f"paddlemap.{name}": getattr(paddlemap, name) for name in paddlemap.__all__ if name[0] != "_"}
    for name, value in vars(testing).items():
        if name[0] != "_" and inspect.isfunction(value) and value.__module__ == testing.__name__:
            objects[f"paddlemap.testing.{name}"] = value
    return objects


def get_public_members(cls: type) -> dict[str, Any]:
    """Return the public methods and properties of `cls`, including inherited ones but not the ONNX operators."""
    members = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("paddlemap") and base is not OnnxOperators:
            for name, member in vars(base).items():
                if name[0] != "_" and inspect.isfunction(get_function(member)):
                    members[name] = member
    return dict(sorted(members.items()))


def get_function(member: Any) -> Any:
    """Unwrap a property, class method or static method."""
    if isinstance(member, property):
        return member.fget
    return member.func if isinstance(member, cached_property) else getattr(member, "__func__", member)


def get_description(name: str, value: Any) -> str:
    """Return the docstring in the source, or "". NamedTuple and dataclass synthesize a `__doc__`."""
    if isinstance(value, TypeAliasType):
        return ALIAS_DESCRIPTIONS.get(name.rpartition(".")[2], "")
    return ast.get_docstring(parse_definition(get_function(value))) or ""


def parse_definition(value: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def format_signature(name: str, member: Any, *, is_method: bool = False) -> str:
    """Format the signature from the source, since run-time annotations print differently in each Python."""
    definition = parse_definition(get_function(member))
    returns = ast.unparse(definition.returns)
    if isinstance(member, (property, cached_property)):
        return f"{name}: {returns}"
    if is_method and not isinstance(member, staticmethod):
        del (definition.args.posonlyargs or definition.args.args)[0]
    return f"{name}({ast.unparse(definition.args)})" + ("" if definition.name == "__init__" else f" -> {returns}")


def format_constructor(name: str, cls: type) -> str:
    """Format the constructor from `__init__`, or else from the declared fields."""
    bases = [parse_definition(base) for base in cls.__mro__ if base.__module__.startswith("paddlemap")]
    if any(getattr(statement, "name", "") == "__init__" for base in bases for statement in base.body):
        return format_signature(name, inspect.getattr_static(cls, "__init__"), is_method=True)
    fields = (ast.unparse(field) for base in reversed(bases) for field in base.body if isinstance(field, ast.AnnAssign))
    return f"{name}({', '.join(fields)})"


def format_code(signature: str) -> str:
    wrapped = textwrap.fill(signature, 110, subsequent_indent="    ", break_on_hyphens=False)
    return f"```text\n{wrapped}\n```"


def generate_options_page() -> str:
    """One table for each group of options. An option that several functions share has one row."""
    functions_by_option: dict[Any, list[str]] = {}
    for function_name, options_class in OPTION_CLASSES.items():
        for option in options_class.get_declarations().values():
            functions_by_option.setdefault(option, []).append(function_name)
    rows_by_group: dict[str, list[str]] = {}
    for option, function_names in functions_by_option.items():
        flag = f"`{f'{option.flag} {option.metavar}'.strip()}`" if option.help else ""
        meaning = option.help or option.description
        cells = (
            flag,
            f"`{option.name}`: {option.expected}",
            meaning[0].upper() + meaning[1:],
            ", ".join(function_names),
        )
        row = "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
        rows_by_group.setdefault(option.group or "model", []).append(row)
    header = "| Flag | Keyword | Meaning | Functions |\n| --- | --- | --- | --- |"
    sections = ("\n".join([f"## {group.capitalize()}\n", header, *rows]) for group, rows in rows_by_group.items())
    return "\n\n".join((OPTIONS_HEADER, *sections)) + "\n"


def iterate_paragraphs(qualified_name: str, value: Any) -> Iterator[str]:
    name = qualified_name.rpartition(".")[2]
    yield f"## `{qualified_name}`"
    if not isinstance(value, TypeAliasType):
        yield format_code(format_constructor(name, value) if inspect.isclass(value) else format_signature(name, value))
    yield get_description(name, value)
    if name in OPTION_CLASSES:
        yield "[Options](options.md) lists the keywords."
    for member_name, member in get_public_members(value).items() if inspect.isclass(value) else ():
        yield f"### `{name}.{member_name}`"
        yield format_code(format_signature(member_name, member, is_method=True))
        yield get_description(member_name, member)


def find_undocumented_names() -> list[str]:
    objects = get_public_objects()
    for name, value in list(objects.items()):
        if inspect.isclass(value):
            objects |= {f"{name}.{member_name}": member for member_name, member in get_public_members(value).items()}
    return [name for name, value in objects.items() if not get_description(name, value)]


def generate_page() -> str:
    paragraphs = (text for name, value in get_public_objects().items() for text in iterate_paragraphs(name, value))
    return "\n\n".join((HEADER, *filter(None, paragraphs))) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(generate_page(), "utf-8")
    OPTIONS_PATH.write_text(generate_options_page(), "utf-8")
