"""Bit operations. On booleans they are plain logic."""

import numpy as np

from paddlemap import Builder, Mapper, Value, register
from paddlemap.core.tensors.dtypes import BOOL, INT64
from paddlemap.mappers.common.operands import promote_types


def _emit_and_with_bool(operand: Value, mask: Value) -> Value | None:
    """Compute `operand & flag` or `operand & ~flag` arithmetically, as decoders use it. Return None for other masks."""
    inverse = mask.get_producer("Sub")
    flag = inverse.get_input(1) if inverse and inverse.get_input(0).scalar == -1 else mask
    if not (cast := flag.get_producer("Cast")) or cast.get_input(0).dtype != BOOL:
        return None
    low_bit = operand % 2 * flag
    return low_bit if flag is mask else operand - low_bit


@register("bitwise_and", "bitwise_or", "bitwise_xor")
class Bitwise(Mapper):
    limits = "integers need opset 18, except for `and` with a boolean"

    def opset7(self, g: Builder, x: Value, y: Value) -> Value:
        x, y = promote_types(g, x, y)
        op = self.op.name.removeprefix("bitwise_").capitalize()
        if op == "And" and g.opset < 18:
            for operand, mask in ((x, y), (y, x)):
                if (masked := _emit_and_with_bool(operand, mask)) is not None:
                    return masked
        return g.emit(op if x.dtype == BOOL else f"Bitwise{op}", [x, y])[0]


@register("bitwise_not")
class BitwiseNot(Mapper):
    def opset7(self, g: Builder, x: Value) -> Value:
        return ~x if x.dtype == BOOL else g.const(np.invert(x.dtype.type(0))) - x


def _lookup_by_shift(g: Builder, shift: Value, table: list[int]) -> Value:
    """The table's entry for each shift, modulo 2**64. The last entry is for all shifts out of range."""
    shift, last = g.cast(shift, INT64), len(table) - 1
    entries = np.array([entry % 2**64 for entry in table], np.uint64).view(INT64)
    return g.Gather(entries, g.Where((shift < 0) | (shift > last), last, shift))


@register("bitwise_left_shift")
class LeftShift(Mapper):
    """Emits a multiplication, since ONNX's BitShift takes no signed integers."""

    ignores = ("is_arithmetic",)

    def opset9(self, g: Builder, x: Value, y: Value) -> Value:
        factors = [2**bit for bit in range(8 * x.dtype.itemsize)]
        return g.cast(g.cast(x, INT64) * _lookup_by_shift(g, y, [*factors, 0]), x.dtype)


@register("bitwise_right_shift")
class RightShift(Mapper):
    def opset9(self, g: Builder, x: Value, y: Value, *, is_arithmetic: bool) -> Value:
        bits, x_int64 = 8 * x.dtype.itemsize, g.cast(x, INT64)
        # Shift the lower bits by division, then add the shifted value of the top bit.
        top_bit = g.cast(x_int64 < 0 if x.dtype.kind == "i" else x_int64 >= 2 ** (bits - 1), INT64)
        top_value = 2 ** (bits - 1) * (-1 if x.dtype.kind == "i" else 1)
        low_bits = x_int64 - top_bit * top_value
        divisors = [2**bit for bit in range(bits - 1)]
        shifted_low_bits = (
            low_bits / _lookup_by_shift(g, y, [*divisors, 1]) * _lookup_by_shift(g, y, [1] * (bits - 1) + [0])
        )
        shifted_top_values = [(top_value if is_arithmetic else abs(top_value)) >> bit for bit in range(bits)]
        return g.cast(
            shifted_low_bits
            + top_bit * _lookup_by_shift(g, y, [*shifted_top_values, -(is_arithmetic and top_value < 0)]),
            x.dtype,
        )
