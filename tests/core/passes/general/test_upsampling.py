import pytest

from paddlemap.core.passes.general import upsampling
from paddlemap.core.passes.infrastructure.rewriter import apply_rules
from tests.rewrites import add_conv, apply_and_verify, random_floats

FLOOR = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
SAME = {"pads": [1] * 4}


def apply_resize(g, x, factor, **attrs):
    return g.Resize(x, scales=[1.0, 1.0, factor, factor], **(attrs or FLOOR))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_pointwise_convolution_moves_before_the_resize(mode):
    def build(g, low_resolution_input, skip_input):
        resized = g.Resize(
            low_resolution_input,
            sizes=g.vector([*g.sizes(low_resolution_input)[:2], *g.sizes(skip_input)[2:]]),
            mode=mode,
        )
        return add_conv(g, g.concat([skip_input, resized], 1), 8)

    op_counts = apply_and_verify(
        upsampling.move_pointwise_conv_before_resize, build, (2, 32, 3, 4), (2, 5, 7, 9), unknown=(0, 2, 3)
    )
    assert (op_counts["Conv"], op_counts["Resize"], op_counts["Add"]) == (2, 1, 1)


def test_conv_stays_after_downsampling():
    assert (
        apply_and_verify(
            upsampling.move_pointwise_conv_before_resize,
            lambda g, x: add_conv(g, apply_resize(g, x, 0.5), 8),
            (2, 32, 4, 4),
        )
        is None
    )


@pytest.mark.parametrize("attrs", [FLOOR, {"mode": "nearest"}])
@pytest.mark.parametrize("factor", [2, 4])
def test_3x3_conv_moves_before_nearest_resize(attrs, factor):
    def build(g, x):
        return add_conv(g, apply_resize(g, x, factor, **attrs), 5, 3, **SAME)

    assert (
        apply_and_verify(upsampling.move_conv_before_nearest_resize, build, (2, 48, 3, 1), unknown=(0, 2, 3))[
            "DepthToSpace"
        ]
        == 1
    )


def test_conv_moves_before_concatenated_resizes():
    def build(g, a, b, c):
        return add_conv(g, g.concat([apply_resize(g, a, 4), c, apply_resize(g, b, 2)], 1), 5, 3, **SAME)

    op_counts = apply_and_verify(
        upsampling.move_conv_before_nearest_resize, build, (2, 24, 1, 2), (2, 24, 2, 4), (2, 7, 4, 8)
    )
    assert (op_counts["Conv"], op_counts["Resize"]) == (2, 1)


@pytest.mark.parametrize(
    ("factor", "attrs"),
    [
        (3, FLOOR),
        (2.2, FLOOR),
        (2, {"mode": "linear"}),
        (2, {"mode": "nearest", "coordinate_transformation_mode": "align_corners"}),
    ],
)
def test_3x3_conv_stays_after_other_resizes(factor, attrs):
    def build(g, x):
        return add_conv(g, apply_resize(g, x, factor, **attrs), 5, 3, **SAME)

    assert apply_and_verify(upsampling.move_conv_before_nearest_resize, build, (1, 48, 3, 3)) is None


@pytest.mark.parametrize(("batch", "dynamic_axes"), [(1, ()), (3, (0,))])
@pytest.mark.parametrize("gated", [False, True])
def test_conv_distributes_over_pyramid_sum(batch, dynamic_axes, gated):
    def build(g, lateral_input, top_input):
        expanded_input = add_conv(g, lateral_input, 48, bias=False)
        lateral = expanded_input * g.Sigmoid(g.GlobalAveragePool(expanded_input)) if gated else expanded_input
        return add_conv(g, lateral + apply_resize(g, top_input, 2), 5, 3, **SAME)

    def apply(graph):
        apply_rules(graph, upsampling.move_pool_before_expanding_conv, upsampling.distribute_conv_over_pyramid_sum)

    assert "Resize" not in apply_and_verify(apply, build, (batch, 6, 4, 6), (batch, 48, 2, 3), unknown=dynamic_axes)


def test_transposed_convs_merge():
    def build(g, x):
        hidden = g.Relu(g.ConvTranspose(x, random_floats(6, 5, 2, 2), random_floats(5), strides=[2, 2]))
        return g.ConvTranspose(hidden, random_floats(5, 2, 2, 2), random_floats(2), strides=[2, 2])

    assert apply_and_verify(upsampling.merge_transposed_convs, build, (2, 6, 3, 4)) == {
        "Conv": 2,
        "Relu": 1,
        "DepthToSpace": 1,
    }
