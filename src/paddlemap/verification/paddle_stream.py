"""Run a Paddle model on many feeds, concurrently with the caller."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddlemap.core.files.temporary import create_temporary_directory
from paddlemap.core.tensors.dtypes import Array
from paddlemap.verification.paddle_runner import PaddleRunner


class PaddleStream(NamedTuple):
    runner: PaddleRunner
    directory: Path

    def submit_feed(self, feed: Mapping[str, Array]) -> None:
        self.runner.submit_feed(self.directory, {var: feed[var.name] for var in self.runner.program.body.args})

    def receive_outputs(self) -> list[Array]:
        self.runner.wait_for_outputs(self.directory)
        return [np.load(self.directory / f"output{i}.npy") for i in range(len(self.runner.program.body.results))]


@contextmanager
def open_paddle_stream(runner: PaddleRunner) -> Iterator[PaddleStream]:
    """The runner's process ends with the stream, since a run may still be in progress after an error."""
    with create_temporary_directory() as directory, runner.process:
        runner.write_job(directory, [var.name for var in runner.program.body.args])
        yield PaddleStream(runner, directory)
