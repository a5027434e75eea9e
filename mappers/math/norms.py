"""Vector norms, and rescaling by them."""

import math

from paddlemap import Builder, Mapper, Unsupported, Value, Values, register
from paddlemap.mappers.common.operands import Tensor
from paddlemap.mappers.math.complex_numbers import compute_magnitude
from paddlemap.mappers.math.reduction import Axes, emit_reduction, reduce_sum


def compute_norm(g: Builder, x: Value, order: float, axes: Axes = (), keepdim: bool = False) -> Value:
    if order == 0:
        return reduce_sum(g, g.cast(~g.Equal(x, 0), x.dtype), axes, keepdim)
    if math.isinf(order) or x.shape == ():
        return emit_reduction(g, "ReduceMax" if order > 0 else "ReduceMin", g.Abs(x), axes, keepdim)
    if order in (1, 2):
        return emit_reduction(g, f"ReduceL{int(order)}", x, axes, keepdim)
    return reduce_sum(g, g.Abs(x) ** order, axes, keepdim) ** (1 / order)


def _to_real(g: Builder, x: Tensor) -> Value:
    return x if isinstance(x, Value) else compute_magnitude(g, x)


@register("p_norm")
class PNorm(Mapper):
    ignores = ("epsilon",)  # only the gradient uses it

    def opset7(
        self, g: Builder, x: Tensor, *, porder: float, axis: int, keepdim: bool, asvector: bool = False
    ) -> Value:
        return compute_norm(g, _to_real(g, x), porder, () if asvector else [axis], keepdim)


@register("frobenius_norm")
class FrobeniusNorm(Mapper):
    def opset7(self, g: Builder, x: Tensor, axis: list[int], *, keep_dim: bool, reduce_all: bool) -> Value:
        return compute_norm(g, _to_real(g, x), 2, () if reduce_all else axis, keep_dim)


@register("l1_norm")
class L1Norm(Mapper):
    def opset7(self, g: Builder, x: Value) -> Value:
        return compute_norm(g, x, 1)


@register("squared_l2_norm")
class SquaredL2Norm(Mapper):
    def opset7(self, g: Builder, x: Value) -> Value:
        return g.flatten(reduce_sum(g, x * x))


@register("dist")
class Distance(Mapper):
    def opset7(self, g: Builder, x: Value, y: Value, *, p: float) -> Value:
        return compute_norm(g, x - y, p)


@register("norm")
class Normalize(Mapper):
    def opset7(self, g: Builder, x: Value, *, axis: int, epsilon: float) -> Values:
        vector_norm = g.Sqrt(reduce_sum(g, x * x, [axis], True) + epsilon)
        return x / vector_norm, vector_norm


@register("clip_by_norm")
class ClipByNorm(Mapper):
    def opset7(self, g: Builder, x: Value, *, max_norm: float) -> Value:
        return x * (max_norm / g.Max(compute_norm(g, x, 2), max_norm))


@register("renorm")
class Renorm(Mapper):
    def opset9(self, g: Builder, x: Value, *, p: float, axis: int, max_norm: float) -> Value:
        if p == 0 or math.isinf(p):
            raise Unsupported(f"Paddle's formula gives no norm for p={p}")
        reduced_axes = [a for a in range(x.rank) if a != x.normalize_axis(axis)]
        vector_norm = compute_norm(g, x, p, reduced_axes, True) if reduced_axes else g.Abs(x)
        return x * g.Where(vector_norm > max_norm, max_norm / vector_norm, 1)
