"""Linear layers whose weights alone are quantized, and stored in the order that GPU kernels read."""

from functools import partial

import numpy as np

from paddlemap import Builder, DType, Mapper, Unsupported, Value, register
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dtypes import Array
from paddlemap.core.tensors.weights import LazyTensor
from paddlemap.mappers.common.operands import lookup_option
from paddlemap.mappers.quantization.linear import dequantize_value

_TILE = 64
_ROW_MAJOR_ARCH = 70
_TILED_ARCHS = (75, 80, 86, 89, 90)


def _unpack_weight(bits: int, is_tiled: bool, rows: int, columns: int, packed: Array) -> Array:
    codes: Array = packed.reshape(-1).view(np.uint8)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], -1)
    # Each 32-bit word holds its even elements and then its odd ones, shifted to be unsigned.
    values = (codes - np.uint8(1 << bits - 1)).view(np.int8).reshape(-1, 2, 16 // bits).swapaxes(1, 2)
    if not is_tiled:
        return values.reshape(rows, columns)
    # Adjacent columns are interleaved tile by tile, and pairs of rows are distributed over four threads.
    by_column = values.reshape(-1, rows // _TILE, 16 // bits, _TILE).swapaxes(1, 2)
    return by_column.reshape(columns, -1, 4, 16 // bits, 2).swapaxes(2, 3).reshape(columns, rows).T


def _dequantize_weight(
    g: Builder, weight: Value, scale: Value, bits: int, arch: int, group_size: int, dtype: DType
) -> Value:
    rows, columns = weight.known_size(1), weight.known_size(0) * 8 // bits
    if weight.data is None or weight.dtype != dtypes.INT8:
        raise Unsupported("the weight is not an int8 constant")
    if arch not in (_ROW_MAJOR_ARCH, *_TILED_ARCHS) or rows % _TILE or columns % 16:
        raise Unsupported(f"the packing of a {weight} weight for architecture {arch} is unknown")
    unpack = partial(_unpack_weight, bits, arch in _TILED_ARCHS, rows, columns)
    quantized = g.const(LazyTensor(dtypes.INT8, (rows, columns), unpack, [weight.data]))
    quantized.name = weight.name
    if group_size <= 0:
        return g.cast(dequantize_value(g, quantized, scale, 1), dtype)
    steps = g.Gather(scale, g.arange(rows) / group_size) if rows % group_size else scale
    grouped = g.reshape(dequantize_value(g, quantized, g.const(1, dtype), None), [g.size(steps, 0), -1, columns])
    return g.reshape(grouped * g.cast(steps, dtype)[:, None], [rows, columns])


@register("weight_only_linear")
class WeightOnlyLinear(Mapper):
    limits = "constant weights, packed for CUDA architectures 70 to 90"

    def opset13(
        self,
        g: Builder,
        x: Value,
        weight: Value,
        bias: Value | None,
        weight_scale: Value,
        *,
        weight_dtype: str,
        arch: int = 80,
        group_size: int = -1,
    ) -> Value:
        bits = lookup_option("weight_dtype", weight_dtype, {"int8": 8, "int4": 4})
        result = g.MatMul(x, _dequantize_weight(g, weight, weight_scale, bits, arch, group_size, x.dtype))
        return result if bias is None else result + bias


@register("weight_dequantize")
class WeightDequantize(Mapper):
    limits = "constant weights, packed for CUDA architectures 75 to 90"

    def opset13(
        self, g: Builder, x: Value, scale: Value, *, algo: str, out_dtype: DType | None, group_size: int = -1
    ) -> Value:
        bits = lookup_option("algo", algo, {"weight_only_int8": 8, "weight_only_int4": 4})
        return _dequantize_weight(g, x, scale, bits, _TILED_ARCHS[0], group_size, out_dtype or scale.dtype)


@register("apply_per_channel_scale")
class ApplyPerChannelScale(Mapper):
    def opset7(self, g: Builder, x: Value, scales: Value) -> Value:
        return x * scales
