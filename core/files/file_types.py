"""Detect a file's type from its first bytes, and report an unexpected type."""

from __future__ import annotations

import re
import stat
from enum import Enum
from pathlib import Path

from paddlemap.core.errors import PaddlemapError, escape_control_characters

_HEADER_BYTES = 4096
_UTF8_BOM = b"\xef\xbb\xbf"
_DOWNLOAD_SUGGESTION = "Download or export the model again."
_MODEL_PATH_SUGGESTION = (
    "Pass the model's directory, or its .json or .pdmodel file with the .pdiparams file as the weights."
)


class FileType(Enum):
    """Each value is a description, and the suggestion to show if the type is unexpected."""

    PIR = "a Paddle program in JSON", _MODEL_PATH_SUGGESTION
    LEGACY = "a Paddle program in protobuf", _MODEL_PATH_SUGGESTION
    WEIGHTS = "a Paddle weight file", _MODEL_PATH_SUGGESTION
    TAR = "a tar archive", "Unpack it first."
    GZIP = "a gzip archive", "Unpack it first."
    XZ = "an xz archive", "Unpack it first."
    BZIP2 = "a bzip2 archive", "Unpack it first."
    ZIP = "a zip archive", "Unpack it first."
    OTHER_ARCHIVE = "a 7z, RAR or Zstandard archive", "Unpack it first."
    IMAGE = "an image", _MODEL_PATH_SUGGESTION
    NUMPY = "a NumPy array", _MODEL_PATH_SUGGESTION
    CHECKPOINT = (
        "a training checkpoint or another pickle, which holds no graph",
        "Load it into its network and export that: paddle.jit.save(layer, 'inference', input_spec=[...]), "
        "or tools/export_model.py in PaddleOCR and its sister projects.",
    )
    ONNX = "an ONNX model", "Pass the Paddle model; `paddlemap optimize` is the command for ONNX files."
    LFS_POINTER = "a Git LFS pointer", "Run `git lfs pull` to fetch the real file."
    WEB_PAGE = "an HTML or XML page, as a failed download leaves", "Download the file again from its direct link."
    UTF16 = "UTF-16 text", "Save it as UTF-8, or export the model again."
    OTHER_JSON = (
        "JSON without the header that Paddle writes",
        f"{_MODEL_PATH_SUGGESTION} If it was truncated, fetch it again.",
    )
    EMPTY = "empty", _DOWNLOAD_SUGGESTION
    UNKNOWN = "damaged or of an unknown kind", f"{_MODEL_PATH_SUGGESTION} If it is damaged, fetch it again."


PROGRAMS = (FileType.PIR, FileType.LEGACY)
ARCHIVES = (FileType.TAR, FileType.GZIP, FileType.XZ, FileType.BZIP2, FileType.ZIP)


def detect_file_type(path: Path) -> FileType:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise create_file_error(path, "is not a regular file. Pass a file that is saved on disk.")
        with path.open("rb") as file:
            return _detect_header_type(file.read(_HEADER_BYTES))
    except OSError as error:
        raise create_read_error(path, error) from error


def _detect_header_type(header: bytes) -> FileType:
    if not header:
        return FileType.EMPTY
    # The tag of the first block is also a line feed: its length and the tag of its index tell it from text.
    if re.match(rb"\n[\x80-\xff]{0,4}[\x00-\x7f]\x08", header):
        return FileType.LEGACY
    if header.startswith(bytes(4)):
        return FileType.WEIGHTS
    if header[257:263] in (b"ustar\0", b"ustar "):
        return FileType.TAR
    if re.match(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|BM.{4}\0{4}|RIFF.{4}WEBP", header, re.DOTALL):
        return FileType.IMAGE
    for magic, file_type in (
        (b"\x1f\x8b", FileType.GZIP),
        (b"\xfd7zXZ\0", FileType.XZ),
        (b"BZh", FileType.BZIP2),
        ((b"7z\xbc\xaf\x27\x1c", b"Rar!\x1a\x07", b"\x28\xb5\x2f\xfd"), FileType.OTHER_ARCHIVE),
        (b"\x93NUMPY", FileType.NUMPY),
        ((b"PK\x03\x04", b"PK\x05\x06"), FileType.ZIP),
        (b"\x80", FileType.CHECKPOINT),
        (b"\x08", FileType.ONNX),
        ((b"\xff\xfe", b"\xfe\xff", b"{\0", b"\0{"), FileType.UTF16),
    ):
        if header.startswith(magic):
            return file_type
    text = header.removeprefix(_UTF8_BOM).lstrip()
    if text.startswith(b"{"):
        is_program = b'"base_code"' in text or (b'"program"' in text and b'"regions"' in text)
        return FileType.PIR if is_program else FileType.OTHER_JSON
    if text.startswith(b"version https://git-lfs"):
        return FileType.LFS_POINTER
    return FileType.WEB_PAGE if text.startswith(b"<") else FileType.UNKNOWN


def create_file_error(path: Path, problem: str) -> PaddlemapError:
    """Create an error about `path`, whose name is untrusted if it comes from an archive."""
    return PaddlemapError(escape_control_characters(f"{path} {problem}"))


def create_file_type_error(path: Path, file_type: FileType, expected: str) -> PaddlemapError:
    description, suggestion = file_type.value
    return create_file_error(path, f"is not {expected}: it is {description}. {suggestion}")


def create_read_error(path: Path, error: OSError) -> PaddlemapError:
    if isinstance(error, FileNotFoundError):
        return create_file_error(path, "does not exist. Check the path.")
    return create_file_error(path, f"cannot be read: {error.strerror}. Check the path and its permissions.")
