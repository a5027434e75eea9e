"""Merge a 1x1 Conv with the broadcast or the linear layer that produces its input."""

from __future__ import annotations

import itertools

import numpy as np

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.general.matmuls import match_linear
from paddlemap.core.passes.infrastructure.convolution_matching import create_lazy_tensor, match_convolution
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors import dimensions


@rewrite_rule("Tile")
def replace_tile_with_expand(rewriter: Rewriter, node: Node) -> Value | None:
    """Tile(x, repeats)  =>  Expand(x, repeats), if only axes of size 1 repeat. Runtimes tile element by element."""
    x, repeats = node.operands
    if x.shape is None or repeats.elements is None or rewriter.g.opset < 8:
        return None
    is_broadcast = all(1 in (dim, count) for dim, count in zip(x.shape, repeats.elements))
    return rewriter.g.Expand(x, repeats) if is_broadcast else None


def _match_spatial_broadcast(part: Value) -> Value | None:
    """Return x if `part` repeats the one pixel of each of its channels."""
    expand = part.get_producer("Expand")
    x = expand.get_input(0) if expand else None
    if x is None or x.shape is None or part.shape is None or x.rank != part.rank or x.dims[:2] != part.dims[:2]:
        return None
    return x if set(x.dims[2:]) == {1} else None


@rewrite_rule("Conv", reassociates=True)
def move_pointwise_conv_before_broadcast(rewriter: Rewriter, node: Node) -> Value | None:
    """Conv1x1(Concat(a, Expand(pooled)))  =>  Conv1x1(a) + Conv1x1(pooled)"""
    concat = rewriter.get_single_use_producer(node.get_input(0), "Concat")
    conv = match_convolution(node) if concat and concat.attrs["axis"] == 1 else None
    if not (concat and conv and conv.is_pointwise and rewriter.is_single_use(conv.weight)):
        return None
    widths = dimensions.get_static_shape(tuple((part.shape or (0, 0))[1] for part in concat.operands))
    pooled_parts = [_match_spatial_broadcast(part) for part in concat.operands]
    if not widths or 0 in widths or {part is None for part in pooled_parts} != {False, True}:
        return None
    is_pooled = np.repeat([part is not None for part in pooled_parts], widths)

    def convolve_parts(parts: list[Value], channel_mask: np.ndarray, bias: Value | None) -> Value:
        shape = (conv.out_channels, int(channel_mask.sum()), *conv.kernel)
        weight = create_lazy_tensor(lambda array: array[:, channel_mask], shape, conv.weight)
        return conv.emit(rewriter.g.concat(parts, 1), weight, bias)

    full_parts = list(itertools.compress(concat.operands, (part is None for part in pooled_parts)))
    pooled_output = convolve_parts([part for part in pooled_parts if part is not None], is_pooled, conv.bias)
    return convolve_parts(full_parts, ~is_pooled, None) + pooled_output


@rewrite_rule("Conv", reassociates=True)
def merge_linear_into_pointwise_conv(rewriter: Rewriter, node: Node) -> Value | None:
    """Conv1x1(Transpose(Reshape(x @ a + s)), b)  =>  Conv1x1(Transpose(Reshape(x)), b @ a), unless a bottleneck."""
    g, image = rewriter.g, node.get_input(0)
    last = rewriter.get_single_use_producer(image, "Transpose", "Reshape")
    first = last and rewriter.get_single_use_producer(last.get_input(0), "Transpose", "Reshape")
    if not (first and last) or (first.attrs.get("perm"), last.attrs.get("perm")) not in _TOKENS_TO_IMAGE:
        return None
    tokens, conv = first.get_input(0), match_convolution(node)
    linear = match_linear(rewriter, tokens) if rewriter.is_single_use(tokens) else None
    if not (linear and conv and conv.is_pointwise and len(tokens.shape or ()) == 3 and len(image.shape or ()) == 4):
        return None
    input_width, hidden_width, output_width = linear.input_width, linear.output_width, conv.out_channels
    if image.dims[:2] != (tokens.dims[0], hidden_width) or not rewriter.is_single_use(conv.weight):
        return None
    if input_width * output_width > hidden_width * (input_width + output_width):
        return None
    # The old layout nodes are about to go, so the spatial dimensions come from the Reshape's shape input.
    reshape, spatial_axes = (first, slice(1, 3)) if first.op == "Reshape" else (last, slice(2, 4))
    target_shape = reshape.get_input(1)
    if 0 in (target_shape.elements or (0,) * 4)[spatial_axes]:  # a 0 would copy another axis
        return None
    pixels = g.Reshape(linear.x, g.vector([0, target_shape[spatial_axes], input_width]))
    weight = create_lazy_tensor(
        lambda b, a: b[:, :, 0, 0] @ a.T, (output_width, input_width, 1, 1), conv.weight, linear.weight
    )
    linear_bias, conv_bias = linear.load_bias(), conv.load_bias()
    bias = create_lazy_tensor(lambda b: b[:, :, 0, 0] @ linear_bias + conv_bias, (output_width,), conv.weight)
    return conv.emit(g.transpose(pixels, (0, 3, 1, 2)), weight, bias)


_TOKENS_TO_IMAGE = ((None, (0, 3, 1, 2)), ((0, 2, 1), None))  # the `perm` of each of the two nodes
