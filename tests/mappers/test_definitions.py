"""Single operators that Paddle cannot save or run on a CPU, or no longer has, against their definitions in numpy."""

import itertools
import math

import numpy as np
import pytest

import paddlemap
from paddlemap import mappers
from paddlemap.testing import check_mapper
from tests.mappers.test_without_oracle import apply_layer_norm, compute_attention, compute_softmax, create_causal_bias
from tests.oracle import random_floats, random_ints, run_onnx
from tests.programs import make_pir_data, make_pir_fetch, make_pir_op, make_pir_type, write_pir

X, Y, W, B = random_floats(2, 3, 4), random_floats(2, 3, 4, seed=1), random_floats(4), random_floats(4, seed=1)
M, N, IMAGE, LABELS = random_floats(3, 4), random_floats(4, 5), random_floats(2, 4, 5, 6), np.array([[1], [3], [0]])
WITH_INFINITY = np.float32([1, np.inf, 2])


def normalize_rms(x, axes=-1):
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + 1e-5)


def compute_correlation(a, b, pad, max_displacement, stride1, stride2):
    a, b = (np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)]) for x in (a, b))
    rows, columns = (np.arange(max_displacement, size - max_displacement, stride1) for size in a.shape[2:])
    shifts = np.arange(-(max_displacement // stride2), max_displacement // stride2 + 1) * stride2
    shifted = [b[:, :, rows[:, None] + dy, columns + dx] for dy in shifts for dx in shifts]
    return np.stack([(a[:, :, rows[:, None], columns] * shifted_map).mean(1) for shifted_map in shifted], 1)


def slice_bilateral_grid(x, grid, guide, offset):
    features = np.concatenate([x, np.ones_like(x[:, :1])], 1) if offset else x
    out = np.zeros((len(x), grid.shape[1] // features.shape[1], *x.shape[2:]), x.dtype)
    for n, row, column in np.ndindex(guide.shape):
        coordinates = (
            np.array([guide[n, row, column], (row + 0.5) / x.shape[2], (column + 0.5) / x.shape[3]]) * grid.shape[2:]
        )
        for corner in itertools.product((0, 1), repeat=3):
            cell = np.floor(coordinates - 0.5).astype(int) + corner
            matrix = grid[n][(slice(None), *cell.clip(0, np.array(grid.shape[2:]) - 1))].reshape(-1, features.shape[1])
            out[n, :, row, column] += (1 - abs(cell + 0.5 - coordinates)).prod() * matrix @ features[n, :, row, column]
    return out


def apply_partial_rope(x, cos, sin):
    halves = np.concatenate([x[..., 2::2], x[..., 3::2]], -1)
    return np.concatenate(
        [x[..., :2], halves * cos + np.concatenate([-halves[..., 2:], halves[..., :2]], -1) * sin], -1
    )


def compute_packed_attention(qkv, row_ranges):
    out = np.zeros((len(qkv), 4, 4), "float32")
    for start, end in row_ranges:
        part = qkv[None, start:end]
        q = part[:, :, :2].reshape(1, -1, 4, 4)
        out[start:end] = compute_attention(
            q, part[:, :, 2], part[:, :, 3], create_causal_bias(end - start, end - start), 0.3
        )[0]
    return out


def compute_ranking_loss(x, labels):
    pairwise_losses = np.log1p(np.exp(x - np.take_along_axis(x, labels, 1)))
    return (pairwise_losses.sum(1, keepdims=True) - math.log(2)) / (x.shape[1] - 1)


def compute_arcface(cosines, labels):
    margin_logits = np.cos(np.arccos(cosines) * 1.1 + 0.5) - 0.2
    probabilities = compute_softmax(np.where(np.arange(4) == labels, margin_logits, cosines) * 3)
    return probabilities, -np.log(np.take_along_axis(probabilities, labels, 1))


def generate_cases():
    """The operator, its inputs, its attributes and its results."""
    second_image = random_floats(2, 4, 5, 6, seed=1)
    for geometry in ((2, 2, 1, 1), (3, 3, 2, 2), (0, 1, 1, 1)):
        attrs = dict(zip(("pad_size", "max_displacement", "stride1", "stride2"), geometry), kernel_size=1)
        yield "correlation", [IMAGE, second_image], attrs, compute_correlation(IMAGE, second_image, *geometry)
    for offset in (False, True):
        inputs = {
            "x": IMAGE,
            "grid": random_floats(2, 20, 3, 2, 4),
            "guide": random_floats(2, 5, 6, low=-0.2, high=1.2),
        }
        yield "bilateral_slice", inputs, {"has_offset": offset}, slice_bilateral_grid(*inputs.values(), offset)
    rope = [IMAGE, random_floats(1, 4, 1, 4), random_floats(1, 4, 1, 4, seed=1)]
    yield "fused_partial_rope", rope, {}, apply_partial_rope(*rope)
    qkv = random_floats(6, 4, 2, 4)
    for padded, bounds, row_ranges in ((False, [0, 2, 6], [(0, 2), (2, 6)]), (True, [0, 2, 5], [(0, 2), (3, 6)])):
        attrs = {"scale": 0.3, "causal": True, "varlen_padded": padded}
        yield (
            "flash_attn_varlen_qkvpacked",
            [qkv, *[np.int32(bounds)] * 2],
            attrs,
            compute_packed_attention(qkv, row_ranges),
        )

    stack, bias = random_floats(2, 4, 5), random_floats(2, 5)
    yield "batch_fc", [X, stack, bias], {}, X @ stack + bias[:, None]
    groups, product = {"batch_sizes": [1, 2]}, np.concatenate([M[:1] @ stack[0], M[1:] @ stack[1]])
    yield "batched_gemm", [M, stack], groups | {"trans_lhs": False, "trans_rhs": False}, product
    yield "batched_gemm", [M, stack.swapaxes(1, 2)], groups | {"trans_lhs": False, "trans_rhs": True}, product
    product = np.stack([M[:1].T @ X[0, :1], M[1:].T @ X[0, 1:]])
    yield "batched_gemm", [M, X[0]], groups | {"trans_lhs": True, "trans_rhs": False}, product
    attrs = {"trans_x": False, "trans_y": True, "activation": "relu"}
    yield "fused_gemm_epilogue", [X, N.T, bias[0]], attrs, (X @ N + bias[0]).clip(0)
    yield "gemm_epilogue", [X, N, bias[0]], {"in_num_col_dims": 2}, X @ N + bias[0]
    yield (
        "fsp",
        {"x": IMAGE, "y": second_image[:, :3]},
        {},
        np.einsum("nahw,nbhw->nab", IMAGE, second_image[:, :3]) / 30,
    )
    lengths = np.linalg.norm(M, axis=1, keepdims=True) * np.linalg.norm(W)
    yield "cos_sim", {"x": M, "y": W[None]}, {}, M @ W[:, None] / lengths
    yield "apply_per_channel_scale", [M, W], {}, M * W

    yield "rms_norm", [X, M], {"normalized_shape": [3, 4], "epsilon": 1e-5}, normalize_rms(X, (1, 2)) * M
    for name in ("fast_rms_norm", "fused_rms_norm_ext"):
        yield name, [X, W], {"epsilon": 1e-5}, normalize_rms(X) * W
    yield "fast_ln", [X, W, B], {"epsilon": 1e-5}, apply_layer_norm(X, W, B)
    attrs = {"is_test": True, "epsilon": 1e-5, "data_format": "NHWC"}
    yield "sync_batch_norm", [X, B, W * W, W, B], attrs, (X - B) / np.sqrt(W * W + 1e-5) * W + B
    yield "fused_dropout_add", [X, Y], {"p": 0.25, "is_test": True, "mode": "downgrade_in_infer"}, X * 0.75 + Y
    attrs = {"dropout_rate": 0.25, "is_test": True, "dropout_implementation": "upscale_in_train", "ln_epsilon": 1e-5}
    yield "fused_bias_dropout_residual_layer_norm", [X, Y, W, W, B], attrs, apply_layer_norm(X + W + Y, W, B)
    yield "dropout_nd", {"x": X}, {"p": 0.25, "is_test": True, "mode": "downgrade_in_infer", "axis": [0]}, X * 0.75

    scaled, kernel = IMAGE * W[:, None, None] + B[:, None, None], W.reshape(4, 1, 1, 1)
    for name in ("depthwise_conv2d_bias", "conv2d_transpose_bias"):
        yield name, [IMAGE, kernel, B], {"groups": 4}, scaled
    yield "depthwise_conv3d_bias", [IMAGE[..., None], kernel[..., None], B], {"groups": 4}, scaled[..., None]

    yield "max_with_index", [X], {"dim": 1, "keepdim": False, "flatten": False}, (X.max(1), X.argmax(1))
    yield "min_with_index", [X], {"dim": 0, "keepdim": False, "flatten": True}, (X.min(), X.argmin())
    yield "topk_v1", {"x": M}, {"k": 2}, (-np.sort(-M)[:, :2], np.argsort(-M)[:, :2])
    unique_outputs = np.array([5, 2, 9]), np.int32([0, 1, 0, 2]), np.int32([2, 1, 1])
    yield "unique_with_counts", {"x": np.array([5, 2, 5, 9])}, {"dtype": "int32"}, unique_outputs
    yield "int_bincount", [np.array([[1, 3, 0], [3, 4, 9]])], {"low": 1, "high": 4, "dtype": 7}, np.int32([1, 0, 2])
    yield "restrict_nonzero", [M > 0], {"total_true_num": int((M > 0).sum())}, np.argwhere(M > 0)
    yield "index_select_strided", [X], {"index": 1, "axis": 1}, X[:, 1]
    yield "nansum", [np.float32([1, np.nan, 2])], {}, np.float32(3)

    yield "var", [X], {"axis": [1], "keepdim": False, "correction": 1.0}, X.var(1, ddof=1)
    yield "std", [X], {"axis": [], "keepdim": True, "correction": 0.0}, X.std(keepdims=True)

    yield "bpr_loss", {"x": M, "label": LABELS}, {}, compute_ranking_loss(M, LABELS)
    attrs = {"margin1": 1.1, "margin2": 0.5, "margin3": 0.2, "scale": 3.0}
    yield "margin_cross_entropy", [M / 2, LABELS], attrs, compute_arcface(M / 2, LABELS)

    for name in ("assign_out", "memcpy", "memcpy_d2h", "memcpy_h2d", "shadow_feed", "share_data"):
        yield name, [X], {}, X
    yield "copy_to", [X], {"blocking": True}, X
    yield "npu_identity", [X], {"format": 3}, X
    yield "depend", [X], {}, X
    yield "moving_average_abs_max_scale", [X], {"is_test": True}, X
    yield "shape_broadcast", {}, {"x": [2, 1, 3], "y": [4, 1]}, np.array([2, 4, 3])
    yield "sampling_id", {"x": np.eye(3, dtype="float32")[[2, 0]]}, {"seed": 1}, np.array([2, 0])
    yield "gather", [M, np.array([2, -1, 0])], {"axis": 1}, M[:, [2, 3, 0]]
    yield "print", [X], {"message": "x"}, X
    yield "trans_layout", [X], {"perm": [0, 2, 1]}, X.swapaxes(1, 2)
    yield "legacy_reshape", [X], {"shape": [0, -1]}, X.reshape(2, 12)
    yield "legacy_expand", {"x": X}, {"shape": [1, 2, 1]}, np.tile(X, (1, 2, 1))
    yield "legacy_diag", {"diagonal": W}, {}, np.diag(W)
    yield "view_dtype", [random_ints(5, dtype="int8")], {"dtype": "uint8"}, random_ints(5, dtype="int8").view("uint8")
    yield "grad_add", {"x": X, "y": Y}, {}, X + Y
    yield "minus", {"x": X, "y": Y}, {}, X - Y
    for name, expected_flag in (("isfinite", False), ("isinf", True), ("isnan", False)):
        yield f"legacy_{name}", {"x": WITH_INFINITY}, {}, np.bool_(expected_flag)
    for name, value in (("ones", 1), ("zeros", 0)):
        yield name, {}, {"shape": [2, 3], "dtype": "int32"}, np.full((2, 3), value, "int32")
    yield "fill", [X], {"value": 2.5}, np.full_like(X, 2.5)
    for name, value in (("ones_like", 1), ("zeros_like", 0), ("empty_like", 0), ("fill_zeros_like2", 0)):
        yield name, {"x": X}, {"dtype": "int32"}, np.full(X.shape, value, "int32")
    codes, table = random_ints(6, low=-128, high=128, dtype="int8"), random_floats(128)
    yield "dequantize_log", [codes, table], {}, np.where(codes < 0, -table[codes & 127], table[codes & 127])
    yield "dequantize_abs_max", [codes, np.float32([3])], {"max_range": 127.0}, codes * np.float32(3 / 127)


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "results"), [pytest.param(*case, id=case[0]) for case in generate_cases()]
)
def test_operator_matches_numpy_definition(name, inputs, attrs, results):
    lowest = mappers.create_registry()[name].mapper.get_min_opset(name)
    assert 17 in check_mapper(name, inputs, attrs, expected=lambda *_, **__: results, opsets=[lowest, 17])


@pytest.mark.parametrize(
    ("name", "attrs", "mean", "std"),
    [
        ("exponential", {"lam": 2.0}, 0.5, 0.5),
        ("gaussian_inplace", {"mean": 1.0, "std": 2.0, "seed": 1}, 1, 2),
        ("uniform_inplace", {"min": 1.0, "max": 4.0, "seed": 1}, 2.5, 0.75**0.5),
        ("random", {"from": 2, "to": 4}, 2.5, 0.5),
    ],
)
def test_random_operator_has_expected_mean_and_deviation(tmp_path, name, attrs, mean, std):
    ops = [make_pir_data(1, "x", [-1]), make_pir_op(name, [1], {2: make_pir_type([-1])}, **attrs), make_pir_fetch(2, 3)]
    (samples,) = run_onnx(paddlemap.export(write_pir(tmp_path / "model", ops)), {"x": np.zeros(100_000, "float32")})
    assert (samples.mean(), samples.std()) == pytest.approx((mean, std), rel=0.05)
