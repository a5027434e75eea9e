"""Write Paddle model files from Python descriptions, without Paddle. `write_bias_model` shows both formats."""

import json
import math
import struct
from pathlib import Path

import numpy as np

# dtype -> its number in ProgramDesc and weight files, and its PIR element type
DTYPES = {
    "bool": (0, "bool"),
    "int16": (1, "i16"),
    "int32": (2, "i32"),
    "int64": (3, "i64"),
    "float16": (4, "f16"),
    "float32": (5, "f32"),
    "float64": (6, "f64"),
    "uint8": (20, "ui8"),
    "int8": (21, "i8"),
}
DENSE_TENSOR, FEED_HOLDER, FETCH_HOLDER, TENSOR_ARRAY = 7, 9, 10, 13


def encode_varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + encode_varint(number >> 7)


def encode_field(number, value):
    """One protobuf field. A list repeats it, and a float takes 32 bits."""
    if isinstance(value, list | tuple):
        return b"".join(encode_field(number, item) for item in value)
    if isinstance(value, float):
        return encode_varint(number << 3 | 5) + struct.pack("<f", value)
    if isinstance(value, int):
        return encode_varint(number << 3) + encode_varint(value)
    data = value.encode() if isinstance(value, str) else value
    return encode_varint(number << 3 | 2) + encode_varint(len(data)) + data


def encode_tensor_desc(shape, dtype):
    return encode_field(1, DTYPES[str(dtype)][0]) + encode_field(2, list(shape))


def encode_weight_record(array):
    desc = encode_tensor_desc(array.shape, array.dtype)
    return struct.pack("<IQIi", 0, 0, 0, len(desc)) + desc + array.tobytes()


def _write_model_files(prefix, suffix, program, weights):
    prefix.parent.mkdir(parents=True, exist_ok=True)
    if weights:
        Path(f"{prefix}.pdiparams").write_bytes(
            b"".join(encode_weight_record(weights[name]) for name in sorted(weights))
        )
    path = Path(f"{prefix}{suffix}")
    path.write_bytes(program)
    return path


def make_pir_type(shape, dtype="float32"):
    return {"#": "0.t_dtensor", "D": [{"#": f"0.t_{DTYPES[str(dtype)][1]}"}, list(shape), "NCHW", [], 0]}


def make_pir_attribute(value):
    """The attribute for a Python value. A tuple is an IntArray, a numpy dtype a dtype, and a dict stays as it is."""
    if isinstance(value, dict):
        return value
    if isinstance(value, np.dtype):
        return {"#": "1.a_dtype", "D": value.name}
    if isinstance(value, list):
        return {"#": "0.a_array", "D": [make_pir_attribute(item) for item in value]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"#": "0.a_f32", "VD": "NaN" if math.isnan(value) else str(value).upper()}
    tags = {bool: "0.a_bool", int: "0.a_i32", float: "0.a_f32", str: "0.a_str", tuple: "1.a_intarray"}
    return {"#": tags[type(value)], "D": value}


def make_pir_op(name, operands, results, /, regions=(), **attributes):
    """`operands` are value ids and `results` maps ids to types. A name without a dialect is a pd_op."""
    op = {
        "#": name if "." in name else f"1.{name}",
        "A": [{"AT": make_pir_attribute(value), "N": key} for key, value in attributes.items()],
        "I": [{"%": operand} for operand in operands],
        "O": [{"%": result, "TT": type_} for result, type_ in results.items()],
        "OA": [],
    }
    return op | ({"regions": list(regions)} if regions else {})


def make_pir_region(ops, arguments=None, number=0):
    args = [{"#": argument, "TT": type_} for argument, type_ in (arguments or {}).items()]
    return {"#": f"region_{number}", "blocks": [{"#": f"block_{number}", "args": args, "ops": list(ops)}]}


def make_pir_parameter(result, name, array, persistable=True):
    output = {"%": result, "TT": make_pir_type(array.shape, array.dtype)}
    return {"#": "p", "A": [0, 1, 1, name], "DA": [], "O": output, "OA": [int(persistable), 0, 1], "QA": []}


def make_pir_data(result, name, shape, dtype="float32"):
    attributes = {"shape": tuple(shape), "dtype": np.dtype(dtype), "place": {"#": "1.a_place", "D": [0, 0, ""]}}
    return make_pir_op("data", [], {result: make_pir_type(shape, dtype)}, name=name, **attributes)


