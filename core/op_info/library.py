"""Several op-info files as one library, and the `cust_aicpu_kernel.json` that CANN installs."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.op_info.ini import File, Finding, Section, parse_file
from paddlemap.core.op_info.rules import check_section
from paddlemap.core.op_info.schema import CUSTOM_KERNEL_LIB

Library = Mapping[str, Section]
Files = File | Iterable[File]
_MAX_REPORTED_ERRORS = 50


def check(files: Files) -> list[Finding]:
    """Return all errors and warnings, by file and line. Raise only if a file cannot be read as text."""
    return _read_library(files)[1]


def load(files: Files) -> Library:
    """The files' operators by type. Errors raise; warnings do not."""
    library, findings = _read_library(files)
    if errors := [str(finding) for finding in findings if finding.severity == "error"]:
        overflow_lines = [f"and {len(errors) - _MAX_REPORTED_ERRORS} more"] * (len(errors) > _MAX_REPORTED_ERRORS)
        raise PaddlemapError(
            "\n".join([f"{len(errors)} op-info error(s):", *errors[:_MAX_REPORTED_ERRORS], *overflow_lines])
        )
    return library


def build(files: Files) -> bytes:
    """The bytes of `cust_aicpu_kernel.json`, as the vendor's `aicpu_parser_ini.py` writes them."""
    operators = {op_type: _group_entries(section) for op_type, section in load(files).items()}
    return json.dumps(operators, sort_keys=True, indent=4, separators=(",", ":")).encode()


def _group_entries(section: Section) -> dict[str, dict[str, str]]:
    groups: dict[str, dict[str, str]] = {}
    for name, entry in section.entries.items():
        group, _, key = name.partition(".")
        groups.setdefault(group, {})[key] = entry.value
    if section.get_value("opInfo.opKernelLib") == CUSTOM_KERNEL_LIB:
        groups["opInfo"]["userDefined"] = "True"  # the vendor's script does so even over False
    return groups


def _read_library(files: Files) -> tuple[Library, list[Finding]]:
    library: dict[str, Section] = {}
    findings: list[Finding] = []
    for file in [files] if isinstance(files, str | os.PathLike) else files:
        sections, file_findings = parse_file(file)
        for section in sections:
            file_findings += check_section(section)
            if previous_section := library.get(section.op_type):
                file_findings.append(_report_duplicate(previous_section, section))
            library[section.op_type] = section
        findings += sorted(file_findings, key=lambda finding: finding.location.line)
    return library, findings


def _report_duplicate(previous_section: Section, duplicate_section: Section) -> Finding:
    subject = f"[{duplicate_section.op_type[:80]}] is also defined at {previous_section.location}"
    if _group_entries(previous_section) == _group_entries(duplicate_section):
        return Finding(duplicate_section.location, "warning", f"{subject}, with the same contents")
    keys = [
        key
        for key in {**previous_section.entries, **duplicate_section.entries}
        if previous_section.get_value(key) != duplicate_section.get_value(key)
    ]
    differences = ", ".join(keys[:5]) + ", ..." * (len(keys) > 5)
    message = f"{subject} and differs in {differences}; the vendor's script would lose the first. Keep one."
    return Finding(duplicate_section.location, "error", message)
