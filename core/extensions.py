"""Associate mappers, passes and targets with the module that defines them, so that no registry is global."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from types import ModuleType

_ATTRIBUTE = "__paddlemap_extensions__"


def get_loading_module() -> tuple[dict[str, object], str]:
    """Return the namespace of the module whose body is executing, and its current `file:line`.

    The caller may be a helper function of any module. Only the call stack identifies the plugin, because users may
    import it before any export and `auto_map(...)` binds no name in it.
    """
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals, f"{frame.f_code.co_filename}:{frame.f_lineno}"


def add_extensions(namespace: dict[str, object], extensions: Iterable[object]) -> None:
    namespace[_ATTRIBUTE] = (*namespace.get(_ATTRIBUTE, ()), *extensions)  # type: ignore[misc]


def get_extensions[T](modules: Iterable[ModuleType], kind: type[T]) -> list[T]:
    """Return the extensions of type `kind` that the modules registered, in order."""
    entries = (entry for module in dict.fromkeys(modules) for entry in vars(module).get(_ATTRIBUTE, ()))
    return [entry for entry in entries if isinstance(entry, kind)]


def find_extension_modules(plugin: ModuleType) -> list[ModuleType]:
    """Return the modules with extensions among `plugin`, its imported submodules and the modules that these import."""
    prefix = f"{plugin.__name__}."
    submodules = [module for name, module in sorted(sys.modules.copy().items()) if name.startswith(prefix)]
    modules = [plugin, *submodules]
    for module in modules:  # the list grows
        for value in list(vars(module).values()):
            is_definition = inspect.isclass(value) or inspect.isfunction(value)
            imported = sys.modules.get(value.__module__) if is_definition else value
            if isinstance(imported, ModuleType) and imported not in modules and _is_plugin_module(imported):
                modules.append(imported)
    return [module for module in modules if _ATTRIBUTE in vars(module)]


def _is_plugin_module(module: ModuleType) -> bool:
    """A plugin may import a built-in mapper in order to subclass it."""
    return _ATTRIBUTE in vars(module) and module.__name__.partition(".")[0] not in ("paddlemap", "__main__")
