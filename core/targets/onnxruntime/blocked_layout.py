"""Keep ONNX Runtime's CPU provider in its blocked NCHWc layout, since each layout conversion is expensive."""

from __future__ import annotations

import numpy as np

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.general.affine import AFFINE_OPS, is_chain_end, match_affine_chain
from paddlemap.core.passes.general.elementwise import match_constant_operand
from paddlemap.core.passes.infrastructure.convolution_matching import Convolution, create_lazy_tensor, match_convolution
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors import dtypes

_ALIGNMENT = 4  # it blocks a Conv whose input channel count is a multiple of this
_BLOCK = 8
_ALIGNMENT_SLICE_DOC = "Drops the channels that were added for alignment."
_ACTIVATIONS = ("Relu", "HardSwish", "HardSigmoid", "Sigmoid", "LeakyRelu", "Clip", "Tanh")
_LAYOUT_PRESERVING_OPS = (
    *_ACTIVATIONS,
    "Mul",
    "Add",
    "Concat",
    "MaxPool",
    "AveragePool",
    "BatchNormalization",
    "Resize",
)


def _follows_convolution(x: Value, depth: int = 4) -> bool:
    if x.get_producer("Conv"):
        return True
    node = x.get_producer(*_LAYOUT_PRESERVING_OPS) if depth else None
    return node is not None and any(_follows_convolution(value, depth - 1) for value in node.operands[:2])


@rewrite_rule("Add", reassociates=True)
def fold_gate_offset(rewriter: Rewriter, node: Node) -> Value | None:
    """HardSigmoid(z) + 1  =>  Clip(z * alpha + beta + 1, 1, 2), all of which a convolution before it absorbs."""
    gate = match_constant_operand(node, 1)
    hard_sigmoid = None if gate is None else rewriter.get_single_use_producer(gate, "HardSigmoid")
    if hard_sigmoid is None or not rewriter.get_single_use_producer(hard_sigmoid.get_input(0), "Conv"):
        return None
    return rewriter.g.Clip(
        hard_sigmoid.get_input(0) * hard_sigmoid.attrs.get("alpha", 0.2) + (hard_sigmoid.attrs.get("beta", 0.5) + 1),
        1,
        2,
    )


@rewrite_rule(*AFFINE_OPS, reassociates=True, tunable=True)
def convert_affine_to_batch_norm(rewriter: Rewriter, node: Node) -> Value | None:
    """x * s + t  =>  BatchNormalization(x), which it runs as a depthwise convolution without leaving the layout."""
    shape = node.output.shape
    if node.op == "BatchNormalization" or shape is None or len(shape) != 4 or node.output.dtype != dtypes.FLOAT32:
        return None
    affine = (
        match_affine_chain(rewriter, node.output)
        if isinstance(shape[1], int) and is_chain_end(rewriter, node)
        else None
    )
    consumer = rewriter.get_only_consumer(node.output)
    if (
        affine is None or not _follows_convolution(affine.x) or (consumer and consumer.op in ("Erf", "Tanh", "Mul"))
    ):  # GELU
        return None
    parameters = (np.broadcast_to(part, affine.x.known_size(1)) for part in (affine.scale, affine.shift, 0, 1))
    return rewriter.g.BatchNormalization(
        affine.x, *(rewriter.g.const(part, dtypes.FLOAT32) for part in parameters), epsilon=0.0
    )


def _pad_constant(value: Value | None, axis: int, size: int) -> Value | None:
    if value is None:
        return None
    shape = [value.known_size(i) for i in range(value.rank)]
    pad_widths = [(0, size - dim if i == axis else 0) for i, dim in enumerate(shape)]
    return create_lazy_tensor(lambda array: np.pad(array, pad_widths), (*shape[:axis], size, *shape[axis + 1 :]), value)


def _pad_channels(rewriter: Rewriter, x: Value, channel_count: int, depth: int = 3) -> Value:
    """Return `x` followed by finite padding channels, produced by the preceding Conv where possible."""
    g = rewriter.g
    if (
        (slice_node := x.get_producer("Slice"))
        and slice_node.doc == _ALIGNMENT_SLICE_DOC
        and slice_node.get_input(0).dims[1] == channel_count
    ):
        return slice_node.get_input(0)
    if depth and (node := rewriter.get_single_use_producer(x, *_ACTIVATIONS)):
        return g.emit(
            node.op,
            [_pad_channels(rewriter, node.get_input(0), channel_count, depth - 1), *node.inputs[1:]],
            node.attrs,
        )[0]
    if (conv := match_convolution(rewriter.get_single_use_producer(x, "Conv"))) and conv.group == 1:
        return conv.emit(
            conv.x, _pad_constant(conv.weight, 0, channel_count), _pad_constant(conv.bias, 0, channel_count)
        )
    return g.Pad(x, [0] * 5 + [channel_count - x.known_size(1), 0, 0])


def _is_unblocked(conv: Convolution) -> bool:
    is_depthwise = conv.group == conv.in_channels == conv.out_channels
    has_static_channels = (
        conv.x.shape is not None and conv.x.shape[1:2] == (conv.in_channels,) and len(conv.kernel) == 2
    )
    return (
        has_static_channels
        and (conv.group == 1 or is_depthwise)
        and conv.in_channels > _BLOCK
        and conv.in_channels % _ALIGNMENT != 0
    )


@rewrite_rule("Conv", tunable=True)
def align_channels(rewriter: Rewriter, node: Node) -> Value | None:
    """Add zero-weight channels to a Conv whose channel count keeps it out of the blocked layout."""
    conv = match_convolution(node)
    if not conv or conv.weight.dtype != dtypes.FLOAT32 or not _is_unblocked(conv):
        return None
    channel_count = -(-conv.in_channels // _BLOCK) * _BLOCK
    x = _pad_channels(rewriter, conv.x, channel_count)
    if conv.group == 1:
        return conv.emit(x, _pad_constant(conv.weight, 1, channel_count), conv.bias)
    padded_output = conv.emit(
        x, _pad_constant(conv.weight, 0, channel_count), _pad_constant(conv.bias, 0, channel_count), group=channel_count
    )
    result = padded_output[:, : conv.out_channels]
    assert result.node is not None
    result.node.doc = _ALIGNMENT_SLICE_DOC
    return result
