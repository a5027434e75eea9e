"""Decompositions of the operators for which ONNX Runtime has no float64 kernel."""

from __future__ import annotations

import math

import numpy as np

from paddlemap.core.builder import float64_windows
from paddlemap.core.builder.decompositions import Rule, decompose_mean, decompose_selu
from paddlemap.core.builder.tensor_builder import TensorBuilder
from paddlemap.core.onnx_ir.graph import Value
from paddlemap.core.tensors.dtypes import FLOAT32, FLOAT64, INT64

_LINEAR_THRESHOLD = 1e-5  # below this, rounding in a logarithm near 1 exceeds the error of approximating by x
_ERF_LIMIT = 6  # erf rounds to 1 above this
_ERF_STEP, _ERF_DEGREE = 1 / 16, 10


def _decompose_atan(g: TensorBuilder, x: Value) -> Value:
    """Refine the float32 result with the residual angle, which is small enough to equal its tangent."""
    estimate, finite = g.cast(g.Atan(g.cast(x, FLOAT32)), FLOAT64), g.Clip(x, -1e30, 1e30)
    sine, cosine = g.Sin(estimate), g.Cos(estimate)
    return estimate + (finite * cosine - sine) / (cosine + finite * sine)


def _decompose_asinh(g: TensorBuilder, x: Value) -> Value:
    magnitude = g.Abs(x)
    root = g.Where(magnitude > 1e100, magnitude, g.Sqrt(x * x + 1))
    return g.Where(magnitude < _LINEAR_THRESHOLD, x, g.Sign(x) * g.Log(magnitude + root))


def _decompose_erf(g: TensorBuilder, x: Value) -> Value:
    """The Taylor polynomial around the nearest multiple of `_ERF_STEP`, with its coefficients from a table."""
    centers = np.arange(-_ERF_LIMIT, _ERF_LIMIT + _ERF_STEP, _ERF_STEP)
    derivatives = [np.vectorize(math.erf)(centers), np.exp(-(centers**2)) * (2 / math.sqrt(math.pi))]
    for n in range(_ERF_DEGREE - 1):  # the recurrence of the Hermite polynomials
        derivatives.append(-2 * (centers * derivatives[-1] + n * derivatives[-2]))
    index = g.cast((g.Where(g.Abs(x) < _ERF_LIMIT, x, 0) + _ERF_LIMIT) / _ERF_STEP + 0.5, INT64)
    offset = x - g.Gather(g.const(centers), index)
    *coefficients, y = (g.Gather(g.const(row / math.factorial(n)), index) for n, row in enumerate(derivatives))
    for coefficient in reversed(coefficients):
        y = y * offset + coefficient
    return g.Where(g.Abs(x) >= _ERF_LIMIT, g.Sign(x), y)


def _decompose_instance_normalization(
    g: TensorBuilder, x: Value, scale: Value, bias: Value, epsilon: float = 1e-5
) -> Value:
    centered, spatial = x - g.GlobalAveragePool(x), range(1, x.rank - 1)
    deviation = g.Sqrt(g.GlobalAveragePool(centered * centered) + epsilon)
    return centered / deviation * g.unsqueeze(scale, spatial) + g.unsqueeze(bias, spatial)


RULES: dict[str, Rule] = {
    "Acos": lambda g, x: g.Atan(g.Sqrt((1 - x) / (1 + x))) * 2,
    "Acosh": lambda g, x: g.Log(x + g.Sqrt(x - 1) * g.Sqrt(x + 1)),
    "Asin": lambda g, x: g.Atan(x / g.Sqrt((1 - x) * (1 + x))),
    "Asinh": _decompose_asinh,
    "Atan": _decompose_atan,
    "Atanh": lambda g, x: g.Where(g.Abs(x) < _LINEAR_THRESHOLD, x, g.Log((1 + x) / (1 - x)) / 2),
    "AveragePool": float64_windows.decompose_average_pool,
    "Conv": float64_windows.decompose_convolution,
    "ConvTranspose": float64_windows.decompose_transposed_convolution,
    "Cosh": lambda g, x: (g.Exp(x) + g.Exp(-x)) / 2,
    "Elu": lambda g, x, alpha=1.0: g.Where(x > 0, x, g.Tanh(x / 2) * (g.Exp(x) + 1) * alpha),
    "Erf": _decompose_erf,
    "GlobalAveragePool": lambda g, x: g.ReduceMean(x, list(range(2, x.rank))),
    "GlobalMaxPool": lambda g, x: g.ReduceMax(x, list(range(2, x.rank))),
    "InstanceNormalization": _decompose_instance_normalization,
    "LeakyRelu": lambda g, x, alpha=0.01: g.Where(x < 0, x * alpha, x),
    "LRN": float64_windows.decompose_lrn,
    "Mean": decompose_mean,
    "NonZero": lambda g, x: g.NonZero(~g.Equal(x, 0)),
    "PRelu": lambda g, x, slope: g.Where(x < 0, x * slope, x),
    "Selu": decompose_selu,
    "Sinh": lambda g, x: g.Tanh(x) * g.Cosh(x),
    "Softplus": lambda g, x: g.Relu(x) + g.Log(g.Exp(-g.Abs(x)) + 1),
    "Tan": lambda g, x: g.Sin(x) / g.Cos(x),
    "ThresholdedRelu": lambda g, x, alpha=1.0: g.Where(x > alpha, x, 0),
}
