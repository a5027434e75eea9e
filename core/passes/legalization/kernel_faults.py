"""Exact rewrites that avoid the forms of a node which some runtimes' kernels fail on or compute incorrectly."""

from __future__ import annotations

import math

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.passes.legalization.borders import create_filled_slice
from paddlemap.core.tensors import dimensions, dtypes


@rewrite_rule("Less")
def replace_less_with_greater(rewriter: Rewriter, node: Node) -> Value | None:
    """Less(a, b)  =>  Greater(b, a), since MNN's Less compares the bits of floats"""
    a, b = node.operands
    return b > a if dtypes.is_float(a.dtype) else None


@rewrite_rule("GatherElements", "ScatterElements", "GatherND", "ScatterND")
def normalize_negative_indices(rewriter: Rewriter, node: Node) -> Value | None:
    """Gather(x, i)  =>  Gather(x, i + size * (i < 0)), and likewise for a scatter"""
    g, (x, indices, *updates) = rewriter.g, node.operands
    if x.shape is None or indices.shape is None or _is_non_negative(indices):
        return None
    if node.op.endswith("ND"):
        if not isinstance(depth := indices.dims[-1], int):
            return None
        sizes = g.vector(g.sizes(x)[node.attrs.get("batch_dims", 0) :][:depth])
    else:
        sizes = g.cast(g.size(x, node.attrs.get("axis", 0)), indices.dtype)
    return g.emit(node.op, [x, indices + sizes * g.cast(indices < 0, indices.dtype), *updates], node.attrs)[0]


