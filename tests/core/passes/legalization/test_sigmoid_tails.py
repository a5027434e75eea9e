"""ONNX Runtime's Sigmoid is 0 below about -17, where Paddle's is exp(x)."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from tests.oracle import check

LOGITS = np.linspace(-40, -12, 12, dtype="float32").reshape(3, 4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.sigmoid(x).log(),
        lambda x: (F.sigmoid(x).transpose([1, 0])[1:] * 0.5 + 1e-12).log2(),
        lambda x: (F.sigmoid(x) * F.sigmoid(x + 10)).clip(1e-30).log(),
        lambda x: (F.sigmoid(x) * F.softmax(x)).log(),
        lambda x: F.sigmoid(x) / F.sigmoid(x).sum(1, keepdim=True),
        lambda x: F.sigmoid(x) ** 0.1,
        lambda x: F.sigmoid(x - 5) * 1e8,
        lambda x: paddle.reciprocal(F.sigmoid(x)),
    ],
)
def test_magnified_sigmoid_matches_paddle(function):
    check(function, LOGITS, dynamic=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.sigmoid(x) / 2,
        lambda x: (F.sigmoid(x) + 2).log(),
        lambda x: 1 / ((F.silu(x) * F.silu(x)).mean() + 1e-3),
    ],
)
def test_ordinary_sigmoid_is_kept(function):
    assert "Sigmoid" in [node.op_type for node in check(function, LOGITS / 10, dynamic=False).graph.node]
