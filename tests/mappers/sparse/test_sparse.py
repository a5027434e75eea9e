"""Sparse convolution networks."""

import numpy as np
import pytest

import paddlemap
from tests.oracle import SAVES_PIR, check, paddle, random_floats
from tests.programs import (
    make_legacy_block,
    make_legacy_feed,
    make_legacy_fetch,
    make_legacy_op,
    make_legacy_var,
    write_legacy,
)

sparse = paddle.sparse
SHAPE = [2, 5, 6, 7, 2]
INDICES = np.int32(np.unravel_index(np.random.default_rng(0).permutation(420)[:40], SHAPE[:-1]))
VALUES = random_floats(40, 2)


class Encoder(paddle.nn.Layer):
    def __init__(self, *layers, shape=SHAPE, has_residual=False):
        super().__init__()
        self.first, self.layers = layers[0], paddle.nn.Sequential(*layers[1:])
        self.shape, self.has_residual = shape, has_residual

    def forward(self, indices, values):
        x = self.first(sparse.sparse_coo_tensor(indices, values, self.shape))
        y = sparse.add(self.layers(x), x) if self.has_residual else self.layers(x)
        return y.to_dense(), y.values(), y.indices()


def check_encoder(*layers, indices=INDICES, **options):
    check(Encoder(*layers, **options), indices, VALUES, dynamic=[[1], [0]], dygraph=True)


def test_residual_submanifold_block_matches_paddle():
    norm = sparse.nn.BatchNorm(3)
    norm._mean.set_value(random_floats(3))
    layers = sparse.nn.SubmConv3D(2, 3, [3, 1, 3]), sparse.nn.SubmConv3D(3, 3, 3), norm, sparse.nn.ReLU()
    check_encoder(*layers, has_residual=True)


def test_strided_convolution_sums_duplicate_indices():
    indices = np.concatenate([INDICES[:, :38], INDICES[:, :2]], 1)
    convolution = sparse.nn.Conv3D(2, 3, [3, 2, 2], [2, 1, 3], [1, 0, 1], [1, 2, 1])
    check_encoder(convolution, sparse.nn.LeakyReLU(0.2) if SAVES_PIR else sparse.nn.ReLU(), indices=indices)


def test_planar_convolution_matches_paddle():
    layers = sparse.nn.SubmConv2D(2, 3, 3), sparse.nn.Conv2D(3, 2, [3, 2], [2, 1], [1, 0])
    check_encoder(
        *layers, sparse.nn.ReLU6() if SAVES_PIR else sparse.nn.ReLU(), indices=INDICES[[0, 2, 3]], shape=[2, 6, 7, 2]
    )


def test_export_rejects_sparse_output(tmp_path):
    variables = [make_legacy_var("i", [4, -1], "int32"), make_legacy_var("v", [-1, 2])]
    op = make_legacy_op("sparse_sparse_coo_tensor", {"indices": "i", "values": "v"}, {"out": "y"}, shape=SHAPE)
    block = make_legacy_block(variables, [make_legacy_feed("i"), make_legacy_feed("v", 1), op, make_legacy_fetch("y")])
    with pytest.raises(paddlemap.PaddlemapError, match="no sparse tensors"):
        paddlemap.export(write_legacy(tmp_path / "model", [block]))
