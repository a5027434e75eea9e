"""Convert selected layers to int8, with QuantizeLinear and DequantizeLinear nodes around them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.ops.inference import Type
from paddlemap.core.passes.infrastructure.convolution_matching import create_named_constant
from paddlemap.core.passes.infrastructure.rewriter import Rewriter
from paddlemap.core.passes.precision.int8_formats import QuantizationFormat
from paddlemap.core.passes.precision.int8_weights import QuantizedWeight, is_matmul
from paddlemap.core.tensors.dtypes import FLOAT32, INT8, INT32, UINT8, Array

# These copy or select elements, so their output keeps their input's scale and they run on the 8-bit values.
_SCALE_PRESERVING_OPS = frozenset({"Flatten", "MaxPool", "Reshape", "Split", "Transpose"})
# Runtimes have 8-bit kernels for these, if every operand is quantized.
_REQUANTIZING_OPS = frozenset({"Add", "Concat", "Mul", "Sigmoid", "LeakyRelu", "HardSwish", "GlobalAveragePool"})
_CLAMPING_OPS = frozenset({"Relu", "Clip"})
_MAX_BIAS = 2**30
_SCORE_LOGIT_RANGE = (-12.0, 8.0)  # a class that no sample has must still be able to reach a high score
_HARD_SWISH_KNEE = 3  # HardSwish is 0 below its negation, and the identity above it


class Statistics(NamedTuple):
    """What calibration measured for one tensor."""

    low: float
    high: float


class _Scale(NamedTuple):
    step: np.float32
    zero_point: Array


def quantize_statically(
    graph: Graph,
    g: Builder,
    statistics: Mapping[Value, Statistics],
    weights: Mapping[Node, QuantizedWeight],
    quantization_format: QuantizationFormat,
) -> None:
    """Convert the layers in `weights`, whose first input and output must have `statistics`."""
    _StaticQuantizer(graph, g, statistics, weights, quantization_format).convert_graph()


def _preserves_scale(node: Node) -> bool:
    is_nearest_resize = node.op == "Resize" and node.attrs.get("mode", "nearest") == "nearest"
    return (node.op in _SCALE_PRESERVING_OPS and (node.op != "MaxPool" or len(node.outputs) == 1)) or (
        is_nearest_resize and node.attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize"
    )


def _has_int8_kernel(node: Node) -> bool:
    return not node.domain and (_preserves_scale(node) or node.op in _REQUANTIZING_OPS | _CLAMPING_OPS)


class _StaticQuantizer:
    """The dictionaries are keyed by the values of the float graph, and `rewriter` has that graph's consumers."""

    def __init__(
        self,
        graph: Graph,
        g: Builder,
        statistics: Mapping[Value, Statistics],
        weights: Mapping[Node, QuantizedWeight],
        quantization_format: QuantizationFormat,
    ) -> None:
        self.graph, self.g, self.rewriter = graph, g, Rewriter(graph)
        self.statistics, self.weights, self.format = statistics, weights, quantization_format
        self.values_feeding_layers = self._find_values_feeding_layers()
        self.dequantized: dict[Value, Value] = {}
        self.scales: dict[Value, _Scale] = {}
        self.int8_results: set[Value] = set()  # an 8-bit kernel computes these, so all consumers get them rounded
        self.shift_remainders: dict[Value, float] = {}
        self.pending_outputs: dict[Value, _Scale | None] = {}

    def _find_values_feeding_layers(self) -> set[Value]:
        """Return the values that reach an int8 layer through operators that can run on 8-bit values."""
        values: set[Value] = set()
        for node in reversed(self.graph.nodes):
            if node in self.weights:
                values.add(node.get_input(0))
            elif _has_int8_kernel(node) and not values.isdisjoint(node.outputs):
                values.update(node.operands)
        return values

    def convert_graph(self) -> None:
        with self.g.enter_subgraph() as nodes:
            for node in self.graph.nodes:
                self.g.layer = node.layer
                if node in self.weights:
                    self._convert_layer(node)
                elif not self._fold_shift(node):
                    self._convert_operator(node)
                self.g.nodes.append(node)
                for value in node.outputs:
                    if value in self.pending_outputs:
                        self._quantize_value(value, self.pending_outputs.pop(value))
                        self.int8_results.add(value)
        self.graph.nodes = nodes
        self.graph.outputs = [self._get_operand(value) for value in self.graph.outputs]
        self.graph.prune()

    def _get_operand(self, value: Value) -> Value:
        return self.dequantized[value] if value in self.int8_results else value

    def _update_inputs(self, node: Node) -> None:
        node.inputs = [None if value is None else self._get_operand(value) for value in node.inputs]
        for subgraph in node.subgraphs:
            subgraph.outputs = [self._get_operand(value) for value in subgraph.outputs]
            for subgraph_node in subgraph.nodes:
                self._update_inputs(subgraph_node)

    def _convert_operator(self, node: Node) -> None:
        operands = node.operands
        if not self._can_run_in_int8(node):
            self._update_inputs(node)
            if node.op == "Add" and not node.domain and not self.format.quantizes_outputs:
                self._quantize_residual_input(node)
        elif _preserves_scale(node):
            self._update_inputs(node)
            self.pending_outputs |= dict.fromkeys(node.outputs, self.scales[operands[0]])
        else:
            node.inputs = [self._get_dequantized(value) for value in operands]
            if node.op == "HardSwish" and self.format.fuses_like_onnxruntime:
                self._decompose_hard_swish(node, self.scales[operands[0]])
            self.pending_outputs[self._skip_clamp(node.output)] = None

    def _can_run_in_int8(self, node: Node) -> bool:
        if (
            not _has_int8_kernel(node)
            or node.op in _CLAMPING_OPS
            or self.values_feeding_layers.isdisjoint(node.outputs)
        ):
            return False
        operands = node.operands[:1] if _preserves_scale(node) else node.operands
        float_operands = [value for value in operands if value not in self.int8_results]
        return (
            len(float_operands) < len(operands)
            and all(node.op in ("Add", "Mul") and self._is_cheap_to_quantize(value) for value in float_operands)
            and all(value in self.statistics for value in node.outputs)
        )

    def _is_cheap_to_quantize(self, value: Value) -> bool:
        """Return True for a scalar constant, or for one value per channel, such as a squeeze-and-excitation gate."""
        if value.is_constant:
            return self.format.fuses_like_onnxruntime and 0 < abs(value.scalar or 0) < math.inf
        return value in self.statistics and set((value.shape or ())[2:]) == {1}

    def _quantize_residual_input(self, add: Node) -> None:
        """TensorRT fuses Conv + Add into one int8 kernel if only the Add's other operand is quantized."""
        index = next((i for i, x in enumerate(add.operands) if x.node in self.weights and x.get_producer("Conv")), None)
        if index is not None and add.output in self.values_feeding_layers:
            residual = add.get_input(1 - index)
            add.inputs[1 - index] = self._get_dequantized(residual) if residual in self.statistics else residual

    def _get_foldable_shift(self, value: Value) -> float | None:
        """Return c if `value` is used only as `value + c`, by one unshared int8 Conv, as before zero padding."""
        add = self.rewriter.get_only_consumer(value)
        if add is None or add.op != "Add" or self.format.is_symmetric or add.get_input(1).shape != ():
            return None
        conv = self.rewriter.get_only_consumer(add.output)
        return add.get_input(1).scalar if conv and conv in self.weights and conv.op == "Conv" else None

    def _fold_shift(self, node: Node) -> bool:
        """DequantizeLinear(q, z) + c  =>  DequantizeLinear(q, z - c / step). The Conv's bias gets the remainder."""
        x = node.get_optional_input(0)
        if x is None or x not in self.int8_results or (shift := self._get_foldable_shift(x)) is None:
            return False
        (step, zero_point), dequantize = self.scales[x], self.dequantized[x].node
        shifted_zero_point = int(zero_point) - round(shift / float(step))
        if dequantize is None or not 0 <= shifted_zero_point <= 255:
            return False
        scale = self.scales[node.output] = _Scale(step, np.array(shifted_zero_point, UINT8))
        self.dequantized[node.output] = self._emit_dequantize(dequantize.get_input(0), *scale)
        self.shift_remainders[node.output] = shift - (int(zero_point) - shifted_zero_point) * float(step)
        return True

    def _decompose_hard_swish(self, node: Node, scale: _Scale) -> None:
        """HardSwish(x)  =>  x * Clip(x + 3, 0, 6) / 6, where the scale of the gate divides."""
        x, zero, knee_level = node.get_input(0), np.zeros((), UINT8), int(scale.zero_point)
        assert x.node is not None
        if math.isclose(knee_level * scale.step, _HARD_SWISH_KNEE, rel_tol=1e-6):  # the 8-bit values are x + 3
            gate, gate_step = x.node.get_input(0), 1 / (2 * knee_level)
            if 2 * knee_level < 255:
                gate = self._emit_node("Clip", [gate, zero, np.array(2 * knee_level, UINT8)], UINT8, x.shape)
        else:
            shifted, gate_step = x + self._dequantize_scalar(_HARD_SWISH_KNEE, ()), 1 / 255
            gate = self._emit_node("QuantizeLinear", [shifted, np.float32(6 / 255), zero], UINT8, x.shape)
        node.op, node.inputs = "Mul", [x, self._emit_dequantize(gate, np.float32(gate_step), zero)]

    def _skip_clamp(self, value: Value) -> Value:
        """Return the output of a Relu or Clip that alone consumes `value`. Runtimes fuse it into the QuantizeLinear."""
        consumer = self.rewriter.get_only_consumer(value)
        is_clamp = consumer is not None and consumer.op in _CLAMPING_OPS and consumer.output in self.statistics
        return consumer.output if consumer and is_clamp else value

    def _convert_layer(self, node: Node) -> None:
        x, bias, weight = node.get_input(0), node.get_optional_input(2), self.weights[node]
        values = create_named_constant(self.g, weight.values, node.get_input(1).name)
        node.inputs = [
            self._get_dequantized(x),
            self._emit_dequantize(values, weight.steps, np.zeros(weight.steps.shape, INT8), axis=weight.axis),
            *([] if bias is None else [bias]),
        ]
        if node.op == "Conv":
            node.inputs[2:] = [self._convert_bias(bias, weight, x)]
        if self.format.quantizes_outputs and not is_matmul(node):  # an integer matmul can output floats
            self.pending_outputs[self._skip_clamp(node.output)] = None

    def _convert_bias(self, bias: Value | None, weight: QuantizedWeight, x: Value) -> Value:
        weight_sums = weight.values.reshape(len(weight.values), -1).sum(axis=1) * weight.steps
        values = (0 if bias is None else np.asarray(bias.const, np.float64)) - weight.mean_errors
        values = values + self.shift_remainders.get(x, 0) * weight_sums
        if self.format.is_symmetric:  # accelerators' compilers quantize the bias themselves
            return self.g.const(values, FLOAT32)
        steps = weight.steps * self.scales[x].step
        levels = np.clip(np.round(values / steps), -_MAX_BIAS, _MAX_BIAS).astype(INT32)
        return self._emit_dequantize(self.g.const(levels), steps, axis=0)

    def _get_dequantized(self, value: Value) -> Value:
        if value.is_constant:
            return self._dequantize_scalar(value.scalar or 0, value.shape)
        if value not in self.dequantized:
            self._quantize_value(value, None)
        return self.dequantized[value]

    def _dequantize_scalar(self, scalar: float, shape: Any) -> Value:
        level = self.g.const(np.full(shape, scalar > 0, UINT8))
        return self._emit_dequantize(level, np.float32(abs(scalar)), np.array(scalar < 0, UINT8))

    def _quantize_value(self, value: Value, scale: _Scale | None) -> None:
        scale = self.scales[value] = scale or self._compute_scale(value)
        quantized = self._emit_node("QuantizeLinear", [value, *scale], scale.zero_point.dtype, value.shape)
        self.dequantized[value] = self._emit_dequantize(quantized, *scale)

    def _compute_scale(self, value: Value) -> _Scale:
        low, high = self.statistics[value]
        consumer = self.rewriter.get_only_consumer(value)
        feeds_hard_swish = consumer is not None and consumer.op == "HardSwish"
        if consumer is not None and consumer.op == "Sigmoid" and consumer.output not in self.values_feeding_layers:
            low, high = _SCORE_LOGIT_RANGE
        if consumer is not None and consumer.op == "Add":
            low = max(low, self._find_rectified_bound(consumer, value))
        shifted_zero = -(self._get_foldable_shift(value) or 0)
        low = min(max(low, -_HARD_SWISH_KNEE) if feeds_hard_swish else low, 0, shifted_zero)
        high = max(high, 1e-12, shifted_zero)
        if self.format.is_symmetric:
            return _Scale(np.float32(max(-low, high) / 127), np.zeros((), INT8))
        step = (high - low) / 255
        knee_level = math.floor(255 * _HARD_SWISH_KNEE / (high + _HARD_SWISH_KNEE))
        if feeds_hard_swish and knee_level and _HARD_SWISH_KNEE / knee_level < 1.25 * step:  # the gate is then a Clip
            return _Scale(np.float32(_HARD_SWISH_KNEE / knee_level), np.array(knee_level, UINT8))
        return _Scale(np.float32(step), np.array(round(-low / step), UINT8))

    def _find_rectified_bound(self, add: Node, value: Value) -> float:
        """Return the level below which `value` does not affect Relu(value + other), or -inf."""
        relu, other = self.rewriter.get_only_consumer(add.output), add.get_input(add.get_input(0) is value)
        return -self.statistics[other].high if relu and relu.op == "Relu" and other in self.statistics else -math.inf

    def _emit_dequantize(self, quantized: Value, *scale: Any, **attrs: Any) -> Value:
        return self._emit_node("DequantizeLinear", [quantized, *scale], FLOAT32, quantized.shape, **attrs)

    def _emit_node(self, op: str, inputs: list[Any], dtype: np.dtype[Any], shape: Any, **attrs: Any) -> Value:
        """Append the node as it is, since the builder would fold one whose inputs are constants."""
        operands = [operand if isinstance(operand, Value) else self.g.const(operand) for operand in inputs]
        return self.g.append_node(Node(op, [*operands], attrs, self.g.layer), [Type(dtype, shape)])[0]
