import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.oracle import SAVES_PIR, Row, append_legacy_op, check, paddle, parametrize_rows, random_floats, random_ints

F = paddle.nn.functional
X, VOLUME = random_floats(2, 3, 7, 10), random_floats(1, 2, 5, 6, 7)
TIES = random_ints(2, 3, 7, 10, low=0, high=3, dtype="float32")
NON_FINITE = X.copy()
NON_FINITE[0, 0, 2, 5], NON_FINITE[0, 1, 1, 2], NON_FINITE[1, 2, 6, 9] = np.nan, np.inf, -np.inf


def chain_pool_and_unpool(pool, unpool):
    return lambda x: unpool(*pool(x, 2, return_mask=True), 2)


@parametrize_rows(
    Row("max", lambda x: F.max_pool2d(x, 3, 2, 1), X),
    Row("max-ceil", lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True), X),
    Row("max-window-in-padding", lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True), X),
    Row("max-nhwc", lambda x: F.max_pool2d(x, 2, data_format="NHWC"), X),
    Row("max-3d-same", lambda x: F.max_pool3d(x, 3, 2, "SAME"), VOLUME),
    Row("max-mask", lambda x: F.max_pool2d(x, 3, 2, 1, return_mask=True), TIES),
    Row("max-mask-ceil", lambda x: F.max_pool2d(x, 2, 2, 1, return_mask=True, ceil_mode=True), TIES),
    Row("max-mask-3d", lambda x: F.max_pool3d(x, 2, return_mask=True), VOLUME),
    Row("avg-inclusive", lambda x: F.avg_pool2d(x, 3, 2, 1, exclusive=False), X),
    Row("avg-inclusive-ceil", lambda x: F.avg_pool2d(x, 3, 2, 1, True, exclusive=False), X),
    Row("avg-3d-ceil", lambda x: F.avg_pool3d(x, 3, 2, 1, True), VOLUME),
    Row("avg-large-window", lambda x: F.avg_pool2d(x, 8), X),
    Row("max-large-window", lambda x: F.max_pool2d(x, 8), X),
    Row("lp", lambda x: F.lp_pool2d(x, 2, 3, 2, ceil_mode=True), X, since="3.0"),
    Row("lp-odd", lambda x: F.lp_pool2d(x, 3, 2), np.abs(X), since="3.0"),
    Row("lp-infinite", lambda x: F.lp_pool2d(x, float("inf"), 2), X, since="3.0"),
    Row("adaptive-avg", lambda x: F.adaptive_avg_pool2d(x, [3, 13]), X),
    Row("adaptive-avg-not-finite", lambda x: F.adaptive_avg_pool2d(x, [3, 4]), NON_FINITE, opsets=[None]),
    Row("adaptive-avg-3d", lambda x: F.adaptive_avg_pool3d(x, [2, 1, 3]), VOLUME),
    Row("adaptive-max", lambda x: F.adaptive_max_pool2d(x, [3, 4]), X),
    Row("adaptive-max-mask", lambda x: F.adaptive_max_pool3d(x, [2, 4, 3], return_mask=True), VOLUME),
    Row(
        "adaptive-max-in-pool2d",
        lambda x: append_legacy_op("pool2d", {"X": x}, {"pooling_type": "max", "adaptive": True, "ksize": [2, 2]}),
        X,
        until="3.0",
        refuses="adaptive_max_pool2d",
    ),
    Row("fractional", lambda x: F.fractional_max_pool2d(x, [3, 4], None, 0.3, True), TIES, since="3.0"),
    Row("fractional-window", lambda x: F.fractional_max_pool3d(x, [2, 3, 4], 2, 0.8, True), VOLUME, since="3.0"),
    Row("fractional-random", lambda x: F.fractional_max_pool2d(x, 3), X, since="3.0", refuses="random_u"),
    Row("unpool", chain_pool_and_unpool(F.max_pool2d, F.max_unpool2d), random_floats(2, 3, 6, 8), dynamic=[[0, 1]]),
    Row(
        "unpool-3d", chain_pool_and_unpool(F.max_pool3d, F.max_unpool3d), random_floats(1, 2, 4, 6, 2), dynamic=[[0, 1]]
    ),
)
def test_pooling_operator_matches_paddle(row):
    row.check()


def draw_int_pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


PADDINGS = st.just("SAME") | draw_int_pairs(0, 2) | st.lists(st.integers(0, 2), min_size=4, max_size=4)


@given(
    draw_int_pairs(4, 9),
    draw_int_pairs(1, 4),
    draw_int_pairs(1, 3),
    PADDINGS,
    st.booleans(),
    st.sampled_from(["max", True, False]),
)
def test_pool2d_matches_paddle_for_any_geometry(size, window, stride, padding, ceil_mode, kind):
    def apply_pooling(x):
        if kind == "max":
            return F.max_pool2d(x, window, stride, padding, ceil_mode=ceil_mode)
        return F.avg_pool2d(x, window, stride, padding, ceil_mode, exclusive=kind)

    check(apply_pooling, random_floats(1, 2, *size), opsets=[9, None, 23])


@given(draw_int_pairs(1, 12), draw_int_pairs(1, 7), st.booleans())
def test_adaptive_pool_matches_paddle_for_any_output_size(size, target, with_mask):
    def apply_pooling(x):
        results = [F.adaptive_avg_pool2d(x, target), F.adaptive_max_pool2d(x, target, with_mask)]
        if SAVES_PIR and all(count < length for count, length in zip(target, size)):
            results.append(F.fractional_max_pool2d(x, target, None, 0.6, with_mask))
        return results

    check(apply_pooling, random_ints(1, 2, *size, dtype="float32"))


def test_adaptive_pool_with_uniform_windows_emits_one_node():
    for target, op in ((1, "GlobalAveragePool"), ([7, 5], "AveragePool")):
        model = check(lambda x, target=target: F.adaptive_avg_pool2d(x, target), X, dynamic=[[0]])
        assert [node.op_type for node in model.graph.node] == [op]
