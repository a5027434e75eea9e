"""Tensors whose data is not in memory: a byte range of a file, or a lazy computation over other tensors."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.tensors.dtypes import Array, DType

CHUNK_BYTES = 1 << 20

type FileVersion = tuple[int, int, int]


def get_file_version(file: Path | int) -> FileVersion:
    """The inode, size and modification time of a path or descriptor. Saving the file again changes them."""
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


def check_unchanged(path: Path, version: FileVersion, descriptor: int | None = None) -> None:
    try:
        is_unchanged = get_file_version(path if descriptor is None else descriptor) == version
    except OSError as error:
        raise PaddlemapError(f"{path} cannot be read: {error.strerror}.") from None
    if not is_unchanged:
        raise PaddlemapError(f"{path} was modified while it was being read. Export again once it is saved.")


class Weight:
    __slots__ = ("dtype", "nbytes", "shape", "size", "steps")

    def __init__(self, dtype: DType, shape: tuple[int, ...], steps: int = 0) -> None:
        self.dtype, self.shape = dtype, shape
        self.steps = steps  # the number of lazy tensors that one load evaluates
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize

    def load(self) -> Array:
        raise NotImplementedError

    def iterate_chunks(self) -> Iterator[memoryview]:
        """Yield the little-endian bytes. A chunk is valid until the next one is requested."""
        yield get_raw_bytes(self.load())


class FileTensor(Weight):
    """Row-major bytes at an offset of a file. Reading fails once the file differs from `version`."""

    __slots__ = ("content", "offset", "path", "version")

    def __init__(
        self, dtype: DType, shape: tuple[int, ...], path: Path, offset: int, version: FileVersion | None = None
    ) -> None:
        super().__init__(dtype, shape)
        self.path, self.offset = path, offset
        self.version = version or get_file_version(path)
        self.content: bytes | None = None  # cached by the reader for a small tensor

    def load(self) -> Array:
        if self.content is not None:
            return np.frombuffer(self.content, self.dtype).reshape(self.shape)
        array = np.empty(self.shape, self.dtype)
        for _ in self._read_into(get_raw_bytes(array)):
            pass
        return array

    def iterate_chunks(self) -> Iterator[memoryview]:
        if self.content is not None:
            return super().iterate_chunks()
        return self._read_into(np.empty(min(self.nbytes, CHUNK_BYTES), np.uint8).data)

    def _read_into(self, buffer: memoryview) -> Iterator[memoryview]:
        remaining_bytes = self.nbytes
        try:
            with open(self.path, "rb") as file:
                file.seek(self.offset)
                while remaining_bytes:
                    chunk = buffer[:remaining_bytes]
                    byte_count = file.readinto(chunk)
                    check_unchanged(self.path, self.version, file.fileno())
                    if byte_count != len(chunk):
                        raise PaddlemapError(f"{self.path} became shorter while it was being read. Export again.")
                    remaining_bytes -= len(chunk)
                    yield chunk
        except OSError as error:
            raise PaddlemapError(f"{self.path} cannot be read: {error.strerror}.") from None


class LazyTensor(Weight):
    """`compute(*sources)`, evaluated on each load, so that constant folding never holds the model in memory."""

    __slots__ = ("compute", "sources")
    MAX_STEPS = 48  # evaluate a longer chain eagerly, to keep the total time linear

    def __init__(
        self,
        dtype: DType,
        shape: tuple[int, ...],
        compute: Callable[..., Array],
        sources: Sequence[Array | Weight | None],
    ) -> None:
        super().__init__(dtype, shape, 1 + sum(source.steps for source in sources if isinstance(source, Weight)))
        self.compute, self.sources = compute, sources

    def load(self) -> Array:
        arrays = [source.load() if isinstance(source, Weight) else source for source in self.sources]
        with np.errstate(all="ignore"):
            return np.asarray(self.compute(*arrays)).astype(self.dtype, copy=False).reshape(self.shape)


def get_raw_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
