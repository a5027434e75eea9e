"""Keep a float operator in float32 where a runtime would move a quantization past it."""

from __future__ import annotations

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.analysis.integer_ranges import DATA_MOVEMENT_OPS
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, Rule, rewrite_rule
from paddlemap.core.tensors.dtypes import FLOAT32

_POOLS = {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"}
_REDUCTIONS = {"ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"}
_SCALE_PRESERVING_OPS = DATA_MOVEMENT_OPS | _POOLS | _REDUCTIONS | {"Pad", "Relu", "Resize"}
_AFFINE_OPS = ("Add", "BatchNormalization", "Div", "Mul", "Neg", "Sub")


def _derives_linearly_from(x: Value, *ops: str) -> bool:
    """Return True if only operators that commute with a scale and a shift separate `x` from one of `ops`."""
    worklist, visited_nodes = [x], set[Node]()
    while worklist:
        node = worklist.pop().node
        if node is not None and node not in visited_nodes:
            visited_nodes.add(node)
            operands = [value for value in node.operands if not value.is_constant]
            if node.op in ops and operands:
                return True
            if node.op in _SCALE_PRESERVING_OPS or (node.op in _AFFINE_OPS and len(operands) == 1):
                worklist += operands
    return False


def _emit_after_barrier(g: Builder, node: Node) -> list[Value] | None:
    """A Max with the lowest float32 changes no value, and has no int8 form. OpenCV follows first inputs."""
    x, *other_inputs = node.get_input(0), *node.inputs[1:]
    if x.dtype != FLOAT32:
        return None
    return g.emit(node.op, [g.Max(float(np.finfo(FLOAT32).min), x), *other_inputs], node.attrs, len(node.outputs))


@rewrite_rule("Clip", "GroupNormalization", "InstanceNormalization", "LayerNormalization", "Pad")
def prevent_int8_propagation(rewriter: Rewriter, node: Node) -> list[Value] | None:
    """Clip(dequantized x)  =>  Clip(Max(lowest, x)), since OpenVINO applies bounds, fills and epsilons to integers"""
    if node.op == "Pad" and ((fill_value := node.get_optional_input(2)) is None or fill_value.scalar == 0):
        return None
    is_dequantized = _derives_linearly_from(node.get_input(0), "DequantizeLinear")
    return _emit_after_barrier(rewriter.g, node) if is_dequantized else None


@rewrite_rule("QuantizeLinear")
def prevent_int8_extremum(rewriter: Rewriter, node: Node) -> list[Value] | None:
    """QuantizeLinear(ReduceMax(x))  =>  a Max between them, since OpenVINO's fusion of the two can be incorrect"""
    has_extremum = _derives_linearly_from(node.get_input(0), "GlobalMaxPool", "ReduceMax", "ReduceMin")
    return _emit_after_barrier(rewriter.g, node) if has_extremum else None


@graph_pass
def isolate_channel_scales(graph: Graph, g: Builder) -> bool:
    """ReduceMean(x * channel scales) of rank 3  =>  a Max between, since OpenVINO takes them for a dequantization"""

    def isolate_scales(rewriter: Rewriter, node: Node) -> list[Value] | None:
        x = node.get_input(0)
        affine = x.get_producer(*_AFFINE_OPS, "GroupNormalization", "InstanceNormalization")
        if len(x.shape or ()) != 3 or affine is None:
            return None
        has_scales = affine.op.endswith("Normalization") or any(
            value.is_constant and value.rank > 1 for value in affine.operands
        )
        return _emit_after_barrier(g, node) if has_scales else None

    is_quantized = any(node.op == "QuantizeLinear" for node in graph.walk())
    return is_quantized and Rule(("GlobalAveragePool", "ReduceMean", "ReduceSum"), isolate_scales)(graph)


@graph_pass
def isolate_conv_bias(graph: Graph, g: Builder) -> bool:
    """QuantizeLinear(Conv(x, w, bias))  =>  a Max between, since OpenVINO's is incorrect before a dynamic Resize"""

    def isolate_bias(rewriter: Rewriter, node: Node) -> list[Value] | None:
        conv = node.get_input(0).get_producer("Conv")
        has_bias = conv is not None and conv.get_optional_input(2) is not None
        return _emit_after_barrier(g, node) if has_bias else None

    resizes = (node for node in graph.walk() if node.op == "Resize")
    has_computed_sizes = any(not value.is_constant for node in resizes for value in node.operands[1:])
    return has_computed_sizes and Rule(("QuantizeLinear",), isolate_bias)(graph)


@rewrite_rule("MaxPool")
def prevent_int8_max_pool(rewriter: Rewriter, node: Node) -> list[Value] | None:
    """MaxPool(dequantized x)  =>  MaxPool(Max(lowest, x)), since OpenCV's fails unless its result is quantized too"""
    if any(isinstance(user, Node) and user.op == "QuantizeLinear" for user in rewriter.get_consumers(node.output)):
        return None
    ancestor: Node | None = node
    while ancestor is not None and ancestor.op != "DequantizeLinear":
        ancestor = ancestor.operands[0].node if ancestor.operands else None
    return None if ancestor is None else _emit_after_barrier(rewriter.g, node)
