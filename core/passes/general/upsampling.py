"""Move a Conv before the Resize that produces its input."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.general.elementwise import get_commutative_operand_pairs, is_per_channel
from paddlemap.core.passes.infrastructure.convolution_matching import Convolution, create_lazy_tensor, match_convolution
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dtypes import Array

_MIN_RESIZED_CHANNELS = 32
# With fewer input channels, interleaving the four phases costs more than it saves.
_MIN_PHASE_CHANNELS = 48
# The taps of a 3-tap kernel that fall on each of two adjacent low-resolution pixels, for both output phases.
_PHASE_TAPS = np.array([[[1, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]])
_REPEATING_MODES = {("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"), ("half_pixel", "round_prefer_ceil")}


def _is_upsampling(resize: Node | None) -> bool:
    """Return True if `resize` changes only the height and width of an image batch, and is not known to shrink."""
    if resize is None or resize.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return False
    input_shape, output_shape, scales = (
        resize.get_input(0).shape or (),
        resize.output.shape or (),
        resize.get_optional_input(2),
    )
    if (
        not len(input_shape) == len(output_shape) == 4
        or input_shape[:2] != output_shape[:2]
        or input_shape == output_shape
    ):
        return False
    if "axes" in resize.attrs or resize.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return False
    if resize.get_optional_input(3) is None:
        return scales is not None and scales.const is not None and bool(scales.const.min() >= 1)
    return all(not (isinstance(a, int) and isinstance(b, int)) or a <= b for a, b in zip(input_shape, output_shape))


def _get_repeat_factor(resize: Node | None) -> int:
    """Return the even factor by which a nearest-neighbor Resize repeats each pixel, or 0."""
    if resize is None or not _is_upsampling(resize) or resize.attrs.get("mode", "nearest") != "nearest":
        return 0
    input_shape, output_shape, attrs = resize.get_input(0).dims, resize.output.dims, resize.attrs
    factor = dimensions.divide_dims(output_shape[2], input_shape[2])
    if not isinstance(factor, int) or output_shape[2:] != tuple(
        dimensions.multiply_dims([dim, factor]) for dim in input_shape[2:]
    ):
        return 0
    scales = resize.get_optional_input(2)
    has_whole_scales = scales is not None and np.array_equal(np.asarray(scales.const), [1, 1, factor, factor])
    is_exact = has_whole_scales or resize.get_optional_input(3) is not None
    rounding = (
        attrs.get("coordinate_transformation_mode", "half_pixel"),
        attrs.get("nearest_mode", "round_prefer_floor"),
    )
    return factor if is_exact and rounding in _REPEATING_MODES and factor % 2 == 0 else 0


def _list_input_parts(rewriter: Rewriter, conv: Convolution) -> list[tuple[Value, range]]:
    """Return the tensors that are concatenated into the Conv's input, each with its channel range."""
    concat = rewriter.get_single_use_producer(conv.x, "Concat")
    parts = concat.operands if concat and concat.attrs["axis"] == 1 else [conv.x]
    widths = dimensions.get_static_shape(
        tuple(part.shape[1] if part.shape else dimensions.create_unique_dim() for part in parts)
    )
    if widths is None:
        return []
    return [(part, range(end - width, end)) for part, width, end in zip(parts, widths, itertools.accumulate(widths))]


def _slice_weight(conv: Convolution, input_parts: Sequence[tuple[Value, range]]) -> Value:
    channels = [channel for _, channel_range in input_parts for channel in channel_range]
    if len(channels) == conv.in_channels:
        return conv.weight
    return create_lazy_tensor(
        lambda weight: weight[:, channels], (conv.shape[0], len(channels), *conv.kernel), conv.weight
    )


