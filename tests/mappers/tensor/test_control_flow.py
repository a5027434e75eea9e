"""Python control flow, as paddle.jit saves it."""

from contextlib import nullcontext

import numpy as np
import pytest

import paddlemap
from paddlemap import PaddlemapError
from tests.oracle import SAVES_PIR, assert_close, check, paddle, random_floats, run_onnx, run_paddle, save_model

X = random_floats(2, 3)
OPSETS = (7, 11, 13, None)


def branch_three_ways(x, n):
    if n > 2:
        y, z = x * 2, x + 1
    elif n > 0:
        y, z = x[:1], x
    else:
        y, z = paddle.concat([x, x]), -x
    return y, z


def write_in_branch(x, n):
    y = x * 2
    if n > 0:
        y[0] = 7.0
    return y + 1


def accumulate_in_loop(x, n):
    total = x + 1
    for i in range(n):
        total = total * 0.5 + x * paddle.cast(i, "float32")
    return total


def grow_in_loop(x, n):
    while paddle.shape(x)[0] < n:
        x = paddle.concat([x, x[:1] + 1])
    return x.reshape([-1])


def swap_in_loop(x, n):
    a, b = x * 1.5, paddle.concat([x, x])
    for _ in range(n):
        a, b = b + 1, a * 2
    return a, b


def run_nested_loops(x, n):
    x = x * 2
    for i in range(n):
        for j in range(i):
            if (i + j) % 2 == 1:
                continue
            x = paddle.tanh(x) + 1
        if i > 2:
            break
    return x


def write_rows_in_loop(x, n):
    rows = paddle.zeros([5, 3])
    for i in range(n):
        rows[i] = x[0] + rows[i - 1]
    return rows


def append_in_loop(x, n):
    steps = paddle.tensor.create_array("float32", [x + 1])
    for _ in range(n):
        last = paddle.tensor.array_length(steps)
        paddle.tensor.array_write(paddle.tanh(paddle.tensor.array_read(steps, last - 1)), last, steps)
    return paddle.stack(steps), paddle.concat(steps, axis=1)


def overwrite_array_item(x, n):
    items = paddle.tensor.create_array("float32", [x + 1, x + 2, x + 3, x + 4])
    paddle.tensor.array_write(-x, n.reshape([1]), items)
    return paddle.concat(items), paddle.tensor.array_length(items)


@pytest.mark.parametrize("n", [0, 1, 4])
@pytest.mark.parametrize(
    "fn",
    [
        branch_three_ways,
        write_in_branch,
        accumulate_in_loop,
        grow_in_loop,
        swap_in_loop,
        run_nested_loops,
        write_rows_in_loop,
        append_in_loop,
        overwrite_array_item,
    ],
)
def test_control_flow_matches_paddle(fn, n):
    if (fn, n, SAVES_PIR) == (write_rows_in_loop, 0, False):
        pytest.skip("Paddle 2.6 returns its placeholder for an undefined variable")
    check(fn, X, np.array(n), opsets=OPSETS if n == 4 else [None], dynamic=[[0], False], dygraph=True)


def test_cond_emits_one_if_in_both_formats():
    def branch_on_sum(x):
        return paddle.static.nn.cond(x.sum() > 0, lambda: paddle.tanh(x), lambda: paddle.exp(x))

    assert [node.op_type for node in check(branch_on_sum, X).graph.node].count("If") == 1


def test_cond_on_static_dimension_is_folded():
    def branch_on_dimension(x):
        return paddle.static.nn.cond(paddle.shape(x)[0] > 1, lambda: paddle.tanh(x), lambda: paddle.exp(x))

    assert [node.op_type for node in check(branch_on_dimension, X, dynamic=False).graph.node] == ["Tanh"]


class Counter(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", paddle.zeros([2, 3]))

    def forward(self, x):
        self.seen[0] = self.seen[0] + x[0]
        return self.seen * x


@pytest.mark.skipif(not SAVES_PIR, reason="Paddle 2.6 saves this as a write to a copy")
def test_export_rejects_stateful_model():
    check(Counter(), X, dygraph=True, dynamic=False, refuses="keeps state")


class PositionTable(paddle.nn.Layer):
    """Its table is replaced when it is too short."""

    def __init__(self, extend):
        super().__init__()
        self.register_buffer("table", paddle.arange(4.0))
        self.extend = extend

    def forward(self, x):
        length = paddle.shape(x)[0]
        if paddle.shape(self.table)[0] < length:
            self.table = self.extend(self.table, x, length)
        return x + self.table[:length]


@pytest.mark.skipif(SAVES_PIR, reason="Paddle 3 saves this without a write")
@pytest.mark.parametrize(
    ("extend", "refuses"),
    [
        (lambda table, x, length: paddle.arange(length).astype("float32"), None),
        (lambda table, x, length: x * 2, "keeps state"),
        (lambda table, x, length: paddle.concat([table, table + 1]), "keeps state"),
    ],
)
@pytest.mark.parametrize("length", [3, 6])
def test_buffer_that_depends_only_on_shapes_is_not_state(extend, refuses, length, tmp_path):
    feed = {"x0": random_floats(length)}
    program = save_model(PositionTable(extend), feed.values(), tmp_path, dynamic=True, dygraph=True)
    with pytest.raises(PaddlemapError, match=refuses) if refuses else nullcontext():
        assert_close(run_onnx(paddlemap.export(program), feed), run_paddle(program, feed))


class Detached(paddle.nn.Linear):
    def forward(self, x):
        return x * self.bias.detach().clone() + self.weight.detach().sum()


@pytest.mark.skipif(not SAVES_PIR, reason="Paddle 2.6 cannot save it")
def test_detaching_a_weight_does_not_write_it():
    check(Detached(2, 3), random_floats(3), dygraph=True)


def set_mask_in_one_branch(x):
    mask = None
    if paddle.shape(x)[0] > 1:
        mask = x > 0
    return paddle.logical_and(mask, x < 1)


@pytest.mark.skipif(SAVES_PIR, reason="Paddle 3 cannot save a variable that one path leaves unset")
def test_variable_unset_in_one_branch_matches_paddle():
    check(set_mask_in_one_branch, X, dygraph=True)


def create_tensor_array(x):
    return paddle.tensor.create_array("float32", [x + 1.5, x * 2, x * 3, -x])


@pytest.mark.parametrize("key", [slice(1, 3), slice(-3, 9)])
def test_array_slice_matches_paddle(key):
    check(lambda x: [paddle.concat(create_tensor_array(x)[key]), create_tensor_array(x)[-1]], X)


def test_array_copy_matches_paddle():
    check(lambda x: paddle.concat(paddle.assign(create_tensor_array(x))), X)


@pytest.mark.parametrize("index", [0, 1, 3])
def test_array_write_past_the_end_extends_the_array(index):
    def write_and_read(x, i):
        items = paddle.tensor.array_write(-x, i, paddle.tensor.create_array("float32", [x + 1]))
        return paddle.tensor.array_read(items, i), paddle.tensor.array_length(items)

    check(write_and_read, random_floats(2), np.array([index], "int64"), dynamic=False)
