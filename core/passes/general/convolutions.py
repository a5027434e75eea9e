"""Merge convolutions with each other and with adjacent padding and cropping."""

from __future__ import annotations

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.ops.layout_shapes import UNBOUNDED_END, get_slice_bounds
from paddlemap.core.passes.general.elementwise import get_commutative_operand_pairs
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.passes.infrastructure.convolution_matching import (
    Convolution,
    create_lazy_tensor,
    create_named_constant,
    match_convolution,
)
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dtypes import FLOAT32, Array
from paddlemap.core.tensors.weights import LazyTensor, Weight

_TINY_WEIGHT = 1e-30


@rewrite_rule("Conv")
def fold_pad_into_conv(rewriter: Rewriter, node: Node) -> Value | None:
    """Conv(Pad(x, zeros))  =>  Conv(x, pads)"""
    pad = node.get_input(0).get_producer("Pad")
    if pad is None or pad.attrs.get("mode", "constant") != "constant" or pad.get_optional_input(3) is not None:
        return None
    pads, fill_value = pad.get_input(1).ints, pad.get_optional_input(2)
    if not pads or min(pads) < 0 or (fill_value is not None and fill_value.scalar != 0) or "auto_pad" in node.attrs:
        return None
    begin_pads, end_pads = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    if any(begin_pads[:2] + end_pads[:2]):
        return None
    added_pads = begin_pads[2:] + end_pads[2:]
    total_pads = [a + b for a, b in zip(added_pads, node.attrs.get("pads", [0] * len(added_pads)))]
    return rewriter.g.emit("Conv", [pad.get_input(0), *node.inputs[1:]], node.attrs | {"pads": total_pads})[0]


def _locate_smaller_kernel(smaller_conv: Convolution, larger_conv: Convolution) -> tuple[slice, ...] | None:
    """Return the slice of the larger kernel that the smaller one covers, if both read the same input elements."""
    are_compatible = (smaller_conv.x, smaller_conv.group, smaller_conv.strides, smaller_conv.shape[:2]) == (
        larger_conv.x,
        larger_conv.group,
        larger_conv.strides,
        larger_conv.shape[:2],
    )
    if (
        not are_compatible
        or smaller_conv.pads is None
        or larger_conv.pads is None
        or {*smaller_conv.dilations, *larger_conv.dilations} != {1}
    ):
        return None
    spatial_rank = len(larger_conv.kernel)
    margins = [larger_pad - smaller_pad for larger_pad, smaller_pad in zip(larger_conv.pads, smaller_conv.pads)]
    is_aligned = all(
        margins[i] + smaller_conv.kernel[i] + margins[i + spatial_rank] == larger_conv.kernel[i]
        for i in range(spatial_rank)
    )
    if not is_aligned or min(margins) < 0:
        return None
    return (
        slice(None),
        slice(None),
        *(slice(start, start + size) for start, size in zip(margins, smaller_conv.kernel)),
    )


@rewrite_rule("Add", reassociates=True)
def merge_parallel_convs(rewriter: Rewriter, node: Node) -> Value | None:
    """Conv(x, w1) + Conv(x, w2)  =>  Conv(x, w1 + w2), for the training-time branches that RepVGG blocks keep."""
    for first, second in get_commutative_operand_pairs(node):
        larger_conv, smaller_conv = (
            match_convolution(rewriter.get_single_use_producer(first, "Conv")),
            match_convolution(rewriter.get_single_use_producer(second, "Conv")),
        )
        if (
            larger_conv
            and smaller_conv
            and first is not second
            and (kernel_slice := _locate_smaller_kernel(smaller_conv, larger_conv))
        ):

            def add_weights(
                larger_weight: Array, smaller_weight: Array, kernel_slice: tuple[slice, ...] = kernel_slice
            ) -> Array:
                weight = larger_weight.copy()
                weight[kernel_slice] += smaller_weight
                return weight

            bias = create_named_constant(
                rewriter.g, np.add(larger_conv.load_bias(), smaller_conv.load_bias()), f"{larger_conv.weight.name}.bias"
            )
            return larger_conv.emit(
                larger_conv.x,
                create_lazy_tensor(add_weights, larger_conv.shape, larger_conv.weight, smaller_conv.weight),
                bias,
            )
    return None


