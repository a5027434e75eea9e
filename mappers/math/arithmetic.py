"""Arithmetic on two tensors, or on a tensor and a scalar."""

import math
from collections.abc import Callable
from functools import reduce

from paddlemap import Builder, Complex, Mapper, Number, Unsupported, Value, register
from paddlemap.core.tensors.dtypes import BOOL, FLOAT64, INT32, is_float
from paddlemap.mappers.common.operands import Tensor, align_operands, is_paddle_1, promote_types
from paddlemap.mappers.math.complex_numbers import (
    apply_bilinear,
    as_complex,
    compute_magnitude,
    get_real_part,
    map_parts,
)
from paddlemap.mappers.math.unary import compute_atan2, is_negative, log_add_exp, round_toward_zero


@register("add", "grad_add", "subtract", "minus")
class AddOrSubtract(Mapper):
    def opset7(self, g: Builder, x: Tensor, y: Tensor, *, axis: int = -1) -> Tensor:
        combine = g.Add if self.op.name.endswith("add") else g.Sub
        if isinstance(x, Value) and isinstance(y, Value):
            return combine(*align_operands(g, x, y, axis))
        return Complex(*(combine(*align_operands(g, a, b, axis)) for a, b in zip(as_complex(g, x), as_complex(g, y))))


@register("multiply")
class Multiply(Mapper):
    def opset7(self, g: Builder, x: Tensor, y: Tensor, *, axis: int = -1) -> Tensor:
        def multiply_parts(a: Value, b: Value) -> Value:
            a, b = align_operands(g, a, b, axis)
            return a & b if a.dtype == BOOL else a * b

        return apply_bilinear(multiply_parts, x, y)


@register("divide")
class Divide(Mapper):
    def opset7(self, g: Builder, x: Tensor, y: Tensor, *, axis: int = -1) -> Tensor:
        if isinstance(y, Complex):
            size = g.Max(g.Abs(y.real), g.Abs(y.imag))  # squaring the unscaled parts could overflow or underflow
            real, imag = y.real / size, y.imag / size
            x = apply_bilinear(lambda a, b: g.Mul(*align_operands(g, a, b, axis)), x, Complex(real, -imag))
            divisor = y.real * real + y.imag * imag
        else:
            divisor = y
        return map_parts(lambda part: g.Div(*align_operands(g, part, divisor, axis)), x)


def _floor_divide(g: Builder, x: Value, y: Value) -> Value:
    """As in Python, 1 // 0.1 is 9: the quotient is not rounded up to an integer before it is floored."""
    if not is_float(x.dtype) or (y.scalar is not None and abs(math.frexp(y.scalar)[0]) == 0.5):
        return x // y
    remainder = g.Mod(x, y, fmod=1)
    quotient = g.Round((x - remainder) / y) - g.cast(g.Sign(remainder) * g.Sign(y) < 0, x.dtype)
    return g.Where(g.Equal(y, 0), x / y, quotient)


_FORMULAS: dict[str, Callable[[Builder, Value, Value], Value]] = {
    "maximum": lambda g, x, y: g.Max(x, y),
    "minimum": lambda g, x, y: g.Min(x, y),
    "fmax": lambda g, x, y: g.Where((x > y) | g.IsNaN(y), x, y) if is_float(x.dtype) else g.Max(x, y),
    "fmin": lambda g, x, y: g.Where((x < y) | g.IsNaN(y), x, y) if is_float(x.dtype) else g.Min(x, y),
    "trunc_divide": lambda g, x, y: round_toward_zero(g, x / y),
    "heaviside": lambda g, x, y: g.Where(g.Equal(x, 0), y, g.cast(x > 0, x.dtype)),
    "copysign": lambda g, x, y: g.Abs(x) * (1 - g.cast(is_negative(y), x.dtype) * 2),
}


@register(*_FORMULAS)
class Binary(Mapper):
    def opset7(self, g: Builder, x: Value, y: Value, *, axis: int = -1) -> Value:
        return _FORMULAS[self.op.name](g, *align_operands(g, x, y, axis))

    @classmethod
    def get_min_opset(cls, name: str) -> int:
        return {"fmax": 9, "fmin": 9, "heaviside": 9}.get(name, 7)


@register("remainder")
class Remainder(Mapper):
    """It has the sign of the divisor, but for integers in Paddle 1 that of the dividend."""

    def opset7(self, g: Builder, x: Value, y: Value, *, axis: int = -1) -> Value:
        x, y = align_operands(g, x, y, axis)
        return x - x / y * y if is_paddle_1(self.program) and not is_float(x.dtype) else x % y

    @classmethod
    def get_min_opset(cls, name: str) -> int:
        return 10


