"""Compute on a selection, such as NonZero's, which is empty in the runs where no element qualifies."""

from __future__ import annotations

import math

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, Rule
from paddlemap.core.passes.legalization.borders import create_filled_slice
from paddlemap.core.passes.legalization.kernel_faults import get_reduction_identity
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dimensions import is_possibly_zero

_REDUCTIONS = "ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare".split()
_OPS = ("ArgMax", "ArgMin", "CumSum", "Gemm", "LayerNormalization", "MatMul", "Softmax", *_REDUCTIONS)


@graph_pass
def extend_empty_selections(graph: Graph, g: Builder) -> bool:
    """Op(selection)  =>  Op(Concat(selection, a neutral row))[:-1], since OpenCV and MNN fail on empty tensors"""
    consumers = _find_selection_consumers(graph, g.nms_layers)

    def extend_operands(rewriter: Rewriter, node: Node) -> Value | None:
        if node not in consumers or len(node.outputs) > 1 or not any(map(_list_empty_axes, node.operands[:2])):
            return None
        if node.op == "MatMul":
            return _extend_matmul(g, *node.operands)
        return _extend_reduction(g, node) if node.op.startswith(("Arg", "Reduce")) else _extend_rows(g, node)

    return bool(consumers) and Rule(_OPS, extend_operands)(graph)


def _find_selection_consumers(graph: Graph, exempt_layers: set[str]) -> set[Node]:
    """Return the nodes that depend on a selection."""
    selections, consumers = set[Value](), set[Node]()
    for node in graph.walk():
        is_selection = node.op in ("Compress", "NonMaxSuppression", "NonZero")
        if node.layer not in exempt_layers and (is_selection or not selections.isdisjoint(node.operands)):
            consumers.add(node)
            selections.update(node.outputs, *(body.inputs for body in node.subgraphs))
    return consumers


def _list_empty_axes(x: Value) -> list[int]:
    return [axis for axis, dim in enumerate(x.shape or ()) if is_possibly_zero(dim)]


def _append_slices(g: Builder, x: Value, axes: list[int], fill_value: float = 0) -> Value:
    for axis in axes:
        x = g.concat([x, create_filled_slice(g, x, axis, 1, fill_value)], axis)
    return x


def _remove_last_slices(g: Builder, x: Value, axes: list[int]) -> Value:
    return g.slice(x, axes, [0] * len(axes), [-1] * len(axes)) if axes else x


def _extend_matmul(g: Builder, a: Value, b: Value) -> Value | None:
    """Return None for a vector, and for a batch axis that may be empty and may broadcast at run time."""
    if a.shape is None or b.shape is None or min(a.rank, b.rank) < 2:
        return None
    for dims in zip(a.shape[-3::-1], b.shape[-3::-1]):
        if dims[0] != dims[1] and 1 not in dims and any(map(is_possibly_zero, dims)):
            return None
    is_inner_empty = is_possibly_zero(a.shape[-1]) or is_possibly_zero(b.shape[-2])
    operands, output_axes = [], set[int]()
    for x, inner_axis in ((a, a.rank - 1), (b, b.rank - 2)):
        axes = [axis for axis in _list_empty_axes(x) if axis != inner_axis]
        operands.append(_append_slices(g, x, axes + [inner_axis] * is_inner_empty))
        output_axes.update(axis + max(a.rank, b.rank) - x.rank for axis in axes)
    return _remove_last_slices(g, g.MatMul(*operands), sorted(output_axes))


def _extend_reduction(g: Builder, node: Node) -> Value | None:
    x, axes_input, is_arg = node.get_input(0), node.get_optional_input(1), node.op.startswith("Arg")
    axes = [node.attrs.get("axis", 0)] if is_arg else list(range(x.rank)) if axes_input is None else axes_input.ints
    if not axes or x.dtype == dtypes.BOOL or (axes_input is None and node.attrs.get("noop_with_empty_axes")):
        return None
    axes = [x.normalize_axis(axis) for axis in axes]
    empty_axes = [axis for axis in _list_empty_axes(x) if not (is_arg and axis in axes)]  # that has no result
    if not empty_axes:
        return None
    is_mean = node.op == "ReduceMean" and not set(axes).isdisjoint(empty_axes)
    extended = _append_slices(g, x, empty_axes, get_reduction_identity(node.op, x.dtype))
    (result,) = g.emit("ReduceSum" if is_mean else node.op, [extended, *node.inputs[1:]], node.attrs)
    if is_mean:
        result = result / g.Max(g.cast(math.prod(g.size(x, axis) for axis in axes), x.dtype), 1)
    output_axes = [axis for axis in range(x.rank) if node.attrs.get("keepdims", 1) or axis not in axes]
    return _remove_last_slices(g, result, [output_axes.index(axis) for axis in empty_axes if axis not in axes])


def _extend_rows(g: Builder, node: Node) -> Value | None:
    """Extend the axes along which the other elements' results do not depend on a last slice of zeros."""
    x, bias = node.get_input(0), node.get_optional_input(2)
    axes = _list_empty_axes(x)
    if node.op == "Gemm":
        is_row_wise = not node.attrs.get("transA") and (bias is None or math.prod((bias.shape or ())[:-1]) == 1)
        axes = [axis for axis in axes if axis == 0 and is_row_wise]
    elif node.op != "CumSum" and axes:
        first_axis = x.normalize_axis(node.attrs.get("axis", -1))
        axes = [axis for axis in axes if axis < first_axis or (node.op == "Softmax" and axis > first_axis)]
    if not axes:
        return None
    return _remove_last_slices(g, g.emit(node.op, [_append_slices(g, x, axes), *node.inputs[1:]], node.attrs)[0], axes)
