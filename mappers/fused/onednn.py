"""oneDNN's fused operators. Paddle 3 has no signature for most, so their inputs are in the order of the file."""

from paddlemap import Builder, Mapper, Unsupported, Value, register
from paddlemap.mappers.common.operands import align_operands
from paddlemap.mappers.common.post_operations import apply_activation, apply_reshape
from paddlemap.mappers.linear_algebra.matmul import emit_matmul
from paddlemap.mappers.nn.activation import emit_softplus
from paddlemap.mappers.nn.convolution import Convolution

_ELEMENTWISE_OPS = {f"fused_elementwise_{name.lower()}": name for name in ("Add", "Div", "Mul", "Sub")}


@register("fused_conv2d", "fused_conv3d")
class FusedConvolution(Mapper):
    limits = Convolution.limits
    ignores = Convolution.ignores

    def opset7(
        self,
        g: Builder,
        input: Value,
        filter: Value,
        bias: Value | None,
        residual_param: Value | None,
        *,
        strides: list[int],
        paddings: list[int],
        padding_algorithm: str,
        dilations: list[int],
        groups: int,
        data_format: str,
        fuse_residual_connection: bool,
        fuse_activation: str,
        fuse_alpha: float = 0,
        fuse_beta: float = 0,
    ) -> Value:
        y = Convolution(self.op, self.program).opset7(
            g,
            input,
            filter,
            None if bias is None else g.flatten(bias),
            strides=strides,
            paddings=paddings,
            padding_algorithm=padding_algorithm,
            dilations=dilations,
            groups=groups,
            data_format=data_format,
        )
        if fuse_residual_connection and residual_param is not None:
            y += residual_param
        return apply_activation(g, y, fuse_activation, fuse_alpha, fuse_beta)


@register(*_ELEMENTWISE_OPS)
class FusedElementwise(Mapper):
    def opset7(
        self,
        g: Builder,
        x: Value,
        y: Value,
        *,
        axis: int,
        fuse_activation: str,
        fuse_alpha: float,
        fuse_beta: float,
        fused_output_scale: float,
        fused_unsqueeze2_axes: list[int],
    ) -> Value:
        (out,) = g.emit(_ELEMENTWISE_OPS[self.op.name], align_operands(g, x, y, axis))
        out = apply_activation(g, out, fuse_activation, fuse_alpha, fuse_beta, fused_output_scale)
        return g.unsqueeze(out, fused_unsqueeze2_axes)


@register("fused_matmul")
class FusedMatMul(Mapper):
    # The scale of an int8 residual, and the attributes of the matmul that the optimizer replaced.
    ignores = ("scale_in_eltwise", "alpha", "transpose_X", "transpose_Y")

    def opset7(
        self,
        g: Builder,
        x: Value,
        y: Value,
        residual_data: Value | None,
        *,
        trans_x: bool,
        trans_y: bool,
        matmul_alpha: float,
        fuse_activation: str,
        fuse_alpha: float,
        fuse_beta: float,
        fused_output_scale: float,
        fused_reshape_x: list[int],
        fused_transpose_x: list[int],
        fused_reshape_y: list[int],
        fused_transpose_y: list[int],
        fused_reshape_out: list[int],
        fused_transpose_out: list[int],
    ) -> Value:
        if fused_reshape_x and fused_transpose_x:
            x = g.transpose(apply_reshape(g, x, fused_reshape_x), fused_transpose_x)
        if fused_reshape_y and fused_transpose_y:
            y = g.transpose(apply_reshape(g, y, fused_reshape_y), fused_transpose_y)
        out = emit_matmul(g, x, y, trans_x, trans_y) * matmul_alpha
        out = out if residual_data is None else out + residual_data
        out = apply_activation(g, out, fuse_activation, fuse_alpha, fuse_beta, fused_output_scale)
        if fused_reshape_out and fused_transpose_out:
            return apply_reshape(g, g.transpose(out, fused_transpose_out), fused_reshape_out)
        return out


@register("fused_softplus")
class FusedSoftplus(Mapper):
    def opset7(
        self,
        g: Builder,
        x: Value,
        *,
        beta: float,
        threshold: float,
        fuse_activation: str,
        fuse_alpha: float,
        fuse_beta: float,
    ) -> Value:
        return apply_activation(g, emit_softplus(g, x * beta, threshold) / beta, fuse_activation, fuse_alpha, fuse_beta)


@register("fused_transpose")
class FusedTranspose(Mapper):
    ignores = ("data_format",)
    limits = "not the form that quantizes"

    def opset7(
        self,
        g: Builder,
        x: Value,
        *,
        axis: list[int],
        fused_squeeze2_axes: list[int],
        fused_unsqueeze2_axes: list[int],
        fused_reshape2_shape: list[int],
        scale: float,
        shift: float,
        output_data_type: str,
    ) -> Value:
        if (scale, shift) != (1, 0) or output_data_type not in ("", "fp32"):
            raise Unsupported(f"it quantizes, with {scale=}, {shift=} and {output_data_type=}")
        out = g.transpose(g.squeeze(x, fused_squeeze2_axes), axis)
        if fused_unsqueeze2_axes:
            return g.unsqueeze(out, fused_unsqueeze2_axes)
        return apply_reshape(g, out, fused_reshape2_shape)
