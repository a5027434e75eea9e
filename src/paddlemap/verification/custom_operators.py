"""Find the shared libraries that hold a model's custom operators."""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from paddlemap.core.files.paths import PathLike
from paddlemap.core.paddle_ir.program import Program, walk_ops
from paddlemap.core.readers.paddle.locate import ModelFiles
from paddlemap.core.readers.paddle.reader import read_program

_REGISTRATION_SYMBOL = b"OpMetaInfoBuilder"  # PD_BUILD_OP calls it


def list_custom_operators(program: Program) -> list[str]:
    return list(dict.fromkeys(op.name for op in walk_ops(program.body) if op.is_custom))


def attach_libraries(files: ModelFiles, libraries: Sequence[PathLike], python: PathLike | None) -> ModelFiles:
    """Return `files` with `libraries`. The default is those that this process has loaded, if its Paddle will run."""
    if not (libraries or python) and "paddle" in sys.modules:
        libraries = _find_loaded_libraries(list_custom_operators(read_program(files)))
    return files._replace(custom_op_libraries=tuple(map(os.path.abspath, libraries)))


def _find_loaded_libraries(names: Sequence[str]) -> list[str]:
    """Paddle keeps no list of them, so search the mapped files. Only Linux lists those."""
    if not names or not (maps := Path("/proc/self/maps")).exists():
        return []
    paddle_directory = os.path.dirname(os.path.realpath(sys.modules["paddle"].__file__ or "")) + os.sep
    paths = dict.fromkeys(line.split(maxsplit=5)[-1] for line in os.fsdecode(maps.read_bytes()).splitlines())
    candidates = (path for path in paths if path.endswith(".so") and not path.startswith(paddle_directory))
    return [path for path in candidates if _defines_operator(path, names)]


def _defines_operator(path: str, names: Sequence[str]) -> bool:
    with suppress(OSError), open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(_REGISTRATION_SYMBOL) >= 0 and any(
            content.find(f"{name}\0".encode()) >= 0 for name in names
        )
    return False
