"""MatMul without the vectors and the broadcasting that runtimes compute incorrectly."""

from __future__ import annotations

import math

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule


@rewrite_rule("MatMul")
def reshape_matmul_operands(rewriter: Rewriter, node: Node) -> Value | None:
    """MatMul(x, a vector or a batch of one weight)  =>  MatMul(x, a matrix), and likewise for the first operand"""
    g, (a, b) = rewriter.g, node.operands
    if a.shape is None or b.shape is None:
        return None

    def remove_unit_batch(x: Value, other: Value) -> Value:
        is_unit_batch = x.data is not None and 2 < x.rank <= other.rank and math.prod(x.data.shape[:-2]) == 1
        return g.squeeze(x, range(x.rank - 2)) if is_unit_batch else x

    right = b[:, None] if b.rank == 1 else remove_unit_batch(b, a)
    left = a[None] if a.rank == 1 else remove_unit_batch(a, right)
    if left is a and right is b:
        return None
    product = g.MatMul(left, right)
    return g.squeeze(product, [product.rank - offset for x, offset in ((a, 2), (b, 1)) if x.rank == 1])


@rewrite_rule("MatMul")
def expand_matmul_batches(rewriter: Rewriter, node: Node) -> Value | None:
    """MatMul(a, b)  =>  MatMul(Expand(a), Expand(b)), where both have batch axes and these differ"""
    g, (a, b) = rewriter.g, node.operands
    if a.shape is None or b.shape is None or min(a.rank, b.rank) < 3 or a.shape[:-2] == b.shape[:-2]:
        return None
    return g.MatMul(g.expand(a, [*g.sizes(b)[:-2], 1, 1]), g.expand(b, [*g.sizes(a)[:-2], 1, 1]))


@rewrite_rule("Gemm")
def transpose_gemm_input(rewriter: Rewriter, node: Node) -> Value | None:
    """Gemm(a, transA=1)  =>  Gemm(Transpose(a)), since MNN ignores the attribute"""
    g, (a, *other_operands) = rewriter.g, node.operands
    if not node.attrs.get("transA"):
        return None
    return g.emit(node.op, [g.transpose(a, [1, 0]), *other_operands], node.attrs | {"transA": 0})[0]
