import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from paddlemap.core.builder import decompositions, float64
from paddlemap.core.builder.builder import Builder
from paddlemap.core.tensors import dimensions
from tests.core.builder.single_node import TOLERANCES, run_emitted_nodes, run_reference
from tests.rewrites import OLD_RUNTIME, assert_same_tensor

X = np.linspace(-6, 6, 24, dtype="float32").reshape(2, 3, 4)
SPECIAL_VALUES = np.float32([-np.inf, -2.5, -1.5, -0.5, 0, 0.49999997, 0.5, 1.5, 8388609, np.inf, np.nan])
INTS, DIVISORS = np.array([[-7], [0], [6]]), np.array([-3, -1, 2, 5])
BITS = np.array([True, False, True, False])


def make_case(op, opset, *inputs, **attrs):
    return pytest.param(op, opset, [np.asarray(value) for value in inputs], attrs, id=op)


CASES = [
    *(make_case(op, 7, X) for op in ("HardSwish", "Mish", "Softsign", "Gelu", "Erf", "Sign")),
    *(make_case(op, 7, SPECIAL_VALUES) for op in ("IsNaN", "IsInf", "Round")),
    *(make_case(op, 7, SPECIAL_VALUES[:, None], SPECIAL_VALUES) for op in ("Equal", "GreaterOrEqual", "LessOrEqual")),
    *(make_case(op, 9, INTS, DIVISORS) for op in ("GreaterOrEqual", "Max", "Min", "Mod")),
    make_case("Erf", 7, X / 50),
    make_case("Gelu", 13, X, approximate="tanh"),
    make_case("HardSigmoid", 13, X, alpha=0.3, beta=0.1),
    make_case("Celu", 7, X, alpha=2.0),
    make_case("LayerNormalization", 7, X, X[0], X[1], axis=1, epsilon=0.1),
    make_case("IsInf", 9, SPECIAL_VALUES, detect_negative=0),
    make_case("Mod", 9, INTS, DIVISORS, fmod=1),
    make_case("Where", 7, BITS, INTS, DIVISORS),
    make_case("Where", 7, BITS[:, None, None], np.float64(SPECIAL_VALUES)[:, None], np.float64(SPECIAL_VALUES)),
    *(make_case(op, 7, np.float64(SPECIAL_VALUES)[:, None], np.float64(SPECIAL_VALUES)) for op in ("Max", "Min")),
    make_case("Where", 13, BITS[:, None], BITS, ~BITS),
    make_case("Relu", 13, INTS.astype("int32")),
    make_case("Clip", 9, X, np.float32(-1), np.float32(2)),
    make_case("ConstantOfShape", 7, [2, 3], value=np.float32([4])),
    make_case("Expand", 7, X[:, :1], [2, 2, 3, 4]),
    make_case("Expand", 13, X[:, :1], [3, 1]),
    make_case("Range", 9, 7, -3, -4),
    make_case("Range", 9, 7, 3, 1),
    make_case("Range", 9, np.float32(0.5), np.float32(2), np.float32(0.4)),
    make_case("ScatterElements", 9, X[0], [[1], [0], [3]], X[1, :, :1], axis=1),
    make_case("Trilu", 9, X, 1),
    make_case("Trilu", 11, X, upper=0),
    make_case("Einsum", 7, X, equation="abc->ca"),
    make_case("Einsum", 7, X, X, equation="bqd,bkd->kbq"),
    make_case("Einsum", 11, X, X[0], equation="abc,de->ea"),
]


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize(("op", "opset", "arrays", "attrs"), CASES)
def test_decomposition_matches_operator(op, opset, arrays, attrs, is_static):
    g = Builder(opset, avoid=frozenset({op}))
    feed = {}
    for index, array in enumerate(arrays):
        shape = array.shape if is_static or array.ndim < 2 else dimensions.create_dynamic_shape(array.ndim)
        feed[g.add_input(array.dtype, shape, f"x{index}")] = array
    (result,) = g.emit(op, list(feed), attrs)
    assert op not in {node.op for node in g.nodes}
    # ONNX Runtime has no Where for booleans, and older releases fail on some of these equations.
    numpy_function = {"Where": np.where, "Einsum": np.einsum}.get(op)
    expected = numpy_function(*attrs.values(), *arrays) if numpy_function else run_reference(op, arrays, attrs)[0]
    assert_same_tensor(run_emitted_nodes(g, feed, result), expected, **TOLERANCES)


