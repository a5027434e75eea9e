"""Rarely used operators, compared with Paddle."""

import numpy as np
import pytest

from tests.oracle import Row, append_legacy_op, check, paddle, parametrize_rows, random_floats, random_ints

C = paddle._C_ops
X, IMAGE, SQUARE = random_floats(2, 3, 4), random_floats(2, 4, 3, 3), random_floats(2, 3, 3)
LARGE = np.array([[3**20, 3**19, -1], [2**31 + 1, 2**31 - 1, 1]])
TOKENS = (
    random_ints(4, 6, low=0, high=3),
    random_ints(4, 5, low=0, high=3),
    np.array([6, 0, 3, 1]),
    np.array([5, 2, 4, 1]),
)
GRU = random_floats(2, 9), random_floats(2, 3), random_floats(3, 9), random_floats(1, 9)
GRAPH = np.array([7, 1, 4]), np.array([8, 9, 7, 4, 8, 3]), np.array([2, 0, 4], "int32")


class ScaledTanh(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x, scale):
        y = paddle.tanh(x) * scale
        ctx.save_for_backward(y)
        return y, y + 1

    @staticmethod
    def backward(ctx, first, second):
        return first * ctx.saved_tensor()[0], second


def apply_pylayer(x):
    first, second = ScaledTanh.apply(x * 2, x + 1)
    return first * second


def wrap_complex_input(fn):
    return lambda x: paddle.as_real(fn(paddle.complex(x, x * x - 1)))


def wrap_gru_unit(attrs):
    ports = ("Input", "HiddenPrev", "Weight", "Bias")
    return lambda *inputs: append_legacy_op(
        "gru_unit", dict(zip(ports, inputs)), attrs, ["Gate", "ResetHiddenPrev", "Hidden"]
    )


def compute_edit_distance(*inputs):
    distance = paddle.nn.functional.loss.edit_distance
    return [distance(*inputs[:2], normalized, None, *inputs[2:]) for normalized in (False, True)]


def quantize_abs_max_with_ties(x):
    return append_legacy_op("fake_quantize_abs_max", {"X": x}, {"round_type": 1}, ["Out", "OutScale"])[0]


def pop_array_item(x):
    array = paddle.tensor.create_array("float32", [x, x * 2, x * 3])
    return C.array_pop(array, 1), paddle.tensor.array_read(array, paddle.full([1], 1, "int64"))


def interpolate_linear(x):
    return append_legacy_op("linear_interp", {"X": x}, {"out_w": 9, "interp_method": "linear", "data_layout": "NCHW"})


def compute_cross_entropy2(x, label):
    return append_legacy_op("cross_entropy2", {"X": x, "Label": label}, {}, ["Y", "MatchX", "XShape"])[0]


def create_paddle_3_3_row(name, fn, *inputs, **options):
    return Row(name, fn, *inputs, since="3.3", opsets=[7, None], **options)


@parametrize_rows(
    Row("pylayer", apply_pylayer, X, dygraph=True, opsets=[None]),
    Row("prod-large", lambda x: [x.prod(1), x.prod(-1, True), x[0].prod()], LARGE, opsets=[9, None]),
    Row("prod-axes", lambda x: [x.prod([0, 2], True), x.prod()], random_ints(2, 3, 4, low=1, high=4), opsets=[None]),
    Row("complex-pow", wrap_complex_input(lambda z: z**2 + z**-0.5), X, since="3.2", opsets=[None]),
    Row("complex-exponent", wrap_complex_input(lambda z: z ** paddle.conj(z)), X, since="3.2", opsets=[None]),
    Row("complex-pad", wrap_complex_input(lambda z: paddle.nn.functional.pad(z, [0, 0, 1, 0, 2, 1], value=3.0)), X),
    Row("complex-pad3d", wrap_complex_input(lambda z: paddle.nn.functional.pad(z, [1, 2, 0, 1], "reflect")), IMAGE),
    Row("edit_distance", compute_edit_distance, *TOKENS, until="3.0", opsets=[11, None]),
    Row("reindex_graph", paddle.geometric.reindex_graph, *GRAPH, opsets=[16]),
    Row("gru_unit", wrap_gru_unit({}), *GRU, until="3.0", dynamic=[[0], [0], [], []]),
    Row("gru_unit-origin", wrap_gru_unit({"origin_mode": True, "activation": 3}), *GRU, until="3.0", dynamic=False),
    *(
        Row(
            f"add_position_encoding-{width}",
            lambda x: append_legacy_op("add_position_encoding", {"X": x}, {"alpha": 0.5, "beta": 2.0}),
            random_floats(2, 5, width),
            until="3.0",
            dynamic=[[0, 1]],
        )
        for width in (2, 6)
    ),
    Row("ties-at-run-time", quantize_abs_max_with_ties, np.arange(-127, 127, 0.5, dtype="float32"), until="3.0"),
    Row("array-pop", pop_array_item, X, since="3.0", opsets=[None], dynamic=False),
    Row("linear_interp", interpolate_linear, X, until="3.0", opsets=[None]),
    Row(
        "cross_entropy2",
        compute_cross_entropy2,
        random_floats(4, 3, low=0.1),
        TOKENS[0][:, :1],
        until="3.0",
        dynamic=False,
    ),
    Row("reverse", lambda x: append_legacy_op("reverse", {"X": x}, {"axis": [0, 2]}), X, until="3.0"),
    Row("fill_zeros_like", lambda x: x + append_legacy_op("fill_zeros_like", {"X": x}), X, until="3.0"),
    create_paddle_3_3_row(
        "var-std", lambda x: [paddle.var(x, 1), paddle.std(x, [0, 2], False, True), C.variance(x, [1], True)], X
    ),
    create_paddle_3_3_row("rint", lambda x: C.rint(x), np.arange(-3, 3, 0.5, dtype="float32")),
    create_paddle_3_3_row("range", lambda x: x + paddle.range(1, 7, 2), X, dynamic=False),
    create_paddle_3_3_row("slogdet", lambda x: list(C.slogdet_v2(x)), SQUARE, dynamic=[[0]]),
    create_paddle_3_3_row("gammaln", lambda x: paddle.gammaln(x), X),
    create_paddle_3_3_row("l1_norm", lambda x: C.l1_norm(x), X),
    create_paddle_3_3_row(
        "affine_channel", lambda x, w: C.affine_channel(x, w, w * w, "NCHW"), IMAGE, random_floats(4), dynamic=False
    ),
    create_paddle_3_3_row("shuffle_channel", lambda x: C.shuffle_channel(x, 2), IMAGE, dynamic=[[0]]),
    create_paddle_3_3_row(
        "scaled-embedding", lambda i, w: C.embedding_with_scaled_gradient(i, w, 1), TOKENS[0], random_floats(3, 2)
    ),
)
def test_rare_operator_matches_paddle(row):
    row.check()


@pytest.mark.parametrize("opset", [22, 23])
def test_random_operator_rejects_opset_above_21(opset):
    check(lambda x: x + paddle.rand([4]), X, opsets=[opset], dynamic=False, refuses="opset 21")
