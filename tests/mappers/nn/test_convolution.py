import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.oracle import Row, append_legacy_op, check, paddle, parametrize_rows, random_floats

F = paddle.nn.functional
X, W, BIAS = random_floats(2, 4, 7, 8), random_floats(6, 4, 3, 2), random_floats(6)
TRANSPOSED_WEIGHT = random_floats(4, 3, 3, 2)
DYNAMIC_INPUT = {"dynamic": [[0, 2, 3], False]}


@parametrize_rows(
    Row(
        "1d",
        lambda x, w: F.conv1d(x, w, padding=1),
        random_floats(2, 4, 7),
        random_floats(3, 4, 3),
        dynamic=[[0, 2], False],
    ),
    Row("bias", lambda x, w, b: F.conv2d(x, w, b, 2, 1, 2), X, W, BIAS, dynamic=[[0, 2, 3], False, False]),
    Row("float64", F.conv2d, X.astype("float64"), W.astype("float64"), **DYNAMIC_INPUT),
    Row("depthwise", lambda x, w: F.conv2d(x, w, groups=4), X, random_floats(8, 1, 3, 3), **DYNAMIC_INPUT),
    Row(
        "nhwc",
        lambda x, w: F.conv2d(x, w, data_format="NHWC"),
        random_floats(2, 5, 6, 4),
        W,
        dynamic=[[0, 1, 2], False],
    ),
    Row("same-drops-dilation", lambda x, w: F.conv2d(x, w, None, 2, "SAME", 2), X, W, **DYNAMIC_INPUT),
    Row("same-small-window", lambda x, w: F.conv2d(x, w, None, 5, "SAME"), X, W, **DYNAMIC_INPUT),
    Row("3d", lambda x, w: F.conv3d(x, w, padding=[1, 0, 0, 2, 1, 1]), X[None], W[None, :2], **DYNAMIC_INPUT),
    Row(
        "transpose",
        lambda x, w: F.conv2d_transpose(x, w, None, 2, [1, 0, 2, 1], 1),
        X,
        TRANSPOSED_WEIGHT,
        **DYNAMIC_INPUT,
    ),
    Row(
        "transpose-same", lambda x, w: F.conv2d_transpose(x, w, None, 2, "SAME"), X, TRANSPOSED_WEIGHT, **DYNAMIC_INPUT
    ),
    Row(
        "transpose-size",
        lambda x, w: F.conv2d_transpose(x, w, None, 2, output_size=[16, 17]),
        X,
        TRANSPOSED_WEIGHT,
        **DYNAMIC_INPUT,
    ),
    Row(
        "transpose-depthwise",
        lambda x, w: F.conv2d_transpose(x, w, groups=4),
        X,
        TRANSPOSED_WEIGHT[:, :1],
        **DYNAMIC_INPUT,
    ),
    Row(
        "transpose-3d",
        lambda x, w: F.conv3d_transpose(x, w, stride=2),
        X[None],
        random_floats(2, 3, 2, 1, 3),
        **DYNAMIC_INPUT,
    ),
    Row(
        "row_conv",
        lambda x, w: append_legacy_op("row_conv", {"X": x, "Filter": w}),
        random_floats(2, 5, 4),
        random_floats(3, 4),
        dynamic=[[0, 1], False],
        until="3.0",
    ),
)
def test_convolution_matches_paddle(row):
    row.check()


def draw_int_pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


PADDINGS = (
    st.sampled_from(["SAME", "VALID"]) | draw_int_pairs(0, 2) | st.lists(st.integers(0, 2), min_size=4, max_size=4)
)


@given(
    draw_int_pairs(7, 10),
    draw_int_pairs(1, 4),
    draw_int_pairs(1, 3),
    draw_int_pairs(1, 2),
    PADDINGS,
    st.integers(1, 2),
    st.booleans(),
)
def test_conv2d_matches_paddle_for_any_geometry(size, window, stride, dilation, padding, groups, transposed):
    assume(not (transposed and padding == "SAME" and dilation != [1, 1]))
    convolve = F.conv2d_transpose if transposed else F.conv2d
    check(
        lambda x, w: convolve(x, w, stride=stride, padding=padding, dilation=dilation, groups=groups),
        random_floats(2, 4, *size),
        random_floats(4, 4 // groups, *window),
        **DYNAMIC_INPUT,
    )


@pytest.mark.parametrize(
    "convolve, weight, op", [(F.conv2d, W, "Conv"), (F.conv2d_transpose, TRANSPOSED_WEIGHT, "ConvTranspose")]
)
def test_default_convolution_emits_one_node(convolve, weight, op):
    (node,) = check(lambda x, w: convolve(x, w, stride=2, padding=1), X, weight, **DYNAMIC_INPUT).graph.node
    assert node.op_type == op
    assert {"pads", "kernel_shape"} <= {attribute.name for attribute in node.attribute}