def make_pir_fetch(operand, result, shape=(-1,), dtype="float32", col=0):
    return make_pir_op("fetch", [operand], {result: make_pir_type(shape, dtype)}, name=f"fetch_name_{col}", col=col)


def write_pir(prefix, ops, weights=None, version=1):
    """Write PREFIX.json, and PREFIX.pdiparams from a dictionary of arrays. Returns the program's path."""
    header = {"magic": "pir", "trainable": True, "version": version}
    text = json.dumps({"base_code": header, "program": {"regions": [make_pir_region(ops)]}})
    return _write_model_files(prefix, ".json", text.encode(), weights)


def make_legacy_var(name, shape=(), dtype="float32", persistable=False, kind=DENSE_TENSOR, lod_level=0):
    holder = {DENSE_TENSOR: 3, TENSOR_ARRAY: 4}.get(kind)
    tensor = encode_field(1, encode_tensor_desc(shape, dtype)) + (encode_field(2, lod_level) if lod_level else b"")
    type_ = encode_field(1, kind) + (encode_field(holder, tensor) if holder else b"")
    return encode_field(1, name) + encode_field(2, type_) + encode_field(3, persistable)


def make_legacy_attribute(name, value):
    """An Attr message. An empty list is INTS, and `sub_block` is a BLOCK."""
    if name == "sub_block":
        type_, number = 8, 12
    elif isinstance(value, list):
        type_, number = {int: (3, 6), float: (4, 7), str: (5, 8), bool: (7, 11)}[type(value[0]) if value else int]
    else:
        type_, number = {int: (0, 3), float: (1, 4), str: (2, 5), bool: (6, 10)}[type(value)]
    return encode_field(1, name) + encode_field(2, type_) + encode_field(number, value)


def make_legacy_op(name, inputs, outputs, /, **attributes):
    """`inputs` and `outputs` map each port to a variable name or a list of them."""

    def encode_ports(mapping):
        return [encode_field(1, port) + encode_field(2, names) for port, names in mapping.items()]

    attrs = [make_legacy_attribute(key, value) for key, value in attributes.items()]
    return (
        encode_field(1, encode_ports(inputs))
        + encode_field(2, encode_ports(outputs))
        + encode_field(3, name)
        + encode_field(4, attrs)
    )


def make_legacy_feed(name, col=0):
    return make_legacy_op("feed", {"X": "feed"}, {"Out": name}, col=col)


def make_legacy_fetch(name, col=0):
    return make_legacy_op("fetch", {"X": name}, {"Out": "fetch"}, col=col)


def make_legacy_block(variables, ops, index=0, parent=-1):
    if index == 0:
        holders = {"feed": FEED_HOLDER, "fetch": FETCH_HOLDER}
        variables = [
            *variables,
            *(make_legacy_var(name, persistable=True, kind=kind) for name, kind in holders.items()),
        ]
    return encode_field(1, index) + encode_field(2, parent) + encode_field(3, variables) + encode_field(4, ops)


def write_legacy(prefix, blocks, weights=None, version=2006002):
    """Write PREFIX.pdmodel, and PREFIX.pdiparams from a dictionary of arrays. Returns the program's path."""
    return _write_model_files(
        prefix, ".pdmodel", encode_field(1, blocks) + encode_field(4, encode_field(1, version)), weights
    )


BIAS = np.array([1.0, -2.0, 3.0], "float32")


def write_bias_model(prefix, format="pir"):
    """The smallest model with a weight: `x + BIAS`, for float32 `x` of shape [N, 3]."""
    shape = [-1, 3]
    if format == "pir":
        add = make_pir_op("add", [2, 1], {3: make_pir_type(shape)})
        ops = [make_pir_parameter(1, "bias", BIAS), make_pir_data(2, "x", shape), add, make_pir_fetch(3, 4, shape)]
        return write_pir(prefix, ops, {"bias": BIAS})
    variables = [
        make_legacy_var("x", shape),
        make_legacy_var("bias", [3], persistable=True),
        make_legacy_var("y", shape),
    ]
    add = make_legacy_op("elementwise_add", {"X": "x", "Y": "bias"}, {"Out": "y"}, axis=-1)
    block = make_legacy_block(variables, [make_legacy_feed("x"), add, make_legacy_fetch("y")])
    return write_legacy(prefix, [block], {"bias": BIAS})
