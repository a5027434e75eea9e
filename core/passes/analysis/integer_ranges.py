"""Interval analysis of integer tensors, which also tracks the tensors that derive from indices."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.tensors import dimensions, dtypes

INT32_MAX = 2**31 - 1  # also the assumed upper bound of a dynamic dimension
INDEX_PRODUCERS = {"TopK": -1, "ArgMax": 0, "ArgMin": 0}  # with the default axis; the last output holds the indices
COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
# These copy elements of their data inputs.
DATA_MOVEMENT_OPS = frozenset(
    {"Compress", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape"}
    | {"ScatterElements", "ScatterND", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"}
)
_OPS_WITH_ONLY_DATA_INPUTS = COMPARISONS | {
    "Add",
    "Clip",
    "Concat",
    "Div",
    "Max",
    "Min",
    "Mod",
    "Mul",
    "Pow",
    "Range",
    "Sub",
}
_DATA_INPUT_INDICES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("ConstantOfShape", "Loop"), ()),
    **dict.fromkeys(("Pad", "ScatterElements", "ScatterND"), (0, 2)),
    "Where": (1, 2),
}
_MAX_LOOP_PASSES, _MAX_LOOP_DEPTH = 4, 2  # beyond these, a loop-carried value is unbounded


class Range(NamedTuple):
    low: int
    high: int
    is_index: bool = False

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    @property
    def fits_int32(self) -> bool:
        """Excludes -2**31, which cannot be negated or divided by -1."""
        return self.magnitude <= INT32_MAX


_UNBOUNDED = Range(-(2**63), 2**64)


def get_data_input_indices(node: Node) -> Iterable[int]:
    """Return the indices of the data inputs, as opposed to shapes, axes and indices."""
    count = len(node.inputs)
    indices = range(count) if node.op in _OPS_WITH_ONLY_DATA_INPUTS else _DATA_INPUT_INDICES.get(node.op, (0,))
    return [index for index in indices if node.get_optional_input(index) is not None]


def get_data_operands(node: Node) -> list[Value]:
    return [node.get_input(index) for index in get_data_input_indices(node)]


def merge_ranges(*ranges: Range) -> Range:
    return Range(min(r.low for r in ranges), max(r.high for r in ranges), any(r.is_index for r in ranges))


class RangeAnalysis:
    """`ranges[value]` holds for every input of the model."""

    def __init__(self, graph: Graph) -> None:
        self._ranges: dict[Value, Range] = {}
        self._analyze_graph(graph, 0)

    def __getitem__(self, value: Value) -> Range:
        if value in self._ranges:
            return self._ranges[value]
        if not value.is_constant or value.dtype.kind not in "iub":
            return _get_dtype_range(value)
        array = np.asarray(value.const)
        value_range = self._ranges[value] = Range(int(array.min()), int(array.max())) if array.size else Range(0, 0)
        return value_range

    def _analyze_graph(self, graph: Graph, depth: int) -> None:
        for node in graph.nodes:
            if node.op == "Loop" and not node.domain:
                self._analyze_loop(node, depth)
                continue
            for subgraph in node.subgraphs:
                self._analyze_graph(subgraph, depth)
            if node.domain:
                continue
            if node.op == "If":
                for value, *branch_outputs in zip(node.outputs, *(branch.outputs for branch in node.subgraphs)):
                    self._record_range(value, merge_ranges(*(self[branch_output] for branch_output in branch_outputs)))
            elif node.op in INDEX_PRODUCERS:
                x = node.get_input(0)
                size = x.shape[node.attrs.get("axis", INDEX_PRODUCERS[node.op])] if x.shape else None
                self._record_range(node.outputs[-1], Range(0, max(_get_upper_bound(size) - 1, 0), True))
            elif node.output.dtype.kind in "iub":
                value_range = self._infer_node_range(node)
                for value in node.outputs:
                    self._record_range(value, value_range)

    def _record_range(self, value: Value, value_range: Range) -> None:
        """Record a range. A result that may overflow its dtype wraps around, so it gets the dtype's whole range."""
        dtype_range = _get_dtype_range(value)
        is_inside = dtype_range.low <= value_range.low and value_range.high <= dtype_range.high
        self._ranges[value] = value_range if is_inside else dtype_range._replace(is_index=value_range.is_index)

    def _analyze_loop(self, node: Node, depth: int) -> None:
        (body,) = node.subgraphs
        carried = [self[value] for value in node.inputs[2:] if value is not None]
        if (trip_count := node.get_optional_input(0)) is not None:
            self._record_range(body.inputs[0], Range(0, max(self[trip_count].high, 0)))
        for pass_index in range(_MAX_LOOP_PASSES + 1):
            is_last_pass = pass_index == _MAX_LOOP_PASSES or depth >= _MAX_LOOP_DEPTH
            for value, value_range in zip(body.inputs[2:], carried):
                self._record_range(value, _UNBOUNDED if is_last_pass else value_range)
            self._analyze_graph(body, depth + 1)
            input_ranges = [self[value] for value in body.inputs[2:]]
            widened_ranges = [
                merge_ranges(value_range, self[value]) for value_range, value in zip(input_ranges, body.outputs[1:])
            ]
            if is_last_pass or widened_ranges == input_ranges:
                break
            carried = [
                new if pass_index < 2 or new == old else _UNBOUNDED for old, new in zip(input_ranges, widened_ranges)
            ]
        for value, inner_value in zip(node.outputs, (*body.inputs[2:], *body.outputs[1 + len(carried) :])):
            self._record_range(value, self[inner_value])

    def _infer_node_range(self, node: Node) -> Range:
        op, result = node.op, node.output
        if op in ("Shape", "NonZero"):
            return Range(0, max(map(_get_upper_bound, node.get_input(0).shape or [None])))
        if op == "NonMaxSuppression":
            return Range(0, max(map(_get_upper_bound, node.get_input(1).shape or [None])))
        if op == "ConstantOfShape" and isinstance(fill_value := node.attrs.get("value"), np.ndarray):
            return Range(int(fill_value.item()), int(fill_value.item()))
        if (op not in _RULES and op not in DATA_MOVEMENT_OPS) or any(
            x.dtype.kind not in "iub" for x in get_data_operands(node)
        ):
            return _UNBOUNDED
        data = [self[value] for value in get_data_operands(node)]
        if result.dtype == dtypes.BOOL:
            return Range(0, 0) if op == "Less" and data[0].low >= data[1].high else _UNBOUNDED
        if node.attrs.get("reduction", "none") != "none":
            return _UNBOUNDED
        if op == "Sub" and (divisor := _match_remainder_divisor(node)) is not None:
            value_range = _infer_fmod_range(data[0], self[divisor])
        else:
            value_range = merge_ranges(*data) if op in DATA_MOVEMENT_OPS else _RULES[op](node, *data)
        return Range(
            value_range.low,
            value_range.high,
            _is_marked_as_index(node) or any(operand_range.is_index for operand_range in data),
        )


