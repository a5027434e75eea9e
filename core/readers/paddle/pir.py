"""Paddle 3's JSON programs, as statements over variables."""

from __future__ import annotations

import json
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.paddle_ir.program import MAX_NESTING, Block, Op, Port, Program, Var, flatten_ports
from paddlemap.core.paddle_ir.signatures import get_signature
from paddlemap.core.readers.paddle.gradients import remove_saved_results
from paddlemap.core.tensors import dtypes

NEWEST_VERSION = 4  # written by Paddle 3.3 and 3.4
ELEMENT_TYPES = {
    f"0.t_{short}": dtypes.BY_NAME[name]
    for short, name in {
        "bool": "bool", "i8": "int8", "ui8": "uint8", "i16": "int16", "i32": "int32", "i64": "int64", "index": "int64",
        "f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64", "c64": "complex64",
        "c128": "complex128", "f8e4m3fn": "float8_e4m3fn", "f8e5m2": "float8_e5m2",
    }.items()
}  # fmt: skip
_PLAIN_ATTRIBUTES = {"0.a_str": str, **dict.fromkeys(("0.a_bool", "0.a_i32", "0.a_i64", "0.a_index"), int)}
_NON_FINITE = {"NaN": float("nan"), "INF": float("inf"), "-INF": float("-inf")}


def read_pir(path: Path, data: bytes) -> Program:
    try:
        document = json.loads(data)
        version = int(document["base_code"]["version"])
        if version > NEWEST_VERSION:
            raise PaddlemapError(
                f"{path} has format version {version}, from a newer Paddle; this paddlemap reads up to version "
                f"{NEWEST_VERSION} (Paddle 3.3). Upgrade paddlemap, or save the model with Paddle 3.3."
            )
        reader = _Reader(path)
        body = reader.read_block(document["program"]["regions"][0], 0)
        fetches = sorted(reader.fetches, key=lambda fetch: fetch[0])
    except RecursionError:
        raise PaddlemapError(f"{path} is nested too deeply to be a Paddle program.") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise PaddlemapError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        # The JSON is walked without a check at every step; any of these means that it has another layout.
        raise PaddlemapError(
            f"{path} is damaged: it is JSON, but not laid out as a Paddle program ({type(error).__name__}: {error}). "
            "Save the model again."
        ) from error
    body.args = [var for _, var in sorted(reader.inputs, key=lambda feed: feed[0])]
    body.results = [var for *_, var in fetches]
    names = [name for _, name, _ in fetches]
    return Program(body, names, list(reader.weights.values()), "pir", (3, max(version - 1, 0)), {})


