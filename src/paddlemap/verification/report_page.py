"""One self-contained HTML page that shows the results of Paddle and the export side by side."""

from __future__ import annotations

import base64
import html
from collections.abc import Sequence

import numpy as np

from paddlemap.core.errors import escape_control_characters
from paddlemap.core.image_tasks.config import CLASSIFICATION, DETECTION, TaskConfig
from paddlemap.core.tensors.dtypes import Array
from paddlemap.imaging.agreement import match_boxes, resize_mask
from paddlemap.imaging.images import import_image_library
from paddlemap.imaging.results import Boxes, Labels, Mask, Result
from paddlemap.verification.image_summary import ImageResult, format_score_error

_MAX_SIDE = 640  # of a thumbnail
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>paddlemap verification</title>
<style>
:root { color-scheme: light dark; --pass: light-dark(#17692f, #6fdd8b); --fail: light-dark(#b3261e, #ff9a92) }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2rem auto; padding: 0 1rem }
body { overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1rem; margin: 0 } p { margin: .3rem 0 } pre, .text { white-space: pre-wrap }
.pass { color: var(--pass) } .fail { color: var(--fail) } .text { font-size: 1.15rem }
section { border-top: 1px solid #8886; margin-top: 1rem; padding-top: 1rem }
.pair { display: grid; grid-template-columns: 1fr 1fr; gap: 1rem } figure { margin: 0; min-width: 0 }
figcaption { font-weight: 600 } svg { display: block; max-width: 100%; height: auto; max-height: 520px }
polygon { fill: none; stroke: #00b341; stroke-width: 2 }
.unmatched { stroke: #ff2d20; stroke-width: 3; stroke-dasharray: 8 3 }
text { font-size: 14px; fill: #fff; stroke: #000; stroke-width: 3; paint-order: stroke } ol { margin: .3rem 0 }
</style>
"""


def _escape_text(text: object) -> str:
    return html.escape(escape_control_characters(text))


def create_page(passed: bool, headline: str, summary: str, details: Sequence[str], figures: Sequence[str]) -> bytes:
    parts = [
        f'<h1 class="{"pass" if passed else "fail"}">{_escape_text(headline)}</h1>',
        f"<p>{_escape_text(summary)}</p>",
        *(f"<pre>{_escape_text(detail)}</pre>" for detail in details),
        f"<p>The {len(figures)} worst images follow, worst first.</p>",
        *figures,
    ]
    return (_HEAD + "\n".join(parts) + "\n</html>\n").encode()


def draw_figure(
    config: TaskConfig,
    summary: ImageResult,
    image: Array,
    expected: Result,
    actual: Result,
    lines: Sequence[list[str]] = (),
) -> str:
    """`lines` has the text that Paddle and the export read in their boxes."""
    cv2, image_size = import_image_library(), image.shape[:2]
    height, width = (max(1, round(side * min(1, _MAX_SIDE / max(image_size)))) for side in image_size)
    thumbnail = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    pairs = match_boxes(expected, actual) if isinstance(expected, Boxes) and isinstance(actual, Boxes) else []
    sides = [("Paddle", expected, summary.paddle_result), ("Export", actual, summary.onnx_result)]
    columns = []
    for side, (title, result, description) in enumerate(sides):
        pixels, overlay, caption = thumbnail, "", f'<p class="text">{_escape_text(description)}</p>'
        if isinstance(result, Mask):
            pixels = _blend_mask(thumbnail, result)
        elif isinstance(result, Boxes):
            scale = np.array([width, height]) / (result.map_size or image_size)[::-1]
            overlay = _draw_boxes(config, result, scale, {pair[side] for pair in pairs})
            caption = _list_lines(lines[side], set(lines[1 - side])) if lines else caption
        elif isinstance(result, Labels) and config.task == CLASSIFICATION:
            caption = _list_classes(config, result)
        encoded = base64.b64encode(cv2.imencode(".jpg", pixels[..., ::-1])[1].tobytes()).decode()
        columns.append(
            f'<figure><figcaption>{title}</figcaption><svg role="img" aria-label="{_escape_text(description)}" '
            f'width="{width}" height="{height}" viewBox="0 0 {width} {height}" preserveAspectRatio="xMinYMin">'
            f'<image width="{width}" height="{height}" href="data:image/jpeg;base64,{encoded}"/>{overlay}</svg>'
            f"{caption}</figure>"
        )
    legend = " A dashed red box has no match." if any('"unmatched"' in column for column in columns) else ""
    return (
        f'<section><h2>{_escape_text(summary.path)}</h2><p class="{"pass" if summary.agreement == 1 else "fail"}">'
        f"Agreement {summary.agreement:.1%}.{format_score_error(summary.score_error)}{legend}</p>"
        f'<div class="pair">{"".join(columns)}</div></section>'
    )


def _list_lines(lines: Sequence[str], other_lines: set[str]) -> str:
    items = (f'<li dir="auto" class="{"same" if x in other_lines else "fail"}">{_escape_text(x)}</li>' for x in lines)
    return f"<ol>{''.join(items)}</ol>"


def _list_classes(config: TaskConfig, result: Labels) -> str:
    items = (f"<li>{_escape_text(config.get_label(index))}: {score:.3f}</li>" for index, score in zip(*result))
    return f"<ol>{''.join(items)}</ol>"


def _blend_mask(thumbnail: Array, mask: Mask) -> Array:
    colors = (resize_mask(mask.label_ids, *thumbnail.shape[:2])[..., None] * np.array([157, 83, 211])) % 256
    return np.asarray((thumbnail + colors) // 2, np.uint8)


def _draw_boxes(config: TaskConfig, boxes: Boxes, scale: Array, matched_indices: set[int]) -> str:
    elements = []
    for index in np.flatnonzero(boxes.scores >= config.box_threshold):
        corners = boxes.corners[index] * scale
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in corners)
        elements.append(
            f'<polygon class="{"matched" if index in matched_indices else "unmatched"}" points="{points}"/>'
        )
        if config.task == DETECTION:
            left, top = np.maximum(corners.min(0), 0)
            label = f"{_escape_text(config.get_label(boxes.label_ids[index]))} {boxes.scores[index]:.2f}"
            elements.append(f'<text x="{left + 4:.1f}" y="{top + 16:.1f}">{label}</text>')
    return "".join(elements)
