"""Keep indices out of int64.

    TopK -> Div -> Gather    =>    TopK -> Cast(int32) -> Div -> Gather

Each int64 tensor whose range is proven to fit gets an int32 copy. Consumers that accept int32 use the copy; the
others get it cast back, and unused nodes are pruned.
"""

from __future__ import annotations

import math

from paddlemap.core.builder.builder import Builder, get_builder
from paddlemap.core.errors import NeedsOpset
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.analysis.integer_ranges import (
    COMPARISONS,
    DTYPE_INDEPENDENT_OPS,
    INDEX_PRODUCERS,
    INT32_MAX,
    RangeAnalysis,
    get_data_input_indices,
    get_data_operands,
)
from paddlemap.core.passes.infrastructure.base import Pass, graph_pass
from paddlemap.core.passes.precision.float_indices import FLOAT32_MAX_INTEGER, compute_float_indices
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dtypes import FLOAT32, INT32, INT64, DType

_TAKE_INT32_INDICES = ("Gather", "GatherElements", "ScatterElements")


def create_index_narrowing_pass(dtype: DType, retype_outputs: bool) -> Pass:
    @graph_pass
    def narrow_indices(graph: Graph, g: Builder) -> None:
        """Compute indices, and the arithmetic on them, in the index dtype."""
        narrow_index_values(graph, dtype, retype_outputs)

    return narrow_indices


def narrow_index_values(graph: Graph, dtype: DType, retype_outputs: bool = False) -> None:
    """`dtype` is what the indices are at their source: int32 or float32. Arithmetic on them is int32 either way."""
    narrower = _IndexNarrower(graph, dtype)
    with get_builder(graph).enter_subgraph() as nodes:
        narrower.convert_graph(graph)
        graph.outputs = [narrower.convert_output(value, retype_outputs) for value in graph.outputs]
    graph.nodes = nodes
    graph.prune()


