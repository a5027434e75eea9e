"""Comparisons, logical operators and conditional selection."""

import math

import numpy as np

from paddlemap import Builder, Complex, Mapper, Number, Value, register
from paddlemap.core.tensors.dtypes import BOOL, FLOAT64, INT64, is_float
from paddlemap.mappers.common.operands import Tensor, align_operands, promote_types
from paddlemap.mappers.math.complex_numbers import as_complex
from paddlemap.mappers.math.reduction import reduce_all_true, reduce_any

_COMPARISON_OPS = {
    "less_than": "Less",
    "less_equal": "LessOrEqual",
    "greater_than": "Greater",
    "greater_equal": "GreaterOrEqual",
}
_LOGICAL_OPS = {"logical_and": "And", "logical_or": "Or", "logical_xor": "Xor"}


@register(*_COMPARISON_OPS)
class Comparison(Mapper):
    def opset7(self, g: Builder, x: Value, y: Value, *, axis: int = -1) -> Value:
        return g.emit(_COMPARISON_OPS[self.op.name], align_operands(g, x, y, axis))[0]


class Equality(Mapper):
    def emit_equal(self, g: Builder, x: Value, y: Value) -> Value:
        """Paddle treats floats within a small absolute tolerance as equal."""
        constants = [v.scalar for v in (x, y) if v.scalar is not None]
        tolerance = 1e-15 if self.program.version >= (3, 1) else 1e-8
        if (
            x.dtype.kind != "f"
            or x.dtype.itemsize < 4
            or any(abs(n) * np.finfo(x.dtype).eps > 4 * tolerance for n in constants)
        ):
            return g.Equal(x, y)
        is_close = g.Abs(x - y) <= tolerance
        return is_close if constants else is_close | g.Equal(x, y)  # the difference of equal infinities is NaN


@register("equal", "not_equal")
class Equal(Equality):
    def opset7(self, g: Builder, x: Tensor, y: Tensor, *, axis: int = -1) -> Value:
        if isinstance(x, Value) and isinstance(y, Value):
            is_equal = self.emit_equal(g, *align_operands(g, x, y, axis))
        else:
            is_equal = g.And(
                *(
                    self.emit_equal(g, *align_operands(g, a, b, axis))
                    for a, b in zip(as_complex(g, x), as_complex(g, y))
                )
            )
        return is_equal if self.op.name == "equal" else ~is_equal


@register("equal_all")
class EqualAll(Equality):
    def opset7(self, g: Builder, x: Value, y: Value) -> Value:
        pairs = list(zip(x.dims, y.dims))
        if x.rank != y.rank or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
            return g.const(False)
        if x.shape == y.shape:
            return reduce_all_true(g, self.emit_equal(g, x, y))
        # The shapes may differ at run time, so compare the common prefix.
        first, second = g.flatten(x), g.flatten(y)
        is_equal = self.emit_equal(g, first[: g.size(second, 0)], second[: g.size(first, 0)])
        return reduce_all_true(g, g.Equal(g.Shape(x), g.Shape(y))) & reduce_all_true(g, is_equal)


@register("isclose", "allclose")
class IsClose(Mapper):
    """Unlike numpy, Paddle lets an infinite y allow any difference."""

    def opset7(self, g: Builder, x: Value, y: Value, rtol: Number, atol: Number, *, equal_nan: bool) -> Value:
        x, y = (v if is_float(v.dtype) else g.cast(v, FLOAT64) for v in promote_types(g, x, y))
        max_difference = g.Abs(y) * g.cast(rtol, y.dtype) + g.cast(atol + 1e-15, y.dtype)
        is_close = g.Equal(x, y) | (g.Abs(x - y) <= max_difference)
        if equal_nan:
            is_close |= g.IsNaN(x) & g.IsNaN(y)
        return is_close if self.op.name == "isclose" else reduce_all_true(g, is_close)


@register("isnan", "isinf", "isfinite", "legacy_isnan", "legacy_isinf", "legacy_isfinite")
class Classify(Mapper):
    """The legacy operators reduce the tensor to one boolean."""

    def opset7(self, g: Builder, x: Tensor) -> Value:
        predicate = self.op.name.removeprefix("legacy_")
        if isinstance(x, Complex):
            return (g.And if predicate == "isfinite" else g.Or)(*(self.opset7(g, part) for part in x))
        if not is_float(x.dtype):
            mask = g.full_like(x, predicate == "isfinite", BOOL)
        else:
            mask = g.IsNaN(x) if predicate == "isnan" else g.IsInf(x) if predicate == "isinf" else g.Abs(x) < math.inf
        return (
            mask if predicate == self.op.name else (reduce_all_true if predicate == "isfinite" else reduce_any)(g, mask)
        )


@register("is_empty")
class IsEmpty(Mapper):
    def opset7(self, g: Builder, x: Value) -> Value:
        return g.Equal(g.cast(g.size(g.flatten(x), 0), INT64), 0)


@register(*_LOGICAL_OPS)
class Logic(Mapper):
    def opset7(self, g: Builder, x: Value, y: Value) -> Value:
        return g.emit(_LOGICAL_OPS[self.op.name], [g.cast(x, BOOL), g.cast(y, BOOL)])[0]


@register("logical_not")
class Not(Mapper):
    def opset7(self, g: Builder, x: Value) -> Value:
        return ~g.cast(x, BOOL)


@register("where")
class Where(Mapper):
    @classmethod
    def get_min_opset(cls, name: str) -> int:
        return 9  # integers and float64 convert at 7

    def opset7(self, g: Builder, condition: Value, x: Tensor, y: Tensor) -> Tensor:
        if isinstance(x, Value) and isinstance(y, Value):
            return g.Where(g.cast(condition, BOOL), *promote_types(g, x, y))
        return Complex(*(g.Where(condition, a, b) for a, b in zip(as_complex(g, x), as_complex(g, y))))


@register("masked_fill")
class MaskedFill(Mapper):
    def opset9(self, g: Builder, x: Value, mask: Value, value: Value) -> Value:
        return g.Where(g.cast(mask, BOOL), g.cast(value, x.dtype), x)
