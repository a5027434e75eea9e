import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.oracle import Row, append_legacy_op, check, paddle, parametrize_rows, random_floats

F = paddle.nn.functional
X = random_floats(2, 4, 3, low=-8, high=8)
EXTREMES = np.array([-200, -30, -1, -1e-3, 0, 1e-3, 0.5, 1, 30, 200], "float32")
ACTIVATION_NAMES = (
    "relu relu6 sigmoid softsign tanh swish silu hardswish hardsigmoid gelu mish log_sigmoid tanhshrink selu softplus"
)


@parametrize_rows(
    *(Row(name, getattr(F, name), X) for name in ACTIVATION_NAMES.split()),
    *(Row(f"{name}-extremes", getattr(F, name), EXTREMES, dynamic=False) for name in ACTIVATION_NAMES.split()),
    *(
        Row(f"{name}-float64", getattr(F, name), X.astype("float64"), opsets=[None])
        for name in ACTIVATION_NAMES.split()
    ),
    Row("swiglu", lambda x: paddle.incubate.nn.functional.swiglu(x), random_floats(2, 6), since="3.0", dynamic=[[0]]),
    Row("swiglu-two", lambda x, y: paddle.incubate.nn.functional.swiglu(x, y), X, -X, since="3.0"),
    Row("hardtanh", lambda x: F.hardtanh(x, -0.5, 2.0), X),
    Row("leaky_relu", lambda x: F.leaky_relu(x, 1.5), X),
    Row("rrelu", lambda x: F.rrelu(x, 0.1, 0.4, training=False), X, since="3.0"),  # Paddle 2 cannot run what it saves
    Row("prelu-shared", F.prelu, X, random_floats(1), dynamic=[True, False]),
    Row("prelu-channel", F.prelu, X, random_floats(4), dynamic=[[0, 2], False]),
    Row("prelu-channel-last", lambda x, a: F.prelu(x, a, "NLC"), X, random_floats(3), dynamic=[[0, 1], False]),
    Row("elu", lambda x: F.elu(x, 0.3), X),
    Row("celu", lambda x: F.celu(x, 1.7), X),
    Row("celu-negative", lambda x: F.celu(x, -3.0), X),
    Row("gelu-tanh", lambda x: F.gelu(x, approximate=True), X),
    Row("softplus-threshold", lambda x: F.softplus(x, 2.0, 3.0), X),
    Row("mish-threshold", lambda x: append_legacy_op("mish", {"X": x}, {"threshold": 1.0}), X, until="3.0"),
    Row("soft_relu", lambda x: append_legacy_op("soft_relu", {"X": x}, {"threshold": 3.0}), X, until="3.0"),
    Row("stanh", lambda x: paddle.stanh(x, 0.4, 2.0), X),
    Row("hardshrink", lambda x: F.hardshrink(x, 0.5), EXTREMES),
    Row("softshrink", lambda x: F.softshrink(x, 0.5), EXTREMES),
    Row("thresholded_relu", lambda x: F.thresholded_relu(x, 0.5), EXTREMES),
    Row("thresholded_relu-value", lambda x: F.thresholded_relu(x, 0.5, 7.0), X, since="3.0"),
    Row("maxout", lambda x: F.maxout(x, 2), random_floats(2, 6, 3, 2), dynamic=[[0, 2, 3]]),
    Row("maxout-last", lambda x: F.maxout(x, 3, -1), random_floats(2, 2, 3, 6), dynamic=[[0, 1, 2]]),
    Row("softmax-rank-0", F.softmax, random_floats()),
)
def test_activation_matches_paddle(row):
    row.check()


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data(), st.sampled_from([7, 12, 13]), st.booleans())
def test_softmax_matches_paddle_for_any_axis(shape, data, opset, log):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    check(lambda x: (F.log_softmax if log else F.softmax)(x, axis), random_floats(*shape), opsets=[opset])


def test_swish_emits_sigmoid_and_mul():
    assert [node.op_type for node in check(F.swish, X).graph.node] == ["Sigmoid", "Mul"]


@pytest.mark.parametrize("axis", [0, -1])
def test_log_softmax_matches_paddle_on_masked_scores(axis):
    check(lambda x: F.log_softmax(x, axis), np.float32([[1, -1e4, 3], [-np.inf, 2, -70]]), opsets=[7, None])
