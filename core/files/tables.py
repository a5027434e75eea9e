"""Generated tables with one `name<TAB>JSON` row a line. A row is parsed only when it is asked for."""

from __future__ import annotations

import json
from functools import cached_property
from pathlib import Path
from typing import Any


class Table:
    def __init__(self, module_path: str, name: str) -> None:
        self._path = Path(module_path).with_name(name)

    @cached_property
    def rows(self) -> dict[str, str]:
        return dict(line.split("\t") for line in self._path.read_text("utf-8").splitlines())

    def get(self, name: str) -> Any:
        return json.loads(self.rows[name]) if name in self.rows else None
