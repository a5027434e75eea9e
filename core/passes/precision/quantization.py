"""Convert selected layers to int8, with QuantizeLinear and DequantizeLinear nodes around them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.ops.inference import Type
from paddlemap.core.passes.precision.int8_weights import QuantizedWeight, is_depthwise, is_quantizable, quantize_weight
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dtypes import FLOAT32, INT8, INT32, UINT8, Array

# These copy or select elements, so their output keeps their input's scale and they run on the 8-bit values.
_SCALE_PRESERVING_OPS = frozenset({"Flatten", "MaxPool", "Reshape", "Split", "Transpose"})
# Runtimes have 8-bit kernels for these, if every operand is quantized.
_REQUANTIZING_OPS = frozenset({"Add", "Concat", "Mul", "Sigmoid", "LeakyRelu", "HardSwish", "GlobalAveragePool"})
_CLAMPING_OPS = ("Relu", "Clip")


class Statistics(NamedTuple):
    """What calibration measured for one tensor."""

    low: float
    high: float
    channel_means: Array | None  # of a layer's input, along the axis that its weight contracts


class QuantizationFormat(NamedTuple):
    is_symmetric: bool  # int8 activations with a zero point of 0, instead of uint8
    weight_limit: int  # the largest magnitude of a quantized weight


# Without VNNI, x86 adds pairs of uint8 * int8 products in 16 bits, which only weights up to 64 cannot saturate.
CPU_FORMAT = QuantizationFormat(is_symmetric=False, weight_limit=64)
ACCELERATOR_FORMAT = QuantizationFormat(is_symmetric=True, weight_limit=127)


class _Scale(NamedTuple):
    step: np.float32
    zero_point: Array


def quantize_statically(
    graph: Graph,
    g: Builder,
    statistics: Mapping[Value, Statistics],
    is_selected: Callable[[Node], bool],
    quantization_format: QuantizationFormat,
) -> None:
    """Convert the quantizable layers that `is_selected` accepts and whose operand and result have `statistics`."""
    layers = [
        node
        for node in graph.nodes
        if is_quantizable(node) and node.get_input(0) in statistics and node.output in statistics and is_selected(node)
    ]
    _StaticQuantizer(graph, g, statistics, set(layers), quantization_format).convert_graph()


class _StaticQuantizer:
    def __init__(
        self,
        graph: Graph,
        g: Builder,
        statistics: Mapping[Value, Statistics],
        layers: set[Node],
        quantization_format: QuantizationFormat,
    ) -> None:
        self.graph, self.g, self.statistics = graph, g, statistics
        self.layers, self.format = layers, quantization_format
        self.consumers: dict[Value | None, list[Node | None]] = defaultdict(list)  # None: a graph output or a subgraph
        for node in graph.nodes:
            for value in node.inputs:
                self.consumers[value].append(node)
            for subgraph in node.subgraphs:
                for value in (*subgraph.outputs, *(value for inner in subgraph.walk() for value in inner.inputs)):
                    self.consumers[value].append(None)
        for value in graph.outputs:
            self.consumers[value].append(None)
        self.int8_bound_values = self._find_int8_bound_values()
        self.dequantized: dict[Value | None, Value] = {}  # by the float value
        self.scales: dict[Value, _Scale] = {}  # by the float value
        self.int8_results: set[Value | None] = (
            set()
        )  # an 8-bit kernel computes these, so all consumers get them rounded
        self.shift_remainders: dict[Value, float] = {}
        self.pending_outputs: dict[Value, _Scale | None] = {}

    def _find_int8_bound_values(self) -> set[Value]:
        """Return the values that reach an int8 layer through operators that can run on 8-bit values."""
        values: set[Value] = set()
        for node in reversed(self.graph.nodes):
            if node in self.layers:
                values.add(node.get_input(0))
            elif self._has_int8_kernel(node) and not values.isdisjoint(node.outputs):
                values.update(node.operands)
        return values

    def _has_int8_kernel(self, node: Node) -> bool:
        return not node.domain and (node.op in _SCALE_PRESERVING_OPS | _REQUANTIZING_OPS or node.op in _CLAMPING_OPS)

    def convert_graph(self) -> None:
        with self.g.enter_subgraph() as nodes:
            for node in self.graph.nodes:
                self.g.layer = node.layer
                self._convert_node(node)
                for value in node.outputs:
                    if value in self.pending_outputs:
                        self._quantize_value(value, self.pending_outputs.pop(value))
                        self.int8_results.add(value)
        self.graph.nodes = nodes
        self.graph.outputs = [self._get_operand(value) for value in self.graph.outputs]
        self.graph.prune()

    def _get_operand(self, value: Value) -> Value:
        return self.dequantized[value] if value in self.int8_results else value

    def _convert_node(self, node: Node) -> None:
        original_inputs = list(node.inputs)
        if node in self.layers:
            self._convert_layer(node)
            self.g.nodes.append(node)
            return
        if self._fold_shift(node):
            return
        if node.op == "Add" and self._would_fuse_into_gemm(node):
            node.op = "Sum"
        node.inputs = [None if value is None else self._get_operand(value) for value in node.inputs]
        for subgraph in node.subgraphs:
            self._update_captured_values(subgraph)
        data_inputs = original_inputs[:1] if node.op in _SCALE_PRESERVING_OPS else original_inputs
        runs_in_int8 = (
            self._has_int8_kernel(node)
            and node.op not in _CLAMPING_OPS
            and self.int8_results.issuperset(data_inputs)
            and not self.int8_bound_values.isdisjoint(node.outputs)
            and all(value in self.statistics for value in node.outputs)
        )
        if runs_in_int8 and node.op == "HardSwish" and not self.format.is_symmetric:
            self._decompose_hard_swish(node)
        self.g.nodes.append(node)
        if runs_in_int8 and node.op in _SCALE_PRESERVING_OPS:
            assert original_inputs[0] is not None
            self.pending_outputs |= dict.fromkeys(node.outputs, self.scales[original_inputs[0]])
        elif runs_in_int8:
            self.pending_outputs[self._skip_clamp(node.output)] = None

    def _get_foldable_shift(self, value: Value) -> float | None:
        """Return c if `value` is used only as `value + c`, by one unshared int8 Conv, as before zero padding."""
        add, *others = self.consumers[value] or [None]
        if add is None or others or add.op != "Add" or add.domain or self.format.is_symmetric:
            return None
        conv, *others = self.consumers[add.output] or [None]
        is_foldable = conv in self.layers and conv and conv.op == "Conv" and not others
        return add.get_input(1).scalar if is_foldable and add.get_input(1).shape == () else None

    def _fold_shift(self, node: Node) -> bool:
        """DequantizeLinear(q, z) + c  =>  DequantizeLinear(q, z - c / step). The Conv's bias gets the remainder."""
        x = node.get_optional_input(0)
        shift = self._get_foldable_shift(x) if x is not None and x in self.int8_results else None
        if x is None or shift is None:
            return False
        (step, zero_point), dequantize = self.scales[x], self.dequantized[x].node
        shifted_zero_point = int(zero_point) - round(shift / float(step))
        if dequantize is None or not 0 <= shifted_zero_point <= 255:
            return False
        scale = self.scales[node.output] = _Scale(step, np.array(shifted_zero_point, UINT8))
        inputs = [dequantize.get_input(0), *scale]
        self.dequantized[node.output] = self._append("DequantizeLinear", inputs, FLOAT32, x.shape)
        self.shift_remainders[node.output] = shift - (int(zero_point) - shifted_zero_point) * float(step)
        return True

    def _would_fuse_into_gemm(self, add: Node) -> bool:
        """ONNX Runtime makes a float Gemm of such a MatMul and Add before it looks for integer kernels."""
        matmul = next((value.node for value in add.operands if value.node in self.layers), None)
        shape = matmul.get_input(0).shape if matmul and matmul.op == "MatMul" and not add.domain else None
        return shape is not None and (len(shape) == 2 or dimensions.get_static_shape(shape) is not None)

    def _update_captured_values(self, subgraph: Graph) -> None:
        subgraph.outputs = [self._get_operand(value) for value in subgraph.outputs]
        for node in subgraph.nodes:
            node.inputs = [None if value is None else self._get_operand(value) for value in node.inputs]
            for inner_graph in node.subgraphs:
                self._update_captured_values(inner_graph)

    def _decompose_hard_swish(self, node: Node) -> None:
        """HardSwish(x)  =>  x * Clip(x + 3, 0, 6) / 6. The gate's QuantizeLinear clips, and its scale divides."""
        x, zero = node.get_input(0), np.zeros((), UINT8)
        three = self._append("DequantizeLinear", [np.full((), 3, UINT8), np.float32(1), zero], FLOAT32, ())
        gate = self._append("QuantizeLinear", [x + three, np.float32(6 / 255), zero], UINT8, x.shape)
        node.op = "Mul"
        node.inputs = [x, self._append("DequantizeLinear", [gate, np.float32(1 / 255), zero], FLOAT32, x.shape)]

    def _skip_clamp(self, value: Value) -> Value:
        """Return the output of a Relu or Clip that alone consumes `value`. Runtimes fuse it into the QuantizeLinear."""
        consumer, *others = self.consumers[value] or [None]
        is_clamp = consumer is not None and not others and not consumer.domain and consumer.op in _CLAMPING_OPS
        return consumer.output if consumer and is_clamp and consumer.output in self.statistics else value

    def _convert_layer(self, node: Node) -> None:
        x, bias = node.get_input(0), node.get_optional_input(2)
        if x not in self.dequantized:
            self._quantize_value(x, None)
        input_step, is_conv = self.scales[x].step, node.op == "Conv"
        # Depthwise kernels widen to 16 bits before they multiply.
        weight = quantize_weight(node, 127 if is_depthwise(node) else self.format.weight_limit, input_step)
        node.inputs = [self.dequantized[x], self._dequantize_weight(weight, node.get_input(1).name)]
        if is_conv:
            bias_values = weight.correct_bias(bias, self.statistics[x].channel_means)
            bias_values += self.shift_remainders.get(x, 0) * weight.sum_channels()
            bias_steps = weight.steps * input_step
            if self.format.is_symmetric:  # accelerators' compilers quantize the bias themselves
                node.inputs.append(self.g.const(bias_values, FLOAT32))
            else:
                inputs = [np.round(bias_values / bias_steps).astype(INT32), bias_steps]
                node.inputs.append(self._append("DequantizeLinear", inputs, FLOAT32, bias_values.shape, axis=0))
            self.pending_outputs[self._skip_clamp(node.output)] = None  # an integer MatMul can output floats

    def _dequantize_weight(self, weight: QuantizedWeight, name: str) -> Value:
        values = self.g.const(weight.values)
        values.name = name
        inputs = [values, weight.steps, np.zeros(weight.steps.shape, INT8)]
        return self._append("DequantizeLinear", inputs, FLOAT32, values.shape, axis=weight.axis)

    def _quantize_value(self, value: Value, scale: _Scale | None) -> None:
        scale = self.scales[value] = scale or self._compute_scale(value)
        quantized = self._append("QuantizeLinear", [value, *scale], scale.zero_point.dtype, value.shape)
        self.dequantized[value] = self._append("DequantizeLinear", [quantized, *scale], FLOAT32, value.shape)

    def _compute_scale(self, value: Value) -> _Scale:
        low, high, _ = self.statistics[value]
        if all(consumer is not None and consumer.op == "HardSwish" for consumer in self.consumers[value]):
            low = max(low, -3)  # it is 0 below
        shifted_zero = -(self._get_foldable_shift(value) or 0)
        low, high = min(low, 0, shifted_zero), max(high, 1e-12, shifted_zero)
        if self.format.is_symmetric:
            return _Scale(np.float32(max(-low, high) / 127), np.zeros((), INT8))
        step = (high - low) / 255
        return _Scale(np.float32(step), np.array(round(-low / step), UINT8))

    def _append(self, op: str, inputs: list[Any], dtype: np.dtype[Any], shape: Any, **attrs: Any) -> Value:
        operands = [operand if isinstance(operand, Value) else self.g.const(operand) for operand in inputs]
        return self.g.append_node(Node(op, [*operands], attrs, self.g.layer), [Type(dtype, shape)])[0]


def quantize_dynamically(
    graph: Graph, g: Builder, is_selected: Callable[[Node], bool], quantization_format: QuantizationFormat
) -> None:
    """MatMul(x, w)  =>  Cast(MatMulInteger(DynamicQuantizeLinear(x), int8 w)) * scales, in subgraphs too"""
    with g.enter_subgraph() as nodes:
        for node in graph.nodes:
            for subgraph in node.subgraphs:
                quantize_dynamically(subgraph, g, is_selected, quantization_format)
            if node.op == "MatMul" and is_quantizable(node) and is_selected(node):
                g.layer, weight = node.layer, quantize_weight(node, quantization_format.weight_limit)
                x, step, zero_point = g.DynamicQuantizeLinear(node.get_input(0))
                values = g.const(weight.values)
                values.name = node.get_input(1).name
                product = g.MatMulInteger(x, values, zero_point, np.zeros(weight.steps.shape, INT8))
                product.shape = node.output.shape
                node.op, node.inputs = "Mul", [g.cast(product, FLOAT32), step * weight.steps]
            nodes.append(node)
    graph.nodes = nodes
