"""The protobuf programs of Paddle 1 and 2, as statements over variables."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.paddle_ir.lod import MAX_LOD_LEVELS, may_read_lod
from paddlemap.core.paddle_ir.program import MAX_NESTING, Block, Op, Program, Var, flatten_ports, walk_ops
from paddlemap.core.readers.paddle.legacy_branches import join_branches
from paddlemap.core.readers.paddle.legacy_upgrades import upgrade_op
from paddlemap.core.readers.paddle.legacy_versions import detect_writer_version
from paddlemap.core.readers.paddle.protos import get_message_classes
from paddlemap.core.tensors import dtypes

_DENSE, _ARRAY = 7, 13
_NEVER_SAVED = (9, 10, 15, 17)  # the feed and fetch holders, readers and raw variables
_STRING, _STRINGS, _VAR, _VARS, _SCALAR, _SCALARS = 2, 5, 13, 14, 16, 17
_NUMBER_FIELDS = {0: "i", 1: "f", 6: "b", 8: "block", 9: "l", 15: "d"}
_LIST_FIELDS = {3: "ints", 4: "floats", 7: "bools", 10: "blocks", 11: "longs", 12: "doubles"}
_CALLSTACK = b"\n\x0cop_callstack"


def read_legacy(path: Path, data: bytes) -> Program:
    try:
        source = get_message_classes()["Program"].FromString(data)
        reader = _Reader(path, source.blocks)
        body = reader.read_block(0, ChainMap())
        op_versions = {pair.name.decode(): pair.version.number for pair in source.op_versions.pairs}
        body.args = [var for _, var in sorted(reader.feeds.items())]
        body.results = [var for _, var in sorted(reader.fetches.items())]
        _clear_overwritten_dims(body, reader.weights.values())
        version = detect_writer_version(source.version.number, op_versions, body)
        names = [var.name for var in body.results]
        if reader.has_lod:
            from paddlemap.core.readers.paddle.legacy_lod import add_lod_variables

            names += add_lod_variables(body, reader.lod_levels, version)
    except (DecodeError, UnicodeDecodeError):
        raise PaddlemapError(f"{path} is truncated or damaged. Copy or download it again.") from None
    except (LookupError, TypeError, ValueError) as error:
        # Ports and attributes are accessed without validation; these errors indicate a malformed one.
        raise PaddlemapError(
            f"{path} is damaged: it is not laid out as a Paddle program ({type(error).__name__}: {error}). "
            "Save the model again."
        ) from error
    return Program(body, names, list(reader.weights.values()), "legacy", version, op_versions, has_lod=reader.has_lod)


def _clear_overwritten_dims(body: Block, weights: Iterable[Var]) -> None:
    """A variable has one declaration, so assigning to an input or a weight gives it the new value's shape."""
    assigned = {var for op in walk_ops(body) if op.name == "assign" for var in flatten_ports(op.results)}
    for var in assigned.intersection((*body.args, *weights)):
        var.shape = var.shape and (-1,) * len(var.shape)


