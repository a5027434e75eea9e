"""Check a custom node's ports and dtypes against an op-info library."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from paddlemap.core.errors import escape_control_characters, suggest_closest_name
from paddlemap.core.op_info.ini import Section, quote_text
from paddlemap.core.op_info.library import Library
from paddlemap.core.op_info.schema import DTYPES, DeclaredPort, list_declared_ports


class CustomNode(NamedTuple):
    """One numpy dtype name per tensor, or None if it is omitted or unknown. Counts are keyed by port name."""

    op_type: str
    inputs: Sequence[str | None]
    outputs: Sequence[str | None]
    dynamic_inputs: Mapping[str, int] = MappingProxyType({})
    dynamic_outputs: Mapping[str, int] = MappingProxyType({})


def check_node(library: Library, node: CustomNode) -> list[str]:
    """Return each mismatch between the node and the library, with the library's file and line."""
    if not (section := library.get(node.op_type)):
        return [
            f"the op-info library has no operator {quote_text(node.op_type)}."
            f"{suggest_closest_name(node.op_type, library)}"
        ]
    inputs = _check_ports(section, "input", node.inputs, node.dynamic_inputs)
    outputs = _check_ports(section, "output", node.outputs, node.dynamic_outputs)
    return [escape_control_characters(problem) for problem in (*inputs, *outputs)]


def _check_ports(
    section: Section, direction: str, dtypes: Sequence[str | None], counts: Mapping[str, int]
) -> Iterator[str]:
    ports = _sort_ports(list_declared_ports(section, direction))
    if not ports:  # declaring ports is optional
        return
    subject = f"{section.location}: [{section.op_type}]"
    names = {
        port_index: section.get_value(f"{port.group}.name") for port_index, port in enumerate(ports) if port.dynamic
    }
    undeclared = [name for name in counts if name not in names.values()]
    if undeclared and all(names.values()):  # an unnamed port could be any of them
        yield f"{subject} has no dynamic {direction} named {quote_text(undeclared[0])}, as the node has"
        return

    tensor_counts = [counts.get(names[port_index]) if port_index in names else 1 for port_index in range(len(ports))]
    known_count, unknown_port_count = (
        sum(tensor_count or 0 for tensor_count in tensor_counts),
        tensor_counts.count(None),
    )
    if unknown_port_count > 1:
        yield f"{subject} has several dynamic {direction}s, and the node does not say how many tensors each takes"
        return
    if len(dtypes) < known_count or (len(dtypes) > known_count and not unknown_port_count):
        expected_count = f"{'at least ' * unknown_port_count}{known_count}"
        yield f"{subject} takes {expected_count} {direction}(s), but the node has {len(dtypes)}"
        return

    remaining_count = len(dtypes) - known_count
    groups = [
        port.group
        for port, tensor_count in zip(ports, tensor_counts)
        for _ in range(remaining_count if tensor_count is None else tensor_count)
    ]
    for index, (group, dtype) in enumerate(zip(groups, dtypes)):
        types = section.entries.get(f"{group}.type")
        if types and dtype and DTYPES.get(dtype) not in types.value.split(","):
            actual_description = f"the node's {direction} {index} is {dtype} ({DTYPES.get(dtype, 'no op-info type')})"
            yield f"{types.location}: [{section.op_type}] {group} takes {types.value}, but {actual_description}"


def _sort_ports(ports: list[DeclaredPort]) -> list[DeclaredPort]:
    """Sort ports by index, stably. A skipped index becomes a port for one tensor of any dtype."""
    used_indices = {port.port_index for port in ports}
    skipped_ports = [
        DeclaredPort("", index, False) for index in range(max(used_indices, default=0)) if index not in used_indices
    ]
    return sorted(ports + skipped_ports, key=lambda port: port.port_index)
