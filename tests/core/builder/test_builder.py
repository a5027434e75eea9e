import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.shape_inference import InferenceError

from paddlemap.core.builder.builder import Builder
from paddlemap.core.errors import NeedsOpset, PaddlemapError, Unsupported
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dtypes import FLOAT32, FLOAT64, INT32, INT64
from paddlemap.core.writer import model_writer
from paddlemap.core.writer.serializer import ModelProtoBuilder
from tests import onnx_files
from tests.rewrites import create_graph, run_graph, run_unoptimized

N, M = dimensions.create_named_dim("n"), dimensions.create_named_dim("m")


def create_builder(*shape, opset=17):
    g = Builder(opset)
    return g, g.add_input(FLOAT32, shape, "x")


def get_op_types(g, x, y):
    return [node.op for node in create_graph(g, [x], [y]).nodes]


@pytest.mark.parametrize(
    "identity",
    [
        lambda g, x: (x + 0) * 1 / 1 - 0,
        lambda g, x: g.Neg(-x),
        lambda g, x: g.cast(g.cast(x, FLOAT64), FLOAT32),
        lambda g, x: g.transpose(g.transpose(x, [1, 2, 0]), [2, 0, 1]),
        lambda g, x: g.squeeze(g.unsqueeze(x, [1]), [1]),
        lambda g, x: g.reshape(g.flatten(x), g.Shape(x)),
        lambda g, x: g.expand(x, g.Shape(x)),
        lambda g, x: g.Tile(x, [1, 1, 1]),
        lambda g, x: g.Pad(x, [0] * 6),
        lambda g, x: x[: g.size(x, 0), :, :9],
        lambda g, x: g.concat([x, x[:, :, :0]], 2),
    ],
)
def test_identity_operation_emits_no_node(identity):
    g, x = create_builder(N, M, 4)
    assert identity(g, x) is x


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (lambda g, x: 0 - x, ["Sub"]),
        (lambda g, x: x + np.zeros((1, 1, 1, 1), "float32"), ["Add"]),
        (lambda g, x: g.cast(g.cast(x, INT32), FLOAT32), ["Cast", "Cast"]),
        (lambda g, x: x[::-1], ["Slice"]),
        (lambda g, x: x[:9], ["Slice"]),
    ],
)
def test_non_identity_operation_is_emitted(operation, expected):
    g, x = create_builder(N, M, 4)
    assert get_op_types(g, x, operation(g, x)) == expected


def test_equal_nodes_are_emitted_once():
    g, x = create_builder(N, 4)
    assert g.Relu(x) is g.Relu(x)
    assert g.RandomUniformLike(x) is not g.RandomUniformLike(x)


