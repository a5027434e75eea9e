"""The small files that commands write."""

from __future__ import annotations

from pathlib import Path
from typing import BinaryIO

from paddlemap.core.files.atomic_write import save_atomically


def write_file(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""

    def write_content(file: BinaryIO, _data_name: str | None) -> None:
        file.write(content)

    save_atomically(path, write_content)
