"""Resize as gathers and weighted sums, for the modes and ranks that a runtime's kernel computes incorrectly."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.builder.tensor_builder import Int
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.tensors.dimensions import divide_dims
from paddlemap.core.tensors.dtypes import FLOAT32, INT64

_TRANSFORMATIONS = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")


def get_transformation(node: Node) -> str:
    """Return the coordinate_transformation_mode of a Resize."""
    return str(node.attrs.get("coordinate_transformation_mode", "half_pixel"))


def get_constant_scales(node: Node) -> list[float] | None:
    """Return the `scales` of a Resize, or None if they are absent or computed."""
    scales = node.get_optional_input(2)
    return None if scales is None or scales.const is None else scales.const.tolist() or None


def _may_round_to_other_pixel(node: Node) -> bool:
    """Return True if a truncating nearest Resize depends on dividing by its scale, since runtimes multiply."""
    if node.attrs.get("mode", "nearest") != "nearest" or node.attrs.get("nearest_mode") != "floor":
        return False
    if get_transformation(node) != "asymmetric":
        return False
    for size, output_size in zip(node.get_input(0).dims[2:], (node.output.shape or ())[2:]):
        if isinstance(size, int) and isinstance(output_size, int):
            indices, old, new = np.arange(output_size, dtype=FLOAT32), np.float32(size), np.float32(output_size)
            if size and output_size and (np.floor(indices / (new / old)) != np.floor(indices * (old / new))).any():
                return True
        elif get_constant_scales(node) is None and not isinstance(divide_dims(output_size, size), int):
            return True
    return False


def is_plain_image_resize(node: Node) -> bool:
    """Return True if a Resize changes only the last two of four axes, to `sizes` or by integer `scales`,
    and selects the same pixels however a runtime rounds its coordinates.
    """
    x, scales = node.get_input(0), get_constant_scales(node)
    if x.shape is None or x.rank != 4 or _may_round_to_other_pixel(node):
        return False
    if scales is not None:
        return scales[:2] == [1, 1] and all(scale.is_integer() for scale in scales)
    dims = zip(x.dims[:2], node.output.shape or ())
    return not any(isinstance(old, int) and isinstance(new, int) and old != new for old, new in dims)


def emit_separable_resize(g: Builder, node: Node) -> Value | None:
    """Resample one axis at a time. Return None for computed scales, antialiasing, cropping and `axes`."""
    x, attrs, scales, sizes = node.get_input(0), node.attrs, get_constant_scales(node), node.get_optional_input(3)
    has_other_options = attrs.get("antialias") or attrs.get("exclude_outside") or "axes" in attrs
    if has_other_options or attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch" or x.shape is None:
        return None
    if get_transformation(node) not in _TRANSFORMATIONS or (x.dtype != FLOAT32 and attrs.get("mode") != "nearest"):
        return None
    for axis, size in reversed(list(enumerate(g.sizes(x)))):
        if scales is not None:
            scale = g.const(scales[axis], FLOAT32)
            output_size = g.cast(g.cast(size, FLOAT32) * scale, INT64)
        elif sizes is not None:
            output_size = sizes[axis]
            scale = g.cast(output_size, FLOAT32) / g.cast(size, FLOAT32)
        else:
            return None
        if scale.scalar != 1 and (scales is not None or output_size.elements != (x.dims[axis],)):
            coordinates = _compute_coordinates(g, get_transformation(node), size, output_size, scale)
            x = _sample_axis(g, x, axis, coordinates, size, attrs)
    return x


def _compute_coordinates(g: Builder, transformation: str, size: Int, output_size: Value, scale: Value) -> Value:
    """Return the input coordinate of each output index."""
    indices, last_index = g.arange(output_size, FLOAT32), g.cast(output_size - 1, FLOAT32)
    if transformation == "align_corners":
        return indices * g.cast(size - 1, FLOAT32) / g.Max(last_index, 1)
    if transformation == "asymmetric":
        return indices / scale
    coordinates = (indices + 0.5) / scale - 0.5
    return coordinates * g.Min(last_index, 1) if transformation == "pytorch_half_pixel" else coordinates


def _sample_axis(g: Builder, x: Value, axis: int, coordinates: Value, size: Int, attrs: dict[str, Any]) -> Value:
    def gather_clamped_pixels(indices: Value) -> Value:
        return g.Gather(x, g.cast(g.Min(g.Max(indices, 0), g.cast(size - 1, FLOAT32)), INT64), axis=axis)

    mode, nearest_mode = attrs.get("mode", "nearest"), attrs.get("nearest_mode", "round_prefer_floor")
    if mode == "nearest":
        shifted = coordinates + {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(nearest_mode, 0)
        return gather_clamped_pixels(
            g.Ceil(shifted) if nearest_mode in ("ceil", "round_prefer_floor") else g.Floor(shifted)
        )
    base_indices = g.Floor(coordinates)
    t = g.reshape(coordinates - base_indices, [-1, *[1] * (x.rank - axis - 1)])
    if mode == "linear":
        weights = {0: 1 - t, 1: t}
    else:  # Keys' kernel at the distances 1 + t, t, 1 - t and 2 - t
        a, s = attrs.get("cubic_coeff_a", -0.75), 1 - t
        near, far = ((d * (a + 2) - (a + 3)) * d * d + 1 for d in (t, s))
        weights = {-1: t * s * s * a, 0: near, 1: far, 2: s * t * t * a}
    return reduce(g.Add, (gather_clamped_pixels(base_indices + offset) * weight for offset, weight in weights.items()))
