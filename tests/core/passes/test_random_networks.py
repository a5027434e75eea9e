"""Random networks of rewrite patterns and near misses compute the same after all optimizations."""

import math
import random
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddlemap.api.options import OptimizeOptions
from paddlemap.compiler.compilation import LoweredModel, run_passes
from paddlemap.compiler.plan import create_plan
from paddlemap.core.errors import Unsupported
from tests.rewrites import apply_and_verify, random_floats


class Network:
    """Each step takes a value, and may take earlier ones of its shape."""

    def __init__(self, g, x, seed):
        self.g, self.values, self.random = g, [x], random.Random(seed)
        self.choose = self.random.choice

    def add_layers(self, steps):
        for _ in range(14):
            x = self.values[-1] if self.random.random() < 0.85 else self.choose(self.values)
            with suppress(Unsupported):
                y = getattr(self, f"add_{self.choose(steps)}")(x)
                if y.rank == x.rank and all(not isinstance(size, int) or 0 < size < 200 for size in y.shape):
                    self.values.append(y)
        return [self.values[-1], *self.random.sample(self.values, self.choose([0, 0, 1]))]

    def create_weight(self, *shape, low=-1.0):
        return self.g.const(random_floats(*shape, seed=self.random.randrange(50), low=low))

    def choose_same_shape(self, x):
        return self.choose([value for value in self.values if value.shape == x.shape] or [x])

    def add_affine(self, x):
        axis = self.choose([1, 1, 1, x.rank - 1])
        shape = self.choose([(), (1,), (x.known_size(axis), *(1,) * (x.rank - 1 - axis))])
        constant = self.create_weight(*shape, low=0.3) * self.choose([1, 1, -1])
        return self.choose([x * constant, x + constant, x - constant, constant - x, x / constant])

    def add_activation(self, x):
        g = self.g
        gate = g.HardSigmoid(x, alpha=self.choose([1 / 6, 0.2]))
        return self.choose([g.Relu(x), g.Tanh(x), x * gate, gate + 1, x * g.Clip(x + 3, 0, 6) / 6])

    def add_combination(self, x):
        return self.choose(
            [x + self.choose_same_shape(x), x + self.choose_same_shape(x), x * self.g.Tanh(self.choose_same_shape(x))]
        )

    def add_softmax(self, x):
        return self.g.Softmax(x, axis=self.choose([1, -1]))


