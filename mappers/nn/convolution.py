"""Convolutions."""

from typing import Any

from paddlemap import Builder, Int, Mapper, Unsupported, Value, register
from paddlemap.mappers.common.indices import align_to_axis, require_length
from paddlemap.mappers.common.windows import (
    compute_pads,
    get_spatial_dims,
    get_static_ints,
    pad_spatial_axes,
    require_positive_per_axis,
    restore_layout,
    to_channels_first,
)


def _get_kernel_geometry(
    x: Value, weight: Value, strides: list[int], dilations: list[int], algorithm: str
) -> tuple[list[int], list[int], list[int]]:
    """The window, strides and dilations. Paddle drops the dilation under SAME padding."""
    if not 2 < x.rank == weight.rank:
        raise Unsupported(f"the weight {weight} does not fit the input {x}")
    window = [weight.known_size(axis) for axis in range(2, x.rank)]
    count = len(window)
    dilations = [1] * count if algorithm == "SAME" else require_positive_per_axis("dilations", dilations, count)
    return window, require_positive_per_axis("strides", strides, count), dilations


@register(
    "conv2d",
    "conv3d",
    "depthwise_conv2d",
    "depthwise_conv2d_bias",
    "depthwise_conv3d_bias",
    "slow_conv2d_dilated",
    "slow_conv3d_dilated",
)
class Convolution(Mapper):
    limits = "the kernel shape must be static"
    ignores = ("scale_in", "scale_in_eltwise", "scale_weights")

    def opset7(
        self,
        g: Builder,
        input: Value,
        filter: Value,
        bias: Value | None,
        *,
        strides: list[int],
        paddings: list[int],
        padding_algorithm: str,
        dilations: list[int],
        groups: int,
        data_format: str,
    ) -> Value:
        x = to_channels_first(g, input, data_format)
        window, strides, dilations = _get_kernel_geometry(x, filter, strides, dilations, padding_algorithm)
        pads = compute_pads(g, x, paddings, padding_algorithm, window, strides)
        static_pads, auto_pad = get_static_ints(pads), None
        if static_pads is None and all(size >= stride for size, stride in zip(window, strides)):
            auto_pad = "SAME_UPPER"  # with a smaller window its padding would turn negative
        elif static_pads is None or min(static_pads) < 0:
            x, static_pads = pad_spatial_axes(g, x, pads), [0] * len(pads)
        attributes: dict[str, Any] = {
            "kernel_shape": window,
            "strides": strides,
            "dilations": dilations,
            "group": groups,
        }
        return restore_layout(
            g, g.Conv(x, filter, bias, pads=static_pads, auto_pad=auto_pad, **attributes), data_format
        )


@register("conv2d_transpose", "conv2d_transpose_bias", "conv3d_transpose", "depthwise_conv2d_transpose")
class TransposedConvolution(Mapper):
    """SAME uses the pads of a forward convolution of the same input, unlike ONNX's auto_pad."""

    limits = Convolution.limits

    def opset7(
        self,
        g: Builder,
        x: Value,
        filter: Value,
        bias: Value | None,
        output_size: list[Int] | None,
        *,
        strides: list[int],
        paddings: list[int],
        output_padding: list[int] | None,
        padding_algorithm: str,
        dilations: list[int],
        groups: int,
        data_format: str,
    ) -> Value:
        if self.op.is_custom and self.op.name == "conv2d_transpose" and bias is not None:
            output_size, bias = g.unpack_vector(bias), None  # oneDNN's dialect binds by position, and has no bias
        x = to_channels_first(g, x, data_format)
        window, strides, dilations = _get_kernel_geometry(x, filter, strides, dilations, padding_algorithm)
        count = len(window)
        pads = compute_pads(g, x, paddings, padding_algorithm, window, strides)
        output_pads: list[Int] = [*require_length(count, output_padding or [0] * count, "output_padding")]
        base_sizes = [
            (size - 1) * strides[i] + (dilations[i] * (window[i] - 1) + 1 - pads[i] - pads[i + count])
            for i, size in enumerate(get_spatial_dims(g, x))
        ]
        if output_size:
            output_pads = [
                size - base_size
                for size, base_size in zip(require_length(count, output_size, "output_size"), base_sizes)
            ]
        attributes: dict[str, Any] = {
            "kernel_shape": window,
            "strides": strides,
            "dilations": dilations,
            "group": groups,
        }
        static_pads, static_output_pads = get_static_ints(pads), get_static_ints(output_pads)
        if (
            static_pads
            and static_output_pads
            and min(static_pads) >= 0
            and all(0 <= e < s for e, s in zip(static_output_pads, strides))
        ):
            y = g.ConvTranspose(
                x,
                filter,
                bias,
                pads=static_pads,
                output_padding=static_output_pads if any(static_output_pads) else None,
                **attributes,
            )
            return restore_layout(g, y, data_format)
        uncropped = g.ConvTranspose(x, filter, **attributes)
        y = pad_spatial_axes(
            g, uncropped, [*(-pad for pad in pads[:count]), *(e - pad for e, pad in zip(output_pads, pads[count:]))]
        )
        return restore_layout(g, y if bias is None else y + align_to_axis(g, bias, 1, y.rank), data_format)


@register("row_conv")
class RowConvolution(Mapper):
    """Convolves each feature over the current and the following time steps."""

    def opset7(self, g: Builder, x: Value, x_lod: list[Value] | None, filter: Value) -> Value:
        if x.rank != 3:
            from paddlemap.mappers.common.lod import Sequences, gather_context

            padding = g.full([1, g.size(x, 1)], 0, x.dtype)
            context = gather_context(Sequences.from_lod(g, x, x_lod), x, 0, filter.known_size(0), padding)
            return g.ReduceSum(context * filter, [1], keepdims=False)
        steps, weights = filter.known_size(0), g.swap_axes(filter, 0, 1)[:, None]
        y = g.Conv(g.swap_axes(x, 1, 2), weights, kernel_shape=[steps], pads=[0, steps - 1], group=filter.known_size(1))
        return g.swap_axes(y, 1, 2)
