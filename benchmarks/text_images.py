"""Seeded images of text lines and pages, for the trained PP-OCR models."""

from __future__ import annotations

import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import process
from bench import Bench
from PIL import Image, ImageDraw, ImageFont

LINE_COUNT, PAGE_COUNT = 300, 10
_PAGE_SIZE, _MARGIN = (900, 1200), 50
_WORDS = re.findall(r"[A-Za-z0-9][A-Za-z0-9,.]*", " ".join(topics[name] for name in sorted(topics)))


def _draw_text(generator: random.Random, word_count: int) -> Image.Image:
    start = generator.randrange(len(_WORDS) - word_count)
    text, font = " ".join(_WORDS[start : start + word_count]), ImageFont.load_default(generator.randint(18, 34))
    background = tuple(generator.randint(215, 255) for _ in "rgb")
    image = Image.new("RGB", (int(font.getlength(text)) + 12, int(font.size * 1.5)), background)
    ImageDraw.Draw(image).text((6, font.size * 0.15), text, tuple(generator.randint(0, 90) for _ in "rgb"), font)
    return image


def _draw_page(generator: random.Random) -> Image.Image:
    page, top = Image.new("RGB", _PAGE_SIZE, "white"), _MARGIN
    while top < _PAGE_SIZE[1] - 2 * _MARGIN:
        page.paste(line := _draw_text(generator, generator.randint(2, 7)), (_MARGIN, top))
        top += line.height + generator.randint(10, 40)
    return page


def get_image_directory(bench: Bench, kind: str, count: int, seed: int = 0) -> Path:
    """Return a directory of `count` images of `kind` "lines" or "pages", which are drawn on first use."""
    directory, generator = bench.envs / "images" / f"{kind}-{count}-{seed}", random.Random(f"{kind}{seed}")
    if not (directory / f"{count - 1:04}.png").exists():  # written last
        directory.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            image = _draw_page(generator) if kind == "pages" else _draw_text(generator, generator.randint(1, 4))
            image.save(directory / f"{index:04}.png")
    return directory


def get_preset(case_name: str) -> str:
    return "ppocr-" + case_name.partition(".")[0].rpartition("_")[2]


def list_quantization_flags(bench: Bench, case_name: str, min_agreement: float) -> process.Command:
    preset = get_preset(case_name)
    kind, count = ("pages", PAGE_COUNT) if preset == "ppocr-det" else ("lines", LINE_COUNT)
    directory = get_image_directory(bench, kind, count)
    return ["--config", preset, "--images", directory, f"--min-agreement={min_agreement}"]
