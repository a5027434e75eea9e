"""Round the weight of a Conv or a MatMul to int8, with one scale for each output channel."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.tensors.dtypes import FLOAT32, INT8, Array

_MIN_VECTORIZED_CHANNELS = 8
_ASSUMED_DIM = 32
_MAX_BIAS_STEPS = 2**30  # leaves room for the products in the int32 accumulator


class QuantizedWeight(NamedTuple):
    values: Array
    steps: Array  # for each output channel
    axis: int  # of the output channels
    kernel_errors: Array  # [groups, output channels, input channels] of a group: the rounding error over the kernel

    def correct_bias(self, bias: Value | None, input_means: Array | None) -> Array:
        """Return the bias, less the mean error that rounding the weight adds to each output channel."""
        values = np.zeros(len(self.steps)) if bias is None else np.asarray(bias.const, np.float64)
        if input_means is None:
            return values
        mean_errors = self.kernel_errors @ input_means.reshape(len(self.kernel_errors), -1, 1)
        return np.asarray(values - mean_errors.reshape(-1))

    def sum_channels(self) -> Array:
        """Return the response of each output channel of a Conv to an input of ones."""
        return np.asarray(self.values.reshape(len(self.values), -1).sum(axis=1) * self.steps)


def is_quantizable(node: Node) -> bool:
    """Return True for a Conv or a MatMul of an activation with a non-empty float32 weight."""
    if node.domain or node.op not in ("Conv", "MatMul") or node.get_input(0).is_constant:
        return False
    weight = node.get_input(1)
    has_constant_weights = all(value.is_constant for value in node.operands[1:])
    return (
        has_constant_weights
        and weight.dtype == FLOAT32
        and 0 not in weight.dims
        and (node.op == "Conv" or weight.rank == 2)
    )


def is_depthwise(node: Node) -> bool:
    return node.op == "Conv" and node.get_input(1).dims[:2] == (node.attrs.get("group", 1), 1) != (1, 1)


def classify_layer(node: Node) -> str:
    """Name the kind of a quantizable layer. Whether int8 is faster mostly depends on that."""
    if node.op == "MatMul":
        return "quantize_matmul"
    if is_depthwise(node):
        return "quantize_depthwise_conv"
    if node.get_input(1).known_size(1) < _MIN_VECTORIZED_CHANNELS:
        return "quantize_narrow_conv"
    return "quantize_pooled_conv" if set((node.output.shape or ())[2:]) == {1} else "quantize_conv"


def count_multiplications(node: Node) -> float:
    """Estimate a layer's work. Dynamic dimensions count as equal in all layers."""
    output_size = math.prod(dim if isinstance(dim, int) else _ASSUMED_DIM for dim in node.output.shape or ())
    weight = node.get_optional_input(1)
    weight_shape = [dim for dim in (weight.shape if weight is not None else None) or () if isinstance(dim, int)]
    return max(output_size * math.prod(weight_shape[-2:-1] if node.op == "MatMul" else weight_shape[1:]), 1)


def quantize_weight(node: Node, limit: int, input_step: np.float32 | None = None) -> QuantizedWeight:
    """Use the range -`limit` to `limit`. With `input_step`, the steps are large enough for the bias to fit int32."""
    weight, bias, is_conv = np.asarray(node.get_input(1).const), node.get_optional_input(2), node.op == "Conv"
    rows = weight.reshape(len(weight), -1) if is_conv else weight.T
    steps = np.maximum(np.abs(rows).max(axis=1) / limit, np.float32(1e-20))
    if bias is not None and input_step is not None:
        steps = np.maximum(steps, np.abs(np.asarray(bias.const)) / (input_step * _MAX_BIAS_STEPS))
    rounded = np.round(rows / steps[:, None])
    if not is_conv:
        return QuantizedWeight(np.ascontiguousarray(rounded.astype(INT8).T), steps, 1, np.zeros((1, len(steps), 0)))
    errors = (rounded * steps[:, None] - rows).reshape(*weight.shape[:2], -1).sum(axis=2)
    kernel_errors = errors.reshape(node.attrs.get("group", 1), -1, weight.shape[1])
    return QuantizedWeight(rounded.astype(INT8).reshape(weight.shape), steps, 0, kernel_errors)