def read_variable_names(path: Path, document: Any) -> dict[int, str]:
    """Map each value id to its variable name, for a file that `read_pir` accepts."""
    reader = _Reader(path)
    reader.read_block(document["program"]["regions"][0], 0)
    return reader.get_variable_names()


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.inputs: list[tuple[int, Var]] = []
        self.fetches: list[tuple[int, str, Var]] = []
        self.weights: dict[str, Var] = {}
        self._ports: dict[int, Port] = {0: None}
        self._counts: Counter[str] = Counter()

    def read_block(self, region: Any, depth: int) -> Block:
        if depth > MAX_NESTING:
            raise PaddlemapError(f"{self.path} nests control flow deeper than the limit of {MAX_NESTING} levels.")
        (source,) = region["blocks"]
        block, ports = Block([], [], []), self._ports
        for arg in source["args"]:
            var = ports[arg["#"]] = _create_port(f"carried_{-arg['#']}", arg["TT"])
            block.args.append(_expect_var(var))
        for file_index, entry in enumerate(source["ops"]):
            kind = entry["#"]
            if kind == "p":
                self._read_parameter(entry)
                continue
            operands = [ports[operand["%"]] for operand in entry["I"]]
            attrs = {_expect_str(attr["N"]): _decode_attribute(attr["AT"]) for attr in entry.get("A", ())}
            if kind == "2.yield":
                block.results = [_expect_var(port) for port in operands]
            elif kind == "1.pylayer":
                forward = self.read_block(entry["regions"][0], depth + 1)
                block.ops += forward.inline_ops()
                ports.update(zip((result["%"] for result in entry["O"]), forward.results, strict=True))
            elif (results := self._read_structural_op(kind, entry, operands, attrs, block)) is not None:
                ports.update(zip((result["%"] for result in entry["O"]), results, strict=True))
            else:
                block.ops.append(self._read_op(kind, entry, operands, attrs, depth))
                block.ops[-1].file_index = file_index
        return block

    def get_variable_names(self) -> dict[int, str]:
        return {number: port.name for number, port in self._ports.items() if isinstance(port, Var)}

    def _read_parameter(self, entry: Any) -> None:
        name = _expect_str(entry["A"][3])
        var = _expect_var(_create_port(name, entry["O"]["TT"]))
        if entry["OA"][0] if "OA" in entry else "__non_persistable" not in name:
            var = self.weights.setdefault(name, var)
        self._ports[entry["O"]["%"]] = var

    def _read_structural_op(
        self, kind: str, entry: Any, operands: list[Port], attrs: dict[str, Any], block: Block
    ) -> list[Port] | None:
        """The results of an entry that only names, packs or unpacks values; None for a real operator."""
        if kind == "0.combine":
            return [[_expect_var(port) for port in operands]]
        if kind == "1.share_data_":  # `detach`: another name for the same memory
            return [_expect_var(operands[0])]
        if kind == "0.split":
            return [*flatten_ports(operands)]
        if kind == "0.slice":
            return [flatten_ports(operands)[attrs["index"]]]
        if kind in ("1.data", "1.feed"):
            var = _expect_var(_create_port(_expect_str(attrs["name"]), entry["O"][0]["TT"]))
            self.inputs.append((int(attrs.get("col", len(self.inputs))), var))
            return [var]
        if kind == "1.fetch":
            # Copied here, so that a later write in place leaves the output alone.
            source = _expect_var(operands[0])
            var = Var(source.name, source.dtype, source.shape, source.is_array)
            block.ops.append(Op("assign", {"x": source}, {}, [var]))
            self.fetches.append((int(attrs["col"]), _expect_str(attrs["name"]), var))
            return [var]
        return [] if kind == "0.shadow_output" else None

    def _read_op(self, kind: str, entry: Any, operands: list[Port], attrs: dict[str, Any], depth: int) -> Op:
        dialect, _, name = kind.partition(".")
        if kind == "1.rms_norm" and len(operands) == 5:
            name = "fused_rms_norm_quant"  # Paddle 3.3 gave the old name to another operator
        op_signature = get_signature(name) if dialect == "1" else None
        if op_signature and name.endswith("_"):
            name = name[:-1]
        names = list(op_signature.inputs) if op_signature else []
        names += [f"x{i}" for i in range(len(names), len(operands))]
        inputs = {key: port for key, port in zip(names, operands) if port is not None or not op_signature}
        stem = f"{name}_{self._counts[name]}"
        self._counts[name] += 1
        results = [_create_port(f"{stem}.{i}" if i else stem, result["TT"]) for i, result in enumerate(entry["O"])]
        op = Op(name, inputs, attrs, results)
        op.layer = _expect_str(attrs.pop("struct_name", "")).rstrip("/")
        if "op_callstack" in attrs:
            op.callstack = partial(list, [_expect_str(line) for line in attrs.pop("op_callstack")])
        if op_signature:
            op.defaults = op_signature.defaults
            for result, target in op_signature.overwrites.items():
                results[op_signature.results.index(result)] = inputs[target]
            if name in ("assign_value", "assign_out"):
                inputs.pop("output", None)
            remove_saved_results(op)
        elif kind in ("1.if", "1.while"):
            self._attach_blocks(op, operands, [self.read_block(region, depth + 1) for region in entry["regions"]])
        elif kind == "1.select_input":
            op.inputs = {"mask": operands[0], "x": flatten_ports(operands[1:])}
        else:
            op.is_custom = True
            if name in ("if", "while"):
                op.name = kind
        self._ports.update(zip((result["%"] for result in entry["O"]), results))
        return op

    @staticmethod
    def _attach_blocks(op: Op, operands: list[Port], blocks: list[Block]) -> None:
        condition, *initial = (_expect_var(port) for port in operands)
        count = len([_expect_var(port) for port in op.results])
        op.blocks, op.inputs = tuple(blocks), {"condition": condition}
        sizes = [(len(block.args), len(block.results)) for block in blocks]
        if op.name == "while":
            op.inputs["initial"] = initial
        if (len(initial), sizes) != ((count, [(count, count + 1)]) if op.name == "while" else (0, [(0, count)] * 2)):
            raise ValueError(f"the blocks of a `{op.name}` do not fit its operands and results")


def _expect_var(port: Port) -> Var:
    if not isinstance(port, Var):
        raise TypeError("a tensor is expected")
    return port


def _expect_str(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("a name is expected")
    value.encode()  # JSON can encode a lone surrogate, which is invalid UTF-8
    return value


def _create_port(name: str, declared: Any) -> Port:
    kind = declared["#"]
    if kind == "0.t_vec":
        return [_expect_var(_create_port(f"{name}.{i}", item)) for i, item in enumerate(declared["D"])]
    if kind in ("0.t_dtensor", "1.t_dense_tensor_array"):
        element, dims = declared["D"][:2]
        return Var(name, ELEMENT_TYPES.get(element["#"]), tuple(map(int, dims)), kind != "0.t_dtensor")
    return Var(name, None, None)


def _expect_type(data: Any, kind: type) -> Any:
    if not isinstance(data, kind) or (isinstance(data, int) and not -(2**63) <= data < 2**63):
        raise TypeError(f"{data!r:.40} is no {kind.__name__} attribute")
    return data


def _decode_attribute(attribute: Any) -> Any:
    kind, data = attribute["#"], attribute.get("D")
    if kind in _PLAIN_ATTRIBUTES:
        return _expect_type(data, _PLAIN_ATTRIBUTES[kind])
    if kind == "1.a_intarray":
        return [_expect_type(item, int) for item in data]
    if kind == "0.a_array":
        items = [_decode_attribute(item) for item in data]
        if list in map(type, items):
            raise TypeError("an attribute holds a list of lists")
        return items
    if data is None:
        return _NON_FINITE[attribute["VD"]] if "VD" in attribute else None
    if kind in ("0.a_f32", "0.a_f64"):
        return float(data)
    if kind == "1.a_dtype":
        return None if data.startswith("Undefined") else data
    if kind == "1.a_scalar":
        return data[1] if len(data) == 2 else complex(*data[1:])
    return complex(*data) if kind in ("0.a_c64", "0.a_c128") else data
