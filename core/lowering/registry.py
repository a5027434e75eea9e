"""The mappers of one export."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.extensions import get_extensions
from paddlemap.core.lowering.mapper import Registration


class Registry(Mapping[str, Registration]):
    """A read-only mapping. `unmapped` gives the reason why a Paddle operator has no mapper.

    `built_in` is consumed lazily, so that a lookup imports only the modules that it needs.
    """

    def __init__(
        self,
        built_in: Iterable[ModuleType],
        plugins: Iterable[ModuleType] = (),
        unmapped: Mapping[str, str] | None = None,
    ) -> None:
        self.unmapped = unmapped or {}
        self._pending_modules = iter(built_in)
        self._built_in: dict[str, Registration] = {}
        self._from_plugins: dict[str, Registration] = {}
        for entry in get_extensions(plugins, Registration):
            self._add_plugin(entry)

    def _add_plugin(self, entry: Registration) -> None:
        if self.is_plugin(entry.name) or (not entry.replace and entry.name in self):
            existing = self[entry.name]
            suggestion = "Load only one of them." if self.is_plugin(entry.name) else "Pass replace=True to replace it."
            raise PaddlemapError(
                f"The operator {entry.name} has two mappers: {existing.mapper.__name__} ({existing.origin}) and "
                f"{entry.mapper.__name__} ({entry.origin}). {suggestion}"
            )
        self._from_plugins[entry.name] = entry

    def _load_modules_until(self, name: str | None) -> None:
        while name not in self._built_in and (module := next(self._pending_modules, None)):
            for entry in get_extensions([module], Registration):
                if (existing := self._built_in.setdefault(entry.name, entry)) is not entry:
                    raise RuntimeError(f"{entry.name} is mapped at {entry.origin} and {existing.origin}")

    def get_built_in(self, name: str) -> Registration | None:
        self._load_modules_until(name)
        return self._built_in.get(name)

    def is_plugin(self, name: str) -> bool:
        return name in self._from_plugins

    def __getitem__(self, name: str) -> Registration:
        if name in self._from_plugins:
            return self._from_plugins[name]
        self._load_modules_until(name)
        return self._built_in[name]

    def __iter__(self) -> Iterator[str]:
        self._load_modules_until(None)
        return iter(self._built_in | self._from_plugins)

    def __len__(self) -> int:
        return sum(1 for _ in self)
