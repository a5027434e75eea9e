"""Make explicit the shapes that OpenVINO needs at compile time and does not infer."""

from __future__ import annotations

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.ops.inference import Type
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors import dimensions


@rewrite_rule("Expand")
def make_expand_rank_static(rewriter: Rewriter, node: Node) -> Value | None:
    """Expand(x, shape of unknown length)  =>  Expand(x, one size for each axis of the result)"""
    g, (x, shape), output_shape = rewriter.g, node.operands, node.output.shape
    if not output_shape or dimensions.get_static_shape(shape.shape) is not None:
        return None
    return g.Expand(x, g.Gather(g.vector([1] * len(output_shape) + [shape]), list(range(-len(output_shape), 0))))


@rewrite_rule("RoiAlign")
def make_roi_width_static(rewriter: Rewriter, node: Node) -> Value | None:
    """RoiAlign(x, boxes)  =>  RoiAlign(x, Reshape(boxes, [-1, 4]))"""
    g, (x, boxes, batch_indices) = rewriter.g, node.operands
    if dimensions.get_static_shape(boxes.shape) or boxes.get_producer("Reshape"):
        return None
    reshape = Node("Reshape", [boxes, g.const([-1, 4])], {}, node.layer)
    (reshaped_boxes,) = g.append_node(
        reshape, [Type(boxes.dtype, boxes.shape)]
    )  # appended, as the builder would drop it
    return g.emit(node.op, [x, reshaped_boxes, batch_indices], node.attrs)[0]
