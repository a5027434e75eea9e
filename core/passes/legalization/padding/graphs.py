"""Emit a graph again on padded tensors: its sequences become lists, and its Paddle loops are unrolled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paddlemap.core.builder.builder import Builder, get_builder
from paddlemap.core.builder.tensor_builder import Int
from paddlemap.core.errors import PaddlemapError, Unsupported
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.infrastructure.base import Pass, graph_pass
from paddlemap.core.passes.legalization.padding.operators import PAD_BOXES, RULES
from paddlemap.core.passes.legalization.padding.tensors import Padded, PaddingBuilder, trace_element
from paddlemap.core.passes.legalization.unrolling import unroll_loop
from paddlemap.core.tensors import dimensions

_SHAPE_OPS = ("ConstantOfShape", "Expand", "Range", "Slice", "TopK")  # their operands' values give the result's shape
_SELECTION_OPS = ("NonMaxSuppression", "NonZero", PAD_BOXES)
_DETECTION_WIDTH = 6


class PaddingError(PaddlemapError):
    """The graph has a data-dependent dimension that cannot be padded."""


def create_padding_pass(keeps_output_padding: bool) -> Pass:
    @graph_pass
    def pad_proposals(graph: Graph, g: Builder) -> bool:
        """Pad the region proposals of an R-CNN, and all that is computed from them, to static shapes."""
        if g.nms_form != "paddable":
            return False
        try:
            _pad_graph(graph, keeps_output_padding)
        except Unsupported as error:
            raise PaddingError(str(error)) from error
        return True

    return pad_proposals


def _pad_graph(graph: Graph, keeps_output_padding: bool) -> None:
    """Make every shape in `graph` static. Raise Unsupported if that is impossible.

    With `keeps_output_padding`, padded outputs must be detections, and their padding has the label -1. Otherwise one
    Slice removes the padding of each output.
    """
    g = get_builder(graph)
    if dynamic_inputs := [x.name for x in graph.inputs if dimensions.get_static_shape(x.shape) is None]:
        raise Unsupported(f"the shapes of {', '.join(dynamic_inputs)} are dynamic; fix them with --input-shape")
    g.clear_cache()
    padder, outputs = _GraphPadder(g), []
    with g.enter_subgraph() as nodes:
        for result in padder.emit_graph(graph, [Padded(x, {}) for x in graph.inputs]):
            if isinstance(result, list):
                raise Unsupported("an output is a sequence")
            value, lengths = result
            if not (lengths and keeps_output_padding):
                outputs.append(g.slice(value, list(lengths), [0] * len(lengths), list(lengths.values())))
            elif lengths.keys() == {0} and value.dims[1:] == (_DETECTION_WIDTH,):
                outputs.append(padder.fill_padding(result, [0], g.const([-1, 0, 0, 0, 0, 0], value.dtype)))
            else:
                raise Unsupported("an output that is not detections has a dimension that depends on the data")
    graph.nodes, graph.outputs = nodes, outputs
    graph.prune()


class _GraphPadder(PaddingBuilder):
    def __init__(self, g: Builder) -> None:
        super().__init__(g)
        self._results: dict[Value, Any] = {}  # a Padded, or a list of them for a sequence
        self._is_speculative = False  # in a branch that the original graph may not run

    def emit_graph(self, graph: Graph, arguments: Sequence[Any]) -> list[Any]:
        self._results.update(zip(graph.inputs, arguments, strict=True))
        for node in graph.nodes:
            self.g.layer = node.layer
            results = self._emit_node(node, [None if x is None else self._get_result(x) for x in node.inputs])
            for value, result in zip(node.outputs, results, strict=True):
                self._results[value] = result
                if isinstance(result, Padded):
                    if dimensions.get_static_shape(result.value.shape) is None:
                        raise Unsupported(f"the shape of the result of {node} has no upper bound")
                    if result.value.node is not None and not (result.lengths or result.value.name):
                        result.value.name = value.name
        return [self._get_result(value) for value in graph.outputs]

    def _get_result(self, value: Value) -> Any:
        return self._results[value] if value in self._results else Padded(value, {})

    def _emit_node(self, node: Node, operands: list[Any]) -> list[Any]:
        if node.domain:
            raise Unsupported(f"{node.op} is not a standard operator")
        if node.op in ("If", "Loop"):
            return self._emit_if(node, operands[0].value) if node.op == "If" else self._emit_loop(node, operands)
        if "Sequence" in node.op.removeprefix("ReverseSequence"):
            return [self._emit_sequence_node(node, *operands)]
        present = [x for x in operands if x is not None]
        shape_operands = present[node.op not in ("ConstantOfShape", "Range") :] if node.op in _SHAPE_OPS else []
        if (
            any(x.lengths for x in present)
            or not all(x.value.is_constant for x in shape_operands)
            or node.op in _SELECTION_OPS
            or (self._is_speculative and node.op in ("Div", "Gather", "TopK"))
        ):
            if node.op not in RULES:
                raise Unsupported(f"{node.op} cannot compute on padded tensors")
            results = RULES[node.op](self, node, *operands)
            return results if isinstance(results, list) else [results]
        if self._is_speculative and node.op.startswith(("Gather", "Mod", "Scatter")):
            raise Unsupported(f"{node.op} could fail in a branch that is not taken")
        values = [None if x is None else x.value for x in operands]
        return [Padded(y, {}) for y in self.g.emit(node.op, values, node.attrs, len(node.outputs))]

    def _emit_sequence_node(self, node: Node, *operands: Any) -> Any:
        if node.op in ("SequenceConstruct", "SequenceEmpty"):
            return list(operands)
        items, index = operands[0], operands[-1].value.scalar if len(operands) > 1 else None
        if node.op == "SequenceLength":
            return Padded(self.g.const(len(items)), {})
        if node.op == "SequenceInsert" and len(operands) == 2:
            return [*items, operands[1]]
        if node.op == "SequenceAt" and index is not None and -len(items) <= index < len(items):
            return items[index]
        if node.op == "ConcatFromSequence" and items and not node.attrs.get("new_axis"):
            return RULES["Concat"](self, node, *items)
        raise Unsupported(f"{node} cannot be resolved at export")

    def _emit_if(self, node: Node, condition: Value) -> list[Any]:
        branches = node.attrs["then_branch"], node.attrs["else_branch"]
        if condition.scalar is not None:
            return self.emit_graph(branches[not condition.scalar], [])
        was_speculative, self._is_speculative = self._is_speculative, True
        results = [self.emit_graph(branch, []) for branch in branches]
        self._is_speculative = was_speculative
        results[1] = [self._crop_by_condition(result, condition) for result in results[1]]
        return [self._select_result(self.g.as_scalar(condition), *pair) for pair in zip(*results)]

    def _crop_by_condition(self, result: Any, condition: Value) -> Any:
        """In the else branch of `length > limit`, crop each axis of that length to `limit`."""
        node = condition.get_producer("Greater")
        if (
            isinstance(result, list)
            or node is None
            or not isinstance(limit := node.get_input(1).scalar, int)
            or limit < 1
        ):
            return result
        for axis, length in result.lengths.items():
            if trace_element(length) is trace_element(node.get_input(0)) and limit < result.value.known_size(axis):
                value = self.resize_axis(result.value, axis, limit)
                result = self.create_padded_tensor(value, {**result.lengths, axis: self.g.Min(length, limit)})
        return result

    def _select_result(self, condition: Value, a: Any, b: Any) -> Any:
        g = self.g
        if isinstance(a, list) and len(a) == len(b):
            return [self._select_result(condition, *pair) for pair in zip(a, b)]
        if isinstance(a, list) or a.value.rank != b.value.rank:
            raise Unsupported("the branches of an If give different ranks, or sequences of different lengths")
        values, sizes = [a.value, b.value], dict[int, Int]()
        for axis in range(a.value.rank):
            bound = max(value.known_size(axis) for value in values)
            values = [self.resize_axis(value, axis, bound) for value in values]
            first, second = (g.cast(x.get_size(axis), "int64") for x in (a, b))
            sizes[axis] = first if first is second else g.Where(condition, first, second)
        return self.create_padded_tensor(values[0] if values[0] is values[1] else g.Where(condition, *values), sizes)

    def _emit_loop(self, node: Node, operands: list[Any]) -> list[Any]:
        g, (count, condition, *initial_values) = self.g, operands

        def emit_body(iteration: Value, carried: list[Any]) -> list[Any]:
            return self.emit_graph(node.subgraphs[0], [Padded(iteration, {}), Padded(g.const(True), {}), *carried])

        def get_static_values(results: list[Any]) -> list[Value]:
            if any(isinstance(result, list) or result.lengths for result in results):
                raise Unsupported("a Loop carries a tensor whose shape depends on the data")
            return [result.value for result in results]

        def emit_static_body(iteration: Value, *carried: Value) -> list[Value | None]:
            next_condition, *results = get_static_values(emit_body(iteration, [Padded(x, {}) for x in carried]))
            return [None if next_condition.scalar else next_condition, *results]

        if count is None:
            return unroll_loop(g, node, operands, emit_body, lambda result: result.value.scalar)
        is_running = None if condition is None or condition.value.scalar else condition.value
        results = g.Loop(emit_static_body, get_static_values(initial_values), condition=is_running, count=count.value)
        return [Padded(y, {}) for y in results]
