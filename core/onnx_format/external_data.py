"""Find the external data files of an ONNX model without reading its weights."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from paddlemap.core.onnx_format.wire import read_field_header, read_varint

# The paths through onnx.proto to a TensorProto's external_data: message -> field number -> message.
NESTED_MESSAGES = {
    "model": {2: "producer", 7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "entry"},
}
_LOCATION_KEY = b"\x0a\x08location\x12"
_MAX_TEXT_BYTES = 4096
_IR_VERSION_TAG, _GRAPH_FIELD = b"\x08", 7
_OTHER_MODEL_FIELDS = {0, 2, 3, 4, 6, 8, 14, 20, 25, 26}  # `read_field_header` returns 0 for every numeric field


class References(NamedTuple):
    producer: str
    locations: set[str]


def is_onnx_model(path: Path) -> bool:
    """Return True if `path` has a ModelProto's fields from `ir_version` to `graph`. The rest may be truncated."""
    with path.open("rb") as file, suppress(ValueError, OverflowError):
        if file.read(1) == _IR_VERSION_TAG:
            read_varint(file)
            field, size = read_field_header(file)
            while field in _OTHER_MODEL_FIELDS and size <= os.fstat(file.fileno()).st_size:
                file.seek(size, os.SEEK_CUR)
                field, size = read_field_header(file)
            return field == _GRAPH_FIELD
    return False


def read_references(model: Path) -> References:
    """The producer and external locations of `model`, as far as it is valid ONNX."""
    producer, locations = "", set()
    with model.open("rb") as file, suppress(ValueError):
        message_stack = [("model", os.fstat(file.fileno()).st_size)]
        while message_stack:
            message, end = message_stack[-1]
            if file.tell() >= end:
                message_stack.pop()
                continue
            field, size = read_field_header(file)
            field_end = file.tell() + size
            if field_end > end:
                break
            field_type = NESTED_MESSAGES[message].get(field)
            if field_type in NESTED_MESSAGES:
                message_stack.append((field_type, field_end))
                continue
            if field_type == "producer":
                producer = _read_text(file, size)
            elif field_type == "entry" and file.read(len(_LOCATION_KEY)) == _LOCATION_KEY:
                locations.add(os.path.normpath(_read_text(file, read_varint(file))))
            file.seek(field_end)
    return References(producer, locations)


def _read_text(file: BinaryIO, size: int) -> str:
    return file.read(min(size, _MAX_TEXT_BYTES)).decode(errors="replace")
