"""The operators that convert, for `paddlemap ops` and the manual."""

from __future__ import annotations

from typing import NamedTuple

from paddlemap.core.lowering.registry import Registry
from paddlemap.core.paddle_ir import signatures
from paddlemap.core.readers.paddle.legacy_upgrades import get_current_name

_CONTROL_FLOW = {"if": ["conditional_block"], "while": []}
# An attribute or an input of the legacy operator selects these.
_SPLIT_LEGACY_OPS = {
    "repeat_interleave_with_tensor_index": "repeat_interleave",
    "set_value_with_tensor": "set_value",
    "split_with_num": "split",
    "tril": "tril_triu",
    "triu": "tril_triu",
}
_CONTROL_FLOW_LIMITS = "each value keeps one dtype on every path; tensor arrays inside need opset 13"


class OperatorEntry(NamedTuple):
    name: str
    legacy_names: list[str]  # in files of Paddle 1 and 2, where they differ
    get_min_opset: int
    limits: str
    plugin: str  # where a plugin registered it


def list_operators(registry: Registry) -> list[OperatorEntry]:
    legacy_names = {name: [legacy_name] for name, legacy_name in _SPLIT_LEGACY_OPS.items()}
    for legacy_name in signatures.LEGACY_OPS.rows:
        if (name := get_current_name(legacy_name)) != legacy_name:
            legacy_names.setdefault(name, []).append(legacy_name)
    entries = [OperatorEntry(name, names, 7, _CONTROL_FLOW_LIMITS, "") for name, names in _CONTROL_FLOW.items()]
    for name, entry in registry.items():
        plugin = entry.origin if registry.is_plugin(name) else ""
        entries.append(
            OperatorEntry(
                name, legacy_names.get(name, []), entry.mapper.get_min_opset(name), entry.mapper.limits, plugin
            )
        )
    return sorted(entries)
