"""Copy a Paddle program file with other inputs and outputs. Each debug output is copied right after it is written."""

from __future__ import annotations

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from paddlemap.core.paddle_ir.program import Program, Var, flatten_ports
from paddlemap.core.readers.paddle.locate import ModelFiles
from paddlemap.core.readers.paddle.pir import ELEMENT_TYPES, read_variable_names
from paddlemap.core.readers.paddle.protos import get_message_classes

_END = 1 << 62


class VariableVersion(NamedTuple):
    variable: str  # in the file, where it may be written many times
    entry_index: int  # of the program entry after which the variable has this value


class Statement(NamedTuple):
    reads: set[Hashable]
    writes: set[Hashable]


def add_debug_outputs(
    files: ModelFiles, program: Program, fed_vars: Sequence[Var], fetched_vars: Sequence[Var]
) -> tuple[bytes, list[str]]:
    """Return the program file, pruned to the operators that `fetched_vars` needs, and the names of its inputs."""
    # A legacy `if` consists of several entries, so its results are complete only at the end of the program.
    entry_indices = {
        var: op.file_index
        for op in program.body.ops
        for var in flatten_ports(op.results)
        if op.file_index >= 0 and not (op.blocks and files.format == "legacy")
    }
    entry_indices |= dict.fromkeys(program.body.args, -1)
    feeds, fetches = (
        [VariableVersion(re.sub(r"@\d+$", "", var.name), entry_indices.get(var, _END)) for var in variables]
        for variables in (fed_vars, fetched_vars)
    )
    content = (_rewrite_pir_program if files.format == "pir" else _rewrite_legacy_program)(files, feeds, fetches)
    return content, [f"fed{index}" for index in range(len(fed_vars))]


def _schedule_statements(
    statements: Sequence[Statement], feeds: Sequence[VariableVersion], fetches: Sequence[VariableVersion]
) -> Iterator[tuple[int | None, list[int], list[int]]]:
    """For each entry index from -1, yield the index (None if the entry is dead) and the feeds and fetches after it."""
    feeds_by_entry, fetches_by_entry = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
    for versions, by_entry in ((feeds, feeds_by_entry), (fetches, fetches_by_entry)):
        for index, version in enumerate(versions):
            by_entry[min(version.entry_index, len(statements) - 1)].append(index)
    live_variables: set[Hashable] = set()
    live_entries = set()
    for entry_index, (reads, writes) in reversed(list(enumerate(statements))):
        live_variables.update(fetches[index].variable for index in fetches_by_entry[entry_index])
        live_variables.difference_update(feeds[index].variable for index in feeds_by_entry[entry_index])
        if not live_variables.isdisjoint(writes):
            live_entries.add(entry_index)
            live_variables |= reads
    for entry_index in range(-1, len(statements)):
        yield (
            entry_index if entry_index in live_entries else None,
            feeds_by_entry[entry_index],
            fetches_by_entry[entry_index],
        )


def _rewrite_legacy_program(
    files: ModelFiles, feeds: Sequence[VariableVersion], fetches: Sequence[VariableVersion]
) -> bytes:
    program_proto = get_message_classes()["Program"].FromString(files.program.read_bytes())
    block = program_proto.blocks[0]
    entries, types = list(block.ops), {declared.name.decode(): declared.type for declared in block.vars}
    holder_ports = {op.type: (op.inputs, op.outputs)[op.type == b"fetch"] for op in entries}

    def get_variable_names(ports: Any) -> set[Hashable]:
        return {name.decode() for port in ports for name in port.vars}

    def create_entry(op_type: bytes, x: bytes, out: bytes, column: int | None = None) -> Any:
        attrs = (
            [] if column is None else [get_message_classes()["Attr"](name=b"col", type=0, i=column).SerializeToString()]
        )
        ports = {"inputs": [{"name": b"X", "vars": [x]}], "outputs": [{"name": b"Out", "vars": [out]}]}
        return get_message_classes()["Op"](type=op_type, attrs=attrs, **ports)

    def declare_variable(name: str, version: VariableVersion) -> bytes:
        block.vars.add(name=name.encode(), type=types[version.variable])
        return name.encode()

    feed_names = [declare_variable(f"fed{index}", version) for index, version in enumerate(feeds)]
    fetch_names = [declare_variable(f"fetched{index}", version) for index, version in enumerate(fetches)]
    ops = [
        create_entry(b"feed", holder_ports[b"feed"][0].vars[0], name, index) for index, name in enumerate(feed_names)
    ]
    statements = [
        Statement(get_variable_names(op.inputs), set() if op.type == b"feed" else get_variable_names(op.outputs))
        for op in entries
    ]
    for entry_index, feed_indices, fetch_indices in _schedule_statements(statements, feeds, fetches):
        ops += [] if entry_index is None else [entries[entry_index]]
        ops += [create_entry(b"assign", feed_names[index], feeds[index].variable.encode()) for index in feed_indices]
        ops += [
            create_entry(b"assign", fetches[index].variable.encode(), fetch_names[index]) for index in fetch_indices
        ]
    ops += [create_entry(b"fetch", name, b"fetch", index) for index, name in enumerate(fetch_names)]
    block.ClearField("ops")
    block.ops.extend(ops)
    return program_proto.SerializeToString()  # type: ignore[no-any-return]


