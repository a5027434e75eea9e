"""Sums, extremes and other reductions over axes. No axes means all of them."""

import math
from collections.abc import Sequence

from paddlemap import Builder, DType, Int, Mapper, Unsupported, Value, Values, register
from paddlemap.core.tensors.dimensions import is_possibly_empty
from paddlemap.core.tensors.dtypes import BOOL, INT32, INT64, is_float
from paddlemap.mappers.common.non_finite import is_nan_possible
from paddlemap.mappers.common.operands import Tensor, cast_to_float, upcast_to_float32
from paddlemap.mappers.math.complex_numbers import get_part_dtype, map_parts

type Axes = Sequence[Int]


def emit_reduction(g: Builder, op: str, x: Value, axes: Axes = (), keepdim: bool = False) -> Value:
    if x.shape == ():
        return x
    static_axes = [axis for axis in axes if isinstance(axis, int)]
    if len(static_axes) == len(axes) and x.shape is not None:
        axes = sorted({x.normalize_axis(axis) for axis in static_axes})
    return g.emit(op, [x, g.vector(axes) if axes else None], {"keepdims": keepdim})[0]


def reduce_sum(g: Builder, x: Value, axes: Axes = (), keepdim: bool = False) -> Value:
    return emit_reduction(g, "ReduceSum", x, axes, keepdim)


def reduce_any(g: Builder, x: Value, axes: Axes = (), keepdim: bool = False) -> Value:
    """A sum, unlike a maximum, is defined for no elements at every opset."""
    # Not a Cast to bool, which keeps the count on MNN.
    return reduce_sum(g, g.cast(g.cast(x, BOOL), INT32), axes, keepdim) > 0


def reduce_all_true(g: Builder, x: Value, axes: Axes = (), keepdim: bool = False) -> Value:
    return ~reduce_any(g, ~g.cast(x, BOOL), axes, keepdim)


