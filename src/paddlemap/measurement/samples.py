"""The inputs that a model is measured on. One sample is in memory at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddlemap.core.errors import PaddlemapError, suggest_closest_name
from paddlemap.core.image_tasks.config import TaskConfig
from paddlemap.core.onnx_format.graph_protos import Tensor
from paddlemap.core.tensors.dtypes import Array
from paddlemap.imaging.agreement import METRIC_NAMES, Agreement, measure_agreement
from paddlemap.imaging.configuration import load_task_config
from paddlemap.options.groups import SampleOptions
from paddlemap.runtimes.models import Feed, read_signature
from paddlemap.verification.inputs import load_arrays

type Metric = Callable[[Sequence[Array], Sequence[Array]], Agreement]


class Samples(NamedTuple):
    loaders: Sequence[Callable[[], Feed]]
    metric: Metric | None = None  # the task's, if it is known
    metric_name: str = "similarity of the outputs"
    config: TaskConfig | None = None

    def iterate_feeds(self) -> Iterator[Feed]:
        return (load_feed() for load_feed in self.loaders)

    def split_evenly(self, count: int) -> tuple[Samples, Samples]:
        """Return `count` samples that are spread over all of them, and the others."""
        indices = {index * len(self.loaders) // count for index in range(count)}
        groups = ([load for i, load in enumerate(self.loaders) if (i in indices) == is_in] for is_in in (True, False))
        first, second = (self._replace(loaders=loaders) for loaders in groups)
        return first, second


def load_samples(path: Path, options: SampleOptions, max_batch_size: int = 1) -> Samples | None:
    """Return the samples of `images` and `data` for the ONNX file `path`, with the task's metric if it is known."""
    loaders, inputs, config = list[Callable[[], Feed]](), read_signature(path)[0], None
    try:
        config = load_task_config(path, options.config, options.labels)
    except PaddlemapError:
        if options.images or (options.config and options.data):
            raise
    if options.images and config:
        from paddlemap.imaging.images import list_images
        from paddlemap.imaging.preprocessing import create_feed_loader

        load_feed = create_feed_loader(path, config)
        loaders += [partial(load_feed, image_path) for image_path in list_images(options.images)]
    for data in options.data:
        arrays, source = (data, "The data") if isinstance(data, Mapping) else (load_arrays(Path(data)), str(data))
        loaders += split_arrays(arrays, inputs, source, max_batch_size)
    if not loaders and options.data:
        raise PaddlemapError("The data holds no sample: its arrays are empty.")
    if config and loaders:
        return Samples(loaders, partial(measure_agreement, config), METRIC_NAMES[config.task], config)
    return Samples(loaders) if loaders else None


def split_arrays(
    arrays: Mapping[str, Array], inputs: Sequence[Tensor], source: str, max_batch_size: int = 1
) -> list[Callable[[], Feed]]:
    """Split along the first axis, into batches of the model's static batch size or of 1.

    Up to `max_batch_size` rows that the model takes at once stay one batch.
    """
    feed, batch_sizes = {}, {}
    for name, dtype, shape in inputs:
        if name not in arrays and not len(arrays) == len(inputs) == 1:
            raise PaddlemapError(f"{source} has no array for the input {name!r}.{suggest_closest_name(name, arrays)}")
        array = np.asarray(arrays[name] if name in arrays else next(iter(arrays.values())))
        if array.dtype.kind not in "biuf" or (np.dtype(dtype).kind != "f" and (array.astype(dtype) != array).any()):
            raise PaddlemapError(f"{source} gives {array.dtype} for the input {name}, which {dtype} cannot represent.")
        has_other_dims = any(isinstance(dim, int) and dim != size for dim, size in zip(shape[1:], array.shape[1:]))
        if array.ndim != len(shape) or has_other_dims:
            raise PaddlemapError(f"{source} gives the shape {list(array.shape)} for the input {name}, not {shape}.")
        feed[name] = array.astype(dtype, copy=False)
        if shape:
            batch_sizes[name] = shape[0] if isinstance(shape[0], int) and shape[0] else 1
    batch_counts = {len(feed[name]) / size for name, size in batch_sizes.items()}
    if len(batch_counts) != 1 or not (batch_count := batch_counts.pop()).is_integer():
        return [lambda: feed]  # the first axes are not one batch axis, so the file is one sample
    has_dynamic_batch = not any(isinstance(dim, int) for tensor in inputs for dim in tensor.shape[:1])
    if has_dynamic_batch and 0 < batch_count <= max_batch_size:
        return [lambda: feed]

    def create_loader(index: int) -> Callable[[], Feed]:
        return lambda: feed | {name: feed[name][index * size :][:size] for name, size in batch_sizes.items()}

    return [create_loader(index) for index in range(int(batch_count))]


def generate_feed(inputs: Sequence[Tensor]) -> Feed:
    """Return inputs for timing: random floats, and ones for integers, which are valid as ids, masks and lengths."""
    random, feed = np.random.default_rng(0), {}
    for name, dtype, shape in inputs:
        if any(isinstance(dim, str) for dim in shape[1:]):
            raise PaddlemapError(
                f"Timing needs the shape of the input {name}, which is {shape}. Make it static with --input-shape, "
                "or keep it dynamic and give typical inputs with --data or --images."
            )
        dims = [dim if isinstance(dim, int) else 1 for dim in shape]
        feed[name] = (random.random(dims) if np.dtype(dtype).kind == "f" else np.ones(dims)).astype(dtype)
    return feed
