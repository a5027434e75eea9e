"""Constants, ranges and random tensors."""

import numpy as np
import pytest

from tests.oracle import Row, check, create_feed, paddle, parametrize_rows, random_floats, random_ints, run_onnx

X = random_floats(2, 3)
SINGLE_EXPORT = {"opsets": [None], "dynamic": False}
PROBABILITIES = np.zeros((4000, 3), "float32") + np.float32([0.1, 0.2, 0.7])


@parametrize_rows(
    Row(
        "full",
        lambda x: [paddle.full(paddle.shape(x), 2**40, "int64"), paddle.ones_like(x, "bool"), x + paddle.zeros([3])],
        X,
    ),
    Row("empty", lambda x: [paddle.empty(paddle.shape(x)), paddle.empty_like(x, "int32")], X, compare="shape"),
    Row(
        "arange",
        lambda n: [paddle.arange(n), paddle.arange(n, -3, -2, "int32"), paddle.arange(0, n, 2, "float32")],
        np.array([7]),
        dynamic=False,
    ),
    Row(
        "arange-float",
        lambda a, b: paddle.arange(a, b, 0.25, "float32"),
        np.float32([-1]),
        np.float32([0.6]),
        dynamic=False,
    ),
    Row("arange-fractions-to-int", lambda x: x + paddle.arange(0.5, 3.2, 1, "int64").sum(), random_ints(2)),
    Row(
        "linspace",
        lambda x: [x + paddle.linspace(-1, 2, 3), paddle.linspace(0, 10, 7, "int32"), paddle.linspace(3, 4, 1)],
        X,
    ),
    Row("linspace-tensors", paddle.linspace, np.float32([1]), np.float32([-2]), np.int32([6]), dynamic=False),
    Row("logspace", lambda x: x * paddle.logspace(0, 2, 3, 3.0), X),
    Row("eye", lambda x: x + paddle.eye(2, 3), X),
    Row("eye-tensor", lambda x: paddle.eye(paddle.shape(x)[1], dtype="int32"), X, since="3.0"),
    Row(
        "triangle-indices",
        lambda x: [x + paddle.tril_indices(3, 4, 1), x + paddle.triu_indices(4, 3, -1)],
        random_ints(1),
    ),
    Row("random-at-a-late-opset", paddle.bernoulli, PROBABILITIES, opsets=[22], refuses="--opset 21"),
    Row("meshgrid", paddle.meshgrid, random_floats(2), random_floats(3), random_floats(4)),
    *(
        Row(
            f"arange-{arguments}",
            lambda x, a=arguments: paddle.concat([paddle.arange(*a), x.abs()]),
            random_ints(1, dtype=arguments[3]),
            **SINGLE_EXPORT,
        )
        for arguments in [
            (1, 1.3, 0.1, "float32"),
            (0, 2.7, 0.9, "float32"),
            (1, 1.3, 0.1, "float64"),
            (0, 4, 1.5, "int32"),
        ]
    ),
    Row(
        "range_v2",
        lambda *arguments: paddle._C_ops.range_v2(*arguments, paddle.int32, paddle.CPUPlace()),
        *np.float64([[0], [4], [1.5]]),
        since="3.2",
        **SINGLE_EXPORT,
    ),
)
def test_creation_operator_matches_paddle(row):
    row.check()


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        pytest.param(lambda x: paddle.uniform(paddle.shape(x), min=1, max=4), 2.5, 0.866, id="uniform"),
        pytest.param(
            lambda x: paddle.tensor.random.uniform_random_batch_size_like(x, [-1, 5], min=1.0, max=4.0),
            2.5,
            0.866,
            id="uniform-batch",
        ),
        pytest.param(lambda x: paddle.normal(2.0, 3.0, paddle.shape(x)), 2, 3, id="gaussian"),
        pytest.param(lambda x: paddle.rand([3, 4000]) - paddle.rand([3, 4000]) + x[0, 0], 0.1, 0.408, id="independent"),
        pytest.param(lambda x: paddle.randint(-2, 3, paddle.shape(x)), 0, 1.414, id="randint"),
        pytest.param(lambda x: paddle.randperm(9) + x[0, 0].astype("int64"), 4, 2.582, id="randperm"),
        pytest.param(paddle.bernoulli, 0.333, 0.471, id="bernoulli"),
        pytest.param(lambda x: paddle.multinomial(x, 2, True), 1.6, 0.663, id="multinomial"),
        pytest.param(lambda x: paddle.multinomial(x, 2)[:, 0], 1.6, 0.663, id="multinomial-distinct"),
        pytest.param(lambda x: paddle.nn.functional.gumbel_softmax(x.log(), hard=True)[:, 2], 0.7, 0.458, id="gumbel"),
    ],
)
def test_random_operator_has_expected_mean_and_deviation(draw, mean, deviation):
    """The margin is over six standard errors."""
    model = check(draw, PROBABILITIES, opsets=[7, None], dynamic=[[0]], compare="shape")
    (sample,) = run_onnx(model.SerializeToString(), create_feed([PROBABILITIES]))
    assert (sample.mean(), sample.std()) == pytest.approx((mean, deviation), abs=deviation / 10)
