"""Where a vision transformer converts between images and tokens, transpose the rank-4 tensor.

A runtime with its own image layout merges that Transpose into its layout conversion.
"""

from __future__ import annotations

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule


def _match_channel_count(image: Value, rows: Value) -> int | None:
    """Return C if `image` is [N, C, H, W] and `rows` is [N, C, H * W]."""
    if image.shape is None or rows.shape is None or (image.rank, rows.rank) != (4, 3):
        return None
    channel_count = image.shape[1]
    return (
        channel_count
        if image.shape[:2] == rows.shape[:2] and isinstance(channel_count, int) and channel_count
        else None
    )


@rewrite_rule("Transpose", tunable=True)
def transpose_before_flattening(rewriter: Rewriter, node: Node) -> Value | None:
    """Transpose(Reshape(image))  =>  Reshape(Transpose(image))"""
    reshape = (
        rewriter.get_single_use_producer(node.get_input(0), "Reshape") if node.attrs.get("perm") == (0, 2, 1) else None
    )
    channel_count = reshape and _match_channel_count(reshape.get_input(0), reshape.output)
    if not (reshape and channel_count):
        return None
    batch, _, height, width = rewriter.g.sizes(reshape.get_input(0))  # a -1 would be ambiguous in an empty batch
    return rewriter.g.reshape(
        rewriter.g.transpose(reshape.get_input(0), (0, 2, 3, 1)), [batch, height * width, channel_count]
    )


@rewrite_rule("Reshape", tunable=True)
def transpose_after_unflattening(rewriter: Rewriter, node: Node) -> Value | None:
    """Reshape(Transpose(tokens))  =>  Transpose(Reshape(tokens))"""
    g, transpose, consumer = (
        rewriter.g,
        rewriter.get_single_use_producer(node.get_input(0), "Transpose"),
        rewriter.get_only_consumer(node.output),
    )
    if transpose is None or transpose.attrs.get("perm") != (0, 2, 1) or consumer is None or consumer.op != "Conv":
        return None
    channel_count, target_shape = _match_channel_count(node.output, transpose.output), node.get_input(1)
    if not channel_count or 0 in (target_shape.elements or (0,) * 4)[2:]:  # there a 0 would copy another axis
        return None
    return g.transpose(g.Reshape(transpose.get_input(0), g.vector([0, target_shape[2:], channel_count])), (0, 3, 1, 2))
