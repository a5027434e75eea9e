import errno
import fcntl
import signal
import subprocess
import sys
import tempfile

import pytest

from paddlemap.core.files.temporary import create_temporary_directory

KILLED_PROCESS_SCRIPT = """
import os, signal
from paddlemap.core.files.temporary import create_temporary_directory
with create_temporary_directory() as directory:
    (directory / "weights").write_text("private")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(autouse=True)
def isolate_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def test_directory_of_killed_process_is_removed(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_PROCESS_SCRIPT]).returncode == -signal.SIGKILL
    assert list(tmp_path.glob("*/weights"))
    with create_temporary_directory():
        pass
    assert not list(tmp_path.iterdir())


def test_active_and_unrelated_directories_are_kept(tmp_path):
    (tmp_path / "paddlemap-mine").mkdir()
    (tmp_path / "paddlemap-mine.lock").touch()
    with create_temporary_directory() as first:
        with create_temporary_directory() as second:
            assert second.stat().st_mode & 0o777 == 0o700
        assert first.is_dir()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["paddlemap-mine", "paddlemap-mine.lock"]


def test_directories_are_removed_without_file_locks(tmp_path, monkeypatch):
    def fail_flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", fail_flock)
    with create_temporary_directory() as first, create_temporary_directory() as second:
        assert first.is_dir() and second.is_dir()
    assert not list(tmp_path.iterdir())
