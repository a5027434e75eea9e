"""Write core/paddle_ir/*_ops.tsv: Paddle's operator signatures and its legacy-to-current names.

    python scripts/generate_signatures.py PYTHON_WITH_PADDLE_2_6

Run it with Paddle 3.3 on Linux x86-64. The wheel has these tables only in compiled form, so they are read from the
library's own structures, at the offsets of releases 3.0 to 3.3.
"""

from __future__ import annotations

import ast
import ctypes
import json
import re
import subprocess
import sys
import zlib  # noqa: F401 - Paddle 2.6 crashes unless zlib is loaded first
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle

TABLE_DIRECTORY = Path(__file__).parent.parent / "core" / "paddle_ir"
TRAINING_ONLY = re.compile(
    r"_grad(_|$|2)|_xpu_?$|_sp_?$|_sr_?$|^(c_|push_|pull_|sparse_|distributed_|partial_(all|send|recv))"
)
NOT_A_GRADIENT = re.compile(r"^(?!.*_grad$)|_triple_grad$|^(c_|fused_|moe_)")
METADATA_ATTRIBUTES = {"op_role", "op_role_var", "op_namescope", "op_callstack", "op_device", "with_quant_attr"}


def read_word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def read_string(address: int) -> str:
    return ctypes.string_at(read_word(address), read_word(address + 8)).decode()


def read_vector(address: int, item_size: int) -> range:
    return range(read_word(address), read_word(address + 8), item_size)


def read_string_map(address: int, read: Callable[[int], Any]) -> dict[str, Any]:
    entries, node = {}, read_word(address + 16)
    while node:
        entries[read_string(node + 8)] = read(node + 40)
        node = read_word(node)
    return dict(sorted(entries.items()))


def parse_cpp_defaults(declaration: str) -> dict[str, Any]:
    """The default arguments of an operator's Build methods."""
    defaults = {}
    for line in re.findall(r"static void Build\((.*)\);", declaration):
        for type_name, name, text in re.findall(r'([\w:<>]+)&? (\w+)=("[^"]*"|\{[^}]*\}|[^,]+)', line):
            text = re.sub(r"(?<=[\d.])f\b", "", text).replace("{", "[").replace("}", "]")
            if type_name.endswith("DataType"):
                dtype = text.rpartition("::")[2].lower()
                defaults[name] = None if dtype == "undefined" else dtype
            elif text in ("true", "false"):
                defaults[name] = text == "true"
            elif re.fullmatch(r'".*"|[-\d.e\[\], ]+', text):
                defaults[name] = ast.literal_eval(text)
    return defaults


def read_current_signatures(library: ctypes.CDLL, excluded: re.Pattern[str] = TRAINING_ONLY) -> dict[str, Any]:
    signatures = {}
    for header in sorted(Path(paddle.__file__).parent.glob("include/paddle/fluid/pir/dialect/operator/ir/*_op.h")):
        for declaration in header.read_text().split("\nclass ")[1:]:
            name_match = re.match(r'\s*(?:\w+_API\s+)?(\w+)\s*:.*?return\s+"pd_op\.(\w+)"', declaration, re.DOTALL)
            if not name_match or excluded.search(name_match[2]):
                continue
            get_op_info = getattr(
                library, f"_ZN6paddle7dialect{len(name_match[1])}{name_match[1]}9GetOpInfoB5cxx11Ev", None
            )
            if get_op_info is None:
                continue
            buffer = ctypes.create_string_buffer(1024)
            get_op_info(buffer)
            info = ctypes.addressof(buffer)
            operands, results = read_vector(info + 424, 72), read_vector(info + 376, 72)
            signatures[name_match[2]] = {
                "inputs": [read_string(p) for p in operands],
                "attributes": [read_string(p) for p in read_vector(info + 400, 96)],
                "results": [read_string(p) for p in results],
                "lists": [read_string(p) for p in (*operands, *results) if "VectorType" in read_string(p + 32)],
                "defaults": parse_cpp_defaults(declaration),
                "overwrites": {read_string(p): read_string(p + 32) for p in read_vector(info + 192, 64)},
            }
    return signatures


def read_legacy_prototypes() -> dict[str, Any]:
    from paddle.base import core, framework

    prototypes = {}
    for proto in framework.get_all_op_protos():
        defaults = core.get_op_attrs_default_value(proto.type.encode())
        prototypes[proto.type] = {
            "inputs": [port.name for port in proto.inputs],
            "outputs": [port.name for port in proto.outputs],
            "lists": [port.name for port in (*proto.inputs, *proto.outputs) if port.duplicable],
            "defaults": {
                name: value
                for name, value in sorted(defaults.items())
                if name not in METADATA_ATTRIBUTES and isinstance(value, (int, float, str, list))
            },
        }
    return prototypes


def read_legacy_signatures(library: ctypes.CDLL, old_python: str) -> dict[str, Any]:
    listing = subprocess.run([old_python, __file__, "--prototypes"], capture_output=True, check=True).stdout
    prototypes = read_legacy_prototypes() | json.loads(listing)
    instance = library._ZN6paddle10translator16OpNameNormalizer8instanceEv
    instance.restype = ctypes.c_void_p
    names = read_string_map(instance(), read_string)
    arguments = read_string_map(instance() + 56, lambda a: read_string_map(a, read_string))
    tensors = read_string_map(
        instance() + 112, lambda a: read_string_map(a, lambda v: [read_string(p) for p in read_vector(v, 32)])
    )
    return {
        type_name: {
            "name": names.get(type_name),
            **prototypes.get(type_name, {}),
            "renamed": {old: new for new, old in arguments.get(type_name, {}).items() if old != new},
            "tensors": tensors.get(type_name),
        }
        for type_name in {*prototypes, *names, *arguments}
        if not TRAINING_ONLY.search(type_name)
    }


def format_rows(signatures: dict[str, Any]) -> str:
    """Format one operator per line, so that an export parses only the lines it needs and diffs are readable."""
    nonempty_fields = {name: {k: v for k, v in fields.items() if v} for name, fields in sorted(signatures.items())}
    return "".join(f"{name}\t{json.dumps(fields, separators=(',', ':'))}\n" for name, fields in nonempty_fields.items())


def main() -> None:
    if sys.argv[1] == "--prototypes":
        print(json.dumps(read_legacy_prototypes()))
        return
    library = ctypes.CDLL(paddle.base.libpaddle.__file__)
    (TABLE_DIRECTORY / "current_ops.tsv").write_text(format_rows(read_current_signatures(library)))
    (TABLE_DIRECTORY / "gradient_ops.tsv").write_text(format_rows(read_current_signatures(library, NOT_A_GRADIENT)))
    (TABLE_DIRECTORY / "legacy_ops.tsv").write_text(format_rows(read_legacy_signatures(library, sys.argv[1])))


if __name__ == "__main__":
    main()
