"""The syntax of an op-info file: `[OpType]` lines, each followed by `group.key=value` lines."""

from __future__ import annotations

import os
import re
from typing import Literal, NamedTuple

from paddlemap.core.errors import PaddlemapError, escape_control_characters

File = str | os.PathLike[str]

MAX_BYTES = 4 * 2**20  # MindSpore's library of 324 operators is a twentieth of this
# Names that every vendor script reads literally in a header, a key or a value.
PLAIN_NAME = re.compile(r"[\w.:/+-]+", re.ASCII)
_COMMENT = re.compile(r"(?:^|\s)[#;]")
_ENTRY = re.compile(r"([A-Za-z0-9_]+\.[A-Za-z0-9_]+)(\s*=\s*)(.*)")
_SAVE_AS_UTF8 = 'it may be UTF-16 (Notepad\'s "Unicode") or a local code page such as GBK. Save it as UTF-8.'


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return escape_control_characters(f"{self.file}:{self.line}")


class Finding(NamedTuple):
    location: Location
    severity: Literal["error", "warning"]
    message: str

    def __str__(self) -> str:
        return f"{self.location}: {self.severity}: {escape_control_characters(self.message)}"


class Entry(NamedTuple):
    value: str
    location: Location


class Section(NamedTuple):
    """One operator. Its entries are keyed as in the file: `opInfo.engine`, `input0.type`."""

    op_type: str
    location: Location
    entries: dict[str, Entry]

    def get_value(self, key: str, default: str = "") -> str:
        return self.entries[key].value if key in self.entries else default


def quote_text(text: str) -> str:
    return repr(text[:80]) + "..." * (len(text) > 80)


def parse_file(file: File) -> tuple[list[Section], list[Finding]]:
    """Return the file's sections in order, including duplicates, and its syntax findings."""
    name = os.fspath(file)
    sections: list[Section] = []
    findings: list[Finding] = []
    spaced_locations: list[Location] = []
    for line_number, raw_line in enumerate(re.split(r"\r\n?|\n", _read_text(name)), 1):
        location, line = Location(name, line_number), _COMMENT.split(raw_line, maxsplit=1)[0].strip()
        if line.startswith("["):
            sections.append(Section(line[1:].removesuffix("]").strip(), location, {}))
            if not line.endswith("]") or not PLAIN_NAME.fullmatch(sections[-1].op_type):
                findings.append(Finding(location, "error", f"expected [OpType], found {quote_text(line)}"))
        elif (match := _ENTRY.fullmatch(line)) and sections:
            key, equals, value = match.groups()
            findings += _add_entry(sections[-1], key, Entry(value, location))
            spaced_locations += [location] * (equals != "=")
        elif line:
            expected = "group.key=value, such as input0.name=x" if sections else "[OpType] first"
            findings.append(Finding(location, "error", f"expected {expected}, found {quote_text(line)}"))
    if spaced_locations:
        message = (
            f"spaces around '=' on {len(spaced_locations)} line(s) are dropped here, but the vendor's script keeps them"
        )
        findings.append(Finding(spaced_locations[0], "warning", message))
    if not sections:
        findings.append(Finding(Location(name, 1), "error", "no [OpType] section: this is not an op-info .ini file"))
    return sections, findings


def _add_entry(section: Section, key: str, entry: Entry) -> list[Finding]:
    first_entry = section.entries.setdefault(key, entry)
    if first_entry is entry:
        return []
    subject = f"[{section.op_type[:80]}] {key}"
    if first_entry.value == entry.value:
        return [Finding(entry.location, "warning", f"{subject} repeats line {first_entry.location.line}")]
    conflict = f"{subject} is {quote_text(entry.value)} here but {quote_text(first_entry.value)}"
    conflict += f" on line {first_entry.location.line}"
    return [Finding(entry.location, "error", f"{conflict}; the vendor's script would lose the first. Keep one.")]


def _read_text(name: str) -> str:
    display_name = escape_control_characters(name)
    try:
        with open(name, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise PaddlemapError(
                f"{display_name} is over the op-info limit of {MAX_BYTES >> 20} MiB. Split it into several."
            )
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise PaddlemapError(f"cannot read {display_name}: {error.strerror}. Name an op-info .ini file.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise PaddlemapError(f"{display_name}:{line}: not UTF-8 text; {_SAVE_AS_UTF8}") from error
    if "\0" in text:
        raise PaddlemapError(f"{display_name} contains NUL bytes; {_SAVE_AS_UTF8}")
    return text
