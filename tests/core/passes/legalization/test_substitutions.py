import numpy as np
import pytest

from paddlemap.core.passes.legalization.default_attributes import write_default_attributes
from paddlemap.core.passes.legalization.substitutions import decompose_unsupported_operators, fold_long_range
from paddlemap.core.tensors.dtypes import INT64
from tests.rewrites import add_conv, apply_and_verify, random_floats

USES = {
    "CastLike": lambda g, x: g.CastLike(x > 0, x),
    "Ceil": lambda g, x: g.Ceil(x * 5),
    "Einsum": lambda g, x: g.Einsum(x, x, equation="ij,kj->ik"),
    "IsNaN": lambda g, x: g.cast(g.IsNaN(g.Sqrt(x)), x.dtype),
    "LpNormalization": lambda g, x: [g.LpNormalization(y, p=p, axis=1) for p in (1, 2) for y in (x, x - x)],
    "Mean": lambda g, x: g.Mean(x, x * x, g.Abs(x)),
    "OneHot": lambda g, x: [g.OneHot(g.cast(x * 6, INT64), 4, [2.0, 5.0], axis=axis) for axis in (0, 1, -1)],
    "Pow": lambda g, x: [x**3, x**4, x**-1, g.Pow(x, [2.0])],
    "ReduceL1": lambda g, x: g.ReduceL1(x, [1], keepdims=0),
    "ReduceL2": lambda g, x: g.ReduceL2(x),
    "ReduceLogSum": lambda g, x: g.ReduceLogSum(x + 2, [0]),
    "ReduceSumSquare": lambda g, x: g.ReduceSumSquare(x, [-1]),
    "Selu": lambda g, x: [g.Selu(x), g.Selu(x, alpha=2.0, gamma=3.0)],
    "Softsign": lambda g, x: g.Softsign(x),
    "Sum": lambda g, x: g.Sum(x, x * x, g.Abs(x)),
    "Trilu": lambda g, x: g.Trilu(x, 1, upper=0),
}


def create_decomposer(op):
    def apply(graph):
        graph.builder.avoid = frozenset({op})
        decompose_unsupported_operators(graph)

    return apply


@pytest.mark.parametrize("op", USES)
def test_an_avoided_operator_is_replaced(op):
    assert op not in apply_and_verify(create_decomposer(op), USES[op], (3, 8))


def test_other_powers_and_other_operators_stay():
    assert apply_and_verify(create_decomposer("Pow"), lambda g, x: g.Softsign(g.Abs(x) ** 1.5), (3, 8)) is None


def test_a_long_range_becomes_a_constant():
    def apply(graph):
        fold_long_range(graph)
        assert "Range" not in [node.op for node in graph.nodes]

    apply_and_verify(apply, lambda g, x: x + g.Range(np.float32(3), -1e6, -0.5), (1,))


@pytest.mark.parametrize("opset", [9, 11, 17, 19])
def test_defaults_are_written_and_change_nothing(opset):
    def build(g, x):
        pooled = g.MaxPool(add_conv(g, x, 4, 3), kernel_shape=[2, 2], auto_pad="SAME_UPPER")
        return g.Softmax(g.LeakyRelu(g.ConvTranspose(pooled, random_floats(4, 2, 2, 2), strides=[2, 2])))

    def apply(graph):
        write_default_attributes(graph)
        attrs = {node.op: node.attrs for node in graph.nodes}
        assert (attrs["Conv"]["kernel_shape"], attrs["Conv"]["pads"]) == ((3, 3), (0, 0, 0, 0))
        assert attrs["ConvTranspose"]["strides"] == (2, 2) and "pads" not in attrs["MaxPool"]
        assert attrs["LeakyRelu"]["alpha"] == pytest.approx(0.01)

    apply_and_verify(apply, build, (1, 3, 8, 8), opset=opset)
