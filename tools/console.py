"""Print tables and color on a terminal, and plain text in a pipe. Text from a model is escaped."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from paddlemap.core.errors import escape_control_characters

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TextIO

    from rich.console import Console

_SPINNER_DELAY_SECONDS = 1.0


class OutputWriteError(Exception):
    """Writing to standard output failed, for example because the disk is full."""


def _create_console(stream: TextIO) -> Console:
    from rich.console import Console

    return Console(file=stream, markup=False, emoji=False, highlight=False)


def _escape_text(text: object, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return escape_control_characters(text).encode(encoding, "backslashreplace").decode(encoding)


def _write_text(text: object, style: str, stream: TextIO) -> None:
    if style and stream.isatty():
        _create_console(stream).print(_escape_text(text, stream), style=style, soft_wrap=True)
    else:
        print(_escape_text(text, stream), file=stream, flush=True)


def print_message(text: object = "", style: str = "") -> None:
    try:
        _write_text(text, style, sys.stdout)
    except BrokenPipeError:
        raise
    except OSError as os_error:
        raise OutputWriteError(f"Cannot write to standard output: {os_error.strerror}.") from None


def print_error(text: object) -> None:
    _write_text(f"error: {text}", "red", sys.stderr)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [[_escape_text(cell, sys.stdout).replace("\n", " ") for cell in row] for row in rows]
    if sys.stdout.isatty():
        from rich import box
        from rich.table import Column, Table

        columns = (Column(name, overflow="fold") for name in header)
        rich_table = Table(*columns, box=box.SIMPLE_HEAD, header_style="bold cyan", show_edge=False, pad_edge=False)
        for row in cells:
            rich_table.add_row(*row)
        _create_console(sys.stdout).print(rich_table)
        return
    widths = [max(map(len, column)) for column in zip(header, *cells)]
    for line in (header, *cells):
        print_message("  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip())


def print_json(document: Any) -> None:
    import json

    print_message(json.dumps(_convert_to_json_types(document), indent=2, default=str))


def _convert_to_json_types(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _convert_to_json_types(item) for key, item in value.items()}
    return [_convert_to_json_types(item) for item in value] if isinstance(value, (list, tuple)) else value


@contextmanager
def show_progress(subject: str) -> Iterator[Callable[[str], None]]:
    """On a terminal, show the current stage and a spinner after `_SPINNER_DELAY_SECONDS`, with a bar for `N/M`."""
    if not sys.stderr.isatty():
        yield lambda stage: None
        return
    import re
    import threading

    from rich.columns import Columns
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    label = Text(_escape_text(subject, sys.stderr))
    status = _create_console(sys.stderr).status(label)
    timer = threading.Timer(_SPINNER_DELAY_SECONDS, status.start)

    def show_stage(stage: str) -> None:
        label.plain = _escape_text(f"{subject}: {stage}", sys.stderr)
        counts = re.search(r"(\d+)/(\d+)$", stage)
        status.update(Columns([label, ProgressBar(int(counts[2]), int(counts[1]), width=30)]) if counts else label)

    timer.start()
    try:
        yield show_stage
    finally:
        timer.cancel()
        timer.join()
        status.stop()


def format_size(byte_count: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if byte_count >= scale:
            return f"{byte_count / scale:.1f} {unit}"
    return f"{byte_count} bytes"