class ImageNetwork(Network):
    STEPS = (
        "conv conv conv branches conv_transpose affine affine norm activation combination excitation pad crop "
        + "resize concat token_mixer"
    )

    def add_conv(self, x, output_channels=None, **attributes):
        channels, kernel = (
            x.known_size(1),
            attributes.pop("kernel", None) or self.choose([(1, 1), (3, 3), (5, 5), (1, 3)]),
        )
        output_channels, group = (
            output_channels or self.choose([2, 6, 10, 64, 64, channels]),
            self.choose([1, 1, 1, 2, channels]),
        )
        group = math.gcd(group, channels, output_channels)
        same_padding = {"pads": [size // 2 for size in kernel] * 2}
        other_attributes = [{"auto_pad": "SAME_UPPER"}, {"pads": [0, 1, 2, 0]}, {"pads": [2] * 4, "dilations": [2, 2]}]
        attrs = attributes or self.choose([same_padding] * 6 + other_attributes + [same_padding | {"strides": [2, 1]}])
        weight = self.create_weight(output_channels, channels // group, *kernel) / math.sqrt(
            channels // group * math.prod(kernel) / 3
        )
        return self.g.Conv(x, weight, self.choose([None, self.create_weight(output_channels)]), group=group, **attrs)

    def add_branches(self, x):
        return self.add_conv(x, 10, kernel=(3, 3), pads=[1] * 4) + self.add_conv(x, 10, kernel=(1, 1), pads=[0] * 4)

    def add_conv_transpose(self, x):
        group, side = math.gcd(x.known_size(1), self.choose([1, 1, 2])), self.choose([2, 2, 3])
        weight = self.create_weight(x.known_size(1), output_channels := self.choose([1, 4]), side, side) / math.sqrt(
            x.known_size(1)
        )
        return self.g.ConvTranspose(x, weight, self.create_weight(output_channels * group), group=group, strides=[2, 2])

    def add_norm(self, x):
        return self.g.BatchNormalization(
            x, *(self.create_weight(x.known_size(1), low=low) for low in (-1, -1, -1, 0.5))
        )

    def add_excitation(self, x):
        gate = self.add_conv(self.g.GlobalAveragePool(x), x.known_size(1), kernel=(1, 1), pads=[0] * 4)
        gated = x * self.g.HardSigmoid(gate)
        return self.choose([gated, x + gated])

    def add_pad(self, x):
        return self.g.Pad(x, [0, 0, 1, 0, 0, 0, 2, 1], self.choose([None, None, 0.5]))

    def add_crop(self, x):
        x.known_size(2)
        return self.choose([x[:, :, 1:], x[:, :, :-1], x[:, 1:]])

    def add_resize(self, x):
        nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        attrs = self.choose(
            [nearest, nearest, {}, {"mode": "linear"}, {"coordinate_transformation_mode": "asymmetric"}]
        )
        return self.g.Resize(x, None, np.float32([1, 1, 2, self.choose([2, 2, 1.5])]), **attrs)

    def add_token_mixer(self, x):
        g, (_, channels, height, width) = self.g, self.g.sizes(x)
        rows = g.swap_axes(g.Tanh(g.swap_axes(g.Reshape(x, [0, 0, -1]), 1, 2)), 1, 2)
        target = self.choose(
            [[0, channels, height, width], [0, 0, -1, height], [0, 0, 0, 1], [-1, channels, width, height]]
        )
        return self.choose([g.Reshape(rows, g.vector(target)), self.add_softmax(x)])

    def add_concat(self, x):
        return self.g.concat([x, self.choose_same_shape(x)], 1)


class TokenNetwork(Network):
    STEPS = "linear linear linear affine activation combination norm attention gather softmax"

    def add_linear(self, x, output_channels=None):
        inputs, output_channels = x.known_size(-1), output_channels or self.choose([4, 8, 8, 16])
        product = self.g.MatMul(x, self.create_weight(inputs, output_channels) / math.sqrt(inputs / 3))
        return self.choose([product, product + self.create_weight(output_channels)])

    def add_norm(self, x):
        axis = self.choose([-1, -1, 1])
        shape = [x.known_size(later) for later in range(x.normalize_axis(axis), x.rank)]
        return self.g.LayerNormalization(
            x, self.create_weight(*shape), self.create_weight(*shape), axis=axis, epsilon=0.01
        )

    def add_attention(self, x):
        g = self.g
        q, k, v = (g.transpose(g.Reshape(self.add_linear(x, 8), [0, 0, 2, 4]), [0, 2, 1, 3]) for _ in range(3))
        scores = g.MatMul(self.choose([q, q * 0.5]), g.swap_axes(k, 2, 3)) / self.choose([1, 2])
        masks = [0, x[:, None, None, :, 0], x[:, None, :, None, 0], self.create_weight(2, 1, 1), x[0, :, 0]]
        weights = g.Softmax(scores + self.choose(masks), axis=self.choose([-1, -1, 2]))
        return g.Reshape(g.transpose(g.MatMul(weights, v), [0, 2, 1, 3]), [0, 0, 8])

    def add_gather(self, x):
        return x[:, self.choose([0, -1])][:, None]


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize(("network_class", "shape"), [(ImageNetwork, (2, 64, 12, 11)), (TokenNetwork, (2, 5, 8))])
@settings(max_examples=settings().max_examples * 3)
@given(seed=st.integers(0, 10**9), dynamic_axes=st.sampled_from([(), (0,), (0, 2, 3)]))
def test_optimizations_preserve_results(target, network_class, shape, seed, dynamic_axes):
    dynamic_axes = dynamic_axes if network_class is ImageNetwork else dynamic_axes[:1] + (1,) * len(dynamic_axes[1:2])
    apply_and_verify(
        lambda graph: run_passes(LoweredModel(create_plan(OptimizeOptions(target=target)), graph)),
        lambda g, x: network_class(g, x, seed).add_layers(network_class.STEPS.split()),
        shape,
        unknown=dynamic_axes,
    )
