"""Python code that runs an export on an image, for `inspect` to show."""

from __future__ import annotations

from collections.abc import Sequence

from paddlemap.core.image_tasks import config as tasks
from paddlemap.core.image_tasks.config import TaskConfig

_LOAD_LABELS = 'labels = json.loads(session.get_modelmeta().custom_metadata_map["paddlemap.labels"])'


def create_snippet(config: TaskConfig, path: str, input_names: Sequence[str]) -> str:
    """Return a program for a file that contains its preprocessing, else an empty string."""
    if not config.embeds_preprocessing or len(input_names) != 1:
        return ""
    is_decoded = config.embeds_postprocessing or config.task == tasks.DETECTION
    uses_labels = bool(config.labels) and is_decoded and config.task != tasks.SEGMENTATION
    run = f'session.run(None, {{{_quote(input_names[0])}: cv2.imread("image.jpg", cv2.IMREAD_COLOR_RGB)}})'
    lines = [
        f"import {'json, ' if uses_labels else ''}cv2, onnxruntime",
        f"session = onnxruntime.InferenceSession({_quote(path)})",
        *([_LOAD_LABELS] if uses_labels else []),
    ]
    label = "labels[int(i)]" if uses_labels else "int(i)"
    if config.task == tasks.DETECTION:
        lines += [
            f"rows = {run}[0].tolist()",
            f"print([({label}, score, box) for i, score, *box in rows if score > {config.box_threshold}])",
        ]
    elif config.task == tasks.TEXT_DETECTION:
        lines[1:] = [*lines[1:], *_create_region_lines(config, _quote(input_names[0]))]
    elif config.task == tasks.SEGMENTATION and is_decoded:
        lines += [f"(mask,) = {run}", "print(mask.shape, mask.max())"]
    elif config.task == tasks.TEXT_RECOGNITION and uses_labels:
        lines += [f"label_ids, scores = {run}", f'print("".join({label} for i in label_ids))']
    elif is_decoded:
        lines += [f"label_ids, scores = {run}", f"print([({label}, float(s)) for i, s in zip(label_ids, scores)])"]
    else:
        lines += [f"print({run})"]
    return "\n".join(lines)


def _quote(text: str) -> str:
    literal = repr(text)
    return literal if '"' in text or "'" in text else f'"{literal[1:-1]}"'


def _create_region_lines(config: TaskConfig, input_name: str) -> list[str]:
    """DB's postprocessing, with the score of a region taken over its rectangle."""
    return [
        'image = cv2.imread("image.jpg", cv2.IMREAD_COLOR_RGB)',
        f"scores = session.run(None, {{{input_name}: image}})[0][0, 0]",
        f'contours, _ = cv2.findContours((scores > {config.pixel_threshold}).astype("uint8"), '
        "cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)",
        "for center, (w, h), angle in map(cv2.minAreaRect, contours):",
        '    mask = cv2.fillPoly(scores * 0, [cv2.boxPoints((center, (w, h), angle)).astype("int32")], 1)',
        f"    if min(w, h) >= 3 and scores[mask > 0].mean() >= {config.box_threshold}:",
        f"        d = {config.unclip_ratio} * w * h / (w + h)",
        "        print((cv2.boxPoints((center, (w + d, h + d), angle)) * image.shape[1::-1] / scores.shape[::-1])"
        ".round().tolist())",
    ]
