"""float64 keeps its precision in the operators for which ONNX Runtime has only a float32 kernel, or is refused."""

import numpy as np

from tests.oracle import Row, paddle, parametrize_rows, random_floats

F = paddle.nn.functional
X, VOLUME = random_floats(2, 4, 7, 6, dtype="float64"), random_floats(1, 2, 4, 5, 6, dtype="float64")
WEIGHT, WIDE_RANGE = random_floats(4, 2, 3, 2, dtype="float64"), random_floats(200, low=-7, high=7, dtype="float64")
BOXES = random_floats(2, 4, low=0, high=2, dtype="float64") + np.float64([0, 0, 3, 3])


def create_float64_row(name, function, *inputs, **options):
    return Row(name, function, *inputs, **{"tolerance": 1e-12, "opsets": [11, None], **options})


def interpolate_with_each_mode(x):
    modes = [(mode, corners) for mode in ("bilinear", "bicubic") for corners in (False, True)]
    planar = [F.interpolate(x, [11, 9], mode=mode, align_corners=corners) for mode, corners in modes]
    return [*planar, F.interpolate(x[0], [11], mode="linear", data_format="NCW")]


def run_float64_lstm(x):
    paddle.set_default_dtype("float64")
    try:
        return paddle.nn.LSTM(6, 3)(x)[0]
    finally:
        paddle.set_default_dtype("float32")


@parametrize_rows(
    create_float64_row(
        "avg_pool", lambda x: [F.avg_pool2d(x, 3, 2, 1, c, e) for c in (False, True) for e in (False, True)], X
    ),
    create_float64_row("avg_pool-same", lambda x: F.avg_pool3d(x, 3, 2, "SAME"), VOLUME),
    create_float64_row(
        "adaptive_avg_pool", lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, [7, 3], [3, 4])], X
    ),
    create_float64_row(
        "conv", lambda x, w: F.conv2d(x, w, None, [2, 1], [1, 2], [1, 2], 2), X, WEIGHT, dynamic=[[0, 2, 3], False]
    ),
    create_float64_row(
        "conv-same", lambda x, w: F.conv2d(x, w, None, 2, "SAME", groups=2), X, WEIGHT, dynamic=[[0, 2, 3], False]
    ),
    create_float64_row(
        "conv_transpose",
        lambda x, w: [F.conv2d_transpose(x, w), F.conv2d_transpose(x, w, None, [2, 3], [1, 2], 1, groups=2)],
        *(X, WEIGHT),
        dynamic=[[0, 2, 3], False],
    ),
    create_float64_row(
        "erf", lambda x: [paddle.erf(x), F.gelu(x), paddle.erf(x * 1e-9), paddle.erf(x / (x - x))], WIDE_RANGE
    ),
    create_float64_row(
        "bessel", lambda x: [paddle.i0e(x * 5), paddle.i1e(x * 5), paddle.i0(x)], WIDE_RANGE, opsets=[None]
    ),
    create_float64_row("gamma", lambda x: [paddle.lgamma(x), paddle.digamma(x)], WIDE_RANGE, opsets=[None]),
    create_float64_row("nearest", lambda x: F.interpolate(x, scale_factor=2), X, opsets=[9, None]),
    create_float64_row("interpolate", interpolate_with_each_mode, X, opsets=[None], dynamic=[[2, 3]]),
    create_float64_row(
        "roi_pool",
        lambda x, boxes: paddle.vision.ops.roi_pool(x, boxes, paddle.full([2], 1, "int32"), 2),
        *(X, BOXES),
        dynamic=False,
        since="3.0",
    ),
    create_float64_row("lstm", run_float64_lstm, X[0], dynamic=False, refuses="cast the layer to float32"),
    create_float64_row("nms", paddle.vision.ops.nms, BOXES, refuses="cast the boxes and scores to float32"),
)
def test_float64_operator_keeps_precision_or_is_rejected(row):
    row.check()
