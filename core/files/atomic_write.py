"""Replace an output atomically: the old model stays valid until the new one is complete.

Writers of one output serialize on a lock file. It is also a journal of the data files that may become unused: the
new one if the save fails, the old one if it succeeds. The same cleanup ends each save and, after a crash, starts the
next. On a file system without locks, each writer has unique temporary names and an in-memory journal.
"""

from __future__ import annotations

import errno
import io
import itertools
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from paddlemap.core.errors import PaddlemapError, escape_control_characters
from paddlemap.core.files.lock import LockUnsupportedError, lock_file
from paddlemap.core.files.operations import remove_file, replace_file, sync_file
from paddlemap.core.onnx_format.external_data import is_onnx_model, read_references

PRODUCER = "paddlemap"  # only the data file of a model with this producer_name is ever removed


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    """Reject an output path that is a directory or one of `inputs`."""
    if os.path.isdir(path):
        raise create_write_error(path, f"it is a directory. Name a file, such as {path / 'model.onnx'}.")
    for source in inputs:
        with suppress(OSError):  # a file that does not exist is not the same as any
            if path.samefile(source):
                raise create_write_error(path, f"it is the input {source}. Choose another output path.")


def check_replaceable(path: Path) -> None:
    """Refuse to write a model over a regular file that is neither empty nor an ONNX model."""
    try:
        if os.path.isfile(path) and path.stat().st_size and not is_onnx_model(path):
            raise create_write_error(
                path, "it exists and is not an ONNX model. Choose another output path, or delete it first."
            )
    except OSError as error:
        raise create_write_error(path, f"{error.strerror}. Check the path and its permissions.") from error


