"""The preprocessing steps, and the image sizes that they produce.

Sizes use exact integer arithmetic, so that NumPy preprocessing and the graph share one definition.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

type Channels = tuple[float, float, float]

MAX_SIDE = 16384  # of a size in a configuration
INTERPOLATIONS = ("nearest", "linear", "cubic", "area", "lanczos")  # in the order of OpenCV's flags
RESIZE_RULES = (
    "fixed",
    "short_side",
    "long_side",
    "fit",
    "limit_max",
    "limit_min",
    "text_line",
    "long_side_floor",
    "short_side_floor",
    "thumbnail",
)
RESIZE_BACKENDS = ("opencv", "opencv_float", "pillow")
LUMA_WEIGHTS = (19595, 38470, 7471)  # Pillow's for RGB, in units of 2**-16
_MAX_TEXT_DETECTION_SIDE = 4000  # PaddleX's max_side_limit


class Resize(NamedTuple):
    """`rule` gives the meaning of `size`.

    fixed: (height, width). short_side, long_side: (length,) of that side. fit: (short, long) upper bounds.
    limit_max, limit_min: (length,) that bounds the long side from above or the short side from below.
    text_line: (height, padded width, maximum width). short_side_floor, long_side_floor: the other side is rounded down.
    thumbnail: (height, width) upper bounds, as Pillow's method of that name has.
    """

    rule: str
    size: tuple[int, ...]
    multiple: int = 1  # of both sides: the nearest for the limit rules, else the next
    interpolation: str = "linear"
    backend: str = "opencv"  # opencv_float does not round the pixels; pillow antialiases


class CenterCrop(NamedTuple):
    height: int
    width: int


class Normalize(NamedTuple):
    """`(x * scale - mean) / std`, with the channels in the model's order."""

    scale: float
    mean: Channels
    std: Channels


class Pad(NamedTuple):
    """Pad the bottom and the right to at least `height` and `width`, and to a `multiple`."""

    height: int = 0
    width: int = 0
    multiple: int = 1
    value: Channels = (0.0, 0.0, 0.0)


class CenterPad(NamedTuple):
    """Pad all sides with black, to at least `height` and `width`."""

    height: int
    width: int


class CropMargin(NamedTuple):
    """Crop to the pixels whose luma is below `threshold`, once the image's range is stretched to 0 to 255."""

    threshold: int = 200


class Warp(NamedTuple):
    """Sample `height` by `width` pixels linearly, with black outside the image.

    The image's width fills the result and its center is kept. With `is_unbiased` both sides do, from corner to corner.
    """

    height: int
    width: int
    is_unbiased: bool = False


class Grayscale(NamedTuple):
    """Replace the channels with their weighted sum. The model then takes one channel."""

    weights: Channels


type Step = Resize | CenterCrop | Normalize | Pad | CenterPad | CropMargin | Warp | Grayscale
STEP_TYPES = (Resize, CenterCrop, Normalize, Pad, CenterPad, CropMargin, Warp, Grayscale)


class Arithmetic(NamedTuple):
    """Operations on non-negative integers, which are Python ints or graph values."""

    minimum: Callable[[Any, Any], Any] = min
    maximum: Callable[[Any, Any], Any] = max
    divide: Callable[[Any, Any], Any] = operator.floordiv

    def divide_up(self, dividend: Any, divisor: Any) -> Any:
        return self.divide(dividend + (divisor - 1), divisor)

    def divide_nearest(self, dividend: Any, divisor: Any) -> Any:
        """Round half to even, as Python's `round` does."""
        quotient = self.divide(dividend, divisor)
        parity = quotient - self.divide(quotient, 2) * 2
        return self.divide(dividend * 2 + parity + (divisor - 1), divisor * 2)


INTEGERS = Arithmetic()


def compute_output_size(step: Step, height: Any, width: Any, math: Arithmetic = INTEGERS) -> tuple[Any, Any]:
    """Return the height and the width of the image after `step`. For CropMargin, these are upper bounds."""
    if isinstance(step, (Normalize, Grayscale, CropMargin)):
        return height, width
    if isinstance(step, (CenterCrop, Warp)):
        return step.height, step.width
    if isinstance(step, CenterPad):
        return math.maximum(height, step.height), math.maximum(width, step.width)
    if isinstance(step, Pad):
        sides = [
            math.maximum(side, bound) if bound else side for side, bound in ((height, step.height), (width, step.width))
        ]
    elif step.rule in ("limit_max", "limit_min"):
        return _compute_limited_size(step, height, width, math)
    else:
        sides = _compute_scaled_size(step, height, width, math)
    height, width = (
        math.divide_up(side, step.multiple) * step.multiple if step.multiple > 1 else side for side in sides
    )
    return height, width


