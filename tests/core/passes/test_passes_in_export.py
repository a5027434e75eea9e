"""For every built-in pass, a Paddle model whose export agrees with Paddle and changes if the pass is disabled."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx
import pytest

import paddlemap
from paddlemap.core.passes.infrastructure.choices import TuningChoices
from paddlemap.core.targets import TARGET_NAMES
from tests.core.targets.runtime_cases import RUNTIME_CASES
from tests.oracle import assert_close, create_feed, paddle, random_floats, random_ints, run_onnx, run_paddle, save_model

F, nn = paddle.nn.functional, paddle.nn
IMAGE, TOKENS = random_floats(2, 4, 6, 6), random_floats(2, 5, 8)


class Case(NamedTuple):
    function: object
    inputs: tuple = (IMAGE,)
    options: dict | None = None
    dynamic: object = False
    tolerance: float = 1e-4


def apply_conv(x, channel_count=4, kernel_size=1, **keywords):
    return nn.Conv2D(x.shape[1], channel_count, kernel_size, **{"padding": kernel_size // 2} | keywords)(x)


def apply_linear(x, width=8):
    return nn.Linear(x.shape[-1], width)(x)


def apply_upsample(x):
    return F.interpolate(x, scale_factor=2)


def run_loop(count, body, initial):
    def run_iteration(index, state):
        return index + 1, body(state)

    return paddle.static.nn.while_loop(
        lambda index, _: index < count, run_iteration, [paddle.zeros([], "int64"), initial]
    )[1]


def apply_attention(x):
    q, k, v = (apply_linear(x).reshape([2, 5, 2, 4]).transpose([0, 2, 1, 3]) for _ in range(3))
    return paddle.matmul(F.softmax(paddle.matmul(q, k, transpose_y=True) * 0.5), v).transpose([0, 2, 1, 3])


def mix_tokens(x):
    return apply_conv(F.relu(x.flatten(2).transpose([0, 2, 1])).transpose([0, 2, 1]).reshape([2, 4, 6, 6]))


def apply_decayed_conv(x):
    weight = random_floats(40, 4, 1, 1) * np.float32([1, 1, 1e-38, 1]).reshape(4, 1, 1)
    return apply_conv(x, 40, weight_attr=paddle.ParamAttr(initializer=nn.initializer.Assign(weight)))


def stack_array(x, count):
    array = paddle.tensor.create_array("float32")

    def run_iteration(index):
        paddle.tensor.array_write(x * index.astype("float32"), paddle.tensor.array_length(array), array)
        return [index + 1]

    paddle.static.nn.while_loop(lambda index: index < count, run_iteration, [paddle.zeros([1], "int64")])
    return paddle.concat(array)


def grow_rows(x, count):
    return run_loop(count, lambda rows: paddle.concat([rows, x]), paddle.zeros([paddle.shape(x)[0] * 0 + 1, 3]))


def make_target_case(target, function, *inputs, **keywords):
    return Case(function, inputs or (IMAGE,), {"target": target}, **keywords)


def make_onnxruntime_case(function, *inputs):
    return make_target_case("onnxruntime", function, *inputs)


def make_candidate_case(function, *inputs):
    return Case(function, inputs or (IMAGE,), {"target": "onnxruntime", "tune_from": {}})


def apply_pyramid(narrow, above):
    return apply_conv(apply_conv(narrow, 48, bias_attr=False) + apply_upsample(above), 4, 3)


CASES = {
    "fuse_hard_swish": Case(lambda x: x * F.relu6(x + 3) / 6),
    "factor_gated_residual": Case(lambda x: x + x * F.sigmoid(F.adaptive_avg_pool2d(x, 1))),
    "merge_parallel_convs": Case(lambda x: apply_conv(x, 4, 3) + apply_conv(x)),
    "fold_pad_into_conv": Case(lambda x: apply_conv(F.pad(x, [1, 0, 1, 0]), 4, 3)),
    "fold_slice_into_conv": Case(lambda x: apply_conv(x, 4, 3, padding=2, bias_attr=False)[:, :, 1:, 1:]),
    "fold_affine_after_conv": Case(lambda x: apply_conv(x) * 3 + 1),
    "fold_affine_before_conv": Case(lambda x: apply_conv(x * 3 + 1)),
    "merge_affine_chain": Case(lambda x: ((x + 1) * 3 - 2) / 5),
    "merge_consecutive_matmuls": Case(lambda x: apply_linear(apply_linear(x)), (TOKENS,)),
    "merge_sibling_matmuls": Case(apply_attention, (TOKENS,)),
    "push_down_gather": Case(lambda x: F.relu(apply_linear(x))[:, 0], (TOKENS,)),
    "transpose_before_flattening": Case(mix_tokens),
    "transpose_after_unflattening": Case(mix_tokens),
    "hoist_invariants": Case(lambda x, count: run_loop(count, lambda state: state + x.exp(), x), (IMAGE, np.array(2))),
    "merge_pointwise_convs": Case(lambda x: apply_conv(apply_conv(x))),
    "move_pointwise_conv_before_resize": Case(lambda x: apply_conv(apply_upsample(x)), (random_floats(1, 32, 3, 3),)),
    "flush_tiny_weights_to_zero": Case(apply_decayed_conv),
    "fold_gate_offset": make_onnxruntime_case(lambda x: F.hardsigmoid(apply_conv(x)) + 1),
    "move_pool_before_expanding_conv": make_onnxruntime_case(
        lambda x: F.adaptive_avg_pool2d(apply_conv(x, 24, bias_attr=False), 1)
    ),
    "decompose_channel_softmax": make_onnxruntime_case(lambda x: F.softmax(x, 1)),
    "fuse_attention": make_onnxruntime_case(apply_attention, TOKENS),
    "cancel_layout_changes": make_onnxruntime_case(apply_attention, TOKENS),
    "prevent_skip_layer_norm_fusion": make_onnxruntime_case(lambda x: nn.LayerNorm(8)(x + F.relu(x)), TOKENS),
    "distribute_conv_over_pyramid_sum": make_onnxruntime_case(apply_pyramid, IMAGE, random_floats(2, 48, 3, 3)),
    "move_conv_before_nearest_resize": make_onnxruntime_case(
        lambda x: apply_conv(apply_upsample(x), 4, 3), random_floats(1, 48, 3, 3)
    ),
    "merge_transposed_convs": make_onnxruntime_case(
        lambda x: nn.Conv2DTranspose(4, 1, 2, 2)(F.relu(nn.Conv2DTranspose(4, 4, 2, 2)(x)))
    ),
    "apply_winograd": make_candidate_case(lambda x: apply_conv(x, 64, 3), random_floats(1, 64, 16, 16)),
    "apply_winograd_to_narrow_conv": make_candidate_case(lambda x: apply_conv(x, 32, 3), random_floats(1, 32, 16, 16)),
    "resize_by_matmul": make_candidate_case(lambda x: F.interpolate(x, [9, 14], mode="bilinear")),
    "expand_gate_in_blocked_layout": make_candidate_case(lambda x: x * F.adaptive_avg_pool2d(x, 1)),
    "move_argmax_axis_last": make_candidate_case(lambda x: x.argmax(1)),
    "gather_pixels_channels_last": make_onnxruntime_case(
        lambda x, indices: x.gather(indices, 2).gather(indices, 3), random_floats(1, 16, 4, 4), np.array([3, 0, 0])
    ),
    "replace_tile_with_expand": Case(lambda x: x[:, :1].tile([1, 3, 1, 1])),
    "move_pointwise_conv_before_broadcast": Case(
        lambda x: apply_conv(paddle.concat([F.adaptive_avg_pool2d(x, 1).tile([1, 1, 6, 6]), x], 1))
    ),
    "merge_linear_into_pointwise_conv": Case(
        lambda x: apply_conv(apply_linear(x).transpose([0, 2, 1]).reshape([2, 8, 1, 5])), (TOKENS,)
    ),
    "prevent_runtime_conv_folding": Case(lambda x: paddle.floor(F.conv2d(x, paddle.ones([1, 4, 1, 1])) * 7)),
    "preserve_sigmoid_tails": Case(lambda x: F.sigmoid(x).log()),
    "align_channels": make_onnxruntime_case(lambda x: apply_conv(F.relu(apply_conv(x, 10)))),
    "convert_affine_to_batch_norm": make_onnxruntime_case(lambda x: F.relu(apply_conv(x)) * 2 + 1),
    "convert_to_float16": Case(apply_conv, options={"fp16": True}, tolerance=1e-2),
    "narrow_indices": make_target_case("horizon-j6b", lambda x: (x.argmax(1) + 1).astype("float32")),
    "write_default_attributes": make_target_case("tensorrt", lambda x: F.leaky_relu(apply_conv(x))),
    "fold_long_range": make_target_case(
        "rknn", lambda x: (paddle.arange(1_100_000, dtype="float32") * x).max(), random_floats(1)
    ),
    "replace_shared_gathers": make_target_case(
        "rknn",
        lambda x: paddle.gather(x, x.sum([0, 2]).argsort(), 1) - paddle.gather(x, x.max([0, 2]).argsort(), 1),
        TOKENS,
    ),
    "mask_padded_steps": make_target_case(
        "openvino",
        lambda x, lengths: nn.LSTM(8, 4)(x, sequence_length=lengths)[0],
        *(TOKENS, random_ints(2, low=1, high=5)),
        dynamic=[[0], [0]],
    ),
    "select_portable_forms": Case(lambda x: (x < 0.5).astype("float32")),
    "pack_sequences": make_target_case("openvino", stack_array, random_floats(2, 3), np.array([2])),
    "make_loop_carried_shapes_dynamic": make_target_case("openvino", grow_rows, random_floats(2, 3), np.array(2)),
    "make_roi_width_static": make_target_case(
        "openvino",
        lambda x, boxes, counts: paddle.vision.ops.roi_align(x, boxes, counts, 2, sampling_ratio=2),
        *(IMAGE, np.float32([[0, 0, 3, 3], [1, 1, 4, 5]]), np.int32([1, 1])),
        dynamic=[False, [0], False],
    ),
}
# No mapper emits these patterns, so they come from an ONNX file.
ONNX_CASES = {
    "decompose_unsupported_operators": ("rknn", "(float[2] x) => (float[2] y) { y = Ceil(x) }"),
    "sort_top_k": (
        "tensorrt",
        "(float[2] x) => (float[1] y) <int64[1] k = {1}> { y, i = TopK<sorted = 0>(x, k) }",
    ),
}
TESTED_ELSEWHERE = {
    "share_grouped_heads",  # this and the next two with the transformer operators
    "canonicalize_rms_normalization",
    "fuse_runtime_rotary_embedding",
    "pad_proposals",  # with the padding
    "prevent_runtime_weight_quantization",  # with the quantization mappers
    "avoid_int8_matmul_saturation",  # with the quantization mappers
    "make_expand_rank_static",  # with the OpenVINO target
}


def test_every_pass_has_a_case():
    names = {
        name
        for target in TARGET_NAMES
        for name in paddlemap.export(list_passes=True, target=target, fp16=True, tune=True)
    }
    assert names == {*CASES, *ONNX_CASES, *TESTED_ELSEWHERE, *(name.partition(":")[0] for name in RUNTIME_CASES)}


def get_graph(model):
    return onnx.load_from_string(model).graph


@pytest.mark.parametrize("name", CASES)
def test_export_applies_pass(name, tmp_path, monkeypatch):
    monkeypatch.setattr(TuningChoices, "should_apply", lambda *_: True)
    case = CASES[name]
    program, feed = save_model(case.function, case.inputs, tmp_path, case.dynamic), create_feed(case.inputs)
    model = paddlemap.export(program, **case.options or {})
    with suppress(paddlemap.PaddlemapError):  # without a legalization, the target may refuse the model
        assert get_graph(model) != get_graph(paddlemap.export(program, disable_pass=name, **case.options or {}))
    assert_close(run_onnx(model, feed), run_paddle(program, feed), case.tolerance)


@pytest.mark.parametrize("name", ONNX_CASES)
def test_optimize_applies_pass(name, tmp_path):
    (target, text), path = ONNX_CASES[name], tmp_path / "model.onnx"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> main {text}'), path)
    model, feed = paddlemap.optimize(path, target=target), {"x": random_floats(2), "shape": np.array([3, 2])}
    assert get_graph(model) != get_graph(paddlemap.optimize(path, target=target, disable_pass=name))
    assert_close(run_onnx(model, feed), run_onnx(path, feed))


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: paddle.floor((x - 10) / 100 * 10),
        lambda x: (x / 100 * 1000).astype("int64"),
        lambda x: (x + 1) / 49 * 7 * 7 >= x + 1,
        lambda x: paddle.floor(F.conv2d(x, paddle.ones([1, 1, 2, 2])) / 49 * 7),
    ],
)
def test_scalar_arithmetic_keeps_its_rounding_before_a_discontinuous_operator(function, target, tmp_path):
    inputs = [np.arange(256, dtype="float32").reshape(1, 1, 16, 16)]
    program = save_model(function, inputs, tmp_path)
    actual = run_onnx(paddlemap.export(program, target=target), create_feed(inputs))
    assert_close(actual, run_paddle(program, create_feed(inputs)), tolerance=0)
