"""Safely extract untrusted tar (plain, gzip, xz, bzip2) and zip archives."""

from __future__ import annotations

import gzip
import io
import os
import re
import shutil
import tarfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from paddlemap.core.errors import PaddlemapError, escape_control_characters
from paddlemap.core.files.file_types import FileType, create_file_error
from paddlemap.core.files.temporary import create_temporary_directory

MAX_MEMBERS = 20_000
MAX_PATH_DEPTH = 32
MAX_LINK_DEPTH = 40
# An archive may unpack to MAX_EXPANSION times its size plus FREE_BYTES. Trained weights barely compress.
MAX_EXPANSION = 20
FREE_BYTES = 256 << 20

_CHUNK_BYTES = 1 << 19  # below the 1 MiB chunks in which Python 3.14 reads a header, so that `_TarStream` notices those
_MANUAL_EXTRACTION_SUGGESTION = "If you trust it, unpack it yourself and pass the directory."
_MAX_LINK_BYTES = 4096
_MODEL_FILE_NAME = re.compile(
    r".*\.(pdiparams|pdmodel)|(inference|model)\.(json|ya?ml)|__(model|params)__", re.IGNORECASE
)
_CORRUPTION_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    EOFError,
    NotImplementedError,  # a zip version or flag that does not exist
    RecursionError,  # an endless chain of extended tar headers
    ValueError,
)


@contextmanager
def extract_archive(archive: Path, file_kind: FileType) -> Iterator[Path]:
    """Yield a temporary directory with the archive's files; links become copies. Errors name the archive."""
    with ExitStack() as cleanup:
        try:
            directory = cleanup.enter_context(create_temporary_directory())
            unpacker = _Unpacker(archive, directory)
            if file_kind is FileType.ZIP:
                unpacker.extract_zip()
            else:
                unpacker.extract_tar(file_kind)
            unpacker.copy_link_targets()
        except _CORRUPTION_ERRORS as error:
            raise create_file_error(archive, f"is truncated or damaged ({error}). Download it again.") from error
        except OSError as error:
            suggestion = "Check that the archive is complete, and that TMPDIR has free space."
            raise create_file_error(archive, f"cannot be unpacked: {error.strerror}. {suggestion}") from error
        try:
            yield directory
        except PaddlemapError as error:
            error.args = (str(error).replace(str(directory), escape_control_characters(archive)),)
            raise


def _open_decompressed_stream(
    archive: Path, file_kind: FileType
) -> tuple[io.BufferedIOBase, tuple[type[Exception], ...]]:
    """Return the tar stream, and the additional exceptions that its decompressor raises for corrupt data."""
    try:  # Python can be built without these modules
        if file_kind is FileType.XZ:
            import lzma

            return lzma.LZMAFile(archive), (lzma.LZMAError, MemoryError)
        if file_kind is FileType.BZIP2:
            import bz2

            return bz2.BZ2File(archive), (OSError,)
    except ImportError as error:
        raise create_file_error(
            archive, f"needs the module {error.name}, which this Python lacks. Unpack it first."
        ) from None
    return gzip.GzipFile(archive) if file_kind is FileType.GZIP else archive.open("rb"), ()