def save_atomically(
    path: Path,
    write: Callable[[BinaryIO, str | None], None],
    write_data: Callable[[BinaryIO], None] | None = None,
    *,
    data_name: str | None = None,
) -> Path | None:
    """Write the external data, if any, then call `write(file, name of the data file)` and rename into place.

    Returns the data file beside `path`. It is called `data_name` or OUT.data, with a number if another file has that
    name. `write` and `write_data` may be called more than once.
    """
    check_output(path, ())
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            _write_to_stream(path, write, write_data)
            return None
        target = Path(os.path.realpath(path))
        if data_name is not None and (not _is_base_name(data_name) or data_name == target.name):
            raise create_write_error(
                path, f"{data_name!r} cannot name its data file. Choose another name, without a directory."
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                journal, unique_suffix = stack.enter_context(lock_file(get_temporary_path(target, "lock"))), ""
            except LockUnsupportedError:
                journal, unique_suffix = io.BytesIO(), f"-{os.urandom(8).hex()}"
            replacement = _Replacement(path, target, data_name, journal, unique_suffix)
            name = replacement.replace_output(write, write_data)
            if name and next(replacement.iterate_free_names(current=name)) != name:
                # The old model occupied the preferred name until now. A rename of the data file would break the new
                # model for a moment, and onnx.load rejects hard links, so the data is written a second time.
                with suppress(OSError, PaddlemapError):  # the model in place is complete
                    name = replacement.replace_output(write, write_data)
        return path.with_name(name) if name else None
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        suggestion = "Free some space, or write to another disk." if is_full else "Check the path and its permissions."
        raise create_write_error(path, f"{error.strerror or error}. {suggestion}") from error


def _write_to_stream(
    path: Path, write: Callable[[BinaryIO, str | None], None], write_data: Callable[[BinaryIO], None] | None
) -> None:
    """Write into a device or a pipe, which a rename would replace."""
    if write_data and not path.samefile(os.devnull):
        raise create_write_error(path, "the model needs a data file beside it. Write to a regular file.")
    with path.open("wb") as file:
        if write_data:
            write_data(file)
        write(file, f"{path.name}.data" if write_data else None)


class _Replacement:
    """One save, with the lock held."""

    def __init__(self, path: Path, target: Path, data_name: str | None, journal: BinaryIO, unique_suffix: str) -> None:
        self.target = target
        self.default_data_name = _replace_surrogates(f"{target.name}.data")
        self.data_name = _replace_surrogates(data_name or self.default_data_name)
        self.journal = journal
        self.new_model = get_temporary_path(target, f"model{unique_suffix}")
        # Loaders look for the data beside the path that they are given, and onnx.load rejects a linked data file.
        # So a symbolic link into another directory gets a copy beside it.
        link = Path(os.path.realpath(path.parent), path.name)
        self.model_paths = [target] if link.parent == target.parent else [target, link]
        self.new_data = [get_temporary_path(model, f"data{unique_suffix}") for model in self.model_paths]

    def replace_output(
        self, write: Callable[[BinaryIO, str | None], None], write_data: Callable[[BinaryIO], None] | None
    ) -> str | None:
        self.remove_unused_files()
        active_name = None
        try:
            name = self.write_data_files(write_data) if write_data else None
            with self.create_file(self.new_model) as file:
                write(file, name)
            if self.target.exists():
                for model in self.model_paths:
                    for old in self.find_old_data_files(model):
                        self.add_journal_entry(old.name, old)
            replace_file(self.new_model, self.target)
            active_name = name
        finally:
            self.remove_unused_files(keep=active_name)
        return name

    @contextmanager
    def create_file(self, path: Path) -> Iterator[BinaryIO]:
        """A new file with the old output's permissions, so that private weights stay private. It is synced at exit."""
        with path.open("xb") as file:
            with suppress(OSError):  # there is no old output, or the disk has no permissions
                path.chmod(self.target.stat().st_mode & 0o777)
            yield file
            sync_file(file)

    def iterate_free_names(self, current: str | None = None) -> Iterator[str]:
        """The available names for the data file, in order of preference. `current` counts as available."""
        stem, suffix = os.path.splitext(self.data_name)
        for number in itertools.count():
            name = f"{stem}.{number}{suffix}" if number else self.data_name
            is_taken = any(os.path.lexists(model.with_name(name)) or name == model.name for model in self.model_paths)
            if name == current or not is_taken:
                yield name

    def write_data_files(self, write_data: Callable[[BinaryIO], None]) -> str:
        for temporary in self.new_data:
            with self.create_file(temporary) as file:
                write_data(file)
        names = self.iterate_free_names()
        while True:
            name = next(names)
            with suppress(FileExistsError):  # the writer of another output may choose the same name
                for temporary in self.new_data:
                    self.add_journal_entry(name, temporary)
                    temporary.with_name(name).touch(exist_ok=False)
                for temporary in self.new_data:
                    replace_file(temporary, temporary.with_name(name))
                return name

    def find_old_data_files(self, model: Path) -> list[Path]:
        """The data files that an earlier export wrote beside `model`, which is about to be replaced."""
        splits = map(os.path.splitext, (self.data_name, self.default_data_name))
        name_pattern = "|".join(rf"{re.escape(stem)}(\.\d+)?{re.escape(suffix)}" for stem, suffix in splits)
        with suppress(OSError):  # keep files that cannot be read
            if names := [name for name in os.listdir(model.parent) if re.fullmatch(name_pattern, name)]:
                producer, locations = read_references(model)
                if producer == PRODUCER:
                    return [model.with_name(name) for name in names if name in locations]
        return []

    def add_journal_entry(self, name: str, file: Path) -> None:
        """Record in the journal that `name` may be removed while it is still `file`."""
        self.journal.write(os.fsencode(f"{_get_file_identity(file.lstat())}/{name}\0"))

    def remove_unused_files(self, keep: str | None = None) -> None:
        for temporary in (self.new_model, *self.new_data):
            remove_file(temporary)
        self.journal.seek(0)
        for entry, model in itertools.product(os.fsdecode(self.journal.read()).split("\0")[:-1], self.model_paths):
            identity, _, name = entry.partition("/")
            if name == keep or not _is_base_name(name):
                continue
            with suppress(OSError):  # keep files that cannot be read
                path = model.with_name(name)
                status = path.lstat()
                is_journaled = (
                    _get_file_identity(status) == identity or status.st_size == 0
                )  # empty: reserved but not yet written
                if is_journaled and stat.S_ISREG(status.st_mode) and not self.is_used(name, model):
                    remove_file(path)
        self.journal.seek(0)
        self.journal.truncate(0)

    def is_used(self, name: str, model: Path) -> bool:
        """Return True if `model`, or a model beside it such as a copy of the old one, refers to this data file."""
        return any(
            name in read_references(path).locations
            for path in model.parent.iterdir()
            if (".onnx" in path.name.lower() or path.name.startswith(model.name)) and path.is_file()
        )


def get_temporary_path(target: Path, role: str) -> Path:
    """Return a hidden path that is the same in every run, with a fixed-length name."""
    return target.with_name(f".paddlemap-{zlib.crc32(os.fsencode(target.name.lower())):08x}.{role}")


def _get_file_identity(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"


def _replace_surrogates(name: str) -> str:
    """An ONNX location must be UTF-8, which a file name in GBK, for example, is not."""
    return re.sub(r"[\ud800-\udfff]", "_", name)


def _is_base_name(name: str) -> bool:
    return name not in ("", ".", "..") and "\0" not in name and os.path.basename(name) == name


def create_write_error(path: Path, problem: str) -> PaddlemapError:
    return PaddlemapError(escape_control_characters(f"Cannot write {path}: {problem}"))
