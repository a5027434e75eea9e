import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from tests.oracle import (
    Row,
    append_legacy_op,
    check,
    paddle,
    parametrize_rows,
    random_bools,
    random_floats,
    random_ints,
)

X, Y = random_floats(2, 3, 4, low=-8, high=8), random_floats(3, 1, low=-3, high=3)
UNIT = random_floats(3, 4, low=0.01, high=0.99)
INTEGERS, DIVISORS = random_ints(3, 4, low=-50, high=50), np.array([-7, -2, 3, 5])
EDGE_CASES = np.array(
    [-np.inf, -3, -1, -0.5, 0, 1e-9, 0.49999997, 0.5, 1, 1.5, 2.5, 8388609, np.inf, np.nan], "float32"
)
EXTREME_INTS = np.array([[-(2**63)], [-99], [-1], [0], [99], [2**63 - 1]])
SHIFTS = np.array([-1, 0, 1, 6, 7, 8, 31, 32, 62, 63, 64])
SINGLE_EXPORT = {"opsets": [None], "dynamic": False}


def combine_functions(names):
    return lambda *inputs: [getattr(paddle, name)(*inputs) for name in names.split()]


def make_complex(x):
    return paddle.complex(x, paddle.sin(x) + 2)


def wrap_legacy_op(kind, **attrs):
    return lambda x, y: append_legacy_op(kind, {"X": x, "Y": y}, attrs)


