"""List and decode image files. OpenCV decodes them, as it does in the toolkits."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from paddlemap.core.errors import PaddlemapError, escape_control_characters
from paddlemap.core.files.file_types import create_file_error, create_read_error
from paddlemap.core.files.paths import PathLike
from paddlemap.core.tensors.dtypes import Array

# Formats that OpenCV may lack are listed too, so that such a file is reported as unreadable.
IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .tif .tiff .webp .gif .jp2 .pbm .pgm .ppm .pnm .avif .heic .heif .jxl".split()
)
MAX_IMAGE_BYTES = 1 << 30


class UnreadableImageError(PaddlemapError):
    """One image cannot be decoded or preprocessed. Other images may still be usable."""


def import_image_library(name: str = "cv2") -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise PaddlemapError(
            f"Reading images needs the extra `images` ({error}). "
            "Install it with `pip install opencv-python-headless pillow`."
        ) from None


def list_images(directory: PathLike) -> list[Path]:
    """Return the image files in `directory` and its subdirectories, sorted. A single file is a list of one."""
    root = Path(directory)
    if os.path.isfile(root):
        return [root]

    def raise_read_error(error: OSError) -> None:
        raise create_read_error(Path(error.filename), error)

    paths = sorted(
        Path(parent, name)
        for parent, _, names in os.walk(root, onerror=raise_read_error)
        for name in names
        if os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES
    )
    if not paths:
        raise create_file_error(root, "contains no image file, such as .jpg or .png.")
    return paths


def load_image(path: Path) -> Array:
    """Return uint8 RGB pixels of shape [height, width, 3], rotated as the EXIF orientation says."""
    cv2 = import_image_library()
    try:
        if path.stat().st_size > MAX_IMAGE_BYTES or not path.is_file():
            raise create_image_error(path, f"is not a regular file of at most {MAX_IMAGE_BYTES >> 30} GiB")
        data = np.frombuffer(path.read_bytes(), np.uint8)
        image: Array | None = cv2.imdecode(data, cv2.IMREAD_COLOR) if data.size else None
    except OSError as error:
        raise create_image_error(path, f"cannot be read: {error.strerror}") from None
    except cv2.error as error:
        raise create_image_error(path, f"cannot be decoded: {error.err}") from None
    if image is None:
        raise create_image_error(
            path, "is damaged, or in a format that OpenCV cannot decode" if data.size else "is empty"
        )
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2RGB))  # OpenCV 4.10 has no IMREAD_COLOR_RGB


def create_image_error(path: Path, problem: str) -> UnreadableImageError:
    return UnreadableImageError(escape_control_characters(f"{path} {problem}."))
