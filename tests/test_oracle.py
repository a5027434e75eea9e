"""Tests of the test harness, including that its comparisons can fail."""

import numpy as np
import onnx
import pytest

import paddlemap
from paddlemap.core.errors import NeedsOpset
from tests import programs
from tests.oracle import (
    SAVES_PIR,
    append_legacy_op,
    assert_close,
    check,
    create_feed,
    paddle,
    random_bools,
    random_floats,
    random_ints,
    run_paddle,
    save_model,
)

X = random_floats(2, 3)


def branch_on_sum(x):
    if x.sum() > 0:
        return x * 2
    return x - 1


@pytest.mark.parametrize("dynamic", [False, True, [[-1], False]])
def test_save_model_writes_runnable_function(tmp_path, dynamic):
    inputs = X, random_floats(3)
    program = save_model(lambda x, y: (x * y, paddle.argmax(x, 1)), inputs, tmp_path, dynamic)
    assert_close(run_paddle(program, create_feed(inputs)), [X * inputs[1], X.argmax(1)])


@pytest.mark.parametrize("x", [random_floats(), random_ints(2), random_bools(4)])
def test_save_model_accepts_any_rank_and_dtype(tmp_path, x):
    program = save_model(lambda x: x.astype("float64"), [x], tmp_path)
    assert_close(run_paddle(program, {"x0": x}), x.astype("float64"))


def test_save_model_initializes_static_graph_layer(tmp_path):
    ones = paddle.nn.initializer.Constant(1.0)
    program = save_model(lambda x: paddle.nn.Linear(3, 1, weight_attr=ones)(x), [X], tmp_path)
    assert_close(run_paddle(program, {"x0": X}), X.sum(1, keepdims=True))


@pytest.mark.parametrize("dynamic", [False, True])
def test_save_model_keeps_dygraph_control_flow(tmp_path, dynamic):
    program = save_model(branch_on_sum, [X], tmp_path, dynamic, dygraph=True)
    assert_close(run_paddle(program, {"x0": abs(X)}), abs(X) * 2)
    assert_close(run_paddle(program, {"x0": -abs(X)}), -abs(X) - 1)


def test_save_model_saves_dygraph_layer_twice(tmp_path):
    layer = paddle.nn.Linear(3, 2)
    expected = layer(paddle.to_tensor(X)).numpy()
    save_model(layer, [X], tmp_path / "fixed", dygraph=True)
    program = save_model(layer, [X], tmp_path, [[0]], dygraph=True)
    assert_close(run_paddle(program, {"x0": X[:1]}), expected[:1])


@pytest.mark.skipif(SAVES_PIR, reason="legacy operators need Paddle 2.6")
def test_append_legacy_op_builds_runnable_operator(tmp_path):
    program = save_model(lambda x: append_legacy_op("scale", {"X": x}, {"scale": 3.0}), [X], tmp_path)
    assert_close(run_paddle(program, {"x0": X}), X * 3)


@pytest.mark.parametrize("format", ["pir", "legacy"] if SAVES_PIR else ["legacy"])
def test_paddle_runs_handwritten_programs(tmp_path, format):
    program = programs.write_bias_model(tmp_path / "m", format)
    assert_close(run_paddle(program, {"x": X}), X + programs.BIAS)


@pytest.mark.parametrize("actual", [X + 0.01, X[::-1], X[:1], X.astype("float64"), X * np.nan, [X, X]])
def test_assert_close_rejects_different_arrays(actual):
    with pytest.raises(AssertionError):
        assert_close(actual, X)


def test_assert_close_matches_each_row_once_in_any_order():
    assert_close(X[::-1], X, compare="rows")
    with pytest.raises(AssertionError):
        assert_close(X[[0, 1]], X[[0, 0]], compare="rows")


def test_check_retries_opsets_and_detects_wrong_exports(monkeypatch):
    requested_opsets = []

    def export_stub(program, opset, op="Relu", shape="N, M"):
        requested_opsets.append(opset)
        if opset and opset < 11:
            raise NeedsOpset(11)
        text = f'<ir_version: 8, opset_import: ["": 13]> g (float[N, M] x0) => (float[{shape}] y) {{ y = {op}(x0) }}'
        return onnx.parser.parse_model(text).SerializeToString()

    monkeypatch.setitem(vars(paddlemap), "export", export_stub)
    relu = paddle.nn.functional.relu
    check(relu, X, opsets=(7, None))
    assert requested_opsets == [7, None, 11] * 2
    check(relu, X, opsets=(7,), refuses="needs opset")
    with pytest.raises(AssertionError, match="differs"):
        check(relu, X, op="Abs")
    with pytest.raises(AssertionError, match="declared"):
        check(relu, X, shape="5, M")
    with pytest.raises(AssertionError, match="instead of refusing"):
        check(relu, X, refuses="anything")
