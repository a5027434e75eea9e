"""Infinities, NaN, empty batches and inputs smaller than a window, compared with Paddle."""

import itertools

import numpy as np
import pytest

import paddlemap
from tests.oracle import (
    Row,
    assert_close,
    check,
    create_feed,
    paddle,
    parametrize_rows,
    random_floats,
    random_ints,
    run_onnx,
    run_paddle,
    save_model,
)

F = paddle.nn.functional
INF, NAN = np.inf, np.nan
INFINITE = np.float32([[-INF, -INF, 1, 2], [1, INF, 2, INF], [-INF, 1, -INF, 0.2], [INF, -INF, 1, 1], [-INF] * 4])
WITH_NAN = np.float32([[NAN, 1, 2, 0], [1, NAN, 2, 0], [1, 2, 0, NAN], [INF, -INF, 1, 3], [3e38, 3e38, 0, 1]])
INDICES = np.int64([[0, 0], [1, 2], [2, 3], [3, 0], [1, 1]])
IMAGE = random_floats(1, 2, 8, 8)
IMAGE[0, 0, 2, 3], IMAGE[0, 1, 5, 5] = INF, -INF
BOXES = np.float32([[0.3, 0.4, 6.6, 6.2], [3.1, 3.3, 6.9, 6.8]])
TWO_OPSETS = {"opsets": [7, None]}


def put_with_each_reduction(x, indices, values):
    reductions = itertools.product(["assign", "add", "mul", "mean", "amax", "amin"], [True, False])
    return [paddle.put_along_axis(x, indices, values, 1, *arguments, broadcast=False) for arguments in reductions]


def reduce_extremes(x):
    return [f(x, axis) for f in (paddle.max, paddle.min, paddle.amax, paddle.amin) for axis in (0, 1, None)]


@parametrize_rows(
    Row("softshrink", F.softshrink, INFINITE, **TWO_OPSETS),
    Row("thresholded_relu", F.thresholded_relu, np.concatenate([INFINITE, WITH_NAN[:3]]), **TWO_OPSETS),
    Row("thresholded_relu-value", lambda x: F.thresholded_relu(x, 1.0, 3.0), INFINITE, since="3.0", **TWO_OPSETS),
    Row("logcumsumexp", lambda x: paddle.exp(paddle.logcumsumexp(x, 1)), INFINITE, **TWO_OPSETS),
    Row("logcumsumexp-lowest", lambda x: paddle.logcumsumexp(x, 1), INFINITE, **TWO_OPSETS),
    Row("norms", lambda x: [paddle.norm(x, p, a) for p in (INF, -INF, 1, 2) for a in (0, 1)], INFINITE, **TWO_OPSETS),
    Row("norms-of-one-row", lambda x: [paddle.norm(x, p) for p in (INF, -INF)], INFINITE[4], **TWO_OPSETS),
    Row("put_along_axis", put_with_each_reduction, INFINITE, INDICES, INFINITE[::-1, 1:3].copy(), opsets=[None]),
    Row(
        "complex-abs",
        lambda x: paddle.log(paddle.abs(paddle.as_complex(x))),
        np.float32([[3e30, 4e30], [2e38, -2e38], [0, 0], [INF, 1], [3, 4], [3e-20, 4e-20]]),
        dynamic=[[0]],
        **TWO_OPSETS,
    ),
    *(
        Row(
            f"grid_sample-{mode}",
            lambda x, grid, mode=mode: F.grid_sample(x, grid, mode, "border"),
            random_floats(1, 1, 3, 3),
            np.float32([[[[INF, 0], [-INF, 0.4], [0.2, INF], [1e30, -INF]]]]),
            opsets=[11, None],
        )
        for mode in ("bilinear", "nearest")
    ),
    Row(
        "grid_sample-huge",
        F.grid_sample,
        random_floats(1, 1, 3, 3),
        np.float32([[[[1e30, 0], [0, -1e30]]]]),
        since="3.0",
    ),
    Row("maxout", lambda x: F.maxout(x, 2), INFINITE.reshape(5, 4, 1, 1), dynamic=[[0]], **TWO_OPSETS),
    Row(
        "max_pool",
        lambda x: [F.max_pool2d(x, 2, return_mask=True), F.adaptive_max_pool2d(x, [1, 3], return_mask=True)],
        INFINITE.reshape(1, 5, 2, 2),
        opsets=[11, None],
    ),
    *(
        Row(
            f"max_pool-{dtype}",
            lambda x: [F.max_pool2d(x, 2), F.max_pool2d(x, [1, 2]), F.adaptive_max_pool2d(x, 1)],
            INFINITE.reshape(1, 5, 2, 2).astype(dtype),
            opsets=[11, None],
        )
        for dtype in ("float32", "float64")
    ),
    Row(
        "roi_align",
        lambda x, boxes, count: paddle.vision.ops.roi_align(x, boxes, count, 3),
        *(IMAGE, BOXES, np.int32([2])),
        opsets=[11, None],
    ),
    Row("extremes-infinite", reduce_extremes, INFINITE, **TWO_OPSETS),
    Row("extremes-nan", reduce_extremes, WITH_NAN, since="3.0", **TWO_OPSETS),
    Row("maximum-nan", lambda x: [paddle.maximum(x, x[::-1]), paddle.minimum(x, x[::-1])], WITH_NAN, since="3.0"),
    Row("clip-nan", lambda x: [paddle.clip(x, 0, 1), F.relu6(x), F.hardsigmoid(x)], WITH_NAN, **TWO_OPSETS),
)
def test_operator_matches_paddle_on_non_finite_input(row):
    row.check()


