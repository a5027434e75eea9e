"""Each spelling of a decoder's layers is fused, no near miss is, and all agree with Paddle."""

from collections import Counter

import numpy as np
import onnx
import pytest

import paddlemap
from tests.oracle import assert_close, create_feed, paddle, random_floats, run_onnx, run_paddle, save_model

F = paddle.nn.functional
RANDOM = np.random.default_rng(0)
MIN_FLOAT = float(np.finfo("float32").min)


def draw_floats(*shape):
    return RANDOM.standard_normal(shape).astype("float32")


def export_and_compare(function, inputs, directory, dynamic=False):
    """Return the operator counts of the export at opset 23, and of that for ONNX Runtime."""
    program, feed = save_model(function, inputs, directory, dynamic), create_feed(inputs)
    expected, counts = run_paddle(program, feed), []
    for options in ({"opset": 23}, {"target": "onnxruntime"}):
        model = paddlemap.export(program, **options)
        assert_close(run_onnx(model, feed), expected)
        counts.append(Counter(node.op_type for node in onnx.load_from_string(model).graph.node))
    return counts


def scale_features(x):
    return paddle.assign(random_floats(8)) * x


def mean_square(x, axis=-1):
    return x.pow(2).mean(axis, keepdim=True)


NORMS = {
    "rsqrt": (True, lambda x, y: scale_features(paddle.rsqrt(mean_square(x) + 1e-2) * x)),
    "division": (True, lambda x, y: scale_features(x / paddle.sqrt(1e-2 + (x * x).mean(-1, keepdim=True)))),
    "power": (True, lambda x, y: scale_features(x * (x.square().mean(2, keepdim=True) + 1e-2) ** -0.5)),
    "no weight": (True, lambda x, y: x * paddle.rsqrt(mean_square(x) + 1e-2)),
    "run-time weight": (True, lambda x, y: x * paddle.rsqrt(mean_square(x) + 1e-2) * y),
    "other axis": (False, lambda x, y: x * paddle.rsqrt(mean_square(x, 1) + 1e-2)),
    "other tensor": (False, lambda x, y: y * paddle.rsqrt(mean_square(x) + 1e-2)),
    "fourth power": (False, lambda x, y: x * paddle.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-2)),
    "no inverse": (False, lambda x, y: x * paddle.sqrt(mean_square(x) + 1e-2)),
    "dropped axis": (False, lambda x, y: x * paddle.rsqrt(x.pow(2).mean(-1) + 1e-2)),
    "run-time epsilon": (False, lambda x, y: x * paddle.rsqrt(mean_square(x) + y.abs())),
}


@pytest.mark.parametrize("name", NORMS)
def test_rms_normalization(name, tmp_path):
    is_fused, function = NORMS[name]
    inputs = [draw_floats(8, 8, 8), draw_floats(8, 8, 8)]
    standard, runtime = export_and_compare(lambda x, y: (function(x, y), -y), inputs, tmp_path)
    assert standard["RMSNormalization"] == is_fused
    assert runtime["Div"] == 1 or name not in ("rsqrt", "power")


def rotate_halves(x):
    return paddle.concat([-x[..., 4:], x[..., :4]], -1)


def rotate_chunks(x):
    first, second = paddle.chunk(x, 2, -1)
    return paddle.concat([-second, first], -1)


def rotate_pairs(x):
    return paddle.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(paddle.shape(x))


def repeat_halves(angles):
    return paddle.concat([angles, angles], -1)


def repeat_pairs(angles):
    return paddle.stack([angles, angles], -1).flatten(-2)


ROTATIONS = {
    "halves": (True, rotate_halves, repeat_halves),
    "chunks": (True, rotate_chunks, repeat_halves),
    "pairs": (True, rotate_pairs, repeat_pairs),
    "repeat_interleave": (True, rotate_pairs, lambda angles: angles.repeat_interleave(2, 2)),
    "clockwise": (True, lambda x: paddle.concat([x[..., 4:], -x[..., :4]], -1), repeat_halves),
    "halves with paired angles": (False, rotate_halves, repeat_pairs),
    "pairs with halved angles": (False, rotate_pairs, repeat_halves),
    "unequal angles": (False, rotate_halves, lambda angles: paddle.concat([angles, angles * 2], -1)),
    "no negation": (False, lambda x: paddle.concat([x[..., 4:], x[..., :4]], -1), repeat_halves),
    "unequal parts": (False, lambda x: paddle.concat([-x[..., 3:], x[..., :3]], -1), repeat_halves),
    "reversed positions": (False, lambda x: rotate_halves(x[:, ::-1]), repeat_halves),
}


@pytest.mark.parametrize("name", ROTATIONS)
@pytest.mark.parametrize("head_axis", [1, 2])
def test_rotary_embedding(name, head_axis, tmp_path):
    is_fused, rotate, repeat = ROTATIONS[name]

    def apply_rotary(x, angles):
        angles = repeat(angles).unsqueeze(head_axis)
        return x * angles.cos() + rotate(x) * angles.sin()

    counts = export_and_compare(apply_rotary, [draw_floats(2, 3, 3, 8), draw_floats(1, 3, 4)], tmp_path)
    assert [count["RotaryEmbedding"] for count in counts] == [is_fused, is_fused]


