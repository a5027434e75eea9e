"""Activations."""

from paddlemap import Builder, Mapper, Unsupported, Value, register
from paddlemap.mappers.common.indices import require_positive
from paddlemap.mappers.nn.adaptive_pooling import clamp_maximum

_DIRECT_OPS = {"relu": "Relu", "sigmoid": "Sigmoid", "softsign": "Softsign", "tanh": "Tanh"}


@register(*_DIRECT_OPS)
class DirectActivation(Mapper):
    def opset7(self, g: Builder, x: Value) -> Value:
        return g.emit(_DIRECT_OPS[self.op.name], [x])[0]


@register("swish", "silu")
class Swish(Mapper):
    """x * sigmoid(beta * x). Paddle 2.6 dropped beta, so it is optional."""

    def opset7(self, g: Builder, x: Value, *, beta: float = 1.0) -> Value:
        return x * g.Sigmoid(x * beta)


@register("swiglu")
class SwiGlu(Mapper):
    def opset7(self, g: Builder, x: Value, y: Value | None) -> Value:
        if y is None:
            x, y = g.split(x, 2, axis=-1)
        return x * g.Sigmoid(x) * y


@register("hardswish")
class HardSwish(Mapper):
    def opset7(self, g: Builder, x: Value, *, offset: float = 3, scale: float = 6, threshold: float = 6) -> Value:
        if (offset, scale, threshold) == (3, 6, 6):
            return g.HardSwish(x)
        return x * g.Clip(x + offset, 0, threshold) / scale


@register("hardsigmoid")
class HardSigmoid(Mapper):
    def opset7(self, g: Builder, x: Value, *, slope: float, offset: float) -> Value:
        return g.HardSigmoid(x, alpha=slope, beta=offset)


@register("relu6")
class Relu6(Mapper):
    def opset7(self, g: Builder, x: Value, *, threshold: float = 6) -> Value:
        return g.Clip(x, 0, threshold)


@register("hardtanh")
class HardTanh(Mapper):
    def opset7(self, g: Builder, x: Value, *, t_min: float, t_max: float) -> Value:
        return g.Clip(x, t_min, t_max)


@register("leaky_relu")
class LeakyRelu(Mapper):
    """The operator's first revision was max(x, slope * x), which differs for a slope above 1."""

    def opset7(self, g: Builder, x: Value, *, negative_slope: float) -> Value:
        if negative_slope > 1 and self.program.format == "legacy" and not self.program.op_versions.get("leaky_relu"):
            return g.Max(x, x * negative_slope)
        return g.LeakyRelu(x, alpha=negative_slope)


@register("rrelu")
class RandomRelu(Mapper):
    limits = "inference mode only"

    def opset7(self, g: Builder, x: Value, *, lower: float, upper: float, is_test: bool) -> Value:
        if not is_test:
            raise Unsupported("is_test is False (training mode); call eval() on the layer before saving")
        return g.LeakyRelu(x, alpha=(lower + upper) / 2)


@register("prelu")
class ParametricRelu(Mapper):
    def opset7(self, g: Builder, x: Value, alpha: Value, *, mode: str, data_format: str) -> Value:
        if mode == "element":
            return g.PRelu(x, g.reshape(alpha, g.sizes(x)[1:]))
        trailing_rank = x.rank - 2 if mode == "channel" and data_format.startswith("NC") else 0
        return g.PRelu(x, g.reshape(alpha, [-1, *[1] * trailing_rank] if x.rank else []))


@register("elu")
class Elu(Mapper):
    def opset7(self, g: Builder, x: Value, *, alpha: float) -> Value:
        return g.Elu(x, alpha=alpha)


@register("celu")
class Celu(Mapper):
    def opset7(self, g: Builder, x: Value, *, alpha: float) -> Value:
        """Paddle selects by the sign of x, and ONNX adds a maximum and a minimum; they agree for a positive alpha."""
        return g.Celu(x, alpha=alpha) if alpha > 0 else g.Where(x < 0, (g.Exp(x / alpha) - 1) * alpha, x)


