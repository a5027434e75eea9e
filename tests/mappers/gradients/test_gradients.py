"""`paddle.grad` in an inference program. Each row compares first, and where Paddle has them second, derivatives."""

import numpy as np
import pytest

from paddlemap.testing import check_mapper
from tests.oracle import PADDLE_VERSION, Row, check, paddle, parametrize_rows, random_floats

F = paddle.nn.functional
X, Y, ROW = random_floats(3, 4), random_floats(3, 4, seed=1), random_floats(4, seed=2)
POSITIVE, SMALL = np.abs(X) + 0.5, np.tanh(X) * 0.9
TIES = np.float32([[0, 1, 1, -1], [-1, 0, 0, 0], [6, 2, -3, 3]])
INDICES = np.int64([2, 0, 2])


def differentiate(function, order):
    """The results are weighted by a function of themselves, so that no gradient is constant."""

    def compute_gradients(*inputs):
        variables = [x for x in inputs if "float" in str(x.dtype).lower() or "fp" in str(x.dtype).lower()]
        for x in variables:
            x.stop_gradient = False
        results = paddle.utils.flatten(function(*inputs))
        for _ in range(order):
            results = paddle.static.gradients([paddle.sin(y) for y in results if y is not None], variables)
        return [y for y in results if y is not None]

    return compute_gradients


def create_row(name, function, *inputs, order=2, since=None, legacy_order=None, **options):
    order = legacy_order if legacy_order and PADDLE_VERSION < (3,) else order
    return Row(name, differentiate(function, order), *inputs, since=since, opsets=(None,), **options)


def create_paddle_3_row(*arguments, **options):
    """Paddle 2.6 cannot run the gradient of unsqueeze, and repeats the first row in that of gather along axis 1."""
    return create_row(*arguments, since="3", **options)


def combine(*functions):
    return lambda *inputs: [function(*inputs) for function in functions]


