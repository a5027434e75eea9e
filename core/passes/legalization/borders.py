"""Padding and cropping in the forms that every runtime computes correctly."""

from __future__ import annotations

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.builder.tensor_builder import Int
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors.dimensions import get_static_shape

_END = 2**31 - 1


def create_filled_slice(g: Builder, x: Value, axis: int, width: Int, fill_value: Value | float) -> Value:
    """Return a tensor of `fill_value` with the shape of `x`, except for `width` along `axis`."""
    return g.full([width if index == axis else size for index, size in enumerate(g.sizes(x))], fill_value, x.dtype)


def emit_concatenated_padding(g: Builder, node: Node) -> Value | None:
    """Compute a Pad with Slice and Concat. Return None unless its `pads` are constant and it has no `axes`."""
    x, pads, fill_value = node.get_input(0), node.get_input(1).ints, node.get_optional_input(2)
    mode = node.attrs.get("mode", "constant")
    if pads is None or x.shape is None or node.get_optional_input(3) is not None or mode == "wrap":
        return None

    def create_border(axis: int, width: int, is_at_end: bool) -> Value:
        if mode == "constant":
            return create_filled_slice(g, x, axis, width, 0 if fill_value is None else g.as_scalar(fill_value))
        distances = np.arange(1, width + 1) * (mode == "reflect")
        return g.Gather(x, g.size(x, axis) - 1 - g.const(distances) if is_at_end else distances[::-1], axis=axis)

    for axis, (before, after) in enumerate(zip(pads, pads[x.rank :])):
        if min(before, after) < 0:
            x = g.slice(x, [axis], [max(-before, 0)], [after if after < 0 else _END])
        leading = [create_border(axis, before, False)] if before > 0 else []
        trailing = [create_border(axis, after, True)] if after > 0 else []
        x = g.concat([*leading, x, *trailing], axis)
    return x


@rewrite_rule("AveragePool", "Conv", "ConvTranspose", "MaxPool")
def replace_automatic_padding(rewriter: Rewriter, node: Node) -> list[Value] | None:
    """Conv(auto_pad=SAME)  =>  Conv(pads), wherever the pads do not depend on a dynamic dimension"""
    x, attrs, auto_pad = node.get_input(0), node.attrs, node.attrs.get("auto_pad", "NOTSET")
    if not auto_pad.startswith("SAME") or x.shape is None or "output_shape" in attrs:
        return None
    kernel = attrs.get("kernel_shape") or (get_static_shape(node.get_input(1).shape) or ())[2:]
    if not kernel:
        return None
    strides, dilations = (attrs.get(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    totals = []
    for axis, (size, stride) in enumerate(zip(x.dims[2:], strides)):
        extent = (kernel[axis] - 1) * dilations[axis] + 1
        if node.op == "ConvTranspose":
            totals.append(max(extent + attrs.get("output_padding", [0] * len(kernel))[axis] - stride, 0))
        elif isinstance(size, int) or 1 in (stride, extent):
            totals.append(max(extent - ((size % stride if isinstance(size, int) else 0) or stride), 0))
        else:
            return None
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    pads = smaller + larger if auto_pad == "SAME_UPPER" else larger + smaller
    return rewriter.g.emit(node.op, node.inputs, attrs | {"auto_pad": None, "pads": pads}, len(node.outputs))


@rewrite_rule("AveragePool")
def pad_before_average_pool(rewriter: Rewriter, node: Node) -> Value | None:
    """AveragePool(x, counted pads)  =>  AveragePool(Pad(x)), if the pads are asymmetric or with ceil_mode"""
    g, attrs = rewriter.g, node.attrs
    pads, kernel = attrs.get("pads", ()), attrs["kernel_shape"]
    before, after = pads[: len(kernel)], pads[len(kernel) :]
    if not (attrs.get("count_include_pad") and any(pads)) or (before == after and not attrs.get("ceil_mode")):
        return None
    strides = attrs.get("strides", [1] * len(kernel))
    if attrs.get("ceil_mode") and any(pad + stride > size for pad, stride, size in zip(after, strides, kernel)):
        return None  # a window that starts in the pads would be added
    padded = g.Pad(node.get_input(0), [0, 0, *before, 0, 0, *after])
    return g.emit(node.op, [padded], attrs | {"pads": None, "count_include_pad": 0})[0]


@rewrite_rule("AveragePool", "MaxPool")
def remove_ceil_mode(rewriter: Rewriter, node: Node) -> Value | None:
    """MaxPool(ceil_mode)  =>  MaxPool(end pads), where a runtime would keep a last window that starts in the pads"""
    g, x, attrs, kernel = rewriter.g, node.get_input(0), node.attrs, node.attrs["kernel_shape"]
    if not attrs.get("ceil_mode") or len(node.outputs) > 1 or attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    rank, pads = len(kernel), attrs.get("pads", [0] * 2 * len(kernel))
    strides, dilations = (attrs.get(name, [1] * rank) for name in ("strides", "dilations"))
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations)]
    before, after = pads[:rank], pads[rank:]

    def may_have_extra_window(axis: int) -> bool:
        if x.shape is None or not isinstance(size := x.shape[2 + axis], int):
            return bool(after[axis] + strides[axis] > extents[axis])
        end = before[axis] + size
        return bool(-((extents[axis] - end - after[axis]) // strides[axis]) * strides[axis] >= end)

    if not (axes := list(filter(may_have_extra_window, range(rank)))):
        return None
    if extents == list(kernel) and not (attrs.get("count_include_pad") and any(pads)):
        after = [min(pad + stride, extent) - 1 for pad, stride, extent in zip(after, strides, extents)]
        return g.emit(node.op, [x], attrs | {"ceil_mode": 0, "count_include_pad": None, "pads": [*before, *after]})[0]
    counts = [(g.size(x, 2 + axis) + (before[axis] - 1)) // strides[axis] + 1 for axis in axes]
    pooled = g.emit(node.op, [x], attrs)[0]
    for axis, count in zip(axes, counts):  # the builder would remove a Slice of ONNX's whole shape
        pooled = g.Gather(pooled, g.arange(count), axis=2 + axis)
    return pooled
