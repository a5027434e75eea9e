"""Faster forms of the operators that ONNX Runtime applies to images one element at a time."""

from __future__ import annotations

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.general.elementwise import get_commutative_operand_pairs, is_per_channel
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors import dimensions, dtypes

_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_MIN_GATHERED_CHANNELS = 16
_MAX_MATMUL_RESIZE_INPUT = 256  # the matmul's cost for each output grows with the input's side


def _is_float_image(x: Value) -> bool:
    return len(x.shape or ()) == 4 and x.dtype == dtypes.FLOAT32


@rewrite_rule("Gather", tunable=True)
def gather_pixels_channels_last(rewriter: Rewriter, node: Node) -> Value | None:
    """Gather(Gather(image, rows), columns)  =>  the same with the channels last, which copies whole pixels"""
    g, first = rewriter.g, rewriter.get_single_use_producer(node.get_input(0), "Gather")
    if first is None or {first.attrs.get("axis"), node.attrs.get("axis")} != {2, 3}:
        return None
    x = first.get_input(0)
    if not _is_float_image(x) or any(len(gather.get_input(1).shape or ()) != 1 for gather in (first, node)):
        return None
    if not isinstance(x.dims[1], int) or x.dims[1] < _MIN_GATHERED_CHANNELS:
        return None
    pixels = g.transpose(x, _CHANNELS_LAST)
    for gather in sorted((first, node), key=lambda gather: -gather.attrs["axis"]):
        pixels = g.Gather(pixels, gather.get_input(1), axis=gather.attrs["axis"] - 1)
    return g.transpose(pixels, _CHANNELS_FIRST)


@rewrite_rule("ArgMax", tunable=True)
def move_argmax_axis_last(rewriter: Rewriter, node: Node) -> Value | None:
    """ArgMax(image, axis=1)  =>  ArgMax(Transpose(image), axis=3), which reads contiguous memory"""
    g, x = rewriter.g, node.get_input(0)
    if not _is_float_image(x) or node.attrs.get("axis") != 1 or x.dims[2:] == (1, 1):
        return None
    (indices,) = g.emit("ArgMax", [g.transpose(x, _CHANNELS_LAST)], node.attrs | {"axis": 3, "keepdims": 0})
    return g.unsqueeze(indices, [1]) if node.attrs.get("keepdims", 1) else indices


@rewrite_rule("Resize", reassociates=True, tunable=True)
def resize_by_matmul(rewriter: Rewriter, node: Node) -> Value | None:
    """Resize(x, linear)  =>  Resize(I).T @ x @ Resize(I), with I the identity matrix"""
    g, x, attrs = rewriter.g, node.get_input(0), node.attrs
    if not _is_float_image(x) or attrs.get("mode") != "linear" or node.output.shape is None or g.opset < 13:
        return None
    if attrs.keys() & {"axes", "keep_aspect_ratio_policy"} or node.get_optional_input(1) is not None:
        return None
    if x.dims[:2] != node.output.dims[:2] or any(
        isinstance(dim, int) and dim > _MAX_MATMUL_RESIZE_INPUT for dim in x.dims[2:]
    ):
        return None
    scales, sizes = node.get_optional_input(2), node.get_optional_input(3)
    if attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize" or (sizes is None) == (scales is None):
        return None

    def create_matrix(axis: int) -> Value:
        """[input size, output size]"""
        size = g.size(x, axis)
        identity = g.cast(g.Equal(g.arange(size)[:, None], g.arange(size)), x.dtype)[None, None]
        if sizes is not None:
            inputs = [identity, None, None, g.vector([1, 1, size, sizes[axis]])]
        else:
            inputs = [identity, None, g.concat([g.const([1.0] * 3), node.get_input(2)[axis : axis + 1]], 0)]
        return g.squeeze(g.emit("Resize", inputs, attrs)[0], [0, 1])

    return g.MatMul(g.transpose(create_matrix(2), (1, 0)), g.MatMul(x, create_matrix(3)))


@rewrite_rule("Mul", tunable=True)
def expand_gate_in_blocked_layout(rewriter: Rewriter, node: Node) -> Value | None:
    """x * gate  =>  x * Resize(gate), since a Mul stays in the blocked layout only if its shapes are equal"""
    for x, gate in get_commutative_operand_pairs(node):
        if _is_float_image(x) and is_per_channel(gate, x) and gate.dims[:2] == x.dims[:2] and rewriter.g.opset >= 13:
            size = dimensions.get_static_shape(x.dims[2:])
            if size and 0 not in size:
                scales = [1.0, 1.0, *map(float, size)]
                modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
                return x * rewriter.g.emit("Resize", [gate, None, scales], modes)[0]
    return None
