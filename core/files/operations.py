"""File system operations that behave alike on POSIX and Windows."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO


def sync_file(file: BinaryIO) -> None:
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # the file system has no fsync
            raise


def replace_file(source: Path, destination: Path) -> None:
    """Rename, and sync the directory so that no later rename or removal reaches the disk first."""
    _retry_writable(destination, lambda: source.replace(destination))
    with suppress(OSError):  # Windows cannot open a directory
        descriptor = os.open(destination.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_file(path: Path) -> None:
    _retry_writable(path, lambda: path.unlink(missing_ok=True))


def _retry_writable(path: Path, operation: Callable[[], object]) -> None:
    """Windows neither removes nor replaces a read-only file."""
    try:
        operation()
    except PermissionError:
        if not path.is_file() or (mode := path.stat().st_mode) & stat.S_IWUSR:
            raise
        path.chmod(mode | stat.S_IWUSR)
        try:
            operation()
        except OSError:
            path.chmod(mode)
            raise