def _add_remaining_parts(
    g: Builder, conv: Convolution, partial_outputs: Sequence[Value], remaining_parts: Sequence[tuple[Value, range]]
) -> Value:
    """The Conv of the remaining channels comes last, so that a runtime can fuse the Add into it."""
    total = sum(partial_outputs[1:], partial_outputs[0])
    if not remaining_parts:
        return total
    return (
        conv.emit(g.concat([part for part, _ in remaining_parts], 1), _slice_weight(conv, remaining_parts), conv.bias)
        + total
    )


@rewrite_rule("Conv", reassociates=True, tunable=True)
def move_pointwise_conv_before_resize(rewriter: Rewriter, node: Node) -> Value | None:
    """Conv1x1(Concat(Resize(a), b))  =>  Resize(Conv1x1(a)) + Conv1x1(b)"""
    conv = match_convolution(node) if node.get_input(0).get_producer("Concat", "Resize") else None
    if not conv or not conv.is_pointwise or not rewriter.is_single_use(conv.weight):
        return None
    input_parts = _list_input_parts(rewriter, conv)
    min_channel_count = max(_MIN_RESIZED_CHANNELS, conv.out_channels // 4)
    upsampled_parts = [
        input_part
        for input_part in input_parts
        if len(input_part[1]) >= min_channel_count
        and _is_upsampling(rewriter.get_single_use_producer(input_part[0], "Resize"))
    ]
    remaining_parts, results = (
        [input_part for input_part in input_parts if input_part not in upsampled_parts],
        list[Value](),
    )
    for input_part in upsampled_parts:
        resize = input_part[0].node
        assert resize is not None
        low_resolution_output = conv.emit(
            resize.get_input(0), _slice_weight(conv, [input_part]), None if remaining_parts or results else conv.bias
        )
        inputs = [low_resolution_output, *resize.inputs[1:]]
        if (target_shape := resize.get_optional_input(3)) is not None:
            inputs[3] = rewriter.g.vector([target_shape[:1], conv.out_channels, target_shape[2:]])
        results += rewriter.g.emit("Resize", inputs, resize.attrs)
    return _add_remaining_parts(rewriter.g, conv, results, remaining_parts) if results else None


def _resize_by_half_the_factor(g: Builder, resize: Node) -> Value:
    factor, x = _get_repeat_factor(resize) // 2, resize.get_input(0)
    return x if factor == 1 else g.Resize(x, resize.get_optional_input(1), [1.0, 1.0, factor, factor], **resize.attrs)


def _is_plain_3x3(conv: Convolution) -> bool:
    return (conv.kernel, conv.pads, conv.strides, conv.dilations, conv.group) == ((3, 3), (1,) * 4, (1, 1), (1, 1), 1)


def _convolve_by_phases(
    g: Builder, conv: Convolution, resizes: Sequence[Node], weight: Value, bias: Value | None
) -> Value:
    """A 3x3 window over doubled pixels covers only 2x2 of the originals, which takes 4/9 of the work."""
    low_resolution_input = g.concat([_resize_by_half_the_factor(g, resize) for resize in resizes], 1)

    def compute_phase_weights(taps: Array) -> Array:
        return np.asarray(np.einsum("ayi,bxj,kcij->abkcyx", _PHASE_TAPS, _PHASE_TAPS, taps, optimize=True))

    weight = create_lazy_tensor(compute_phase_weights, (4 * conv.out_channels, weight.known_size(1), 2, 2), weight)
    bias = None if bias is None else g.Tile(bias, [4])
    return g.DepthToSpace(conv.emit(low_resolution_input, weight, bias, kernel_shape=(2, 2)), blocksize=2)[
        :, :, 1:-1, 1:-1
    ]


@rewrite_rule("Conv", reassociates=True, tunable=True)
def move_conv_before_nearest_resize(rewriter: Rewriter, node: Node) -> Value | None:
    """Conv3x3(Concat(Nearest(a), b))  =>  DepthToSpace(Conv2x2(a)) + Conv3x3(b)"""
    conv = match_convolution(node) if node.get_input(0).get_producer("Concat", "Resize") else None
    if not conv or not _is_plain_3x3(conv) or not rewriter.is_single_use(conv.weight):
        return None
    input_parts = _list_input_parts(rewriter, conv)
    upsampled_parts = [
        input_part
        for input_part in input_parts
        if _get_repeat_factor(rewriter.get_single_use_producer(input_part[0], "Resize"))
    ]
    if sum(len(channels) for _, channels in upsampled_parts) < _MIN_PHASE_CHANNELS:
        return None
    remaining_parts, resizes = (
        [input_part for input_part in input_parts if input_part not in upsampled_parts],
        [part.node for part, _ in upsampled_parts if part.node],
    )
    low_resolution_output = _convolve_by_phases(
        rewriter.g, conv, resizes, _slice_weight(conv, upsampled_parts), None if remaining_parts else conv.bias
    )
    return _add_remaining_parts(rewriter.g, conv, [low_resolution_output], remaining_parts)


def _match_expanding_conv(value: Value) -> Convolution | None:
    """Match a 1x1 Conv without a bias that multiplies the channel count by at least 6."""
    conv = match_convolution(value.get_producer("Conv"))
    is_expanding = conv and conv.is_pointwise and 6 * conv.in_channels <= conv.out_channels
    return conv if conv and is_expanding and not conv.load_bias().any() else None


@rewrite_rule("GlobalAveragePool", reassociates=True)
def move_pool_before_expanding_conv(rewriter: Rewriter, node: Node) -> Value | None:
    """Mean(Conv1x1(x))  =>  Conv1x1(Mean(x))"""
    conv = _match_expanding_conv(node.get_input(0))
    return conv and conv.emit(rewriter.g.GlobalAveragePool(conv.x), conv.weight, None)


@rewrite_rule("Conv", reassociates=True, tunable=True)
def distribute_conv_over_pyramid_sum(rewriter: Rewriter, node: Node) -> Value | None:
    """Conv3x3(Conv1x1(a) * gate + Nearest(b))  =>  Conv3x3(a) + DepthToSpace(Conv2x2(b)), as a feature pyramid ends.

    The gate is folded into the weight, which then differs from image to image.
    """
    g, add = rewriter.g, rewriter.get_single_use_producer(node.get_input(0), "Add")
    conv = add and match_convolution(node)
    if not add or not conv or not _is_plain_3x3(conv) or conv.in_channels < _MIN_PHASE_CHANNELS:
        return None
    for lateral, upsampled_input in get_commutative_operand_pairs(add):
        resize, product = (
            rewriter.get_single_use_producer(upsampled_input, "Resize"),
            rewriter.get_single_use_producer(lateral, "Mul"),
        )
        if (
            resize is None
            or not _get_repeat_factor(resize)
            or not _has_same_channels_and_batch(lateral, upsampled_input)
        ):
            continue
        for expanded_input, gate in get_commutative_operand_pairs(product) if product else [(lateral, None)]:
            expanding_conv = _match_expanding_conv(expanded_input) if rewriter.is_single_use(expanded_input) else None
            if expanding_conv and (
                gate is None or (is_per_channel(gate, expanded_input) and gate.dims[:2] == expanded_input.dims[:2])
            ):
                upsampled = _convolve_by_phases(g, conv, [resize], conv.weight, conv.bias)
                if (
                    lateral.shape != upsampled_input.shape
                ):  # a dynamic dimension of 1 broadcasts, before the padding is added
                    expanding_conv = expanding_conv._replace(
                        x=g.expand(
                            expanding_conv.x,
                            [size * _get_repeat_factor(resize) for size in g.sizes(resize.get_input(0))[2:]],
                        )
                    )
                return _convolve_lateral(g, conv, expanding_conv, gate) + upsampled
    return None


def _has_same_channels_and_batch(lateral: Value, upsampled_input: Value) -> bool:
    """Return True if the Add broadcasts neither of these axes, nor a spatial axis that is known to be 1."""
    return len(lateral.shape or ()) == 4 and lateral.dims[:2] == upsampled_input.dims[:2] and 1 not in lateral.dims[2:]


def _convolve_lateral(g: Builder, conv: Convolution, expanding_conv: Convolution, gate: Value | None) -> Value:
    shape = (conv.out_channels, expanding_conv.in_channels, 3, 3)
    if gate is None:
        merged_weight = create_lazy_tensor(
            lambda a, b: np.einsum("kmij,mc->kcij", a, b[:, :, 0, 0]), shape, conv.weight, expanding_conv.weight
        )
        return conv.emit(expanding_conv.x, merged_weight, None)
    flat_shape = (conv.in_channels, int(np.prod(shape)))
    weight_per_channel = create_lazy_tensor(
        lambda a, b: np.einsum("kmij,mc->mkcij", a, b[:, :, 0, 0]), flat_shape, conv.weight, expanding_conv.weight
    )
    weights = g.reshape(g.MatMul(g.Flatten(gate), weight_per_channel), [-1, *shape])

    def convolve_image(image: Value) -> list[Value | None]:
        return [None, conv.emit(expanding_conv.x[image][None], weights[image], None)]

    if (batch_size := g.size(expanding_conv.x, 0)) == 1:
        return conv.emit(expanding_conv.x, weights[0], None)
    # After zero iterations the stack has no spatial dimensions, so they come from the input.
    return g.reshape(
        g.Loop(convolve_image, [], count=batch_size)[0], [batch_size, conv.out_channels, *g.sizes(expanding_conv.x)[2:]]
    )


def _get_block_size(conv: Convolution | None) -> int:
    """Return the side of the block that a ConvTranspose makes of each pixel, or 0 if blocks overlap or leave gaps."""
    if not conv or conv.is_padded or conv.group != 1 or conv.dilations != (1, 1) or "output_shape" in conv.node.attrs:
        return 0
    is_tiling = conv.kernel == conv.strides == conv.kernel[:1] * 2 and not any(
        conv.node.attrs.get("output_padding", ())
    )
    return conv.kernel[0] if is_tiling else 0


@rewrite_rule("ConvTranspose", tunable=True)
def merge_transposed_convs(rewriter: Rewriter, node: Node) -> Value | None:
    """ConvTranspose(Relu(ConvTranspose(x)))  =>  DepthToSpace(Conv1x1(Relu(Conv1x1(x)))), for few outputs."""
    g, last, relu = rewriter.g, match_convolution(node), rewriter.get_single_use_producer(node.get_input(0), "Relu")
    first = match_convolution(relu and rewriter.get_single_use_producer(relu.get_input(0), "ConvTranspose"))
    first_block_size, last_block_size = _get_block_size(first), _get_block_size(last)
    if (
        not (first and last and first_block_size and last_block_size)
        or last.out_channels * (first_block_size * last_block_size) ** 2 > 32
    ):
        return None
    hidden_channel_count, block_size = first_block_size**2 * first.out_channels, first_block_size * last_block_size

    def compute_block_diagonal_weight(weight: Array) -> Array:
        return np.asarray(np.einsum("ap,bq,ckij->aibjkpqc", np.eye(first_block_size), np.eye(first_block_size), weight))

    first_weight = create_lazy_tensor(
        lambda weight: weight.transpose(2, 3, 1, 0), (hidden_channel_count, first.in_channels, 1, 1), first.weight
    )
    hidden = g.Relu(g.Conv(first.x, first_weight, np.tile(first.load_bias(), first_block_size**2), kernel_shape=(1, 1)))
    last_weight = create_lazy_tensor(
        compute_block_diagonal_weight, (block_size**2 * last.out_channels, hidden_channel_count, 1, 1), last.weight
    )
    return g.DepthToSpace(
        g.Conv(hidden, last_weight, np.tile(last.load_bias(), block_size**2), kernel_shape=(1, 1)), blocksize=block_size
    )
