import numpy as np
import pytest

from paddlemap.core.passes.general import convolutions, elementwise
from paddlemap.core.passes.infrastructure.manager import PassManager
from paddlemap.core.targets.onnxruntime import blocked_layout, softmax, winograd
from paddlemap.core.targets.registry import get_target
from paddlemap.core.tensors.dtypes import FLOAT32
from paddlemap.core.tensors.weights import LazyTensor
from tests.rewrites import add_conv, apply_and_verify, random_floats

IMAGE = (2, 4, 7, 6)


def test_only_zero_pad_folds_into_conv():
    def build_padded_conv(value):
        return lambda g, x: add_conv(g, g.Pad(x, [0, 0, 1, 2, 0, 0, 0, 1], value), 3, 3, pads=[1, 0, 0, 1])

    assert apply_and_verify(convolutions.fold_pad_into_conv, build_padded_conv(0), IMAGE) == {"Conv": 1}
    assert apply_and_verify(convolutions.fold_pad_into_conv, build_padded_conv(1), IMAGE) is None


@pytest.mark.parametrize(("start", "op_counts"), [(1, {"Conv": 1}), (2, None)])
def test_slice_folds_into_conv_with_enough_padding(start, op_counts):
    def build(g, x):
        return add_conv(g, x, 3, 3, pads=[2] * 4, strides=[2, 2])[:, :, start:, 1:]

    assert apply_and_verify(convolutions.fold_slice_into_conv, build, IMAGE, unknown=(0, 2, 3)) == op_counts


@pytest.mark.parametrize("stride", [1, 2])
def test_parallel_branches_merge(stride):
    def build(g, x):
        return add_conv(g, x, 5, 1, strides=[stride] * 2) + add_conv(g, x, 5, 3, pads=[1] * 4, strides=[stride] * 2)

    assert apply_and_verify(convolutions.merge_parallel_convs, build, IMAGE) == {"Conv": 1}


@pytest.mark.parametrize(("hidden_channels", "op_counts"), [(8, {"Conv": 1}), (1, None)])
def test_pointwise_pairs_merge_unless_they_are_a_bottleneck(hidden_channels, op_counts):
    assert (
        apply_and_verify(
            convolutions.merge_pointwise_convs, lambda g, x: add_conv(g, add_conv(g, x, hidden_channels), 6), IMAGE
        )
        == op_counts
    )


def test_hard_swish_becomes_one_node():
    fuse = elementwise.fuse_hard_swish
    assert apply_and_verify(fuse, lambda g, x: x * g.Clip(x + 3, 0, 6) / 6, IMAGE) == {"HardSwish": 1}
    assert apply_and_verify(fuse, lambda g, x: g.HardSigmoid(x, alpha=1 / 6) * x, IMAGE) == {"HardSwish": 1}
    assert apply_and_verify(fuse, lambda g, x: g.HardSigmoid(x) * x, IMAGE) is None


def test_gated_residual_is_factored():
    def build(g, x):
        return x + x * g.HardSigmoid(add_conv(g, g.GlobalAveragePool(x), 4))

    assert apply_and_verify(elementwise.factor_gated_residual, build, IMAGE)["Add"] == 1

    def apply_both_passes(graph):
        elementwise.factor_gated_residual(graph)
        PassManager().run(graph, get_target("onnxruntime").optimizations)

    assert apply_and_verify(apply_both_passes, build, IMAGE) == {"GlobalAveragePool": 1, "Conv": 1, "Clip": 1, "Mul": 1}


def test_an_affine_between_convolutions_becomes_a_batch_norm():
    rule = blocked_layout.convert_affine_to_batch_norm
    op_counts = apply_and_verify(rule, lambda g, x: g.Relu(add_conv(g, x, 8)) * 2 + random_floats(8, 1, 1), IMAGE)
    assert op_counts == {"Conv": 1, "Relu": 1, "BatchNormalization": 1}
    assert apply_and_verify(rule, lambda g, x: g.Gelu(add_conv(g, x, 8)), IMAGE) is None


def test_unaligned_channels_are_padded_at_their_producer():
    def build(g, x):
        return add_conv(g, g.Sigmoid(add_conv(g, g.Relu(add_conv(g, x, 10)), 10, 3, group=10)), 3)

    assert apply_and_verify(blocked_layout.align_channels, build, IMAGE) == {"Conv": 3, "Relu": 1, "Sigmoid": 1}
    assert apply_and_verify(blocked_layout.align_channels, lambda g, x: add_conv(g, x, 3), (1, 9, 2, 2)) == {
        "Pad": 1,
        "Conv": 1,
    }


@pytest.mark.parametrize("classes", [2, 19])
def test_channel_softmax_is_decomposed(classes):
    assert "Softmax" not in apply_and_verify(
        softmax.decompose_channel_softmax, lambda g, x: g.Softmax(x * 200, axis=1), (2, classes, 3, 4)
    )


@pytest.mark.parametrize("dynamic_axes", [(), (0, 2, 3)])
@pytest.mark.parametrize(
    ("size", "attrs"),
    [
        ((16, 16), {"pads": [1] * 4}),
        ((13, 22), {"pads": [1] * 4, "bias": False}),
        ((15, 14), {}),
        ((11, 12), {"pads": [0, 3, 2, 1]}),
        ((17, 10), {"pads": [2, 3, 2, 3], "dilations": [2, 3]}),
        ((30, 28), {"pads": [8] * 4, "dilations": [8, 8]}),
        ((9, 12), {"kernel": 5, "pads": [2] * 4}),
        ((13, 16), {"kernel": 5, "pads": [6, 1, 6, 4], "dilations": [3, 2]}),
    ],
)
def test_winograd_replaces_conv(size, attrs, dynamic_axes):
    attrs = {"kernel": 3} | attrs
    op_counts = apply_and_verify(
        winograd.apply_winograd, lambda g, x: add_conv(g, x, 100, **attrs), (2, 96, *size), unknown=dynamic_axes
    )
    assert "Conv" not in op_counts


def test_winograd_handles_dynamic_single_pixel():
    assert apply_and_verify(
        winograd.apply_winograd, lambda g, x: add_conv(g, x, 96, 3, pads=[1] * 4), (1, 96, 1, 1), unknown=(2, 3)
    )


@pytest.mark.parametrize(
    ("shape", "attrs"),
    [
        ((1, 32, 16, 16), {}),
        ((1, 96, 5, 5), {}),
        ((1, 96, 32, 32), {"strides": [2, 2]}),
        ((1, 96, 33, 33), {"pads": [16] * 4, "dilations": [16, 16]}),
    ],
)
def test_winograd_skips_unprofitable_conv(shape, attrs):
    assert apply_and_verify(winograd.apply_winograd, lambda g, x: add_conv(g, x, 96, 3, **attrs), shape) is None


@pytest.mark.parametrize(("scale", "zero_count"), [(1, 8), (1e-32, 0)])
def test_tiny_weights_flush_unless_all_are_tiny(scale, zero_count):
    weight = random_floats(4, 8, 1, 1, low=0.5) * np.float32(scale)
    weight[2] = 1e-40

    def apply(graph):
        convolutions.flush_tiny_weights_to_zero(graph)
        assert np.count_nonzero(graph.nodes[0].get_input(1).const == 0) == zero_count

    apply_and_verify(
        apply, lambda g, x: g.Conv(x, g.const(LazyTensor(FLOAT32, weight.shape, np.copy, [weight]))), (1, 8, 3, 3)
    )