@register("floor_divide")
class FloorDivide(Mapper):
    """Until Paddle 2.5 it rounded towards zero, as the manuals of 2.5 and 2.6 still say."""

    def opset7(self, g: Builder, x: Value, y: Value, *, axis: int = -1) -> Value:
        x, y = align_operands(g, x, y, axis)
        return _floor_divide(g, x, y) if self.program.version >= (2, 5) else round_toward_zero(g, x / y)


@register("atan2")
class Atan2(Mapper):
    def opset9(self, g: Builder, x: Value, y: Value) -> Value:
        return compute_atan2(g, *(v if is_float(v.dtype) else g.cast(v, FLOAT64) for v in promote_types(g, x, y)))


def _compute_complex_power(g: Builder, x: Complex, y: Tensor) -> Complex:
    radius, phase = compute_magnitude(g, x), compute_atan2(g, x.imag, x.real)
    length, angle = radius ** get_real_part(y), phase * get_real_part(y)
    if isinstance(y, Complex):
        length, angle = length * g.Exp(-phase * y.imag), angle + y.imag * g.Log(g.Where(radius > 0, radius, 1))
    return Complex(length * g.Cos(angle), length * g.Sin(angle))


@register("elementwise_pow")
class TensorPow(Mapper):
    def opset7(self, g: Builder, x: Tensor, y: Tensor, *, axis: int = -1) -> Tensor:
        if isinstance(x, Value) and isinstance(y, Value):
            base, exponent = align_operands(g, x, y, axis)
            return base**exponent
        if axis != -1:
            raise Unsupported(f"axis must be -1 for complex tensors, not {axis}")
        return _compute_complex_power(g, as_complex(g, x), y)


@register("pow")
class Pow(Mapper):
    def opset7(self, g: Builder, x: Tensor, factor_tensor: Number | None, *, y: Number) -> Tensor:
        exponent = g.cast(y if factor_tensor is None else factor_tensor, get_real_part(x).dtype)
        if isinstance(x, Complex):
            return _compute_complex_power(g, x, exponent)
        return g.Sqrt(x) if exponent.scalar == 0.5 else x**exponent


@register("scale")
class Scale(Mapper):
    """On integers, Paddle truncates the factor and the bias first."""

    def opset7(self, g: Builder, x: Tensor, scale: Number, *, bias: Number, bias_after_scale: bool) -> Tensor:
        def scale_part(part: Value, bias: Number) -> Value:
            if part.dtype == BOOL:
                return g.cast(scale_part(g.cast(part, INT32), bias), BOOL)
            factor, offset = g.cast(scale, part.dtype), g.cast(bias, part.dtype)
            return part * factor + offset if bias_after_scale else (part + offset) * factor

        return (
            Complex(scale_part(x.real, bias), scale_part(x.imag, 0)) if isinstance(x, Complex) else scale_part(x, bias)
        )


@register("increment")
class Increment(Mapper):
    def opset7(self, g: Builder, x: Value, *, value: float) -> Value:
        return x + g.cast(value, x.dtype)


@register("add_n")
class AddN(Mapper):
    moves_data = True  # a sum also applies to the real and imaginary parts separately

    def opset7(self, g: Builder, inputs: list[Value]) -> Value:
        return reduce(g.Add, inputs)


@register("lerp")
class Lerp(Mapper):
    def opset7(self, g: Builder, x: Value, y: Value, weight: Value) -> Value:
        return x + g.cast(weight, x.dtype) * (y - x)


@register("clip")
class Clip(Mapper):
    """Paddle writes the end of float32's range for a bound that was not given."""

    def opset7(self, g: Builder, x: Value, min: Number, max: Number) -> Value:
        def cast_bound(number: Number) -> Value | None:
            if isinstance(number, Value) or is_float(x.dtype):
                return g.cast(number, x.dtype)
            return None if abs(number) >= 2 ** (8 * x.dtype.itemsize - 1) - 1 else g.cast(number, x.dtype)

        return g.Clip(x, cast_bound(min), cast_bound(max))


@register("logaddexp")
class LogAddExp(Mapper):
    def opset9(self, g: Builder, x: Value, y: Value) -> Value:
        x, y = promote_types(g, x, y)
        return g.Where(g.Equal(x, y), x + math.log(2), log_add_exp(g, x, y))  # equal infinities have no difference
