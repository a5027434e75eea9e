"""Padding."""

from collections.abc import Sequence

from paddlemap import Builder, Complex, Int, Mapper, Number, Value, register
from paddlemap.core.builder.tensor_builder import END
from paddlemap.mappers.common.indices import require_length
from paddlemap.mappers.common.operands import Tensor, lookup_option
from paddlemap.mappers.math.complex_numbers import get_real_part

_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "edge": "edge", "circular": "wrap"}


def pad_axes(
    g: Builder, x: Value, pad_pairs: Sequence[Sequence[Int]], mode: str = "constant", value: Number = 0
) -> Value:
    """`pad_pairs` holds the amounts before and after each axis."""
    padded_axes = [axis for axis, pair in enumerate(pad_pairs) if g.vector(pair).ints != [0, 0]]
    # Paddle pads an image as a volume of depth 1.
    if (
        (node := x.get_producer("Unsqueeze"))
        and (added_axes := node.get_input(1).ints)
        and not set(added_axes) & set(padded_axes)
    ):
        input_pairs = [pair for axis, pair in enumerate(pad_pairs) if axis not in added_axes]
        return g.unsqueeze(pad_axes(g, node.get_input(0), input_pairs, mode, value), added_axes)
    if mode == "wrap":
        for axis in padded_axes:
            x = _pad_circular(g, x, axis, *pad_pairs[axis])
        return x
    if mode == "reflect" and any(_is_cropping(amount) for pair in pad_pairs for amount in pair):
        # Paddle reflects before it crops, and ONNX crops first.
        x = pad_axes(g, x, [[0 if _is_cropping(amount) else amount for amount in pair] for pair in pad_pairs], mode)
        return pad_axes(g, x, [[amount if _is_cropping(amount) else 0 for amount in pair] for pair in pad_pairs])
    amounts = g.vector([pair[side] for side in (0, 1) for pair in pad_pairs])
    if mode != "constant":
        return g.Pad(x, amounts, mode=mode) if padded_axes else x
    fill_value = g.cast(value, x.dtype)
    return g.Pad(x, amounts, None if fill_value.scalar == 0 else fill_value) if padded_axes else x


def _is_cropping(amount: Int) -> bool:
    return isinstance(amount, int) and amount < 0


def _pad_circular(g: Builder, x: Value, axis: int, before: Int, after: Int) -> Value:
    size = g.size(x, axis)
    if all(isinstance(size, int) and isinstance(amount, int) and 0 <= amount <= size for amount in (before, after)):
        return g.concat([g.slice(x, [axis], size - before, END), x, g.slice(x, [axis], 0, after)], axis)
    return g.Gather(x, (g.arange(size + before + after) - before) % size, axis=axis)


def _group_pairs(amounts: Sequence[Int]) -> list[Sequence[Int]]:
    return [amounts[start : start + 2] for start in range(0, len(amounts), 2)]


def _add_batch_and_channel_pads(spatial: list[Sequence[Int]], channels_first: bool) -> list[Sequence[Int]]:
    return [(0, 0), (0, 0), *spatial] if channels_first else [(0, 0), *spatial, (0, 0)]


def _pad_tensor(g: Builder, x: Tensor, pad_pairs: Sequence[Sequence[Int]], mode: str, value: Number) -> Tensor:
    require_length(get_real_part(x).rank, pad_pairs, "the input's shape")
    if isinstance(x, Complex):
        return Complex(pad_axes(g, x.real, pad_pairs, mode, value), pad_axes(g, x.imag, pad_pairs, mode))
    return pad_axes(g, x, pad_pairs, mode, value)


@register("pad")
class Pad(Mapper):
    def opset7(self, g: Builder, x: Tensor, pad_value: Number, *, paddings: list[Int]) -> Tensor:
        return _pad_tensor(
            g, x, _group_pairs(require_length(2 * get_real_part(x).rank, paddings, "paddings")), "constant", pad_value
        )


@register("pad3d")
class Pad3d(Mapper):
    """The paddings start with the last spatial axis."""

    def opset7(
        self, g: Builder, x: Tensor, paddings: list[Int], *, mode: str, pad_value: float, data_format: str
    ) -> Tensor:
        is_channels_first = lookup_option("data_format", data_format, {"NCDHW": True, "NDHWC": False})
        pad_pairs = _add_batch_and_channel_pads(
            _group_pairs(require_length(6, paddings, "paddings"))[::-1], is_channels_first
        )
        return _pad_tensor(g, x, pad_pairs, lookup_option("mode", mode, _MODES), pad_value)


@register("pad2d")
class Pad2d(Mapper):
    def opset7(
        self, g: Builder, x: Value, paddings: list[Int], *, mode: str, pad_value: float, data_format: str
    ) -> Value:
        is_channels_first = lookup_option("data_format", data_format, {"NCHW": True, "NHWC": False})
        pad_pairs = _add_batch_and_channel_pads(
            _group_pairs(require_length(4, paddings, "paddings")), is_channels_first
        )
        return pad_axes(
            g, x, require_length(x.rank, pad_pairs, "the input's shape"), lookup_option("mode", mode, _MODES), pad_value
        )


@register("pad_constant_like")
class PadConstantLike(Mapper):
    """Pads y at the end of each axis, up to the shape of x."""

    def opset7(self, g: Builder, x: Value, y: Value, *, pad_value: float = 0) -> Value:
        return pad_axes(g, y, [(0, size - y_size) for size, y_size in zip(g.sizes(x), g.sizes(y))], value=pad_value)
