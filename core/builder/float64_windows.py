"""Sliding-window operators in float64, for which ONNX Runtime has no kernel: Gather the windows, then reduce them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from paddlemap.core.builder.tensor_builder import Int, TensorBuilder
from paddlemap.core.onnx_ir.graph import Value
from paddlemap.core.tensors.dtypes import INT64


def _pad_axis(g: TensorBuilder, x: Value, axis: int, before: Int, after: Int, value: float | None = None) -> Value:
    pads: list[Int] = [0] * (2 * x.rank)
    pads[axis], pads[axis + x.rank] = before, after
    return g.Pad(x, g.vector(pads), value)


def _gather_windows(
    g: TensorBuilder, x: Value, kernel: Sequence[int], attrs: dict[str, Any], pad_value: float | None = None
) -> Value:
    """[batch, channel, *kernel, *output]. The padding holds `pad_value`, and positions beyond the padding hold 0."""
    rank, auto_pad = len(kernel), attrs.get("auto_pad", "NOTSET")
    strides, dilations = attrs.get("strides", (1,) * rank), attrs.get("dilations", (1,) * rank)
    pads = attrs.get("pads", (0, 0) * rank)
    for i in reversed(range(rank)):
        size, stride, extent = g.cast(g.size(x, 2 + i), INT64), strides[i], dilations[i] * (kernel[i] - 1) + 1
        before, after = g.const(pads[i]), g.const(pads[i + rank])
        if auto_pad.startswith("SAME"):
            total = g.Max(extent - 1 - (size + (stride - 1)) % stride, 0)
            before = (total + int(auto_pad == "SAME_LOWER")) / 2
            after = total - before
        # The division truncates, as in Paddle and ONNX Runtime, so the last window can end beyond the padding.
        count = (size + before + after - extent + (stride - 1) * attrs.get("ceil_mode", 0)) / stride + 1
        if attrs.get("ceil_mode"):
            count = count - g.cast((count - 1) * stride >= size + before, INT64)
        x = _pad_axis(g, _pad_axis(g, x, 2 + i, before, after, pad_value), 2 + i, 0, 2 * (stride - 1))
        x = g.Gather(x, (g.arange(kernel[i]) * dilations[i])[:, None] + g.arange(count) * stride, axis=2 + i)
    return g.transpose(x, [0, 1, *range(2, x.rank, 2), *range(3, x.rank, 2)])


def decompose_average_pool(g: TensorBuilder, x: Value, kernel_shape: Sequence[int], **attrs: Any) -> Value:
    ones, axes = g.full([1, 1, *g.sizes(x)[2:]], 1, x.dtype), list(range(2, x.rank))
    window_mask = _gather_windows(g, ones, kernel_shape, attrs, attrs.get("count_include_pad") or None)
    sums = g.ReduceSum(_gather_windows(g, x, kernel_shape, attrs), axes, keepdims=False)
    return sums / g.ReduceSum(window_mask, axes, keepdims=False)


def decompose_convolution(
    g: TensorBuilder, x: Value, weight: Value, bias: Value | None = None, group: int = 1, **attrs: Any
) -> Value:
    windows = _gather_windows(g, x, [weight.known_size(axis) for axis in range(2, x.rank)], attrs)
    batch, output_sizes = g.size(x, 0), g.sizes(windows)[x.rank :]
    channels, *weight_dims = g.sizes(weight)
    columns = g.reshape(windows, [batch, group, math.prod(weight_dims), math.prod(output_sizes)])
    y = g.MatMul(g.reshape(weight, [group, channels // group, math.prod(weight_dims)]), columns)
    y = g.reshape(y, [batch, channels, *output_sizes])
    return y if bias is None else y + g.unsqueeze(bias, range(1, x.rank - 1))


def decompose_transposed_convolution(
    g: TensorBuilder, x: Value, weight: Value, bias: Value | None = None, group: int = 1, **attrs: Any
) -> Value | None:
    """Convolve the input, with `stride - 1` zeros after each element, with the flipped weight."""
    if attrs.get("auto_pad", "NOTSET") != "NOTSET" or "output_shape" in attrs:
        return None
    rank = x.rank - 2
    strides, dilations = attrs.get("strides", (1,) * rank), attrs.get("dilations", (1,) * rank)
    pads, output_padding = attrs.get("pads", (0, 0) * rank), attrs.get("output_padding", (0,) * rank)
    inputs, outputs, *kernel = (weight.known_size(axis) for axis in range(weight.rank))
    for i, stride in enumerate(strides):
        shape, kernel_padding = g.sizes(x), dilations[i] * (kernel[i] - 1)
        shape[2 + i] *= stride
        x = g.reshape(_pad_axis(g, g.unsqueeze(x, [3 + i]), 3 + i, 0, stride - 1), shape)
        x = _pad_axis(
            g, x, 2 + i, kernel_padding - pads[i], kernel_padding - pads[i + rank] + output_padding[i] - (stride - 1)
        )
    weight = g.swap_axes(g.reshape(weight, [group, inputs // group, outputs, -1]), 1, 2)
    weight = g.Gather(weight, list(reversed(range(math.prod(kernel)))), axis=3)
    weight = g.reshape(weight, [group * outputs, inputs // group, *kernel])
    return g.Conv(x, weight, bias, group=group, dilations=dilations)


def decompose_lrn(
    g: TensorBuilder, x: Value, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Value:
    squares = _pad_axis(g, x * x, 1, (size - 1) // 2, size // 2)
    windows = g.Gather(squares, g.arange(size)[:, None] + g.arange(g.size(x, 1)), axis=1)
    return x / (g.ReduceSum(windows, [1], keepdims=False) * (alpha / size) + bias) ** beta