class _IndexNarrower:
    def __init__(self, graph: Graph, dtype: DType) -> None:
        self.g, self.dtype, self.ranges = get_builder(graph), dtype, RangeAnalysis(graph)
        self.int32_values: dict[Value, Value] = {}
        self.float_values: dict[Value, Value] = {}  # by int32 value, the float32 indices that it was cast from
        self.replacements: dict[Value, Value] = {}  # by value, its replacement of the same dtype
        self.g.clear_cache()
        for value in graph.inputs:
            self.g.register_dims(value)
        self.used_values = graph.prune()

    def convert_graph(self, graph: Graph) -> None:
        """Emit the graph's nodes again, with the int32 computations between them."""
        for node in graph.nodes:
            self.g.layer = node.layer
            if node.subgraphs:
                self._convert_control_flow(node)
            elif node.domain:
                self._keep_node(node)
            elif node.op in INDEX_PRODUCERS:
                self._convert_index_producer(node)
            elif not (node.op == "GatherND" and self._flatten_gather(node)):
                self._convert_node(node)

    def convert_output(self, value: Value, retype: bool) -> Value:
        found = self.ranges[value]
        int32_value = self._get_replacement(value) if value.dtype == INT32 else self.int32_values.get(value)
        if retype and found.is_index and int32_value is not None:
            if self.dtype == INT32:
                return int32_value
            if found.magnitude <= FLOAT32_MAX_INTEGER:
                return self._cast_int32_value(int32_value, FLOAT32)
        cast_node = int32_value.get_producer("Cast") if int32_value is not None and value.dtype == INT64 else None
        source = cast_node and cast_node.get_input(0).get_producer(*INDEX_PRODUCERS)
        if cast_node and source and source.outputs[-1] is cast_node.get_input(0):
            return cast_node.get_input(0)  # no reason to go through int32 and back
        return self._get_replacement(value)

    def _get_replacement(self, value: Value) -> Value:
        return self.replacements.get(value, value)

    def _get_inputs(self, node: Node) -> list[Value | None]:
        return [None if value is None else self._get_replacement(value) for value in node.inputs]

    def _get_int32_value(self, value: Value) -> Value:
        return (
            self.int32_values[value] if value in self.int32_values else self.g.cast(self._get_replacement(value), INT32)
        )

    def _cast_int32_value(self, int32_value: Value, dtype: DType) -> Value:
        return (
            self.float_values[int32_value]
            if dtype == FLOAT32 and int32_value in self.float_values
            else self.g.cast(int32_value, dtype)
        )

    def _fits_int32(self, value: Value) -> bool:
        is_tensor = value.dtype == INT64 and not value.is_sequence
        return is_tensor and (value in self.int32_values or self.ranges[value].fits_int32)

    def _keep_node(self, node: Node) -> None:
        node.inputs = self._get_inputs(node)
        self.g.nodes.append(node)

    def _replace_value(self, old: Value, new: Value) -> None:
        if new.node is not None and not new.name:
            new.name, new.shape = old.name, new.shape if old.shape is None else old.shape
        self.replacements[old] = new

    def _record_int32_value(self, value: Value, int32_value: Value) -> None:
        """Record an int32 copy. Shapes and other non-index tensors also stay int64, for the consumers that need it."""
        self.int32_values[value] = int32_value
        if int32_value.node is not None and value.shape is not None:
            int32_value.shape = value.shape
        if self.ranges[value].is_index:
            self._replace_value(value, self.g.cast(int32_value, INT64))

    def _convert_index_producer(self, node: Node) -> None:
        indices = node.outputs[-1]
        self._keep_node(node)
        if indices not in self.used_values:
            return
        if self.dtype == FLOAT32:
            float_values = compute_float_indices(self.g, node)
            int32_value = self.g.cast(float_values, INT32)
            self.float_values[int32_value] = float_values
            self._record_int32_value(indices, int32_value)
        elif self._fits_int32(indices):
            self._record_int32_value(indices, self.g.cast(indices, INT32))

    def _convert_node(self, node: Node) -> None:
        inputs = self._get_inputs(node)
        if node.op in _TAKE_INT32_INDICES and self._can_narrow_indices(node):
            inputs[1] = self._get_int32_value(node.get_input(1))
        if node.op in ("Shape", "Size") and node.get_input(0) in self.int32_values:
            inputs[0] = self.int32_values[node.get_input(0)]
        try:
            results = self._emit_in_int32(node, list(inputs)) if node.op in DTYPE_INDEPENDENT_OPS else []
        except NeedsOpset:
            results = []
        node.inputs = inputs
        self.g.nodes.append(node)
        for value, result in zip(node.outputs, results):
            if value.dtype == INT64:
                self._record_int32_value(value, result)
            else:
                self._replace_value(value, result)

    def _can_narrow_indices(self, node: Node) -> bool:
        """Runtimes recognize Gather(Shape) by its int64 constant."""
        indices = node.get_input(1)
        return indices in self.int32_values or (
            indices.is_constant and self._fits_int32(indices) and not node.get_input(0).get_producer("Shape")
        )

    def _emit_in_int32(self, node: Node, inputs: list[Value | None]) -> list[Value]:
        """Return the node's outputs computed in int32, or an empty list."""
        data, result = get_data_operands(node), node.output
        if node.op == "Cast":
            (x,) = data
            if x in self.int32_values:
                return [self._cast_int32_value(self.int32_values[x], INT32 if result.dtype == INT64 else result.dtype)]
            if self._get_replacement(x) in self.float_values and result.dtype == FLOAT32:
                return [self._cast_int32_value(self._get_replacement(x), FLOAT32)]
            is_widening = result.dtype == INT64 and (
                x.dtype.kind in "ib" or (x.dtype.itemsize < 4 and x.dtype.kind == "u")
            )
            return [self._get_int32_value(x)] if is_widening and x.dtype != INT64 else []
        if not any(value in self.int32_values for value in node.operands) or not all(map(self._fits_int32, data)):
            return []
        if node.op not in COMPARISONS and not self._fits_int32(result):
            return []
        if node.op == "Sub" and self.ranges[data[1]][:2] == (0, 0) and data[0].shape == result.shape is not None:
            return [self._get_int32_value(data[0])]  # the correction of a floor division, where nothing is negative
        for index in get_data_input_indices(node):
            inputs[index] = self._get_int32_value(node.get_input(index))
        return self.g.emit(node.op, inputs, node.attrs, len(node.outputs))

    def _flatten_gather(self, node: Node) -> bool:
        """GatherND(x, [i, j])  =>  Gather(x with those axes as one, i * size + j), since GatherND takes only int64"""
        g, (x, indices), batch_dims = self.g, node.operands, node.attrs.get("batch_dims", 0)
        if (
            not (indices in self.int32_values or indices.is_constant)
            or not self._fits_int32(indices)
            or x.shape is None
        ):
            return False
        if not indices.shape or not isinstance(width := indices.shape[-1], int) or not width:
            return False
        count = dimensions.multiply_dims(x.shape[: batch_dims + width])
        if (count if isinstance(count, int) else count.factor) > INT32_MAX:
            return False
        has_int32_copy = self._fits_int32(x) and (x in self.int32_values or x.is_constant)
        data = self._get_int32_value(x) if has_int32_copy else self._get_replacement(x)
        int32_value, lengths = self._get_int32_value(indices), g.sizes(data)
        flat_index = g.const(0, INT32)
        for axis, length in enumerate(g.cast(length, INT32) for length in lengths[: batch_dims + width]):
            if axis < batch_dims:
                column = g.unsqueeze(g.arange(lengths[axis], INT32), range(1, indices.rank - 1 - axis))
            else:
                column = self._get_column(int32_value, axis - batch_dims)
                if self.ranges[indices].low < 0 and axis:  # Gather counts the leading one from the end by itself
                    column = column + g.cast(column < 0, INT32) * length
            flat_index = flat_index * length + column if axis else column
        rows = g.reshape(data, [math.prod(lengths[: batch_dims + width]), *lengths[batch_dims + width :]])
        gathered = g.Gather(rows, flat_index, axis=0)
        if has_int32_copy:
            self._record_int32_value(node.output, gathered)
        self._replace_value(node.output, g.cast(gathered, x.dtype))
        return True

    def _get_column(self, int32_value: Value, index: int) -> Value:
        last, concat = int32_value.rank - 1, int32_value.get_producer("Concat")
        if (
            concat
            and concat.attrs["axis"] == last
            and all(part.shape == (*int32_value.dims[:-1], 1) for part in concat.operands)
        ):
            return self.g.squeeze(concat.get_input(index), [last])
        return self.g.Gather(int32_value, self.g.const(index, INT32), axis=last)

    def _convert_control_flow(self, node: Node) -> None:
        """Make the indices int32 in the outputs of If and Loop, and in loop-carried values."""
        is_loop = node.op == "Loop"
        is_standard = node.op in ("If", "Loop") and not node.domain
        output_indices = [
            i for i, x in enumerate(node.outputs) if is_standard and self.ranges[x].is_index and self._fits_int32(x)
        ]
        carried_indices = [
            output_index + 2 for output_index in output_indices if is_loop and output_index + 2 < len(node.inputs)
        ]
        initial_values = {index: self._get_int32_value(node.get_input(index)) for index in carried_indices}
        for subgraph in node.subgraphs:
            with self.g.enter_subgraph() as nodes:
                for index in carried_indices:
                    self._retype_value(subgraph.inputs, index)
                self.convert_graph(subgraph)
                subgraph.outputs = [
                    self._get_int32_value(value) if index - is_loop in output_indices else self._get_replacement(value)
                    for index, value in enumerate(subgraph.outputs)
                ]
            subgraph.nodes = nodes
        self.g.layer = node.layer
        self._keep_node(node)
        node.inputs = [initial_values.get(index, value) for index, value in enumerate(node.inputs)]
        for output_index in output_indices:
            self._retype_value(node.outputs, output_index)

    def _retype_value(self, values: list[Value], index: int) -> None:
        old = values[index]
        values[index] = int32_value = Value(self.g, INT32, old.shape)
        int32_value.node = old.node
        self._record_int32_value(old, int32_value)
