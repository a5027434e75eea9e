"""Turn an image into the inputs of a model, as its toolkit does."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from paddlemap.core.files.paths import PathLike
from paddlemap.core.image_tasks.config import SIZE_INPUTS, TaskConfig, find_image_input
from paddlemap.core.image_tasks.steps import INTERPOLATIONS, CenterCrop, Normalize, Resize, compute_output_size
from paddlemap.core.onnx_format.graph_protos import Tensor
from paddlemap.core.onnx_format.provenance import Provenance
from paddlemap.core.tensors.dtypes import Array
from paddlemap.imaging.configuration import read_file_metadata
from paddlemap.imaging.images import create_image_error, import_image_library, load_image
from paddlemap.runtimes.loading import read_signature

type Feed = dict[str, Array]

MAX_RESIZED_PIXELS = 1 << 26
_PILLOW_FILTERS = {"nearest": "NEAREST", "linear": "BILINEAR", "cubic": "BICUBIC", "area": "BOX", "lanczos": "LANCZOS"}


class Preprocessor:
    """Creates the feed of a model with these `inputs`. `paddle_names` maps a renamed input to its original name."""

    def __init__(
        self, config: TaskConfig, inputs: Sequence[Tensor], paddle_names: Mapping[str, str] | None = None
    ) -> None:
        self.config, self.inputs = config, inputs
        self.roles = [(paddle_names or {}).get(tensor.name, tensor.name) for tensor in inputs]
        if not config.embeds_preprocessing:
            image_index = find_image_input([(role, tensor.shape) for role, tensor in zip(self.roles, inputs)])
            self.config = config.fit_to_input(inputs[image_index].shape)

    def create_feed(self, image: Array, path: Path) -> Feed:
        """`image` holds the RGB pixels of the file at `path`."""
        if self.config.embeds_preprocessing:
            return {self.inputs[0].name: image}
        try:
            pixels, resized_size = preprocess_image(self.config, image)
        except ValueError as error:
            raise create_image_error(path, str(error)) from None
        sizes = dict(zip(SIZE_INPUTS, (np.array([resized_size]), np.array([resized_size]) / image.shape[:2])))
        return {
            tensor.name: np.ascontiguousarray(sizes.get(role, pixels), tensor.dtype)
            for role, tensor in zip(self.roles, self.inputs)
        }


def create_preprocessor(path: PathLike, config: TaskConfig) -> Preprocessor:
    """Return the preprocessor for the inputs of the ONNX file at `path`."""
    return Preprocessor(config, read_signature(Path(path))[0], Provenance.read(read_file_metadata(Path(path))).renamed)


def create_feed_loader(path: PathLike, config: TaskConfig) -> Callable[[Path], Feed]:
    """Return a function from an image's path to the feed of the ONNX file. It raises UnreadableImageError."""
    preprocessor = create_preprocessor(path, config)
    return lambda image_path: preprocessor.create_feed(load_image(image_path), image_path)


def preprocess_image(config: TaskConfig, image: Array) -> tuple[Array, tuple[int, int]]:
    """Return the float32 [1, 3, height, width] tensor of an RGB image, and its size after the last resize."""
    pixels = image if config.channel_order == "RGB" else np.ascontiguousarray(image[..., ::-1])
    resized_size = image.shape[0], image.shape[1]
    for step in config.steps:
        height, width = pixels.shape[:2]
        new_height, new_width = compute_output_size(step, height, width)
        if new_height * new_width > MAX_RESIZED_PIXELS:
            raise ValueError(f"would become {new_width}x{new_height}, over the limit of {MAX_RESIZED_PIXELS} pixels")
        if isinstance(step, Resize):
            pixels, resized_size = _resize_image(pixels, step, new_height, new_width), (new_height, new_width)
        elif isinstance(step, Normalize):
            mean, std = np.array(step.mean, np.float32), np.array(step.std, np.float32)
            pixels = (pixels.astype(np.float32) * np.float32(step.scale) - mean) / std
        elif isinstance(step, CenterCrop):
            if new_height > height or new_width > width:
                raise ValueError(f"is {width}x{height} before the crop to {new_width}x{new_height}")
            top, left = (height - new_height) // 2, (width - new_width) // 2
            pixels = pixels[top : top + new_height, left : left + new_width]
        else:
            canvas = np.full((new_height, new_width, 3), step.value, np.float32)
            canvas[:height, :width] = pixels
            pixels = canvas
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32), resized_size


def _resize_image(pixels: Array, step: Resize, height: int, width: int) -> Array:
    if step.backend == "pillow":
        if pixels.dtype != np.uint8:
            raise ValueError("cannot be resized with the backend pil after it is normalized or padded")
        pillow = import_image_library("PIL.Image")
        resampling = pillow.Resampling[_PILLOW_FILTERS[step.interpolation]]
        return np.asarray(pillow.fromarray(pixels).resize((width, height), resampling))
    source = pixels.astype(np.float32) if step.backend == "opencv_float" else pixels
    flag = INTERPOLATIONS.index(step.interpolation)
    return np.asarray(import_image_library().resize(source, (width, height), interpolation=flag))