# Beyond float32's range and digits.
DOUBLES = np.array([-1e60, -3 - 1e-9, -1e-60, 0, 1e-60, 0.3, 1 + 1e-9, 1e60]).reshape(1, 2, 4)
NEAR_ONE = 1 + np.linspace(0, 1e-2, 8).reshape(1, 2, 4) ** 2
DOUBLE_CASES = [
    *(make_case(op, 17, DOUBLES) for op in ("Asinh", "Atan", "NonZero", "Tan")),
    *(make_case(op, 17, DOUBLES, alpha=0.25) for op in ("Elu", "LeakyRelu", "ThresholdedRelu")),
    *(make_case(op, 17, NEAR_ONE[..., None]) for op in ("GlobalAveragePool", "GlobalMaxPool", "Softplus")),
    *(make_case(op, 17, [-1, -0.7, 0, 1e-60, 0.3, 1, 2]) for op in ("Acos", "Asin", "Atanh")),
    *(make_case(op, 17, [-200, 1e-60, 1, 1 + 1e-3, 200]) for op in ("Acosh", "Cosh", "Sinh")),
    make_case("InstanceNormalization", 17, NEAR_ONE, [1.0, 2.0], [3.0, 4.0], epsilon=2.0**-20),
    make_case("AveragePool", 19, NEAR_ONE, kernel_shape=[3], strides=[2], pads=[1, 1], count_include_pad=1),
    make_case("Conv", 17, NEAR_ONE, NEAR_ONE[..., :2], [0.5], auto_pad="SAME_LOWER"),
    make_case("ConvTranspose", 17, NEAR_ONE, NEAR_ONE.reshape(2, 2, 2), strides=[3], dilations=[2], pads=[3, 0]),
    make_case("Erf", 17, [-1e60, -6.0, 0.0, 7.0, np.nan]),  # the reference rounds to float32; Paddle checks the digits
    make_case("LRN", 17, NEAR_ONE.reshape(2, 2, 2, 1), size=3, alpha=0.75),
    make_case("Mean", 17, DOUBLES, NEAR_ONE),
    make_case("PRelu", 17, DOUBLES, NEAR_ONE),
    make_case("Selu", 17, DOUBLES, alpha=1.5, gamma=1.25),
]


@pytest.mark.skipif(OLD_RUNTIME, reason="it has no float64 Cos")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("op", "opset", "arrays", "attrs"), DOUBLE_CASES)
def test_float64_decomposition_preserves_precision(op, opset, arrays, attrs):
    g = Builder(opset)
    feed = {g.add_input(array.dtype, array.shape, f"x{index}"): array for index, array in enumerate(arrays)}
    arrays_by_name = {value.name: array for value, array in feed.items()}
    (expected,) = ReferenceEvaluator(helper.make_node(op, arrays_by_name, ["y"], **attrs)).run(None, arrays_by_name)
    assert_same_tensor(run_emitted_nodes(g, feed, *g.emit(op, list(feed), attrs)), expected, rtol=1e-12)


def test_integer_pow_with_constant_exponent_is_exact_beyond_float64():
    g, array = Builder(7), np.int64([-3, 0, 3])
    x = g.add_input(array.dtype, array.shape, "x")
    assert_same_tensor(run_emitted_nodes(g, {x: array}, x**39), array**39)


def test_every_rule_has_a_case():
    assert float64.RULES.keys() == {param.id for param in DOUBLE_CASES}
    assert decompositions.RULES.keys() == {"Pow", *(param.id for param in CASES)}
