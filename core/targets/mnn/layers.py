"""Convolutions, pools, resizing and recurrent layers, in the forms that MNN computes correctly."""

from __future__ import annotations

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.passes.legalization import resizing
from paddlemap.core.passes.legalization.kernel_faults import emit_undilated_convolution
from paddlemap.core.passes.legalization.recurrences import emit_recurrence_loop


@rewrite_rule("Conv")
def avoid_winograd_convolution(rewriter: Rewriter, node: Node) -> Value | None:
    """Conv(square kernel)  =>  Conv(one more column of zeros), since MNN's Winograd kernel has errors near 4e-3"""
    g, (x, weight, *bias), attrs = rewriter.g, node.operands, node.attrs
    if weight.data is None or weight.rank != 4 or attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    output_channel_count, channel_count, height, width = weight.data.shape
    is_unit_step = {*attrs.get("strides", ()), *attrs.get("dilations", ())} <= {1}
    if not (height == width > 1 and channel_count > 1 and is_unit_step):
        return None
    wide_weight = g.concat([weight, g.full([output_channel_count, channel_count, height, 1], 0, weight.dtype)], 3)
    *pads, right_pad = attrs.get("pads", (0, 0, 0, 0))
    attrs = attrs | {"kernel_shape": (height, width + 1), "pads": (*pads, right_pad + 1)}
    return g.emit("Conv", [x, wide_weight, *bias], attrs)[0]


@rewrite_rule("Conv", "ConvTranspose")
def compute_1d_conv_in_2d(rewriter: Rewriter, node: Node) -> Value | None:
    """Conv over one axis  =>  one over two axes, since MNN's result can have an extra axis"""
    g, (x, weight, *bias), attrs = rewriter.g, node.operands, dict(node.attrs)
    if len(x.shape or ()) != 3 or "output_shape" in attrs:
        return None
    for name, neutral_element in {"dilations": 1, "kernel_shape": 1, "output_padding": 0, "strides": 1}.items():
        if name in attrs:
            attrs[name] = (*attrs[name], neutral_element)
    if "pads" in attrs:
        attrs["pads"] = (attrs["pads"][0], 0, attrs["pads"][1], 0)
    return g.squeeze(g.emit(node.op, [x[..., None], weight[..., None], *bias], attrs)[0], [3])


@rewrite_rule("Conv")
def dilate_3d_kernel(rewriter: Rewriter, node: Node) -> Value | None:
    """A dilated Conv over three axes  =>  one whose kernel has zeros between its elements"""
    return emit_undilated_convolution(rewriter.g, node) if len(node.get_input(0).shape or ()) == 5 else None


@rewrite_rule("AveragePool", "MaxPool")
def separate_3d_pool(rewriter: Rewriter, node: Node) -> Value | None:
    """A pool over three axes  =>  one over height and width, and one over depth"""
    g, x, attrs = rewriter.g, node.get_input(0), node.attrs
    if len(x.shape or ()) != 5 or len(node.outputs) > 1:
        return None
    image_attrs, depth_attrs = dict(attrs), dict(attrs)
    for name in {"dilations", "kernel_shape", "strides"} & attrs.keys():
        image_attrs[name], depth_attrs[name] = attrs[name][1:], (attrs[name][0], 1)
    if pads := attrs.get("pads"):
        image_attrs["pads"], depth_attrs["pads"] = (*pads[1:3], *pads[4:]), (pads[0], 0, pads[3], 0)
    batch_size, channel_count, depth, *image_size = g.sizes(x)
    (images,) = g.emit(node.op, [g.reshape(x, [batch_size, channel_count * depth, *image_size])], image_attrs)
    height, width = g.sizes(images)[2:]
    (result,) = g.emit(node.op, [g.reshape(images, [batch_size, channel_count, depth, height * width])], depth_attrs)
    return g.reshape(result, [*g.sizes(result)[:3], height, width])


@rewrite_rule("GlobalAveragePool", "GlobalMaxPool")
def reduce_3d_global_pool(rewriter: Rewriter, node: Node) -> Value | None:
    """A global pool over three axes  =>  ReduceMean or ReduceMax"""
    g, x, op = rewriter.g, node.get_input(0), "ReduceMax" if node.op == "GlobalMaxPool" else "ReduceMean"
    return g.emit(op, [x, g.vector(range(2, x.rank))])[0] if len(x.shape or ()) > 4 else None


@rewrite_rule("Resize")
def decompose_irregular_resize(rewriter: Rewriter, node: Node) -> Value | None:
    """Resize  =>  gathers, unless it is a bilinear or a truncating nearest resize of an image"""
    mode, transformation = node.attrs.get("mode", "nearest"), resizing.get_transformation(node)
    is_truncating = mode == "nearest" and transformation == "asymmetric" and node.attrs.get("nearest_mode") == "floor"
    if resizing.is_plain_image_resize(node) and (mode == "linear" or is_truncating):
        return None
    return resizing.emit_separable_resize(rewriter.g, node)


@rewrite_rule("GRU", "LSTM", "RNN")
def decompose_recurrent_layer(rewriter: Rewriter, node: Node) -> list[Value] | None:
    """GRU, RNN, or an LSTM that is reversed or has an initial state in one direction  =>  a Loop over the steps"""
    direction, has_state = node.attrs.get("direction", "forward"), any(x is not None for x in node.inputs[5:7])
    is_correct_lstm = direction == "bidirectional" or (direction == "forward" and not has_state)
    if node.op == "LSTM" and is_correct_lstm:  # the converter crashes unless it has all three outputs
        return None if len(node.outputs) == 3 else rewriter.g.emit(node.op, node.inputs, node.attrs, 3)
    return emit_recurrence_loop(rewriter.g, node)


@rewrite_rule("RoiAlign")
def zero_empty_regions(rewriter: Rewriter, node: Node) -> Value | None:
    """RoiAlign  =>  Where(the box has an area, RoiAlign, 0), since MNN averages zero samples to NaN"""
    g, (x, boxes, images), attrs = rewriter.g, node.operands, node.attrs
    is_aligned = g.opset >= 16 and attrs.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    if not is_aligned or attrs.get("sampling_ratio", 0) > 0:
        return None
    low, high = g.split(boxes * attrs.get("spatial_scale", 1.0) - 0.5, [2, 2], 1)
    has_samples = g.ReduceMin(high - low, [1]) > 0
    boxes = g.Where(has_samples, boxes, 0)  # an inverted box has a negative sample count, on which it can crash
    return g.Where(has_samples[..., None, None], g.emit(node.op, [x, boxes, images], attrs)[0], 0)