def test_extreme_of_cast_integers_has_no_nan_guard():
    model = check(lambda x: paddle.max(x.astype("float32").transpose([1, 0]), 1), random_ints(3, 4))
    assert "ReduceSum" not in {node.op_type for node in model.graph.node}


def test_maximum_after_relu_has_no_guard():
    model = check(lambda x: F.max_pool2d(F.relu(x), 2) + paddle.max(F.relu(x)), random_floats(1, 2, 4, 4))
    assert not {"Max", "ReduceSum"} & {node.op_type for node in model.graph.node}


def compare_at_sizes(function, inputs, dynamic, directory, opsets=(None,)):
    """Exports `function` once for each opset, and compares it with Paddle on each of `inputs`."""
    program = save_model(function, inputs[:1], directory, [dynamic])
    expected = [run_paddle(program, create_feed([x])) for x in inputs]
    for opset in opsets:
        paddlemap.export(program, directory / "model.onnx", opset=opset)
        for x, outputs in zip(inputs, expected):
            assert_close(run_onnx(directory / "model.onnx", create_feed([x])), outputs)


EMPTY_BATCH_FUNCTIONS = {
    "mean": lambda x: [x.mean(0), x.mean(), x.mean([0, 2], keepdim=True), x.mean(1)],
    "sum": lambda x: [x.sum(0), x.prod(0), x.sum(), (x > 0).all(0), (x > 0).any(0), x.cumsum(0)],
    "logsumexp": lambda x: [x.logsumexp(0), x.logsumexp(1)],
    "variance": lambda x: [x.var(0), x.std(1)],
    "norm": lambda x: [paddle.norm(x, 2, 0), paddle.norm(x, 1, 1)],
    "loss": lambda x: [F.mse_loss(x, x * 2), F.l1_loss(x, x * 2), paddle.incubate.identity_loss(x, "mean")],
    "layout": lambda x: [x.flatten(1), x.flatten(0, 1), x.flatten(2), x.transpose([1, 0, 2, 3]).flatten(1, 2)],
    "moved-batch": lambda x: [x.transpose([1, 2, 0, 3]).flatten(0, 1), paddle.roll(x, 1, 0)],
    "layers": lambda x: [F.softmax(x), F.max_pool2d(x, 2), F.adaptive_avg_pool2d(x, 1), F.layer_norm(x, [4])],
    "matmul": lambda x: paddle.matmul(x.flatten(1), x.flatten(1), transpose_x=True),
}


@pytest.mark.skipif(paddle.__version__ < "3.3", reason="earlier kernels reject empty tensors")
@pytest.mark.parametrize("name", EMPTY_BATCH_FUNCTIONS)
def test_operator_matches_paddle_on_empty_batch(name, tmp_path):
    compare_at_sizes(EMPTY_BATCH_FUNCTIONS[name], [random_floats(2, 3, 4, 4), random_floats(0, 3, 4, 4)], [0], tmp_path)


@pytest.mark.skipif(paddle.__version__ < "3.3", reason="earlier kernels reject empty tensors")
def test_reshape_infers_dynamic_dimension_of_empty_batch(tmp_path):
    arrays = [random_floats(2, 3, 4, 4), random_floats(0, 3, 4, 6)]

    def reshape(x):
        return [x.reshape([0, 1, -1, 6]), x.flatten(2), x.reshape([0, 1, paddle.shape(x)[3], 12])]

    compare_at_sizes(reshape, arrays, [0, 3], tmp_path)


@pytest.mark.parametrize(
    "window, stride, padding, ceil_mode",
    [(3, 2, 0, True), (3, 3, 0, False), (5, 3, 1, False), (5, 2, 1, True), (5, 3, 0, True), (2, 2, 0, False)],
)
def test_pooling_matches_paddle_on_input_smaller_than_window(window, stride, padding, ceil_mode, tmp_path):
    def apply_pooling(x):
        geometry = {"kernel_size": window, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
        averages = [F.avg_pool2d(x, exclusive=exclusive, **geometry) for exclusive in (True, False)]
        return [F.max_pool2d(x, **geometry), *averages, F.avg_pool2d(x.astype("float64"), **geometry)]

    inputs = [random_floats(1, 2, height, width) for height, width in [(8, 7), (1, 5), (2, 1), (3, 2), (6, 4)]]
    compare_at_sizes(apply_pooling, inputs, [2, 3], tmp_path, [13, 19])
