"""Normalization layers."""

from collections.abc import Iterable

from paddlemap import Builder, Mapper, Unsupported, Value, Values, register
from paddlemap.core.tensors import dtypes
from paddlemap.mappers.common.indices import align_to_axis
from paddlemap.mappers.common.operands import upcast_to_float32
from paddlemap.mappers.common.windows import restore_layout, to_channels_first


def _compute_moments(g: Builder, x: Value, axes: Iterable[int]) -> tuple[Value, Value]:
    x, axis_list = upcast_to_float32(g, x), list(axes)
    mean = g.ReduceMean(x, axis_list)
    return mean, g.ReduceMean((x - mean) * (x - mean), axis_list)


def _standardize_over_axes(g: Builder, x: Value, axes: Iterable[int], epsilon: float) -> Value:
    mean, variance = _compute_moments(g, x, axes)
    return g.cast((upcast_to_float32(g, x) - mean) / g.Sqrt(variance + epsilon), x.dtype)


def _apply_channel_affine(g: Builder, x: Value, scale: Value | None, bias: Value | None, axis: int = 1) -> Value:
    if scale is not None:
        x = x * align_to_axis(g, g.cast(scale, x.dtype), axis, x.rank)
    return x if bias is None else x + align_to_axis(g, g.cast(bias, x.dtype), axis, x.rank)


def _resolve_scale_and_bias(g: Builder, x: Value, scale: Value | None, bias: Value | None) -> list[Value]:
    return [
        g.full([g.size(x, 1)], default, x.dtype) if parameter is None else g.cast(parameter, x.dtype)
        for parameter, default in ((scale, 1), (bias, 0))
    ]


def _emit_instance_norm(g: Builder, x: Value, scale: Value | None, bias: Value | None, epsilon: float) -> Value:
    if x.dtype == dtypes.FLOAT64:  # which ONNX Runtime's operator lacks
        return _apply_channel_affine(g, _standardize_over_axes(g, x, range(2, x.rank), epsilon), scale, bias)
    return g.InstanceNormalization(x, *_resolve_scale_and_bias(g, x, scale, bias), epsilon=epsilon)


def _reshape_to_trailing_axes(g: Builder, weight: Value, x: Value, axis: int) -> Value:
    """Paddle keeps the weights of the normalized axes flat."""
    weight = g.cast(weight, x.dtype)
    return weight if weight.rank == x.rank - axis == 1 else g.reshape(weight, g.sizes(x)[axis:])


def emit_layer_norm(g: Builder, x: Value, scale: Value | None, bias: Value | None, axis: int, epsilon: float) -> Value:
    axis = x.normalize_axis(axis)
    scale = g.full(g.sizes(x)[axis:], 1, x.dtype) if scale is None else _reshape_to_trailing_axes(g, scale, x, axis)
    bias = None if bias is None else _reshape_to_trailing_axes(g, bias, x, axis)
    return g.LayerNormalization(x, scale, bias, axis=axis - x.rank, epsilon=epsilon)


def emit_rms_norm(g: Builder, x: Value, scale: Value | None, axis: int, epsilon: float) -> Value:
    axis = x.normalize_axis(axis)
    if scale is not None and g.opset >= 23 and "RMSNormalization" not in g.avoid:
        return g.RMSNormalization(x, _reshape_to_trailing_axes(g, scale, x, axis), axis=axis - x.rank, epsilon=epsilon)
    upcast_input = upcast_to_float32(g, x)
    y = g.cast(upcast_input / g.Sqrt(g.ReduceMean(upcast_input**2, list(range(axis, x.rank))) + epsilon), x.dtype)
    return y if scale is None else y * _reshape_to_trailing_axes(g, scale, x, axis)


def emit_group_norm(
    g: Builder, x: Value, scale: Value | None, bias: Value | None, groups: int, epsilon: float
) -> Value:
    """`x` must be channels-first."""
    if groups < 1 or x.rank < 2 or (isinstance(channels := x.dims[1], int) and channels % groups):
        raise Unsupported(f"the channels of {x} do not make {groups} groups")
    if x.dims[1] == groups and x.rank > 2:
        return _emit_instance_norm(g, x, scale, bias, epsilon)
    grouped = _emit_instance_norm(g, g.Reshape(x, [0, groups, -1]), None, None, epsilon)
    return _apply_channel_affine(g, g.reshape(grouped, g.Shape(x)), scale, bias)


