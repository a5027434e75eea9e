"""Which tunable rewrites to apply, for each layer signature."""

from __future__ import annotations

from collections.abc import Mapping

from paddlemap.core.onnx_ir.graph import Node

_GEOMETRY_ATTRIBUTES = ("strides", "dilations", "group")


class TuningChoices:
    """`overrides` replaces the default for some keys. `defaults` collects every key that the passes ask about."""

    def __init__(self, overrides: Mapping[str, bool] | None = None) -> None:
        self.overrides = dict(overrides or {})
        self.defaults: dict[str, bool] = {}

    def should_apply(self, rule_name: str, node: Node, default: bool) -> bool:
        """Layers with the same operator, shapes and geometry share a key, since they run equally fast."""
        geometry = "".join(f" {name}={node.attrs[name]}" for name in _GEOMETRY_ATTRIBUTES if name in node.attrs)
        key = f"{rule_name}: {node}{geometry}"
        return self.overrides.get(key, self.defaults.setdefault(key, default))


def get_rule_name(key: str) -> str:
    return key.partition(":")[0]
