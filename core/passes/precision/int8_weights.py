"""Round the weight of a convolution or a matmul to int8, with one scale for each output channel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paddlemap.core.onnx_ir.graph import Node
from paddlemap.core.passes.precision.gptq import ColumnQuantizer, round_with_gptq
from paddlemap.core.passes.precision.int8_formats import QuantizationFormat
from paddlemap.core.tensors.dtypes import FLOAT32, INT8, Array

_MIN_VECTORIZED_CHANNELS = 8
_ASSUMED_DIM = 32
_MAX_WEIGHT, _MAX_PAIR_SUM = 127, 128
_MAX_BIAS_STEPS = 2**26  # leaves room in the int32 accumulator for the products, and for a narrower input range


class InputMoments(NamedTuple):
    """Of the vectors that a layer multiplies by `get_weight_matrix`, over the calibration samples."""

    means: Array  # [groups, columns]
    hessians: Sequence[Array]  # [groups, size, size] for consecutive blocks of columns; centered for a Conv


class QuantizedWeight(NamedTuple):
    values: Array
    steps: Array  # for each output channel, or a scalar
    axis: int  # of the output channels
    mean_errors: Array  # what rounding adds to each output channel on average


def is_matmul(node: Node) -> bool:
    return node.op in ("MatMul", "Gemm")


def is_quantizable(node: Node) -> bool:
    """Return True for a convolution or a matmul of an activation with a non-empty float32 weight."""
    if node.domain or node.op not in ("Conv", "ConvTranspose", "Gemm", "MatMul") or node.get_input(0).is_constant:
        return False
    weight, attrs = node.get_input(1), node.attrs
    if not all(value.is_constant for value in node.operands[1:]) or weight.dtype != FLOAT32 or 0 in weight.dims:
        return False
    if is_matmul(node):
        return weight.rank == 2 and (attrs.get("alpha", 1), attrs.get("beta", 1), attrs.get("transA", 0)) == (1, 1, 0)
    return node.op == "Conv" or attrs.get("group", 1) == 1


def is_depthwise(node: Node) -> bool:
    return node.op == "Conv" and node.get_input(1).dims[:2] == (node.attrs.get("group", 1), 1) != (1, 1)


def classify_layer(node: Node) -> str:
    """Name the kind of a quantizable layer. Whether int8 is faster mostly depends on that."""
    if node.op != "Conv":
        return "matmul" if is_matmul(node) else "transposed_conv"
    if is_depthwise(node):
        return "depthwise_conv"
    if node.get_input(1).known_size(1) < _MIN_VECTORIZED_CHANNELS:
        return "narrow_conv"
    return "pooled_conv" if set((node.output.shape or ())[2:]) == {1} else "conv"


def count_multiplications(node: Node) -> float:
    """Estimate a layer's work. Dynamic dimensions count as equal in all layers."""
    output_size = math.prod(dim if isinstance(dim, int) else _ASSUMED_DIM for dim in node.output.shape or ())
    weight = node.get_optional_input(1)
    weight_shape = [dim for dim in (weight.shape if weight is not None else None) or () if isinstance(dim, int)]
    return max(output_size * math.prod(weight_shape[-2:-1] if node.op == "MatMul" else weight_shape[1:]), 1)


def get_output_axis(node: Node) -> int:
    """Return the axis of a quantizable layer's weight that indexes its output channels."""
    return 0 if node.op == "Conv" or node.attrs.get("transB") else 1