@register("batch_norm", "batch_norm_", "sync_batch_norm")  # oneDNN's dialect keeps the underscore
class BatchNorm(Mapper):
    """A layer that was saved in training mode normalizes by the statistics of the batch."""

    ignores = ("momentum", "momentum_tensor")

    def opset7(
        self,
        g: Builder,
        x: Value,
        mean: Value,
        variance: Value,
        scale: Value | None,
        bias: Value | None,
        *,
        epsilon: float = 1e-5,
        data_format: str = "NCHW",
        is_test: bool = False,
        use_global_stats: bool = False,
        trainable_statistics: bool = False,
        fuse_with_relu: bool = False,
    ) -> Values:
        nchw_input = to_channels_first(g, x, data_format)
        if not (use_global_stats or (is_test and not trainable_statistics)):
            y = _apply_channel_affine(
                g, _standardize_over_axes(g, nchw_input, [0, *range(2, x.rank)], epsilon), scale, bias
            )
            return (restore_layout(g, g.Relu(y) if fuse_with_relu else y, data_format),)
        upcast_input = g.cast(nchw_input, mean.dtype)
        scale, bias = _resolve_scale_and_bias(g, upcast_input, scale, bias)
        y = g.BatchNormalization(upcast_input, scale, bias, mean, variance, epsilon=epsilon)
        return restore_layout(g, g.cast(g.Relu(y) if fuse_with_relu else y, x.dtype), data_format), mean, variance


@register("layer_norm")
class LayerNorm(Mapper):
    def opset7(
        self, g: Builder, x: Value, scale: Value | None, bias: Value | None, *, epsilon: float, begin_norm_axis: int
    ) -> Values:
        y = emit_layer_norm(g, x, scale, bias, begin_norm_axis, epsilon)
        if not (self.op.is_used(1) or self.op.is_used(2)):
            return (y,)
        axes = range(x.normalize_axis(begin_norm_axis), x.rank)
        is_flat = self.program.version < (2, 6)
        return y, *(
            g.flatten(moment) if is_flat else g.squeeze(moment, axes) for moment in _compute_moments(g, x, axes)
        )


@register("instance_norm")
class InstanceNorm(Mapper):
    def opset7(self, g: Builder, x: Value, scale: Value | None, bias: Value | None, *, epsilon: float) -> Values:
        added_axes = [2] if x.rank == 2 else []
        return (g.squeeze(_emit_instance_norm(g, g.unsqueeze(x, added_axes), scale, bias, epsilon), added_axes),)


@register("group_norm")
class GroupNorm(Mapper):
    def opset7(
        self,
        g: Builder,
        x: Value,
        scale: Value | None,
        bias: Value | None,
        *,
        epsilon: float,
        groups: int,
        data_format: str,
    ) -> Values:
        return (
            restore_layout(
                g, emit_group_norm(g, to_channels_first(g, x, data_format), scale, bias, groups, epsilon), data_format
            ),
        )


@register("affine_channel")
class AffineChannel(Mapper):
    def opset7(self, g: Builder, x: Value, scale: Value, bias: Value, *, data_layout: str) -> Value:
        """The kernel treats every layout except NCHW as channels-last, including the default "AnyLayout"."""
        return _apply_channel_affine(g, x, scale, bias, 1 if data_layout.upper() == "NCHW" else x.rank - 1)


@register("lrn")
class LocalResponseNorm(Mapper):
    def opset7(self, g: Builder, x: Value, *, n: int, k: float, alpha: float, beta: float, data_format: str) -> Values:
        """ONNX divides alpha by the size of the window; Paddle does not."""
        if n < 1 or n % 2 == 0:
            raise Unsupported(f"the window must be odd and positive, not {n}")
        y = g.LRN(to_channels_first(g, x, data_format), size=n, bias=k, alpha=alpha * n, beta=beta)
        return (restore_layout(g, y, data_format),)


@register("data_norm")
class DataNorm(Mapper):
    limits = "no slot_dim, scale or shift"
    ignores = ("epsilon", "summary_decay_rate", "sync_stats", "data_layout")

    def opset7(self, g: Builder, x: Value, batch_size: Value, batch_sum: Value, batch_square_sum: Value) -> Values:
        """Epsilon counts only in training. Paddle takes a matrix, on which the layouts agree."""
        if x.rank != 2:
            raise Unsupported(f"{x} is not a matrix")
        means, scales = batch_sum / batch_size, g.Sqrt(batch_size / batch_square_sum)
        return (x - means) * scales, means, scales


@register("spectral_norm")
class SpectralNorm(Mapper):
    """The weight over its largest singular value, as estimated by power iteration from u and v."""

    limits = "at most 1000 iterations"

    def opset7(self, g: Builder, weight: Value, u: Value, v: Value, *, dim: int, power_iters: int, eps: float) -> Value:
        if power_iters > 1000:
            raise Unsupported(f"{power_iters} iterations are more than 1000")

        def normalize_vector(vector: Value) -> Value:
            return vector / (g.ReduceL2(vector) + eps)

        matrix = g.Flatten(g.move_axis(weight, dim, 0), axis=1)
        u, v = g.reshape(u, [1, -1]), g.reshape(v, [-1, 1])
        for _ in range(power_iters):
            v = g.reshape(normalize_vector(g.MatMul(u, matrix)), [-1, 1])
            u = g.reshape(normalize_vector(g.MatMul(matrix, v)), [1, -1])
        return weight / g.as_scalar(g.MatMul(u, g.MatMul(matrix, v)))