class _Reader:
    def __init__(self, path: Path, blocks: Any) -> None:
        self.path = path
        self.feeds: dict[int, Var] = {}
        self.fetches: dict[int, Var] = {}
        self.weights: dict[str, Var] = {}
        self.lod_levels: dict[Var, int] = {}
        self.has_lod = False
        self._pending_blocks = dict(enumerate(blocks))
        self._shape_sources: dict[Var, list[Var]] = {}
        self._scopes: dict[int, ChainMap[bytes, Var]] = {}
        self._attributes: dict[bytes, tuple[str, int, Any]] = {}
        self._types: dict[bytes, tuple[int, dtypes.DType | None, tuple[int, ...] | None, int]] = {}

    def read_block(self, index: int, outer_scope: ChainMap[bytes, Var]) -> Block:
        if len(outer_scope.maps) > MAX_NESTING + 1:
            raise PaddlemapError(f"{self.path} nests control flow deeper than the limit of {MAX_NESTING} levels.")
        source = self._pending_blocks.pop(index)
        local_vars = {declared.name: self._read_variable(declared) for declared in source.vars}
        scope = self._scopes[index] = outer_scope.new_child(local_vars)
        ops = [Op("create_array", {}, {}, [var]) for var in local_vars.values() if var.is_array]
        for file_index, entry in enumerate(source.ops):
            for op in self._read_statements(entry, scope, local_vars):
                op.file_index = -1 if entry.type == b"recurrent" else file_index
                ops += op.blocks[0].inline_ops() if op.name == "pylayer" else [op]
        return Block([], join_branches(ops), [])

    def _read_variable(self, declared: Any) -> Var:
        if (encoded := declared.type) not in self._types:
            var_type = get_message_classes()["VarType"].FromString(encoded)
            tensor = (var_type.array if var_type.kind == _ARRAY else var_type.dense).tensor
            name = dtypes.PADDLE_TYPE_CODES.get(tensor.dtype) if var_type.kind in (_DENSE, _ARRAY) else None
            tensor_type = (dtypes.BY_NAME[name], tuple(tensor.dims)) if name else (None, None)
            self._types[encoded] = var_type.kind, *tensor_type, var_type.dense.lod_level
        kind, dtype, shape, lod_level = self._types[encoded]
        var = Var(declared.name.decode(), dtype, shape, kind == _ARRAY)
        if lod_level:
            if lod_level > MAX_LOD_LEVELS:
                raise ValueError(f"{var.name} has {lod_level} levels of LoD; the limit is {MAX_LOD_LEVELS}")
            self.lod_levels[var] = lod_level
        if declared.persistable and kind not in _NEVER_SAVED:
            return self.weights.setdefault(var.name, var)
        return var

    def _read_statements(self, entry: Any, scope: ChainMap[bytes, Var], local_vars: dict[bytes, Var]) -> list[Op]:
        def find_var(name: bytes) -> Var:
            if var := local_vars.get(name) or scope.get(name):
                return var
            return scope.maps[-1].setdefault(name, Var(name.decode(), None, None))

        op_type = entry.type.decode()
        inputs, outputs = (
            {port.name.decode(): [find_var(name) for name in names] for port in ports if (names := port.vars)}
            for ports in (entry.inputs, entry.outputs)
        )
        if "XShape" in outputs and "X" in inputs:  # it records the shape of X for the gradient operator
            self._shape_sources[outputs["XShape"][0]] = inputs["X"]
        elif "XShape" in inputs and inputs["XShape"][0] in self._shape_sources:
            inputs["X"] = self._shape_sources[inputs.pop("XShape")[0]]
        attrs: dict[str, Any] = {}
        callstack = None
        for encoded in entry.attrs:
            if encoded.startswith(_CALLSTACK):
                callstack = partial(_decode_callstack, encoded)
                continue
            name, attr_type, value = self._attributes.get(encoded) or self._read_attribute(encoded)
            attrs[name] = (
                find_var(value) if attr_type == _VAR else [*map(find_var, value)] if attr_type == _VARS else value
            )
        if op_type == "feed":
            self.feeds[attrs["col"]] = outputs["Out"][0]
            return []
        if op_type in ("fetch", "fetch_v2"):
            self.fetches[attrs["col"]] = inputs["X"][0]
            return []
        if op_type == "recurrent":
            from paddlemap.core.readers.paddle.legacy_recurrence import convert_to_while

            step, step_scope = self.read_block(attrs["sub_block"], scope), self._scopes[attrs["sub_block"]]
            return convert_to_while(inputs, attrs, outputs["outputs"], step, lambda name: step_scope[name.encode()])
        layer = str(attrs.pop("op_namescope", "")).rstrip("/")
        if op_type == "while":
            op = Op("while", {"condition": inputs["Condition"][0], "initial": []}, {}, [])
            op.blocks = (self.read_block(attrs["sub_block"], scope),)
            op.blocks[0].results = inputs["Condition"][:1]
        elif op_type in ("conditional_block", "conditional_block_infer") and attrs.get("is_scalar_condition"):
            op = Op("if", {"condition": inputs["Cond"][0]}, {}, [])
            op.blocks = (self.read_block(attrs["sub_block"], scope), Block([], [], []))
        elif op_type == "pylayer":
            op = Op(op_type, {}, {}, [])
            op.blocks = (self.read_block(attrs["blocks"][0], scope),)  # a second block is the backward pass
        elif "sub_block" in attrs or op_type == "if":
            op = Op(f"legacy_{op_type}", {}, {}, [*outputs.values()])
        else:
            op = upgrade_op(op_type, inputs, attrs, outputs)
            self.has_lod = self.has_lod or may_read_lod(op)
        op.layer, op.callstack = layer, callstack
        return [op]

    def _read_attribute(self, encoded: bytes) -> tuple[str, int, Any]:
        attr = get_message_classes()["Attr"].FromString(encoded)
        value: Any
        if attr.type in _NUMBER_FIELDS:
            value = getattr(attr, _NUMBER_FIELDS[attr.type])
        elif attr.type in _LIST_FIELDS:
            value = list(getattr(attr, _LIST_FIELDS[attr.type]))
        else:
            value = {
                _STRING: attr.s.decode(errors="replace"),
                _STRINGS: [text.decode(errors="replace") for text in attr.strings],
                _VAR: attr.var,
                _VARS: list(attr.vars),
                _SCALAR: _decode_scalar(attr.scalar),
                _SCALARS: [_decode_scalar(scalar) for scalar in attr.scalars],
            }[attr.type]
        decoded = self._attributes[encoded] = attr.name.decode(), attr.type, value
        return decoded


def _decode_scalar(scalar: Any) -> Any:
    return {1: scalar.b, 2: scalar.i, 4: complex(scalar.c.real, scalar.c.imag)}.get(scalar.kind, scalar.r)


def _decode_callstack(encoded: bytes) -> list[str]:
    """The call stack is plain text inside `encoded`, so search for frames without parsing the message."""
    return [encoded.decode(errors="replace")]