@rewrite_rule("Conv", reassociates=True)
def merge_pointwise_convs(rewriter: Rewriter, node: Node) -> Value | None:
    """Conv1x1(Conv1x1(x, w1), w2)  =>  Conv1x1(x, w2 @ w1), unless the pair is a bottleneck and so cheaper."""
    second = match_convolution(node) if node.get_input(0).get_producer("Conv") else None
    first = second and match_convolution(rewriter.get_single_use_producer(second.x, "Conv"))
    if not (first and second and first.is_pointwise and second.is_pointwise):
        return None
    input_channels, hidden_channels, output_channels = first.in_channels, first.out_channels, second.out_channels
    if input_channels * output_channels > hidden_channels * (input_channels + output_channels):
        return None
    shape, first_bias, second_bias = (output_channels, *first.shape[1:]), first.load_bias(), second.load_bias()
    merged_weight = create_lazy_tensor(
        lambda b, a: b.reshape(output_channels, hidden_channels) @ a.reshape(hidden_channels, input_channels),
        shape,
        second.weight,
        first.weight,
    )
    bias = create_lazy_tensor(
        lambda b: b.reshape(output_channels, hidden_channels) @ first_bias + second_bias,
        (output_channels,),
        second.weight,
    )
    bias.name = f"{second.weight.name}.bias"
    return second.emit(first.x, merged_weight, bias)


@rewrite_rule("Slice")
def fold_slice_into_conv(rewriter: Rewriter, node: Node) -> Value | None:
    """Conv(x, pads)[:, :, 1:, 1:]  =>  Conv(x, less padding), which is how some models imitate SAME padding."""
    conv = match_convolution(rewriter.get_single_use_producer(node.get_input(0), "Conv"))
    bounds = conv and get_slice_bounds(node)
    if not conv or not bounds or conv.pads is None or "auto_pad" in conv.node.attrs:
        return None
    pads = list(conv.pads)
    for axis, start, end, step in bounds:
        spatial_axis, size = conv.x.normalize_axis(axis) - 2, node.get_input(0).dims[axis]
        reaches_end = isinstance(end, int) and end >= (size if isinstance(size, int) else UNBOUNDED_END)
        if spatial_axis < 0 or step != 1 or not reaches_end or not isinstance(start, int) or start < 0:
            return None
        pads[spatial_axis] -= start * conv.strides[spatial_axis]
        input_size = conv.x.dims[axis] if isinstance(conv.x.dims[axis], int) else 1
        padded_size = dimensions.sum_dims([input_size, pads[spatial_axis], pads[spatial_axis + len(conv.kernel)]])
        if isinstance(padded_size, int) and padded_size <= conv.dilations[spatial_axis] * (
            conv.kernel[spatial_axis] - 1
        ):
            return None  # the Slice may be empty, where a Conv would fail
    return conv.emit(conv.x, conv.weight, conv.bias, pads=pads) if min(pads) >= 0 else None


@graph_pass
def flush_tiny_weights_to_zero(graph: Graph, g: Builder) -> None:
    """Zero the nearly subnormal Conv weights that weight decay leaves, since x86 processors multiply them slowly."""
    for weight in {conv.weight for node in graph.walk() if (conv := match_convolution(node))}:
        if isinstance(weight.data, Weight) and weight.dtype == FLOAT32:
            weight.data = LazyTensor(FLOAT32, weight.data.shape, _zero_tiny_weights, [weight.data])


def _zero_tiny_weights(weight: Array) -> Array:
    """One row and one column sample every channel, which tells whether the whole weight needs scanning."""
    sample = np.abs(np.concatenate([weight[:1].ravel(), weight[:, :1].ravel()]))
    if sample.min(initial=1, where=sample > 0) >= _TINY_WEIGHT or sample.max() < _TINY_WEIGHT**0.5:
        return weight
    return np.where(np.abs(weight) < _TINY_WEIGHT, np.float32(0), weight)
