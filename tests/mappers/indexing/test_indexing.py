"""Slicing, gather and scatter operators."""

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.mappers.tensor.test_shape import DTYPES, OPSETS, SHAPES, make_array, wrap_legacy_op
from tests.oracle import SAVES_PIR, Row, check, paddle, parametrize_rows, random_bools, random_floats, random_ints

F, G = paddle.nn.functional, paddle.geometric
X = random_floats(3, 4, 5)
MATRIX = random_floats(4, 5)
DUPLICATE_INDICES = make_array(2, 0, 2)
SOURCES, TARGETS = make_array(0, 1, 2, 0), make_array(1, 2, 1, 1)
setitem = paddle.static.setitem


def wrap_c_op(name, *attrs):
    """An operator that Paddle's Python API does not reach in a static graph."""
    return lambda *xs: getattr(paddle._C_ops, name)(*xs, *attrs)


@parametrize_rows(
    Row("slice", lambda x: (x[1:, :-1], x[-1], x[:, 2, -9:9]), X),
    Row("slice-empty", lambda x: x[2:1], X, since="3.0"),
    Row("slice-tensors", lambda x, i: (x[:, i], x[i:]), X, np.array(-1)),
    Row("slice-backwards", lambda x: (x[::-1], x[:, 3:0:-2], x[..., -2::-3]), X),
    Row("strided_slice-end", lambda x: paddle.strided_slice(x, [1, 2], [3, 4], [-1, -9], [-1, -2]), X),
    Row(
        "strided_slice-tensors",
        lambda x, *bounds: paddle.strided_slice(x, [1, 2], *bounds),
        X,
        *(make_array(*pair, dtype="int32") for pair in [(0, -2), (3, 0), (2, -1)]),
        dynamic=[True, False, False, False],
    ),
    Row("set_value-scalar", lambda x: setitem(x, (slice(1, None), 2), 7), X),
    Row("set_value-large", lambda x: setitem(x, 0, 2**40 + 1), random_ints(2, 2)),
    Row("set_value-none", lambda x, v: setitem(x, (1, None, slice(None), 2), v), X, random_floats(1, 4)),
    Row("set_value-position", lambda x, i, v: setitem(x, (slice(None), i), v), X, np.array(2), random_floats(3, 5)),
    Row("crop", lambda x: paddle.crop(x, [2, -1, 3], [1, 1, 0]), X),
    Row("roll-tensor", lambda x, n: paddle.roll(x, n, [0, 2]), X, make_array(-4, 2), dynamic=[True, False]),
    Row("gather", lambda x, i: (paddle.gather(x, i, 1), paddle.index_select(x, i, -1)), X, DUPLICATE_INDICES),
    *(
        Row(
            f"gather-runtime-axis-{axis}-rank-{index.ndim}",
            paddle.gather,
            random_floats(3, 4, 2),
            index,
            np.int64([axis]),
        )
        for axis, index in [(0, np.int64([2, 0])), (1, np.int64([3, 3, 1])), (2, np.int64([1])), (1, np.array(2))]
    ),
    Row("gather_nd", paddle.gather_nd, X, make_array([2, 1], [0, 3], dtype="int32"), dynamic=[True, [0]]),
    Row(
        "take_along_axis",
        lambda x, i: paddle.take_along_axis(x, i, 1),
        X,
        random_ints(3, 2, 1, low=0, high=4),
        dynamic=False,
    ),
    Row("index_sample", paddle.index_sample, MATRIX, random_ints(4, 2, low=0, high=5)),
    Row("nonzero", paddle.nonzero, random_ints(3, 4, low=-1, high=2, dtype="float64")),
    Row("masked_select", paddle.masked_select, X, random_bools(3, 4, 5)),
    Row("embedding", lambda i, w: F.embedding(i, w, padding_idx=2), DUPLICATE_INDICES, MATRIX, dynamic=[True, False]),
    Row(
        "lookup_table",
        wrap_legacy_op("lookup_table", {"padding_idx": 0}, "W", "Ids"),
        MATRIX,
        DUPLICATE_INDICES[:, None],
        dynamic=[False, [0]],
        until="3.0",
    ),
    Row("one_hot", lambda x: F.one_hot(x, 4), DUPLICATE_INDICES),
    Row("sequence_mask", lambda x: (F.sequence_mask(x), F.sequence_mask(x, 4, "float32")), DUPLICATE_INDICES),
    Row("shard_index", lambda x: paddle.shard_index(x, 20, 3, 1), make_array([3], [7], [13], [14]), dynamic=[[0]]),
    Row("scatter", paddle.scatter, MATRIX, DUPLICATE_INDICES, random_floats(3, 5)),
    Row(
        "scatter-sum", lambda *xs: paddle.scatter(*xs, overwrite=False), MATRIX, DUPLICATE_INDICES, random_floats(3, 5)
    ),
    Row("scatter_nd_add", paddle.scatter_nd_add, X, make_array([2, 1], [2, 1]), random_floats(2, 5), dynamic=False),
    Row(
        "index_add",
        lambda x, i, v: paddle.index_add(x, i, 1, v),
        X,
        DUPLICATE_INDICES,
        random_floats(3, 3, 5),
        dynamic=False,
    ),
    *(
        Row(
            f"index_put-{name}-{add}",
            lambda x, v, *i, add=add: paddle.index_put(x, i, v, add),
            X,
            random_floats(5),
            *indices,
        )
        for name, indices in {"ints": [DUPLICATE_INDICES, make_array(-1, 1, 0)], "mask": [random_bools(3, 4)]}.items()
        for add in (False, True)
    ),
    Row(
        "index_put-mask-rows",
        lambda x, m, v: paddle.index_put(x, [m], v),
        MATRIX,
        make_array(1, 0, 0, 1) > 0,
        random_floats(2, 5),
    ),
    Row("diagonal", lambda x: (x.diagonal(1, 2, 0), x.diagonal(-1)), X),
    Row("fill_diagonal", wrap_c_op("fill_diagonal", 9.0, 1, True), random_floats(7, 3), since="3.0"),
    Row("fill_diagonal-below", wrap_c_op("fill_diagonal", 9.0, -1, False), random_floats(7, 3), since="3.0"),
    Row("fill_diagonal_tensor", wrap_c_op("fill_diagonal_tensor", 1, 2, 0), X, random_floats(4, 2), since="3.0"),
    *(
        Row(f"segment_{pool}", getattr(G, f"segment_{pool}"), MATRIX, make_array(0, 0, 2, 2))
        for pool in ("sum", "mean", "min")
    ),
    Row("send_u_recv", lambda *xs: G.send_u_recv(*xs, "max", out_size=6), MATRIX, SOURCES, TARGETS),
    Row(
        "send_ue_recv",
        lambda *xs: G.send_ue_recv(*xs, "mul", "mean"),
        X,
        random_floats(4, 1, 5),
        SOURCES,
        TARGETS,
        dynamic=False,
    ),
    Row("send_uv", G.send_uv, MATRIX, -MATRIX, SOURCES, TARGETS, dynamic=False),
    Row(
        "index_elementwise_get",
        lambda x, i: wrap_c_op("index_elementwise_get", [4, 3], [5, 0], [5, -1, 3, -1], [4], 0, True, False)(x, [i]),
        MATRIX,
        make_array(-1, 0, 2),
        dynamic=False,
        since="3.3",
    ),
    Row(
        "index_elementwise_put",
        lambda x, i: wrap_c_op("index_elementwise_put", 7.0, [2, 4], [0, 1], [4, -1, 2, 1, -1], [20], 4)(x, [i]),
        MATRIX,
        make_array([-1], [0]),
        dynamic=False,
        since="3.3",
    ),
    Row(
        "index_elementwise_put_with_tensor",
        lambda x, i, v: wrap_c_op("index_elementwise_put_with_tensor", [2, 5], [0, 1], [4, -1, 2, 1, -1], [20], 0)(
            x, [i], v
        ),
        MATRIX,
        make_array([-1], [0]),
        random_floats(2, 5),
        dynamic=False,
        since="3.3",
    ),
    Row("roll-of-none", lambda x: x[x > 9].roll(1), X, opsets=[None]),
)
def test_indexing_operator_matches_paddle(row):
    row.check()


