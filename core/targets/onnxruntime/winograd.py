"""Convolutions over many channels by Winograd's F(4x4, 3x3) and F(2x2, 5x5): 25% and 36% of the multiplications.

ONNX Runtime's CPU provider convolves directly. Here channels go last, so that cutting the image into tiles and
putting it together again only copy whole rows, and all the arithmetic is matrix products.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.builder.tensor_builder import Int
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.infrastructure.convolution_matching import Convolution, create_lazy_tensor, match_convolution
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dimensions import Dim
from paddlemap.core.tensors.dtypes import Array

_INPUT_TILE_SIZE = 6  # the side of an input tile
_OUTPUT_TILE_SIZES: dict[tuple[int, ...], int] = {(3, 3): 4, (5, 5): 2}  # for each kernel, the side of the output tile
# With infinity, the points at which the polynomials are evaluated. These round less than the usual 0, ±1, ±2.
_POINTS = np.array([0, 2 / 3, -2 / 3, 1.5, -1.5])
# Of in * out / (in + out). The transforms rarely pay below the first, and never below the second.
_WIDE_CHANNELS, _MIN_CHANNELS = 32, 12
_MIN_TILES = 12  # with fewer, reading the larger weights costs more than it saves
_MIN_TILE_UTILIZATION = 0.5  # of the tiles; a wide dilation on a small image leaves them mostly empty
_MAX_DILATION = 16  # along a dynamic dimension


@cache
def _compute_transforms(tile_size: int) -> tuple[Array, Array, Array]:
    """Return the transform matrices of the input, the weight and the output, along one axis."""

    def create_evaluation_matrix(term_count: int) -> Array:
        return np.vstack([np.vander(_POINTS, term_count, increasing=True), np.eye(term_count)[-1]])

    return (
        np.linalg.inv(create_evaluation_matrix(_INPUT_TILE_SIZE)).T,
        create_evaluation_matrix(_INPUT_TILE_SIZE + 1 - tile_size),
        create_evaluation_matrix(tile_size).T,
    )


class _AxisTiling(NamedTuple):
    """The tiles along the height or the width. A dilated convolution is that many interleaved plain ones."""

    tiles: Int
    sources: Value  # [_INPUT_TILE_SIZE, tiles]: input indices; padding points at an appended zero
    tile_indices: Value  # for each output index
    tile_offsets: Value  # within its tile


def _tile_axis(g: Builder, size: Int, pads: tuple[int, ...], dilation: int, tile_size: int) -> _AxisTiling:
    begin_pad, end_pad = pads
    length, span = size + (begin_pad + end_pad - (_INPUT_TILE_SIZE - tile_size) * dilation), tile_size * dilation
    tiles = (length + (span - 1)) // span * dilation
    tile, output_index = g.arange(tiles), g.arange(length)
    sources = (
        tile / dilation * span + tile % dilation + g.const(np.arange(_INPUT_TILE_SIZE)[:, None] * dilation - begin_pad)
    )
    sources = g.Where((sources < 0) | (sources > size), size, sources)
    return _AxisTiling(
        tiles, sources, output_index / span * dilation + output_index % dilation, output_index % span / dilation
    )


def _can_be_profitable(conv: Convolution) -> bool:
    shape = conv.node.output.shape
    if (
        conv.kernel not in _OUTPUT_TILE_SIZES
        or (conv.strides, conv.group) != ((1, 1), 1)
        or conv.pads is None
        or shape is None
    ):
        return False
    pixels = [dim for dim in (shape[0], *shape[2:]) if isinstance(dim, int)]
    is_small = (
        all(isinstance(dim, int) for dim in shape[2:])
        and np.prod(pixels) < _MIN_TILES * _OUTPUT_TILE_SIZES[conv.kernel] ** 2
    )
    utilization = math.prod(
        _get_tile_utilization(size, dilation, _OUTPUT_TILE_SIZES[conv.kernel])
        for size, dilation in zip(shape[2:], conv.dilations)
    )
    return _get_channel_intensity(conv) >= _MIN_CHANNELS and not is_small and utilization >= _MIN_TILE_UTILIZATION


def _get_channel_intensity(conv: Convolution) -> float:
    return conv.in_channels * conv.out_channels / (conv.in_channels + conv.out_channels)


def _get_tile_utilization(size: Dim, dilation: int, tile_size: int) -> float:
    if isinstance(size, int):
        return size / max(size + -size % (tile_size * dilation), 1)
    return float(dilation <= _MAX_DILATION)


@rewrite_rule("Conv", reassociates=True, tunable=True)
def apply_winograd(rewriter: Rewriter, node: Node) -> Value | None:
    """Conv3x3(x), Conv5x5(x)  =>  MatMul nodes over transformed tiles"""
    conv = match_convolution(node)
    return _emit_winograd(rewriter.g, conv) if conv and _get_channel_intensity(conv) >= _WIDE_CHANNELS else None


@rewrite_rule("Conv", reassociates=True, tunable=True)
def apply_winograd_to_narrow_conv(rewriter: Rewriter, node: Node) -> Value | None:
    """As apply_winograd, for fewer channels. It is a rule of its own so that tuning times these layers apart."""
    conv = match_convolution(node)
    return _emit_winograd(rewriter.g, conv) if conv and _get_channel_intensity(conv) < _WIDE_CHANNELS else None


def _emit_winograd(g: Builder, conv: Convolution) -> Value | None:
    if conv.weight.dtype != dtypes.FLOAT32 or g.opset < 14 or not _can_be_profitable(conv) or conv.pads is None:
        return None
    input_channels, output_channels, tile_size = conv.in_channels, conv.out_channels, _OUTPUT_TILE_SIZES[conv.kernel]
    input_transform, weight_transform, output_transform = _compute_transforms(tile_size)
    batch_size, _, height, width = g.sizes(conv.x)
    rows, columns = (
        _tile_axis(g, size, conv.pads[i::2], conv.dilations[i], tile_size) for i, size in enumerate((height, width))
    )

    def transform_tiles(x: Value, lines: Int, length: Int, axis: _AxisTiling, width: Int) -> Value:
        """[lines, length + 1, width] to [_INPUT_TILE_SIZE, lines, tiles, width]"""
        sources = g.arange(lines)[:, None] * (length + 1) + axis.sources[:, None]
        return g.MatMul(
            input_transform, g.reshape(g.Gather(g.reshape(x, [-1, width]), sources), [_INPUT_TILE_SIZE, -1])
        )

    pixels = g.Pad(g.transpose(conv.x, (0, 2, 3, 1)), [0, 0, 0, 0, 0, 1, 1, 0])
    bands = transform_tiles(pixels, batch_size, height, rows, (width + 1) * input_channels)
    spectra = g.reshape(
        transform_tiles(bands, batch_size * rows.tiles * _INPUT_TILE_SIZE, width, columns, input_channels),
        [_INPUT_TILE_SIZE**2, -1, input_channels],
    )

    # A large weight is stored untransformed, and the runtime folds the transform when it loads the model.
    flat_weight = create_lazy_tensor(
        lambda weight: weight.transpose(3, 2, 1, 0),
        (math.prod(conv.kernel), input_channels * output_channels),
        conv.weight,
    )
    products = g.MatMul(
        spectra,
        g.reshape(
            g.MatMul(np.kron(weight_transform, weight_transform), flat_weight),
            [_INPUT_TILE_SIZE**2, input_channels, output_channels],
        ),
    )
    partial_results = g.reshape(
        g.MatMul(output_transform, g.reshape(products, [_INPUT_TILE_SIZE, -1])), [tile_size, _INPUT_TILE_SIZE, -1]
    )
    results = g.reshape(g.MatMul(output_transform, partial_results), [-1, output_channels])

    offset_in_tile = columns.tile_offsets * tile_size + rows.tile_offsets[:, None]
    tile = (
        g.arange(batch_size)[:, None, None] * rows.tiles + rows.tile_indices[:, None]
    ) * columns.tiles + columns.tile_indices
    y = g.Gather(results, offset_in_tile * (batch_size * rows.tiles * columns.tiles) + tile)
    return g.transpose(y if conv.bias is None else y + conv.bias, (0, 3, 1, 2))
