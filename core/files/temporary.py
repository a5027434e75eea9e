"""Temporary directories. Those that a killed process leaves are removed when the next one is created."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from paddlemap.core.files.lock import LockUnsupportedError, lock_file

_NAME_BYTES = 8


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a private directory. Its lock file is held while it is in use."""
    root = Path(tempfile.gettempdir())
    for lock in root.glob(f"paddlemap-{'[0-9a-f]' * 2 * _NAME_BYTES}.lock"):
        with (
            suppress(OSError),
            lock_file(lock, wait=False),
        ):  # fails if the directory is in use or belongs to another user
            shutil.rmtree(lock.with_suffix(""))
    directory = root / f"paddlemap-{os.urandom(_NAME_BYTES).hex()}"
    with ExitStack() as stack:
        with suppress(LockUnsupportedError):  # without a lock file, no other process removes the directory
            stack.enter_context(lock_file(directory.with_suffix(".lock")))
        try:
            directory.mkdir(mode=0o700)
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)
