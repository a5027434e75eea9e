"""Replace several files of one directory together or not at all.

One of them, the index, names the others. It is removed first and installed last, so it never names a mixture of old
and new files. A failure restores the old files; after a crash, the next replacement does.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from pathlib import Path

from paddlemap.core.files.atomic_write import create_write_error, get_temporary_path
from paddlemap.core.files.lock import LockUnsupportedError, lock_file
from paddlemap.core.files.operations import replace_file
from paddlemap.core.files.small_files import write_file


def replace_file_set(
    index_path: Path, write_files: Callable[[Path], None], list_old_files: Callable[[list[str]], Collection[str]]
) -> None:
    """`write_files` fills an empty directory. `list_old_files` gets the new names, and returns those to remove."""
    try:
        index_path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_file(get_temporary_path(index_path, "lock")))
                transaction = _Transaction(index_path, "set")
            except LockUnsupportedError:
                transaction = _Transaction(index_path, f"set-{os.urandom(8).hex()}")
            transaction.clean_up()
            stack.callback(transaction.clean_up)
            transaction.new_directory.mkdir(parents=True)
            write_files(transaction.new_directory)
            new_names = os.listdir(transaction.new_directory)
            transaction.commit_files(new_names, list_old_files(new_names))
    except OSError as error:
        problem = f"{error.strerror or error}. Check the path, its permissions and the free space."
        raise create_write_error(index_path, problem) from error


class _Transaction:
    def __init__(self, index_path: Path, role: str) -> None:
        self.directory, self.index_name = index_path.parent, index_path.name
        self.root = get_temporary_path(index_path, role)
        self.new_directory, self.old_directory, self.journal = self.root / "new", self.root / "old", self.root / "names"

    def commit_files(self, new_names: list[str], old_names: Collection[str]) -> None:
        self.old_directory.mkdir()
        for name in new_names:
            with suppress(OSError):  # private weights stay private, where there is an old file
                shutil.copymode(self.directory / name, self.new_directory / name)
        write_file(self.journal, os.fsencode("\0".join(new_names)))
        for name in reversed(self._sort_index_last({*new_names, *old_names})):
            if os.path.lexists(self.directory / name):
                replace_file(self.directory / name, self.old_directory / name)
        for name in self._sort_index_last(new_names):
            replace_file(self.new_directory / name, self.directory / name)

    def clean_up(self) -> None:
        """Roll back an incomplete commit, and remove the temporary files."""
        if self.journal.exists() and (self.new_directory / self.index_name).exists():
            for name in map(os.path.basename, os.fsdecode(self.journal.read_bytes()).split("\0")):
                if not (self.new_directory / name).exists() and (self.directory / name).exists():
                    replace_file(self.directory / name, self.new_directory / name)
            for name in self._sort_index_last(os.listdir(self.old_directory)):
                replace_file(self.old_directory / name, self.directory / name)
        self.journal.unlink(missing_ok=True)
        shutil.rmtree(self.root, ignore_errors=True)

    def _sort_index_last(self, names: Collection[str]) -> list[str]:
        return sorted(names, key=lambda name: (name == self.index_name, name))
