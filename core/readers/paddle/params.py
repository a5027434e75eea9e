"""Pair a program's weights with the nameless records of its weight file, reading their headers only."""

from __future__ import annotations

import math
import os
import struct
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.paddle_ir.program import Var
from paddlemap.core.readers.paddle.locate import ModelFiles
from paddlemap.core.readers.paddle.protos import get_message_classes
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dimensions import MAX_RANK
from paddlemap.core.tensors.weights import FileTensor, FileVersion, get_file_version

_MAX_LOD_LEVELS, _MAX_HEADER_BYTES = 16, 1024
_SMALL_BYTES = 8192  # biases and the like: passes read them, and opening the file again would cost more
_DOWNLOAD_SUGGESTION = "Copy or download it again."


def attach_weights(weights: list[Var], files: ModelFiles) -> None:
    if files.params is not None:
        _attach_file(sorted(weights, key=lambda var: var.name), files.params, files.program)
        return
    directory = files.program.parent
    for var in weights:
        path = directory / var.name
        is_inside = Path(var.name).parts and ".." not in Path(var.name).parts and not Path(var.name).anchor
        if not (is_inside and os.path.isfile(path)):
            raise PaddlemapError(
                f"{files.program} needs {len(weights)} weights, but they are missing: there is no "
                f"{files.program.stem}.pdiparams beside it, and no file for the weight {var.name!r}. "
                "Put the weight file beside the program, or name it with --params."
            )
        _attach_file([var], path, files.program)


def _attach_file(weights: list[Var], path: Path, program: Path) -> None:
    mismatch = f"{path} does not belong to {program}"
    suggestion = "Use the weight file that was saved with this program."
    try:
        with open(path, "rb") as file:
            version = get_file_version(file.fileno())
            end = os.fstat(file.fileno()).st_size
            for count, var in enumerate(weights):
                if file.tell() == end:
                    raise PaddlemapError(
                        f"{path} holds {count} weights, but {program} needs {len(weights)}: it is truncated, "
                        f"or from another model. {suggestion}"
                    )
                file_tensor = var.weight = _read_record(file, path, var, version)
                if not _is_compatible(var, file_tensor):
                    raise PaddlemapError(
                        f"{mismatch}: the weight {var.name} should be {var.dtype}{list(var.shape or ())}, "
                        f"but the file holds {file_tensor.dtype}{list(file_tensor.shape)}. {suggestion}"
                    )
                if (missing_bytes := file_tensor.offset + file_tensor.nbytes - end) > 0:
                    raise PaddlemapError(
                        f"{path} is truncated: "
                        f"the weight {var.name} lacks {missing_bytes} bytes. {_DOWNLOAD_SUGGESTION}"
                    )
                if file_tensor.nbytes <= _SMALL_BYTES:
                    file_tensor.content = file.read(file_tensor.nbytes)
                else:
                    file.seek(file_tensor.nbytes, os.SEEK_CUR)
            if extra_bytes := end - file.tell():
                raise PaddlemapError(
                    f"{path} is too long: {extra_bytes} bytes follow the {len(weights)} weights that {program} needs, "
                    f"so it is from another model, or damaged. {suggestion}"
                )
    except OSError as error:
        raise PaddlemapError(f"{path} cannot be read: {error.strerror}.") from None


def _is_compatible(var: Var, file_tensor: FileTensor) -> bool:
    """Quantization and mixed-precision tools store other ranks and narrower dtypes than they declare."""
    if (
        var.dtype is not None
        and var.dtype != file_tensor.dtype
        and {var.dtype, file_tensor.dtype} & {dtypes.INT64, dtypes.BOOL}
    ):
        return False
    if var.shape is None or min(var.shape, default=0) < 0:
        return True
    sizes, declared = ([size for size in shape if size != 1] for shape in (file_tensor.shape, var.shape))
    return sizes == declared or (min(len(sizes), len(declared)) <= 1 and file_tensor.size == math.prod(declared))


def _read_record(file: BinaryIO, path: Path, var: Var, file_version: FileVersion) -> FileTensor:
    start = file.tell()
    try:
        version, levels = struct.unpack("<IQ", file.read(12))
        if version == 0 and levels <= _MAX_LOD_LEVELS:
            for _ in range(levels):
                file.seek(struct.unpack("<I4x", file.read(8))[0], os.SEEK_CUR)
            version, length = struct.unpack("<II", file.read(8))
            if version == 0 and length <= _MAX_HEADER_BYTES:
                (header,) = struct.unpack(f"{length}s", file.read(length))
                tensor = get_message_classes()["Tensor"].FromString(header)
                shape, dtype = tuple(tensor.dims), dtypes.PADDLE_TYPE_CODES.get(tensor.dtype)
                if dtype and len(shape) <= MAX_RANK and all(0 <= size < 1 << 40 for size in shape):
                    return FileTensor(dtypes.BY_NAME[dtype], shape, path, file.tell(), file_version)
    except struct.error:
        raise PaddlemapError(f"{path} is truncated, at the weight {var.name}. {_DOWNLOAD_SUGGESTION}") from None
    except DecodeError:
        pass
    raise PaddlemapError(
        f"{path} is damaged, or no Paddle weight file: "
        f"byte {start} should begin the weight {var.name}. {_DOWNLOAD_SUGGESTION}"
    )