def _is_non_negative(indices: Value) -> bool:
    while node := indices.get_producer("Expand", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"):
        indices = node.get_input(0)
    if indices.const is not None:
        return bool((indices.const >= 0).all())
    is_top_k_index = (top_k := indices.get_producer("TopK")) is not None and indices is not top_k.output
    return is_top_k_index or indices.get_producer("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero") is not None


@rewrite_rule("Equal")
def compare_booleans_as_integers(rewriter: Rewriter, node: Node) -> Value | None:
    """Equal(bool a, bool b)  =>  Equal(int32 a, int32 b)"""
    g, (a, b) = rewriter.g, node.operands
    return g.Equal(g.cast(a, dtypes.INT32), g.cast(b, dtypes.INT32)) if a.dtype == dtypes.BOOL else None


@rewrite_rule("Where")
def expand_where_operands(rewriter: Rewriter, node: Node) -> Value | None:
    """Where(c, a, b)  =>  Where(c, a, Expand(b)), since MNN reads past the end of a `b` that it must broadcast"""
    g, (condition, a, b) = rewriter.g, node.operands
    if b.shape is None or b.shape == node.output.shape or set(b.shape) <= {1}:
        return None
    for operand in (condition, a):
        b = g.Expand(b, g.Shape(operand))
    return g.Where(condition, a, b)


@rewrite_rule("MatMul")
def flatten_batched_weight(rewriter: Rewriter, node: Node) -> Value | None:
    """MatMul(dynamic matrix, batch of weights)  =>  MatMul(matrix, the columns of all weights), for OpenVINO"""
    g, (x, weight) = rewriter.g, node.operands
    is_dynamic_matrix = len(x.shape or ()) == 2 and dimensions.get_static_shape(x.shape) is None
    if not is_dynamic_matrix or weight.data is None or weight.rank < 3 or not weight.data.size:
        return None
    *batch_dims, row_count, column_count = weight.data.shape
    flat_result = g.MatMul(x, g.reshape(g.move_axis(weight, -2, 0), [row_count, -1]))
    return g.move_axis(g.Reshape(flat_result, [0, *batch_dims, column_count]), 0, -2)


@rewrite_rule("Transpose")
def isolate_shape_preserving_transpose(rewriter: Rewriter, node: Node) -> Value | None:
    """A shape-preserving Transpose  =>  a Transpose of rank 5, which OpenVINO's fused attention does not drop"""
    g, x = rewriter.g, node.get_input(0)
    shape = dimensions.get_static_shape(x.shape)
    consumer = rewriter.get_only_consumer(node.output)
    is_in_attention = x.get_producer("MatMul") or (consumer and consumer.op in ("Div", "MatMul", "Mul"))
    if not (shape and len(shape) == 4 and shape == node.output.shape and is_in_attention):
        return None
    perm = node.attrs.get("perm") or (3, 2, 1, 0)
    return g.reshape(g.transpose(g.reshape(x, [1, *shape]), [0, *(axis + 1 for axis in perm)]), shape)


def get_extreme_value(dtype: dtypes.DType, is_lowest: bool) -> float:
    """Return the lowest or the highest value of `dtype`."""
    if dtypes.is_float(dtype):
        return -math.inf if is_lowest else math.inf
    return int(np.iinfo(dtype).min if is_lowest else np.iinfo(dtype).max)


def get_reduction_identity(op: str, dtype: dtypes.DType) -> float:
    """Return the element that does not change the result of the reduction `op`."""
    return get_extreme_value(dtype, op == "ReduceMax") if op in ("ReduceMax", "ReduceMin") else int(op == "ReduceProd")


@rewrite_rule("ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum")
def extend_empty_reduction(rewriter: Rewriter, node: Node) -> Value | None:
    """Reduce(x)  =>  Reduce(Concat(x, identity)) if a reduced axis may be empty, since OpenCV then fails"""
    g, x, axes = rewriter.g, node.get_input(0), node.get_optional_input(1)
    if (
        x.shape is None
        or x.dtype == dtypes.BOOL
        or node.attrs.get("noop_with_empty_axes")
        or not (axes is None or axes.ints)
    ):
        return None
    identity = get_reduction_identity(node.op, x.dtype)
    for axis in range(x.rank) if axes is None else map(x.normalize_axis, axes.ints or ()):
        if dimensions.is_possibly_zero(x.dims[axis]):
            x = g.concat([x, create_filled_slice(g, x, axis, 1, identity)], axis)
    return None if x is node.get_input(0) else g.emit(node.op, [x, axes], node.attrs)[0]


@rewrite_rule("Greater", "Less")
def compare_with_finite_extreme(rewriter: Rewriter, node: Node) -> Value | None:
    """x > -inf  =>  x > the lowest float32, which a runtime's ReduceMax returns for -inf, and likewise x < inf"""
    high, low = node.operands[:: 1 if node.op == "Greater" else -1]
    max_float = float(np.finfo(np.float32).max)
    if high.dtype != dtypes.FLOAT32 or (low.scalar != -math.inf and high.scalar != math.inf):
        return None
    g = rewriter.g
    return high > g.full_like(low, -max_float) if low.scalar == -math.inf else g.full_like(high, max_float) > low


@rewrite_rule("BatchNormalization")
def decompose_low_rank_batch_norm(rewriter: Rewriter, node: Node) -> Value | None:
    """BatchNormalization(x of rank 2 or 3)  =>  x * scale + shift, since converters fuse it along the wrong axis"""
    g, (x, scale, bias, mean, variance) = rewriter.g, node.operands
    if len(x.shape or ()) not in (2, 3) or len(node.outputs) > 1 or scale.dtype != x.dtype:
        return None
    factor, shape = scale / g.Sqrt(variance + node.attrs.get("epsilon", 1e-5)), [-1, *[1] * (x.rank - 2)]
    return x * g.reshape(factor, shape) + g.reshape(bias - mean * factor, shape)


def emit_undilated_convolution(g: Builder, node: Node) -> Value | None:
    """Insert zeros into the constant weight of a dilated Conv or ConvTranspose. Return None for any other node."""
    dilations = node.attrs.get("dilations", ())
    if set(dilations) <= {1} or (weight := node.get_input(1).const) is None:
        return None
    kernel_shape = [(size - 1) * step + 1 for size, step in zip(weight.shape[2:], dilations)]
    dilated_weight = np.zeros((*weight.shape[:2], *kernel_shape), weight.dtype)
    dilated_weight[:, :, *(slice(None, None, step) for step in dilations)] = weight
    attrs = node.attrs | {"dilations": None, "kernel_shape": kernel_shape}
    return g.emit(node.op, [node.get_input(0), dilated_weight, *node.inputs[2:]], attrs)[0]