def interleave_channel_pairs(array: Array) -> Array:
    """Flatten [..., channels, taps] so that each even column and the next are two adjacent channels of one tap."""
    *leading_shape, channel_count, tap_count = array.shape
    if channel_count % 2 == 0:
        array = array.reshape(*leading_shape, channel_count // 2, 2, tap_count).swapaxes(-1, -2)
    return array.reshape(*leading_shape, channel_count * tap_count)


def get_weight_matrix(node: Node) -> Array:
    """Return a quantizable layer's weight as [groups, output channels, columns]."""
    weight = np.moveaxis(np.asarray(node.get_input(1).const), get_output_axis(node), 0)
    group_count = node.attrs.get("group", 1)
    return interleave_channel_pairs(weight.reshape(group_count, len(weight) // group_count, weight.shape[1], -1))


def quantize_weight(
    node: Node, quantization_format: QuantizationFormat, moments: InputMoments | None = None, input_step: float = 0
) -> QuantizedWeight:
    """Round by GPTQ with `moments`, else to nearest. With `input_step`, a Conv's bias fits int32 at these steps."""
    matrix, axis, bias = get_weight_matrix(node), get_output_axis(node), node.get_optional_input(2)
    shape = [node.get_input(1).known_size(index) for index in (axis, 1 - axis, *range(2, node.get_input(1).rank))]
    # Depthwise kernels widen to 16 bits before they multiply. With an odd channel count, pairs span two taps.
    can_saturate = quantization_format.weight_range != "full" and not is_depthwise(node)
    is_pair_bounded = can_saturate and quantization_format.weight_range == "pair_bounded" and shape[1] % 2 == 0
    limit = _MAX_PAIR_SUM // 2 if can_saturate and not is_pair_bounded else _MAX_WEIGHT
    steps = np.maximum(np.abs(matrix).max(axis=2) / limit, np.float32(1e-20))
    if is_pair_bounded:
        steps = np.maximum(steps, np.abs(matrix[..., ::2] + matrix[..., 1::2]).max(axis=2) / _MAX_PAIR_SUM)
    if node.op == "Conv" and bias is not None and input_step:
        steps = np.maximum(steps, np.abs(np.asarray(bias.const)).reshape(steps.shape) / (input_step * _MAX_BIAS_STEPS))
    is_per_tensor = quantization_format.has_per_tensor_matmul and is_matmul(node)
    steps = (np.full_like(steps, steps.max()) if is_per_tensor else steps).astype(FLOAT32)
    scaled = matrix / steps[..., None]
    rounded = _round_matrix(scaled, moments, limit, is_pair_bounded)
    mean_errors = ((rounded - scaled) @ moments.means[..., None])[..., 0] * steps if moments else np.zeros_like(steps)
    values = rounded.astype(INT8)
    if shape[1] % 2 == 0:
        values = values.reshape(shape[0], shape[1] // 2, -1, 2).swapaxes(-1, -2)
    values = np.ascontiguousarray(np.moveaxis(values.reshape(shape), 0, axis))
    return QuantizedWeight(
        values, np.asarray(steps.max()) if is_per_tensor else steps.ravel(), axis, mean_errors.ravel()
    )


def _round_matrix(matrix: Array, moments: InputMoments | None, limit: int, is_pair_bounded: bool) -> Array:
    if moments is None:
        rounded = np.clip(np.rint(matrix), -limit, limit)
        if is_pair_bounded:
            rounded[..., 1::2] = _bound_pair_sum(rounded[..., ::2], rounded[..., 1::2])
        return np.asarray(rounded)
    offsets = np.cumsum([hessian.shape[-1] for hessian in moments.hessians])[:-1]
    blocks = zip(np.split(matrix, offsets, axis=2), moments.hessians)
    quantize_column = _create_column_quantizer(limit, is_pair_bounded)
    return np.concatenate([round_with_gptq(block, hessian, quantize_column) for block, hessian in blocks], axis=2)


def _create_column_quantizer(limit: int, is_pair_bounded: bool) -> ColumnQuantizer:
    previous_column = np.zeros((), FLOAT32)

    def quantize_column(index: int, values: Array) -> Array:
        nonlocal previous_column
        column = np.minimum(np.maximum(np.rint(values), -limit), limit)
        previous_column = _bound_pair_sum(previous_column, column) if is_pair_bounded and index % 2 else column
        return previous_column

    return quantize_column


def _bound_pair_sum(first: Array, second: Array) -> Array:
    return np.asarray(np.minimum(np.maximum(second, -_MAX_PAIR_SUM - first), _MAX_PAIR_SUM - first))
