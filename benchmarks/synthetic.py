"""PIR models of any size, written without Paddle, each with the output that it must compute."""

from __future__ import annotations

import json
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

Json = dict[str, Any]
FLOAT32 = 5


def _create_attribute(name: str, type_name: str, value: object) -> Json:
    return {"N": name, "AT": {"#": type_name, "D": value}}


def _create_result(number: int, shape: list[int]) -> Json:
    return {"%": number, "TT": {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, shape, "NCHW", [], 0]}}


def _encode_varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encode_varint(number >> 7)


def _write_record(file: BinaryIO, weight: np.ndarray) -> None:
    description = bytes([0x08, FLOAT32]) + b"".join(b"\x10" + _encode_varint(size) for size in weight.shape)
    file.write(struct.pack("<IQIi", 0, 0, 0, len(description)) + description)
    file.write(weight.data)


def write_network(directory: Path, layer_count: int, width: int) -> Path:
    """Write `layer_count` of x = tanh(x @ w + b), five operators each, as a conformance case; return its program."""
    ops: list[Json] = []
    generator = np.random.default_rng(0)

    def add_op(type_name: str, operands: list[int], *attributes: Json) -> int:
        result = _create_result(len(ops) + 1, [-1, width])
        ops.append({"#": f"1.{type_name}", "A": attributes, "I": [{"%": n} for n in operands], "O": [result], "OA": []})
        return len(ops)

    def add_parameter(file: BinaryIO, shape: list[int], scale: float) -> tuple[int, np.ndarray]:
        weight = (generator.random(shape, np.float32) - np.float32(0.5)) * np.float32(scale)
        _write_record(file, weight)
        name = f"w{len(ops):08}"  # records follow the sorted names
        ops.append({"#": "p", "A": [0, 1, 1, name], "O": _create_result(len(ops) + 1, shape), "OA": [1, 1, 0]})
        ops[-1].update(DA=[], QA=[])
        return len(ops), weight

    x = add_op(
        "data",
        [],
        _create_attribute("name", "0.a_str", "x"),
        _create_attribute("shape", "1.a_intarray", [-1, width]),
        _create_attribute("dtype", "1.a_dtype", "float32"),
        _create_attribute("place", "1.a_place", [0, 0, ""]),
    )
    untransposed = [_create_attribute(name, "0.a_bool", False) for name in ("transpose_x", "transpose_y")]
    input_array = expected = generator.random((2, width), np.float32)
    directory.mkdir(parents=True)
    with open(directory / "model.pdiparams", "wb") as file:
        for _ in range(layer_count):
            # A gain below one keeps rounding errors from growing with depth.
            (w, matrix), (b, bias) = (
                add_parameter(file, [width, width], 3 / width**0.5),
                add_parameter(file, [width], 1),
            )
            x = add_op("tanh", [add_op("add", [add_op("matmul", [x, w], *untransposed), b])])
            expected = np.tanh(expected @ matrix + bias)
    add_op("fetch", [x], _create_attribute("name", "0.a_str", "y"), _create_attribute("col", "0.a_i32", 0))

    region = {"#": "region_0", "blocks": [{"#": "block_0", "args": [], "ops": ops}]}
    model = {"base_code": {"magic": "pir", "trainable": True, "version": 4}, "program": {"regions": [region]}}
    (directory / "model.json").write_text(json.dumps(model))
    (directory / "case.json").write_text(json.dumps({"bench_shapes": {}}))
    arrays: Json = {"in0/x": input_array, "out0/0": expected}
    np.savez(directory / "io.npz", **arrays)
    return directory / "model.json"
