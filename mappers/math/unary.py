"""Elementary functions of one tensor."""

import math
from collections.abc import Callable

import numpy as np

from paddlemap import Builder, Complex, Mapper, Value, register
from paddlemap.core.tensors.dtypes import BOOL, is_float
from paddlemap.mappers.common.operands import Tensor, cast_to_float, upcast_to_float32
from paddlemap.mappers.math.complex_numbers import apply_bilinear, compute_magnitude


def round_toward_zero(g: Builder, x: Value) -> Value:
    return g.Sign(x) * g.Floor(g.Abs(x)) if is_float(x.dtype) else x


def is_negative(x: Value) -> Value:
    """Also true of -0.0."""
    return (x < 0) | (1 / x < 0) if is_float(x.dtype) else x < 0


def compute_atan2(g: Builder, y: Value, x: Value) -> Value:
    slope = g.Where(g.Equal(g.Abs(y), g.Abs(x)), g.Sign(y) * g.Sign(x), y / x)  # 0 / 0 and inf / inf have angles too
    signed_pi = g.Where(is_negative(y), g.const_like(-math.pi, y), math.pi)
    return g.Atan(slope) + signed_pi * g.cast(is_negative(x), x.dtype)


def log1p(g: Builder, x: Value) -> Value:
    """Correct for the rounding error of 1 + x. Outside the clipped range the correction is negligible and is 0."""
    clipped = g.Clip(x, -0.5, 1)
    rounded = clipped + 1
    return g.Log(x + 1) + (clipped - (rounded - 1)) / rounded


def log_add_exp(g: Builder, a: Value, b: Value) -> Value:
    """The result is NaN for two equal infinities."""
    return g.Max(a, b) + log1p(g, g.Exp(-g.Abs(a - b)))


_DIRECT_OPS = (
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("erf", "log", "reciprocal", "sqrt"),
)
_FORMULAS: dict[str, Callable[[Builder, Value], Value]] = {
    "rsqrt": lambda g, x: g.Reciprocal(g.Sqrt(x)),
    "log2": lambda g, x: g.Log(x) / math.log(2),
    "log10": lambda g, x: g.Log(x) / math.log(10),
    "log1p": log1p,
    "expm1": lambda g, x: g.Tanh(x * 0.5) * (g.Exp(x) + 1),  # exp(x) - 1, without the cancellation near 0
}


@register(*_DIRECT_OPS, *_FORMULAS)
class RealFunction(Mapper):
    def opset7(self, g: Builder, x: Value) -> Value:
        name, x = self.op.name, cast_to_float(g, x)
        return _FORMULAS[name](g, x) if name in _FORMULAS else g.emit(name.capitalize(), [x])[0]

    @classmethod
    def get_min_opset(cls, name: str) -> int:
        return 9 if name.endswith("h") else 7


@register("exp")
class Exp(Mapper):
    def opset7(self, g: Builder, x: Tensor) -> Tensor:
        if isinstance(x, Complex):
            return Complex(g.Exp(x.real) * g.Cos(x.imag), g.Exp(x.real) * g.Sin(x.imag))
        return g.Exp(cast_to_float(g, x))


@register("abs")
class Abs(Mapper):
    def opset7(self, g: Builder, x: Tensor) -> Value:
        return compute_magnitude(g, x)


@register("angle")
class Angle(Mapper):
    def opset9(self, g: Builder, x: Tensor) -> Value:
        if isinstance(x, Complex):
            return compute_atan2(g, x.imag, x.real)
        return g.Where(g.IsNaN(x), x, g.cast(x < 0, x.dtype) * math.pi)


@register("sign")
class Sign(Mapper):
    def opset7(self, g: Builder, x: Value) -> Value:
        return x if x.dtype == BOOL else g.Sign(x)


@register("square")
class Square(Mapper):
    def opset7(self, g: Builder, x: Tensor) -> Tensor:
        return apply_bilinear(g.Mul, x, x)


@register("floor", "ceil", "rint")
class RoundToInteger(Mapper):
    def opset7(self, g: Builder, x: Value) -> Value:
        op = {"floor": g.Floor, "ceil": g.Ceil, "rint": g.Round}[self.op.name]
        return op(x) if is_float(x.dtype) else x


@register("trunc")
class Trunc(Mapper):
    def opset7(self, g: Builder, input: Value) -> Value:
        return round_toward_zero(g, input)


@register("round")
class Round(Mapper):
    """Ties round to even from Paddle 3.1 on, and away from zero before."""

    def opset7(self, g: Builder, x: Value, *, decimals: int = 0) -> Value:
        if not is_float(x.dtype):
            return x
        factor = float(f"1e{abs(decimals)}")
        rounded = self._round_to_integer(g, x * factor if decimals > 0 else x / factor)
        return rounded / factor if decimals > 0 else rounded * factor

    def _round_to_integer(self, g: Builder, x: Value) -> Value:
        if self.program.version >= (3, 1):
            return g.Round(x)
        upcast_input = upcast_to_float32(g, x)
        # With exactly 0.5, the float just below a half would be rounded up by the addition.
        almost_half = float(np.nextafter(upcast_input.dtype.type(0.5), upcast_input.dtype.type(0)))
        return g.cast(g.Sign(upcast_input) * g.Floor(g.Abs(upcast_input) + almost_half), x.dtype)


@register("logit")
class Logit(Mapper):
    def opset7(self, g: Builder, x: Value, *, eps: float) -> Value:
        x = g.Clip(x, eps, max(eps, 1 - eps)) if eps else x
        return g.Log(x / (1 - x))
