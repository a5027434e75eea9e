"""Shapes, concatenation, padding and shuffles."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddlemap
from tests.oracle import (
    SAVES_PIR,
    Row,
    append_legacy_op,
    check,
    paddle,
    parametrize_rows,
    random_bools,
    random_floats,
    random_ints,
    save_model,
)

F = paddle.nn.functional
X = random_floats(2, 3, 4)
IMAGE = random_floats(2, 8, 4, 6)
SHAPES = st.lists(st.integers(1, 4), min_size=1, max_size=4)
DTYPES = st.sampled_from(["float32", "float64", "int32", "int64"])
OPSETS = st.sampled_from([7, 10, 11, 13, 18])


def make_array(*values, dtype="int64"):
    return np.array(values, dtype)


def wrap_legacy_op(name, attrs, *ports, outputs=None):
    return lambda *xs: paddle.utils.flatten(append_legacy_op(name, dict(zip(ports or ["X"], xs)), attrs, outputs))[0]


@parametrize_rows(
    Row("reshape", lambda x: x.reshape([0, -1, 2]), X),
    Row("reshape-tensor", paddle.reshape, X, make_array(0, -1, dtype="int32"), dynamic=[True, False]),
    Row("reshape-empty", lambda x: x.reshape([4, 0]), random_floats(0, 4), dynamic=False, since="3.0"),
    Row("flatten", lambda x: (x.flatten(1), x.flatten(0, 1), x.flatten()), X),
    Row("flatten-nothing-found", lambda x: paddle.nonzero(x > 9).unsqueeze(1).flatten(1), X),
    Row("flatten2", wrap_legacy_op("flatten2", {"axis": 2}, outputs=["Out", "XShape"]), X, until="3.0"),
    Row("numel", paddle.numel, X),
    Row("squeeze", lambda x: x.squeeze([0, -1]), random_floats(1, 3, 1)),
    Row("squeeze-not-1", lambda x: x.squeeze([0, 1]), random_floats(1, 3, 1), dynamic=[[0]]),
    Row("squeeze-all", lambda x: x.squeeze(), random_floats(2, 1, 3), dynamic=[[0]]),
    Row("unsqueeze", lambda x: x.unsqueeze([2, 0, -1]), X),
    Row("expand", lambda x: x.expand([2, -1, 5]), random_floats(3, 1)),
    Row(
        "expand-tensor", paddle.expand, random_floats(3, 1), make_array(2, -1, 5, dtype="int32"), dynamic=[True, False]
    ),
    Row("expand_as", paddle.expand_as, random_floats(3, 1), X, dynamic=False),
    Row("legacy_expand", wrap_legacy_op("expand", {"expand_times": [2, 1, 3]}), X, until="3.0"),
    Row(
        "broadcast_tensors",
        lambda *xs: paddle.broadcast_tensors(xs),
        random_floats(3, 1),
        random_floats(2, 1, 4),
        dynamic=False,
    ),
    Row("tile", lambda x: (x.tile([2]), x.tile([2, 1, 1, 3])), X),
    Row("tile-bool", lambda x: x.tile([2, 2]), random_bools(3)),
    Row("repeat_interleave", lambda x: (x.repeat_interleave(2, 1), x.repeat_interleave(3)), X),
    Row("repeat_interleave-tensor", lambda x, n: x.repeat_interleave(n, 1), X, make_array(2, 0, 3)),
    Row("concat-empty", lambda x, y: paddle.concat([x, y, x], -2), X, random_floats(2, 0, 4)),
    Row("stack", lambda x: paddle.stack([x, -x], -1), X),
    Row("split", lambda x: paddle.split(x, [1, -1, 1], -1), X),
    *(
        Row(
            f"{name}-runtime-axis-{axis}",
            function,
            random_floats(4, 2, 6),
            make_array(axis, dtype="int32"),
            dynamic=[True, False],
        )
        for axis in (0, 2)
        for name, function in [
            ("concat", lambda x, axis: paddle.concat([x, x * 2], axis)),
            ("split", lambda x, axis: [*paddle.split(x, [1, -1], axis), *paddle.split(x, 2, axis)]),
        ]
    ),
    Row("split-equal", lambda x: paddle.split(x, 2, 2), X),
    Row(
        "split-tensor", lambda x, n: paddle.split(x, [n, -1], 2), X, make_array(3, dtype="int32"), dynamic=[True, False]
    ),
    Row("unbind", lambda x: (paddle.unbind(x, 1), paddle.unstack(x, -1)), X, dynamic=[[0]]),
    Row("multiplex", lambda x, i: paddle.multiplex([x, -x], i), X, make_array([1], [0], dtype="int32"), dynamic=False),
    *(
        Row(
            name,
            lambda x, n=name: append_legacy_op(n, {"X": [x, -x]}, {"start_index": 1, "length": 2}),
            X[0],
            until="3.0",
            dynamic=[[0]],
        )
        for name in ("partial_concat", "partial_sum")
    ),
    Row("pad", lambda x: F.pad(x, [1, 0, 0, 2, 3, 1], value=1.5), X),
    Row("pad-tensor", F.pad, IMAGE, make_array(1, 2, 0, 3, dtype="int32"), dynamic=[True, False]),
    *(
        Row(
            f"{name}-{layout}",
            lambda x, n=name, f=layout: getattr(F, n)(x, 2, data_format=f),
            random_floats(4, 8, 4, 12),
            dynamic=[[0, 2]],
        )
        for name in ("pixel_shuffle", "channel_shuffle", "temporal_shift")
        for layout in ("NCHW", "NHWC")
    ),
    Row("pixel_unshuffle", lambda x: (F.pixel_unshuffle(x, 2), F.pixel_unshuffle(x, 2, "NHWC")), IMAGE, dynamic=[[0]]),
    Row("shuffle_channel", wrap_legacy_op("shuffle_channel", {"group": 4}), IMAGE, until="3.0"),
    Row("unfold", lambda x: F.unfold(x, [2, 3], [2, 1], [1, 0, 2, 1], [1, 2]), IMAGE, dynamic=[[0, 2, 3]]),
    Row("fold", lambda x: F.fold(x, [4, 5], 2, [2, 1], [1, 0], [1, 2]), random_floats(2, 8, 9), dynamic=False),
    Row("pad-mirrors-what-it-cuts", lambda x: F.pad(x, [-4, 5, 1, -1], "reflect"), IMAGE),
    Row("expand-below-minus-1", lambda x: x.expand([-2, 3]), random_floats(1, 3), since="3.0", refuses="below -1"),
)
def test_shape_operator_matches_paddle(row):
    row.check()


@pytest.mark.parametrize("shape", [(2, 3, 1, 1), (2, 3, 4, 1), (1, 3, 4, 5)])
def test_squeeze_keeps_listed_dynamic_axis_other_than_1(shape):
    def classify_pixels(x):
        return F.softmax(x.squeeze([2, 3]), 1).reshape([paddle.shape(x)[0], 3, -1])

    check(classify_pixels, random_floats(*shape), dynamic=[[0, 2, 3]], opsets=[11, None])


@pytest.mark.parametrize("target", ["openvino", "tensorrt"])
def test_targets_with_static_ranks_refuse_squeeze_of_dynamic_axis(target, tmp_path):
    program = save_model(lambda x: x.squeeze(2), [random_floats(2, 3, 4)], tmp_path, [[2]])
    with pytest.raises(paddlemap.PaddlemapError, match="branches of equal rank"):
        paddlemap.export(program, target=target)


def test_squeeze_is_static_if_consumer_allows_one_rank():
    model = check(lambda x: F.relu(x.squeeze(2)).transpose([0, 2, 1]), random_floats(2, 3, 1, 4))
    assert sorted(node.op_type for node in model.graph.node) == ["Relu", "Squeeze", "Transpose"]


def test_image_padding_emits_one_node():
    model = check(lambda x: F.pad(x, [1, 2, 0, 1], "reflect"), IMAGE)
    assert [node.op_type for node in model.graph.node] == ["Pad"]


@given(st.data(), st.sampled_from(["constant", "reflect", "replicate", "circular"]), st.booleans(), DTYPES, OPSETS)
def test_pad_matches_paddle_for_any_mode_and_layout(data, mode, channels_last, dtype, opset):
    spatial = data.draw(st.lists(st.integers(2, 4), min_size=1, max_size=3))
    amounts = [data.draw(st.integers(0, size - 1)) for size in spatial[::-1] for _ in "ab"]
    letters = ["L", "HW", "DHW"][len(spatial) - 1]
    shape, layout = ([2, *spatial, 3], f"N{letters}C") if channels_last else ([2, 3, *spatial], f"NC{letters}")
    check(lambda x: F.pad(x, amounts, mode, 2.0, layout), random_ints(*shape, dtype=dtype), opsets=[opset])


@given(SHAPES, st.data(), DTYPES, OPSETS)
def test_chain_of_shape_operators_matches_paddle(shape, data, dtype, opset):
    x = random_ints(*shape, low=-99, high=99, dtype=dtype)
    steps, rank = [], len(shape)
    for _ in range(3):
        a, n = data.draw(st.integers(-rank, rank - 1)), data.draw(st.integers(1, 3))
        perm = data.draw(st.permutations(range(rank)))
        options = [
            (lambda x, a=a: x.flatten(a), a % rank + 1),
            (lambda x, a=a: x.flatten(0, a), rank - a % rank),
            (lambda x, a=a: x.flip(a), rank),
            (lambda x, a=a, n=n: x.roll(7 - 4 * n, a), rank),
            (lambda x, n=n: x.roll(n), rank),
            (lambda x, n=n: x.tile([n]), rank),
            (lambda x, p=perm: x.transpose(p), rank),
            (lambda x, a=a: paddle.concat([x, x], a), rank),
            (lambda x, a=a % rank, n=n: x.repeat_interleave(n, a), rank),
            (lambda x: x.reshape([paddle.shape(x)[0], -1]), 2),
        ]
        if rank < 5:
            options += [(lambda x, a=a: x.unsqueeze(a), rank + 1), (lambda x, a=a: paddle.stack([x, x], a), rank + 1)]
        step, rank = data.draw(st.sampled_from(options))
        steps.append(step)
    check(lambda x: steps[2](steps[1](steps[0](x))), x, opsets=[opset], dynamic=SAVES_PIR or [[0]])


def write_argmax_of_squeezed(x):
    indices = paddle.zeros([paddle.shape(x)[0], 2], "int64")
    return paddle.static.setitem(indices, (slice(None), 1), x.squeeze().argmax(-1))


@pytest.mark.parametrize("shape", [(2, 1, 4), (1, 1, 4)])
def test_data_dependent_rank_stays_dynamic(shape):
    check(write_argmax_of_squeezed, random_floats(*shape), dynamic=[[0, 1]])


def test_raising_opset_keeps_rank_dynamic():
    check(
        lambda x, bits: [write_argmax_of_squeezed(x), bits ^ (bits + 1)],
        random_floats(2, 1, 4),
        random_ints(3),
        dynamic=[[0, 1], False],
    )


def squeeze_and_flip(x):
    return x.squeeze().flip([-2])


def flip_in_next_iteration(x):
    def run_iteration(count, y):
        return count + 1, y.flip([-2]).squeeze()

    return paddle.static.nn.while_loop(lambda count, _: count < 2, run_iteration, [paddle.zeros([1]), x[:, 0]])[1]


@pytest.mark.parametrize("fn", [squeeze_and_flip, flip_in_next_iteration, lambda x: x.squeeze(2).flip([-2])])
def test_export_rejects_dynamic_rank_that_consumer_needs(fn, tmp_path):
    program = save_model(fn, [random_floats(2, 1, 3, 4)], tmp_path, [[0, 2]])
    with pytest.raises(paddlemap.PaddlemapError, match=r"needs a static\s+rank"):
        paddlemap.export(program)
    paddlemap.export(program, input_shape={"x0": [2, 1, 3, 4]})
