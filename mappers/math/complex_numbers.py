"""Complex tensors, as pairs of real ones."""

from collections.abc import Callable

import numpy as np

from paddlemap import Builder, Complex, DType, Mapper, Unsupported, Value, register
from paddlemap.mappers.common.operands import Tensor


def get_part_dtype(dtype: DType) -> DType:
    return np.dtype(f"float{dtype.itemsize * 4}")


def as_complex(g: Builder, x: Tensor) -> Complex:
    return x if isinstance(x, Complex) else Complex(x, g.full_like(x, 0))


def get_real_part(x: Tensor) -> Value:
    return x.real if isinstance(x, Complex) else x


def map_parts(function: Callable[[Value], Value], x: Tensor) -> Tensor:
    """Applies a linear function."""
    return Complex(function(x.real), function(x.imag)) if isinstance(x, Complex) else function(x)


def apply_bilinear(multiply: Callable[[Value, Value], Value], x: Tensor, y: Tensor) -> Tensor:
    """Applies a function that is linear in each operand, such as Mul or MatMul."""
    if isinstance(x, Value):
        return map_parts(lambda part: multiply(x, part), y)
    if isinstance(y, Value):
        return map_parts(lambda part: multiply(part, y), x)
    return Complex(
        multiply(x.real, y.real) - multiply(x.imag, y.imag), multiply(x.real, y.imag) + multiply(x.imag, y.real)
    )


def conjugate(x: Tensor) -> Tensor:
    return Complex(x.real, -x.imag) if isinstance(x, Complex) else x


def compute_magnitude(g: Builder, x: Tensor) -> Value:
    if isinstance(x, Value):
        return g.Abs(x)
    # Scaling keeps the squares from overflowing. The lower bound is the least normal float16, for --fp16.
    scale = g.Clip(g.Abs(x.real) + g.Abs(x.imag), 2.0**-14, 4 * float(np.finfo(x.real.dtype).max) ** 0.5)
    real, imag = x.real / scale, x.imag / scale
    return g.Sqrt(real * real + imag * imag) * scale


def unpack_complex(pairs: Value) -> Complex:
    return Complex(pairs[..., 0], pairs[..., 1])


@register("complex")
class FromParts(Mapper):
    def opset7(self, g: Builder, real: Value, imag: Value) -> Complex:
        if real.shape is None or real.shape != imag.shape:
            real, imag = g.expand(real, g.Shape(imag)), g.expand(imag, g.Shape(real))
        return Complex(real, imag)


@register("as_complex")
class AsComplex(Mapper):
    def opset7(self, g: Builder, x: Value) -> Complex:
        if not x.rank:
            raise Unsupported("x needs a last axis of size 2")
        return unpack_complex(x)


@register("as_real")
class AsReal(Mapper):
    def opset7(self, g: Builder, x: Complex) -> Value:
        return g.stack(x, x.real.rank)


@register("real")
class Real(Mapper):
    def opset7(self, g: Builder, x: Tensor) -> Value:
        return get_real_part(x)


@register("imag")
class Imag(Mapper):
    def opset7(self, g: Builder, x: Tensor) -> Value:
        return as_complex(g, x).imag


@register("conj")
class Conj(Mapper):
    def opset7(self, g: Builder, x: Tensor) -> Tensor:
        return conjugate(x)


@register("cast")
class Cast(Mapper):
    def opset7(self, g: Builder, x: Tensor, *, dtype: DType) -> Tensor:
        if dtype.kind == "c":
            return as_complex(g, map_parts(lambda part: g.cast(part, get_part_dtype(dtype)), x))
        if isinstance(x, Complex) and dtype.kind == "b":
            return g.cast(x.real, dtype) | g.cast(x.imag, dtype)
        return g.cast(get_real_part(x), dtype)
