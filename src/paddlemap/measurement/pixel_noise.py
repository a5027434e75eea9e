"""Change the images of a feed by one pixel level, as another image decoder or resizer would."""

from __future__ import annotations

import numpy as np

from paddlemap.core.tensors.dtypes import UINT8, Array
from paddlemap.runtimes.models import Feed

_MAX_CHANNEL_COUNT = 4
_MIN_LEVEL_COUNT = 128  # so that the level of a binary image is not its whole range


def is_image(array: Array) -> bool:
    """Return True for uint8 pixels, or for a float batch with its channels first."""
    if array.dtype == UINT8:
        return array.ndim in (3, 4) and array.size > 0 and array.shape[-1] <= _MAX_CHANNEL_COUNT
    return array.dtype.kind == "f" and array.ndim == 4 and array.size > 0 and array.shape[1] <= _MAX_CHANNEL_COUNT


def add_pixel_noise(feed: Feed, random: np.random.Generator) -> Feed:
    """Add -1, 0 or 1 level to each pixel. Other inputs have no known noise, and stay as they are."""
    return {name: _add_noise(array, random) if is_image(array) else array for name, array in feed.items()}


def _add_noise(image: Array, random: np.random.Generator) -> Array:
    noise = random.integers(-1, 2, image.shape, np.int8)
    if image.dtype == UINT8:
        return np.asarray(np.clip(image + noise, 0, 255).astype(UINT8))
    levels = np.array([_measure_level(image[:, channel]) for channel in range(image.shape[1])], image.dtype)
    return np.asarray(image + noise * levels[:, None, None])


def _measure_level(channel: Array) -> float:
    """Return the spacing of the normalized pixel values. It is nearly 0 for data that never had 8 bits."""
    values = np.unique(channel[np.isfinite(channel)])
    if len(values) < 2:
        return 0
    return float(min(np.median(np.diff(values)), (values[-1] - values[0]) / _MIN_LEVEL_COUNT))
