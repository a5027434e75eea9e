"""Which tunable rewrites to apply, for each layer signature."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from paddlemap.core.builder.builder import get_builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.infrastructure.base import Pass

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
        return self.get_choice(key, default)

    def get_choice(self, key: str, default: bool) -> bool:
        return self.overrides.get(key, self.defaults.setdefault(key, default))

    def list_unused_keys(self) -> list[str]:
        return [key for key in self.overrides if key not in self.defaults]


class ChoicePass(Pass):
    """A pass `function(graph, g, choices)` that consults the choices of the compilation."""

    def __call__(self, graph: Graph, choices: TuningChoices | None = None) -> bool:
        try:
            return self.function(graph, get_builder(graph), choices or TuningChoices()) is not False
        except Exception as error:
            self.reraise(error)


def create_tensor_keys(graph: Graph) -> dict[Value, str]:
    """Return a unique name for each input and result in `graph`, which does not depend on the index of its node."""
    keys, counts = {}, Counter[str]()
    for value in (*graph.inputs, *(value for node in graph.walk() for value in node.outputs)):
        name = value.name or (f"{value.node.layer}/{value.node.op}" if value.node else "")
        counts[name] += 1
        keys[value] = name if counts[name] == 1 else f"{name}#{counts[name]}"
    return keys


def get_rule_name(key: str) -> str:
    return key.partition(":")[0]