def _rewrite_pir_program(
    files: ModelFiles, feeds: Sequence[VariableVersion], fetches: Sequence[VariableVersion]
) -> bytes:
    document = json.loads(files.program.read_bytes())
    names = read_variable_names(files.program, document)
    block = document["program"]["regions"][0]["blocks"][0]
    entries: list[Any] = [entry if entry["#"] != "1.fetch" else {"#": "", "O": []} for entry in block["ops"]]
    results: dict[str, list[tuple[int, Any]]] = defaultdict(list)  # an in-place write gives a variable a new value ID
    for entry_index, entry in enumerate(entries):
        for result in _iterate_ports(entry, "O", nested=False):
            results[names.get(result["%"], "")].append((entry_index, result))

    def get_variables(entry: Any, port_key: str) -> set[Hashable]:
        return {names.get(port["%"], port["%"]) for port in _iterate_ports(entry, port_key) if port["%"]}

    # A list element has a value ID only after the list is unpacked.
    feeds, fetches = (
        [
            version._replace(entry_index=max(version.entry_index, results[version.variable][0][0]))
            for version in versions
        ]
        for versions in (feeds, fetches)
    )
    statements = [Statement(get_variables(entry, "I"), get_variables(entry, "O")) for entry in entries]
    ops: list[Any] = [entry for entry in entries if entry["#"] == "p"]  # the weight file is read as a whole
    fetch_entries = {}
    value_ids, replaced_ids = itertools.count(1 << 30), dict[int, int]()

    def create_entry(op_type: str, operands: list[int], tensor_type: Any, **attrs: tuple[str, Any]) -> Any:
        return {
            "#": op_type,
            "A": [{"N": name, "AT": {"#": tag, "D": value}} for name, (tag, value) in attrs.items()],
            "I": [{"%": replaced_ids.get(value_id, value_id)} for value_id in operands],
            "O": [{"%": next(value_ids), "TT": tensor_type}],
            "OA": [],
        }

    for live_index, feed_indices, fetch_indices in _schedule_statements(statements, feeds, fetches):
        if live_index is not None and entries[live_index]["#"] != "p":
            for operand in _iterate_ports(entries[live_index], "I"):
                operand["%"] = replaced_ids.get(operand["%"], operand["%"])
            ops.append(entries[live_index])
        for index in feed_indices:
            earlier_results = [
                result
                for entry_index, result in results[feeds[index].variable]
                if entry_index <= feeds[index].entry_index
            ]
            tensor_type = earlier_results[-1]["TT"]
            element, shape = tensor_type["D"][:2]
            attrs = {"name": ("0.a_str", f"fed{index}"), "shape": ("1.a_intarray", shape)}
            attrs |= {"dtype": ("1.a_dtype", str(ELEMENT_TYPES[element["#"]])), "place": ("1.a_place", [0, 0, ""])}
            ops.append(create_entry("1.data", [], tensor_type, **attrs))
            replaced_ids |= {result["%"]: ops[-1]["O"][0]["%"] for result in earlier_results}
        for index in fetch_indices:
            result = [
                result
                for entry_index, result in results[fetches[index].variable]
                if entry_index <= fetches[index].entry_index
            ][-1]
            ops.append(create_entry("1.assign", [result["%"]], result["TT"]))
            attrs = {"name": ("0.a_str", f"fetched{index}"), "col": ("0.a_i32", index)}
            fetch_entries[index] = create_entry("1.fetch", [ops[-1]["O"][0]["%"]], result["TT"], **attrs)
    block["ops"] = ops + [fetch_entries[index] for index in sorted(fetch_entries)]
    return json.dumps(document).encode()


def _iterate_ports(entry: Any, port_key: str, nested: bool = True) -> Iterator[Any]:
    ports = entry.get(port_key, [])
    yield from ports if isinstance(ports, list) else [ports]
    for region in entry.get("regions", ()) if nested else ():
        for nested_entry in region["blocks"][0]["ops"]:
            yield from _iterate_ports(nested_entry, port_key)
