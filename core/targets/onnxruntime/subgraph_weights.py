"""ONNX Runtime fuses and blocks a Conv only if its weights are initializers of the Conv's own graph."""

from __future__ import annotations

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.ops.inference import Type
from paddlemap.core.passes.infrastructure.base import graph_pass

# Its fastest integer kernels need local weights and zero points too.
_WEIGHTED_OPS = ("Conv", "BatchNormalization", "MatMul", "Gemm", "MatMulInteger", "QuantizeLinear", "DequantizeLinear")


@graph_pass
def localize_subgraph_weights(graph: Graph, g: Builder) -> None:
    """Loop { Conv(x, w) }  =>  Loop { Conv(x, Reshape(w)) }, which the runtime folds into a local initializer"""
    for subgraph in [subgraph for node in graph.walk() for subgraph in node.subgraphs]:
        local_weights: dict[Value, Value] = {}
        with g.enter_subgraph() as reshapes:
            for node in subgraph.nodes:
                for index, weight in enumerate(node.inputs if node.op in _WEIGHTED_OPS and not node.domain else ()):
                    if weight is None or weight.data is None:
                        continue
                    if weight not in local_weights:
                        reshape = Node("Reshape", [weight, g.vector(weight.data.shape)], {}, node.layer)
                        (local_weights[weight],) = g.append_node(reshape, [Type(weight.dtype, weight.shape)])
                    node.inputs[index] = local_weights[weight]
        subgraph.nodes = [*reshapes, *subgraph.nodes]
