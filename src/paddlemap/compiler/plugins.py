"""Find and load the plugin modules of one export. A plugin is code that the user chose; a model never brings any."""

from __future__ import annotations

import importlib
import itertools
import os
import sys
from collections.abc import Iterable
from functools import lru_cache
from importlib import metadata, util
from pathlib import Path
from types import ModuleType

from paddlemap.core.errors import PaddlemapError, create_plugin_error
from paddlemap.core.extensions import find_extension_modules
from paddlemap.options.types import Plugin

ENTRY_POINTS = "paddlemap.mappers"
_file_numbers = itertools.count()


def load_plugins(requested_plugins: Iterable[Plugin], installed: bool = True) -> list[ModuleType]:
    """Return the installed and the requested plugins, each with the modules that it imports mappers from."""
    names = _list_installed_plugins(tuple(map(_get_directory_version, sys.path))) if installed else ()
    modules = [module for name in names for module in find_extension_modules(_import_plugin(name))]
    modules_by_path = {Path(module.__file__).resolve(): module for module in modules if module.__file__}
    for plugin in requested_plugins:
        extension_modules = find_extension_modules(_load_plugin(plugin, modules_by_path))
        if not extension_modules:
            raise PaddlemapError(
                f"The plugin {plugin} registers no mapper, pass or target. It needs @register, auto_map, "
                "register_pass or register_target."
            )
        modules += extension_modules
    return modules


def _get_directory_version(path: str) -> tuple[str, int]:
    try:
        return os.path.abspath(path), os.stat(path or ".").st_mtime_ns
    except OSError:
        return path, 0


@lru_cache(maxsize=1)
def _list_installed_plugins(search_path_version: object) -> list[str]:
    """The search reads a file of every installed package, so it is repeated only after an installation."""
    if not any(ENTRY_POINTS in (package.read_text("entry_points.txt") or "") for package in metadata.distributions()):
        return []  # without parsing each file
    return sorted({entry_point.module for entry_point in metadata.entry_points(group=ENTRY_POINTS)})


def _load_plugin(plugin: Plugin, modules_by_path: dict[Path, ModuleType]) -> ModuleType:
    if isinstance(plugin, ModuleType):
        return plugin
    name = os.fspath(plugin)
    if all(part.isidentifier() for part in name.split(".")) and not name.lower().endswith(".py"):
        # A console script's sys.path lacks the working directory, which usually contains the plugin.
        if not os.path.isfile(f"{name}.py"):
            return _import_plugin(name)
        name += ".py"
    path = Path(name).resolve()
    if path not in modules_by_path:
        modules_by_path[path] = _run_file(Path(name))
    return modules_by_path[path]


def _import_plugin(name: str) -> ModuleType:
    spec = None
    try:
        spec = util.find_spec(name)
        if spec is not None:
            return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if not (isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")):
            raise create_plugin_error(error, (spec and spec.origin) or name, "loading") from error
    raise PaddlemapError(f"There is no plugin module {name!r}. Install it, or give the path of its .py file.")


def _run_file(path: Path) -> ModuleType:
    """Execute the file as a new module that is private to this export."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise PaddlemapError(f"The plugin {path} cannot be read: {error.strerror}.") from None
    module = ModuleType(f"paddlemap_plugin_{next(_file_numbers)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up while they are defined
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise create_plugin_error(error, str(path), "loading") from error
    finally:
        del sys.modules[module.__name__]
    return module
