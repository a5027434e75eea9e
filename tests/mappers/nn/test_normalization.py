import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddlemap
from tests.oracle import (
    SAVES_PIR,
    Row,
    append_legacy_op,
    assert_close,
    check,
    create_feed,
    paddle,
    parametrize_rows,
    random_floats,
    run_onnx,
    save_model,
)

F = paddle.nn.functional
fused = paddle.incubate.nn.functional
X = random_floats(2, 4, 3, 4)
SCALE, BIAS, MEAN, VARIANCE = (
    random_floats(4),
    random_floats(4, seed=1),
    random_floats(4, seed=2),
    random_floats(4, low=0.1),
)
AFFINE = {"dynamic": [[0, 2], False, False]}


def create_batch_norm_row(name, x=X, **options):
    inputs = (x, *(part.astype(x.dtype) for part in (MEAN, VARIANCE, SCALE, BIAS)))
    return Row(name, lambda *args: F.batch_norm(*args, **options), *inputs, dynamic=[[0], *[False] * 4])


def create_affine_channel_row(layout):
    def apply_affine(x, scale, bias):
        return append_legacy_op("affine_channel", {"X": x, "Scale": scale, "Bias": bias}, {"data_layout": layout})

    return Row(f"affine_channel-{layout}", apply_affine, X, SCALE, BIAS, until="3.0", **AFFINE)


def normalize_by_batch_statistics(x, mean, variance):
    return F.batch_norm(x, mean, variance, None, None, training=True, use_global_stats=False)


def apply_lrn(x):
    return append_legacy_op("lrn", {"X": x}, {"n": 3, "alpha": 0.3, "k": 1.5}, ["Out", "MidOut"])[0]


def apply_spectral_norm(w, u, v):
    return append_legacy_op("spectral_norm", {"Weight": w, "U": u, "V": v}, {"dim": 1, "power_iters": 2})


def compute_layer_norm_moments(x):
    return append_legacy_op("layer_norm", {"X": x}, {"begin_norm_axis": 2}, ["Y", "Mean", "Variance"])


@parametrize_rows(
    create_batch_norm_row("batch", epsilon=1e-3),
    Row("batch-training", normalize_by_batch_statistics, X, MEAN, VARIANCE, dygraph=True, dynamic=False, since="3.0"),
    create_batch_norm_row("batch-nhwc", data_format="NHWC"),
    create_batch_norm_row("batch-rank-2", random_floats(3, 4)),
    create_batch_norm_row("batch-float64", X.astype("float64")),
    Row("layer", lambda x, w, b: F.layer_norm(x, 4, w, b), X, SCALE, BIAS, **AFFINE),
    Row("layer-two-axes", lambda x, b: F.layer_norm(x, [3, 4], None, b), X, random_floats(12), dynamic=[[0, 1], False]),
    Row("layer-moments", compute_layer_norm_moments, X, until="3.0"),
    Row("instance", lambda x, w, b: F.instance_norm(x, weight=w, bias=b), X, SCALE, BIAS, **AFFINE),
    Row("instance-plain", F.instance_norm, X),
    Row("instance-float64", F.instance_norm, X.astype("float64")),
    Row("group", lambda x, w, b: F.group_norm(x, 2, 1e-3, w, b), X, SCALE, BIAS, since="3.0", **AFFINE),
    create_affine_channel_row("NCHW"),
    create_affine_channel_row("NHWC"),
    create_affine_channel_row("AnyLayout"),
    Row("lrn", apply_lrn, X, until="3.0"),
    Row("spectral", apply_spectral_norm, X, random_floats(4), random_floats(24), until="3.0", dynamic=False),
    Row("data", lambda x: paddle.static.nn.data_norm(x), random_floats(3, 4), until="3.0", dynamic=[[0]]),
    Row("dropout", lambda x: F.dropout(x + 1, 0.3, training=False, mode="downscale_in_infer"), X),
    Row("dropout-switched-off-by-saving", lambda x: F.dropout(x + 1, 0.3), X),
)
def test_normalization_matches_paddle(row):
    row.check()


@given(st.integers(1, 3), st.integers(1, 3), st.lists(st.integers(2, 4), min_size=2, max_size=2), st.booleans())
def test_group_norm_matches_paddle_for_any_group_count(groups, width, size, channels_last):
    layer = paddle.nn.GroupNorm
    shape = [2, *size, groups * width] if channels_last else [2, groups * width, *size]
    layout = "NHWC" if channels_last else "NCHW"
    check(lambda x: layer(groups, groups * width, data_format=layout)(x), random_floats(*shape), dynamic=[[0, 2]])


def standardize_last_axis(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-3)


def divide_by_rms(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3)


@pytest.mark.skipif(not SAVES_PIR, reason="the CPU build of Paddle 2.6 cannot save them")
@pytest.mark.parametrize("opset", [9, 17, 23])
@pytest.mark.parametrize(
    "name, formula", [("fused_rms_norm", divide_by_rms), ("fused_layer_norm", standardize_last_axis)]
)
def test_fused_norm_matches_numpy(name, formula, opset, tmp_path):
    """Paddle's CPU build saves these operators, but not every one can run them."""

    def build_model(x, residual, bias, scale, shift):
        return getattr(fused, name)(x, scale, shift, 1e-3, begin_norm_axis=3, bias=bias, residual=residual)[:2]

    inputs = (X, X[::-1], MEAN, SCALE, BIAS)
    paddlemap.export(save_model(build_model, inputs, tmp_path), tmp_path / "model.onnx", opset=opset)
    residual_sum = X + X[::-1] + MEAN
    assert_close(
        run_onnx(tmp_path / "model.onnx", create_feed(inputs)), [formula(residual_sum) * SCALE + BIAS, residual_sum]
    )
