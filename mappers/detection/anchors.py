"""Anchor generation: the same boxes around every cell of a feature map, as [height, width, box, 4]."""

import math
from collections.abc import Sequence

from paddlemap import Builder, Mapper, Unsupported, Value, Values, register
from paddlemap.core.tensors.dtypes import FLOAT32, INT32
from paddlemap.mappers.common.indices import require_length
from paddlemap.mappers.common.windows import get_spatial_dims

_MAX_ENTRIES = 256
_LIMITS = f"up to {_MAX_ENTRIES} sizes and as many ratios"


def _compute_centers(g: Builder, features: Value, steps: Sequence[Value], offset: float) -> Value:
    """(x, y, x, y) of each cell, as [height, width, 1, 4]."""
    height, width = require_length(2, get_spatial_dims(g, features), "the feature map's size")
    x, y = ((g.arange(count, FLOAT32) + offset) * step for count, step in zip((width, height), steps))
    return x[:, None, None] * [1.0, 0.0, 1.0, 0.0] + y[:, None, None, None] * [0.0, 1.0, 0.0, 1.0]


def _create_centered_boxes(g: Builder, shapes: Sequence[tuple[float, float]]) -> Value:
    if not shapes:
        raise Unsupported("the list of box sizes is empty")
    return g.const([[-width / 2, -height / 2, width / 2, height / 2] for width, height in shapes], FLOAT32)


def _compute_steps(g: Builder, features: Value, image: Value, step_w: float, step_h: float) -> list[Value]:
    if step_w and step_h:
        return [g.const(step_w, FLOAT32), g.const(step_h, FLOAT32)]
    return [g.cast(g.size(image, axis), FLOAT32) / g.cast(g.size(features, axis), FLOAT32) for axis in (3, 2)]


def _normalize_boxes(g: Builder, boxes: Value, image: Value) -> Value:
    return boxes / g.cast(g.vector([g.size(image, 3), g.size(image, 2)] * 2), FLOAT32)


def _attach_variances(g: Builder, boxes: Value, variances: list[float], features: Value) -> Values:
    variance_vector = g.const(require_length(4, variances, "variances"), features.dtype)
    return g.cast(boxes, features.dtype), g.expand(variance_vector, g.Shape(boxes))


def _check_lists(*lists: list[float]) -> None:
    if max(map(len, lists)) > _MAX_ENTRIES:
        raise Unsupported(f"a list has more than {_MAX_ENTRIES} sizes or ratios")
    if not all(1e-30 < entry < 1e30 for entries in lists for entry in entries):
        raise Unsupported("sizes, ratios and strides must be positive, between 1e-30 and 1e30")


def _apply_aspect_ratio(size: float, ratio: float) -> tuple[float, float]:
    return size * math.sqrt(ratio), size / math.sqrt(ratio)


@register("prior_box")
class PriorBox(Mapper):
    limits = _LIMITS

    def opset7(
        self,
        g: Builder,
        input: Value,
        image: Value,
        *,
        min_sizes: list[float],
        max_sizes: list[float],
        aspect_ratios: list[float],
        variances: list[float],
        flip: bool,
        clip: bool,
        step_w: float,
        step_h: float,
        offset: float,
        min_max_aspect_ratios_order: bool,
    ) -> Values:
        _check_lists(min_sizes, max_sizes, aspect_ratios)
        ratios = [1.0]
        for ratio in aspect_ratios:
            if all(abs(ratio - existing_ratio) >= 1e-6 for existing_ratio in ratios):
                ratios += [ratio, 1 / ratio] if flip else [ratio]
        shapes = []
        for index, size in enumerate(min_sizes):
            boxes = [_apply_aspect_ratio(size, ratio) for ratio in ratios]
            if max_sizes:
                side = math.sqrt(size * require_length(len(min_sizes), max_sizes, "max_sizes")[index])
                boxes.insert(1 if min_max_aspect_ratios_order else len(boxes), (side, side))
            shapes += boxes
        centers = _compute_centers(g, input, _compute_steps(g, input, image, step_w, step_h), offset)
        priors = _normalize_boxes(g, centers + _create_centered_boxes(g, shapes), image)
        return _attach_variances(g, g.Clip(priors, 0, 1) if clip else priors, variances, input)


@register("density_prior_box")
class DensityPriorBox(Mapper):
    """Each size is repeated on a grid of density x density points within the cell."""

    limits = f"{_LIMITS}; up to 65536 boxes for each cell"

    def opset7(
        self,
        g: Builder,
        input: Value,
        image: Value,
        *,
        densities: list[int],
        fixed_sizes: list[float],
        fixed_ratios: list[float],
        variances: list[float],
        clip: bool,
        step_w: float,
        step_h: float,
        offset: float,
        flatten_to_2d: bool,
    ) -> Values:
        _check_lists(fixed_sizes, fixed_ratios, [*densities])
        if sum(density**2 for density in densities) * len(fixed_ratios) > 1 << 16:
            raise Unsupported(f"the densities {densities} give more than 65536 boxes for each cell")
        shapes, points, divisors = [], [], []
        for size, density in zip(fixed_sizes, require_length(len(fixed_sizes), densities, "densities")):
            for ratio in fixed_ratios:
                shapes += [_apply_aspect_ratio(size, ratio)] * density**2
                points += [[x + 0.5, y + 0.5] * 2 for y in range(density) for x in range(density)]
                divisors += [[density]] * density**2
        steps, centered_boxes = _compute_steps(g, input, image, step_w, step_h), _create_centered_boxes(g, shapes)
        cell_size = g.cast((steps[0] + steps[1]) * 0.5, INT32)
        shifts = (
            g.cast(cell_size / g.const(divisors, INT32), FLOAT32) * g.const(points) - g.cast(cell_size, FLOAT32) / 2
        )
        priors = _normalize_boxes(g, _compute_centers(g, input, steps, offset) + (shifts + centered_boxes), image)
        priors = (
            g.Clip(priors, 0, 1) if clip else g.concat([g.Relu(priors[..., :2]), g.Clip(priors[..., 2:], None, 1)], 3)
        )
        return _attach_variances(g, g.reshape(priors, [-1, 4]) if flatten_to_2d else priors, variances, input)


@register("anchor_generator")
class AnchorGenerator(Mapper):
    limits = _LIMITS

    def opset7(
        self,
        g: Builder,
        input: Value,
        *,
        anchor_sizes: list[float],
        aspect_ratios: list[float],
        variances: list[float],
        stride: list[float],
        offset: float,
    ) -> Values:
        _check_lists(anchor_sizes, aspect_ratios, stride)
        step_w, step_h = require_length(2, stride, "stride")
        shapes = []
        for ratio in aspect_ratios:
            width = math.floor(math.sqrt(step_w * step_h / ratio) + 0.5)
            height = math.floor(width * ratio + 0.5)
            shapes += [(size / step_w * width - 1, size / step_h * height - 1) for size in anchor_sizes]
        centers = _compute_centers(g, input, [g.const(step, FLOAT32) for step in stride], offset) - offset
        return _attach_variances(g, centers + _create_centered_boxes(g, shapes), variances, input)
