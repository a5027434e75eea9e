"""Reductions, scans, norms and sorting."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.oracle import (
    Row,
    append_legacy_op,
    check,
    paddle,
    parametrize_rows,
    random_bools,
    random_floats,
    random_ints,
)
from tests.rewrites import OLD_RUNTIME

X = random_floats(2, 5, 4)
TIES = random_ints(3, 9, low=0, high=4)
WITH_NAN = np.float32([[1, np.nan, 3, 2], [4, 0, 1, 7], [np.nan, 5, np.nan, 6]])
SHAPES = st.lists(st.integers(1, 5), min_size=1, max_size=3)
OPSETS = st.sampled_from([7, 11, 13, 18])
DEFAULT_OPSET = {"opsets": [None]}


@parametrize_rows(
    Row("mean-of-none", lambda x: x[x > 9].mean(), X, since="3.2", opsets=[None]),
    Row("sum-int32", lambda x: [x.sum(), x.sum(0, "float32"), (x > 1).sum(1)], TIES.astype("int32")),
    Row(
        "rank-0",
        lambda x: [x.sum(), x.mean(0), x.max(), x.argmax(), x.cumsum(0), *x.topk(1), x.norm(1)],
        random_floats(),
        since="3.0",
    ),
    Row("sum-large", lambda x: [x.sum(), x.sum(0), x.max(1)], np.array([[2**60 + 1, -(2**40)], [3, 2**20]])),
    Row("sum-empty", lambda x: [x.sum(1), (x > 0).all(1), (x > 0).any(1)], random_floats(2, 0), since="3.1"),
    Row("sum-tensor-axis", paddle.sum, X, np.array([1]), dynamic=False, **DEFAULT_OPSET),
    Row("all-any", lambda x: [x.all(1), x.any([0, 1], keepdim=True), x.any()], random_bools(3, 2, 2)),
    Row("nansum", lambda x: [paddle.nansum(x, 1), paddle.nanmean(x)], WITH_NAN),
    Row("logsumexp-infinite", lambda x: paddle.logsumexp(x, 1), np.float32([[-np.inf, 1], [900, 901]])),
    Row("reduce_as", lambda x, y: paddle.reduce_as(x, y), X, random_floats(5, 1), dynamic=False, since="3.0"),
    Row("cumsum", lambda x: [paddle.cumsum(x), paddle.cumsum(x, -1)], TIES),
    Row("cumprod-exclusive", lambda x: paddle._C_ops.cumprod(x, 1, True, True), X, since="3.0"),
    Row("logcumsumexp", lambda x: paddle.logcumsumexp(x), np.float32([[-200, -201, 3], [300, 1, 301]])),
    Row("cummax-ties", lambda x: [paddle.cummax(x, 1), paddle.cummin(x, dtype="int32")], TIES),
    Row("cummax-nan", lambda x: paddle.cummax(x, 1), WITH_NAN),
    Row("bincount", lambda x, w: [paddle.bincount(x, minlength=6), paddle.bincount(x, w)], TIES[0], random_floats(9)),
    Row("histogram", lambda x: [paddle.histogram(x, 5), paddle.histogram(x, 3, -1, 1)], X),
    Row("histogram-int", lambda x: paddle.histogram(x, 3, 1, 3), TIES),
    Row("histogram-density", lambda x, w: paddle.histogram(x, 4, -1, 1, w, True), X, X**2, since="3.0"),
    Row("norms", lambda x: [paddle.norm(x, p, 1) for p in (0, 1, 2, 3.5, np.inf, -np.inf)], X),
    Row("norms-whole", lambda x: [paddle.norm(x), paddle.norm(x, "fro", [0, 2], True), paddle.dist(x, x * x, 3)], X),
    Row("renorm", lambda x: paddle.renorm(x, 2.0, 1, 3.0), X),
    Row("clip_by_norm", lambda x: [paddle.nn.clip.clip_by_norm(x, limit) for limit in (1.0, 99.0)], X),
    Row("squared_l2_norm", lambda x: paddle.nn.clip._squared_l2_norm(x), X),
    Row(
        "l2-normalize",
        lambda x: append_legacy_op("norm", {"X": x}, {"axis": 1, "epsilon": 0.1}, ["Out", "Norm"])[0],
        X,
        until="3.0",
    ),
    Row("topk", lambda x: [paddle.topk(x, 2), paddle.topk(x, 3, 1, largest=False)], X),
    Row(
        "argsort-ties",
        lambda x: [paddle.argsort(x, 1, descending, stable=True) for descending in (False, True)],
        TIES,
        since="3.0",
    ),
    Row("argmax", lambda x: [x.argmax(), x.argmin(keepdim=True), x.argmax(1, dtype="int32")], TIES),
    Row("argmax-tensor-axis", lambda x, axis: paddle.argmax(x, axis), X, np.array([-2]), dynamic=False),
    Row("mode", lambda x: [paddle.mode(x, 1), paddle.mode(x, 0, True)], TIES),
    Row("median", lambda x: [paddle.median(x), paddle.median(x, 1), paddle.median(x, -1, True)], X, dynamic=False),
    Row("median-min", lambda x: paddle.median(x, 1, mode="min"), WITH_NAN, since="3.2"),
    Row("median-int", lambda x: paddle.median(x, 0), random_ints(4, 3), dynamic=False),
    Row("nanmedian", lambda x: [paddle.nanmedian(x, 1), paddle.nanmedian(x, keepdim=True)], WITH_NAN, since="3.0"),
    Row("nanmedian-min", lambda x: paddle.nanmedian(x, 1, mode="min"), WITH_NAN, since="3.0"),
    Row("searchsorted-edges", paddle.bucketize, np.float32([np.nan, np.inf, -np.inf, 1]), np.float32([0, 1, 2])),
    Row("unique", lambda x: paddle.unique(x, True, True, True, dtype="int32"), TIES),
    Row("unique-axis", lambda x: paddle.unique(x, False, True, True, axis=1), TIES[:2] % 2),
    Row("unique_consecutive", lambda x: paddle.unique_consecutive(x, True, True), TIES),
    Row("unique_consecutive-axis", lambda x: paddle.unique_consecutive(x, True, True, 1), TIES[:2] // 3),
    Row(
        "logsumexp-nan",
        lambda x: paddle.logsumexp(x, 1),
        np.float32([[-np.inf, -np.inf], [np.inf, 1]]),
        **DEFAULT_OPSET,
    ),
    Row("var-overcorrected", lambda x: paddle._C_ops.var(x, [1], False, True, 9.0), X, since="3.3", **DEFAULT_OPSET),
    Row("dot-large", lambda x: [x.dot(x), paddle.diag(x * x).trace()], np.array([2**30 + 1, 3]), **DEFAULT_OPSET),
    Row(
        "reduce_as-large",
        lambda x, y: paddle.reduce_as(x, y),
        np.array([[2**60 + 1, 3], [1, 1]]),
        random_ints(2),
        dynamic=False,
        since="3.0",
    ),
    Row("renorm-infinite", lambda x: paddle.renorm(x, np.inf, 1, 3.0), X, refuses="no norm", **DEFAULT_OPSET),
    Row("bincount-int-weights", paddle.bincount, TIES[0], random_ints(9, dtype="int32"), **DEFAULT_OPSET),
    Row("bincount-of-none", lambda x: paddle.bincount(x[x > 9], minlength=3), TIES, **DEFAULT_OPSET),
    Row(
        "unique-last-axis",
        lambda x: paddle.unique(x, False, True, True, -1),
        random_ints(2, 2, 9, low=0, high=2),
        **DEFAULT_OPSET,
    ),
    Row("unique-nan", paddle.unique, WITH_NAN, since="3.2"),
)
def test_reduction_operator_matches_paddle(row):
    row.check()


@pytest.mark.skipif(OLD_RUNTIME, reason="ONNX does not specify the sort order of NaN")
def test_sort_ranks_nan_highest():
    x = random_floats(4, 50)
    x[range(4), [0, 1, 33, 49]] = np.nan
    check(lambda x: [x.topk(1), x.topk(3), x.topk(3, largest=False), x.argsort(), x.kthvalue(4)], x)


@given(
    SHAPES,
    st.data(),
    st.sampled_from(["sum", "mean", "max", "amin", "prod", "logsumexp", "var", "std"]),
    st.booleans(),
    OPSETS,
)
def test_reduction_matches_paddle_for_any_axes(shape, data, name, keepdim, opset):
    axes = data.draw(st.lists(st.sampled_from(range(len(shape))), unique=True))
    options = {"unbiased": False} if name in ("var", "std") else {}
    x = random_floats(*shape, dtype=data.draw(st.sampled_from(["float32", "float64"])))
    check(lambda x: getattr(paddle, name)(x, axes or None, keepdim=keepdim, **options), x, opsets=[opset])


@given(
    SHAPES,
    st.data(),
    st.sampled_from(["cumsum", "cumprod", "cummin", "logcumsumexp", "argsort", "sort", "argmin", "kthvalue"]),
    OPSETS,
)
def test_scan_and_sort_match_paddle_for_any_axis(shape, data, name, opset):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    k = [data.draw(st.integers(1, shape[axis]))] if name == "kthvalue" else []
    check(lambda x: getattr(paddle, name)(x, *k, axis), random_floats(*shape), opsets=[opset])


@given(st.sampled_from([(1,), (4,), (64,), (65,), (2, 3), (2, 128)]), st.booleans(), OPSETS)
def test_searchsorted_matches_paddle_for_any_boundary_count(shape, right, opset):
    boundaries, values = np.sort(random_ints(*shape, high=30)), random_ints(2, 20, low=-8, high=33)
    check(lambda b, v: paddle.searchsorted(b, v, right=right), boundaries, values, opsets=[opset])
