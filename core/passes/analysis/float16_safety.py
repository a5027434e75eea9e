"""Find the nodes that must stay in float32: float16 overflows above 65504, is subnormal below 6e-5, and represents
integers exactly only up to 2048.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from functools import cache

import numpy as np

from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.weights import Weight

FLOAT16_MAX, FLOAT16_MIN_NORMAL, FLOAT16_MAX_INTEGER = 65504.0, 2.0**-14, 2048
# Compute-bound operators. Their inputs are already rounded, so no precision requirement propagates through them.
COMPUTE_BOUND_OPS = frozenset("Conv ConvTranspose Einsum Gemm GRU LSTM MatMul RNN".split())
NORMALIZATION_OPS = frozenset("BatchNormalization LayerNormalization RMSNormalization".split())
POOLING_OPS = frozenset("AveragePool GlobalAveragePool GlobalMaxPool MaxPool".split())
BOUNDED_OPS = frozenset("Cos Erf HardSigmoid Sigmoid Sign Sin Softmax Softsign Tanh".split())
# These run in the dtype of their inputs. Operators in none of the sets stay in float32.
DTYPE_PRESERVING_OPS = (
    NORMALIZATION_OPS
    | POOLING_OPS
    | BOUNDED_OPS - {"Cos", "Sin"}
    | frozenset(
        "Abs Add Clip Concat DepthToSpace Div Elu Expand Flatten Gather GatherElements GatherND Gelu HardSwish "
        "Identity LeakyRelu Max Mean Min Mish Mul Neg Pad PRelu ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape "
        "Resize ScatterElements ScatterND Selu Slice SpaceToDepth Split Sqrt Squeeze Sub Sum Tile Transpose Trilu "
        "Unsqueeze Upsample Where".split()
    )
)
_UNBOUNDED_OPS = frozenset(
    "Cosh CumSum Det Exp Pow Range ReduceL1 ReduceL2 ReduceProd ReduceSumSquare Sinh Tan".split()
)
_RESCALING_OPS = (
    NORMALIZATION_OPS | BOUNDED_OPS | {"GroupNormalization", "InstanceNormalization", "Log", "LpNormalization"}
)
_SAMPLING_OPS = (
    "DeformConv",
    "GridSample",
    "Resize",
    "RoiAlign",
    "Upsample",
)  # input 0 is sampled; the others are coordinates
_MAX_SMALL_SUM_TERMS = 64
_MIN_EMBEDDING_WIDTH = 16


class OverflowRisk(Enum):
    RANGE = "may be too large or too small"
    INVERSE = "is the reciprocal of such a value"
    INTEGER = "is a count or a coordinate"


def filter_float32(values: list[Value]) -> list[Value]:
    return [value for value in values if value.dtype == dtypes.FLOAT32]


def get_data_inputs(node: Node) -> list[Value]:
    return filter_float32(node.operands[:1] if node.op in _SAMPLING_OPS else node.operands)


def is_compute_bound(node: Node) -> bool:
    if node.domain:
        return False
    if node.op == "Gather":
        table = node.get_input(0)
        return table.is_constant and table.rank == 2 and table.known_size(1) >= _MIN_EMBEDDING_WIDTH
    return node.op in COMPUTE_BOUND_OPS


def _compute_max_magnitude(value: Value) -> float:
    """Return the largest finite magnitude in a constant."""
    assert value.data is not None
    chunks = value.data.iterate_chunks() if isinstance(value.data, Weight) else None
    max_magnitude = 0.0
    for chunk in [np.asarray(value.data)] if chunks is None else (np.frombuffer(c, np.float32) for c in chunks):
        chunk_max = max(chunk.max(initial=0), -chunk.min(initial=0))
        max_magnitude = max(
            max_magnitude,
            float(chunk_max if np.isfinite(chunk_max) else np.abs(chunk[np.isfinite(chunk)]).max(initial=0)),
        )
    return max_magnitude


def _is_in_range(max_magnitude: float, limit: float) -> bool:
    return max_magnitude == 0 or FLOAT16_MIN_NORMAL <= max_magnitude <= limit


class Float16SafetyAnalysis:
    def __init__(self, graph: Graph) -> None:
        self.get_max_magnitude = cache(_compute_max_magnitude)
        self.risks: dict[Value, OverflowRisk] = {}
        self.float32_nodes: set[Node] = set()  # the nodes that stay in float32
        self._float32_values: set[Value] = set(graph.outputs)
        self._feature_values = {
            node.get_input(0)
            for node in graph.walk()
            if is_compute_bound(node) or _is_standard_op(node, NORMALIZATION_OPS)
        }
        previous_count = -1
        while previous_count != len(self.risks):  # a Loop feeds its outputs back to its inputs
            previous_count = len(self.risks)
            self._propagate_risks(graph)
        self._propagate_precision_requirements(graph)

    def is_in_range(self, constant: Value, limit: float = FLOAT16_MAX) -> bool:
        return _is_in_range(self.get_max_magnitude(constant), limit)

    def _propagate_risks(self, graph: Graph) -> None:
        for node in graph.nodes:
            for subgraph in node.subgraphs:
                self._transfer_risks(node.inputs[2:] if _is_standard_op(node, {"Loop"}) else [], subgraph.inputs[2:])
                self._propagate_risks(subgraph)
                self._transfer_risks(subgraph.outputs[::-1], node.outputs[::-1])
                self._transfer_risks(subgraph.outputs[1:], subgraph.inputs[2:])
            if not node.subgraphs and (risk := self._classify_risk(node)) is not None:
                self.float32_nodes.add(node)
                if not self._restores_range(node):
                    self.risks.update(dict.fromkeys(filter_float32(node.outputs), risk))

    def _transfer_risks(self, sources: Sequence[Value | None], targets: list[Value]) -> None:
        for source, target in zip(sources, targets):
            if source in self.risks:
                self.risks.setdefault(target, self.risks[source])
            elif (
                source is not None
                and source.is_constant
                and filter_float32([source])
                and not self.is_in_range(source, FLOAT16_MAX_INTEGER)
            ):
                self.risks.setdefault(target, OverflowRisk.RANGE)

    def _classify_risk(self, node: Node) -> OverflowRisk | None:
        op, inputs = node.op, get_data_inputs(node)
        if node.domain:
            return None
        if op == "Cast" and not inputs:
            source = node.get_input(0).dtype
            return OverflowRisk.INTEGER if source.itemsize > 1 and source != dtypes.FLOAT16 else None
        inherited_risks = {self.risks[value] for value in inputs if value in self.risks}
        if op == "Reciprocal" or (op == "Div" and node.get_input(0).scalar == 1):
            return OverflowRisk.INVERSE
        if inherited_risks:
            return (
                OverflowRisk.INTEGER
                if OverflowRisk.INTEGER in inherited_risks
                else OverflowRisk.INVERSE
                if OverflowRisk.INVERSE in inherited_risks
                else OverflowRisk.RANGE
            )
        may_overflow = (
            op in _UNBOUNDED_OPS
            or (op == "Mul" and node.get_input(0) is node.get_input(1))
            or (op == "Div" and not self._is_safe_divisor(node.get_input(1)))
            or (op == "ReduceSum" and not _is_small_sum(node))
            or (
                op == "ConstantOfShape"
                and not _is_in_range(float(np.abs(node.attrs.get("value", 0)).max()), FLOAT16_MAX_INTEGER)
            )
        )
        return OverflowRisk.RANGE if may_overflow or not self._are_constants_in_range(node, inputs) else None

    def _is_safe_divisor(self, divisor: Value) -> bool:
        return divisor.const is not None and bool(np.abs(divisor.const).min(initial=1) >= 1 / FLOAT16_MAX_INTEGER)

    def _are_constants_in_range(self, node: Node, inputs: list[Value]) -> bool:
        constants = [value for value in inputs if value.is_constant]
        if _is_standard_op(node, {"Clip"}):  # an out-of-range bound becomes infinite, which clips the same
            bounds = zip((-1, 1), node.inputs[1:])
            constants = [
                b
                for sign, b in bounds
                if b is not None and b in constants and sign * (b.scalar or 0) < FLOAT16_MAX_INTEGER
            ]
        variance = node.get_input(4).const if _is_standard_op(node, {"BatchNormalization"}) else None
        if variance is not None and variance.min(initial=1) < FLOAT16_MIN_NORMAL:
            return False
        is_weighted = is_compute_bound(node) or _is_standard_op(node, NORMALIZATION_OPS)
        if is_weighted:  # next to the weight, a bias that underflows is negligible
            constants = constants[:1] + [
                value for value in constants[1:] if self.get_max_magnitude(value) >= FLOAT16_MIN_NORMAL
            ]
        return all(self.is_in_range(value, FLOAT16_MAX if is_weighted else FLOAT16_MAX_INTEGER) for value in constants)

    def _restores_range(self, node: Node) -> bool:
        """Return True if the node's output is back in float16's range."""
        risks = [self.risks.get(value) for value in node.operands]
        if node.op in _RESCALING_OPS:
            return True
        if is_compute_bound(node):
            max_magnitude = max(
                (self.get_max_magnitude(value) for value in get_data_inputs(node) if value.is_constant), default=0
            )
            return OverflowRisk.RANGE not in risks and _is_in_range(max_magnitude, FLOAT16_MAX)
        if node.op == "Div":  # by a norm, a sum or a count
            return risks[1] is not None and risks[0] is not OverflowRisk.INTEGER and node.get_input(0).scalar != 1
        if node.op == "Mul":
            return OverflowRisk.INVERSE in risks and None in risks and not any(v.is_constant for v in node.operands)
        if node.op == "Clip" and risks[0] is not OverflowRisk.INTEGER and len(node.operands) == 3:
            return all(
                bound.scalar is not None and self.is_in_range(bound, FLOAT16_MAX_INTEGER) for bound in node.operands[1:]
            )
        return False

    def _propagate_precision_requirements(self, graph: Graph) -> None:
        """Keep the producers of graph outputs, indices and coordinates in float32, back to a compute-bound node."""
        for node in reversed(graph.nodes):
            for subgraph in node.subgraphs:
                self._float32_values.update(subgraph.outputs)
                self._propagate_precision_requirements(subgraph)
            if _is_standard_op(node, {"Shape", "Size"}):
                continue
            if node.op in _SAMPLING_OPS:
                self._float32_values.update(node.operands[1:])
            elif node.domain or not (node.op in DTYPE_PRESERVING_OPS or node.op in COMPUTE_BOUND_OPS):
                self._float32_values.update(node.operands)
            elif not self._float32_values.isdisjoint(node.outputs) and not self._reads_features(node):
                self.float32_nodes.add(node)
                self._float32_values.update(node.operands)
            elif node.op == "Div" and not node.get_input(1).is_constant:
                self._float32_values.add(node.get_input(1))

    def _reads_features(self, node: Node) -> bool:
        is_residual = node.op == "Add" and not any(value.is_constant for value in node.operands)
        is_residual = is_residual and not self._feature_values.isdisjoint(node.operands)
        return is_residual or is_compute_bound(node) or node.op in NORMALIZATION_OPS | POOLING_OPS


def _is_standard_op(node: Node, ops: frozenset[str] | set[str]) -> bool:
    return node.op in ops and not node.domain


def _is_small_sum(node: Node) -> bool:
    input_shape, output_shape = node.get_input(0).shape, node.output.shape
    if input_shape is None or output_shape is None:
        return False
    term_count = dimensions.divide_dims(dimensions.multiply_dims(input_shape), dimensions.multiply_dims(output_shape))
    return isinstance(term_count, int) and term_count <= _MAX_SMALL_SUM_TERMS
