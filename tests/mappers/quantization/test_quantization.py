import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.oracle import SAVES_PIR, Row, append_legacy_op, check, paddle, parametrize_rows, random_floats, random_ints

pytestmark = pytest.mark.skipif(SAVES_PIR, reason="Paddle 3's predictor deletes these operators")
X = random_floats(2, 3, 4, 4)
TIES = np.arange(-130, 130, 0.5, dtype="float32")


def create_weight(values):
    return paddle.assign(np.asarray(values, "float32"))


def append_linear_op(name, x, scale, axis=-1, bits=8, round_type=0):
    scale, zero = create_weight(scale), create_weight(np.zeros(len(scale)))
    attrs = {"quant_axis": axis, "bit_length": bits, "round_type": round_type}
    return append_legacy_op(name, {"X": x, "Scale": scale, "ZeroPoint": zero}, attrs, "Y")


def quantize_and_dequantize(x, *arguments):
    return append_linear_op("dequantize_linear", append_linear_op("quantize_linear", x, *arguments), *arguments)


def append_fake_quantize(name, x, scale=None, **attrs):
    inputs = {"X": x} if scale is None else {"X": x, "InScale": create_weight([scale])}
    return append_legacy_op(
        f"fake_{name}", inputs, attrs if scale is None else {"is_test": True, **attrs}, ["Out", "OutScale"]
    )[0]


def convolve_then_dequantize(x):
    y = paddle.nn.functional.conv2d(
        append_fake_quantize("quantize_range_abs_max", x, 1.7),
        create_weight(random_ints(2, 3, 3, 3, low=-127, high=128)),
    )
    scales = [create_weight([0.3, 0.9]), create_weight([1.7])]
    return append_legacy_op("fake_channel_wise_dequantize_max_abs", {"X": y, "Scales": scales}, {"quant_bits": [8, 8]})


@parametrize_rows(
    *(Row(f"halves-{kind}", lambda x, k=kind: quantize_and_dequantize(x, [127], -1, 8, k), TIES) for kind in (0, 1)),
    Row("zero-scale", lambda x: quantize_and_dequantize(x, [1.1, 0, 0.7], 1), X, dynamic=[[0]]),
    Row("not-whole", lambda x: append_linear_op("dequantize_linear", x, [1.3]), X),
    *(
        Row(name, lambda x, n=name: append_fake_quantize(n, x, 1.3), X)
        for name in (
            "quantize_range_abs_max",
            "quantize_moving_average_abs_max",
            "quantize_dequantize_moving_average_abs_max",
        )
    ),
    *(
        Row(
            name,
            lambda x, n=name: (append_fake_quantize(n, x), x + append_fake_quantize(n, create_weight(X))),
            X,
            dynamic=[[2]],
        )
        for name in ("quantize_abs_max", "quantize_dequantize_abs_max", "channel_wise_quantize_dequantize_abs_max")
    ),
    Row(
        "dequantize_max_abs",
        lambda x: append_legacy_op(
            "fake_dequantize_max_abs", {"X": x, "Scale": create_weight([3])}, {"max_range": 127.0}
        ),
        X,
    ),
)
def test_quantization_operator_matches_paddle(row):
    row.check()


@given(st.sampled_from([-1, 0, 1]), st.sampled_from([4, 8, 12]), st.integers(0, 1), st.integers(0, 99))
def test_quantize_linear_matches_paddle_for_any_axis_and_bit_length(axis, bits, round_type, seed):
    scale = random_floats(1 if axis < 0 else X.shape[axis], low=0.5, high=2.5, seed=seed)
    check(lambda x: quantize_and_dequantize(x, scale, axis, bits, round_type), X, dynamic=[[2, 3]], opsets=[13, 21])


def get_8_bit_weight_shapes(model):
    return [
        tuple(tensor.dims)
        for tensor in model.graph.initializer
        if tensor.data_type in (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
    ]


def test_quantized_conv_stores_8_bit_weight():
    def convolve_quantized(x):
        quantized_weight = create_weight(random_ints(2, 3, 3, 3, low=-128, high=128))
        return paddle.nn.functional.conv2d(
            quantize_and_dequantize(x, [1.9]), append_linear_op("dequantize_linear", quantized_weight, [0.3, 0.9], 0)
        )

    model = check(convolve_quantized, X, dynamic=False)
    assert sorted(node.op_type for node in model.graph.node) == ["Conv", *["DequantizeLinear"] * 2, "QuantizeLinear"]
    assert (2, 3, 3, 3) in get_8_bit_weight_shapes(model)


@pytest.mark.parametrize(
    "apply_weight",
    [
        lambda x, w: paddle.nn.functional.conv2d(x, w),
        lambda x, w: paddle.nn.functional.conv2d_transpose(x.transpose([0, 1, 3, 2]), w),
        lambda x, w: x.reshape([-1, 3]) @ w.reshape([3, 27]) + w.flatten()[:27],
    ],
)
def test_float_weight_between_quantized_activations_is_not_quantized(apply_weight):
    weight = random_floats(3, 3, 3, 3) / 4
    weight[0, 0, 0, 0] = 30  # an 8-bit weight would lose the others
    check(
        lambda x: quantize_and_dequantize(
            apply_weight(quantize_and_dequantize(x, [1.9]), create_weight(weight)), [2.3]
        ),
        X,
        dynamic=False,
    )


def test_dequantize_after_conv_moves_to_operands():
    model = check(convolve_then_dequantize, X, dynamic=False)
    assert model.graph.node[-1].op_type == "Conv"
    assert (2, 3, 3, 3) in get_8_bit_weight_shapes(model)


def multiply_quantized(x, quantizes_input):
    quantized_weight = create_weight(random_ints(64, 32, low=-127, high=128))
    return (quantize_and_dequantize(x, [2.1]) if quantizes_input else x) @ append_linear_op(
        "dequantize_linear", quantized_weight, random_floats(32, low=0.5), 1
    )


@pytest.mark.parametrize(("quantizes_input", "stored"), [(True, "UINT8"), (False, "INT8")])
def test_quantized_matmul_does_not_saturate_in_onnx_runtime(quantizes_input, stored):
    model = check(
        lambda x: multiply_quantized(x, quantizes_input), random_floats(4, 64), dynamic=False, opsets=[13, 21]
    )
    (matrix,) = (tensor for tensor in model.graph.initializer if len(tensor.dims) == 2)
    assert onnx.TensorProto.DataType.Name(matrix.data_type) == stored


def test_weights_that_cannot_saturate_stay_int8():
    def multiply_by_weight(x):
        return quantize_and_dequantize(x, [2.1]) @ append_linear_op(
            "dequantize_linear", create_weight(np.full((64, 32), -64)), [0.5]
        )

    model = check(multiply_by_weight, np.full((4, 64), 2.1, "float32"), dynamic=False)
    assert [tensor.data_type for tensor in model.graph.initializer if len(tensor.dims) == 2] == [onnx.TensorProto.INT8]


def test_quantization_rejects_opset_without_kernels():
    Row("", lambda x: quantize_and_dequantize(x, [1.1]), X).check(opsets=[28], refuses="opset 27 or lower")
