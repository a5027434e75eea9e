"""Operators that neither Paddle runs on a CPU, against their definitions in numpy.

A CPU build of Paddle 3 does not even save them, so their programs are written here; Paddle 2.6 saves some.
"""

import math

import numpy as np
import onnx
import pytest

import paddlemap
from tests import programs
from tests.oracle import (
    SAVES_PIR,
    append_legacy_op,
    assert_close,
    create_feed,
    paddle,
    random_floats,
    run_onnx,
    save_model,
)

needs_legacy = pytest.mark.skipif(SAVES_PIR, reason="only Paddle 2 saves it on a CPU")
Q, K, V = random_floats(2, 3, 4, 8), random_floats(2, 5, 2, 8), random_floats(2, 5, 2, 8, seed=1)
X = random_floats(2, 3, 8)
HALVED_TABLES = np.tile(random_floats(2, 1, 3, 1, 4), 2)
BOUNDS = np.array([0, 1, 3], "int32"), np.array([0, 2, 5], "int32")


@pytest.fixture
def export_and_run(tmp_path):
    return lambda fn, *inputs: run_onnx(paddlemap.export(save_model(fn, inputs, tmp_path)), create_feed(inputs))


@pytest.fixture
def run_pir_op(tmp_path):
    """Runs one operator for its first result. The first operand is the input, and the others are weights."""

    def run_operator(name, x, *weight_arrays, dynamic_rank=0, fused_op=None, **attrs):
        weights = {f"w{i}": array for i, array in enumerate(weight_arrays, 2) if array is not None}
        operands = [0 if array is None else i for i, array in enumerate(weight_arrays, 2)]
        ops = [programs.make_pir_parameter(int(key[1:]), key, array) for key, array in weights.items()]
        ops += [
            programs.make_pir_data(1, "x", [-1] * dynamic_rank + list(x.shape[dynamic_rank:]), x.dtype),
            programs.make_pir_op(name, [1, *operands], {98: programs.make_pir_type([-1], x.dtype)}, **attrs),
            programs.make_pir_fetch(98, 99),
        ]
        model = paddlemap.export(programs.write_pir(tmp_path / "model", ops, weights), opset=23 if fused_op else None)
        assert not fused_op or fused_op in [node.op_type for node in onnx.load_from_string(model).graph.node]
        return run_onnx(model, {"x": x})

    return run_operator


@pytest.fixture
def run_legacy_op(tmp_path):
    def run_operator(name, inputs, result="Out", **attrs):
        variables = [programs.make_legacy_var(port, array.shape, array.dtype) for port, array in inputs.items()]
        ops = [programs.make_legacy_feed(port, col) for col, port in enumerate(inputs)]
        ops += [
            programs.make_legacy_op(name, {p: p for p in inputs}, {result: "y"}, **attrs),
            programs.make_legacy_fetch("y"),
        ]
        block = programs.make_legacy_block([*variables, programs.make_legacy_var("y")], ops)
        return run_onnx(paddlemap.export(programs.write_legacy(tmp_path / "model", [block])), inputs)

    return run_operator


def assert_all_close(actual, *expected, tolerance=1e-4):
    assert_close(actual, [array.astype(actual[0].dtype) for array in expected], tolerance)


def compute_softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def compute_attention(q, k, v, bias=0, scale=None):
    """Of [batch, sequence, heads, size] arrays."""
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[-1] ** -0.5)
    return np.einsum("bhqk,bkhd->bqhd", compute_softmax(scores + bias), v)


def create_causal_bias(queries, keys):
    return np.triu(np.full((queries, keys), -np.inf), 1)


def apply_layer_norm(x, scale, bias):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + bias


def compute_gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


def test_causal_flash_attention_matches_numpy(run_pir_op):
    k, v = K[:, :3], V[:, :3]
    actual = run_pir_op("flash_attn", Q, k, v, None, None, dynamic_rank=1, dropout=0.1, causal=True, is_test=True)
    assert_all_close(actual, compute_attention(Q, k, v, create_causal_bias(3, 3)))


def test_causal_flash_attention_of_paddle_3_rejects_unequal_lengths(run_pir_op):
    with pytest.raises(paddlemap.PaddlemapError, match="use a mask"):
        run_pir_op("flash_attn", Q, K, V, None, None, causal=True)
    with pytest.raises(paddlemap.PaddlemapError, match="use a mask"):
        run_pir_op("flash_attn_unpadded", Q[0], K[0], V[0], *BOUNDS, *[None] * 4, scale=0.3, causal=True)


