"""Moving elements between the channels and the other axes of images."""

from collections.abc import Sequence

from paddlemap import Builder, Int, Mapper, Unsupported, Value, register
from paddlemap.core.tensors import dtypes
from paddlemap.mappers.common.indices import require_length, require_positive, scatter_slices
from paddlemap.mappers.common.operands import lookup_option
from paddlemap.mappers.tensor.padding import pad_axes


def _get_image_dims(g: Builder, x: Value, data_format: str = "NCHW") -> tuple[bool, Int, Int, Int, Int]:
    """Return True if the channels of `x` come first, and then its batch size, channels, height and width."""
    is_channels_first = lookup_option("data_format", data_format, {"NCHW": True, "NHWC": False})
    n, a, b, c = require_length(4, g.sizes(x), "the input's shape")
    return (is_channels_first, n, a, b, c) if is_channels_first else (is_channels_first, n, c, a, b)


def _permute_blocks(
    g: Builder, x: Value, block_shape: Sequence[Int], perm: Sequence[int], shape: Sequence[Int]
) -> Value:
    return g.reshape(g.transpose(g.reshape(x, block_shape), perm), shape)


@register("pixel_shuffle")
class PixelShuffle(Mapper):
    def opset7(self, g: Builder, x: Value, *, upscale_factor: int, data_format: str) -> Value:
        require_positive("upscale_factor", r := upscale_factor)
        is_channels_first, n, c, h, w = _get_image_dims(g, x, data_format)
        c = c // (r * r)
        if not is_channels_first:
            return _permute_blocks(g, x, [n, h, w, c, r, r], [0, 1, 4, 2, 5, 3], [n, h * r, w * r, c])
        if g.opset >= 11 and dtypes.is_float(x.dtype):
            return g.DepthToSpace(x, blocksize=r, mode="CRD")
        return _permute_blocks(g, x, [n, c, r, r, h, w], [0, 1, 4, 2, 5, 3], [n, c, h * r, w * r])


@register("pixel_unshuffle")
class PixelUnshuffle(Mapper):
    def opset7(self, g: Builder, x: Value, *, downscale_factor: int, data_format: str) -> Value:
        require_positive("downscale_factor", r := downscale_factor)
        is_channels_first, n, c, h, w = _get_image_dims(g, x, data_format)
        h, w = h // r, w // r
        if is_channels_first:
            return _permute_blocks(g, x, [n, c, h, r, w, r], [0, 1, 3, 5, 2, 4], [n, c * r * r, h, w])
        return _permute_blocks(g, x, [n, h, r, w, r, c], [0, 1, 3, 5, 2, 4], [n, h, w, c * r * r])


@register("channel_shuffle", "shuffle_channel")
class ChannelShuffle(Mapper):
    def opset7(self, g: Builder, x: Value, *, groups: int = 1, group: int = 1, data_format: str = "NCHW") -> Value:
        require_positive("groups", count := groups * group)
        is_channels_first, n, c, h, w = _get_image_dims(g, x, data_format)
        if is_channels_first:
            return _permute_blocks(g, x, [n, count, c // count, h, w], [0, 2, 1, 3, 4], g.sizes(x))
        return _permute_blocks(g, x, [n, h, w, count, c // count], [0, 1, 2, 4, 3], g.sizes(x))


@register("temporal_shift")
class TemporalShift(Mapper):
    """One fraction of the channels comes from the previous frame, and one from the next frame."""

    def opset7(self, g: Builder, x: Value, *, seg_num: int, shift_ratio: float, data_format: str) -> Value:
        require_positive("seg_num", seg_num)
        is_channels_first, n, c, _, _ = _get_image_dims(g, x, data_format)
        if isinstance(n, int) and n % seg_num:
            raise Unsupported(f"{n} frames make no whole clips of {seg_num}")
        axis = 2 if is_channels_first else 4
        first_end, second_end = (g.cast(g.cast(c * k, dtypes.FLOAT32) * shift_ratio, dtypes.INT64) for k in (1, 2))
        clips = g.reshape(x, [n // seg_num, seg_num, *g.sizes(x)[1:]])
        trailing_pads = [(0, 0)] * 3
        earlier = pad_axes(
            g, g.slice(clips, [1, axis], [0, 0], [seg_num - 1, first_end]), [(0, 0), (1, 0), *trailing_pads]
        )
        later = pad_axes(
            g, g.slice(clips, [1, axis], [1, first_end], [seg_num, second_end]), [(0, 0), (0, 1), *trailing_pads]
        )
        return g.reshape(g.concat([earlier, later, g.slice(clips, [axis], second_end, c)], axis), g.sizes(x))


def _compute_window_indices(
    g: Builder, sizes: Sequence[Int], kernel: list[int], strides: list[int], paddings: list[int], dilations: list[int]
) -> list[Value]:
    """For height and width, return the index in the padded input as [kernel element, window]."""
    require_length(4, paddings, "paddings")
    for name, values in (("kernel_sizes", kernel), ("strides", strides), ("dilations", dilations)):
        require_positive(name, *require_length(2, values, name))
    indices = []
    for size, k, s, d, before, after in zip(sizes, kernel, strides, dilations, paddings, paddings[2:]):
        count = (size + (before + after - d * (k - 1) - 1 + s)) // s
        if isinstance(count, int) and count < 1:
            raise Unsupported(f"a kernel of {k} with dilation {d} does not fit a size of {size}")
        indices.append(g.arange(k)[:, None] * d + g.arange(count) * s)
    return indices


@register("unfold")
class Unfold(Mapper):
    def opset7(
        self,
        g: Builder,
        x: Value,
        *,
        kernel_sizes: list[int],
        strides: list[int],
        paddings: list[int],
        dilations: list[int],
    ) -> Value:
        _, n, c, h, w = _get_image_dims(g, x)
        rows, columns = _compute_window_indices(g, [h, w], kernel_sizes, strides, paddings, dilations)
        padded = pad_axes(g, x, [(0, 0), (0, 0), paddings[::2], paddings[1::2]])
        patches = g.transpose(g.Gather(g.Gather(padded, rows, axis=2), columns, axis=4), [0, 1, 2, 4, 3, 5])
        return g.reshape(patches, [n, c * kernel_sizes[0] * kernel_sizes[1], g.size(rows, 1) * g.size(columns, 1)])


@register("fold")
class Fold(Mapper):
    def opset16(
        self,
        g: Builder,
        x: Value,
        *,
        output_sizes: list[int],
        kernel_sizes: list[int],
        strides: list[int],
        paddings: list[int],
        dilations: list[int],
    ) -> Value:
        height, width = require_length(2, output_sizes, "output_sizes")
        rows, columns = _compute_window_indices(g, output_sizes, kernel_sizes, strides, paddings, dilations)
        top, left, bottom, right = paddings
        n, c = g.size(x, 0), g.size(x, 1) // (kernel_sizes[0] * kernel_sizes[1])
        padded_height, padded_width = top + height + bottom, left + width + right
        flat_indices = g.flatten(rows[:, None, :, None] * padded_width + columns[:, None, :])
        updates = g.reshape(x, [n, c, g.size(flat_indices, 0)])
        sums = scatter_slices(
            g, g.full([n, c, padded_height * padded_width], 0, x.dtype), flat_indices, updates, 2, "add"
        )
        return g.reshape(sums, [n, c, padded_height, padded_width])[:, :, top : top + height, left : left + width]
