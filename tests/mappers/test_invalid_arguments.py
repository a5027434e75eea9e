"""Attributes and shapes that Paddle never writes are rejected, before they divide by zero or exhaust memory."""

import pytest

import paddlemap
from tests import programs

HUGE = 10**12
IMAGE = {"X": ([2, 4, 4, 4], "float32")}
WINDOW = {"strides": [1, 1], "paddings": [0] * 4, "dilations": [1, 1], "kernel_sizes": [2**31 - 1] * 2}


@pytest.mark.parametrize(
    ("name", "inputs", "result", "attrs", "reason"),
    [
        ("maxout", IMAGE, "Out", {"groups": 0, "axis": 1}, "groups should be positive"),
        ("split", IMAGE, "Out", {"num": 2**31 - 1, "axis": 1}, "not the number of its results"),
        ("temporal_shift", IMAGE, "Out", {"seg_num": 2**31 - 1}, "no whole clips"),
        ("unfold", IMAGE, "Y", WINDOW, "does not fit"),
        ("fold", {"X": ([1, 4, 9], "float32")}, "Y", WINDOW | {"output_sizes": [4, 4]}, "does not fit"),
        ("smooth_l1_loss", IMAGE | {"Y": IMAGE["X"]}, "Out", {"sigma": float("inf")}, "out of range"),
        ("gather_nd", IMAGE | {"Index": ([1, HUGE], "int64")}, "Out", {}, "more coordinates"),
        ("tile", IMAGE | {"RepeatTimes": ([HUGE], "int32")}, "Out", {}, "Paddle allows 9"),
        (
            "fft_r2c",
            {"X": ([0], "float32")},
            "Out",
            {"axes": [0], "normalization": "ortho", "forward": True, "onesided": True},
            "should be positive",
        ),
    ],
)
def test_export_rejects_invalid_arguments(tmp_path, name, inputs, result, attrs, reason):
    variables = [programs.make_legacy_var(port, *declared) for port, declared in inputs.items()]
    ops = [programs.make_legacy_feed(port, col) for col, port in enumerate(inputs)]
    ops += [
        programs.make_legacy_op(name, {p: p for p in inputs}, {result: "y"}, **attrs),
        programs.make_legacy_fetch("y"),
    ]
    block = programs.make_legacy_block([*variables, programs.make_legacy_var("y")], ops)
    with pytest.raises(paddlemap.PaddlemapError, match=reason):
        paddlemap.export(programs.write_legacy(tmp_path / "model", [block]), opset=9)


@pytest.mark.parametrize("mode, rows", [("LSTM", 12), ("GRU", 9), ("RNN_TANH", 3)])
@pytest.mark.parametrize("name", [None, "w0", "w1", "w2", "w3", "state"])
def test_rnn_rejects_each_mismatched_shape(tmp_path, mode, rows, name):
    shapes = {"x": [5, 2, 4], "state": [1, 2, 3], "w0": [rows, 4], "w1": [rows, 3], "w2": [rows], "w3": [rows]}
    if name:
        shapes[name][-1] += 1
    states = ["h", "c"] if mode == "LSTM" else ["h"]
    inputs = {"Input": "x", "PreState": ["state"] * len(states), "WeightList": ["w0", "w1", "w2", "w3"]}
    attrs = {"mode": mode, "hidden_size": 3, "input_size": 4, "num_layers": 1, "is_bidirec": False, "is_test": True}
    ops = [programs.make_legacy_feed(port, col) for col, port in enumerate(shapes)]
    ops += [
        programs.make_legacy_op("rnn", inputs, {"Out": "y", "State": states}, **attrs),
        programs.make_legacy_fetch("y"),
    ]
    variables = [programs.make_legacy_var(port, shapes.get(port, ())) for port in [*shapes, *states, "y"]]
    program = programs.write_legacy(tmp_path / "model", [programs.make_legacy_block(variables, ops)])
    if name is None:
        assert paddlemap.export(program)
    else:
        with pytest.raises(paddlemap.PaddlemapError, match=r"(weight_list\[\d\]|initial state) is .* need the shape"):
            paddlemap.export(program)
