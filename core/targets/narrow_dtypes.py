"""Constraints of the runtimes that silently compute int64 as int32, and float64 and some int32 as float32."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.analysis.integer_ranges import (
    COMPARISONS,
    DATA_MOVEMENT_OPS,
    INT32_MAX,
    RangeAnalysis,
    get_data_operands,
)
from paddlemap.core.passes.analysis.size_values import find_size_values
from paddlemap.core.targets.conditions import uses_dtype
from paddlemap.core.targets.target import ANY, NOTE, REJECTED, TargetConstraint
from paddlemap.core.tensors.dtypes import FLOAT64, INT64

_OVERFLOWING_OPS = "Add Cast CumSum MatMul Mul Pow ReduceProd ReduceSum Sub"
_OPS_WITH_SIZE_INPUTS = (
    "ConstantOfShape CumSum Expand Pad Reshape Resize ReverseSequence RoiAlign SequenceAt Slice Split Tile TopK Trilu"
).split()
_MIN_UNBOUNDED_END = 2**62  # from here on a constant means "no bound", also when clamped to int32
_MAX_EXACT_INTEGER = 2**24  # in float32
_MIN_HASH_FACTOR = 2**16
_EXACT_INTEGER_OPS = DATA_MOVEMENT_OPS - {"Where"} | {"Add", "Cast", "Neg", "Shape", "Size", "Sub", "TopK"}


def list_32_bit_constraints(runtime: str, graph: Graph) -> list[TargetConstraint]:
    return [*list_int64_constraints(runtime, graph), *list_float64_constraints(runtime, graph)]


def list_float64_constraints(runtime: str, graph: Graph) -> list[TargetConstraint]:
    """Reject float64 tensors. Arithmetic on dynamic dimensions, which mappers do in float64, only gets a note."""
    size_values = find_size_values(graph)
    reason = f"{runtime} computes float64 as float32"
    return [
        TargetConstraint(
            REJECTED,
            ANY,
            reason,
            "Use float32 in the model.",
            lambda node: uses_dtype(node, FLOAT64) and node.output not in size_values,
            reads_only_dtypes=True,
        ),
        TargetConstraint(
            NOTE,
            ANY,
            f"it computes a dimension in float64, and {reason}",
            "Make the dimensions static with --input-shape.",
            lambda node: uses_dtype(node, FLOAT64),
        ),
    ]


def list_int64_constraints(runtime: str, graph: Graph) -> list[TargetConstraint]:
    ranges, wide_values = RangeAnalysis(graph), _find_wide_values(graph)
    large_values = _find_large_values(graph, ranges)
    wide_outputs = wide_values.intersection(graph.outputs)

    def has_wide_constant(node: Node) -> bool:
        constants = [value for value in get_data_operands(node) if value.is_constant and value.dtype == INT64]
        bounds = [
            bound for value in constants for bound in ranges[value][:2] if not -INT32_MAX - 1 <= bound <= INT32_MAX
        ]
        may_be_bound = node.op in DATA_MOVEMENT_OPS or node.op in ("Clip", "Max", "Min")
        return any(abs(bound) < _MIN_UNBOUNDED_END or not may_be_bound for bound in bounds)

    def needs_64_bits(node: Node) -> bool:
        is_ordering = node.op in ("ArgMax", "ArgMin", "TopK", "Unique") and node.get_input(0) in wide_values
        return is_ordering or not wide_outputs.isdisjoint(node.outputs)

    def may_overflow(node: Node) -> bool:
        """Return True if an int32 overflow may first occur at `node`. Shapes are assumed to fit."""
        result = node.output
        if result.dtype != INT64 or result.elements is not None or ranges[result].magnitude <= INT32_MAX + 1:
            return False
        return all(x.dtype != INT64 or ranges[x].fits_int32 for x in get_data_operands(node))

    def rounds_large_integer(node: Node) -> bool:
        is_exact = node.op in _EXACT_INTEGER_OPS or node.subgraphs
        return not is_exact and not large_values.isdisjoint((*get_data_operands(node), *node.outputs))

    def reads_input(node: Node) -> bool:
        return node.op != "Shape" and any(x.dtype == INT64 and x in graph.inputs for x in node.operands)

    reason = f"{runtime} computes int64 as int32, without a warning"
    suggestion = "Keep these numbers below 2**31, and below 2**24 in arithmetic, or use another runtime."
    return [
        TargetConstraint(REJECTED, ANY, f"a constant is beyond int32, and {reason}", applies=has_wide_constant),
        TargetConstraint(
            REJECTED,
            ANY,
            f"it sorts or returns values from an int64 input that is no index or length, and {reason}",
            "Declare that input as int32 in the model, or use another runtime.",
            needs_64_bits,
        ),
        TargetConstraint(
            REJECTED,
            ANY,
            f"it computes on integers beyond 2**24, which {runtime} rounds to float32",
            applies=rounds_large_integer,
        ),
        TargetConstraint(NOTE, _OVERFLOWING_OPS, f"the result may pass int32, and {reason}", suggestion, may_overflow),
        TargetConstraint(NOTE, ANY, f"it reads an int64 input, and {reason}", suggestion, reads_input),
    ]


def _has_large_elements(constant: Value) -> bool:
    """A power of two is exact in float32, and the limit of a dtype stands for "no bound", so neither counts."""
    magnitudes = np.abs(np.asarray(constant.const, np.float64))
    large_magnitudes = magnitudes[(magnitudes > _MAX_EXACT_INTEGER) & (magnitudes < INT32_MAX)]
    return bool((np.frexp(large_magnitudes)[0] != 0.5).any())


def _find_large_values(graph: Graph, ranges: RangeAnalysis) -> set[Value]:
    """Return the integer tensors that the model's own constants take beyond 2**24."""
    large_values: set[Value] = set()
    for node in graph.walk():
        operands = [value for value in get_data_operands(node) if value.dtype.kind in "iu"]
        magnitudes = [ranges[value].magnitude for value in operands if value.is_constant]
        large_values.update(x for x in operands if x.is_constant and _has_large_elements(x))
        is_large_product = (
            node.op == "Mul"
            and any(magnitude >= _MIN_HASH_FACTOR for magnitude in magnitudes)
            and ranges[node.output].magnitude > _MAX_EXACT_INTEGER
            and node.output.elements is None
            and not any(ranges[value].is_index or value.get_producer("Range") for value in operands)
        )
        if is_large_product or (node.op not in ("Shape", "Size") and not large_values.isdisjoint(operands)):
            results = [value for value in node.outputs[: 1 if node.op == "TopK" else None] if value.dtype.kind in "iu"]
            large_values.update(value for value in results if ranges[value].magnitude > _MAX_EXACT_INTEGER)
    return large_values


