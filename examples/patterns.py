"""Generate the noisy images that the example model classifies."""

import numpy as np

NAMES = ("rows", "columns", "checks", "plain")


def generate_images(labels: np.ndarray, generator: np.random.Generator, size: int = 12) -> np.ndarray:
    y, x = np.indices((size, size))
    patterns = np.stack([y % 2, x % 2, (x + y) % 2, np.full_like(x, 0.5, float)])[labels, None]
    return (patterns + generator.normal(0, 0.2, patterns.shape)).astype("float32")
