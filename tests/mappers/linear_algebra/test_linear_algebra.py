"""Matmuls, linear systems, diagonals and Fourier transforms."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.oracle import (
    Row,
    append_legacy_op,
    check,
    paddle,
    parametrize_rows,
    random_floats,
    random_ints,
)

L = paddle.linalg
A, B, V = random_floats(2, 3, 4), random_floats(4, 5), random_floats(4)
SQUARE, LARGE = random_floats(2, 3, 3), random_floats(8, 8)
POSITIVE_DEFINITE = SQUARE @ SQUARE.swapaxes(1, 2) + np.eye(3, dtype="float32")
ZERO_PIVOT = np.float32([[0, 1, 2], [0, 3, 1], [4, 1, 1]])
TWO_OPSETS = {"opsets": [9, None]}


def to_real(z):
    return paddle.as_real(z) if paddle.is_complex(z) else z


def wrap_legacy_op(kind, **attrs):
    return lambda x, y: append_legacy_op(kind, {"X": x, "Y": y}, attrs)


@parametrize_rows(
    Row("matmul", lambda a, b, v: [a @ b, a @ v, v @ b, v @ v, paddle.matmul(b, a, True, True)], A, B, V),
    Row(
        "matmul-complex",
        lambda a, b: to_real(paddle.as_complex(a) @ paddle.as_complex(b)),
        random_floats(3, 4, 2),
        random_floats(4, 5, 2),
        dynamic=False,
    ),
    Row("legacy_matmul", wrap_legacy_op("matmul", alpha=0.5, transpose_Y=True), A, A, until="3.0"),
    Row("legacy_matmul-vector", wrap_legacy_op("matmul"), A, V, until="3.0"),
    Row("legacy_matmul-vectors", wrap_legacy_op("matmul"), V, V, until="3.0"),
    Row("mul", wrap_legacy_op("mul", x_num_col_dims=1, y_num_col_dims=2), A, random_floats(6, 2, 5, 2), until="3.0"),
    Row(
        "fc",
        lambda x, w, b: append_legacy_op(
            "fc", {"Input": x, "W": w, "Bias": b}, {"in_num_col_dims": 2, "activation_type": "relu"}
        ),
        A,
        B,
        random_floats(5),
        until="3.0",
        dynamic=False,
    ),
    Row(
        "linear_v2",
        lambda x, w, b: paddle._C_ops.linear_v2(x, w, b, True),
        A,
        B.T,
        random_floats(5),
        since="3.3",
        dynamic=False,
    ),
    Row("vectors", lambda m, v: [paddle.mv(m, v), paddle.dot(m, m), L.multi_dot([v, m.T, m])], B.T, V),
    Row("addmm", lambda c, a, b: paddle.addmm(c, a, b, 0.5, 2.0), random_floats(1, 5), A[0], B, dynamic=False),
    Row("baddbmm", lambda c, a: paddle.baddbmm(c, c, a, 0.5, 2.0), SQUARE, -SQUARE, since="3.1"),
    Row("bilinear", paddle.nn.functional.bilinear, random_floats(5, 3), B.T, A, random_floats(1, 2), dynamic=False),
    Row("kron", paddle.kron, A, B),
    Row("cross", lambda x, y: [paddle.cross(x, y), paddle.cross(x, y, 2)], SQUARE, SQUARE**2, dynamic=False),
    Row("inverse", paddle.inverse, SQUARE, **TWO_OPSETS),
    Row("inverse-pivoting", lambda x: [paddle.inverse(x), L.det(x), L.slogdet(x)], ZERO_PIVOT, **TWO_OPSETS),
    Row("inverse-loop", lambda x: [paddle.inverse(x), L.det(x)], LARGE.astype("float64"), tolerance=1e-9, **TWO_OPSETS),
    Row(
        "solve",
        lambda a, b, v: [L.solve(a, b), L.solve(a, v)],
        SQUARE,
        A[:1],
        random_floats(3),
        dynamic=False,
        **TWO_OPSETS,
    ),
    Row(
        "triangular_solve",
        lambda a, b: [L.triangular_solve(a, b), L.triangular_solve(a, b, False, True, True)],
        SQUARE,
        A,
        **TWO_OPSETS,
    ),
    Row("cholesky", lambda x: [L.cholesky(x), L.cholesky(x, True)], POSITIVE_DEFINITE, **TWO_OPSETS),
    Row(
        "cholesky_solve",
        lambda b, a: [L.cholesky_solve(b, a), L.cholesky_solve(b, a, True)],
        A,
        POSITIVE_DEFINITE,
        **TWO_OPSETS,
    ),
    Row(
        "matrix_power",
        lambda x: [L.matrix_power(x, n) for n in (0, 5, -2)],
        POSITIVE_DEFINITE,
        dynamic=False,
        **TWO_OPSETS,
    ),
    Row("triangles", lambda x: [paddle.tril(x), paddle.triu(x, 1), paddle.tril(x, -1)], random_ints(2, 3, 4)),
    Row("diag", lambda v, m: [paddle.diag(v, -1, 7), paddle.diag(v, 2), paddle.diag(m, 1)], V, B),
    Row("diag_embed", lambda x: paddle.diag_embed(x, -1, 2, 0), A),
    Row("diagonal", lambda x: [paddle.diagonal(x, -1, 2, 1), paddle.trace(x, 1)], A),
    Row(
        "fft-complex",
        lambda x: to_real(paddle.fft.ifft2(paddle.as_complex(x), norm="ortho")),
        random_floats(3, 5, 2),
        dynamic=[[0, 1]],
    ),
    Row("fft-long", lambda x: to_real(paddle.fft.rfft(x)), random_floats(2, 2048), opsets=[13, 20], dynamic=False),
    Row("fft-unknown-length", lambda x: paddle.fft.irfft(paddle.fft.rfft(x)), random_floats(2, 6)),
    Row(
        "stft",
        lambda x: to_real(paddle.signal.stft(x, 8, 3, normalized=True, onesided=False)),
        random_floats(2, 30),
        dynamic=[[0]],
    ),
)
def test_linear_algebra_operator_matches_paddle(row):
    row.check()


@given(
    st.sampled_from(
        [
            "ij,jk->ik",
            "bhqd,bhkd->bhqk",
            "...d,...d->...",
            "ab,cd->cadb",
            "abc,cb->a",
            "ij,k->ik",
            "ijk->kj",
            "ii->i",
            "ij,jk,kl",
            "...ij,...jk",
        ]
    ),
    st.sampled_from([9, None]),
)
def test_einsum_matches_paddle_for_each_equation(equation, opset):
    terms = equation.split("->")[0].replace("...", "yz").split(",")
    operands = [random_floats(*(2 + ord(c) % 3 for c in term), seed=seed) for seed, term in enumerate(terms)]
    check(lambda *x: paddle.einsum(equation, *x), *operands, opsets=[opset])


@given(
    st.sampled_from(["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]),
    st.lists(st.integers(2, 7), min_size=2, max_size=3),
    st.sampled_from([None, 3, 8]),
    st.sampled_from([0, -1]),
    st.sampled_from(["forward", "backward", "ortho"]),
)
def test_fft_matches_paddle_for_any_length_and_axis(name, shape, n, axis, norm):
    takes_reals = name in ("rfft", "ihfft")
    assume(takes_reals or (n or 0) <= shape[axis])  # otherwise Paddle adds a complex `pad`, which is not a transform

    def apply_transform(x):
        signal = x if takes_reals else paddle.complex(x, x * x)
        return to_real(getattr(paddle.fft, name)(signal, n, axis, norm))

    check(apply_transform, random_floats(*shape), dynamic=n is None)


@given(st.integers(1, 6), st.integers(1, 6), st.sampled_from([0, -1]), st.sampled_from([(9,), (8, 2, 7)]))
def test_frame_and_overlap_add_match_paddle(length, hop, axis, shape):
    def frame_and_overlap_add(x):
        frames = paddle.signal.frame(x, length, hop, axis)
        return frames, paddle.signal.overlap_add(frames, min(hop, length), axis)

    check(frame_and_overlap_add, random_floats(*shape))


@pytest.mark.parametrize("batch_size", [1, 3])
def test_solve_selects_vectors_or_matrix_at_run_time(batch_size):
    def solve_and_flatten(x, y):
        return paddle.linalg.solve(x, y).reshape([-1])

    check(solve_and_flatten, random_floats(batch_size, 3, 3), random_floats(3, 3), dynamic=[[0], [0]])