@parametrize_rows(
    create_row("arithmetic", combine(paddle.add, paddle.subtract, paddle.multiply), X, ROW),
    create_row("broadcast_at_run_time", paddle.multiply, X[:, :1], Y[:1]),
    create_row("divide", paddle.divide, X, POSITIVE),
    create_row("divide_broadcast", paddle.divide, ROW, POSITIVE[:, :1], legacy_order=1),
    create_row("pow", combine(lambda x: paddle.pow(x, 3), lambda x: paddle.pow(x, 2), paddle.square), TIES / 3),
    create_row("tensor_pow", combine(paddle.pow, paddle.atan2), POSITIVE, Y, order=1),
    create_row("positive", combine(paddle.log, paddle.sqrt, paddle.rsqrt), POSITIVE),
    create_row("smooth", combine(paddle.tanh, F.sigmoid, paddle.cos), X),
    create_row("softplus", F.softplus, X, legacy_order=1),
    create_row("kinks", combine(F.relu, paddle.abs, F.leaky_relu, lambda x: F.elu(x, 0.7), F.celu), TIES),
    create_row("clip", lambda x: paddle.clip(x, -1, 2), TIES),
    create_row(
        "bounded", combine(F.relu6, F.hardsigmoid, F.hardtanh, F.hardswish, F.selu, paddle.floor), TIES + 0.25, order=1
    ),
    create_row("extremum", combine(paddle.maximum, paddle.minimum), TIES, TIES[0], order=1),
    create_row("inverse", combine(paddle.asin, paddle.acos, paddle.atan, paddle.asinh, paddle.atanh), SMALL, order=1),
    create_row(
        "logarithms",
        combine(paddle.log2, paddle.log10, paddle.log1p, paddle.reciprocal, lambda x: paddle.acosh(x + 1)),
        POSITIVE,
        order=1,
    ),
    create_row(
        "special",
        combine(paddle.tan, paddle.sinh, paddle.cosh, paddle.erf, paddle.exp, paddle.expm1, paddle.stanh),
        SMALL,
        order=1,
    ),
    create_row(
        "activations",
        combine(F.gelu, lambda x: F.gelu(x, True), F.swish, F.silu, F.mish, F.softsign, F.log_sigmoid, F.tanhshrink),
        X * 3,
        order=1,
    ),
    create_row("prelu", F.prelu, X, ROW, order=1, dynamic=False),
    create_row("softmax", combine(F.softmax, lambda x: F.log_softmax(x, 0)), X, order=1),
    create_row("layer_norm", lambda x, scale: F.layer_norm(x, [4], scale, scale * 2), X, ROW, order=1, dynamic=False),
    create_row("matmul", lambda x, y: paddle.matmul(x, y, transpose_y=True), X, Y),
    create_row("matmul_broadcast", lambda x, y: paddle.matmul(x, y, transpose_x=True), random_floats(2, 3, 4), Y),
    create_row("matmul_vector", lambda x, y: [paddle.matmul(x, y), paddle.matmul(y, y)], X, ROW, order=1),
    create_row("linear", lambda x, w, b: F.linear(x, w, b), Y.T.copy(), X, ROW),
    create_paddle_3_row(
        "products", combine(paddle.dot, lambda x, y: paddle.bmm(x[:, :, None], y[:, None])), X, Y, order=1
    ),
    create_row("cross", lambda x, y: paddle.cross(x, y, 0), X, Y, order=1, dynamic=False),
    create_row("sum", combine(lambda x: x.sum(1), lambda x: x.mean(0, keepdim=True), paddle.sum, paddle.mean), X),
    create_row("extrema", combine(lambda x: x.max(1), paddle.min, lambda x: paddle.amax(x, 1)), TIES, order=1),
    create_row(
        "reductions", combine(lambda x: x.prod(0), lambda x: paddle.logsumexp(x, 1), lambda x: x.cumsum(1)), X, order=1
    ),
    create_row("norms", combine(*(lambda x, p=p: paddle.norm(x, p, 1) for p in (1, 2, 3)), paddle.norm), X, order=1),
    create_row("norm_at_origin", lambda x: paddle.norm(x, 2, 1), X * np.float32([[0], [1], [1]]), order=1),
    create_paddle_3_row(
        "reshape",
        combine(
            lambda x: x.reshape([-1, 2]),
            lambda x: x.unsqueeze(0).squeeze(0),
            lambda x: x.unsqueeze(1).transpose([2, 0, 1]),
        ),
        X,
    ),
    create_row("concat", lambda x, y: paddle.split(paddle.concat([x, y], 1), [3, 5], 1), X, Y, dynamic=False),
    create_row("transpose", lambda x: x.reshape([-1, 2]).transpose([1, 0]), X),
    create_paddle_3_row("gather_columns", lambda x, i: paddle.gather(x, i, 1), X, INDICES, order=1),
    create_row("slice", lambda x: [x[:, 1:3], x[1]], X),
    create_row("expand", combine(lambda x: x.expand([2, 3, 4]), lambda x: x.tile([2, 1])), X[:, :1]),
    create_paddle_3_row(
        "stack", lambda x, y: [*paddle.unstack(paddle.stack([x, y], 1), 1), x.flatten()], X, Y, order=1
    ),
    create_row(
        "layout",
        combine(
            lambda x: x[::2, ::-1],
            lambda x: x.flip(0),
            lambda x: x.roll(1, 1),
            paddle.tril,
            paddle.trace,
            lambda x: x.cast("float64"),
        ),
        X,
        order=1,
    ),
    create_row("pad", lambda x: F.pad(x, [1, 0, 2, 1], value=2.0), X),
    create_paddle_3_row("reflect", lambda x: F.pad(x[None], [2, 1], "reflect", data_format="NCL"), X, order=1),
    create_row(
        "gather",
        lambda x, i: [paddle.gather(x, i), paddle.index_select(x, i), paddle.gather_nd(x, i[:, None])],
        X,
        INDICES,
        order=1,
    ),
    create_row("advanced_indexing", lambda x, i: x[i], X, INDICES, order=1, dynamic=False),
    create_row(
        "along_axis",
        lambda x, i: [paddle.take_along_axis(x, i[:, None], 1), paddle.index_sample(x, i[:, None])],
        X,
        INDICES,
        order=1,
        dynamic=False,
    ),
    create_row(
        "scatter",
        lambda x, y, i: [
            paddle.scatter_nd_add(x, i[:, None], y),
            paddle.index_add(x, i, 0, y),
            paddle.scatter(x, i, y, False),
        ],
        X,
        Y,
        INDICES,
        order=1,
    ),
    create_row("where", lambda x, y: paddle.where(x > y, x, y * y), X, Y, order=1),
)
def test_derivatives_match_paddle(row):
    row.check()


def test_unmapped_derivative_is_refused_without_advice_to_upgrade():
    check(
        differentiate(paddle.lgamma, 1),
        POSITIVE,
        dynamic=False,
        refuses="(?s)lgamma_grad: this derivative(?!.*upgrade)",
    )


@pytest.mark.skipif(PADDLE_VERSION >= (3,), reason="only the legacy format broadcasts along an axis")
@pytest.mark.parametrize("shapes", [((3, 3), (3,)), ((3,), (3, 3))])
def test_division_gradient_broadcasts_along_axis(shapes):
    def divide_along_rows(x, y):
        helper = paddle.base.layer_helper.LayerHelper("elementwise_div")
        out = helper.create_variable_for_type_inference("float32")
        helper.append_op(type="elementwise_div", inputs={"X": x, "Y": y}, outputs={"Out": out}, attrs={"axis": 0})
        return out

    x, y = (np.abs(random_floats(*shape, seed=seed)) + 0.5 for seed, shape in enumerate(shapes))
    check(differentiate(divide_along_rows, 1), x, y, opsets=(None,))


def test_relu6_gradient_uses_legacy_threshold():
    inputs = [np.float32([0, 1, 2.5]), np.float32([3, 4, 5])]
    check_mapper("relu6_grad", inputs, {"threshold": 2.5}, expected=lambda *_, **__: np.float32([0, 4, 0]))
