"""Operators and attributes that Paddle 3.4 adds, in hand-built programs, against compositions of older operators."""

import numpy as np
import pytest

import paddlemap
from paddlemap.testing import check_mapper
from tests.oracle import assert_close, paddle, random_bools, random_floats, run_onnx
from tests.programs import make_pir_data, make_pir_fetch, make_pir_op, make_pir_type, write_pir

F = paddle.nn.functional
X = random_floats(2, 3, 5, low=-8, high=8)
pytestmark = pytest.mark.skipif(paddle.__version__ < "3", reason="the compositions are Paddle 3's")


@pytest.fixture(params=["static", "dynamic"])
def run_operator(request, tmp_path):
    def export_and_run(name, inputs, result_count=1, fetched_ids=None, **attrs):
        """The inputs have the ids 1, 2..., and the results 10, 11... Only the first input can be dynamic."""
        shapes = [array.shape for array in inputs]
        shapes[0] = shapes[0] if request.param == "static" else [-1] * len(shapes[0])
        ops = [make_pir_data(i + 1, f"x{i}", shapes[i], array.dtype) for i, array in enumerate(inputs)]
        results = {10 + index: make_pir_type([-1]) for index in range(result_count)}
        ops += [make_pir_op(name, range(1, len(inputs) + 1), results, **attrs)]
        ops += [make_pir_fetch(result, 20 + col, col=col) for col, result in enumerate(fetched_ids or results)]
        model = paddlemap.export(write_pir(tmp_path / "model", ops, version=4))
        return run_onnx(model, {f"x{i}": array for i, array in enumerate(inputs)})

    return export_and_run


def call_paddle(function, *arrays):
    results = function(*map(paddle.to_tensor, arrays))
    return [result.numpy() for result in (results if isinstance(results, (list, tuple)) else [results])]


@pytest.mark.parametrize(
    ("name", "attrs", "function"),
    [
        ("celu_", {"alpha": 2.0}, lambda x: F.celu(x, 2.0)),
        ("hardsigmoid_", {"slope": 0.25, "offset": 0.5}, lambda x: F.hardsigmoid(x, 0.25, 0.5)),
        ("hardswish_", {}, F.hardswish),
        ("mish_", {"lambda": 20.0}, F.mish),
        ("relu6_", {}, F.relu6),
        ("rrelu_", {"lower": 0.25, "upper": 0.5, "is_test": True}, lambda x: F.rrelu(x, 0.25, 0.5, training=False)),
        ("selu_", {}, F.selu),
        ("swish_", {}, F.swish),
    ],
)
def test_in_place_activation_overwrites_its_input(run_operator, name, attrs, function):
    assert_close(run_operator(name, [X], fetched_ids=[10, 1], **attrs), call_paddle(function, X) * 2)


@pytest.mark.parametrize(("axis", "keepdim"), [([], False), ([-1], True), ([0, 2], False)])
def test_aminmax_returns_the_minimum_first(run_operator, axis, keepdim):
    expected = call_paddle(lambda x: [x.amin(axis or None, keepdim), x.amax(axis or None, keepdim)], X)
    assert_close(run_operator("aminmax", [X], 2, axis=axis, keepdim=keepdim), expected)


def test_logaddexp_broadcasts_and_does_not_overflow(run_operator):
    inputs = [X * 20, random_floats(3, 1) * 80]
    assert_close(run_operator("logaddexp", inputs), call_paddle(paddle.logaddexp, *inputs))


def test_logaddexp_of_infinities_equals_numpy(run_operator):
    values = np.float32([-np.inf, 1, np.inf])
    np.testing.assert_allclose(
        run_operator("logaddexp", [values, values[:, None]])[0], np.logaddexp(values, values[:, None])
    )


@pytest.mark.parametrize("name", ["masked_scatter", "masked_scatter_"])
@pytest.mark.parametrize("mask", [random_bools(2, 3, 5), np.array([[True], [False], [False]]), np.zeros(5, bool)])
def test_masked_scatter_takes_consecutive_values(run_operator, name, mask):
    inputs = [X, mask, random_floats(1, max(int(np.broadcast_to(mask, X.shape).sum()), 1))]
    assert_close(run_operator(name, inputs), call_paddle(paddle.masked_scatter, *inputs))