class _Unpacker:
    def __init__(self, archive: Path, directory: Path) -> None:
        self.archive = archive
        self.directory = directory
        self.max_bytes = FREE_BYTES + MAX_EXPANSION * archive.stat().st_size
        self.unpacked_bytes = 0
        self.links: dict[tuple[str, ...], str] = {}  # targets, relative to the link's directory

    def extract_zip(self) -> None:
        with zipfile.ZipFile(self.archive) as archive:
            members = archive.infolist()
            self.check_limits(len(members), sum(member.file_size for member in members))
            for member in members:
                file_type = member.external_attr >> 28  # the Unix file type, if there is one
                is_link = file_type == 0o12
                if not (is_link or file_type in (0, 0o10)) or member.filename.endswith(("/", "\\")):
                    continue
                # zipfile bounds its memory only for these two methods.
                if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise create_file_error(
                        self.archive, f"is encrypted or not compressed with deflate. {_MANUAL_EXTRACTION_SUGGESTION}"
                    )
                with archive.open(member) as source:
                    if is_link:
                        self.links[self.split_name(member.filename)] = os.fsdecode(source.read(_MAX_LINK_BYTES))
                    else:
                        self.extract_member(member.filename, source, time.mktime((*member.date_time, 0, 0, -1)))

    def extract_tar(self, file_kind: FileType) -> None:
        raw, corruption_errors = _open_decompressed_stream(self.archive, file_kind)
        with raw:
            stream = _TarStream(raw, self, corruption_errors)
            total_bytes = 0
            with tarfile.TarFile(fileobj=stream) as archive:
                for count, member in enumerate(archive, 1):
                    total_bytes += abs(member.size)
                    self.check_limits(count, total_bytes)
                    if member.isreg() and (source := archive.extractfile(member)):
                        self.extract_member(member.name, source, member.mtime)
                    elif member.issym() or member.islnk():
                        parts = self.split_name(member.name)
                        to_root = "../" * (len(parts) - 1) if member.islnk() else ""
                        self.links[parts] = to_root + member.linkname
            while stream.read(_CHUNK_BYTES):  # gzip compares its checksum only at the very end
                pass

    def check_limits(self, members: int, size: int) -> None:
        if members > MAX_MEMBERS:
            raise create_file_error(
                self.archive, f"has more than the limit of {MAX_MEMBERS:,} members. {_MANUAL_EXTRACTION_SUGGESTION}"
            )
        if size > self.max_bytes:
            limit = f"{MAX_EXPANSION} times its size plus {FREE_BYTES >> 20} MiB"
            raise create_file_error(
                self.archive, f"unpacks to more than the limit of {limit}. {_MANUAL_EXTRACTION_SUGGESTION}"
            )

    def split_name(self, name: str) -> tuple[str, ...]:
        name = name.replace("\\", "/")
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if name.startswith("/") or any(part.rstrip(" ") == ".." or os.path.splitdrive(part)[0] for part in parts):
            raise create_file_error(self.archive, f"has a member outside its directory: {name!r}. Get a clean copy.")
        if len(parts) > MAX_PATH_DEPTH:
            raise create_file_error(
                self.archive, f"nests past the limit of {MAX_PATH_DEPTH} directories. {_MANUAL_EXTRACTION_SUGGESTION}"
            )
        return tuple(parts)

    def extract_member(self, name: str, source: IO[bytes], modification_time: float) -> None:
        if not (parts := self.split_name(name)):
            return
        target = self.directory.joinpath(*parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            shutil.copyfileobj(source, file, _CHUNK_BYTES // 2)
            self.unpacked_bytes += file.tell()
        with suppress(OverflowError, OSError):  # `locate` finds a stale program by this time
            os.utime(target, (modification_time, modification_time))

    def copy_link_targets(self) -> None:
        """No link is created on disk, so none can lead out of the temporary directory."""
        for parts, link_target in self.links.items():
            resolved = self.resolve_links(parts)
            source = None if resolved is None else self.directory.joinpath(*resolved)
            if source and os.path.isfile(source):
                status = source.stat()
                self.check_limits(0, self.unpacked_bytes + status.st_size)
                with source.open("rb") as file:
                    self.extract_member("/".join(parts), file, status.st_mtime)
            elif parts and _MODEL_FILE_NAME.fullmatch(parts[-1]) and not parts[-1].startswith("._"):
                problem = f"holds {'/'.join(parts)} as a link to {link_target!r}, which is not a file in the archive"
                raise create_file_error(self.archive, f"{problem}. Pack it again with `tar --dereference`.")

    def resolve_links(self, parts: tuple[str, ...]) -> list[str] | None:
        """The member that `parts` leads to, or None if the path leaves the archive or the links form a cycle."""
        resolved: list[str] = []
        pending, link_count = list(reversed(parts)), 0
        while pending:
            part = pending.pop()
            if part.rstrip(" ") == "..":
                if not resolved:
                    return None
                resolved.pop()
            elif (target := self.links.get((*resolved, part))) is not None:
                link_count += 1
                target_parts = target.replace("\\", "/").split("/", 2 * MAX_PATH_DEPTH)
                if link_count > MAX_LINK_DEPTH or not target_parts[0] or "/" in target_parts[-1]:
                    return None
                pending += reversed(target_parts)
            elif os.path.splitdrive(part)[0] or len(resolved) > MAX_PATH_DEPTH:
                return None
            elif part not in ("", "."):
                resolved.append(part)
        return resolved


class _TarStream(io.RawIOBase):
    """Applies the size limits to tar headers too: tarfile reads an extended header of any declared size."""

    def __init__(
        self, raw: io.BufferedIOBase, unpacker: _Unpacker, corruption_errors: tuple[type[Exception], ...]
    ) -> None:
        self.corruption_errors = corruption_errors
        self.raw = raw
        self.unpacker = unpacker

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= _CHUNK_BYTES:
            raise tarfile.ReadError(f"a header of {size} bytes")
        self.unpacker.check_limits(0, self.raw.tell())
        try:
            return self.raw.read(size)
        except self.corruption_errors as error:
            raise tarfile.ReadError(str(error)) from error

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return self.raw.seek(offset, whence)
        except self.corruption_errors as error:
            raise tarfile.ReadError(str(error)) from error

    def tell(self) -> int:
        return self.raw.tell()