def test_causal_flash_attention_of_paddle_2_starts_at_the_first_key(run_legacy_op):
    actual = run_legacy_op("flash_attn", {"q": Q, "k": K, "v": V}, "out", causal=True)
    assert_all_close(actual, compute_attention(Q, K, V, create_causal_bias(3, 5)))
    inputs = {"q": Q[0], "k": K[0], "v": V[0], "cu_seqlens_q": BOUNDS[0], "cu_seqlens_k": BOUNDS[1]}
    actual = run_legacy_op("flash_attn_unpadded", inputs, "out", scale=8**-0.5, causal=True)
    assert_all_close(
        actual,
        np.concatenate(
            [V[0, :1].repeat(2, 1), compute_attention(Q[:1, 1:], K[:1, 2:], V[:1, 2:], create_causal_bias(2, 3))[0]]
        ),
    )


def test_flash_attention_gives_zeros_where_the_mask_leaves_no_key(run_pir_op):
    mask = np.zeros((2, 1, 3, 5), "float32")
    mask[1, 0, 0] = -np.inf
    expected = compute_attention(Q, K, V)
    expected[1, 0] = 0
    assert_all_close(run_pir_op("flash_attn", Q, K, V, None, mask), expected)


def test_attention_rejects_training_dropout(run_pir_op):
    with pytest.raises(paddlemap.PaddlemapError, match="eval"):
        run_pir_op("flash_attn", Q, K, V, None, None, dropout=0.1, is_test=False)


def test_packed_flash_attention_matches_numpy(run_pir_op):
    qkv, mask = random_floats(2, 3, 4, 2, 8), random_floats(2, 1, 3, 3)
    actual = run_pir_op("flash_attn_qkvpacked", qkv, None, mask)
    assert_all_close(actual, compute_attention(qkv[:, :, :2].reshape(2, 3, 4, 8), qkv[:, :, 2], qkv[:, :, 3], mask))


def test_unpadded_flash_attention_matches_numpy(run_pir_op):
    actual = run_pir_op("flash_attn_unpadded", Q[0], K[0], V[0], *BOUNDS, *[None] * 4, scale=0.3)
    first = compute_attention(Q[:1, :1], K[:1, :2], V[:1, :2], 0, 0.3)
    second = compute_attention(Q[:1, 1:], K[:1, 2:], V[:1, 2:], 0, 0.3)
    assert_all_close(actual, np.concatenate([first[0], second[0]]))


def test_memory_efficient_attention_matches_numpy(run_pir_op):
    q, bias = Q[:, :, :2], random_floats(2, 2, 3, 5)
    actual = run_pir_op(
        "memory_efficient_attention", q, K, V, bias, *[None] * 6, causal=True, dropout_p=0.0, scale=-1.0, is_test=True
    )
    assert_all_close(actual, compute_attention(q, K, V, bias + create_causal_bias(3, 5)))


def test_cudnn_attention_matches_numpy(run_pir_op):
    attrs = {"scaling_factor": 0.3, "dropout_probability": 0.1, "mask_type_str": "causal"}
    assert_all_close(
        run_pir_op("fused_dot_product_attention", Q, K, V, *[None] * 3, **attrs),
        compute_attention(Q, K, V, create_causal_bias(3, 5), 0.3),
    )


def test_variable_length_attention_matches_numpy(run_pir_op):
    operands = *(x.swapaxes(1, 2) for x in (Q, K, V)), np.array([[3], [2]], "int32"), np.array([[5], [4]], "int32")
    actual = run_pir_op("variable_length_memory_efficient_attention", *operands, None, scale=8**-0.5, causal=False)
    expected = compute_attention(Q, K, V)
    expected[1] = compute_attention(Q[1:], K[1:, :4], V[1:, :4])
    expected[1, 2:] = 0
    assert_all_close(actual, expected.swapaxes(1, 2))


def test_masked_softmax_matches_numpy(export_and_run):
    x, mask = random_floats(2, 2, 4, 4), random_floats(2, 1, 4, 4)
    incubate = paddle.incubate
    actual = export_and_run(
        lambda x, m: (incubate.softmax_mask_fuse(x, m), incubate.softmax_mask_fuse_upper_triangle(x)), x, mask
    )
    assert_all_close(actual, compute_softmax(x + mask), compute_softmax(x + create_causal_bias(4, 4)))


