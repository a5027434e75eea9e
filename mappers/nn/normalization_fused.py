"""RMS normalization, and the normalizations that Paddle fuses with a residual connection."""

from paddlemap import Builder, Mapper, Unsupported, Value, Values, register
from paddlemap.core.tensors.dtypes import INT8
from paddlemap.mappers.common.operands import upcast_to_float32
from paddlemap.mappers.common.windows import round_half_away
from paddlemap.mappers.nn.dropout import apply_dropout
from paddlemap.mappers.nn.normalization import emit_layer_norm, emit_rms_norm


@register("rms_norm")
class RmsNorm(Mapper):
    def opset7(
        self, g: Builder, x: Value, scale: Value | None, *, epsilon: float, normalized_shape: list[int] | None
    ) -> Values:
        return (emit_rms_norm(g, x, scale, -len(normalized_shape or [1]), epsilon),)


@register("fast_ln", "fast_rms_norm", "fused_rms_norm_ext")
class LastAxisNorm(Mapper):
    """The result has the dtype of the scale."""

    def opset7(self, g: Builder, x: Value, scale: Value, bias: Value | None, *, epsilon: float) -> Values:
        x = x if x.dtype == scale.dtype else upcast_to_float32(g, x)
        if self.op.name == "fast_ln":
            return (g.cast(emit_layer_norm(g, x, scale, bias, -1, epsilon), scale.dtype),)
        return (g.cast(emit_rms_norm(g, x, scale, -1, epsilon), scale.dtype),)


@register("fused_rms_norm_quant", "fused_bias_residual_layernorm")
class ResidualNorm(Mapper):
    """Normalizes x + bias + residual, which is the second result, and may quantize the first."""

    limits = "a bias only together with a residual; quantization only to int8"

    def opset7(
        self,
        g: Builder,
        x: Value,
        bias: Value | None,
        residual: Value | None,
        norm_weight: Value | None,
        norm_bias: Value | None,
        *,
        epsilon: float,
        begin_norm_axis: int,
        residual_alpha: float = 1,
        quant_scale: float = -1,
        quant_round_type: int = 0,
        quant_max_bound: float = 0,
        quant_min_bound: float = 0,
    ) -> Values:
        if residual is not None:
            x = x + residual * residual_alpha
            if bias is not None:
                x = x + g.reshape(bias, g.sizes(x)[x.normalize_axis(begin_norm_axis) :])
        elif bias is not None:
            raise Unsupported("bias is set without a residual, on which Paddle's kernels disagree; add the bias to x")
        if self.op.name != "fused_bias_residual_layernorm":
            y = emit_rms_norm(g, x, norm_weight, begin_norm_axis, epsilon)
            if norm_bias is not None:
                y = y + g.reshape(g.cast(norm_bias, y.dtype), g.sizes(x)[x.normalize_axis(begin_norm_axis) :])
        elif residual is not None and norm_weight is None and norm_bias is None:
            y = x
        else:
            y = emit_layer_norm(g, x, norm_weight, norm_bias, begin_norm_axis, epsilon)
        if quant_scale > 0:
            if quant_max_bound != 127:
                raise Unsupported(f"quant_max_bound is {quant_max_bound}; only 127 (int8) is supported")
            scaled = upcast_to_float32(g, y) * (quant_max_bound * quant_scale)
            rounded = round_half_away(g, scaled) if quant_round_type else g.Round(scaled)
            y = g.cast(g.Clip(rounded, quant_min_bound, quant_max_bound), INT8)
        return (y,) if residual is None else (y, x)


@register("fused_bias_dropout_residual_layer_norm")
class DropoutResidualLayerNorm(Mapper):
    limits = "inference mode only"
    ignores = ("dropout_fix_seed", "dropout_seed")

    def opset7(
        self,
        g: Builder,
        x: Value,
        residual: Value,
        bias: Value | None,
        ln_scale: Value | None,
        ln_bias: Value | None,
        *,
        dropout_rate: float,
        is_test: bool,
        dropout_implementation: str,
        ln_epsilon: float,
    ) -> Values:
        residual_sum = residual + apply_dropout(
            g, x if bias is None else x + bias, dropout_rate, dropout_implementation, is_test
        )
        return emit_layer_norm(g, residual_sum, ln_scale, ln_bias, -1, ln_epsilon), residual_sum
