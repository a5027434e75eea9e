"""Protobuf field headers, for skipping or streaming weights without parsing them."""

from __future__ import annotations

from typing import BinaryIO

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


def encode_field_header(number: int, length: int) -> bytes:
    """Encode the tag and length that precede a length-delimited field."""
    encoded = bytearray()
    for value in (number << 3 | 2, length):
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def read_field_header(file: BinaryIO) -> tuple[int, int]:
    """Return the next field's number (0 for a numeric field) and its remaining byte count."""
    field, wire_type = divmod(read_varint(file), 8)
    if not field or wire_type not in (_VARINT, _FIXED64, _BYTES, _FIXED32):
        raise ValueError("not a protobuf field")
    if wire_type == _BYTES:
        return field, read_varint(file)
    if wire_type == _VARINT:
        read_varint(file)
        return 0, 0
    return 0, 8 if wire_type == _FIXED64 else 4


def read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)  # a ValueError at the end of the file
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("not a varint")
