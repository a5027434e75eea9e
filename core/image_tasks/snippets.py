"""Python code that runs an export on an image, for `inspect` to show."""

from __future__ import annotations

from collections.abc import Sequence

from paddlemap.core.image_tasks import config as tasks
from paddlemap.core.image_tasks.config import TaskConfig
from paddlemap.core.image_tasks.runtime_snippets import get_runtime_code
from paddlemap.core.image_tasks.task_snippets import list_result_lines
from paddlemap.core.onnx_format.graph_protos import Tensor


def create_snippet(
    config: TaskConfig, path: str, input_names: Sequence[str], outputs: Sequence[Tensor], target: str
) -> str:
    """Return a program for a file that contains its preprocessing, else an empty string."""
    if not config.embeds_preprocessing or len(input_names) != 1:
        return ""
    runtime, result_lines = get_runtime_code(target), list_result_lines(config) or _list_lines(config, outputs)
    uses_labels = any("labels[" in line for line in result_lines)
    modules = {"cv2", *runtime.modules, *(("json", *runtime.metadata_modules) if uses_labels else ())}
    templates = [
        f"import {', '.join(sorted(modules))}",
        'image = cv2.cvtColor(cv2.imread("image.jpg"), cv2.COLOR_BGR2RGB)',
        *runtime.load_lines,
        *[f'labels = json.loads({runtime.metadata_expression}["paddlemap.labels"])'] * uses_labels,
        f"outputs = {runtime.run_expression}",
    ]
    output_names = f"[{', '.join(_quote_string(output.name) for output in outputs)}]"
    fields = {"path": _quote_string(path), "input_name": _quote_string(input_names[0]), "output_names": output_names}
    return "\n".join([*(template.format(**fields) for template in templates), *result_lines])


def _list_lines(config: TaskConfig, outputs: Sequence[Tensor]) -> list[str]:
    """Return the lines that print the result, from `outputs`, `labels` and `image`."""
    label = "labels[int(i)]" if config.labels else "int(i)"
    if config.task == tasks.DETECTION:
        return _list_detection_lines(config, outputs, label)
    if config.task == tasks.TEXT_DETECTION and not config.embeds_postprocessing:
        return _create_region_lines(config)
    if not config.embeds_postprocessing:
        return ["print(outputs)"]
    if config.task == tasks.TEXT_DETECTION:
        return ["boxes, scores = outputs", "for corners in boxes:", "    print(corners.tolist())"]
    if config.task in (tasks.OCR, tasks.TEXT_RECOGNITION) and len(outputs) == 3:
        first_output = "boxes" if config.task == tasks.OCR else "label_ids"
        return [f"{first_output}, scores, text = outputs", "print(text.tobytes().decode())"]
    if config.task == tasks.SEGMENTATION:
        return ["(mask,) = outputs", "print(mask.shape, mask.max())"]
    if config.task == tasks.TEXT_RECOGNITION and config.labels:
        return ["label_ids, scores = outputs", f'print("".join({label} for i in label_ids))']
    return ["label_ids, scores = outputs", f"print([({label}, float(s)) for i, s in zip(label_ids, scores)])"]


def _list_detection_lines(config: TaskConfig, outputs: Sequence[Tensor], label: str) -> list[str]:
    """A layout model appends one or two columns that give the reading order."""
    if len(outputs[0].shape) != 2:  # exported without NMS
        return ["print(outputs)"]
    column_count = outputs[0].shape[1]
    sort_key = {7: "row[6]", 8: "(row[6], -row[7])"}.get(column_count if isinstance(column_count, int) else 0)
    rows = f"sorted(outputs[0].tolist(), key=lambda row: {sort_key})" if sort_key else "outputs[0].tolist()"
    box = "box[:4]" if sort_key else "box" if isinstance(column_count, int) else "box[: len(box) // 4 * 4]"
    return [
        f"rows = {rows}",
        f"print([({label}, score, {box}) for i, score, *box in rows if score > {config.box_threshold}])",
    ]


def _quote_string(text: str) -> str:
    literal = repr(text)
    return literal if '"' in text or "'" in text else f'"{literal[1:-1]}"'


def _create_region_lines(config: TaskConfig) -> list[str]:
    """DB's postprocessing, with the score of a region taken over its rectangle."""
    return [
        "scores = outputs[0][0, 0]",
        f'contours, _ = cv2.findContours((scores > {config.pixel_threshold}).astype("uint8"), '
        "cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)",
        "for center, (w, h), angle in map(cv2.minAreaRect, contours):",
        '    mask = cv2.fillPoly(scores * 0, [cv2.boxPoints((center, (w, h), angle)).astype("int32")], 1)',
        f"    if min(w, h) >= 3 and scores[mask > 0].mean() >= {config.box_threshold}:",
        f"        d = {config.unclip_ratio} * w * h / (w + h)",
        "        box = cv2.boxPoints((center, (w + d, h + d), angle)) * image.shape[1::-1] / scores.shape[::-1]",
        "        box = sorted(box.round().clip(0, [side - 1 for side in image.shape[1::-1]]).tolist())",
        "        left, right = (sorted(pair, key=lambda point: point[1]) for pair in (box[:2], box[2:]))",
        "        print([left[0], *right, left[1]])  # clockwise from the top left",
    ]