def _compute_scaled_size(step: Resize, height: Any, width: Any, math: Arithmetic) -> list[Any]:
    if step.rule == "fixed":
        return list(step.size)
    if step.rule == "text_line":
        line_height, padded_width, max_width = step.size
        canvas_width = math.minimum(math.maximum(math.divide(width * line_height, height), padded_width), max_width)
        return [line_height, math.minimum(math.divide_up(width * line_height, height), canvas_width)]
    if step.rule == "long_side_floor":
        return [math.maximum(math.divide(x * step.size[0], math.maximum(height, width)), 1) for x in (height, width)]
    if step.rule == "short_side_floor":
        return [math.divide(side * step.size[0], math.minimum(height, width)) for side in (height, width)]
    if step.rule == "thumbnail":
        return _compute_thumbnail_size(step, height, width, math)

    def scale_sides(length: int, reference: Any) -> list[Any]:
        return [math.maximum(math.divide_nearest(side * length, reference), 1) for side in (height, width)]

    if step.rule == "short_side":
        return scale_sides(step.size[0], math.minimum(height, width))
    by_long_side = scale_sides(step.size[-1], math.maximum(height, width))
    if step.rule == "long_side":
        return by_long_side
    return list(map(math.minimum, by_long_side, scale_sides(step.size[0], math.minimum(height, width))))


def _compute_thumbnail_size(step: Resize, height: Any, width: Any, math: Arithmetic) -> list[Any]:
    """Pillow rounds the free side to the nearest aspect ratio, width over height, and a tie down."""
    max_height, max_width = step.size
    lower_height = math.divide(height * max_width, width)
    # The quotient q rounds up if it exceeds the harmonic mean of its two neighbors.
    excess = height * max_width * (lower_height * 2 + 1) - width * lower_height * (lower_height + 1) * 2
    fitted_height = lower_height + math.minimum(math.maximum(excess, 0), 1)
    fitted_width = math.maximum(math.divide(width * max_height * 2 + height - 1, height * 2), 1)
    return [
        math.minimum(math.minimum(height, max_height), fitted_height),
        math.minimum(math.minimum(width, max_width), fitted_width),
    ]


def _compute_limited_size(step: Resize, height: Any, width: Any, math: Arithmetic) -> tuple[Any, Any]:
    def limit_sides(sides: list[Any], length: int, is_upper_bound: bool) -> list[Any]:
        select, clamp = (math.maximum, math.minimum) if is_upper_bound else (math.minimum, math.maximum)
        reference = select(*sides)
        return [math.divide(side * clamp(reference, length), reference) for side in sides]

    sides = limit_sides([height, width], step.size[0], step.rule == "limit_max")
    if step.rule == "limit_min" or step.size[0] > _MAX_TEXT_DETECTION_SIDE:
        sides = limit_sides(sides, _MAX_TEXT_DETECTION_SIDE, True)
    height, width = (math.maximum(math.divide_nearest(side, step.multiple), 1) * step.multiple for side in sides)
    return height, width


def get_static_size(steps: tuple[Step, ...]) -> tuple[int | None, int | None]:
    """Return the height and the width after `steps`, each None if it depends on the image."""
    size: tuple[int | None, int | None] = None, None
    bounds = (MAX_SIDE + 1, MAX_SIDE + 1)  # no step pads to this size
    for step in steps:
        if isinstance(step, CropMargin):
            size = None, None
        elif isinstance(step, Resize) and step.rule == "thumbnail":
            size, bounds = (None, None), (step.size[0], step.size[1])
        elif isinstance(step, (CenterCrop, Warp)) or (isinstance(step, Resize) and step.rule == "fixed"):
            size = bounds = compute_output_size(step, 1, 1)
        elif isinstance(step, Resize) and step.rule == "text_line":
            size, bounds = (step.size[0], None), (step.size[0], step.size[2])
        elif isinstance(step, Resize):
            bound = step.size[-1] if step.rule in ("fit", "long_side") and step.multiple == 1 else MAX_SIDE + 1
            size, bounds = (None, None), (bound, bound)
        elif isinstance(step, (Pad, CenterPad)):
            padded = compute_output_size(step, *bounds)
            height, width = (
                padded[axis] if size[axis] or bounds[axis] <= minimum else None
                for axis, minimum in enumerate((step.height, step.width))
            )
            size, bounds = (height, width), padded
    return size


def count_channels(steps: tuple[Step, ...]) -> int:
    return 1 if any(isinstance(step, Grayscale) for step in steps) else 3


def check_step(step: Step) -> None:
    """Raise ValueError if a parameter of `step` is out of range."""
    if isinstance(step, Normalize):
        numbers, sizes = [step.scale, *step.mean, *step.std], []
        is_valid = len(step.mean) == len(step.std) == 3 and all(abs(x) > 1e-9 for x in (step.scale, *step.std))
    elif isinstance(step, Pad):
        numbers, sizes = [*step.value], [step.height or 1, step.width or 1, step.multiple]
        is_valid = len(step.value) == 3
    elif isinstance(step, Grayscale):
        numbers, sizes, is_valid = [*step.weights], [], len(step.weights) == 3
    elif not isinstance(step, Resize):
        numbers, sizes, is_valid = [], [*step[:2]], True
    else:
        numbers, sizes = [], [*step.size, step.multiple]
        is_valid = (
            step.rule in RESIZE_RULES
            and len(step.size) == {"fixed": 2, "fit": 2, "thumbnail": 2, "text_line": 3}.get(step.rule, 1)
            and step.interpolation in INTERPOLATIONS
            and step.backend in RESIZE_BACKENDS
        )
    if not all(isinstance(size, int) and 0 < size <= MAX_SIDE for size in sizes):
        raise ValueError(f"sizes must be integers from 1 to {MAX_SIDE}")
    if not (is_valid and all(abs(number) < 1e9 for number in numbers)):
        raise ValueError(f"invalid parameters in {step!r:.200}")