@pytest.mark.parametrize("is_neox_style", [False, True])
def test_rotary_embedding_matches_numpy(run_pir_op, is_neox_style):
    sin, cos, positions = random_floats(1, 3, 1, 8), random_floats(1, 3, 1, 8, seed=1), np.array([[2, 0, 1], [1, 1, 0]])
    actual = run_pir_op(
        "fused_rotary_position_embedding", Q, None, None, sin, cos, positions, use_neox_rotary_style=is_neox_style
    )
    pairs = np.stack([-Q[..., 1::2], Q[..., ::2]], -1).reshape(Q.shape)
    rotated = pairs if is_neox_style else np.concatenate([-Q[..., 4:], Q[..., :4]], -1)
    assert_all_close(actual, Q * cos[0][positions] + rotated * sin[0][positions])


def test_rotary_embedding_copies_features_beyond_table_width(run_pir_op):
    sin, cos = random_floats(1, 3, 1, 4), random_floats(1, 3, 1, 4, seed=1)
    actual = run_pir_op("fused_rotary_position_embedding", Q, None, None, sin, cos, None, use_neox_rotary_style=False)
    rotated = Q[..., :4] * cos + np.concatenate([-Q[..., 2:4], Q[..., :2]], -1) * sin
    assert_all_close(actual, np.concatenate([rotated, Q[..., 4:]], -1))


def test_rotary_embedding_without_tables_matches_numpy(run_pir_op):
    rotations = np.exp(1j * np.arange(3)[:, None, None] * 1e4 ** (-np.arange(4) / 4))
    actual = run_pir_op("fused_rotary_position_embedding", Q, *[None] * 5, dynamic_rank=2)
    assert_all_close(actual, (Q.view("complex64") * rotations).view("float64"))


@pytest.mark.parametrize(
    ("name", "operands", "attrs", "fused_op"),
    [
        ("flash_attn", [K[:, :3], V[:, :3], None, None], {"causal": True, "is_test": True}, "Attention"),
        ("fused_rms_norm_ext", [random_floats(8)], {"epsilon": 1e-5}, "RMSNormalization"),
        (
            "fused_rotary_position_embedding",
            [None, None, *HALVED_TABLES, None],
            {"use_neox_rotary_style": False},
            "RotaryEmbedding",
        ),
        ("fused_rotary_position_embedding", [None] * 5, {"dynamic_rank": 2}, "RotaryEmbedding"),
    ],
)
def test_fused_operator_becomes_one_of_opset_23(run_pir_op, name, operands, attrs, fused_op):
    assert_close(run_pir_op(name, Q, *operands, fused_op=fused_op, **attrs), run_pir_op(name, Q, *operands, **attrs))


@pytest.mark.parametrize("pre_layer_norm", [False, True])
def test_fused_attention_matches_numpy(run_legacy_op, pre_layer_norm):
    qkv, out, scale, bias, mask = (
        random_floats(3, 2, 4, 8),
        random_floats(8, 8),
        random_floats(8),
        random_floats(8, seed=1),
        random_floats(2, 2, 3, 3),
    )
    inputs = {"X": X, "QKVW": qkv, "SrcMask": mask, "OutLinearW": out, "OutLinearBias": bias}
    inputs |= {"LnScale": scale, "LnBias": bias} if pre_layer_norm else {"Ln2Scale": scale, "Ln2Bias": bias}
    attrs = {"pre_layer_norm": pre_layer_norm, "epsilon": 1e-5, "ln_epsilon": 1e-5, "is_test": True, "num_heads": -1}
    for name in ("dropout", "attn_dropout"):
        attrs |= {f"{name}_rate": 0.5, f"{name}_implementation": "upscale_in_train", f"{name}_seed": 0}
    heads = np.einsum("bse,thde->tbshd", apply_layer_norm(X, scale, bias) if pre_layer_norm else X, qkv)
    y = X + compute_attention(*heads, mask).reshape(X.shape) @ out + bias
    assert_all_close(
        run_legacy_op("fused_attention", inputs, "Y", **attrs),
        y if pre_layer_norm else apply_layer_norm(y, scale, bias),
    )


@pytest.mark.parametrize("pre_layer_norm", [False, True])
def test_fused_feedforward_matches_numpy(run_legacy_op, pre_layer_norm):
    linear1_weight, linear2_weight, scale, bias = (
        random_floats(8, 6),
        random_floats(6, 8),
        random_floats(8),
        random_floats(8, seed=1),
    )

    inputs = {"X": X, "Linear1Weight": linear1_weight, "Linear2Weight": linear2_weight, "Linear2Bias": bias}
    inputs |= {"Ln1Scale": scale, "Ln1Bias": bias, "Ln2Scale": scale, "Ln2Bias": bias}
    attrs = {"pre_layer_norm": pre_layer_norm, "act_method": "gelu", "is_test": True}
    for n in (1, 2):
        attrs |= {f"dropout{n}_rate": n / 10, f"dropout{n}_implementation": "downgrade_in_infer"}
        attrs |= {f"dropout{n}_seed": 0, f"ln{n}_epsilon": 1e-5}
    y = (
        X
        + (
            compute_gelu((apply_layer_norm(X, scale, bias) if pre_layer_norm else X) @ linear1_weight)
            * 0.9
            @ linear2_weight
            + bias
        )
        * 0.8
    )
    assert_all_close(
        run_legacy_op("fused_feedforward", inputs, **attrs), y if pre_layer_norm else apply_layer_norm(y, scale, bias)
    )


