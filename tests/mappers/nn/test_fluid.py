"""Operators as Paddle 1 saved them, in programs built by the tests. Paddle 1.8.5 agrees with these definitions."""

import numpy as np
import pytest

import paddlemap
from tests.oracle import assert_close, random_floats, run_onnx
from tests.programs import (
    make_legacy_block,
    make_legacy_feed,
    make_legacy_fetch,
    make_legacy_op,
    make_legacy_var,
    write_legacy,
)

PADDLE_1, PADDLE_2 = 1008005, 2006002


@pytest.fixture
def run_program(tmp_path):
    def run_program(ops, inputs, outputs, sub_blocks=(), version=PADDLE_1):
        variables = [make_legacy_var(name, (-1, *array.shape[1:]), array.dtype) for name, array in inputs.items()]
        feeds = [make_legacy_feed(name, col) for col, name in enumerate(inputs)]
        fetches = [make_legacy_fetch(name, col) for col, name in enumerate(outputs)]
        block = make_legacy_block([*variables, *map(make_legacy_var, outputs)], [*feeds, *ops, *fetches])
        paddlemap.export(
            write_legacy(tmp_path / "model", [block, *sub_blocks], version=version), tmp_path / "model.onnx"
        )
        return run_onnx(tmp_path / "model.onnx", inputs)

    return run_program


@pytest.fixture
def run_operator(run_program):
    def run_operator(name, inputs, outputs=("Out",), version=PADDLE_1, **attrs):
        op = make_legacy_op(name, {port: port for port in inputs}, {port: port for port in outputs}, **attrs)
        return run_program([op], inputs, outputs, version=version)

    return run_operator


@pytest.mark.parametrize(("version", "expected"), [(PADDLE_1, [-1, 1, -1, 1]), (PADDLE_2, [2, -2, -1, 1])])
def test_integer_remainder_sign_depends_on_paddle_version(run_operator, version, expected):
    inputs = {"X": np.int64([-7, 7, -7, 7]), "Y": np.int64([3, -3, -3, 3])}
    assert_close(run_operator("elementwise_mod", inputs, version=version), np.int64(expected))


@pytest.mark.parametrize(("version", "expected"), [(PADDLE_1, [[1, 0.5], [0.5, 0.25]]), (PADDLE_2, [[1, 1], [1, 1]])])
def test_avg_pool_divisor_of_partial_window_depends_on_paddle_version(run_operator, version, expected):
    attrs = {"ksize": [2, 2], "strides": [2, 2], "pooling_type": "avg", "ceil_mode": True, "exclusive": False}
    actual = run_operator("pool2d", {"X": np.ones((1, 1, 3, 3), "float32")}, version=version, **attrs)
    assert_close(actual, np.float32([[expected]]))


@pytest.mark.parametrize("reverse", [False, True])
def test_static_rnn_matches_numpy(run_program, reverse):
    step = make_legacy_block(
        [make_legacy_var(name, [2]) for name in ("x", "before", "sum", "after", "y")],
        [
            make_legacy_op("elementwise_add", {"X": "x", "Y": "before"}, {"Out": "sum"}),
            make_legacy_op("rnn_memory_helper", {"X": "sum"}, {"Out": "after"}, dtype=5),
            make_legacy_op("elementwise_mul", {"X": "sum", "Y": "start"}, {"Out": "y"}),
        ],
        index=1,
        parent=0,
    )
    ports = {"inputs": "x", "initial_states": "start", "parameters": "start"}
    op = make_legacy_op(
        "recurrent", ports, {"outputs": "y"}, sub_block=1, ex_states=["before"], states=["after"], reverse=reverse
    )
    x, start, order = random_floats(5, 2), random_floats(2), slice(None, None, -1 if reverse else 1)
    assert_close(
        run_program([op], {"x": x, "start": start}, ["y"], [step]), (x[order].cumsum(0)[order] + start) * start
    )


def test_lstm_unit_matches_numpy(run_operator):
    x, previous_cell = random_floats(2, 12), random_floats(2, 3)
    input_gate, forget_gate, output_gate = (1 / (1 + np.exp(-gate)) for gate in (x[:, :3], x[:, 3:6] + 1, x[:, 6:9]))
    cell = forget_gate * previous_cell + input_gate * np.tanh(x[:, 9:])
    actual = run_operator("lstm_unit", {"X": x, "C_prev": previous_cell}, ["C", "H"], forget_bias=1.0)
    assert_close(actual, [cell, output_gate * np.tanh(cell)])


def test_smooth_l1_loss_matches_definition(run_operator):
    inputs = {"X": np.float32([[0.1, -3]]), "Y": np.float32([[0, 0]])}
    actual = run_operator("smooth_l1_loss", inputs, ["Diff", "Out"], sigma=2.0)
    assert_close(actual, [inputs["X"], np.float32([[0.02 + 2.875]])])


def test_space_to_depth_matches_definition(run_operator):
    actual = run_operator("space_to_depth", {"X": np.arange(16, dtype="float32").reshape(1, 4, 2, 2)}, blocksize=2)
    assert_close(actual, np.float32([0, 4, 1, 5, 8, 12, 9, 13, 2, 6, 3, 7, 10, 14, 11, 15]).reshape(1, 16, 1, 1))


def test_export_ignores_kernel_hint_attribute(run_operator):
    inputs, hint = (
        {"X": np.float32([[3, 4]]), "Y": np.float32([[0, 2]])},
        {"@ALL_KERNELS_MUST_COMPUTE_RUNTIME_SHAPE@": True},
    )
    assert_close(run_operator("cos_sim", inputs, **hint), np.float32([[0.8]]))


def test_margin_rank_loss_matches_definition(run_operator):
    inputs = {"X1": np.float32([[1], [1]]), "X2": np.float32([[0], [0]]), "Label": np.float32([[1], [-1]])}
    actual = run_operator("margin_rank_loss", inputs, ["Activated", "Out"], margin=0.5)
    assert_close(actual, [np.float32([[0], [1]]), np.float32([[0], [1.5]])])


@pytest.mark.parametrize("declared", [(), (1,)])
def test_paddle_2_keeps_rank_1_if_saved_with_flags_set_to_1d(tmp_path, declared):
    slice_op = make_legacy_op("slice", {"Input": "x"}, {"Out": "y"}, axes=[0], starts=[1], ends=[2], decrease_axis=[0])
    block = make_legacy_block(
        [make_legacy_var("x", [3]), make_legacy_var("y", declared)],
        [make_legacy_feed("x"), slice_op, make_legacy_fetch("y")],
    )
    paddlemap.export(write_legacy(tmp_path / "model", [block], version=PADDLE_2), tmp_path / "model.onnx")
    assert_close(run_onnx(tmp_path / "model.onnx", {"x": np.float32([4, 5, 6])}), np.full(declared, 5, "float32"))
