"""Seeded pages of English and Chinese text with their ground truth, and the character error rate on them.

The fonts are those of Debian's fonts-dejavu-core and fonts-noto-cjk.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageFont

# A cycle of ten pages. "flipped" rotates the page by 180 degrees.
PAGE_KINDS = (
    *("english", "chinese", "english rotated", "chinese rotated", "english dense", "chinese dense"),
    *("english columns", "chinese columns rotated", "english chinese flipped", "blank"),
)
_PAGE_SIZE, _MARGIN = (896, 1216), 70
_FONTS = {
    "english": ("DejaVuSans.ttf", "DejaVuSerif.ttf", "NotoSansCJK-Regular.ttc", "NotoSerifCJK-Regular.ttc"),
    "chinese": ("NotoSansCJK-Regular.ttc", "NotoSerifCJK-Regular.ttc", "NotoSansCJK-Bold.ttc"),
}
_WORDS = {
    "english": """the of and to in is that for with as on by at from this which are was will not all each between
    invoice total amount payment address customer delivery account balance office meeting report quarterly annual
    committee approved schedule following process different little million small street business letter summer
    engineering quality weight freight subject question example journal market service project software network
    London March Friday Table Figure Section Department University International No. Ltd. 2024 15 308 47.50 1,200
    8% (see below) however, therefore, received. required. shipped. well-known e-mail A4 USB""".split(),
    "chinese": """我们 公司 发展 经济 技术 市场 管理 服务 系统 问题 工作 国家 社会 企业 产品 信息 研究 数据 建设 项目
    会议 通知 合同 发票 金额 地址 电话 日期 银行 账户 客户 订单 运输 质量 标准 检查 报告 学校 学生 教育 医院 健康 城市
    交通 环境 保护 能源 农业 历史 文化 艺术 科学 实验 结果 分析 方法 设计 生产 销售 价格 增长 提高 完成 需要 可以 已经
    根据 关于 以及 但是 因此 北京 上海 广州 第三 季度 年度 的 的 了 和 在 是 为 对 与
    \uff0c \uff0c 。 、 2024年 15日 308 47.5""".split(),
}


class Page(NamedTuple):
    kind: str
    image: NDArray[np.uint8]  # RGB
    lines: list[str]
    segments: NDArray[np.float64]  # [line count, 2, 2]: the start and the end of each line's center, as (x, y)


def _create_line(generator: random.Random, language: str, font: ImageFont.FreeTypeFont, max_width: float) -> str:
    separator, words = " " * (language == "english"), _WORDS[language]
    line = generator.choice([word for word in words if len(word) > 1])
    while font.getlength(longer_line := line + separator + generator.choice(words)) <= max_width:
        line = longer_line
    return line


def draw_page(kind: str, seed: str) -> Page:
    generator, is_dense = random.Random(seed), "dense" in kind
    background = tuple(generator.randint(225, 255) for _ in "rgb")
    image, lines, segments = Image.new("RGB", _PAGE_SIZE, background), [], []
    languages, column_count = [name for name in _FONTS if name in kind], 2 if is_dense or "columns" in kind else 1
    column_width, top = (_PAGE_SIZE[0] - 2 * _MARGIN) // column_count, _MARGIN
    while languages and top < _PAGE_SIZE[1] - _MARGIN - 30:
        size = generator.randint(15, 18) if is_dense else generator.randint(18, 32)
        for left in range(_MARGIN, _MARGIN + column_count * column_width, column_width):
            language = generator.choice(languages)
            font = ImageFont.truetype(generator.choice(_FONTS[language]), size)
            line = _create_line(generator, language, font, (column_width - 60) * generator.uniform(0.25, 1))
            color = tuple(generator.randint(0, 80) for _ in "rgb")
            ImageDraw.Draw(image).text((left, top), line, color, font, anchor="lm")
            lines.append(line)
            segments.append([(left, top), (left + font.getlength(line), top)])
        top += round(size * (1.7 if is_dense else generator.uniform(2, 3.4)))
    degrees = generator.choice((-1, 1)) * generator.uniform(1, 7) * ("rotated" in kind) + 180 * ("flipped" in kind)
    image = image.rotate(degrees, Image.Resampling.BICUBIC, fillcolor=background)
    image = image.filter(ImageFilter.GaussianBlur(generator.uniform(0, 0.7)))
    cosine, sine, center = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), np.array(_PAGE_SIZE) / 2
    rotated_segments = (np.reshape(segments, (-1, 2, 2)) - center) @ [[cosine, -sine], [sine, cosine]] + center
    return Page(kind, np.asarray(image), lines, rotated_segments)


def draw_pages(count: int, seed: str) -> list[Page]:
    return [draw_page(PAGE_KINDS[index % len(PAGE_KINDS)], f"{seed} {index}") for index in range(count)]


def draw_table(line_count: int) -> Page:
    """Return a page of short lines in ten columns, whose area is proportional to `line_count`."""
    generator, font = random.Random(line_count), ImageFont.truetype(_FONTS["english"][0], 16)
    image, lines, segments = Image.new("RGB", (1600, 32 * -(-line_count // 10)), "white"), [], []
    for index in range(line_count):
        left, top = 16 + 160 * (index % 10), 16 + 32 * (index // 10)
        lines.append(_create_line(generator, "english", font, 110))
        ImageDraw.Draw(image).text((left, top), lines[-1], "black", font, anchor="lm")
        segments.append([(left, top), (left + font.getlength(lines[-1]), top)])
    return Page("table", np.asarray(image), lines, np.array(segments, np.float64))


def compute_edit_distance(first: str, second: str) -> int:
    distances = list(range(len(second) + 1))
    for row, first_character in enumerate(first, 1):
        diagonal, distances[0] = distances[0], row
        for column, second_character in enumerate(second, 1):
            substitution, diagonal = diagonal + (first_character != second_character), distances[column]
            distances[column] = min(substitution, diagonal + 1, distances[column - 1] + 1)
    return distances[-1]


def count_errors(page: Page, boxes: Sequence[NDArray[np.float32]], texts: Sequence[str]) -> int:
    """Return the edit distance, spaces included. A box belongs to the nearest line, so the order of boxes is free."""
    if not page.lines:
        return sum(map(len, texts))
    starts, directions = page.segments[:, 0], page.segments[:, 1] - page.segments[:, 0]
    fragments: list[list[tuple[float, str]]] = [[] for _ in page.lines]
    for box, text in zip(boxes, texts, strict=True):
        offsets = np.mean(box, 0) - starts
        fractions = np.clip((offsets * directions).sum(1) / (directions**2).sum(1), 0, 1)
        index = np.linalg.norm(offsets - fractions[:, None] * directions, axis=1).argmin()
        fragments[index].append((fractions[index], text.strip()))
    return sum(
        compute_edit_distance(line, (" " * line.isascii()).join(text for _, text in sorted(line_fragments)))
        for line, line_fragments in zip(page.lines, fragments)
    )