def test_shape_arithmetic_folds_to_constant_reshape():
    g, x = create_builder(5, M, 6)
    n, m, width = g.unpack_vector(g.cast(g.Shape(x), INT32))
    y = g.reshape(x, [n, m * 2, width // 2])
    assert y.shape == (5, dimensions.multiply_dims([M, 2]), 3)
    assert get_op_types(g, x, y) == ["Reshape"]
    assert y.node.get_input(1).ints == [5, -1, 3]


def test_reshape_infers_no_dimension_beside_a_batch_that_may_be_empty():
    g, x = create_builder(N, M, 6)
    y = g.reshape(x, [g.size(x, 0), g.size(x, 1) * 2, 3])
    assert y.node.get_input(1).elements == (N, dimensions.multiply_dims([M, 2]), 3)


def test_symbolic_dim_arithmetic_is_canonical():
    assert dimensions.divide_dims(
        dimensions.multiply_dims([N, M, 6]), dimensions.multiply_dims([M, 2])
    ) == dimensions.multiply_dims([3, N])
    assert dimensions.sum_dims([N, N]) == dimensions.multiply_dims([2, N])
    assert dimensions.sum_dims([N, 1, M]) == dimensions.sum_dims([M, N, 1]) != dimensions.sum_dims([N, 2, M])
    assert dimensions.multiply_dims([N, 0]) == 0
    assert dimensions.create_unique_dim() != dimensions.create_unique_dim()


def test_builder_rejects_invalid_nodes():
    g, x = create_builder(2, 3, opset=9)
    with pytest.raises(Unsupported, match="cannot be reshaped"):
        g.reshape(x, [4, 2])
    with pytest.raises(NeedsOpset, match="11"):
        g.CumSum(x, g.const(0, INT64))


def test_overflowing_dims_are_not_folded():
    g, x = create_builder(2**20, N)
    shape = g.cast(g.Shape(x), INT32)
    assert (shape * shape).elements[0] is None
    g, x = create_builder(2**40, 2**40)
    assert not g.Size(x).is_constant


def test_oversized_shapes_are_rejected_or_not_allocated():
    g, _ = create_builder(2)
    for shape in ([1] * 100, [0] * 100):
        with pytest.raises(Unsupported, match=r"limit is 32|out of range"):
            g.reshape(g.const([0.0] * shape[0]), shape)
    assert g.full([0, 10**12], 1.0)[:, 1:].shape == (0, 10**12 - 1)


def test_checker_reports_invalid_operands_as_model_error():
    g, x = create_builder(2, 3)
    with pytest.raises(PaddlemapError, match="shapes at Reshape do not fit"):
        run_graph(create_graph(g, [x], [g.Reshape(x, [-1, -1])]), {})


def test_checker_reports_wrong_output_type_as_internal_error():
    g, x = create_builder(2, 3)
    y = g.Relu(x)
    y.shape = (2, 4)
    with pytest.raises(InferenceError):
        run_graph(create_graph(g, [x], [y]), {})


def draw_operations(draw, g, x):
    """Ways to go on from x that are valid whatever its sizes."""
    axis, count = draw(st.integers(0, x.rank - 1)), draw(st.integers(1, 3))
    first, last, step = draw(st.integers(-4, 4)), draw(st.integers(-4, 4)), draw(st.sampled_from([1, 2, -1]))
    size, shape = g.size(x, axis), g.sizes(x)
    return [
        lambda: g.slice(x, [axis], first, last, step),
        lambda: g.slice(x, [axis], 0, (size + count - 1) // count),
        lambda: g.slice(x, [axis], count, size),
        lambda: g.concat([x, g.slice(x, [axis], 0, count)], axis),
        lambda: g.concat([x] * count, axis),
        lambda: g.move_axis(x, axis, 0),
        lambda: g.reshape(x, [*shape[1:], shape[0]]),
        lambda: g.reshape(x, [*shape[:-2], shape[-1] * shape[-2]]) if x.rank > 1 else x,
        lambda: g.Flatten(x, axis=axis),
        lambda: g.Tile(x, [count] * x.rank),
        lambda: g.expand(g.unsqueeze(x, [0]), [size, *[1] * x.rank]) if x.rank < 4 else x,
        lambda: g.Pad(x, [count] * x.rank + [0] * x.rank),
        lambda: g.Gather(x, g.arange((size + count - 1) // count), axis=axis),
        lambda: g.full([size % count, (size + count) // 2], 1.0),
        lambda: g.split(x, [(size + 1) // 2, size - (size + 1) // 2], axis)[count % 2],
        lambda: x + g.ReduceSum(x, [axis]),
    ]


@settings(max_examples=settings().max_examples * 10)
@given(st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=1, max_size=3), st.data())
def test_inferred_shapes_match_onnx_runtime(axes, data):
    g, x = create_builder(
        *(size if is_static else dimensions.create_named_dim(f"size{size}") for size, is_static in axes)
    )
    values = [x]
    for _ in range(5):
        values.append(data.draw(st.sampled_from(draw_operations(data.draw, g, values[-1])))())
    model = model_writer.serialize_model(ModelProtoBuilder(create_graph(g, [x], values), {}))
    results = run_unoptimized(model, {"x": np.ones([n for n, _ in axes], "float32")})
    dim_values = {}
    for value, result in zip(values, results):
        for dim, actual in zip(value.shape, result.shape, strict=True):
            assert actual == (dim if isinstance(dim, int) else dim_values.setdefault(dim, actual))
            assert actual or dimensions.is_possibly_zero(dim)


def test_folded_split_output_does_not_share_memory():
    g, array = Builder(17), np.zeros(4096, "float32")
    assert not np.shares_memory(g.split(g.const(array), 2, 0)[0].const, array)


@pytest.mark.parametrize("dtype", ["float64", np.float64, FLOAT64])
def test_dtype_may_be_a_name_or_a_numpy_type(dtype):
    g, x = create_builder(N, 3)
    values = [
        g.cast(x, dtype),
        g.cast(1, dtype),
        g.const([1], dtype),
        g.full([2], 1, dtype),
        g.full([2], x[0, 0], dtype),
    ]
    values += [g.full_like(x, 1, dtype), g.arange(3, dtype), g.arange(g.size(x, 0), dtype)]
    assert all(isinstance(value.dtype, np.dtype) and value.dtype == FLOAT64 for value in values)


@pytest.mark.parametrize("dtype", ["float", "fp32", 1, np.floating])
def test_unknown_dtype_error_lists_valid_dtypes(dtype):
    g, x = create_builder(3)
    for function in (lambda: g.cast(x, dtype), lambda: g.const(1, dtype), lambda: g.full_like(x, 1, dtype)):
        with pytest.raises(Unsupported, match=r"the dtype .* is unknown; use a numpy dtype or one of bool"):
            function()


def test_float64_without_a_kernel_is_refused():
    g = Builder(17)
    with pytest.raises(Unsupported, match="no float64 kernel for LpPool"):
        g.LpPool(g.add_input(FLOAT64, (1, 1, 4), "x"), kernel_shape=[2])


@pytest.mark.parametrize("opset", [12, 17, 22])
@pytest.mark.parametrize("pooling", ["y = MaxPool", "y, indices = MaxPool", "y = AveragePool", "y = LpPool"])
@pytest.mark.parametrize("size, window, stride, pad", [(5, 2, 2, 1), (6, 3, 2, 0), (4, 1, 2, 0), (6, 2, 3, 1)])
def test_reshape_after_ceil_mode_pooling_preserves_output(opset, pooling, size, window, stride, pad, tmp_path):
    geometry = f"kernel_shape = [{window}], strides = [{stride}], pads = [{pad}, {pad}], ceil_mode = 1"
    body = f"{pooling} <{geometry}> (x) z = Reshape(y, shape)"
    opset = max(opset, 18) if "LpPool" in pooling else opset
    text = f"g (float[1, 2, {size}] x) => (float[1, ?] z) {{ {body} }}"
    onnx_files.optimize_and_compare(onnx_files.parse_model(text, opset, 10, shape=np.int64([1, -1])), tmp_path)
