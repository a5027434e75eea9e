"""Sparse convolution: gather the input rows in each output's window, and multiply them by the kernel."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from paddlemap import Builder, Unsupported, Value, Values, register
from paddlemap.core.tensors.dtypes import INT64
from paddlemap.mappers.common.indices import require_length, require_positive
from paddlemap.mappers.common.windows import require_positive_per_axis
from paddlemap.mappers.sparse.tensor import SparseMapper, SparseTensor, require_sparse


def _gather_windows(
    g: Builder,
    x: SparseTensor,
    window: list[int],
    paddings: list[int],
    dilations: list[int],
    strides: list[int],
    is_submanifold: bool,
) -> SparseTensor:
    """Return a tensor with values of [output, window element, channel], and 0 where `x` stores nothing."""
    rank, volume = len(x.grid_shape) - 1, math.prod(window)
    if x.values.rank != 2:
        raise Unsupported(f"the values {x.values} should be [point, channel]")
    for name, numbers in (("the kernel size", window), ("dilations", dilations), ("strides", strides)):
        require_positive_per_axis(name, numbers, rank)
    require_length(rank, paddings, "paddings")
    keys, *coordinates = (coordinate[:, None] for coordinate in x.compute_coordinates())
    grid_shape, is_valid = [x.grid_shape[0]], g.const(True)
    for i, offsets in enumerate(np.indices(window).reshape(rank, -1)):
        size = (x.grid_shape[i + 1] + 2 * paddings[i] - dilations[i] * (window[i] - 1) - 1) // strides[i] + 1
        require_positive("the output size", size)
        start = coordinates[i] + (paddings[i] - offsets * dilations[i])
        is_valid = is_valid & (start >= 0) & (start < size * strides[i])
        is_valid = is_valid & g.Equal(start % strides[i], 0) if strides[i] > 1 else is_valid
        keys = keys * size + start / strides[i]
        grid_shape.append(size)
    pairs, row_count = g.NonZero(g.flatten(is_valid))[0], g.size(x.keys, 0)  # of an input row and a window element
    keys = g.Gather(g.flatten(keys), pairs)
    output_keys, _, output_rows = g.Unique(g.concat([x.keys, keys], 0) if is_submanifold else keys, outputs=3)
    slots = (output_rows[row_count:] if is_submanifold else output_rows) * volume + pairs % volume
    table = g.ScatterElements(g.full([g.size(output_keys, 0) * volume], row_count, INT64), slots, pairs / volume)
    table = g.reshape(table, [g.size(output_keys, 0), volume])
    if is_submanifold:
        output_keys, table = x.keys, g.Gather(table, output_rows[:row_count])
    rows = g.concat([x.values, g.full([1, g.size(x.values, 1)], 0, x.values.dtype)], 0)
    return replace(x, keys=output_keys, values=g.Gather(rows, table), grid_shape=tuple(grid_shape))


@register("sparse_conv3d", "conv3d_sp")
class SparseConvolution(SparseMapper):
    """In 2 or 3 dimensions. The submanifold form has outputs only where the input stores a value."""

    ignores = ("key",)  # the name under which Paddle caches the windows
    limits = f"{SparseMapper.limits}; the submanifold form needs odd kernel sizes and no dilation"

    def opset16(
        self,
        g: Builder,
        x: Any,
        kernel: Value,
        *,
        paddings: list[int],
        dilations: list[int],
        strides: list[int],
        groups: int,
        subm: bool,
    ) -> Values:
        window = [kernel.known_size(axis) for axis in range(kernel.rank - 2)]
        if groups != 1:
            raise Unsupported(f"groups is {groups}, and Paddle supports only 1")
        if subm:
            if any(size % 2 == 0 or (size > 1 and dilation > 1) for size, dilation in zip(window, dilations)):
                raise Unsupported(f"Paddle's kernels differ for subm=True with kernel size {window} and {dilations=}")
            paddings, strides = [size // 2 for size in window], [1] * len(window)
        y = _gather_windows(g, require_sparse(x).coalesce(g), window, paddings, dilations, strides, subm)
        values = g.MatMul(g.Flatten(y.values, axis=1), g.Flatten(kernel, axis=kernel.rank - 1))
        return self.build_results(replace(y, values=values))
