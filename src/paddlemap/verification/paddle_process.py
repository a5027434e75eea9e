"""The subprocess that runs Paddle, which aborts its process on many invalid inputs and takes seconds to import."""

from __future__ import annotations

import json
import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from paddlemap.core.errors import PaddlemapError, escape_control_characters
from paddlemap.core.files.paths import PathLike
from paddlemap.core.files.temporary import create_temporary_directory
from paddlemap.verification.environment import get_paddle_command


class PaddleProcess(ExitStack):
    """It starts with the first job, and again after a job has failed. Leaving the context ends it."""

    def __init__(self, python: PathLike | None) -> None:
        super().__init__()
        self.python, self.executable = python, ""
        self._process: subprocess.Popen[bytes] | None = None

    def _start_worker(self) -> subprocess.Popen[bytes]:
        command = get_paddle_command(self.python)
        self.executable, directory = command[0], self.enter_context(create_temporary_directory())
        self._log_path = directory / "log"
        try:
            process = subprocess.Popen(
                [*command, Path(__file__).with_name("worker.py")],
                bufsize=0,
                cwd=directory,  # search paths can include the working directory, which must not be the model's
                env=os.environ | {"TMPDIR": str(directory)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.enter_context(self._log_path.open("ab")),
            )
        except OSError as error:
            raise PaddlemapError(
                f"The Python {self.executable} cannot be started: {error.strerror}. "
                "Give --python an interpreter, such as ENV/bin/python."
            ) from None
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def submit_job(self, directory: Path, lods: Sequence[object]) -> None:
        """Start a run of the job in `directory`. `lods` has the LoD of each input."""
        self._process = self._process or self._start_worker()
        assert self._process.stdin
        with suppress(OSError):  # `wait_for_job` reports a worker that has exited
            self._process.stdin.write(json.dumps([str(directory), lods]).encode() + b"\n")

    def wait_for_job(self) -> str | None:
        """Return the error message, if the job failed."""
        assert self._process and self._process.stdout
        if self._process.stdout.readline() == b"done\n":
            os.truncate(self._log_path, 0)
            return None
        error_message = _extract_error_message(self._process.wait(), self._log_path.read_text(errors="replace"))
        self._process = None
        self.close()
        return error_message


def _extract_error_message(status: int, log: str) -> str:
    """Return the error lines of Paddle's stderr."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    errors = [line for line in lines if re.match(r"\w+Error: (?!In user code|$)|\[operator <", line)]
    exit_message = [f"it ended with status {status}"]
    return escape_control_characters(" ".join(errors[-2:] or (lines[-1:] if status > 0 else []) or exit_message)[:600])