@parametrize_rows(
    Row("arithmetic", combine_functions("add subtract multiply divide maximum minimum"), X, Y),
    Row(
        "arithmetic-int",
        combine_functions("add subtract multiply maximum minimum fmax floor_divide remainder"),
        INTEGERS,
        DIVISORS,
    ),
    Row("division-float", combine_functions("floor_divide remainder"), X, Y),
    Row(
        "floor_divide-tenth",
        paddle.floor_divide,
        np.float32([1, -1, 6, 0]),
        np.float32([0.1, 0.1, 0.2, 3]),
        **SINGLE_EXPORT,
    ),
    Row("trunc_divide", lambda x, y: paddle._C_ops.trunc_divide(x, y), X, Y, since="3.3"),
    Row(
        "edges-binary",
        combine_functions("fmax fmin heaviside atan2"),
        np.tile(EDGE_CASES, (14, 1)).T,
        np.tile(EDGE_CASES, (14, 1)),
        **SINGLE_EXPORT,
    ),
    Row("copysign", lambda x, y: paddle.copysign(x, y), random_floats(14), EDGE_CASES, since="3.0"),
    Row("legacy-axis", wrap_legacy_op("elementwise_sub", axis=0), random_floats(2), X, until="3.0"),
    Row("pow", lambda x: [x**2, x**0.5, x**-1.5, 2.0**x, x**x], UNIT),
    Row("pow-int", lambda x: [x**3, x ** paddle.abs(x % 4)], INTEGERS),
    Row("scale", lambda x: [paddle.scale(x, 1.5, 2.9), paddle.scale(x, 2.5, 1.2, False)], INTEGERS),
    Row("increment", lambda x: paddle.increment(x * 2, 3), random_ints(1), dynamic=False),
    Row("add_n", lambda x, y: paddle.add_n([x, y, x]), X, -X * 3),
    Row("lerp", lambda x, y: paddle.lerp(x, y, 0.3), X, Y),
    Row("clip", lambda x: [paddle.clip(x, -1, 2), paddle.clip(x, min=0.0), paddle.clip(x, max=0.0)], EDGE_CASES[:-1]),
    Row("clip-int", lambda x: [paddle.clip(x, -1, 2), paddle.clip(x, min=0), paddle.clip(x, max=0)], INTEGERS),
    Row("clip-tensor", paddle.clip, X, np.float32([-1]), np.float32([2])),
    Row("unary", combine_functions("abs acos asin asinh atan atanh cos cosh erf exp expm1 log log2 log10 log1p"), UNIT),
    Row("unary-more", combine_functions("reciprocal rsqrt sign sin sinh sqrt square tan logit erfinv"), UNIT),
    Row(
        "unary-float64",
        combine_functions("expm1 log1p cos tan lgamma digamma i0"),
        UNIT.astype("float64"),
        **SINGLE_EXPORT,
    ),
    Row("acosh", paddle.acosh, UNIT + 1),
    Row("logit-eps", lambda x: paddle.logit(x, 0.2), X),
    Row("near-zero", combine_functions("expm1 log1p"), UNIT * 1e-7, **SINGLE_EXPORT),
    Row("edges", combine_functions("expm1 log1p floor ceil trunc round"), EDGE_CASES, tolerance=1e-6, **SINGLE_EXPORT),
    Row("round", lambda x: paddle.round(x), np.arange(-9, 9, dtype="float32") / 2),
    Row("round-decimals", lambda x: [paddle.round(x, 1), paddle.round(x * 40, -2)], X, since="3.0"),
    Row("gamma", combine_functions("lgamma digamma"), random_floats(200, low=-6, high=40), tolerance=1e-5),
    Row(
        "polygamma",
        lambda x: [paddle.polygamma(x, n) for n in (1, 2, 5)],
        np.float32([-2.3, -0.6, 0.4, 1, 9]),
        **SINGLE_EXPORT,
    ),
    Row("bessel", combine_functions("i0 i0e i1 i1e"), random_floats(200, low=-14, high=14), tolerance=1e-5),
    Row(
        "erfinv-tails",
        paddle.erfinv,
        np.float32([-1, -0.999999, -0.9, 0.997, 0.9999, 1]),
        tolerance=1e-5,
        **SINGLE_EXPORT,
    ),
    Row("erfinv-float64", paddle.erfinv, UNIT.astype("float64"), refuses="float32", **SINGLE_EXPORT),
    Row("bitwise", combine_functions("bitwise_and bitwise_or bitwise_xor"), INTEGERS, DIVISORS),
    Row(
        "bitwise_and-flag",
        lambda x, b: [paddle.bitwise_and(mask, x) for mask in (b.astype(x.dtype), ~b.astype(x.dtype))],
        random_ints(3, 4),
        random_bools(4),
        opsets=[11, 17],
    ),
    Row("bitwise-bool", combine_functions("bitwise_and bitwise_or bitwise_xor"), random_bools(3, 4), random_bools(4)),
    *(Row(f"bitwise_not-{t}", paddle.bitwise_not, INTEGERS.astype(t)) for t in ("bool", "uint8", "int32")),
    *(
        Row(
            f"shifts-{t}",
            lambda x, y: [
                f(x, y, a) for f in (paddle.bitwise_left_shift, paddle.bitwise_right_shift) for a in (True, False)
            ],
            EXTREME_INTS.astype(t),
            SHIFTS.astype(t),
            since="3.0",
            **SINGLE_EXPORT,
        )
        for t in ("int8", "uint8", "int32", "int64")
    ),
    Row(
        "comparisons",
        combine_functions("equal not_equal less_than less_equal greater_than greater_equal"),
        EDGE_CASES[:, None],
        EDGE_CASES,
    ),
    Row("equal-number", lambda x: [x == 0, x != 0.5], EDGE_CASES),
    Row("classify", combine_functions("isnan isinf isfinite is_empty"), EDGE_CASES),
    Row(
        "close",
        lambda x, y: [paddle.isclose(x, y, 0.1, 0.2, True), paddle.allclose(x, y)],
        EDGE_CASES,
        EDGE_CASES + 0.25,
    ),
    Row(
        "equal_all",
        lambda x, y: [paddle.equal_all(x, y), paddle.equal_all(x, x * 1), paddle.equal_all(x, y[:2])],
        INTEGERS,
        INTEGERS,
    ),
    Row(
        "logic",
        combine_functions("logical_and logical_or logical_xor"),
        random_ints(3, 4, low=-1, high=2),
        random_ints(4, low=-1, high=2),
    ),
    Row(
        "where",
        lambda c, x, y: [paddle.where(c, x, y), paddle.masked_fill(x, paddle.logical_not(c), 2.0)],
        random_bools(4),
        X,
        Y,
    ),
    Row(
        "complex-arithmetic",
        lambda x, y: [
            paddle.as_real(z)
            for z in combine_functions("add subtract multiply divide")(make_complex(x), make_complex(y))
        ],
        X,
        Y,
    ),
    Row("complex-parts", lambda x: combine_functions("real imag abs angle")(paddle.conj(make_complex(x)) * 2), X),
    Row("complex-cast", lambda x: paddle.as_real(x.astype("complex128")), X),
    Row(
        "floor_divide-by-infinity",
        paddle.floor_divide,
        EDGE_CASES[:, None],
        np.float32([-np.inf, np.inf, -3]),
        **SINGLE_EXPORT,
    ),
    Row("close-to-infinity", paddle.isclose, *np.meshgrid(EDGE_CASES, EDGE_CASES), **SINGLE_EXPORT),
    Row(
        "close-without-tolerance",
        lambda x: paddle.isclose(x, -x, 0.0, 0.0),
        np.float32([1e-16, 1e-14]),
        **SINGLE_EXPORT,
    ),
    Row("bessel-overflow", combine_functions("i0 i1"), np.float32([-3e38, 3e38]), **SINGLE_EXPORT),
    Row(
        "complex-quotient-of-extremes",
        lambda x: paddle.as_real(paddle.complex(x, x) / paddle.complex(x * 2, -x)),
        np.float32([1e20, 1e-25, -3]),
        since="3.2",
        **SINGLE_EXPORT,
    ),
)
def test_elementwise_operator_matches_paddle(row):
    row.check()


@given(
    mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=3),
    st.sampled_from(
        [
            "add",
            "subtract",
            "multiply",
            "maximum",
            "fmin",
            "floor_divide",
            "remainder",
            "equal",
            "less_equal",
        ]
    ),
    st.sampled_from(["float32", "float64", "int32", "int64"]),
    st.sampled_from([7, 11, None]),
)
def test_binary_operator_matches_paddle_with_broadcasting(shapes, name, dtype, opset):
    x, y = (random_ints(*shape, low=-9, high=9, seed=seed) for seed, shape in enumerate(shapes.input_shapes))
    check(combine_functions(name), np.asarray(x, dtype), np.asarray(y * 2 + 1, dtype), opsets=[opset])
