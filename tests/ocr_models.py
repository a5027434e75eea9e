"""A small OCR pipeline whose characters are colored blocks, and pages for it."""

import cv2
import numpy as np
import paddle
import paddle.nn.functional as F
from paddle.static import InputSpec

from tests.oracle import _save_static

COLORS = {"a": (255, 0, 0), "中": (0, 255, 0), "😀": (0, 0, 255)}  # RGB; the models take BGR
BLOCK_WIDTH, LINE_HEIGHT = 24, 16


def detect_lines(x):
    return F.sigmoid((1.0 - x.min(1, keepdim=True)) * 20)


def recognize_blocks(x, rows=slice(20, 26)):
    """The classes are the blank and the three colors. White, black and the gray padding are blanks."""
    blue, green, red = F.avg_pool2d(x[:, :, rows].mean(2, keepdim=True), [1, 4]).squeeze(2).unbind(1)
    colors = [red - paddle.maximum(green, blue), green - paddle.maximum(red, blue), blue - paddle.maximum(red, green)]
    return F.softmax(paddle.stack([red * 0 + 0.5, *colors], 2) * 200)


def classify_orientation(x):
    """An upright line has a black underline."""
    difference = x[:, :, 29:32].mean([1, 2, 3]) - x[:, :, 16:19].mean([1, 2, 3])
    return F.softmax(paddle.stack([-difference, difference], 1) * 200)


def classify_constantly(x, flip_logit):
    zeros = x.mean([1, 2, 3]) * 0
    return F.softmax(paddle.stack([zeros, zeros + flip_logit], 1))


def write_model(function, directory, shape=(None, 3, None, None)):
    _save_static(function, [InputSpec([*shape], name="x")], str(directory / "model"))


def write_models(directory):
    """Return the keywords of `export_ocr`. No model has a configuration, so the presets apply."""
    functions = {"detector": detect_lines, "recognizer": recognize_blocks, "classifier": classify_orientation}
    for role, function in functions.items():
        write_model(function, directory / role)
    (directory / "labels.txt").write_text("\n".join(COLORS), "utf-8")
    return {role: directory / role for role in functions} | {"labels": directory / "labels.txt"}


def draw_line(page, text, left, top, quarter_turns=0):
    line = np.zeros((LINE_HEIGHT, BLOCK_WIDTH * len(text), 3), np.uint8)
    for index, character in enumerate(text):
        line[:-5, index * BLOCK_WIDTH + 4 : (index + 1) * BLOCK_WIDTH - 4] = COLORS[character]
    line = np.rot90(line, quarter_turns)
    page[top : top + line.shape[0], left : left + line.shape[1]] = line


def draw_page(degrees=0):
    """Return an RGB page and its lines: two in one row, one upside down, a long one and a vertical one."""
    page, lines = np.full((400, 500, 3), 255, np.uint8), ["aa中", "😀中a", "a中😀😀", "中a😀" * 5, "😀aa中"]
    for text, location in zip(lines, [(60, 62), (300, 60), (60, 110, 2), (60, 160), (200, 220, -1)]):
        draw_line(page, text, *location)
    transform = cv2.getRotationMatrix2D((250, 200), degrees, 1)
    return cv2.warpAffine(page, transform, (500, 400), borderValue=(255, 255, 255)), lines
