"""RoiAlign as gathers, for a toolchain that lacks the operator."""

from __future__ import annotations

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dtypes import INT64


def _list_neighbors(g: Builder, points: Value, size: int) -> list[tuple[Value, Value]]:
    """Return the index and the linear weight of the two pixels around each of `points`."""
    points = g.Where(points > 0, g.Min(points, size - 1), 0)
    low = g.Floor(points)
    return [(g.cast(low, INT64), 1 - (points - low)), (g.cast(g.Min(low + 1, size - 1), INT64), points - low)]


@rewrite_rule("RoiAlign")
def decompose_roi_align(rewriter: Rewriter, node: Node) -> Value | None:
    """RoiAlign  =>  a Loop that adds one bilinear sample to every bin of every box in each iteration"""
    g, (x, boxes, images), attrs = rewriter.g, node.operands, node.attrs
    shape, box_shape = dimensions.get_static_shape(x.shape), dimensions.get_static_shape(boxes.shape)
    if not shape or not box_shape or attrs.get("mode", "avg") != "avg":
        return None
    (_, channel_count, height, width), sampling_ratio = shape, attrs.get("sampling_ratio", 0)
    bin_counts = attrs.get("output_height", 1), attrs.get("output_width", 1)
    is_aligned = g.opset >= 16 and attrs.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    corners = g.split(boxes * attrs.get("spatial_scale", 1.0) - 0.5 * is_aligned, 4, 1)
    starts, lengths = (corners[1], corners[0]), [corners[3] - corners[1], corners[2] - corners[0]]
    bin_sizes = [(length if is_aligned else g.Max(length, 1)) / count for length, count in zip(lengths, bin_counts)]
    sample_counts = [g.full_like(size, sampling_ratio) if sampling_ratio > 0 else g.Ceil(size) for size in bin_sizes]
    divisors = [g.Max(count, 1) for count in sample_counts]
    pixels = g.reshape(g.move_axis(x, 1, 3), [-1, channel_count])
    first_rows = images[:, None] * height
    iteration_count = g.ReduceMax(divisors[0] * divisors[1], keepdims=False)

    def add_sample(_: Value, total: Value, index: Value) -> list[Value]:
        row = g.Floor((index + 0.5) / divisors[1])
        neighbors, masks = [], []
        for axis, (sample, size) in enumerate(((row, height), (index - row * divisors[1], width))):
            bin_starts = starts[axis] + g.arange(bin_counts[axis], x.dtype) * bin_sizes[axis]
            points = bin_starts + (sample + 0.5) * bin_sizes[axis] / divisors[axis]
            neighbors.append(_list_neighbors(g, points, size))
            masks.append((points >= -1) & (points <= size) & (sample < sample_counts[axis]))
        first, *others = (
            g.Gather(pixels, ((first_rows + rows) * width)[..., None] + columns[:, None])
            * (row_weights[..., None] * column_weights[:, None])[..., None]
            for rows, row_weights in neighbors[0]
            for columns, column_weights in neighbors[1]
        )
        is_sampled = (masks[0][..., None] & masks[1][:, None])[..., None]
        return [index + 1 < iteration_count, total + g.Where(is_sampled, sum(others, first), 0), index + 1]

    zeros = g.full([box_shape[0], *bin_counts, channel_count], 0, x.dtype)
    total = g.Loop(add_sample, [zeros, g.const(0, x.dtype)], condition=g.const(True))[0]
    return g.move_axis(total / (divisors[0] * divisors[1])[..., None, None], 3, 1)