def _get_dtype_range(value: Value) -> Range:
    if value.dtype == dtypes.BOOL:
        return Range(0, 1)
    if not dtypes.is_integer(value.dtype):
        return _UNBOUNDED
    bits = 8 * value.dtype.itemsize
    return Range(0, 2**bits - 1) if value.dtype.kind == "u" else Range(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _get_upper_bound(size: dimensions.Dim | None) -> int:
    return size if isinstance(size, int) else INT32_MAX


def _is_marked_as_index(node: Node) -> bool:
    """`Builder.as_index` marks other indices than those of the SOURCES by a Cast to int32 and back."""
    inner_value = (
        node.get_input(0).get_producer("Cast") if node.op == "Cast" and node.output.dtype == dtypes.INT64 else None
    )
    return inner_value is not None and (inner_value.get_input(0).dtype, inner_value.output.dtype) == (
        dtypes.INT64,
        dtypes.INT32,
    )


def _match_remainder_divisor(node: Node) -> Value | None:
    """Return b if the node computes a - a / b * b."""
    product = node.get_input(1).get_producer("Mul")
    quotient = product and product.get_input(0).get_producer("Div")
    if product and quotient and quotient.inputs == [node.get_input(0), product.get_input(1)]:
        return product.get_input(1)
    return None


def _enclose_values(array: Iterable[int]) -> Range:
    sorted_values = sorted(array)
    return Range(sorted_values[0], sorted_values[-1])


def _infer_product_range(node: Node, a: Range, b: Range) -> Range:
    return _enclose_values(x * y for x in a[:2] for y in b[:2])


def _infer_quotient_range(node: Node, a: Range, b: Range) -> Range:
    if b.low <= 0:
        return Range(0, a.high) if min(a.low, b.low) >= 0 else Range(-a.magnitude, a.magnitude)
    return _enclose_values(x // y if x >= 0 else -(-x // y) for x in a[:2] for y in b[:2])


def _infer_fmod_range(a: Range, b: Range) -> Range:
    limit = max(b.magnitude - 1, 0)
    return Range(max(min(a.low, 0), -limit), min(max(a.high, 0), limit))


def _infer_mod_range(node: Node, a: Range, b: Range) -> Range:
    if node.attrs.get("fmod") or min(a.low, b.low) >= 0:
        return _infer_fmod_range(a, b)
    return Range(min(b.low + 1, 0), max(b.high - 1, 0))


def _infer_sum_range(node: Node, x: Range) -> Range:
    shape = node.get_input(0).shape
    count = None if shape is None else dimensions.multiply_dims(shape)
    return _infer_product_range(node, x, Range(0, count)) if isinstance(count, int) else _UNBOUNDED


def _infer_extremum_range(node: Node, x: Range) -> Range:
    """The maximum or minimum of an empty tensor is a bound of the dtype."""
    shape = node.get_input(0).shape
    return _UNBOUNDED if shape is None or any(map(dimensions.is_possibly_zero, shape)) else x


def _infer_max_range(node: Node, *ranges: Range) -> Range:
    return Range(
        max(operand_range.low for operand_range in ranges), max(operand_range.high for operand_range in ranges)
    )


def _infer_min_range(node: Node, *ranges: Range) -> Range:
    return Range(
        min(operand_range.low for operand_range in ranges), min(operand_range.high for operand_range in ranges)
    )


def _infer_clip_range(node: Node, x: Range, *bounds: Range) -> Range:
    x = x if node.get_optional_input(1) is None else _infer_max_range(node, x, bounds[0])
    return x if node.get_optional_input(2) is None else _infer_min_range(node, x, bounds[-1])


_RULES: dict[str, Callable[..., Range]] = {
    "Abs": lambda node, x: Range(0, x.magnitude),
    "Add": lambda node, a, b: Range(a.low + b.low, a.high + b.high),
    "Cast": lambda node, x: x,
    "Clip": _infer_clip_range,
    "CumSum": _infer_sum_range,
    "Div": _infer_quotient_range,
    "Less": lambda node, a, b: Range(0, 1),
    "Max": _infer_max_range,
    "Min": _infer_min_range,
    "Mod": _infer_mod_range,
    "Mul": _infer_product_range,
    "Neg": lambda node, x: Range(-x.high, -x.low),
    "Pad": lambda node, *data: merge_ranges(*data, Range(0, 0)),
    "Range": lambda node, start, limit, delta: merge_ranges(start, limit),
    "ReduceMax": _infer_extremum_range,
    "ReduceMin": _infer_extremum_range,
    "ReduceSum": _infer_sum_range,
    "Relu": lambda node, x: _infer_max_range(node, x, Range(0, 0)),
    "Sign": lambda node, x: Range(-int(x.low < 0), int(x.high > 0)),
    "Sub": lambda node, a, b: Range(a.low - b.high, a.high - b.low),
}
DTYPE_INDEPENDENT_OPS = (
    DATA_MOVEMENT_OPS | COMPARISONS | _RULES.keys()
)  # their results do not depend on the dtype, barring overflow
