import numpy as np
import pytest

from paddlemap.core.passes.general import affine
from tests.rewrites import add_conv, apply_and_verify, random_floats

IMAGE = (2, 4, 5, 6)


def apply_batch_norm(g, x):
    channel_count = x.known_size(1)
    return g.BatchNormalization(x, *(random_floats(channel_count, seed=i, low=0.5) for i in range(4)), epsilon=1e-3)


@pytest.mark.parametrize("group", [1, 2, 4])
def test_affine_chain_folds_into_preceding_conv(group):
    def build(g, x):
        return (
            (2 - apply_batch_norm(g, add_conv(g, x, 8, 3, group=group) + random_floats(8, 1, 1)))
            * random_floats(1, 8, 1, 1)
            / 3
        )

    assert apply_and_verify(affine.fold_affine_after_conv, build, IMAGE) == {"Conv": 1}


@pytest.mark.parametrize("group", [1, 2])
def test_affine_chain_folds_into_conv_transpose(group):
    def build(g, x):
        return apply_batch_norm(g, g.ConvTranspose(x, random_floats(4, 3, 2, 2), strides=[2, 2], group=group))

    assert apply_and_verify(affine.fold_affine_after_conv, build, IMAGE) == {"ConvTranspose": 1}


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda g, x: [y := add_conv(g, x, 6), y * 2], id="also an output"),
        pytest.param(lambda g, x: add_conv(g, x, 6) * random_floats(6), id="along the width"),
        pytest.param(lambda g, x: add_conv(g, x, 1) * random_floats(3, 1, 1), id="widens"),
        pytest.param(lambda g, x: add_conv(g, x, 6) * random_floats(1, 1, 1, 1, 1), id="raises the rank"),
        pytest.param(lambda g, x: 2 / add_conv(g, x, 6), id="divides by it"),
        pytest.param(lambda g, x: g.Sign(add_conv(g, x, 6) * np.inf), id="infinite"),
        pytest.param(
            lambda g, x: [g.Conv(x, w := g.const(random_floats(9, 4, 1, 1))) * 2, g.Conv(-x, w)], id="shared filter"
        ),
    ],
)
def test_fold_after_conv_skips_near_misses(build):
    assert apply_and_verify(affine.fold_affine_after_conv, build, IMAGE) is None


@pytest.mark.parametrize("group", [1, 2, 4])
@pytest.mark.parametrize(("pad", "expected_counts"), [(0, {"Conv": 1}), (1, {"Conv": 1, "Add": 1})])
def test_fold_before_conv_keeps_shift_only_with_padding(group, pad, expected_counts):
    def build(g, x):
        return add_conv(g, x * random_floats(4, 1, 1, low=0.2) + 0.7, 8, 3, group=group, pads=[pad] * 4)

    assert apply_and_verify(affine.fold_affine_before_conv, build, IMAGE) == expected_counts


def test_fold_before_padded_conv_skips_zero_scale():
    def build(g, x):
        return add_conv(g, x * np.float32([0, 1, 2, 3]).reshape(4, 1, 1) + 0.7, 8, 3, pads=[1] * 4)

    assert apply_and_verify(affine.fold_affine_before_conv, build, IMAGE) is None


def test_fold_before_conv_skips_large_shift():
    assert (
        apply_and_verify(affine.fold_affine_before_conv, lambda g, x: add_conv(g, g.Abs(x + 1e4) - 1e4, 8), IMAGE)
        is None
    )


def test_fold_before_conv_preserves_gelu_pattern():
    assert apply_and_verify(affine.fold_affine_before_conv, lambda g, x: add_conv(g, g.Gelu(x), 8), IMAGE) is None


def test_affine_chain_merges_into_mul_and_add():
    assert apply_and_verify(affine.merge_affine_chain, lambda g, x: ((x + 1) * 3 - 2) / 5, IMAGE) == {
        "Mul": 1,
        "Add": 1,
    }
    assert apply_and_verify(affine.merge_affine_chain, lambda g, x: (x + 1) * 3, IMAGE) is None
