"""Decompose a Softmax over the few classes of a segmentation map, which ONNX Runtime computes pixel by pixel."""

from __future__ import annotations

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.infrastructure.convolution_matching import FOLDABLE_DTYPES
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule

_MAX_CLASSES = 32


@rewrite_rule("Softmax", tunable=True)
def decompose_channel_softmax(rewriter: Rewriter, node: Node) -> Value | None:
    """Softmax(x, axis=1)  =>  Exp(x - Max(x)) / Sum(Exp(x - Max(x))), over whole channels"""
    g, x = rewriter.g, node.get_input(0)
    if (
        x.shape is None
        or x.rank < 4
        or x.normalize_axis(node.attrs.get("axis", -1)) != 1
        or x.dtype not in FOLDABLE_DTYPES
    ):
        return None
    if not isinstance(class_count := x.shape[1], int) or not 2 <= class_count <= _MAX_CLASSES:
        return None
    maximum = g.Max(*g.split(x, class_count, 1)) if class_count == 2 else g.ReduceMax(x, [1])
    exponentials = g.Exp(x - maximum)
    return exponentials / (
        g.Add(*g.split(exponentials, class_count, 1)) if class_count == 2 else g.ReduceSum(exponentials, [1])
    )
