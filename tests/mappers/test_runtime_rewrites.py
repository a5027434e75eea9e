"""Operator chains whose direct ONNX form is correct, but which ONNX Runtime's optimizer breaks."""

from tests.oracle import Row, paddle, parametrize_rows, random_floats

F = paddle.nn.functional


def resize_between_transposes(x):
    return F.interpolate(x.transpose([0, 3, 1, 2]) * 2, [3, 9], mode="bicubic").transpose([0, 2, 3, 1])


@parametrize_rows(
    Row(
        "transposed-by-vector",
        lambda a, v: paddle.matmul(a, v, transpose_x=True),
        random_floats(2, 5, 3),
        random_floats(5),
    ),
    Row("transposed-mv", lambda a, v: paddle.mv(a.t(), v), random_floats(5, 3), random_floats(5)),
    Row(
        "transposed-multi_dot", lambda a, v: paddle.linalg.multi_dot([a.t(), v]), random_floats(5, 3), random_floats(5)
    ),
    Row("bicubic-shrinks", resize_between_transposes, random_floats(1, 7, 6, 2)),
    Row(
        "bicubic-NHWC",
        lambda x: F.interpolate(x, [2, 4], mode="bicubic", data_format="NHWC"),
        random_floats(1, 7, 6, 2),
    ),
)
def test_chain_matches_paddle_after_runtime_optimization(row):
    row.check()
