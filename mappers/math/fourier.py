"""Fourier transforms and framing."""

import numpy as np

from paddlemap import Builder, Complex, Int, Mapper, Unsupported, Value, register
from paddlemap.mappers.common.indices import compute_window_starts, require_positive
from paddlemap.mappers.common.operands import Tensor, lookup_option
from paddlemap.mappers.math.complex_numbers import (
    apply_bilinear,
    as_complex,
    conjugate,
    get_real_part,
    map_parts,
    unpack_complex,
)
from paddlemap.mappers.math.reduction import reduce_sum

# Up to this length a transform is a MatMul, which every runtime has; above it, the matrix is too large.
_MAX_MATMUL_LENGTH = 1024
_DFT_LIMIT = f"a length that is dynamic or above {_MAX_MATMUL_LENGTH} needs opset 17"


def _append_zeros(g: Builder, x: Value, axis: int, count: Int) -> Value:
    """With zeros at the end of the axis."""
    shape = g.sizes(x)
    shape[axis] = count
    return g.concat([x, g.full(shape, 0, x.dtype)], axis)


def _transform_axis(g: Builder, x: Tensor, axis: int, length: Int, bins: Int, forward: bool) -> Complex:
    """Return the first `bins` bins of the unnormalized DFT along `axis`, zero-padded to `length`."""
    x = map_parts(lambda part: g.move_axis(part, axis, -1), x)
    dtype, (*batch, input_length) = get_real_part(x).dtype, g.sizes(get_real_part(x))
    if isinstance(length, int):
        require_positive("the length of the transform", length)
    if (
        isinstance(length, int)
        and isinstance(input_length, int)
        and isinstance(bins, int)
        and length <= _MAX_MATMUL_LENGTH
    ):
        angles = np.outer(range(input_length), range(bins)) % length * (2 * np.pi / length) * (-1 if forward else 1)
        # Rounding makes the entries at multiples of pi / 2 exact, so that real bins have no imaginary part.
        cosines, sines = (g.const(wave(angles).round(15), dtype) for wave in (np.cos, np.sin))
        out = as_complex(g, apply_bilinear(g.MatMul, x, Complex(cosines, sines)))
    else:
        signal = as_complex(g, x if forward else conjugate(x))
        pairs = _append_zeros(
            g, g.reshape(g.stack(signal, len(batch) + 1), [-1, input_length, 2]), 1, length - input_length
        )
        out = unpack_complex(g.reshape(g.DFT(pairs)[:, :bins], [*batch, bins, 2]))
        out = out if forward else Complex(out.real, -out.imag)
    return Complex(*(g.move_axis(part, -1, axis) for part in out))


def _transform_axes(g: Builder, x: Tensor, axes: list[int], forward: bool) -> Tensor:
    for axis in axes:
        length = g.size(get_real_part(x), axis)
        x = _transform_axis(g, x, axis, length, length, forward)
    return x


def _normalize_transform(g: Builder, x: Tensor, lengths: list[Int], normalization: str, forward: bool) -> Tensor:
    power = lookup_option(
        "normalization", normalization, {"forward": int(forward), "backward": 1 - forward, "ortho": 0.5}
    )
    if not power:
        return x
    count = g.ReduceProd(g.cast(g.vector(lengths), get_real_part(x).dtype), keepdims=False)
    return map_parts(lambda part: part / (count if power == 1 else g.Sqrt(count)), x)


def _get_lengths(g: Builder, x: Tensor, axes: list[int]) -> list[Int]:
    if not axes:
        raise Unsupported("axes is empty")
    return [g.size(get_real_part(x), axis) for axis in axes]


