"""Random graphs around the pattern of each rewrite compute the same before and after every target's pipeline.

The generator varies what a precondition may overlook: broadcasting, dimensions of 1, an empty batch, shared values,
loops that run zero times, and discontinuous consumers of exact arithmetic.
"""

import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddlemap.api.options import OptimizeOptions
from paddlemap.compiler.plan import create_plan
from paddlemap.core.passes.infrastructure.choices import TuningChoices
from paddlemap.core.passes.infrastructure.manager import PassManager
from paddlemap.core.targets import TARGET_NAMES
from paddlemap.core.tensors import dimensions, dtypes
from tests.rewrites import assert_same_tensor, create_graph, run_graph

NEAREST = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


class PatternGenerator:
    """With `is_exact`, inputs and weights are small integers, so that every sum is exact in any order."""

    def __init__(self, g, seed, is_exact):
        self.g, self.is_exact = g, is_exact
        self.random, self.numpy_random = random.Random(seed), np.random.default_rng(seed)
        self.choose = self.random.choice
        self.inputs, self.feed, self.shared_values = [], {}, []
        self.batch_size = self.choose([0, 1, 1, 2, 2, 3])
        self.has_dynamic_dims = self.choose([False, True])

    def make_array(self, *shape):
        if self.is_exact:
            return self.numpy_random.integers(-3, 4, shape).astype("float32")
        return self.numpy_random.uniform(-1, 1, shape).astype("float32")

    def add_input(self, *shape, static_axis=1, may_broadcast=False):
        """`shape` is without the batch axis. Each dynamic dimension that may broadcast has a symbol of its own."""
        name, shape = f"x{len(self.inputs)}", [self.batch_size, *shape]
        dims = [dimensions.create_named_dim("batch"), *shape[1:]]
        for axis in range(len(shape)):
            if may_broadcast and self.random.random() < 0.25:
                shape[axis] = dims[axis] = 1
            if self.has_dynamic_dims and axis not in (0, static_axis % len(shape)):
                dims[axis] = dimensions.create_named_dim(f"{name}_{axis}")
        self.feed[name] = self.make_array(*shape)
        self.inputs.append(self.g.add_input(dtypes.FLOAT32, tuple(dims), name))
        return self.inputs[-1]

    def add_image(self, channel_count=4, **options):
        return self.add_input(channel_count, self.choose([1, 2, 5]), self.choose([1, 3, 6]), **options)

    def maybe_share(self, value):
        if self.random.random() < 0.1:
            self.shared_values.append(value)
        return value

    def apply_conv(self, x, channel_count, kernel_size=1, has_bias=None, group=1, **attributes):
        shape = channel_count, x.known_size(1) // group, kernel_size, kernel_size
        weight = self.make_array(*shape) / (1 if self.is_exact else math.sqrt(math.prod(shape[1:])))
        bias = self.make_array(channel_count) if (self.choose([0, 1]) if has_bias is None else has_bias) else None
        attributes = {"pads": [kernel_size // 2] * 4} | attributes
        return self.maybe_share(self.g.Conv(x, self.g.const(weight), bias, group=group, **attributes))

    def apply_linear(self, x, width):
        y = self.g.MatMul(x, self.make_array(x.known_size(-1), width))
        return self.maybe_share(self.choose([y, y + self.make_array(width), y + self.make_array(1, 1, width)]))

    def apply_affine_chain(self, x):
        for _ in range(self.choose([1, 2, 3, 4])):
            shape = self.choose([(), (), (1,), (1,) * x.rank, (x.known_size(1), *(1,) * (x.rank - 2))])
            constant = self.numpy_random.choice([3, 7, 10, 100, -10, 0.1], shape).astype("float32")
            x = self.maybe_share(self.choose([x * constant, x / constant, x + constant, x - constant, constant - x]))
        return x

    def apply_resize(self, x, **attributes):
        return self.maybe_share(self.g.Resize(x, None, np.float32([1, 1, 2, 2]), **(attributes or NEAREST)))

    def apply_discontinuous(self, x):
        g, x = self.g, x * self.choose([1, 10, 30, 100])
        return self.choose([g.Floor(x), g.Ceil(x), g.cast(x, dtypes.INT64), g.Sign(x), x >= 1, g.Equal(x, 0)])

    def build_affine_chain(self):
        return self.apply_affine_chain(self.add_image())

    def build_affine_around_conv(self):
        x = self.apply_affine_chain(self.add_image()) if not self.is_exact else self.add_image()
        return self.apply_affine_chain(self.apply_conv(x, 4, self.choose([1, 3]), group=self.choose([1, 2, 4])))

    def build_hard_swish(self):
        x = self.add_image()
        return self.maybe_share(x * self.g.Clip(x + np.full(self.choose([(), (1,) * 5]), 3, "float32"), 0, 6)) / 6

    def build_gated_residual(self):
        x = self.add_image()
        gate = self.g.HardSigmoid(self.apply_conv(self.add_input(4, 1, 1, may_broadcast=True), self.choose([1, 4])))
        return x + self.maybe_share(x * gate)

    def build_parallel_convs(self):
        x = self.add_image()
        return self.apply_conv(x, 5, 3) + self.apply_conv(x, self.choose([1, 5, 5]), self.choose([1, 3]))

    def build_pointwise_convs(self):
        return self.apply_conv(self.apply_conv(self.add_image(), self.choose([1, 10])), 3)

    def build_padded_and_cropped_conv(self):
        x = self.g.Pad(self.add_image(), [0, 0, 2, 1, 0, 0, self.choose([0, 1]), 1], self.choose([None, 1]))
        return self.apply_conv(x, 3, 3, pads=[self.choose([0, 2]), 2, 0, 0])[:, :, self.choose([1, 2]) :, 1:]

    def build_unaligned_channels(self):
        x = self.g.Relu(self.apply_conv(self.add_image(), 10))
        return self.apply_conv(self.g.Relu(self.apply_conv(x, 10, 3, group=10)), 3)

    def build_resized_conv(self):
        small = self.add_input(48, 2, 3)
        resized = self.apply_resize(small, **self.choose([NEAREST, {"mode": "linear"}]))
        x = self.choose([resized, self.g.concat([resized, self.add_input(3, 4, 6)], 1)])
        return self.apply_conv(x, 4, self.choose([1, 3]))

    def build_feature_pyramid(self):
        above = self.apply_resize(self.add_input(48, 2, 3))
        lateral = self.add_input(4, 4, 6, may_broadcast=True)
        lateral = self.apply_conv(lateral, 48, has_bias=False) if lateral.known_size(1) == 4 else lateral
        if not self.is_exact and self.choose([False, True]):
            lateral = lateral * self.g.Sigmoid(self.g.GlobalAveragePool(lateral))
        return self.apply_conv(self.maybe_share(lateral + above), 4, 3)

    def build_transposed_convs(self):
        x = self.add_image()
        for shape in ((4, 3, 2, 2), (3, 1, 2, 2)):
            x = self.maybe_share(self.g.Relu(self.g.ConvTranspose(x, self.make_array(*shape), strides=[2, 2])))
        return x

    def build_wide_conv(self):
        return self.apply_conv(self.add_input(64, 14, self.choose([1, 15])), 64, 3)

    def build_matmuls(self):
        x = self.add_input(self.choose([1, 3]), 4, static_axis=-1)
        siblings = [self.apply_linear(x, 6) for _ in range(3)]
        y = self.apply_linear(siblings[0], 4) + self.add_input(1, 4, static_axis=-1, may_broadcast=True)
        self.shared_values += siblings[1:]
        return self.choose([y, y[:, 0], y[:, -1]])

    def build_tokens(self):
        g, x = self.g, self.add_image()
        _, channel_count, height, width = g.sizes(x)
        tokens = g.Relu(g.swap_axes(g.reshape(x, [g.size(x, 0), channel_count, height * width]), 1, 2))
        return self.apply_conv(g.reshape(g.swap_axes(tokens, 1, 2), g.sizes(x)), 3)

    def build_linear_before_conv(self):
        g, x = self.g, self.add_input(6, 4, static_axis=-1)
        tokens = g.swap_axes(self.apply_linear(x, 5), 1, 2)
        shape = self.choose([[0, 5, 2, 3], [0, 0, 0, 1], [g.size(x, 0), 5, g.size(x, 1), 1], [0, 10, 3, 1]])
        return self.apply_conv(g.Reshape(tokens, g.vector(shape)), 3)

    def build_broadcast_before_conv(self):
        g, x = self.g, self.add_image()
        pooled = self.choose([self.add_input(2, 1, 1), g.ReduceMax(x, [2, 3]), g.ReduceMax(x, [2]), x[:, :1, :1, :1]])
        repeats = [1, self.choose([1, 2]), g.size(x, 2), 1 if pooled.dims[3] == x.dims[3] else g.size(x, 3)]
        parts = [x, self.maybe_share(g.Tile(pooled, g.vector(repeats)))]
        return self.apply_conv(g.concat(self.random.sample(parts, 2), 1), 3)

    def build_resampling(self):
        g, x = self.g, self.add_image(16)
        modes = ["half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"]
        attributes = {"mode": "linear", "coordinate_transformation_mode": self.choose(modes)}
        sizes = g.vector([g.size(x, 0), 16, self.choose([1, 4]), 7])
        return self.choose(
            [
                g.Resize(x, None, None, sizes, **attributes),
                g.Resize(x, None, np.float32([1, 1, 2.5, 2]), **attributes),
                g.Gather(g.Gather(x, self.choose([[0, -1, 0], 0]), axis=3), [-1, 0], axis=2),
                g.ArgMax(x, axis=1, keepdims=self.choose([0, 1])),
            ]
        )

    def build_attention(self):
        g = self.g
        self.has_dynamic_dims = False
        q, k, v = (self.add_input(2, 3, 4) for _ in range(3))
        mask = self.add_input(2, 3, 3, may_broadcast=True)
        if self.batch_size == 1 and self.choose([False, True]):  # the mask broadcasts the batch axis
            mask = g.Tile(mask, g.vector([g.size(q, 0) + 1, 1, 1, 1]))
        scores = g.MatMul(q, g.swap_axes(k, 2, 3)) * 0.5 + mask
        return g.MatMul(self.maybe_share(g.Softmax(scores, axis=-1)), v)

    def build_channel_softmax(self):
        return self.g.Softmax(self.add_image(self.choose([1, 2, 3])), axis=1)

    def build_loop(self):
        """The body fits its operands only if the loop runs."""
        g, self.has_dynamic_dims, self.batch_size = self.g, True, max(self.batch_size, 1)
        trip_count = self.choose([0, 0, 2])
        x, y = self.add_input(2, 4), self.add_input(2, 4 if trip_count else 3)
        self.feed["count"] = np.array(trip_count)
        self.inputs.append(g.add_input(dtypes.INT64, (), "count"))
        invariant = self.choose(
            [
                lambda: x + y,
                lambda: g.Reshape(y, [0, 8]),
                lambda: g.Reshape(y, [0, -1, 4]),
                lambda: g.MatMul(y, self.make_array(4, 4)),
                lambda: g.concat([x, y], 0),
                lambda: g.Relu(x),
            ]
        )
        return g.Loop(
            lambda _, total: [None, total + g.ReduceSum(invariant(), keepdims=0)], [x], count=self.inputs[-1]
        )[0]


class RandomChoices(TuningChoices):
    def __init__(self, seed):
        super().__init__()
        self.random = random.Random(seed)

    def should_apply(self, rule_name, node, default):
        return self.random.random() < 0.8


PATTERNS = [name for name in vars(PatternGenerator) if name.startswith("build_")]
INEXACT_PATTERNS = {"build_attention", "build_channel_softmax", "build_loop", "build_resampling"}


@pytest.mark.parametrize("pattern", PATTERNS)
@settings(max_examples=settings().max_examples * 3)
@given(
    seed=st.integers(0, 10**9),
    target=st.sampled_from([*TARGET_NAMES, *["onnxruntime"] * 5]),
    has_discontinuous_consumer=st.booleans(),
)
def test_pipeline_preserves_results(pattern, seed, target, has_discontinuous_consumer):
    plan = create_plan(OptimizeOptions(target=target), is_tuned=True)
    is_exact = has_discontinuous_consumer and pattern not in INEXACT_PATTERNS
    generator = PatternGenerator(plan.create_builder(17), seed, is_exact)
    result = getattr(generator, pattern)()
    result = generator.apply_discontinuous(result) if is_exact else result
    graph = create_graph(generator.g, generator.inputs, [result, *generator.shared_values])
    expected_outputs = run_graph(graph, generator.feed)
    PassManager(choices=RandomChoices(seed)).run(graph, plan.passes)
    for actual, expected in zip(run_graph(graph, generator.feed), expected_outputs, strict=True):
        assert_same_tensor(actual, expected, rtol=1e-4, atol=1e-4 * np.abs(expected).max(initial=0))