def count_reduced_elements(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    """Return the number of elements reduced into each result, in the dtype of `x`."""
    reduced_axes = sorted({x.normalize_axis(axis) for axis in axes}) if axes and x.rank else range(x.rank)
    return g.cast(math.prod([g.size(x, axis) for axis in reduced_axes]), x.dtype)


def _is_possibly_empty(x: Value, axes: Axes) -> bool:
    static_axes = [axis for axis in axes if isinstance(axis, int)]
    return is_possibly_empty(
        [x.shape[x.normalize_axis(a)] for a in static_axes]
        if x.shape and len(static_axes) == len(axes) > 0
        else x.shape
    )


def reduce_mean(g: Builder, x: Value, axes: Axes = (), keepdim: bool = False) -> Value:
    """The mean of an empty tensor is NaN in Paddle and undefined in ONNX, so 0 / count is subtracted."""
    y = emit_reduction(g, "ReduceMean", x, axes, keepdim)
    if not is_float(x.dtype) or not _is_possibly_empty(x, axes):
        return y
    static_axes = [axis for axis in axes if isinstance(axis, int)]
    is_static = x.shape is not None and len(static_axes) == len(axes)
    return y - g.Div(0, count_reduced_elements(g, x, static_axes) if is_static else g.cast(g.Size(x), x.dtype))


def reduce_extreme(g: Builder, op: str, x: Value, axes: Axes, keepdim: bool, propagates_nan: bool) -> Value:
    """ReduceMax or ReduceMin. ONNX does not specify their result for a NaN."""
    y = emit_reduction(g, op, x, axes, keepdim)
    if y is x or not propagates_nan or not is_nan_possible(x):
        return y
    # A sum of magnitudes is NaN only if a term is. The quotient is 0 for every other sum, infinity included.
    return y - g.Div(0, reduce_sum(g, g.Abs(x), axes, keepdim) + 1)


def reduce_sum_exact(g: Builder, x: Value, axes: Axes, keepdim: bool = False) -> Value:
    """ONNX Runtime sums int64 in float64, so the high and low bits of possibly large values are summed separately."""
    source = cast.get_input(0) if (cast := x.get_producer("Cast")) else x
    if x.dtype != INT64 or source.dtype.itemsize < 8 or x.is_constant or g.is_size(x) or x.shape == ():
        return reduce_sum(g, x, axes, keepdim)
    high = x / 2**30
    return reduce_sum(g, high, axes, keepdim) * 2**30 + reduce_sum(g, x - high * 2**30, axes, keepdim)


@register("sum", "nansum")
class Sum(Mapper):
    def opset7(self, g: Builder, x: Tensor, axis: list[Int], *, dtype: DType | None, keepdim: bool) -> Tensor:
        def sum_part(part: Value) -> Value:
            default_dtype = part.dtype if is_float(part.dtype) else INT64
            result_dtype = default_dtype if dtype is None else get_part_dtype(dtype) if dtype.kind == "c" else dtype
            if self.op.name == "nansum" and is_float(part.dtype):
                part = g.Where(g.IsNaN(part), 0, part)
            return (reduce_any if result_dtype == BOOL else reduce_sum_exact)(
                g, g.cast(part, result_dtype), axis, keepdim
            )

        return map_parts(sum_part, x)

    @classmethod
    def get_min_opset(cls, name: str) -> int:
        return 9 if name == "nansum" else 7


@register("mean", "mean_all")
class Mean(Mapper):
    def opset7(self, g: Builder, x: Tensor, axis: list[Int] | None, *, keepdim: bool = False) -> Tensor:
        def average_part(part: Value) -> Value:
            if part.dtype == BOOL:
                return reduce_any(g, part, axis or (), keepdim)
            return reduce_mean(g, part, axis or (), keepdim)

        return map_parts(average_part, x)


_EXTREMUM_OPS = {"max": "ReduceMax", "amax": "ReduceMax", "min": "ReduceMin", "amin": "ReduceMin"}


@register(*_EXTREMUM_OPS)
class Extremum(Mapper):
    limits = "Paddle 2 defines no result for a NaN: there it depends on the position of the NaN"

    def opset7(self, g: Builder, x: Value, axis: list[Int], *, keepdim: bool, reduce_all: bool = False) -> Value:
        propagates_nan = self.program.version >= (3,)
        return reduce_extreme(g, _EXTREMUM_OPS[self.op.name], x, () if reduce_all else axis, keepdim, propagates_nan)


@register("aminmax")
class MinimumAndMaximum(Mapper):
    def opset7(self, g: Builder, x: Value, axis: list[Int], *, keepdim: bool) -> Values:
        return [reduce_extreme(g, op, x, axis, keepdim, propagates_nan=True) for op in ("ReduceMin", "ReduceMax")]


@register("all", "any")
class Quantifier(Mapper):
    def opset7(self, g: Builder, x: Value, *, axis: list[Int], keepdim: bool) -> Value:
        return (reduce_all_true if self.op.name == "all" else reduce_any)(g, x, axis, keepdim)


@register("logsumexp")
class LogSumExp(Mapper):
    """Paddle subtracts the largest element first, so its result is NaN where that is infinite."""

    def opset7(self, g: Builder, x: Value, *, axis: list[int], keepdim: bool, reduce_all: bool = False) -> Value:
        axes = () if reduce_all else axis
        y = emit_reduction(g, "ReduceLogSumExp", cast_to_float(g, x), axes, keepdim)
        y = y + (y - y)
        return g.Where(g.Size(x) > 0, y, -math.inf) if _is_possibly_empty(x, axes) else y


@register("var", "std", "variance")
class Variance(Mapper):
    """`correction` makes `unbiased` redundant."""

    ignores = ("unbiased",)

    def opset7(self, g: Builder, x: Value, *, axis: list[int], keepdim: bool, correction: float = 0) -> Value:
        upcast_input = upcast_to_float32(g, x)
        centered = upcast_input - emit_reduction(g, "ReduceMean", upcast_input, axis, True)
        variance = reduce_sum(g, centered * centered, axis, keepdim) / (
            count_reduced_elements(g, upcast_input, axis) - correction
        )
        variance = g.Relu(variance) if correction > 1 else variance
        return g.cast(g.Sqrt(variance) if self.op.name == "std" else variance, x.dtype)


@register("reduce_as")
class ReduceAs(Mapper):
    """Sums over the axes along which `target` would be broadcast."""

    limits = "the dimensions of target must be static, or the same as those of x"

    def opset7(self, g: Builder, x: Value, target: Value) -> Value:
        extra_rank = x.rank - target.rank
        if extra_rank < 0:
            raise Unsupported(f"{x} cannot be reduced to {target}")
        broadcast_axes = [
            extra_rank + i
            for i, dim in enumerate(target.dims)
            if dim != x.dims[extra_rank + i] and target.known_size(i) == 1
        ]
        axes = [*range(extra_rank), *broadcast_axes]
        x = g.cast(x, INT64) if x.dtype in (BOOL, INT32) else x
        return g.squeeze(reduce_sum_exact(g, x, axes, True), range(extra_rank)) if axes else x
