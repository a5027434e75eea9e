"""Validate one section against the documented table. Deviations that occur in working files are only warnings."""

from __future__ import annotations

import re
from collections.abc import Iterator

from paddlemap.core.op_info import schema
from paddlemap.core.op_info.ini import PLAIN_NAME, Entry, Finding, Location, Section, quote_text

_SETTING_BY_LOWER_CASE = {key.lower(): key for key in schema.SETTINGS}


def check_section(section: Section) -> Iterator[Finding]:
    for finding in (
        *_check_kernel_settings(section),
        *_check_entries(section),
        *_check_ports(section, "input"),
        *_check_ports(section, "output"),
    ):
        yield finding._replace(message=f"[{section.op_type[:80]}] {finding.message}")


def _is_custom(section: Section) -> bool:
    """A missing or misspelled opKernelLib counts as custom, so that it cannot disable the other checks."""
    return not re.fullmatch("(?!(?i:cust))[A-Z]+Kernel", section.get_value("opInfo.opKernelLib"))


def _check_kernel_settings(section: Section) -> Iterator[Finding]:
    if not _is_custom(section):
        library = section.entries["opInfo.opKernelLib"]
        message = (
            f"opKernelLib is {quote_text(library.value)}, not {schema.CUSTOM_KERNEL_LIB}, so the table is not applied"
        )
        yield Finding(library.location, "warning", message)
        return
    for key, setting in schema.SETTINGS.items():
        if setting.required and f"opInfo.{key}" not in section.entries:
            yield Finding(section.location, "error", f"opInfo.{key} is missing; set it to {setting.expected}")
    flag = section.get_value("opInfo.flagSupportBlockDim", "False")
    function, required_function = section.entries.get("opInfo.functionName"), schema.FUNCTION_BY_BLOCK_FLAG.get(flag)
    if (
        function
        and required_function
        and function.value != required_function
        and function.value in schema.FUNCTION_BY_BLOCK_FLAG.values()
    ):
        message = (
            f"functionName={function.value} contradicts flagSupportBlockDim={flag}, which needs {required_function}"
        )
        yield Finding(function.location, "error", message)
    if flag == "False" and (index := section.entries.get("opInfo.blockDimByIndex")):
        yield Finding(index.location, "warning", "blockDimByIndex has no effect without flagSupportBlockDim=True")


def _check_entries(section: Section) -> Iterator[Finding]:
    is_custom = _is_custom(section)
    for name, entry in section.entries.items():
        group, _, key = name.partition(".")
        if group == "opInfo" and is_custom:
            yield from _check_setting(key, entry)
        elif group == "opInfo":
            if not re.fullmatch(r"[\w.,:/+-]+", entry.value, re.ASCII):
                yield Finding(
                    entry.location, "error", f"{name} is {quote_text(entry.value)}; write a bare name or number"
                )
        elif schema.PORT_GROUP.fullmatch(group):
            yield from _check_port_entry(name, key, entry)
        else:
            valid_groups = "opInfo, inputN, outputN, dynamic_inputN or dynamic_outputN, in that letter case"
            yield Finding(entry.location, "error", f"{quote_text(group)} is not one of {valid_groups}")


def _check_setting(key: str, entry: Entry) -> Iterator[Finding]:
    if setting := schema.SETTINGS.get(key):
        actual_description = f"opInfo.{key} is {quote_text(entry.value)}"
        if not re.fullmatch(setting.valid, entry.value, re.ASCII):
            yield Finding(entry.location, "error", f"{actual_description}; it must be {setting.expected}")
        elif not re.fullmatch(setting.documented, entry.value):
            yield Finding(entry.location, "warning", f"{actual_description}; documented is {setting.expected}")
    elif correct_name := _SETTING_BY_LOWER_CASE.get(key.lower()):
        yield Finding(entry.location, "error", f"opInfo.{key} must be spelled opInfo.{correct_name}")
    else:
        yield Finding(entry.location, "warning", f"opInfo.{key} is not a documented key")


def _check_port_entry(name: str, key: str, entry: Entry) -> Iterator[Finding]:
    value, location = entry
    if key not in schema.PORT_KEYS:
        yield Finding(location, "error", f"{name}: a port has only the keys {', '.join(schema.PORT_KEYS)}")
    elif key == "name" and not PLAIN_NAME.fullmatch(value):
        yield Finding(location, "error", f"{name} is {quote_text(value)}; use ASCII letters, digits and _ . : / + -")
    elif key == "format" and not re.fullmatch("[A-Z0-9_,]+", value):
        yield Finding(location, "error", f"{name} is {quote_text(value)}; write one of {', '.join(schema.FORMATS)}")
    elif key == "format" and value not in schema.FORMATS:
        yield Finding(location, "warning", f"{name} is {quote_text(value)}; documented are {', '.join(schema.FORMATS)}")
    elif key == "type":
        yield from _check_types(name, value.split(","), location)


def _check_types(name: str, types: list[str], location: Location) -> Iterator[Finding]:
    for type_name in dict.fromkeys(types):
        if not re.fullmatch("DT_[A-Z0-9_]+", type_name):
            yield Finding(
                location, "error", f"{name} has {quote_text(type_name)}; write DT_FLOAT,DT_INT32, with no spaces"
            )
            return
        if type_name not in schema.KNOWN_TYPES:
            correct_name = schema.DTYPES.get(type_name.removeprefix("DT_").lower())
            yield Finding(
                location,
                "warning",
                f"{name} has the unknown type {type_name}" + f"; write {correct_name}" * bool(correct_name),
            )


def _check_ports(section: Section, direction: str) -> Iterator[Finding]:
    group_locations = {key.partition(".")[0]: entry.location for key, entry in reversed(section.entries.items())}
    groups_by_index: dict[int, str] = {}
    groups_by_name: dict[str, str] = {}
    for group, index, _ in schema.list_declared_ports(section, direction):
        location, name = group_locations[group], section.get_value(f"{group}.name")
        if groups_by_index.setdefault(index, group) != group:
            message = f"{group} and {groups_by_index[index]} share an index; count static and dynamic ports together"
            yield Finding(location, "warning", message)
        if direction == "output" and f"{group}.name" not in section.entries:
            yield Finding(location, "error", f"{group}.name is missing; every output needs a name")
        if name and groups_by_name.setdefault(name, group) != group:
            yield Finding(location, "warning", f"{group} and {groups_by_name[name]} are both named {quote_text(name)}")
    for index, group in groups_by_index.items():
        if index and index - 1 not in groups_by_index:
            yield Finding(group_locations[group], "warning", f"{group} is declared, but {direction} {index - 1} is not")