@register("selu")
class Selu(Mapper):
    def opset7(self, g: Builder, x: Value, *, scale: float, alpha: float) -> Value:
        return g.Selu(x, gamma=scale, alpha=alpha)


@register("gelu")
class Gelu(Mapper):
    def opset7(self, g: Builder, x: Value, *, approximate: bool) -> Value:
        return g.Gelu(x, approximate="tanh" if approximate else None)


def emit_softplus(g: Builder, x: Value, threshold: float) -> Value:
    """Paddle gives x itself above the threshold. From 20 on, so does the formula, to nine digits."""
    return g.Softplus(x) if threshold >= 20 else g.Where(x > threshold, x, g.Softplus(x))


@register("softplus")
class Softplus(Mapper):
    def opset7(self, g: Builder, x: Value, *, beta: float, threshold: float) -> Value:
        return emit_softplus(g, x * beta, threshold) / beta


@register("soft_relu")
class SoftRelu(Mapper):
    def opset7(self, g: Builder, x: Value, *, threshold: float) -> Value:
        return g.Softplus(g.Clip(x, -threshold, threshold))


@register("mish")
class Mish(Mapper):
    def opset7(self, g: Builder, x: Value, *, lambda_: float = 20) -> Value:
        return g.Mish(x) if lambda_ >= 20 else x * g.Tanh(emit_softplus(g, x, lambda_))


@register("logsigmoid")
class LogSigmoid(Mapper):
    def opset7(self, g: Builder, x: Value) -> Value:
        return -g.Softplus(-x)


@register("stanh")
class ScaledTanh(Mapper):
    def opset7(self, g: Builder, x: Value, *, scale_a: float, scale_b: float) -> Value:
        return g.Tanh(x * scale_a) * scale_b


@register("tanh_shrink")
class TanhShrink(Mapper):
    def opset7(self, g: Builder, x: Value) -> Value:
        return x - g.Tanh(x)


@register("hardshrink")
class HardShrink(Mapper):
    """Paddle 3.1 began to keep the threshold itself."""

    def opset7(self, g: Builder, x: Value, *, threshold: float) -> Value:
        is_kept = g.Abs(x) >= threshold if self.program.version >= (3, 1) else g.Abs(x) > threshold
        return x * g.cast(is_kept, x.dtype)


@register("softshrink")
class SoftShrink(Mapper):
    """Paddle multiplies both branches by their masks, so an infinity gives NaN."""

    def opset7(self, g: Builder, x: Value, *, threshold: float) -> Value:
        return x - g.Clip(x, -threshold, threshold) + (x - x)


@register("thresholded_relu")
class ThresholdedRelu(Mapper):
    """Paddle multiplies by a mask, so -inf and NaN give NaN."""

    def opset7(self, g: Builder, x: Value, *, threshold: float, value: float = 0) -> Value:
        mask = g.cast(x > threshold, x.dtype)
        return x * mask + (1 - mask) * value if value else x * mask


@register("maxout")
class Maxout(Mapper):
    def opset7(self, g: Builder, x: Value, *, groups: int, axis: int) -> Value:
        require_positive("groups", groups)
        axis, shape = x.normalize_axis(axis), g.sizes(x)
        grouped = g.reshape(x, [*shape[:axis], shape[axis] // groups, groups, *shape[axis + 1 :]])
        return clamp_maximum(g, x, g.ReduceMax(grouped, [axis + 1], keepdims=False))


def emit_log_softmax(g: Builder, x: Value, axis: int) -> Value:
    """Paddle's CPU kernel clamps logits to 64 below the maximum, which keeps the result finite."""
    return g.LogSoftmax(g.Max(x - g.ReduceMax(x, [axis]), -64), axis=axis)


@register("softmax", "log_softmax")
class Softmax(Mapper):
    ignores = ("data_format",)

    def opset7(self, g: Builder, x: Value, *, axis: int = -1) -> Value:
        if x.shape == ():
            return g.as_scalar(self.opset7(g, g.flatten(x)))
        return g.Softmax(x, axis=axis) if self.op.name == "softmax" else emit_log_softmax(g, x, axis)