def _find_wide_values(graph: Graph) -> set[Value]:
    """Return the int64 tensors that derive from an input whose valid values may exceed int32.

    An input fits if the model uses it as an index, a size or a length, or compares it with a Range.
    """
    wide_values: set[Value] = set()
    for graph_input in graph.inputs:
        if graph_input.dtype == INT64:
            derived_values, is_bounded = {graph_input}, False
            for node in graph.walk():
                is_bounded = is_bounded or not derived_values.isdisjoint(_list_bounded_operands(node))
                if node.op not in ("ArgMax", "ArgMin", "NonZero", "Shape", "Size") and not derived_values.isdisjoint(
                    node.operands[2:] if node.op == "Loop" else get_data_operands(node)
                ):
                    results = [*node.outputs, *(value for body in node.subgraphs for value in body.inputs[2:])]
                    derived_values.update(value for value in results if value.dtype == INT64)
            if not is_bounded:
                wide_values |= derived_values
    return wide_values


def _list_bounded_operands(node: Node) -> Iterator[Value]:
    data_operands = get_data_operands(node)
    if node.op == "Loop":
        yield from (value for value in node.inputs[:1] if value is not None)
    elif node.op == "Range" or (node.op == "Cast" and node.output.dtype.kind in "iu"):
        yield from data_operands
    elif node.op in COMPARISONS:
        for operand, other in zip(data_operands, reversed(data_operands)):
            if _is_position(other):
                yield operand
    elif node.op.startswith(("Gather", "Scatter")) or node.op in _OPS_WITH_SIZE_INPUTS:
        yield from (value for value in node.operands if value not in data_operands)


def _is_position(value: Value) -> bool:
    while node := value.get_producer("Expand", "Reshape", "Unsqueeze"):
        value = node.get_input(0)
    return value.get_producer("Range") is not None
