"""Find the values whose last bit matters, because it can decide the result of a discontinuous operator."""

from __future__ import annotations

import numpy as np

from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.tensors import dtypes

# These step while their outputs stay floating point. Any operator with an integer or boolean output steps too.
_DISCONTINUOUS = frozenset("Ceil Floor Hardmax Mod OneHot Range Round Shrink Sign ThresholdedRelu".split())
# Input 0 is interpolated. The other inputs are coordinates, which select elements.
_SAMPLING = frozenset("GridSample MaxRoiPool Resize RoiAlign Upsample".split())
_WEIGHTED_SUMS = frozenset("Conv ConvTranspose Gemm MatMul".split())
# Kernels choose their own formula for these, so Paddle's rounding is not reproducible in any case.
_APPROXIMATE = frozenset(
    "BatchNormalization GRU GroupNormalization InstanceNormalization LayerNormalization LSTM RMSNormalization RNN "
    "Softmax".split()
)
_EXACT_WEIGHT_DENOMINATOR = 256


def find_rounding_sensitive_values(graph: Graph) -> set[Value]:
    """Return the values that reach a discontinuous operator through arithmetic with reproducible rounding."""
    sensitive: set[Value] = set()
    _propagate_backward(graph, sensitive)
    return sensitive


def _propagate_backward(graph: Graph, sensitive: set[Value]) -> None:
    for node in reversed(graph.nodes):
        for subgraph in node.subgraphs:
            sensitive.update(subgraph.outputs)  # conservative: a consumer may be in the next iteration
            _propagate_backward(subgraph, sensitive)
        if _is_discontinuous(node):
            sensitive.update(node.operands)
        elif not sensitive.isdisjoint(node.outputs):
            if _is_approximate(node):
                sensitive.difference_update(node.outputs)
            elif node.op not in ("Shape", "Size"):
                sensitive.update(node.operands)
        elif node.op in _SAMPLING:
            sensitive.update(node.operands[1:])


def _is_discontinuous(node: Node) -> bool:
    if node.domain:
        return node.op not in ("MatMulNBits", "MultiHeadAttention", "RotaryEmbedding")
    if node.op in _DISCONTINUOUS or node.subgraphs:
        return True
    return node.op not in ("Shape", "Size") and not dtypes.is_float(node.outputs[-1].dtype)


def _is_approximate(node: Node) -> bool:
    if node.op == "Add" and any(value.is_constant for value in node.operands):  # a bias is a term of the sum
        return any(
            (producer := value.get_producer(*_WEIGHTED_SUMS)) and _is_approximate(producer) for value in node.operands
        )
    if node.op in _WEIGHTED_SUMS:
        return any(
            not _has_short_mantissas(value) if value.is_constant else value.get_producer("Softmax")
            for value in node.operands[:2]
        )
    return node.op in _APPROXIMATE


def _has_short_mantissas(weight: Value) -> bool:
    """Return True for a weight such as a box filter, whose sums over integers are exact in any order."""
    scaled = np.asarray(weight.const).reshape(-1)[:1024] * _EXACT_WEIGHT_DENOMINATOR
    return bool((scaled == np.round(scaled)).all())
