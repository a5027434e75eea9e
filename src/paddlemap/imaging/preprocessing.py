"""Turn an image into the inputs of a model, as its toolkit does."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np

from paddlemap.core.files.paths import PathLike
from paddlemap.core.image_tasks.config import SIZE_INPUTS, TaskConfig, find_image_input
from paddlemap.core.image_tasks.steps import (
    INTERPOLATIONS,
    LUMA_WEIGHTS,
    CenterCrop,
    CenterPad,
    CropMargin,
    Grayscale,
    Normalize,
    Pad,
    Resize,
    Step,
    Warp,
    compute_output_size,
    count_channels,
)
from paddlemap.core.onnx_format.graph_protos import Tensor
from paddlemap.core.onnx_format.provenance import Provenance
from paddlemap.core.tensors.dtypes import Array
from paddlemap.imaging.configuration import read_file_metadata
from paddlemap.imaging.images import create_image_error, import_image_library, load_image
from paddlemap.runtimes.models import read_signature

type Feed = dict[str, Array]

MAX_RESIZED_PIXELS = 1 << 26
_MAX_PROBE_ROUNDS = 4  # of all steps; rounding to a multiple takes more than one to reach a fixed point
_PILLOW_FILTERS = {"nearest": "NEAREST", "linear": "BILINEAR", "cubic": "BICUBIC", "area": "BOX", "lanczos": "LANCZOS"}


class Preprocessor:
    """Creates the feed of a model with these `inputs`. `paddle_names` maps a renamed input to its original name."""

    def __init__(
        self, config: TaskConfig, inputs: Sequence[Tensor], paddle_names: Mapping[str, str] | None = None
    ) -> None:
        self.config, self.inputs = config, inputs
        self.roles = [(paddle_names or {}).get(tensor.name, tensor.name) for tensor in inputs]
        if not config.embeds_preprocessing:
            image_index = find_image_input(
                [(role, tensor.shape) for role, tensor in zip(self.roles, inputs)], config.steps
            )
            self.config = config.fit_to_input(inputs[image_index].shape)
            self.config.check_preprocessing()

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
    """Return the float32 [1, channel, height, width] tensor of an RGB image, and its size after the last resize."""
    pixels = image if config.channel_order == "RGB" else np.ascontiguousarray(image[..., ::-1])
    resized_size = image.shape[0], image.shape[1]
    for step in config.steps:
        pixels = _apply_step(step, pixels)
        resized_size = (pixels.shape[0], pixels.shape[1]) if isinstance(step, Resize) else resized_size
    pixels = pixels[..., : count_channels(config.steps)]
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32), resized_size


def create_probe_image(config: TaskConfig, image: Array) -> Array:
    """Return a version of `image` that no step resamples, so that a graph preprocesses it exactly as NumPy does."""
    candidate = image
    for step in [*takewhile(lambda step: not isinstance(step, (Normalize, Pad)), config.steps)] * _MAX_PROBE_ROUNDS:
        if not _is_resampled(config.steps, candidate):
            return candidate
        if isinstance(step, Warp):
            step = Resize("fixed", (step.height - step.is_unbiased, step.width - step.is_unbiased))
        candidate = np.ascontiguousarray(_apply_step(step, candidate), np.uint8)
    return np.full_like(image, image.mean((0, 1))) if _is_resampled(config.steps, image) else image


def _is_resampled(steps: Sequence[Step], pixels: Array) -> bool:
    for step in steps:
        size, pixels = pixels.shape[:2], _apply_step(step, pixels)
        if isinstance(step, Resize) and size != pixels.shape[:2]:
            return True
        if isinstance(step, Warp) and size != (step.height - step.is_unbiased, step.width - step.is_unbiased):
            return True
    return False


def _apply_step(step: Step, pixels: Array) -> Array:
    height, width = pixels.shape[:2]
    new_height, new_width = compute_output_size(step, height, width)
    if new_height * new_width > MAX_RESIZED_PIXELS:
        raise ValueError(f"would become {new_width}x{new_height}, over the limit of {MAX_RESIZED_PIXELS} pixels")
    top, left = abs(height - new_height) // 2, abs(width - new_width) // 2
    match step:
        case Resize():
            return _resize_image(pixels, step, new_height, new_width)
        case Normalize():
            mean, std = np.array(step.mean, np.float32), np.array(step.std, np.float32)
            return (pixels.astype(np.float32) * np.float32(step.scale) - mean) / std
        case CenterCrop():
            if new_height > height or new_width > width:
                raise ValueError(f"is {width}x{height} before the crop to {new_width}x{new_height}")
            return pixels[top : top + new_height, left : left + new_width]
        case Pad():
            canvas = np.full((new_height, new_width, 3), step.value, np.float32)
            canvas[:height, :width] = pixels
            return canvas
        case CenterPad():
            return np.pad(pixels, [(top, new_height - height - top), (left, new_width - width - left), (0, 0)])
        case CropMargin():
            luma = (pixels.astype(np.int64) @ LUMA_WEIGHTS + (1 << 15)) >> 16
            rows, columns = np.nonzero((luma - luma.min()) * 255 < step.threshold * np.ptp(luma))
            return pixels[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1] if rows.size else pixels
        case Warp():
            return _warp_image(pixels, step)
        case Grayscale():
            return np.repeat(pixels @ np.array(step.weights, np.float32)[:, None], 3, axis=2)


def _warp_image(pixels: Array, step: Warp) -> Array:
    cv2, (height, width) = import_image_library(), pixels.shape[:2]
    if step.is_unbiased:
        matrix = [[(step.width - 1) / width, 0, 0], [0, (step.height - 1) / height, 0]]
    else:
        matrix = [[step.width / width, 0, 0], [0, step.width / width, (step.height - height * step.width / width) / 2]]
    return np.asarray(cv2.warpAffine(pixels, np.array(matrix), (step.width, step.height), flags=cv2.INTER_LINEAR))


def _resize_image(pixels: Array, step: Resize, height: int, width: int) -> Array:
    if step.backend == "pillow":
        if pixels.dtype != np.uint8:
            raise ValueError("cannot be resized with the backend pil after it is normalized or padded")
        pillow = import_image_library("PIL.Image")
        resampling = pillow.Resampling[_PILLOW_FILTERS[step.interpolation]]
        reducing_gap = 2.0 if step.rule == "thumbnail" else None
        return np.asarray(pillow.fromarray(pixels).resize((width, height), resampling, reducing_gap=reducing_gap))
    source = pixels.astype(np.float32) if step.backend == "opencv_float" else pixels
    flag = INTERPOLATIONS.index(step.interpolation)
    return np.asarray(import_image_library().resize(source, (width, height), interpolation=flag))
