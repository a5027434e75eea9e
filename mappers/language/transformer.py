"""The fused transformer layers of paddle.incubate, decomposed into standard operators."""

from collections.abc import Callable

from paddlemap import Builder, Mapper, Unsupported, Value, Values, register
from paddlemap.mappers.common.operands import lookup_option
from paddlemap.mappers.language.attention import compute_attention_weights, transpose_heads
from paddlemap.mappers.nn.dropout import apply_dropout
from paddlemap.mappers.nn.normalization import emit_layer_norm

_LIMITS = "inference mode only; one device"
_ACTIVATIONS: dict[str, Callable[[Builder, Value], Value]] = {
    "relu": lambda g, x: g.Relu(x),
    "gelu": lambda g, x: g.Gelu(x),
}
_GATES: dict[str, Callable[[Builder, Value], Value]] = {
    "geglu": _ACTIVATIONS["gelu"],
    "swiglu": lambda g, x: x * g.Sigmoid(x),
}


def _add_bias(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


def _check_single_device(ring_id: int) -> None:
    if ring_id != -1:
        raise Unsupported(f"ring_id is {ring_id}: the layer is sharded over devices; save the merged model")


@register("fused_attention")
class FusedAttention(Mapper):
    limits = _LIMITS
    ignores = ("attn_dropout_fix_seed", "attn_dropout_seed", "dropout_fix_seed", "dropout_seed")

    def opset7(
        self,
        g: Builder,
        x: Value,
        ln_scale: Value | None,
        ln_bias: Value | None,
        qkv_weight: Value,
        qkv_bias: Value | None,
        cache_kv: Value | None,
        src_mask: Value | None,
        out_linear_weight: Value,
        out_linear_bias: Value | None,
        ln_scale_2: Value | None,
        ln_bias_2: Value | None,
        *,
        pre_layer_norm: bool,
        epsilon: float,
        ln_epsilon: float,
        attn_dropout_rate: float,
        attn_dropout_implementation: str,
        dropout_rate: float,
        dropout_implementation: str,
        is_test: bool = False,
        attn_dropout_is_test: bool = False,
        dropout_is_test: bool = False,
        num_heads: int = -1,
        transpose_qkv_wb: bool = False,
        add_residual: bool = True,
        ring_id: int = -1,
    ) -> Values:
        _check_single_device(ring_id)
        if not transpose_qkv_wb:  # [3, heads, head size, width]
            num_heads = qkv_weight.known_size(1)
            qkv_weight = g.transpose(g.Flatten(qkv_weight, axis=3), [1, 0])
        y = emit_layer_norm(g, x, ln_scale, ln_bias, -1, epsilon) if pre_layer_norm else x
        qkv = _add_bias(g.MatMul(y, qkv_weight), None if qkv_bias is None else g.flatten(qkv_bias))
        q, k, v = (transpose_heads(g, g.Reshape(part, [0, 0, num_heads, -1])) for part in g.split(qkv, 3, -1))
        if cache_kv is not None:
            k, v = g.concat([cache_kv[0], k], 2), g.concat([cache_kv[1], v], 2)
        weights = compute_attention_weights(g, q, k, bias=src_mask)
        weights = apply_dropout(
            g, weights, attn_dropout_rate, attn_dropout_implementation, is_test or attn_dropout_is_test
        )
        y = g.MatMul(g.Reshape(transpose_heads(g, g.MatMul(weights, v)), [0, 0, -1]), out_linear_weight)
        y = apply_dropout(
            g, _add_bias(y, out_linear_bias), dropout_rate, dropout_implementation, is_test or dropout_is_test
        )
        y = x + y if add_residual else y
        y = y if pre_layer_norm else emit_layer_norm(g, y, ln_scale_2, ln_bias_2, -1, ln_epsilon)
        return *[None] * 18, g.stack([k, v], 0), y


@register("fused_feedforward")
class FusedFeedForward(Mapper):
    limits = _LIMITS
    ignores = tuple(f"dropout{n}_{name}" for n in "12" for name in ("seed", "seed_val", "fix_seed"))

    def opset7(
        self,
        g: Builder,
        x: Value,
        linear1_weight: Value,
        linear1_bias: Value | None,
        linear2_weight: Value,
        linear2_bias: Value | None,
        ln1_scale: Value | None,
        ln1_bias: Value | None,
        ln2_scale: Value | None,
        ln2_bias: Value | None,
        *,
        pre_layer_norm: bool,
        ln1_epsilon: float,
        ln2_epsilon: float,
        act_method: str,
        dropout1_prob: float,
        dropout2_prob: float,
        dropout1_implementation: str,
        dropout2_implementation: str,
        is_test: bool = False,
        dropout1_is_test: bool = False,
        dropout2_is_test: bool = False,
        add_residual: bool = True,
        ring_id: int = -1,
    ) -> Values:
        _check_single_device(ring_id)
        y = emit_layer_norm(g, x, ln1_scale, ln1_bias, -1, ln1_epsilon) if pre_layer_norm else x
        y = lookup_option("act_method", act_method, _ACTIVATIONS)(
            g, _add_bias(g.MatMul(y, linear1_weight), linear1_bias)
        )
        y = apply_dropout(g, y, dropout1_prob, dropout1_implementation, is_test or dropout1_is_test)
        y = _add_bias(g.MatMul(y, linear2_weight), linear2_bias)
        y = apply_dropout(g, y, dropout2_prob, dropout2_implementation, is_test or dropout2_is_test)
        y = x + y if add_residual else y
        return (y if pre_layer_norm else emit_layer_norm(g, y, ln2_scale, ln2_bias, -1, ln2_epsilon),)


@register("fused_bias_act")
class BiasActivation(Mapper):
    limits = "no quantized input or output"
    ignores = ("compute_dtype", "quant_round_type", "quant_max_bound", "quant_min_bound")

    def opset7(self, g: Builder, x: Value, bias: Value | None, *, act_method: str, quant_scale: float) -> Value:
        if quant_scale > 0:
            raise Unsupported(f"quant_scale is {quant_scale}, but a quantized output is unsupported")
        activation, x = lookup_option("act_method", act_method, _ACTIVATIONS | _GATES), _add_bias(x, bias)
        if act_method not in _GATES:
            return activation(g, x)
        gate, value = g.split(x, 2, -1)
        return activation(g, gate) * value
