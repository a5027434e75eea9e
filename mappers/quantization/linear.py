"""Quantized models, as QuantizeLinear and DequantizeLinear with int8 weights.

Paddle simulates symmetric quantization in floats. Its scale is the largest magnitude, and ONNX's is the step size.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from paddlemap import Builder, Mapper, Unsupported, Value, Values, register
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.dtypes import Array
from paddlemap.core.tensors.weights import LazyTensor
from paddlemap.mappers.common.indices import align_to_axis
from paddlemap.mappers.common.windows import round_half_away

_FLOAT8_RANGES = (448, 57344)
_TRAINING_STATE = ("in_accum", "in_state", "moving_rate", "iter", "window_size")


class _QuantizationRange(NamedTuple):
    """The integer range and rounding mode of a quantized tensor."""

    qmax: int
    ties_away: bool  # this rounding also keeps the range symmetric
    axis: int | None = None  # the channel axis of per-channel scales

    @property
    def qmin(self) -> int:
        return -self.qmax if self.ties_away else -self.qmax - 1


def _compute_qmax(bits: int) -> int:
    if not 2 <= bits <= 31:
        raise Unsupported(f"bit_length {bits} is out of range")
    return (1 << bits - 1) - 1


def _check_scale(scale: Value, x: Value, axis: int | None) -> None:
    count, expected_count = dimensions.multiply_dims(scale.dims), 1 if axis is None else x.dims[x.normalize_axis(axis)]
    if isinstance(count, int) and isinstance(expected_count, int) and count not in (1, expected_count):
        raise Unsupported(f"found {count} scales for {x}, expected {expected_count}; group scales are unsupported")


def _broadcast_scale(g: Builder, scale: Value, x: Value, axis: int | None) -> Value:
    """A scale that broadcasts against x."""
    return g.as_scalar(scale) if axis is None else align_to_axis(g, g.flatten(scale), x.normalize_axis(axis), x.rank)


def _emit_qdq_node(g: Builder, op: str, x: Value, step: Value, axis: int | None) -> Value:
    if g.opset > 27:
        raise Unsupported(f"ONNX Runtime has no {op} past opset 27; export with --opset 27 or lower")
    if axis is None or dimensions.multiply_dims(step.dims) == 1:
        step, axis = g.as_scalar(step), None
    else:
        step, axis = g.flatten(step), x.normalize_axis(axis)
    zero_point = g.full_like(step, 0, dtypes.INT8)
    return g.emit(op, [x, g.cast(step, dtypes.FLOAT32), zero_point], {"axis": axis})[0]


def _quantize_array(quant_range: _QuantizationRange, x: Array, factor: Array) -> Array:
    scaled = (x * factor).astype(np.float64)
    quantized = np.trunc(scaled + np.copysign(0.5, scaled)) if quant_range.ties_away else np.round(scaled)
    return np.asarray(np.clip(quantized, quant_range.qmin, quant_range.qmax))


def _has_frequent_ties(step: Value) -> bool:
    """Return True if half steps may be short binary fractions. Otherwise ties depend on rounding in Paddle too."""
    return (array := step.const) is None or bool((np.frexp(array)[0] * 4096 % 1 == 0).any())


def _quantize_value(g: Builder, x: Value, scale: Value, quant_range: _QuantizationRange) -> Value:
    """Return the quantized integers, in the dtype of `x`."""
    _check_scale(scale, x, quant_range.axis)
    scale = _broadcast_scale(g, g.cast(scale, x.dtype), x, quant_range.axis)
    if scale.is_constant:
        scale = g.Where(scale > 1e-30, scale, scale + 1e-6)
    else:
        scale = g.Max(scale, float(np.finfo(x.dtype).tiny) * quant_range.qmax)
    step, factor, fits_int8 = scale / quant_range.qmax, 1 / scale * quant_range.qmax, quant_range.qmax <= 127
    if x.data is not None and factor.data is not None and (shape := dimensions.get_static_shape(x.shape)) is not None:
        quantized = LazyTensor(
            dtypes.INT8 if fits_int8 else x.dtype, shape, partial(_quantize_array, quant_range), [x.data, factor.data]
        )
        constant = g.const(quantized)
        constant.name = x.name
        return g.cast(constant, x.dtype)
    if not fits_int8 or x.dtype == dtypes.FLOAT64 or (quant_range.ties_away and _has_frequent_ties(step)):
        scaled = g.Clip(x * factor, quant_range.qmin, quant_range.qmax)
        rounded = round_half_away(g, scaled) if quant_range.ties_away else g.Round(scaled)
        return g.cast(g.cast(rounded, dtypes.INT8), x.dtype) if fits_int8 else rounded
    clipped = x
    if quant_range.qmax < 127 or (quant_range.qmin > -128 and not x.get_producer("Relu")):
        low, high = step * quant_range.qmin, step * quant_range.qmax
        clipped = g.Clip(x, low, high) if quant_range.axis is None else g.Min(g.Max(x, low), high)
    return g.cast(_emit_qdq_node(g, "QuantizeLinear", g.cast(clipped, dtypes.FLOAT32), step, quant_range.axis), x.dtype)


def _as_int8(g: Builder, x: Value) -> Value | None:
    """Return `x` as int8 if its values are known to fit. Some tools store quantized weights as floats."""
    if node := x.get_producer("Cast"):
        x = node.get_input(0)
    if x.dtype == dtypes.INT8:
        return x
    array = x.const
    with np.errstate(invalid="ignore"):
        if array is None or (array != array.astype(np.int8)).any():
            return None
    int8_value = g.cast(x, dtypes.INT8)
    int8_value.name = int8_value.name or x.name
    return int8_value


def dequantize_value(g: Builder, x: Value, step: Value, axis: int | None) -> Value:
    """x * step, in the dtype of the step."""
    _check_scale(step, x, axis)
    if step.dtype != dtypes.FLOAT64:
        if (quantized := _as_int8(g, x)) is not None:
            return g.cast(_emit_qdq_node(g, "DequantizeLinear", quantized, step, axis), step.dtype)
        if (float_result := _dequantize_operands(g, x, step, axis)) is not None:
            return float_result
    return g.cast(x, step.dtype) * _broadcast_scale(g, step, x, axis)


def _dequantize_operands(g: Builder, x: Value, step: Value, axis: int | None) -> Value | None:
    """Early tools dequantize the result of an integer Conv or MatMul; runtimes expect dequantized operands."""
    node = x.get_producer("Conv", "MatMul")
    if node is None or len(node.inputs) != 2 or x.dtype != dtypes.FLOAT32 or not node.get_input(1).is_constant:
        return None
    activation, weight = (_as_int8(g, operand) for operand in node.operands)
    quantizer = None if activation is None else activation.get_producer("QuantizeLinear")
    if (
        activation is None
        or weight is None
        or quantizer is None
        or quantizer.get_input(1).shape != ()
        or weight.rank < 2
    ):
        return None
    channels, weight_axis = (1, 0) if node.op == "Conv" else (x.rank - 1, weight.rank - 1)
    if axis is not None and x.normalize_axis(axis) != channels:
        return None
    activation_step = quantizer.get_input(1)
    operands = (
        dequantize_value(g, activation, activation_step, None),
        dequantize_value(g, weight, step / activation_step, None if axis is None else weight_axis),
    )
    return g.emit(node.op, operands, node.attrs)[0]


def _check_inference(is_test: bool) -> None:
    if not is_test:
        raise Unsupported("is_test is False, so the scale is updated; call eval() on the layer before saving")


@register("quantize_linear", "dequantize_linear")
class Linear(Mapper):
    """Paddle reads neither the zero point nor qmin."""

    limits = "inference mode only; no float8"
    ignores = ("zero_point", "qmin", *_TRAINING_STATE)

    def opset10(
        self,
        g: Builder,
        x: Value,
        scale: Value,
        *,
        quant_axis: int,
        bit_length: int,
        qmax: int | None,
        round_type: int,
        is_test: bool,
        only_observer: bool,
    ) -> Values:
        if only_observer:
            return (x,)
        if qmax in _FLOAT8_RANGES:
            raise Unsupported(f"qmax is {qmax}, but float8 is unsupported")
        quant_range = _QuantizationRange(
            qmax or _compute_qmax(bit_length), round_type != 0, None if quant_axis < 0 else quant_axis
        )
        if self.op.name == "dequantize_linear":
            return (dequantize_value(g, x, scale / quant_range.qmax, quant_range.axis),)
        _check_inference(is_test)
        return (_quantize_value(g, x, scale, quant_range),)


def _emit_fake_quantize(g: Builder, name: str, x: Value, scale: Value, quant_range: _QuantizationRange) -> Values:
    quantized = _quantize_value(g, x, scale, quant_range)
    if "dequantize" in name:
        quantized = dequantize_value(g, quantized, g.cast(scale, x.dtype) / quant_range.qmax, quant_range.axis)
    return quantized, g.flatten(scale)


@register(
    "fake_quantize_range_abs_max",
    "fake_quantize_moving_average_abs_max",
    "fake_quantize_dequantize_moving_average_abs_max",
)
class StaticFakeQuantize(Mapper):
    limits = "inference mode only"
    ignores = _TRAINING_STATE

    def opset10(
        self, g: Builder, x: Value, in_scale: Value, *, bit_length: int, is_test: bool, round_type: int = 1
    ) -> Values:
        _check_inference(is_test)
        return _emit_fake_quantize(
            g, self.op.name, x, in_scale, _QuantizationRange(_compute_qmax(bit_length), round_type != 0)
        )


@register(
    "fake_quantize_abs_max",
    "fake_quantize_dequantize_abs_max",
    "fake_channel_wise_quantize_abs_max",
    "fake_channel_wise_quantize_dequantize_abs_max",
)
class DynamicFakeQuantize(Mapper):
    """The scale is the tensor's largest magnitude, so on a weight everything folds."""

    def opset10(self, g: Builder, x: Value, *, bit_length: int, quant_axis: int = 0, round_type: int = 1) -> Values:
        axis = x.normalize_axis(quant_axis) if "channel" in self.op.name else None
        reduced_axes = [other_axis for other_axis in range(x.rank) if other_axis != axis]
        scale = g.ReduceMax(g.Abs(x), reduced_axes, keepdims=0) if reduced_axes else g.Abs(x)
        return _emit_fake_quantize(
            g, self.op.name, x, scale, _QuantizationRange(_compute_qmax(bit_length), round_type != 0, axis)
        )

    @classmethod
    def get_min_opset(cls, name: str) -> int:
        return 13 if "channel_wise_quantize_dequantize" in name else 10


