import numpy as np
import pytest

from paddlemap.core.builder import constant_folding
from paddlemap.core.builder.builder import Builder
from tests.core.builder.single_node import REFERENCE_OPSET, TOLERANCES, run_reference
from tests.rewrites import assert_same_tensor

X = np.float32([[-2.5, -1, 0, 0.5], [1.5, 2.5, 3, 7.25], [0.1, -0.1, 4, -6]])
SPECIAL_VALUES = np.float32([-np.inf, -2.5, -0.5, 0, 0.5, 1.5, np.inf, np.nan])
INTS, DIVISORS = np.array([[-7], [0], [7], [2**60 + 1]]), np.array([-3, -1, 2, 5])
BITS = np.array([True, False])
COMPARISON_OPS = "Equal Greater GreaterOrEqual Less LessOrEqual"


def make_case(op, *inputs, outputs=1, **attrs):
    return pytest.param(op, [np.asarray(value) for value in inputs], attrs, outputs, id=op)


def make_cases(ops, *inputs, **attrs):
    return [make_case(op, *inputs, **attrs) for op in ops.split()]


CASES = [
    *make_cases(
        "Abs Ceil Cos Exp Floor IsNaN Log Neg Reciprocal Relu Round Sigmoid Sign Sin Sqrt Tanh", SPECIAL_VALUES
    ),
    *make_cases("Abs Neg Sign", INTS),
    *make_cases(f"Add Sub Mul Div Max Min Sum {COMPARISON_OPS}", SPECIAL_VALUES[:, None], SPECIAL_VALUES),
    *make_cases(f"Add Sub Mul Div Mod {COMPARISON_OPS}", INTS, DIVISORS),
    *make_cases("Max Min", INTS[:3], DIVISORS),
    *make_cases("And Or Xor", BITS[:, None], BITS),
    *make_cases("ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum", X, [-1], keepdims=0),
    *make_cases("ReduceMax ReduceMean ReduceProd ReduceSum", DIVISORS - 1),
    make_case("ReduceSum", X, np.int64([]), noop_with_empty_axes=1),
    make_case("Not", BITS),
    make_case("Mod", X, np.float32(-2), fmod=1),
    make_case("Mod", INTS[:3], DIVISORS, fmod=1),
    make_case("Pow", X, np.float32([0.5, -1, 3, 0])),
    make_case("Pow", DIVISORS[:, None], [-1, 0, 3]),
    *(make_case("Cast", X, to=number) for number in (6, 9, 10, 11)),
    make_case("Cast", INTS, to=6),
    make_case("Clip", SPECIAL_VALUES, np.float32(-1), np.float32(1)),
    make_case("Clip", X, np.float32(2), np.float32(1)),
    make_case("Concat", X, X[:, :1], axis=-1),
    make_case("ConstantOfShape", [2, 3]),
    make_case("ConstantOfShape", [2], value=np.array([2**60 + 1])),
    *(make_case("CumSum", X, -1, exclusive=exclusive, reverse=reverse) for exclusive in (0, 1) for reverse in (0, 1)),
    make_case("Expand", X[:, :1], [2, 1, 4]),
    make_case("Flatten", X, axis=0),
    make_case("Gather", X, [[-1, 0]], axis=1),
    make_case("MatMul", X, X[0]),
    make_case("Range", 7, -3, -4),
    make_case("Range", np.float32(0.5), np.float32(2), np.float32(0.25)),
    make_case("Reshape", X, [0, 2, -1]),
    make_case("Slice", X, [1, -9], [99, -1]),
    make_case("Slice", X, [99], [-99], [-1], [-2]),
    make_case("Slice", X, [-99], [-99], [0], [-1]),
    make_case("Split", X, [1, 3], axis=1, outputs=2),
    make_case("Squeeze", X[:1], [0]),
    make_case("Tile", X, [2, 1]),
    make_case("Transpose", X),
    make_case("Transpose", X[None], perm=[2, 0, 1]),
    make_case("Trilu", X),
    make_case("Trilu", X, -1, upper=0),
    make_case("Unsqueeze", X, [-1, 0]),
    make_case("Where", BITS[:, None], SPECIAL_VALUES, np.float32(9)),
]


@pytest.mark.parametrize(("op", "arrays", "attrs", "outputs"), CASES)
def test_folding_matches_onnx_runtime(op, arrays, attrs, outputs):
    g = Builder(REFERENCE_OPSET)
    results = g.emit(op, [g.const(array) for array in arrays], attrs, outputs)
    assert not g.nodes
    for result, expected in zip(results, run_reference(op, arrays, attrs, outputs), strict=True):
        assert_same_tensor(result.const, expected, **TOLERANCES)


def test_every_fold_function_has_a_case():
    assert constant_folding._FUNCTIONS.keys() <= {param.id for param in CASES}


def test_oversized_constant_is_not_folded():
    assert (
        Builder(REFERENCE_OPSET).full([constant_folding.MAX_EXPANDED_ELEMENTS + 1], 1.0).get_producer("ConstantOfShape")
    )


def test_out_of_range_gather_is_not_folded():
    assert Builder(REFERENCE_OPSET).Gather(X, [[3]]).get_producer("Gather")