@pytest.mark.parametrize("has_equal_halves", [True, False])
def test_rotary_tables_are_checked_and_broadcast(has_equal_halves, tmp_path):
    angles = np.tile(draw_floats(16, 4), 2) if has_equal_halves else draw_floats(16, 8)

    def apply_rotary(x, positions):
        cos, sin = (paddle.assign(function(angles))[positions].unsqueeze(2) for function in (np.cos, np.sin))
        return x * cos + rotate_halves(x) * sin

    inputs = [draw_floats(1, 3, 2, 8), RANDOM.integers(16, size=(2, 3))]
    standard, _ = export_and_compare(apply_rotary, inputs, tmp_path, [[0, 1], True])
    assert standard["RotaryEmbedding"] == has_equal_halves


def expand_heads(x):
    batch, heads, length, size = paddle.shape(x)[0], x.shape[1], paddle.shape(x)[2], x.shape[3]
    return x.unsqueeze(2).expand([batch, heads, 2, length, size]).reshape([batch, 2 * heads, length, size])


def tile_heads_last(x):
    return x.transpose([0, 2, 1, 3]).unsqueeze(-2).tile([1, 1, 1, 2, 1]).reshape([0, 0, 4, 8]).transpose([0, 2, 1, 3])


def attend(q, k, v, mask_scores, repeat, scale=0.3):
    return paddle.matmul(F.softmax(mask_scores(paddle.matmul(q * scale, repeat(k), transpose_y=True))), repeat(v))


REPEATS = {
    "expand": (True, expand_heads),
    "tile": (True, tile_heads_last),
    "repeat_interleave": (True, lambda x: x.repeat_interleave(2, 1)),
    "whole copies": (False, lambda x: x.unsqueeze(1).tile([1, 2, 1, 1, 1]).flatten(1, 2)),
}


@pytest.mark.parametrize("name", REPEATS)
@pytest.mark.parametrize(("length", "past_length"), [(3, 0), (3, 2), (1, 4)])
def test_grouped_attention_with_caches(name, length, past_length, tmp_path):
    is_grouped, repeat = REPEATS[name]

    def apply_attention(q, kv, past_k, past_v, mask):
        k, v = paddle.concat([past_k, kv], 2), paddle.concat([past_v, kv.tanh()], 2)
        return attend(q, k, v, lambda scores: scores + mask, repeat), k, v

    inputs = [
        draw_floats(2, 4, length, 8),
        *(draw_floats(2, 2, size, 8) for size in (length, past_length, past_length)),
    ]
    inputs.append(draw_floats(2, 1, 1, length + past_length))
    standard, runtime = export_and_compare(apply_attention, inputs, tmp_path, [[0, 2]] * 4 + [[0, 3]])
    assert standard["Attention"] == 1
    assert (not runtime["Expand"] + runtime["Tile"]) == is_grouped


def fill_future(scores, fill):
    return paddle.where(paddle.tril(paddle.ones([3, 3])) > 0, scores, paddle.full_like(scores, fill))


def hide_first_row(scores):
    return scores + paddle.assign(np.float32([[MIN_FLOAT] * 3, [0, 0, MIN_FLOAT], [0, 0, 0]]))


MASKS = {
    "none": (True, lambda scores: scores),
    "causal": (True, lambda scores: scores + paddle.triu(paddle.full([3, 3], -np.inf), 1)),
    "where": (True, lambda scores: fill_future(scores, MIN_FLOAT)),
    "where and bias": (True, lambda scores: fill_future(scores + paddle.assign(random_floats(4, 1, 3)), -np.inf)),
    "hidden row": (True, hide_first_row),
    "larger batch": (True, lambda scores: scores + paddle.assign(random_floats(2, 1, 1, 3))),
    "small fill": (False, lambda scores: fill_future(scores, -2.0)),
    "capped scores": (False, lambda scores: (scores + paddle.assign(random_floats(3, 3))).tanh()),
    "negative scale": (False, lambda scores: scores * -1.5),
    "transposed scores": (False, lambda scores: scores.transpose([0, 1, 3, 2])),
}


@pytest.mark.parametrize("name", MASKS)
def test_attention_masks(name, tmp_path):
    is_fused, mask_scores = MASKS[name]
    inputs = [draw_floats(1, heads, 3, 8) for heads in (4, 2, 2)]
    standard, _ = export_and_compare(lambda q, k, v: attend(q, k, v, mask_scores, expand_heads), inputs, tmp_path)
    assert standard["Attention"] == is_fused


@pytest.mark.parametrize("is_shared", [False, True])
def test_cache_that_another_node_uses_stays_a_concat(is_shared, tmp_path):
    def apply_attention(q, kv, past):
        k, v = paddle.concat([past, kv], 2), paddle.concat([past, kv.tanh()], 2)
        first_output = k.exp() if is_shared else k
        return first_output, attend(q, k, v, lambda scores: scores, expand_heads)

    standard, _ = export_and_compare(apply_attention, [draw_floats(1, heads, 3, 8) for heads in (4, 2, 2)], tmp_path)
    assert (standard["Attention"], standard["Concat"]) == (1, 2 * is_shared)


def test_onnxruntime_layers_take_an_empty_batch(tmp_path):
    def apply_layers(q, kv, angles):
        angles = repeat_halves(angles)
        return attend(q * angles.cos() + rotate_halves(q) * angles.sin(), kv, kv, lambda scores: scores, expand_heads)

    inputs = [draw_floats(2, 4, 3, 8), draw_floats(2, 2, 3, 8), draw_floats(3, 4)]
    program = save_model(apply_layers, inputs, tmp_path, [[0], [0], False])
    feed = create_feed([inputs[0][:0], inputs[1][:0], inputs[2]])
    assert run_onnx(paddlemap.export(program, target="onnxruntime"), feed)[0].shape == (0, 4, 3, 8)
