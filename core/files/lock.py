"""A lock between threads and processes that the system releases if its holder dies."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


class LockUnsupportedError(OSError):
    """The file system has no file locks, as some NFS, Lustre and FUSE mounts do not."""


if sys.platform == "win32":
    import msvcrt

    @contextmanager
    def lock_file(path: Path, *, wait: bool = True) -> Iterator[BinaryIO]:
        try:
            with path.open("a+b", buffering=0) as file:
                file.seek(0)
                while True:
                    try:
                        msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
                        break
                    except OSError as error:
                        if error.errno != errno.EDEADLOCK:  # raised after a timeout of ten seconds
                            raise
                yield file
        finally:
            with suppress(OSError):  # fails while another process waits for the lock
                if not path.stat().st_size:
                    path.unlink()

else:
    import fcntl

    @contextmanager
    def lock_file(path: Path, *, wait: bool = True) -> Iterator[BinaryIO]:
        """The lock file `path`, open for appending. It is removed afterwards if it is empty.

        If another holds it, this waits, or else raises OSError.
        """
        while True:
            with open(path, "a+b", buffering=0, opener=_open_without_symlinks) as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                except OSError as error:
                    if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL):
                        raise
                    if not os.fstat(file.fileno()).st_size:
                        path.unlink(missing_ok=True)
                    raise LockUnsupportedError(*error.args) from error
                if not _is_same_file(file, path):  # the previous holder removed it
                    continue
                try:
                    yield file
                finally:
                    if not os.fstat(file.fileno()).st_size:
                        path.unlink(missing_ok=True)
                return

    def _open_without_symlinks(path: str, flags: int) -> int:
        return os.open(path, flags | os.O_NOFOLLOW, 0o666)

    def _is_same_file(file: BinaryIO, path: Path) -> bool:
        with suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(file.fileno()), path.stat())
        return False
