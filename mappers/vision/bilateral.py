"""Slicing a bilateral grid, as in HDRNet."""

from paddlemap import Builder, Int, Mapper, Value, register
from paddlemap.mappers.common.indices import require_length


def _compute_cell_weights(g: Builder, fractions: Value, cells: Int) -> Value:
    """Return the linear weight of each of the `cells` at `fractions` of the extent, along a new last axis."""
    count = g.cast(cells, fractions.dtype)
    centers = g.Min(g.Relu(fractions * count - 0.5), count - 1)
    return g.Relu(1 - g.Abs(centers[..., None] - g.arange(cells, fractions.dtype)))


@register("bilateral_slice")
class BilateralSlice(Mapper):
    """Each pixel is transformed by the grid's matrix at the pixel's coordinates and at the depth of its guide."""

    def opset7(self, g: Builder, x: Value, grid: Value, guide: Value, *, has_offset: bool) -> Value:
        batch, channels, height, width = require_length(4, g.sizes(x), "the input's shape")
        for axis, size in ((3, height), (4, width)):
            fractions = (g.arange(size, x.dtype) + 0.5) / g.cast(size, x.dtype)
            weights = _compute_cell_weights(g, fractions, g.size(grid, axis))
            grid = g.MatMul(weights, grid) if axis == 3 else g.MatMul(grid, g.swap_axes(weights, 0, 1))
        depths = g.move_axis(_compute_cell_weights(g, guide, g.size(grid, 2)), -1, 1)
        sliced = g.ReduceSum(grid * depths[:, None], [2], keepdims=False)
        matrices = g.reshape(sliced, [batch, -1, channels + int(has_offset), height, width])
        y = g.ReduceSum(matrices[:, :, :channels] * x[:, None], [2], keepdims=False)
        return y + matrices[:, :, -1] if has_offset else y
