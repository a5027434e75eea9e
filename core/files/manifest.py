"""OUT.partitions.json, which lists the files of a partitioned model in the order in which they run."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import NamedTuple

from paddlemap.core.files.file_types import create_file_error, create_read_error
from paddlemap.core.files.paths import PathLike

ACCELERATOR, HOST = "accelerator", "host"
MANIFEST_SUFFIX = ".partitions.json"
_VERSION, _MAX_BYTES = 1, 2**24


class Partition(NamedTuple):
    """One file of a partitioned model, beside its manifest. `device` is "accelerator" or "host"."""

    file: str
    device: str
    inputs: list[str]
    outputs: list[str]


class Manifest(NamedTuple):
    partitions: list[Partition]
    outputs: list[str]

    def serialize(self) -> bytes:
        partitions = [partition._asdict() for partition in self.partitions]
        document = {"version": _VERSION, "partitions": partitions, "outputs": self.outputs}
        return f"{json.dumps(document, indent=2)}\n".encode()


def is_manifest(path: PathLike) -> bool:
    """Return True for the name that an export gives a manifest, or for a JSON file that starts like one."""
    if not os.path.isfile(path):
        return False
    if os.fspath(path).lower().endswith(MANIFEST_SUFFIX):
        return True
    try:
        with open(path, "rb") as file:
            header = file.read(256).removeprefix(b"\xef\xbb\xbf").lstrip()
    except OSError as error:
        raise create_read_error(Path(path), error) from error
    return header.startswith(b"{") and b'"partitions"' in header


def read_manifest(path: Path) -> Manifest:
    """Read and validate a manifest. Each `file` is a plain name, so it cannot address another directory."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise create_read_error(path, error) from error
    try:
        if len(content) > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES} bytes")
        return _parse_manifest(json.loads(content))
    except (ValueError, RecursionError) as error:
        raise create_file_error(path, f"is not a valid manifest of partitions: {error}.") from None


def _parse_manifest(document: object) -> Manifest:
    if not isinstance(document, dict) or not isinstance(entries := document.get("partitions"), list) or not entries:
        raise ValueError('it lists no "partitions"')
    if document.get("version") != _VERSION:
        raise ValueError(f'its "version" is {document.get("version")!r:.40}, and only {_VERSION} is supported')
    return Manifest([_parse_partition(entry) for entry in entries], _parse_names(document, "outputs"))


def _parse_partition(entry: object) -> Partition:
    if not isinstance(entry, dict):
        raise ValueError('an item of "partitions" is not an object')
    name, device = entry.get("file"), entry.get("device")
    if not isinstance(name, str) or name in ("", ".", "..") or set(name) & set("/\\\0") or Path(name).name != name:
        raise ValueError(f'the "file" {name!r:.80} is not a file name without a directory')
    if device not in (ACCELERATOR, HOST):
        raise ValueError(f'the "device" {device!r:.40} is neither "{ACCELERATOR}" nor "{HOST}"')
    return Partition(name, device, _parse_names(entry, "inputs"), _parse_names(entry, "outputs"))


def _parse_names(entry: dict[str, object], key: str) -> list[str]:
    if not isinstance(names := entry.get(key), list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f'"{key}" is not a list of names')
    return names