@register("fft_c2c", "fft_r2c")
class Fourier(Mapper):
    limits = _DFT_LIMIT

    def opset7(
        self, g: Builder, x: Tensor, *, axes: list[int], normalization: str, forward: bool, onesided: bool = False
    ) -> Tensor:
        lengths = _get_lengths(g, x, axes)
        out = _transform_axis(g, x, axes[-1], lengths[-1], lengths[-1] // 2 + 1 if onesided else lengths[-1], forward)
        return _normalize_transform(g, _transform_axes(g, out, axes[:-1], forward), lengths, normalization, forward)


@register("fft_c2r")
class FourierToReal(Mapper):
    limits = _DFT_LIMIT

    def opset7(
        self, g: Builder, x: Complex, *, axes: list[int], normalization: str, forward: bool, last_dim_size: int = 0
    ) -> Tensor:
        *lengths, input_length = _get_lengths(g, x, axes)
        length, axis = last_dim_size if last_dim_size > 0 else (input_length - 1) * 2, x.real.normalize_axis(axes[-1])
        # Each bin also represents its conjugate, except the DC and Nyquist bins.
        bins = length // 2 + 1
        doubled_bins = g.arange(bins) * 2
        multiplicity = g.unsqueeze(
            g.cast((doubled_bins > 0) & (doubled_bins < length), x.real.dtype) + 1, range(1, x.real.rank - axis)
        )
        shape = [bins if dim_index == axis else size for dim_index, size in enumerate(g.sizes(x.real))]
        spectrum = _transform_axes(g, x, axes[:-1], forward)
        half_spectrum = map_parts(
            lambda part: g.reshape(g.slice(part, [axis], 0, bins), shape) * multiplicity, spectrum
        )
        out = _transform_axis(g, half_spectrum, axis, length, length, forward).real
        return _normalize_transform(g, out, [*lengths, length], normalization, forward)


def _check_framing(x: Value, axis: int, *lengths: int) -> None:
    if axis not in (0, -1) or min(lengths) < 1:
        raise Unsupported(f"{x} cannot be framed along axis {axis} with lengths {list(lengths)}")


@register("frame")
class Frame(Mapper):
    moves_data = True

    def opset7(self, g: Builder, x: Value, *, frame_length: int, hop_length: int, axis: int) -> Value:
        _check_framing(x, axis, frame_length, hop_length)
        starts, frame_offsets = compute_window_starts(g, x, axis, frame_length, hop_length), g.arange(frame_length)
        return g.Gather(x, starts[:, None] + frame_offsets if axis == 0 else frame_offsets[:, None] + starts, axis=axis)


@register("overlap_add")
class OverlapAdd(Mapper):
    moves_data = True  # a sum also applies to the real and imaginary parts separately

    def opset7(self, g: Builder, x: Value, *, hop_length: int, axis: int) -> Value:
        """Split the frames into chunks of `hop_length`, and sum the rows of i-th chunks, each shifted by i steps.

        Reshaping the padded rows to a row length that is one less performs the shift.
        """
        _check_framing(x, axis, hop_length)
        x = g.transpose(x, [*range(2, x.rank), 1, 0]) if axis == 0 else x
        *batch, length, frames = g.sizes(x)
        chunk_count = (length + (hop_length - 1)) // hop_length
        rows = g.reshape(
            _append_zeros(g, x, -2, chunk_count * hop_length - length), [-1, chunk_count, hop_length, frames]
        )
        rows = _append_zeros(g, g.swap_axes(rows, 2, 3), 2, chunk_count)
        steps = frames + chunk_count - 1
        flat = g.reshape(rows, [-1, chunk_count * (steps + 1), hop_length])[:, : chunk_count * steps]
        summed = reduce_sum(g, g.reshape(flat, [-1, chunk_count, steps * hop_length]), [1])
        size = (frames - 1) * hop_length + length
        out = g.reshape(summed[:, :size], [*batch, size])
        return g.move_axis(out, -1, 0) if axis == 0 else out


@register("stft")
class ShortTimeFourier(Mapper):
    limits = _DFT_LIMIT

    def opset7(
        self, g: Builder, x: Value, window: Value, *, n_fft: int, hop_length: int, normalized: bool, onesided: bool
    ) -> Tensor:
        _check_framing(x, -1, n_fft, hop_length)
        frames = (
            g.Gather(x, compute_window_starts(g, x, -1, n_fft, hop_length)[:, None] + g.arange(n_fft), axis=-1) * window
        )
        out = _transform_axis(g, frames, -1, n_fft, n_fft // 2 + 1 if onesided else n_fft, True)
        scaled = _normalize_transform(g, out, [n_fft], "ortho" if normalized else "backward", True)
        return map_parts(lambda part: g.swap_axes(part, -2, -1), scaled)
