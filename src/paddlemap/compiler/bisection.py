"""Find the pass that makes a model fail a check."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from paddlemap.compiler.compilation import Source
from paddlemap.compiler.plan import Plan
from paddlemap.core.errors import PaddlemapError
from paddlemap.core.files.temporary import create_temporary_directory
from paddlemap.core.writer import model_writer
from paddlemap.core.writer.serializer import ModelProtoBuilder


@contextmanager
def write_temporary_model(proto_builder: ModelProtoBuilder) -> Iterator[Path]:
    with create_temporary_directory() as directory:
        yield model_writer.write_temporary_file(proto_builder, directory / "export.onnx")


def find_faulty_pass(
    source: Source, plan: Plan, has_failure: Callable[[Path], bool], suspects: Sequence[str] | None = None
) -> str | None:
    """Return the first of `suspects`, by default all passes, after which `has_failure` is true of the file.

    It must be true with all of them. Return None if it is true without any, or if a trial raises.
    """
    plan, names = plan.replace_options(dump_passes=None), list(plan.list_passes() if suspects is None else suspects)

    def fails_with_first(pass_count: int) -> bool:
        with write_temporary_model(source.compile(plan.disable_pass(*names[pass_count:])).proto_builder) as path:
            return has_failure(path)

    with suppress(PaddlemapError):
        if names and not fails_with_first(0):
            return names[bisect.bisect_left(range(len(names)), True, lo=1, key=fails_with_first) - 1]
    return None