@register("fake_dequantize_max_abs", "dequantize_abs_max")
class Dequantize(Mapper):
    def opset10(self, g: Builder, x: Value, scale: Value, *, max_range: float) -> Value:
        return dequantize_value(g, x, scale / max_range, None)


@register("fake_channel_wise_dequantize_max_abs")
class DequantizeChannels(Mapper):
    """With two scales, the first is for a matmul's weight channels and the second for its activation."""

    def opset13(
        self, g: Builder, x: Value, scales: list[Value], *, quant_bits: list[int], quant_axis: int, x_num_col_dims: int
    ) -> Value:
        if len(scales) not in (1, 2) or len(quant_bits) < len(scales):
            raise Unsupported(f"{len(scales)} scales do not go with quant_bits {quant_bits}")
        step = scales[0] / _compute_qmax(quant_bits[0])
        if len(scales) == 1:
            return dequantize_value(g, x, step, quant_axis)
        return dequantize_value(g, x, step * (g.as_scalar(scales[1]) / _compute_qmax(quant_bits[1])), x_num_col_dims)


@register("moving_average_abs_max_scale")
class Observer(Mapper):
    ignores = _TRAINING_STATE

    def opset7(self, g: Builder, x: Value) -> Values:
        return (x,)


@register("dequantize_log")
class DequantizeLog(Mapper):
    """A negative code stands for the negative of entry code + 128."""

    def opset7(self, g: Builder, x: Value, dict: Value) -> Value:
        table = g.flatten(dict)[:128]
        return g.Gather(g.concat([-table, table], 0), g.cast(x, dtypes.INT32) + 128)
