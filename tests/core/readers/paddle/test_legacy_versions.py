"""Results that depend on which Paddle wrote a legacy file."""

import numpy as np
import onnxruntime
import pytest

import paddlemap
from tests.programs import (
    encode_field,
    make_legacy_block,
    make_legacy_feed,
    make_legacy_fetch,
    make_legacy_op,
    make_legacy_var,
    write_legacy,
)


@pytest.mark.parametrize(
    ("version", "revisions", "declared_sum", "quotient"),
    [
        (2004002, {}, [1], -1),
        (2005000, {}, [], -2),
        (0, {}, [1], -1),
        (0, {}, [], -2),
        (0, {"set_value": 3, "elementwise_max": 1}, [1], -1),
        (0, {"set_value": 4, "elementwise_max": 1}, [1], -2),
        (0, {"set_value": 4}, [1], -2),
        (0, {"set_value": 4, "thresholded_relu": 1}, [1], -2),
    ],
)
def test_floor_divide_rounding_depends_on_writer_version(tmp_path, version, revisions, declared_sum, quotient):
    shapes = {"a": [1], "b": [1], "sum": declared_sum, "y": [1]}
    ops = [
        make_legacy_feed("a"),
        make_legacy_feed("b", 1),
        make_legacy_op("reduce_sum", {"X": "b"}, {"Out": "sum"}, reduce_all=True, dim=[0]),
        make_legacy_op("elementwise_floordiv", {"X": "a", "Y": "sum"}, {"Out": "y"}),
        make_legacy_fetch("y"),
    ]
    block = make_legacy_block([make_legacy_var(name, shape, "int64") for name, shape in shapes.items()], ops)
    path = write_legacy(tmp_path / "model", [block], version=version)
    pairs = [encode_field(1, name) + encode_field(2, encode_field(1, number)) for name, number in revisions.items()]
    path.write_bytes(path.read_bytes() + encode_field(5, encode_field(1, pairs)))
    (actual,) = onnxruntime.InferenceSession(paddlemap.export(path)).run(
        None, {"a": np.array([-3]), "b": np.array([2])}
    )
    assert actual.tolist() == [quotient]