def test_fused_layer_norm_without_weights_only_adds_if_it_has_a_residual(run_pir_op):
    attrs = {"epsilon": 1e-5, "begin_norm_axis": 2, "residual_alpha": 0.5}
    assert_all_close(run_pir_op("fused_bias_residual_layernorm", X, *[None] * 4, **attrs), apply_layer_norm(X, 1, 0))
    assert_all_close(run_pir_op("fused_bias_residual_layernorm", X, None, X, None, None, **attrs), X * 1.5)


@pytest.mark.parametrize("name", ["fast_rms_norm", "fused_rms_norm_ext"])
def test_fast_norms_give_the_dtype_of_their_scale(run_pir_op, name):
    x, scale = X.astype("float16").astype("float32"), random_floats(8)
    expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale
    assert_close(run_pir_op(name, x.astype("float16"), scale, epsilon=1e-5), [expected])


def test_fused_bias_act_matches_numpy(run_pir_op):
    y = X[0] + random_floats(8)
    actual = run_pir_op("fused_bias_act", X[0], random_floats(8), *[None] * 3, act_method="geglu")
    assert_all_close(actual, compute_gelu(y[:, :4]) * y[:, 4:])


@pytest.mark.skipif(not SAVES_PIR, reason="Paddle 2 packs without groups")
@pytest.mark.parametrize(("bits", "arch", "group"), [(8, 80, -1), (8, 70, -1), (4, 80, -1), (4, 70, 64), (8, 86, 64)])
def test_weight_only_linear_unpacks_paddle_weight(run_pir_op, bits, arch, group):
    qmax = 2 ** (bits - 1) - 1
    quantized = np.random.default_rng(0).integers(-qmax, qmax + 1, (128, 32))
    quantized[::64] = qmax
    matrix, x = (quantized * 2.0 ** -(np.arange(32) % 3)).astype("float16"), random_floats(2, 128, dtype="float16")
    packed, scale = paddle._C_ops.weight_quantize(paddle.to_tensor(matrix), f"weight_only_int{bits}", arch, group)
    attrs = {"weight_dtype": f"int{bits}", "arch": arch, "group_size": group}
    actual = run_pir_op("weight_only_linear", x, packed.numpy(), None, scale.numpy(), **attrs)
    assert_all_close(actual, x.astype("float64") @ matrix, tolerance=2e-3)


@pytest.mark.skipif(not SAVES_PIR, reason="Paddle 2 packs without groups")
@pytest.mark.parametrize(("algo", "qmax"), [("weight_only_int8", 127), ("weight_only_int4", 7)])
def test_weight_dequantize_unpacks_paddle_weight(tmp_path, algo, qmax):
    matrix = np.random.default_rng(0).integers(-qmax, qmax + 1, (128, 32)).astype("float16")
    matrix[0] = qmax
    packed, scale = (part.numpy() for part in paddle._C_ops.weight_quantize(paddle.to_tensor(matrix), algo, 80, -1))
    ops = [
        programs.make_pir_parameter(1, "w", packed),
        programs.make_pir_data(2, "x", scale.shape, scale.dtype),
        programs.make_pir_op("weight_dequantize", [1, 2], {3: programs.make_pir_type([-1], scale.dtype)}, algo=algo),
        programs.make_pir_fetch(3, 4),
    ]
    model = paddlemap.export(programs.write_pir(tmp_path / "model", ops, {"w": packed}))
    assert_all_close(run_onnx(model, {"x": scale}), matrix)


def test_strided_views_match_numpy(run_pir_op):
    actual = run_pir_op("as_strided", X, dims=[3, 2], stride=[5, 2], offset=8)
    assert_all_close(actual, np.lib.stride_tricks.as_strided(X.ravel()[2:], (3, 2), (20, 8)))
    assert_all_close(run_pir_op("view_shape", X, dims=[4, -1]), X.reshape(4, -1))
    assert_all_close(run_pir_op("view_slice", X, begin_idx=1, end_idx=2), X[1:2])


