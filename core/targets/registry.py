"""Look up a built-in or plugin target by name."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from types import ModuleType

from paddlemap.core.errors import InvalidOptionError, PaddlemapError, suggest_closest_name
from paddlemap.core.extensions import get_extensions
from paddlemap.core.targets import TARGET_NAMES
from paddlemap.core.targets.target import Target


def get_target(name: str, plugins: Sequence[ModuleType] = ()) -> Target:
    """Return the target called `name`, in any letter case. `_replace` derives a new target from it."""
    targets: dict[str, Target] = {}
    for target in get_extensions(plugins, Target):
        if target.name.lower() in (*TARGET_NAMES, *targets):
            raise PaddlemapError(f"The target {target.name} is defined twice. Give the plugin's target another name.")
        targets[target.name.lower()] = target
    name = name.lower()
    if name in TARGET_NAMES:
        module = importlib.import_module(f"paddlemap.core.targets.{name.replace('-', '_')}")
        return get_extensions([module], Target)[0]
    if name not in targets:
        raise InvalidOptionError(f"There is no target {name!r}.{suggest_closest_name(name, [*TARGET_NAMES, *targets])}")
    return targets[name]
