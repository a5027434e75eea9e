"""The metadata in which a file records its measured choices."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress

from paddlemap.core.errors import PaddlemapError

_KEY = "paddlemap.tuning"


def record_choices(metadata: Mapping[str, str], choices: Mapping[str, bool]) -> dict[str, str]:
    return {**metadata, _KEY: json.dumps(dict(choices), sort_keys=True)} if choices else dict(metadata)


def read_choices(metadata: Mapping[str, str]) -> dict[str, bool]:
    """Return the choices that differ from the defaults."""
    with suppress(ValueError, RecursionError):
        choices = json.loads(metadata.get(_KEY, "{}"))
        if isinstance(choices, dict) and all(isinstance(choice, bool) for choice in choices.values()):
            return choices
    raise PaddlemapError(f"The model's metadata {_KEY} is damaged. Export the model again.")