@needs_legacy
def test_tensor_unfold_matches_numpy(export_and_run):
    actual = export_and_run(
        lambda x: append_legacy_op("tensor_unfold", {"input": x}, {"axis": 1, "size": 2, "step": 2}, "out"), K
    )
    assert_all_close(actual, np.lib.stride_tricks.sliding_window_view(K, 2, 1)[:, ::2])


@needs_legacy
def test_cudnn_lstm_with_flat_weights_matches_paddle_lstm(export_and_run):
    lstm, h = paddle.nn.LSTM(8, 4, 2, "bidirect", time_major=True), random_floats(4, 3, 4)
    parameters = [p.numpy() for p in lstm.parameters()]
    flat = np.concatenate([p.ravel() for p in sorted(parameters, key=lambda p: -p.ndim)])
    attrs = {"hidden_size": 4, "num_layers": 2, "is_bidirec": True, "is_test": True, "input_size": 8}

    def build_lstm(x, h, w):
        ports = ["Out", "LastH", "LastC", "Reserve", "StateOut"]
        return append_legacy_op("cudnn_lstm", {"Input": x, "InitH": h, "InitC": h, "W": w}, attrs, ports)[:3]

    expected = paddle.utils.flatten(lstm(paddle.to_tensor(X), (paddle.to_tensor(h),) * 2))
    assert_all_close(export_and_run(build_lstm, X, h, flat), *(tensor.numpy() for tensor in expected))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
def test_pad2d_matches_numpy(run_legacy_op, mode):
    actual = run_legacy_op("pad2d", {"X": Q}, paddings=[1, 0, 2, 3], mode=mode, data_format="NHWC")
    assert_all_close(actual, np.pad(Q, [(0, 0), (1, 0), (2, 3), (0, 0)], mode))


def test_paddle_1_only_operators_match_numpy(run_legacy_op):
    small_input, ids = X[:1, :, :4], np.array([[2], [0]])
    assert_all_close(run_legacy_op("one_hot", {"X": ids}, depth=3), np.eye(3)[ids[:, 0]])
    assert_all_close(
        run_legacy_op("expand_as", {"X": small_input, "target_tensor": X}), np.tile(small_input, (2, 1, 2))
    )
    assert_all_close(run_legacy_op("crop", {"X": X, "Y": small_input}, offsets=[1, 0, 2]), X[1:, :, 2:6])
    actual = run_legacy_op("pad_constant_like", {"X": X, "Y": small_input}, pad_value=2.0)
    assert_all_close(actual, np.pad(small_input, [(0, 1), (0, 0), (0, 4)], constant_values=2))


def test_channel_wise_quantize_abs_max_matches_numpy(run_legacy_op):
    actual = run_legacy_op("fake_channel_wise_quantize_abs_max", {"X": X}, quant_axis=1)
    assert_all_close(actual, np.round(X / abs(X).max((0, 2), keepdims=True) * 127))


@pytest.mark.parametrize(
    ("name", "operands", "attrs", "message"),
    [
        ("flash_attn", [Q, K[:, :, :1].repeat(3, 2), V, None, None], {}, "cannot share"),
        ("fused_rotary_position_embedding", [Q, *[None] * 5], {"rotary_emb_base": 0.0}, "positive"),
        ("prior_box", [Q, Q], {"min_sizes": [1.0] * 300, "variances": [0.1] * 4}, "more than 256"),
    ],
)
def test_export_rejects_invalid_arguments(run_pir_op, name, operands, attrs, message):
    with pytest.raises(paddlemap.PaddlemapError, match=message):
        run_pir_op(name, *operands, **attrs)


def test_cudnn_lstm_rejects_too_many_layers(run_legacy_op):
    inputs = {"Input": X, "InitH": X[:1], "InitC": X[:1], "W": X}
    with pytest.raises(paddlemap.PaddlemapError, match="the limit is 100"):
        run_legacy_op("cudnn_lstm", inputs, hidden_size=8, num_layers=10**9)


def test_dequantize_linear_rejects_group_scales(run_pir_op):
    with pytest.raises(paddlemap.PaddlemapError, match="6 scales"):
        run_pir_op(
            "dequantize_linear", X.astype("int8"), random_floats(2, 3), random_floats(2, 3), None, None, quant_axis=1
        )


def test_quantize_linear_takes_range_from_qmax(run_pir_op):
    """Paddle 3's predictor deletes these operators. Its kernel reads neither the zero point nor qmin."""
    scale = np.array([0.7, 1.3, 1.9], "float32")
    operands = X, scale, np.ones(3, "float32"), None, None
    actual = run_pir_op("quantize_linear", *operands, quant_axis=1, qmin=-3, qmax=7)
    assert_all_close(actual, np.round(X / scale[:, None] * 7).clip(-8, 7))
