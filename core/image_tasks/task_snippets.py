"""The lines of a snippet that follow `outputs = ...`, for the tasks of `output_forms` and for curved text."""

from __future__ import annotations

from paddlemap.core.image_tasks import config as tasks
from paddlemap.core.image_tasks.config import TaskConfig

_LINES = {
    tasks.FEATURE_EXTRACTION: ["print(outputs[0].tolist())"],
    tasks.UNWARPING: ['cv2.imwrite("unwarped.png", cv2.cvtColor(outputs[0], cv2.COLOR_RGB2BGR))'],
    tasks.KEYPOINT_DETECTION: ["print(list(zip(outputs[0].tolist(), outputs[1].tolist())))"],
    tasks.TABLE_STRUCTURE: [
        'print("<table>" + "".join(labels[int(i)] for i in outputs[0]) + "</table>")',
        "print(outputs[2].round().tolist())",
    ],
    # Byte-level BPE writes each unprintable byte as the next character from U+0100.
    tasks.FORMULA_RECOGNITION: [
        "byte_values = dict(enumerate([*range(33), *range(127, 161), 173], 256))",
        'tokens = "".join(labels[int(i)] for i in outputs[0]).translate(byte_values)',
        'print(tokens.encode("latin-1", "replace").decode(errors="replace"))',
    ],
}


def list_result_lines(config: TaskConfig) -> list[str]:
    """Return an empty list for another task."""
    if config.has_polygons:
        return _list_polygon_lines(config)
    if not config.embeds_postprocessing or config.task not in _LINES:
        return []
    return (
        ["print(outputs[0].tolist())"]
        if config.task == tasks.FORMULA_RECOGNITION and not config.labels
        else _LINES[config.task]
    )


def _list_polygon_lines(config: TaskConfig) -> list[str]:
    """DB's postprocessing for `box_type: poly`. A thick outline with round joins enlarges each polygon."""
    return [
        "scores = outputs[0][0, 0]",
        f'bitmap = (scores > {config.pixel_threshold}).astype("uint8")',
        "for contour in cv2.findContours(bitmap, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:",
        "    polygon = cv2.approxPolyDP(contour, 0.002 * cv2.arcLength(contour, True), True)",
        "    mask = cv2.fillPoly(bitmap * 0, [polygon], 1)",
        f"    if len(polygon) >= 4 and scores[mask > 0].mean() >= {config.box_threshold}:",
        f"        distance = {config.unclip_ratio} * cv2.contourArea(polygon) / cv2.arcLength(polygon, True)",
        "        cv2.polylines(mask, [polygon], True, 1, max(2 * round(distance), 1))",
        "        outline = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0][0][:, 0]",
        "        if min(cv2.minAreaRect(outline)[1]) >= 5:",
        "            print((outline * image.shape[1::-1] / scores.shape[::-1]).round().tolist())",
    ]