def test_multi_axis_slice_emits_one_node():
    model = check(lambda x: x[1:, :, ::2], X)
    assert [node.op_type for node in model.graph.node] == ["Slice"]


@st.composite
def draw_index_key(draw, shape):
    def draw_axis_key(size):
        bound = st.none() | st.integers(-size - 2, size + 2)
        return st.integers(-size, size - 1) | st.builds(slice, bound, bound, st.sampled_from([None, 2, -1, -2]))

    key = tuple(draw(draw_axis_key(size)) for size in shape[: draw(st.integers(1, len(shape)))])
    if not SAVES_PIR:  # Paddle 2 fails on ranges that are empty or reach outside
        ranges = [(axis_slice, size) for axis_slice, size in zip(key, shape) if isinstance(axis_slice, slice)]
        assume(all(range(size)[axis_slice] and -size <= (axis_slice.stop or 0) != -1 for axis_slice, size in ranges))
    return key


@given(SHAPES, st.data(), DTYPES, OPSETS)
def test_getitem_matches_paddle_for_any_key(shape, data, dtype, opset):
    key = data.draw(draw_index_key(shape))
    check(lambda x: paddle.assign(x[key]), random_ints(*shape, low=-99, high=99, dtype=dtype), opsets=[opset])


@given(SHAPES, st.data(), DTYPES, OPSETS)
def test_setitem_matches_paddle_for_any_key(shape, data, dtype, opset):
    key, x = data.draw(draw_index_key(shape)), random_ints(*shape, dtype=dtype)
    value = random_ints(*x[key].shape[data.draw(st.integers(0, 2)) :], low=10, high=99, dtype=dtype)
    assume(x[key].size)
    check(lambda x, value: setitem(x, key, value), x, value, opsets=[opset], dynamic=[True, False])


@given(SHAPES, st.data(), DTYPES, st.sampled_from(["assign", "add", "mul", "mean", "amax", "amin"]), st.booleans())
def test_put_along_axis_matches_paddle_for_any_reduction(shape, data, dtype, reduce, include_self):
    axis = data.draw(st.integers(0, len(shape) - 1))
    index_shape = [data.draw(st.integers(1, size)) for size in shape]
    inputs = (
        random_ints(*shape, dtype=dtype),
        random_ints(*index_shape, low=0, high=shape[axis]),
        random_ints(*shape, dtype=dtype, seed=1),
    )
    is_misplaced = any(index_shape[i] < shape[i] for i in range(1, len(shape)) if i not in (axis, axis + 1))
    options = {"dynamic": False, "refuses": "misplaces" if is_misplaced and not SAVES_PIR else None}
    check(lambda *xs: paddle.put_along_axis(*xs, axis, reduce, include_self, broadcast=False), *inputs, **options)
