"""Reading valid and corrupt Paddle programs and weights."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import paddlemap
from paddlemap import PaddlemapError
from paddlemap.core.paddle_ir.program import MAX_NESTING
from tests.old_output import OLD_MODEL
from tests.programs import (
    BIAS,
    encode_weight_record,
    make_legacy_block,
    make_legacy_feed,
    make_legacy_fetch,
    make_legacy_op,
    make_legacy_var,
    make_pir_data,
    make_pir_fetch,
    make_pir_op,
    make_pir_parameter,
    make_pir_region,
    make_pir_type,
    write_bias_model,
    write_legacy,
    write_pir,
)

ROOT = Path(__file__).parents[4]
X = np.float32([[-1, 0.5, 2], [3, -4, 5]])
ROW = make_pir_type([-1, 3])


def export_and_run(program, **feed):
    return onnxruntime.InferenceSession(paddlemap.export(program)).run(None, feed)


def get_exported_op_types(program, **options):
    return [node.op_type for node in onnx.load_from_string(paddlemap.export(program, **options)).graph.node]


def write_legacy_chain(directory, *ops, shapes=None, version=2006002):
    """From `x` to `y`."""
    variables = [
        make_legacy_var(name, shape) for name, shape in ({"x": [-1, 3], "t": [], "y": []} | (shapes or {})).items()
    ]
    block = make_legacy_block(variables, [make_legacy_feed("x"), *ops, make_legacy_fetch("y")])
    return write_legacy(directory / "model", [block], version=version)


@pytest.fixture(params=["pir", "legacy"])
def program(request, tmp_path):
    return write_bias_model(tmp_path / "model", request.param)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (encode_weight_record(BIAS)[:-4], "truncated: the weight bias lacks 4 bytes"),
        (encode_weight_record(BIAS)[:10], "truncated, at the weight bias"),
        (encode_weight_record(BIAS) + b"\0" * 40, "too long: 40 bytes"),
        (encode_weight_record(BIAS) * 2, "too long"),
        (encode_weight_record(np.zeros(4, "float32")), r"does not belong.*float32\[3\].*float32\[4\]"),
        (encode_weight_record(np.zeros(3, "int64")), "does not belong"),
        (b"\0\0\0\0" + b"\xff" * 40, "damaged"),
        (b"", "empty"),
        (None, "missing.*--params"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_invalid_weights_preserve_old_output(program, tmp_path, weights, message):
    params, out = program.with_suffix(".pdiparams"), tmp_path / "old.onnx"
    params.unlink() if weights is None else params.write_bytes(weights)
    out.write_bytes(OLD_MODEL)
    with pytest.raises(PaddlemapError, match=message):
        paddlemap.export(program, out)
    assert out.read_bytes() == OLD_MODEL


def test_export_rejects_transposed_weight(tmp_path):
    weight = np.zeros((3, 2), "float32")
    ops = [
        make_pir_parameter(1, "w", weight),
        make_pir_data(2, "x", [-1, 3]),
        make_pir_op("matmul", [2, 1], {3: ROW}),
        make_pir_fetch(3, 4),
    ]
    with pytest.raises(PaddlemapError, match="does not belong"):
        paddlemap.export(write_pir(tmp_path / "model", ops, {"w": weight.T}))


def test_export_rejects_truncated_program(program):
    content = program.read_bytes()
    for length in range(0, len(content), 3):
        program.write_bytes(content[:length])
        with pytest.raises(PaddlemapError, match=program.name):
            paddlemap.export(program)


def test_a_program_without_outputs_is_refused(tmp_path):
    with pytest.raises(PaddlemapError, match="has no outputs"):
        paddlemap.export(write_pir(tmp_path / "model", [make_pir_data(1, "x", [3])]))


def test_weights_are_matched_by_sorted_name_including_unused_ones(tmp_path):
    weights = {name: np.full(3, i, "float32") for i, name in enumerate(["w_2", "w_10", "Z", "unused", "é"])}
    ops = [make_pir_parameter(i + 1, name, array) for i, (name, array) in enumerate(weights.items())]
    ops += [make_pir_parameter(6, "a__non_persistable", BIAS, persistable=False), make_pir_data(7, "x", [-1, 3])]
    ops += [make_pir_op("add", [7, 2], {8: ROW}), make_pir_op("multiply", [8, 5], {9: ROW}), make_pir_fetch(9, 10)]
    np.testing.assert_array_equal(export_and_run(write_pir(tmp_path / "model", ops, weights), x=X)[0], (X + 1) * 4)


def test_export_reads_one_file_per_weight(tmp_path):
    program = write_bias_model(tmp_path / "old" / "model", "legacy")
    program.with_suffix(".pdiparams").rename(program.with_name("bias"))
    program.rename(program.with_name("__model__"))
    np.testing.assert_array_equal(export_and_run(program.parent, x=X)[0], X + BIAS)


@pytest.mark.parametrize("name", ["../secret", "{directory}/secret"])
def test_export_rejects_weight_name_outside_directory(tmp_path, name):
    (tmp_path / "secret").write_bytes(encode_weight_record(BIAS))
    ops = [make_pir_parameter(1, name.format(directory=tmp_path), BIAS), make_pir_fetch(1, 2)]
    with pytest.raises(PaddlemapError, match="missing"):
        paddlemap.export(write_pir(tmp_path / "inner" / "model", ops))


def test_export_accepts_json_with_bom_and_crlf(tmp_path):
    program = write_bias_model(tmp_path / "模型 one" / "model")
    before = paddlemap.export(program)
    program.write_text(json.dumps(json.loads(program.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    assert paddlemap.export(program) == before


@pytest.mark.parametrize(
    ("beta", "ops"), [(None, ["Sigmoid", "Mul"]), (1.0, ["Sigmoid", "Mul"]), (1.5, ["Mul", "Sigmoid", "Mul"])]
)
def test_swish_applies_beta(tmp_path, beta, ops):
    program = write_legacy_chain(
        tmp_path, make_legacy_op("swish", {"X": "x"}, {"Out": "y"}, **({"beta": beta} if beta else {}))
    )
    assert get_exported_op_types(program) == ops
    np.testing.assert_allclose(export_and_run(program, x=X)[0], X / (1 + np.exp(-X * (beta or 1))), 1e-5)


@pytest.mark.parametrize(("version", "shape"), [(1008005, (1,)), (2006002, ())])
def test_old_files_have_no_rank_0(tmp_path, version, shape):
    total = make_legacy_op("reduce_sum", {"X": "x"}, {"Out": "y"}, reduce_all=True, dim=[0])
    assert (
        export_and_run(write_legacy_chain(tmp_path, total, shapes={"y": [1]}, version=version), x=X)[0].shape == shape
    )


def test_reassigned_variable_uses_latest_definition(tmp_path):
    steps = [("relu", "x", "t"), ("exp", "t", "x"), ("tanh", "x", "t")]
    ops = [make_legacy_op(op, {"X": source}, {"Out": result}) for op, source, result in steps]
    program = write_legacy_chain(tmp_path, *ops, make_legacy_op("elementwise_sub", {"X": "x", "Y": "t"}, {"Out": "y"}))
    grown = np.exp(np.maximum(X, 0))
    np.testing.assert_allclose(export_and_run(program, x=X)[0], grown - np.tanh(grown), 1e-5)


def test_output_may_be_an_input_or_duplicated(tmp_path):
    ops = [
        make_pir_data(1, "x", [-1, 3]),
        make_pir_op("relu", [1], {2: ROW}),
        *(make_pir_fetch(2, 3 + col, col=col) for col in (0, 1)),
    ]
    ops.append(make_pir_op("fetch", [1], {5: ROW}, name="x", col=2))
    np.testing.assert_array_equal(export_and_run(write_pir(tmp_path / "model", ops), x=X), [X.clip(0), X.clip(0), X])


def test_error_lists_all_unsupported_operators_with_locations(tmp_path):
    stack = [
        '  File "/home/author/net.py", line 12, in forward',
        '  File "/lib/site-packages/paddle/nn.py", line 3, in f',
    ]
    program = write_legacy_chain(
        tmp_path,
        make_legacy_op("from_the_future\x1b[2J", {"X": "x"}, {"Out": "t"}, op_callstack=stack),
        make_legacy_op("relu", {"X": "t"}, {"Out": "t"}, leak=0.5, op_namescope="/head/"),
        make_legacy_op("svd", {"X": "t"}, {"U": "y"}),
    )
    with pytest.raises(PaddlemapError) as error:
        paddlemap.export(program)
    for part in (
        r"from_the_future\x1b[2J: no mapper",
        "net.py:12",
        "attribute leak=0.5",
        "layer /head",
        "factorization",
    ):
        assert part in str(error.value)


def test_export_omits_callstack_paths(tmp_path):
    relu = make_legacy_op("relu", {"X": "x"}, {"Out": "y"}, op_callstack=['File "/home/author/net.py", line 1'])
    assert b"author" not in paddlemap.export(write_legacy_chain(tmp_path, relu))


def test_a_newer_format_is_refused(tmp_path):
    with pytest.raises(PaddlemapError, match="version 5, from a newer Paddle"):
        paddlemap.export(write_pir(tmp_path / "model", [make_pir_data(1, "x", [3]), make_pir_fetch(1, 2)], version=5))


def test_an_operand_that_the_signature_lacks_is_refused(tmp_path):
    ops = [make_pir_data(1, "x", [-1, 3]), make_pir_op("relu", [1, 1], {2: ROW}), make_pir_fetch(2, 3)]
    with pytest.raises(PaddlemapError, match="unsupported input x1"):
        paddlemap.export(write_pir(tmp_path / "model", ops))


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        ("0.a_i32", [1]), ("0.a_i64", 2**70), ("0.a_bool", "no"), ("0.a_str", 1), ("1.a_intarray", [0.5]),
        ("0.a_array", [{"#": "0.a_array", "D": []}]),
    ],
)  # fmt: skip
def test_export_rejects_mistyped_attribute(tmp_path, kind, data):
    ops = [
        make_pir_data(1, "x", [3]),
        make_pir_op("softmax", [1], {2: ROW}, axis={"#": kind, "D": data}),
        make_pir_fetch(2, 3),
    ]
    with pytest.raises(PaddlemapError, match=r"is damaged.*attribute"):
        paddlemap.export(write_pir(tmp_path / "model", ops))


def test_an_empty_list_of_tensors_is_refused(tmp_path):
    ops = [
        make_pir_op("0.combine", [], {1: {"#": "0.t_vec", "D": []}}),
        make_pir_op("stack", [1], {2: ROW}),
        make_pir_fetch(2, 3),
    ]
    with pytest.raises(PaddlemapError, match="empty list"):
        paddlemap.export(write_pir(tmp_path / "model", ops))


def test_insufficient_opset_error_names_required_opset(tmp_path):
    program = write_legacy_chain(
        tmp_path, make_legacy_op("erf", {"X": "x"}, {"Out": "t"}), make_legacy_op("cumsum", {"X": "t"}, {"Out": "y"})
    )
    with pytest.raises(PaddlemapError, match=r"(?s)needs opset 11.*at most 7.*cumsum"):
        paddlemap.export(program, opset=7)
    assert onnx.load_from_string(paddlemap.export(program, min_opset=7)).opset_import[0].version == 11


def write_nested_loops(directory, depth):
    flag, ops = make_pir_type([], "bool"), []
    for level in range(depth, 0, -1):
        arg, first = -level, 10 * level
        grown = [
            make_pir_op("0.combine", [arg, arg], {first: {"#": "0.t_vec", "D": [ROW] * 2}}),
            make_pir_op("concat", [first, 3], {first + 1: ROW}),
        ]
        body = [*ops, *grown, make_pir_op("2.yield", [2, first + 12 if ops else first + 1], {})]
        ops = [make_pir_op("while", [2, arg + 1 or 1], {first + 2: ROW}, regions=[make_pir_region(body, {arg: ROW})])]
    zero = make_pir_op("full", [], {3: make_pir_type([])}, shape=(), value=0.0, dtype=np.dtype("int32"))
    inputs = [make_pir_data(1, "x", [2, 3]), make_pir_op("data", [], {2: flag}, name="go")]
    return write_pir(directory / "model", [*inputs, zero, *ops, make_pir_fetch(12, 4)])


def test_export_enforces_nesting_limit(tmp_path):
    np.testing.assert_array_equal(export_and_run(write_nested_loops(tmp_path, 4), x=X, go=np.array(False))[0], X)
    assert get_exported_op_types(write_nested_loops(tmp_path, MAX_NESTING)) == [
        "Loop"
    ]  # not run: older runtimes never finish loading it
    with pytest.raises(PaddlemapError, match=f"limit of {MAX_NESTING}"):
        paddlemap.export(write_nested_loops(tmp_path, MAX_NESTING + 1))
    (tmp_path / "model.json").write_text('{"base_code":{"magic":"pir","version":1},"program":' + "[" * 200_000)
    with pytest.raises(PaddlemapError, match="nested too deeply"):
        paddlemap.export(tmp_path / "model.json")


def test_oversized_constant_is_not_materialized(tmp_path):
    make_full_op = make_pir_op("full", [], {1: ROW}, shape=(10**6, 10**6), value=2.0, dtype=np.dtype("float32"))
    program = write_pir(tmp_path / "model", [make_full_op, make_pir_op("exp", [1], {2: ROW}), make_pir_fetch(2, 3)])
    assert get_exported_op_types(program) == ["ConstantOfShape", "Exp"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit")
@pytest.mark.parametrize("grows", [True, False])
def test_constant_folding_memory_is_bounded(tmp_path, grows):
    def make_full_op(result, shape, value, dtype):
        return make_pir_op("full", [], {result: ROW}, shape=shape, value=value, dtype=np.dtype(dtype))

    ops, last = [make_full_op(1, (), 0.0, "int32"), make_full_op(2, (2**20,), 1.0, "float32")], 2
    for _ in range(10 if grows else 3000):
        pair = make_pir_op("0.combine", [last, last], {last + 1: {"#": "0.t_vec", "D": [ROW] * 2}})
        ops += (
            [pair, make_pir_op("concat", [last + 1, 1], {last + 2: ROW})]
            if grows
            else [make_pir_op("add", [last, last], {last + 2: ROW})]
        )
        last += 2
    program = write_pir(tmp_path / "model", [*ops, make_pir_fetch(last, last + 1)])
    command = f'ulimit -v {2 << 20}; exec "$@"'
    export = [sys.executable, "-m", "paddlemap", "export", program, "-o", tmp_path / "out.onnx"]
    subprocess.run(["sh", "-c", command, "sh", *export], check=True, timeout=60)


def test_a_long_chain_over_a_weight_needs_no_recursion(tmp_path):
    weight, count = np.ones(5000, "float32"), 3000
    chain = [make_pir_op("add", [i, i] if i < 20 else [i, 1], {i + 1: ROW}) for i in range(1, count)]
    program = write_pir(
        tmp_path / "model",
        [make_pir_parameter(1, "w", weight), *chain, make_pir_fetch(count, count + 1)],
        {"w": weight},
    )
    np.testing.assert_array_equal(export_and_run(program)[0], weight * (math.ldexp(1, 19) + count - 20))


def test_mutated_models_are_exported_or_rejected(tmp_path):
    for format in ("pir", "legacy"):
        write_bias_model(tmp_path / format / "model", format)
    shutil.copytree(ROOT / "examples" / "classifier", tmp_path / "classifier")
    subprocess.run([sys.executable, ROOT / "scripts" / "fuzz.py", tmp_path, "--count", "1000"], check=True)
