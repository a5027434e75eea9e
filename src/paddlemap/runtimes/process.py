"""A subprocess that runs pickled calls, since runtimes crash, hang, print, and may belong to another Python."""

from __future__ import annotations

import importlib
import os
import pickle
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from paddlemap.core.errors import PaddlemapError, escape_control_characters
from paddlemap.core.files.temporary import create_temporary_directory

_PACKAGES = ("paddlemap", "paddlemap.core", "paddlemap.mappers", "paddlemap.tools")
_LOG_TAIL_LENGTH = 600


class WorkerExitedError(PaddlemapError):
    """The process ended during a call. The message says how, and has the end of its output."""


class WorkerProcess(ExitStack):
    """It starts with the first call, and again after it has exited. Leaving the context ends it.

    `command` starts an interpreter. Unless `keeps_working_directory` is set, it runs in a temporary directory.
    """

    def __init__(self, command: Sequence[str], *, keeps_working_directory: bool = False) -> None:
        super().__init__()
        self._command, self._keeps_working_directory = command, keeps_working_directory
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            directory = self.enter_context(create_temporary_directory())
            self._log_path = directory / "log"
            packages = [f"{name}={importlib.import_module(name).__file__}" for name in _PACKAGES]
            self._process = subprocess.Popen(
                [*self._command, "-P", Path(__file__).with_name("call_worker.py"), *packages],
                cwd=None if self._keeps_working_directory else directory,
                env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.enter_context(self._log_path.open("ab")),
            )
            self.callback(self._stop_process)
        return self._process

    def _stop_process(self) -> None:
        process, self._process = self._process, None
        assert process is not None
        with suppress(OSError), process:
            process.kill()

    def call[Result](self, function: Callable[..., Result], *arguments: Any, timeout: float | None = None) -> Result:
        """Return `function(*arguments)`. A PaddlemapError is raised again here; any other error ends the process."""
        process = self.start()
        assert process.stdin and process.stdout
        timer = threading.Timer(timeout or threading.TIMEOUT_MAX, process.kill)
        timer.start()
        try:
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            result: Result
            result, error = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status, log = process.wait(), self._log_path.read_text(errors="replace").strip()[-_LOG_TAIL_LENGTH:]
            cause = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
            cause = f"did not finish in {timeout:g} s" if timer.finished.is_set() else cause
            self.close()
            raise WorkerExitedError(escape_control_characters(f"{cause}{log and ': '}{log}")) from None
        finally:
            timer.cancel()
        if error is not None:
            raise PaddlemapError(error)
        return result
