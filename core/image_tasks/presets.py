"""The default configurations of PaddleOCR and PaddleClas, for models that were published without one."""

from __future__ import annotations

from paddlemap.core.image_tasks.config import CLASSIFICATION, TEXT_DETECTION, TEXT_RECOGNITION, TaskConfig
from paddlemap.core.image_tasks.steps import CenterCrop, Normalize, Pad, Resize, Step

IMAGENET_NORMALIZATION = Normalize(1 / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
SYMMETRIC_NORMALIZATION = Normalize(1 / 255, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
MAX_LINE_WIDTH = 3200  # PaddleX's


def create_text_line_steps(height: int, padded_width: int, max_width: int) -> tuple[Step, ...]:
    return Resize("text_line", (height, padded_width, max_width)), SYMMETRIC_NORMALIZATION, Pad(width=padded_width)


PRESETS = {
    "ppocr-det": TaskConfig(
        TEXT_DETECTION, (), "BGR", (Resize("limit_max", (960,), 32), IMAGENET_NORMALIZATION), box_threshold=0.6
    ),
    "ppocr-rec": TaskConfig(TEXT_RECOGNITION, (), "BGR", create_text_line_steps(48, 320, MAX_LINE_WIDTH)),
    "ppocr-cls": TaskConfig(CLASSIFICATION, ("0", "180"), "BGR", create_text_line_steps(48, 192, 192)),
    "imagenet": TaskConfig(
        CLASSIFICATION, (), "RGB", (Resize("short_side", (256,)), CenterCrop(224, 224), IMAGENET_NORMALIZATION)
    ),
}
