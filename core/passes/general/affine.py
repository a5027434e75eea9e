"""Fold per-tensor and per-channel scales and shifts into adjacent convolutions."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from paddlemap.core.builder.builder import get_builder
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.infrastructure.convolution_matching import (
    FOLDABLE_DTYPES,
    Convolution,
    create_lazy_tensor,
    create_named_constant,
    match_convolution,
)
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors.dtypes import Array

AFFINE_OPS = ("Mul", "Add", "Sub", "Div", "BatchNormalization")
_ONE, _ZERO = np.ones(1), np.zeros(1)
_MAX_FACTOR = 1e15  # folded into a weight, a larger one could overflow where the two steps did not
_MAX_SHIFT = 100  # a larger shift centers data far from 0, and reordering it causes catastrophic cancellation
_MAX_CONSUMERS = 16  # with more convolutions to share it, the affine node costs little and matching is quadratic


class Affine(NamedTuple):
    """`x * scale + shift`, per tensor or per channel (axis 1), computed by `node_count` nodes."""

    x: Value
    scale: Array
    shift: Array
    node_count: int


def _get_affine_input(node: Node | None) -> Value | None:
    """Return the non-constant input of a node that only scales or shifts."""
    if node is None or node.domain or node.op not in AFFINE_OPS or node.output.dtype not in FOLDABLE_DTYPES:
        return None
    x, *constants = node.operands
    if node.op == "BatchNormalization":
        is_training = node.attrs.get("training_mode") or len(node.outputs) > 1 or not node.attrs.get("spatial", 1)
        return x if not is_training and x.shape and len(x.shape) > 1 and all(c.is_constant for c in constants) else None
    (constant,) = constants
    if x.is_constant and node.op != "Div":
        x, constant = constant, x
    if constant.data is None or x.is_constant or x.shape is None or len(constant.data.shape) > len(x.shape):
        return None
    if constant.data.size == 1:
        return None if node.op != "Add" and _is_gelu_product(x) else x
    channel_axis = len(constant.data.shape) - len(x.shape) + 1
    is_per_channel = channel_axis >= 0 and len(x.shape) > 1 and constant.data.shape[channel_axis] == constant.data.size
    return x if is_per_channel and x.shape[1] == constant.data.size else None


def _is_gelu_product(x: Value) -> bool:
    """x * (1 + Erf(...)) keeps its factor of 1/2, without which runtimes do not recognize GELU."""
    if not (product := x.get_producer("Mul")):
        return False
    additions = (factor.get_producer("Add") for factor in product.operands)
    return any(term.get_producer("Erf", "Tanh") for add in additions if add for term in add.operands)


def _get_scale_and_shift(node: Node, x: Value) -> tuple[Array, Array]:
    constants = [np.asarray(value.const, np.float64).reshape(-1) for value in node.operands if value is not x]
    if node.op == "BatchNormalization":
        gamma, bias, mean, variance = constants
        scale = gamma / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        return scale, bias - mean * scale
    (constant,) = constants
    if node.op == "Sub":
        return (_ONE, -constant) if node.inputs[0] is x else (-_ONE, constant)
    return (_ONE, constant) if node.op == "Add" else (constant if node.op == "Mul" else 1 / constant, _ZERO)


def match_affine_chain(rewriter: Rewriter, result: Value) -> Affine | None:
    """Match the longest chain of affine nodes that ends in `result` and has only single-use intermediate values."""
    value, scale, shift, node_count = result, _ONE, _ZERO, 0
    with np.errstate(all="ignore"):
        while (
            (node_count == 0 or rewriter.is_single_use(value))
            and value.node
            and (x := _get_affine_input(value.node)) is not None
        ):
            inner_scale, inner_shift = _get_scale_and_shift(value.node, x)
            value, scale, shift, node_count = x, inner_scale * scale, inner_shift * scale + shift, node_count + 1
    if node_count and np.abs(scale).max() < _MAX_FACTOR and np.abs(shift).max() < _MAX_FACTOR:
        return Affine(value, scale, shift, node_count)
    return None


def is_chain_end(rewriter: Rewriter, node: Node) -> bool:
    consumer = rewriter.get_only_consumer(node.output)
    return _get_affine_input(node) is not None and (
        consumer is None or _get_affine_input(consumer) is None or consumer.output in rewriter.rounding_sensitive
    )


def create_per_channel_constant(array: Array, x: Value) -> Value:
    shape = () if array.size == 1 else (-1, *(1,) * (x.rank - 2))
    return get_builder(x).const(array.reshape(shape), x.dtype)


def _scale_weight(conv: Convolution, scale: Array, scales_inputs: bool) -> Value:
    if (scale == 1).all():
        return conv.weight
    is_leading_axis = scales_inputs == (conv.node.op == "ConvTranspose")
    factors = scale.astype(conv.weight.dtype)
    if scale.size > 1:
        factors = factors.reshape((conv.group, -1, 1, 1) if is_leading_axis else (conv.group, 1, -1, 1))
    grouped_shape = (conv.group, conv.shape[0] // conv.group, conv.shape[1], -1)
    return create_lazy_tensor(lambda weight: weight.reshape(grouped_shape) * factors, conv.shape, conv.weight)


def _create_bias(conv: Convolution, array: Array) -> Value:
    name = f"{conv.weight.name}.bias" if conv.bias is None else conv.bias.name
    return create_named_constant(get_builder(conv.x), array.astype(conv.weight.dtype), name)


@rewrite_rule(*AFFINE_OPS, reassociates=True)
def fold_affine_after_conv(rewriter: Rewriter, node: Node) -> Value | None:
    """Conv(x, w, b) * s + t  =>  Conv(x, w * s, b * s + t)"""
    if not is_chain_end(rewriter, node):
        return None
    source = node.output
    while (
        source.node
        and (source is node.output or rewriter.is_single_use(source))
        and (x := _get_affine_input(source.node)) is not None
    ):
        source = x
    conv = match_convolution(source.node) if rewriter.is_single_use(source) else None
    affine = conv and match_affine_chain(rewriter, node.output)
    if not conv or not affine or not (rewriter.is_single_use(conv.weight) or (affine.scale == 1).all()):
        return None
    bias = _create_bias(conv, conv.load_bias() * affine.scale + affine.shift)
    return conv.emit(conv.x, _scale_weight(conv, affine.scale, scales_inputs=False), bias)


@rewrite_rule("Conv", reassociates=True)
def fold_affine_before_conv(rewriter: Rewriter, node: Node) -> Value | None:
    """Conv(x * s + t, w, b)  =>  Conv(x, w * s, b + w . t)

    Padding adds zeros, not shifted zeros, so a padded convolution takes the scale and leaves x + t / s.
    """
    conv = match_convolution(node) if _get_affine_input(node.get_input(0).node) is not None else None
    if not conv or not rewriter.is_single_use(conv.weight) or rewriter.count_consumers(conv.x) > _MAX_CONSUMERS:
        return None
    consumers = rewriter.get_consumers(conv.x)
    if not all(isinstance(consumer, Node) and consumer.op == "Conv" for consumer in consumers):
        return None
    affine = match_affine_chain(rewriter, conv.x)
    if affine is None or np.abs(affine.shift).max() > _MAX_SHIFT:
        return None
    x, bias = affine.x, conv.bias
    if conv.is_padded and affine.shift.any():
        if (affine.scale == 1).all() or np.abs(affine.scale).min() < 1e-6:
            return None
        x = x + create_per_channel_constant(affine.shift / affine.scale, x)
    elif affine.shift.any():
        shift_per_tap = np.empty((conv.in_channels, math.prod(conv.kernel)), conv.weight.dtype)
        shift_per_tap[:] = affine.shift[:, None]
        shifts, original_bias = shift_per_tap.reshape(conv.group, -1, 1), conv.load_bias()
        grouped_shape = (conv.group, -1, shifts.shape[1])
        bias = create_lazy_tensor(
            lambda w: (w.reshape(grouped_shape) @ shifts).reshape(-1) + original_bias, original_bias.shape, conv.weight
        )
        bias.name = f"{conv.weight.name}.bias"
    return conv.emit(x, _scale_weight(conv, affine.scale, scales_inputs=True), bias)


@rewrite_rule(*AFFINE_OPS, reassociates=True)
def merge_affine_chain(rewriter: Rewriter, node: Node) -> Value | None:
    """((x + a) * b + c) / d  =>  x * s + t"""
    affine_input = _get_affine_input(node)
    if (
        affine_input is None
        or not rewriter.is_single_use(affine_input)
        or _get_affine_input(affine_input.node) is None
        or not is_chain_end(rewriter, node)
    ):
        return None
    affine = match_affine_chain(rewriter, node.output)
    if affine is None or affine.node_count <= int((affine.scale != 1).any()) + int(affine.shift.any()):
        return None
    if np.abs(affine.shift).max() > _MAX_SHIFT:
        return None
    return affine.x * create_per_channel_constant(affine.scale, affine.x) + create_per_channel_constant(
        affine.shift, affine.x
    )
