"""Operators that move elements, in the forms that MNN computes correctly."""

from __future__ import annotations

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.passes.legalization.borders import emit_concatenated_padding
from paddlemap.core.tensors import dtypes

_MAX_BOUND = 2**24  # MNN's Min and Max round larger integers


@rewrite_rule("Unsqueeze")
def replace_dynamic_unsqueeze(rewriter: Rewriter, node: Node) -> Value | None:
    """Unsqueeze(x)  =>  Reshape(x), since MNN's can give zeros after a dynamic dimension has shrunk to 1"""
    shape = [dim if isinstance(dim, int) else -1 for dim in node.output.shape or ()]
    return rewriter.g.Reshape(node.get_input(0), shape) if shape.count(-1) == 1 and 0 not in shape else None


@rewrite_rule("Slice")
def replace_reversed_slice(rewriter: Rewriter, node: Node) -> Value | None:
    """Slice(x, a negative step)  =>  Gather(x, Range), since MNN's reads and writes out of bounds"""
    g, (x, starts, ends), axes_input = rewriter.g, node.operands[:3], node.get_optional_input(3)
    steps = None if (steps_input := node.get_optional_input(4)) is None else steps_input.ints
    if not steps or min(steps) > 0 or (axes := range(len(steps)) if axes_input is None else axes_input.ints) is None:
        return None

    def clamp_bound(bound: Value, size: Value, lowest: int) -> Value:
        bound = g.cast(g.Max(g.Min(bound, _MAX_BOUND), -_MAX_BOUND), dtypes.INT64)
        return g.Min(g.Max(bound + size * g.cast(bound < 0, dtypes.INT64), lowest), size - 1)

    for index, (axis, step) in enumerate(zip(axes, steps)):
        if step > 0:
            x = g.slice(x, [axis], [starts[index]], [ends[index]], [step])
        else:
            size = g.cast(g.size(x, axis), dtypes.INT64)
            start, end = clamp_bound(starts[index], size, 0), clamp_bound(ends[index], size, -1)
            x = g.Gather(x, start + g.arange(g.Max((start - end - step - 1) / -step, 0)) * step, axis=axis)
    return x


@rewrite_rule("Pad")
def decompose_irregular_pad(rewriter: Rewriter, node: Node) -> Value | None:
    """Pad  =>  Slice and Concat, unless it adds a border to an image or zeros to at most four axes"""
    x, pads = node.get_input(0), node.get_input(1).ints
    if x.shape is None or node.get_optional_input(3) is not None:
        return None
    if pads is None:
        return _crop_before_padding(rewriter.g, node)
    is_image_border = x.rank == 4 and not any(pads[:2] + pads[4:6])
    is_zero_fill = (fill_value := node.get_optional_input(2)) is None or fill_value.scalar == 0
    is_zero_border = node.attrs.get("mode", "constant") == "constant" and is_zero_fill and x.rank <= 4
    is_regular = min(pads, default=0) >= 0 and (is_image_border or is_zero_border)
    return None if is_regular else emit_concatenated_padding(rewriter.g, node)


def _crop_before_padding(g: Builder, node: Node) -> Value:
    """Apply the negative elements of computed `pads` with a Slice."""
    x, pads, *other_inputs = node.operands
    before, after = pads[: x.rank], pads[x.rank :]
    x = g.slice(x, range(x.rank), g.Max(-before, 0), g.Shape(x) + g.Min(after, 0))
    return g.emit(node.op, [x, g.Max(pads, 0), *other_inputs], node.attrs)[0]