@pytest.mark.parametrize("dim", [0, 2])
def test_index_fill_takes_its_value_as_an_attribute_or_an_input(run_operator, dim):
    index = np.array([1, -1, 1])
    expected = call_paddle(lambda x, index: paddle.index_fill(x, index, dim, 2.5), X, index)
    assert_close(run_operator("index_fill", [X, index], dim=dim, value=2.5), expected)
    assert_close(run_operator("index_fill_", [X, index, np.float32([2.5])], dim=dim - 3), expected)


@pytest.mark.parametrize(("dtype", "out_dtype"), [("float32", "Undefined"), ("float16", "float32")])
def test_baddbmm_computes_in_out_dtype(run_operator, dtype, out_dtype):
    inputs = [random_floats(*shape, dtype=dtype) * 200 for shape in ((2, 3, 4), (2, 3, 5), (2, 5, 4))]
    expected = call_paddle(lambda z, x, y: z * 0.5 + x @ y * 2, *(array.astype("float32") for array in inputs))
    attribute = {"#": "1.a_dtype", "D": out_dtype}
    assert_close(run_operator("baddbmm", inputs, beta=0.5, alpha=2.0, out_dtype=attribute), expected)


def test_check_mapper_calls_the_installed_kernel_with_its_own_signature():
    inputs = [random_floats(2, 3, 4), random_floats(2, 3, 5), random_floats(2, 5, 4)]
    assert check_mapper("baddbmm", inputs, attributes={"alpha": 2.0}, opsets=[13]) == [13]


@pytest.mark.parametrize("rank", [2, 3])
def test_slow_dilated_conv_equals_conv(run_operator, rank):
    inputs = [random_floats(1, 4, *[6] * rank), random_floats(6, 2, *[2] * rank), random_floats(6)]
    attrs = {"strides": [2] * rank, "paddings": [1] * rank, "dilations": [3] * rank, "groups": 2}
    expected = call_paddle(lambda *tensors: getattr(F, f"conv{rank}d")(*tensors, 2, 1, 3, 2), *inputs)
    assert_close(run_operator(f"slow_conv{rank}d_dilated", inputs, **attrs), expected)


def test_adaptive_max_pool_accepts_dilations(run_operator):
    x = random_floats(1, 2, 7, 5)
    actual = run_operator("max_pool2d_with_index", [x], 2, kernel_size=[3, 2], dilations=[1, 1], adaptive=True)
    assert_close(actual, call_paddle(lambda x: F.adaptive_max_pool2d(x, [3, 2], return_mask=True), x))


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(("sizes", "dilations"), [((8, 9), [1, 1]), ((8, 9), [2, 3]), ((5, 8, 7), [1, 2, 2])])
def test_dilated_max_pool_skips_elements(run_operator, sizes, dilations, ceil_mode):
    x, rank = random_floats(2, 2, *sizes), len(sizes)
    extents = [2 * dilation + 1 for dilation in dilations]
    paddings = [extent // 2 for extent in extents]
    # Paddle's pool over the whole extent gives the shape, and each result is the maximum of every dilation-th element.
    pool = getattr(F, f"max_pool{rank}d")
    y, mask = call_paddle(lambda x: pool(x, extents, 2, paddings, return_mask=True, ceil_mode=ceil_mode), x)
    for index in np.ndindex(y.shape if max(dilations) > 1 else (0,)):
        ranges = (range(2 * i - pad, 2 * i + pad + 1, step) for i, pad, step in zip(index[2:], paddings, dilations))
        window = np.ix_(*(np.intersect1d(indices, range(size)) for indices, size in zip(ranges, sizes)))
        flat_indices, channel = np.ravel_multi_index(window, sizes).ravel(), x[index[:2]].ravel()
        mask[index] = flat_indices[channel[flat_indices].argmax()]
        y[index] = channel[mask[index]]
    attrs = {"kernel_size": [3] * rank, "strides": [2] * rank, "paddings": paddings, "dilations": dilations}
    attrs |= {"ceil_mode": ceil_mode}
    assert_close(run_operator(f"max_pool{rank}d_with_index", [x], 2, **attrs), [y, mask])
    assert_close(run_operator(f"max_pool{rank}d_with_index", [x], 2, [10], **attrs), [y])
