"""Decompositions into simpler operators, for an opset, a dtype or a target that lacks the original.

A rule takes the node's inputs and attributes, and returns None if it does not apply.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from paddlemap.core.builder.tensor_builder import TensorBuilder
from paddlemap.core.onnx_ir.graph import Value
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.dtypes import Array

type Rule = "Callable[..., Value | None]"
RULES: dict[str, Rule] = {}


def register_decomposition(op: str) -> Callable[[Rule], Rule]:
    return lambda rule: RULES.setdefault(op, rule)


@register_decomposition("HardSwish")
def _decompose_hard_swish(g: TensorBuilder, x: Value) -> Value:
    return x * g.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@register_decomposition("HardSigmoid")
def _decompose_hard_sigmoid(g: TensorBuilder, x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return g.Clip(x * alpha + beta, 0, 1)


@register_decomposition("Mish")
def _decompose_mish(g: TensorBuilder, x: Value) -> Value:
    return x * g.Tanh(g.Softplus(x))


@register_decomposition("Celu")
def _decompose_celu(g: TensorBuilder, x: Value, alpha: float = 1.0) -> Value:
    return g.Relu(x) + g.Min((g.Exp(x / alpha) - 1) * alpha, 0) if alpha < 0 else g.Elu(x / alpha) * alpha


def decompose_selu(
    g: TensorBuilder, x: Value, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Value:
    return g.Elu(x, alpha=alpha) * gamma


def decompose_mean(g: TensorBuilder, *parts: Value) -> Value:
    return sum(parts[1:], parts[0]) / len(parts)


@register_decomposition("Softsign")
def _decompose_softsign(g: TensorBuilder, x: Value) -> Value:
    return x / (g.Abs(x) + 1)


@register_decomposition("Gelu")
def _decompose_gelu(g: TensorBuilder, x: Value, approximate: str = "none") -> Value:
    """Use the patterns that ONNX Runtime and the NPU compilers recognize."""
    if approximate == "tanh":
        return x * 0.5 * (g.Tanh((x + g.Pow(x, 3.0) * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * (g.Erf(x / math.sqrt(2)) + 1) * 0.5


@register_decomposition("Erf")
def _decompose_erf(g: TensorBuilder, x: Value) -> Value | None:
    """Abramowitz and Stegun, formula 7.1.26: within 1.5e-7, the rounding of float32."""
    if g.opset >= 9 or x.dtype == dtypes.FLOAT64:
        return None
    t = 1 / (g.Abs(x) * 0.3275911 + 1)
    series = t * 1.061405429
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    approximation = g.Sign(x) * (1 - series * g.Exp(-(x * x)))
    # That error is absolute, so use the Taylor series near 0.
    clipped, is_small = g.Clip(x, -0.1, 0.1), g.cast(g.Abs(x) < 0.1, x.dtype)
    square = clipped * clipped
    return clipped * (1 + square * (square / 10 - 1 / 3)) * (2 / math.sqrt(math.pi)) * is_small + approximation * (
        1 - is_small
    )


@register_decomposition("LayerNormalization")
def _decompose_layer_normalization(
    g: TensorBuilder, x: Value, scale: Value, bias: Value | None = None, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Value:
    axes = list(range(x.normalize_axis(axis), x.rank))
    promoted = g.cast(x, dtypes.FLOAT32) if x.dtype.itemsize < 4 else x
    centered = promoted - g.ReduceMean(promoted, axes)
    scaled = g.cast(centered / g.Sqrt(g.ReduceMean(centered * centered, axes) + epsilon), x.dtype) * scale
    return scaled if bias is None else scaled + bias


@register_decomposition("GreaterOrEqual")
def _decompose_greater_or_equal(g: TensorBuilder, a: Value, b: Value) -> Value:
    return (a > b) | g.Equal(a, b) if dtypes.is_float(a.dtype) else ~(a < b)


@register_decomposition("LessOrEqual")
def _decompose_less_or_equal(g: TensorBuilder, a: Value, b: Value) -> Value:
    return b >= a


@register_decomposition("Equal")
def _decompose_equal(g: TensorBuilder, a: Value, b: Value) -> Value | None:
    if g.opset >= 11 or not dtypes.is_float(a.dtype):
        return None
    return ~((a < b) | (a > b) | g.IsNaN(a) | g.IsNaN(b))


@register_decomposition("IsNaN")
def _decompose_is_nan(g: TensorBuilder, x: Value) -> Value:
    return ~((x < math.inf) | (x > -math.inf))


@register_decomposition("IsInf")
def _decompose_is_inf(g: TensorBuilder, x: Value, detect_negative: int = 1, detect_positive: int = 1) -> Value | None:
    if x.dtype.kind != "f":
        return None
    largest = float(np.finfo(x.dtype).max)
    return (x > (largest if detect_positive else math.inf)) | (x < (-largest if detect_negative else -math.inf))


@register_decomposition("Sign")
def _decompose_sign(g: TensorBuilder, x: Value) -> Value:
    return g.cast(x > 0, x.dtype) - g.cast(x < 0, x.dtype)


@register_decomposition("Mod")
def _decompose_mod(g: TensorBuilder, a: Value, b: Value, fmod: int = 0) -> Value | None:
    if not dtypes.is_integer(a.dtype):
        return None
    remainder = a - a / b * b
    return (
        remainder
        if fmod or (g.is_size(a) and g.is_size(b))
        else remainder + b * g.cast(g.Sign(remainder) * g.Sign(b) < 0, a.dtype)
    )


@register_decomposition("Where")
def _decompose_where(g: TensorBuilder, condition: Value, if_true: Value, if_false: Value) -> Value | None:
    if if_true.dtype == dtypes.BOOL:
        return (condition & if_true) | (~condition & if_false)
    if g.opset < 9 and dtypes.is_integer(if_true.dtype):
        return if_true * g.cast(condition, if_true.dtype) + if_false * g.cast(~condition, if_true.dtype)
    if g.opset < 9 and if_true.dtype == dtypes.FLOAT64:  # unlike x * 0, x ** 0 also hides infinity and NaN
        mask = g.cast(condition, dtypes.FLOAT64)
        return if_true**mask * if_false ** (1 - mask)
    return None


def _decompose_min_max(largest: bool, g: TensorBuilder, *values: Value) -> Value | None:
    if values[0].dtype == dtypes.FLOAT64 and g.opset < 8:
        return reduce(lambda a, b: g.Where((a > b if largest else a < b) | g.IsNaN(a), a, b), values)
    if dtypes.is_float(values[0].dtype) or g.opset >= 12:
        return None
    return reduce(lambda a, b: g.Where(a > b if largest else a < b, a, b), values)


RULES.update(Max=partial(_decompose_min_max, True), Min=partial(_decompose_min_max, False))


@register_decomposition("Pow")
def _decompose_pow(g: TensorBuilder, x: Value, y: Value) -> Value | None:
    """A constant exponent gives the exact power. Paddle and ONNX Runtime compute any other in float64."""
    if not dtypes.is_integer(x.dtype) or g.opset >= 12:
        return None
    if y.shape != () or y.scalar is None or not 0 <= y.scalar < 64 or y.scalar % 1:
        return g.cast(g.cast(x, dtypes.FLOAT64) ** g.cast(y, dtypes.FLOAT64), x.dtype)
    return reduce(g.Mul, [x] * int(y.scalar)) if y.scalar else g.full_like(x, 1)


@register_decomposition("Relu")
def _decompose_relu(g: TensorBuilder, x: Value) -> Value | None:
    return g.Max(x, 0) if dtypes.is_integer(x.dtype) else None


@register_decomposition("Clip")
def _decompose_clip(g: TensorBuilder, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else g.Max(x, low)
    return x if high is None else g.Min(x, high)


@register_decomposition("ConstantOfShape")
def _decompose_constant_of_shape(g: TensorBuilder, shape: Value, value: Array | None = None) -> Value:
    fill_value = np.zeros(1, np.float32) if value is None else value
    return g.Tile(g.const(fill_value.reshape((1,) * shape.known_size(0))), shape)


@register_decomposition("Expand")
def _decompose_expand(g: TensorBuilder, x: Value, shape: Value) -> Value | None:
    length = shape.known_size(0)
    rank = max(x.rank, length)
    x = g.unsqueeze(x, range(rank - x.rank))
    repeats: list[int | Value] = [1] * (rank - length)
    for input_dim, target_dim, size in zip(
        x.dims[rank - length :], g.unpack_vector(shape), g.sizes(x)[rank - length :]
    ):
        if isinstance(input_dim, dimensions.SymbolicDim):
            repeats.append((target_dim - 1) * g.cast(g.Equal(size, 1), dtypes.INT64) + 1)
        else:
            repeats.append(target_dim if input_dim == 1 else 1)
    return g.Tile(x, g.vector(repeats))


@register_decomposition("Range")
def _decompose_range(g: TensorBuilder, start: Value, limit: Value, delta: Value) -> Value | None:
    if g.opset < 9:
        return None
    if dtypes.is_integer(start.dtype):
        count = limit if start.scalar == 0 and delta.scalar == 1 else -((start - limit) // delta)
    else:
        count = g.cast(g.Ceil((limit - start) / delta), dtypes.INT64)
    count = g.vector(count if g.is_size(count) else g.Max(count, 0))
    return g.cast(g.squeeze(g.NonZero(g.full(count, True)), [0]), start.dtype) * delta + start


@register_decomposition("Round")
def _decompose_round(g: TensorBuilder, x: Value) -> Value:
    """Round half to even."""
    floor = g.Floor(x)
    fraction, is_odd = x - floor, floor - g.Floor(floor / 2) * 2 > 0.5
    return floor + g.cast((fraction > 0.5) | (is_odd & ~(fraction < 0.5)), x.dtype)


@register_decomposition("ScatterElements")
def _decompose_scatter_elements(
    g: TensorBuilder, *inputs: Value, axis: int = 0, reduction: str = "none"
) -> Value | None:
    return g.Scatter(*inputs, axis=axis) if 9 <= g.opset < 11 and reduction == "none" else None


@register_decomposition("Trilu")
def _decompose_trilu(g: TensorBuilder, x: Value, k: Value | None = None, upper: int = 1) -> Value:
    rows, columns = (g.arange(g.size(x, axis)) for axis in (-2, -1))
    diagonal = rows[:, None] + (0 if k is None else k)
    return g.Where(columns >= diagonal if upper else columns <= diagonal, x, 0)


@register_decomposition("Einsum")
def _decompose_einsum(g: TensorBuilder, *operands: Value, equation: str) -> Value | None:
    """Decompose an Einsum of one or two operands without repeated subscripts."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow or "." in equation or len(terms) > 2 or any(len(set(term)) < len(term) for term in terms):
        return None
    size = {c: g.size(x, axis) for term, x in zip(terms, operands) for axis, c in enumerate(term)}

    def group_axes(x: Value, term: str, *groups: list[str]) -> Value:
        """Reshape `x` to one axis per group of subscripts, and sum over the remaining subscripts."""
        retained_subscripts = [c for group in groups for c in group]
        x = g.transpose(
            x,
            [term.index(c) for c in retained_subscripts]
            + [axis for axis, c in enumerate(term) if c not in retained_subscripts],
        )
        x = (
            g.ReduceSum(x, list(range(len(retained_subscripts), x.rank)), keepdims=False)
            if len(retained_subscripts) < x.rank
            else x
        )
        operand_sizes = dict(zip(retained_subscripts, g.sizes(x)))
        return g.reshape(x, [math.prod([operand_sizes[c] for c in group]) for group in groups])

    if len(terms) == 1:
        return group_axes(operands[0], left, *([c] for c in result))
    shared = [c for c in terms[0] if c in terms[1]]
    batch, contracted = [[c] for c in shared if c in result], [c for c in shared if c not in result]
    rows, columns = ([c for c in term if c in result and c not in shared] for term in terms)
    out = g.MatMul(
        group_axes(operands[0], terms[0], *batch, rows, contracted),
        group_axes(operands[1], terms[1], *batch, contracted, columns),
    )
    out = g.reshape(out, [*g.sizes(out)[:-2], *(size[c] for c in rows + columns)])
    return group_axes(out, "".join([c for (c,) in batch] + rows + columns), *([c] for c in result))
