"""Operand helpers: broadcasting, type promotion, axes and enumerated attributes."""

from collections.abc import Mapping
from typing import TypeVar

from paddlemap import Builder, Complex, Unsupported, Value
from paddlemap.core.paddle_ir.program import Program
from paddlemap.core.tensors import dtypes
from paddlemap.mappers.common.indices import align_to_axis

type Tensor = Value | Complex
T = TypeVar("T")


def is_paddle_1(program: Program) -> bool:
    """A development build has version 0.0.0, but from Paddle 2 on it records operator versions."""
    return program.format == "legacy" and program.version < (2,) and not program.op_versions


def align_operands(g: Builder, x: Value, y: Value, axis: int = -1) -> tuple[Value, Value]:
    """Promote to one dtype. For legacy broadcasting, align the lower-rank operand to `axis` of the higher-rank one."""
    x, y = promote_types(g, x, y)
    if axis == -1 or x.rank == y.rank:
        return x, y
    lower_rank, higher_rank = (x, y) if x.rank < y.rank else (y, x)
    if not 0 <= axis <= higher_rank.rank:
        raise Unsupported(f"axis {axis} is out of range for {higher_rank}")
    aligned_rank = higher_rank.rank - axis
    reshaped = g.squeeze(
        g.unsqueeze(lower_rank, range(lower_rank.rank, aligned_rank)), range(aligned_rank, lower_rank.rank)
    )
    return (reshaped, y) if lower_rank is x else (x, reshaped)


def promote_types(g: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    """Cast to a common dtype. Precedence: float over integer over bool, then rank above 0, then the wider dtype."""
    if x.dtype == y.dtype:
        return x, y
    dtype = max(
        (x, y), key=lambda v: (dtypes.is_float(v.dtype), v.dtype != bool, v.shape != (), v.dtype.itemsize)
    ).dtype
    if {x.dtype, y.dtype} == {dtypes.FLOAT16, dtypes.BFLOAT16}:
        dtype = dtypes.FLOAT32
    return g.cast(x, dtype), g.cast(y, dtype)


def cast_to_float(g: Builder, x: Value) -> Value:
    """Paddle computes real functions of integers in float32."""
    return x if dtypes.is_float(x.dtype) else g.cast(x, dtypes.FLOAT32)


def upcast_to_float32(g: Builder, x: Value) -> Value:
    """Cast to float32 unless `x` is float64. Paddle computes multi-step formulas on 16-bit floats in float32."""
    return x if x.dtype == dtypes.FLOAT64 else g.cast(x, dtypes.FLOAT32)


def resolve_axis(g: Builder, x: Value, axis: int, flatten: bool = False) -> tuple[Value, int]:
    """Return `x`, flattened if requested or of rank 0, and the non-negative `axis`."""
    return (g.flatten(x), 0) if flatten or x.shape == () else (x, x.normalize_axis(axis))


def create_axis_indices(g: Builder, x: Value, axis: int) -> Value:
    """Return 0, 1, 2... along `axis`, shaped to broadcast against `x`."""
    return align_to_axis(g, g.arange(g.size(x, axis)), x.normalize_axis(axis), x.rank)


def lookup_option[T](name: str, key: str, options: Mapping[str, T]) -> T:
    if key not in options:
        raise Unsupported(f"{name} is {key!r}, not one of {', '.join(map(repr, options))}")
    return options[key]
