"""Exception types and helpers for error messages."""

from __future__ import annotations

from collections.abc import Iterable


class PaddlemapError(Exception):
    """The model, a file, a plugin or an option is invalid. The message names the cause and the fix."""


class InvalidOptionError(PaddlemapError):
    """An option is invalid, whatever the model. The command exits with status 2."""


class Unsupported(PaddlemapError):
    """Raised by a mapper for arguments that it cannot convert exactly. Lowering adds the operator and its location."""


class NeedsOpset(Unsupported):
    """Raised by a mapper for arguments that require at least `opset`."""

    def __init__(self, opset: int, reason: str = "") -> None:
        super().__init__(f"needs opset {opset}" + (f" for {reason}" if reason else ""))
        self.opset = opset


def escape_control_characters(text: object) -> str:
    """Escape the control characters in untrusted text, so that a terminal does not interpret them."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def suggest_closest_name(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `candidates`, for an "unknown name" message."""
    import difflib

    candidates = list(candidates)
    if matches := difflib.get_close_matches(name, candidates, n=1, cutoff=0.5):
        return f" Did you mean {matches[0]!r}?"
    return f" There are: {', '.join(candidates)}." if 0 < len(candidates) <= 12 else ""


def locate_error(error: BaseException, file: str) -> str:
    """Return `file` with its last line that ran before `error`."""
    import traceback

    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    if isinstance(error, SyntaxError) and error.filename == file:
        lines.append(error.lineno)
    return f"{file}:{lines[-1]}" if lines else file


def create_plugin_error(error: BaseException, file: str, activity: str) -> PaddlemapError:
    location = locate_error(error, file)
    return PaddlemapError(f"The plugin failed at {location} while {activity}: {type(error).__name__}: {error}")
