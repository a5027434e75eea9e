"""Wall time and peak memory of a whole process."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

Command = Sequence[str | Path]
TIMEOUT_SECONDS = 600

# Linux starts a child's peak memory at its parent's, so a bare interpreter starts the timed process.
LAUNCHER = f"""
import os, signal, sys, time
start = time.perf_counter()
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGKILL))
signal.alarm({TIMEOUT_SECONDS})
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024, os.waitstatus_to_exitcode(status))
"""


class Measurement(NamedTuple):
    seconds: float
    mib: float
    error: str | None


def truncate_message(text: object) -> str:
    """Return the last 200 characters of `text`, on one line."""
    return " ".join(str(text).split())[-200:]


def measure_command(command: Command) -> Measurement:
    launcher: Command = [sys.executable, "-I", "-S", "-c", LAUNCHER, *command]
    with tempfile.TemporaryDirectory() as directory:  # paddle2onnx leaves files in its working directory
        completed = subprocess.run(launcher, capture_output=True, text=True, errors="replace", cwd=directory)
    if completed.returncode:
        return Measurement(0, 0, f"cannot start: {truncate_message(completed.stderr)}")
    seconds, mib, status = completed.stdout.split()
    return Measurement(
        float(seconds), float(mib), None if status == "0" else f"exit {status}: {truncate_message(completed.stderr)}"
    )


def measure_interleaved(jobs: dict[str, tuple[Command, Path | None]], repeats: int) -> dict[str, Measurement]:
    """Return the median time and peak memory of each (command, output path). Interleaving cancels machine drift."""
    measurements: dict[str, list[Measurement]] = {name: [] for name in jobs}
    for _ in range(repeats):
        for name, (command, output) in jobs.items():
            if measurements[name] and measurements[name][-1].error:
                continue
            if output:
                output.unlink(missing_ok=True)
            os.sync()  # flush the previous run's file before timing
            measurements[name].append(measure_command(command))
    return {
        name: Measurement(
            statistics.median(measurement.seconds for measurement in runs),
            max(measurement.mib for measurement in runs),
            runs[-1].error,
        )
        for name, runs in measurements.items()
    }
