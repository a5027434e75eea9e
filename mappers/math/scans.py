"""Cumulative sums, products and extrema."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import ml_dtypes

from paddlemap import Builder, DType, Int, Mapper, Unsupported, Value, Values, register
from paddlemap.core.tensors.dtypes import INT64, is_float
from paddlemap.mappers.common.indices import count_elements, shift_along_axis
from paddlemap.mappers.common.operands import create_axis_indices, resolve_axis
from paddlemap.mappers.math.reduction import emit_reduction
from paddlemap.mappers.math.unary import log_add_exp


def iterate_doubling(g: Builder, limit: Int, step: Callable[..., Sequence[Value]], *state: Value) -> Sequence[Value]:
    """Apply `step(distance, *state)` for the distances 1, 2, 4... below `limit`; in a Loop if `limit` is dynamic."""
    if isinstance(limit, int):
        for power in range(max(limit - 1, 0).bit_length()):
            state = tuple(step(2**power, *state))
        return state

    def run_iteration(_: Value, distance: Value, *carried: Value) -> list[Value]:
        return [distance * 2 < limit, distance * 2, *step(distance, *carried)]

    return g.Loop(run_iteration, [g.const(1), *state], condition=limit > 1)[1:]


def compute_prefix_scan(
    g: Builder, combine: Callable[..., Sequence[Value]], axis: int, *parts: Value
) -> Sequence[Value]:
    """Compute the inclusive scan of the associative `combine(*earlier, *later)` in log2(size) steps."""

    def combine_at_distance(distance: Int, *current: Value) -> list[Value]:
        combined = combine(*(shift_along_axis(g, part, axis, distance) for part in current), *current)
        return [
            g.Where(create_axis_indices(g, parts[0], axis) < distance, previous, updated)
            for previous, updated in zip(current, combined)
        ]

    return iterate_doubling(g, g.size(parts[0], axis), combine_at_distance, *parts)


def _accumulate_along_axis(
    g: Builder, combine: Callable[[Value, Value], Value], identity: float, x: Value, axis: int, *flags: bool
) -> Value:
    exclusive, reverse = flags
    direction_key = (*[slice(None)] * axis, slice(None, None, -1 if reverse else 1))
    x = x[direction_key]
    if exclusive:
        x = g.Where(create_axis_indices(g, x, axis) < 1, identity, shift_along_axis(g, x, axis))
    return compute_prefix_scan(g, lambda a, b: [combine(a, b)], axis, x)[0][direction_key]


@register("cumsum")
class CumSum(Mapper):
    def opset11(
        self, g: Builder, x: Value, axis: Int, *, flatten: bool = False, exclusive: bool, reverse: bool
    ) -> Value:
        if x.shape == () and not flatten:
            return g.full_like(x, 0) if exclusive else x
        x, axis = (g.flatten(x), 0) if flatten else (x, x.normalize_axis(axis) if isinstance(axis, int) else axis)
        return g.CumSum(x, g.cast(axis, INT64), exclusive=exclusive or None, reverse=reverse or None)


@register("prod")
class Product(Mapper):
    """ONNX Runtime multiplies int64 in float64, so possibly large values are multiplied pairwise."""

    limits = "for int64, the axes must be constant"

    def opset7(self, g: Builder, x: Value, axis: list[Int], *, keepdim: bool, reduce_all: bool = False) -> Value:
        axis = [] if reduce_all else axis
        source = cast.get_input(0) if (cast := x.get_producer("Cast")) else x
        if x.dtype != INT64 or x.is_constant or g.is_size(x) or source.get_producer("Shape") or x.shape == ():
            return emit_reduction(g, "ReduceProd", x, axis, keepdim)
        if not all(isinstance(a, int) for a in axis):
            raise Unsupported("the axes of an int64 product are computed at run time, but must be known at export")
        axes = sorted({x.normalize_axis(a) for a in axis if isinstance(a, int)} or range(x.rank))
        transposed = g.transpose(x, [*axes, *(a for a in range(x.rank) if a not in axes)])
        count, kept_dims = count_elements(g, transposed, 0, len(axes)), g.sizes(transposed)[len(axes) :]
        factors = g.reshape(transposed, [count, *kept_dims])
        if isinstance(count, int) and 0 < count <= 8:
            y = math.prod((factors[i] for i in range(1, count)), start=factors[0])
        else:
            y = compute_prefix_scan(
                g, lambda a, b: [a * b], 0, g.concat([g.full([1, *kept_dims], 1, INT64), factors], 0)
            )[0][-1]
        return g.unsqueeze(y, axes if keepdim else [])


@register("cumprod")
class CumProd(Mapper):
    def opset9(self, g: Builder, x: Value, *, dim: int, exclusive: bool = False, reverse: bool = False) -> Value:
        return x if x.shape == () else _accumulate_along_axis(g, g.Mul, 1, x, x.normalize_axis(dim), exclusive, reverse)


@register("logcumsumexp")
class LogCumSumExp(Mapper):
    def opset9(self, g: Builder, x: Value, *, axis: int, flatten: bool, exclusive: bool, reverse: bool) -> Value:
        # Paddle's sum starts from the lowest finite number, not from -inf. Two terms of +inf give NaN.
        lowest = float(ml_dtypes.finfo(x.dtype).min)
        terms = g.Where(x < lowest, lowest, x)
        result = _accumulate_along_axis(
            g, partial(log_add_exp, g), lowest, *resolve_axis(g, terms, axis, flatten), exclusive, reverse
        )
        return g.as_scalar(result) if x.shape == () and not flatten else result


@register("cummax", "cummin")
class CumExtreme(Mapper):
    """Ties select the later index, and NaN propagates."""

    def opset9(self, g: Builder, x: Value, *, axis: int, dtype: DType) -> Values:
        def select_extremum(a: Value, a_index: Value, b: Value, b_index: Value) -> list[Value]:
            selects_b = b >= a if self.op.name == "cummax" else b <= a
            selects_b = selects_b | g.IsNaN(b) if is_float(x.dtype) else selects_b
            return [g.Where(selects_b, b, a), g.Where(selects_b, b_index, a_index)]

        if x.shape == ():
            return x, g.const(0, dtype)
        values, indices = compute_prefix_scan(
            g, select_extremum, x.normalize_axis(axis), x, g.expand(create_axis_indices(g, x, axis), g.Shape(x))
        )
        return values, g.cast(g.as_index(indices), dtype)
