"""Convert matmuls to int8, with activation scales that are computed at run time."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node
from paddlemap.core.passes.infrastructure.convolution_matching import create_named_constant
from paddlemap.core.passes.precision.int8_weights import QuantizedWeight
from paddlemap.core.tensors.dtypes import FLOAT32, INT8

_MIN_ROW_MAGNITUDE = 1e-30


def quantize_dynamically(graph: Graph, g: Builder, weights: Mapping[Node, QuantizedWeight]) -> None:
    """MatMul(x, w)  =>  MatMulInteger(DynamicQuantizeLinear(x / m), int8 w) * scales * m, in subgraphs too

    `m` is the largest magnitude in each row of `x`, so that a token with outliers does not coarsen the others.
    """
    with g.enter_subgraph() as nodes:
        for node in graph.nodes:
            for subgraph in node.subgraphs:
                quantize_dynamically(subgraph, g, weights)
            if weight := weights.get(node):
                g.layer, x, bias = node.layer, node.get_input(0), node.get_optional_input(2)
                magnitudes = g.Max(g.ReduceMax(g.Abs(x), [-1]), _MIN_ROW_MAGNITUDE)
                quantized, step, zero_point = g.DynamicQuantizeLinear(x / magnitudes)
                matrix = weight.values if weight.axis else np.ascontiguousarray(weight.values.T)
                values = create_named_constant(g, matrix, node.get_input(1).name)
                accumulator = g.MatMulInteger(quantized, values, zero_point, np.zeros(weight.steps.shape, INT8))
                accumulator.shape = node.output.shape
                result = g.cast(accumulator, FLOAT32) * (step * weight.steps)
                node.op, node.attrs = "Mul" if bias is None else "Add", {}
                node.inputs = [result, magnitudes] if bias is None else [result * magnitudes, bias]
            nodes.append(node)
    graph.nodes = nodes
