"""Constant-filled tensors and ranges."""

from typing import Any

from paddlemap import Builder, Complex, DType, Int, Mapper, Number, Unsupported, Value, register
from paddlemap.core.tensors.dtypes import FLOAT32, FLOAT64, INT64, is_float
from paddlemap.mappers.common.operands import Tensor
from paddlemap.mappers.math.complex_numbers import get_part_dtype, get_real_part


def _create_full(g: Builder, shape: Value, value: Number, dtype: DType) -> Tensor:
    if dtype.kind == "c":
        return Complex(g.full(shape, value, get_part_dtype(dtype)), g.full(shape, 0, get_part_dtype(dtype)))
    return g.full(shape, value, dtype)


def _create_full_like(g: Builder, x: Tensor, value: Number, dtype: DType | None) -> Tensor:
    if dtype is None and isinstance(x, Complex):
        return Complex(g.full_like(x.real, value), g.full_like(x.real, 0))
    return _create_full(g, g.Shape(get_real_part(x)), value, dtype or get_real_part(x).dtype)


@register("full", "full_with_tensor")
class Full(Mapper):
    def opset7(self, g: Builder, shape: Value, value: Number, *, dtype: DType) -> Tensor:
        return _create_full(g, shape, value, dtype)


@register("zeros", "ones", "empty")
class ZerosOrOnes(Mapper):
    """The contents of an `empty` tensor are unspecified; zeros are used."""

    def opset7(self, g: Builder, shape: Value, *, dtype: DType) -> Tensor:
        return _create_full(g, shape, int(self.op.name == "ones"), dtype)


@register("full_like", "fill")
class FullLike(Mapper):
    def opset7(self, g: Builder, x: Tensor, value: Number, *, dtype: DType | None) -> Tensor:
        return _create_full_like(g, x, value, None if self.op.name == "fill" else dtype)


@register("zeros_like", "ones_like", "empty_like", "fill_zeros_like", "fill_zeros_like2")
class ZerosOrOnesLike(Mapper):
    def opset7(self, g: Builder, x: Tensor, *, dtype: DType | None) -> Tensor:
        return _create_full_like(g, x, int(self.op.name == "ones_like"), dtype)


def build_batch_shape(g: Builder, input: Value, shape: list[Int], input_axis: int, output_axis: int) -> Value:
    """The shape, with one size taken from the input."""
    if not 0 <= output_axis < len(shape):
        raise Unsupported(f"output_dim_idx {output_axis} is out of range for the shape {shape}")
    return g.vector([*shape[:output_axis], g.size(input, input_axis), *shape[output_axis + 1 :]])


@register("full_batch_size_like")
class FullBatchSizeLike(Mapper):
    def opset7(
        self,
        g: Builder,
        input: Value,
        *,
        shape: list[Int],
        value: float,
        dtype: DType,
        input_dim_idx: int,
        output_dim_idx: int,
    ) -> Value:
        return g.full(build_batch_shape(g, input, shape, input_dim_idx, output_dim_idx), value, dtype)


@register("full_int_array")
class FullIntArray(Mapper):
    def opset7(self, g: Builder, *, value: list[int], dtype: DType) -> Value:
        return g.const(value, dtype)


@register("assign_value")
class AssignValue(Mapper):
    def opset7(self, g: Builder, *, shape: list[int], dtype: DType, values: Any = ()) -> Tensor:
        constant = g.const(values, dtype)
        if dtype.kind == "c" and (array := constant.const) is not None:
            return Complex(g.reshape(g.const(array.real), shape), g.reshape(g.const(array.imag), shape))
        return g.reshape(constant, shape)


@register("arange", "range_v2")
class Arange(Mapper):
    """All three numbers are cast to the dtype first, which can change the count. `range_v2` includes its end."""

    def opset7(self, g: Builder, start: Value, end: Value, step: Value, *, dtype: DType | None) -> Value:
        dtype = dtype if dtype and self.program.format == "pir" else start.dtype
        operands = [g.as_scalar(operand) for operand in (start, end, step)]
        operands = [g.cast(operand, dtype) if is_float(operand.dtype) else operand for operand in operands]
        if operands[2].scalar == 0:
            raise Unsupported(f"step is 0 as {dtype}")
        if self.op.name == "arange" and not any(is_float(operand.dtype) for operand in operands):
            range_dtype = operands[0].dtype if len({operand.dtype for operand in operands}) == 1 else INT64
            return g.cast(g.Range(*(g.cast(operand, range_dtype) for operand in operands)), dtype)
        compute_dtype = INT64 if not is_float(dtype) else FLOAT64 if dtype == FLOAT64 else FLOAT32
        first, last, stride = (g.cast(operand, compute_dtype) for operand in operands)
        steps = (last - first) / stride
        count = g.cast(g.Ceil(steps), INT64) if self.op.name == "arange" else g.cast(steps, INT64) + 1
        return g.cast(g.arange(count, compute_dtype) * stride + first, dtype)


def _compute_linspace(g: Builder, start: Value, stop: Value, count: Int, dtype: DType) -> Value:
    """Each half is computed from the nearer endpoint, as in Paddle. The result is not yet rounded to `dtype`."""
    is_constant = start.is_constant and stop.is_constant and isinstance(count, int)
    compute_dtype = FLOAT32 if is_float(dtype) and dtype != FLOAT64 and not is_constant else FLOAT64
    start, stop = (g.cast(g.cast(g.as_scalar(end), dtype), compute_dtype) for end in (start, stop))
    index, last = g.arange(count, compute_dtype), g.cast(count, compute_dtype) - 1
    step = (stop - start) / g.Max(last, 1)
    return g.Where(index * 2 < g.Max(last, 1), start + step * index, stop - step * (last - index))


@register("linspace")
class Linspace(Mapper):
    def opset7(self, g: Builder, start: Value, stop: Value, number: Int, *, dtype: DType | None) -> Value:
        dtype = dtype or start.dtype
        return g.cast(_compute_linspace(g, start, stop, number, dtype), dtype)


@register("logspace")
class Logspace(Mapper):
    def opset7(self, g: Builder, start: Value, stop: Value, num: Int, base: Value, *, dtype: DType) -> Value:
        exponents = _compute_linspace(g, start, stop, num, dtype)
        return g.cast(g.cast(g.cast(g.as_scalar(base), dtype), exponents.dtype) ** exponents, dtype)


@register("meshgrid")
class Meshgrid(Mapper):
    def opset7(self, g: Builder, inputs: list[Value]) -> list[Value]:
        vectors = [g.flatten(vector) for vector in inputs]
        shape = [g.size(vector, 0) for vector in vectors]
        return [
            g.expand(g.unsqueeze(vector, range(1, len(vectors) - axis)), shape) for axis, vector in enumerate(vectors)
        ]
