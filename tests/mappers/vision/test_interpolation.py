import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.oracle import Row, append_legacy_op, check, paddle, parametrize_rows, random_floats, random_ints

F = paddle.nn.functional
X = random_floats(2, 2, 5, 8)
RANKS = {"nearest": 2, "linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def wrap_legacy_op(op, **attrs):
    return lambda x: append_legacy_op(op, {"X": x}, {"interp_method": op.split("_")[0], **attrs})


def wrap_interpolate(*size, **options):
    return lambda x: F.interpolate(x, size or None, **options)


@parametrize_rows(
    *(Row(f"{m}-size", wrap_interpolate(7, 3, mode=m), X) for m in ("nearest", "bilinear", "bicubic")),
    Row("trilinear-size", wrap_interpolate(3, 7, 4, mode="trilinear", data_format="NCDHW"), X[None]),
    Row("linear-one-pixel", wrap_interpolate(1, mode="linear", data_format="NCW"), X[0]),
    Row("trilinear-one-pixel", wrap_interpolate(1, 3, 1, mode="trilinear", data_format="NCDHW"), X[None]),
    Row("antialias-one-pixel", wrap_interpolate(1, 3, mode="bilinear", antialias=True), X, since="3.3"),
    *(Row(f"{m}-one-pixel", wrap_interpolate(1, 3, mode=m), X) for m in ("nearest", "bilinear", "bicubic")),
    *(Row(f"{m}-same-size", wrap_interpolate(scale_factor=1.1, mode=m), X) for m in ("nearest", "bilinear", "bicubic")),
    *(
        Row(f"{m}-antialias", wrap_interpolate(3, 11, mode=m, antialias=True), X, since="3.3")
        for m in ("bilinear", "bicubic")
    ),
    Row(
        "antialias-nan",
        wrap_interpolate(3, 3, mode="bilinear", antialias=True),
        np.where(X[0, 0, 0, 0] == X, np.float32("nan"), X),
        since="3.3",
        opsets=[None],
    ),
    Row(
        "antialias-one-corner",
        wrap_interpolate(1, 3, mode="bicubic", antialias=True, align_corners=True),
        X,
        since="3.3",
    ),
    Row("antialias-scale", wrap_interpolate(scale_factor=0.45, mode="bilinear", antialias=True), X, since="3.3"),
    Row(
        "antialias-corners", wrap_interpolate(3, 4, mode="bicubic", antialias=True, align_corners=True), X, since="3.3"
    ),
    Row("one-axis-keeps-its-size", wrap_interpolate(scale_factor=[1.1, 2], mode="bilinear"), X),
    Row("nearest-twice", wrap_interpolate(scale_factor=2), X),
    Row("nearest-rounding", wrap_interpolate(82, 46), random_floats(1, 1, 2, 14)),
    Row("nearest-rounding-whole", wrap_interpolate(scale_factor=41), random_floats(1, 1, 3, 2)),
    Row("scale-rounding", wrap_interpolate(scale_factor=[0.29, 0.7], mode="bilinear"), random_floats(1, 1, 100, 90)),
    Row("nhwc", wrap_interpolate(scale_factor=2, mode="bilinear", data_format="NHWC"), X),
    Row("float64", wrap_interpolate(7, 3, mode="bicubic"), X.astype("float64")),
    Row("size-tensor", lambda x, s: F.interpolate(x, s), X, np.array([7, 9], "int32"), dynamic=[True, False]),
    Row(
        "scale-tensor",
        lambda x, s: F.interpolate(x, scale_factor=s, mode="bilinear"),
        X,
        np.array([1.5, 0.7], "float32"),
        dynamic=[True, False],
    ),
    Row("uint8", wrap_interpolate(7, 9), random_ints(1, 2, 3, 4, low=0, dtype="uint8"), until="3.0"),
    Row("nearest-corners", wrap_legacy_op("nearest_interp_v2", out_h=9, out_w=5, align_corners=True), X, until="3.0"),
    Row("v1-nearest", wrap_legacy_op("nearest_interp", scale=1.5, align_corners=False), X, until="3.0"),
    Row("v1-bilinear", wrap_legacy_op("bilinear_interp", scale=1.5, align_corners=False, align_mode=0), X, until="3.0"),
    Row("v1-bicubic", wrap_legacy_op("bicubic_interp", out_h=3, out_w=9), X, until="3.0"),
    Row("v1-trilinear", wrap_legacy_op("trilinear_interp", scale=1.7), X[None], until="3.0"),
)
def test_interpolation_matches_paddle(row):
    row.check()


@given(st.sampled_from(list(RANKS)), st.data(), st.booleans(), st.integers(0, 1), st.booleans())
def test_interpolate_matches_paddle_for_any_size_or_scale(mode, data, align_corners, align_mode, by_scale):
    def draw_per_axis(elements):
        return data.draw(st.lists(elements, min_size=RANKS[mode], max_size=RANKS[mode]))

    x = random_floats(1, 2, *draw_per_axis(st.integers(3, 14)))
    scales = st.sampled_from([0.4, 0.5, 0.7, 1.0, 1.1, 1.5, 2.0, 3.0])
    options = {"scale_factor": draw_per_axis(scales)} if by_scale else {"size": draw_per_axis(st.integers(1, 23))}
    options |= {"align_corners": align_corners and mode != "nearest", "align_mode": align_mode}
    layout = ["NCW", "NCHW", "NCDHW"][x.ndim - 3]
    check(lambda x: F.interpolate(x, mode=mode, data_format=layout, **options), x, opsets=[10, None])


def test_integer_factor_emits_one_resize_with_constant_scales():
    for mode in ("nearest", "bilinear"):
        (node,) = check(wrap_interpolate(scale_factor=2, mode=mode), X).graph.node
        assert (node.op_type, len(node.input)) == ("Resize", 3)
