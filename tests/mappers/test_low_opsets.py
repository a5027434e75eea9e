"""The lowest opsets, which old NPU toolchains need. Unlike `check`, these tests accept no higher one."""

import numpy as np

from tests.mappers.detection.test_detection import multiclass_nms, random_boxes, random_scores
from tests.oracle import Row, paddle, parametrize_rows, random_floats, random_ints

F = paddle.nn.functional
IMAGE, WEIGHT, X64 = random_floats(2, 2, 7, 6), random_floats(2, 2, 3, 2), random_floats(2, 3, 4, dtype="float64")
IMAGE_AXES = [[0, 2, 3], False]


def apply_float64_operators(x):
    activations = [F.leaky_relu(x), F.elu(x), F.selu(x), F.relu6(x), F.hardsigmoid(x), F.hardswish(x), F.softshrink(x)]
    return [*activations, x.clip(-1, 0.5), paddle.maximum(x, x[0]), paddle.where(x > 0, paddle.log(x), x)]


@parametrize_rows(
    Row("conv-same", lambda x, w: F.conv2d(x, w, None, 2, "SAME"), IMAGE, WEIGHT, dynamic=IMAGE_AXES, opsets=[7]),
    Row(
        "conv-same-large-stride",
        lambda x, w: F.conv2d(x, w, None, [4, 3], "SAME"),
        *(IMAGE, WEIGHT),
        dynamic=IMAGE_AXES,
        opsets=[10],
    ),
    Row(
        "conv_transpose-same",
        lambda x, w: [F.conv2d_transpose(x, w, None, stride, "SAME") for stride in (1, [2, 3])],
        *(IMAGE, WEIGHT),
        dynamic=IMAGE_AXES,
        opsets=[10],
    ),
    Row(
        "conv_transpose-same-static",
        lambda x, w: F.conv2d_transpose(x, w, None, [2, 3], "SAME"),
        *(IMAGE, WEIGHT),
        dynamic=[[0], False],
        opsets=[7],
    ),
    Row(
        "multiclass_nms", multiclass_nms, random_boxes(2, 12), random_scores(2, 3, 12), dynamic=[[0], [0]], opsets=[10]
    ),
    Row("pow", lambda x, y: [x**0, x**5, x**y], random_ints(2, 3), random_ints(2, 3, low=0), opsets=[7]),
    Row("argsort", lambda x: x.argsort(1, descending=True), IMAGE, dynamic=[[0]], opsets=[7]),
    Row("argsort-dynamic", lambda x: x.argsort(-1, descending=True), IMAGE, opsets=[10]),
    Row("repeat_interleave", lambda x, n: x.repeat_interleave(n, 1), IMAGE, np.int32([3, 2]), opsets=[9]),
    Row("gather_nd-scalar", paddle.gather_nd, X64, np.int64([1, 2, 3]), dynamic=[True, False], opsets=[11, 12]),
    Row("float64", apply_float64_operators, X64, opsets=[7], tolerance=1e-7),
)
def test_operator_converts_at_low_opset(row):
    assert row.check().opset_import[0].version == row.options["opsets"][-1]
