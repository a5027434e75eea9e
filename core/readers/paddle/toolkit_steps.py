"""Translate the preprocessing operators of each toolkit into steps.

Each function has the parameters and defaults of the operator that it reads. The arguments are YAML text.
"""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from paddlemap.core.image_tasks.presets import (
    IMAGENET_NORMALIZATION,
    MAX_LINE_WIDTH,
    SYMMETRIC_NORMALIZATION,
    create_text_line_steps,
)
from paddlemap.core.image_tasks.steps import (
    INTERPOLATIONS,
    CenterCrop,
    CenterPad,
    Channels,
    CropMargin,
    Grayscale,
    Normalize,
    Pad,
    Resize,
    Step,
    Warp,
    check_step,
)

type StepReaders = Mapping[str, Callable[..., Sequence[Step]]]

NULLS = ("", "~", "null", "Null", "NULL", "None")
_INTERPOLATION_ALIASES = {"bilinear": "linear", "bicubic": "cubic", "lanczos4": "lanczos", "box": "area"}
_FORMULA_NORMALIZATION = Normalize(1 / 255, (0.7931, 0.7931, 0.7931), (0.1738, 0.1738, 0.1738))
_FORMULA_GRAYSCALE = Grayscale((0.114, 0.587, 0.299))  # the toolkits apply OpenCV's weights for BGR to RGB pixels
# These operators handle training labels or the layout, which is always NCHW.
_IGNORED_OPERATORS = re.compile(r"KeepKeys|\w+LabelEncode|TableBoxEncode|ToCHWImage|Permute|DecodeImage")


def read_steps(operators: Sequence[tuple[str, dict[str, Any]]], readers: StepReaders) -> tuple[Step, ...]:
    """Raise ValueError that names the first unknown operator or invalid argument."""
    steps: list[Step] = []
    for name, arguments in operators:
        if _IGNORED_OPERATORS.fullmatch(name):
            continue
        if name not in readers:
            raise ValueError(f"has the unsupported preprocessing step {name:.80} (supported: {', '.join(readers)})")
        code = readers[name].__code__
        arguments = {key: value for key, value in arguments.items() if value not in NULLS}
        try:
            if unknown_names := arguments.keys() - code.co_varnames[: code.co_argcount]:
                raise ValueError(f"unsupported parameter {min(unknown_names):.80}")
            for step in readers[name](**arguments):
                check_step(step)
                if isinstance(step, (CropMargin, Warp)) and steps:
                    raise ValueError("it must be the first step")
                steps.append(step)
        except (ValueError, ZeroDivisionError) as error:
            raise ValueError(f"has an invalid preprocessing step {name}: {error}") from None
    return tuple(steps)


def parse_number(text: Any) -> float:
    """PaddleOCR and PaddleClas write a scale as a quotient, such as `1./255.`."""
    try:
        dividend, _, divisor = text.partition("/")
        return float(dividend) / float(divisor or 1)
    except (AttributeError, ValueError, ZeroDivisionError):
        raise ValueError(f"expected a number, found {reprlib.repr(text)}") from None


def parse_boolean(text: Any) -> bool:
    if not isinstance(text, str) or text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"expected true or false, found {reprlib.repr(text)}")
    return text.lower() in ("true", "yes", "on", "1")


def _parse_integer(text: Any) -> int:
    if text is None:
        raise ValueError("a size is missing")
    if not (number := parse_number(text)).is_integer():
        raise ValueError(f"expected an integer, found {reprlib.repr(text)}")
    return int(number)


def _parse_list[Item](value: Any, parse: Callable[[Any], Item], length: int) -> tuple[Item, ...]:
    """A single value stands for `length` equal ones."""
    items = value if isinstance(value, list) else [value]
    if len(items) not in (1, length):
        raise ValueError(f"expected {length} values, found {reprlib.repr(value)}")
    return tuple(map(parse, items)) * (length // len(items))


def _parse_pair(value: Any) -> tuple[int, ...]:
    return _parse_list(value, _parse_integer, 2)


def _parse_channels(value: Any, default: Channels) -> Channels:
    first, second, third = default if value is None else _parse_list(value, parse_number, 3)
    return first, second, third


def _parse_choice(name: str, text: Any, choices: Sequence[str]) -> str:
    if not isinstance(text, str) or text.lower() not in choices:
        raise ValueError(f"unsupported {name} {reprlib.repr(text)}")
    return text.lower()


def _parse_interpolation(text: Any) -> str:
    names = _INTERPOLATION_ALIASES | {str(flag): name for flag, name in enumerate(INTERPOLATIONS)}
    choice = _parse_choice("interpolation", text, [*names, *INTERPOLATIONS])
    return names.get(choice, choice)


def _create_normalization(scale: float, mean: Any, std: Any, default: Normalize) -> list[Step]:
    return [Normalize(scale, _parse_channels(mean, default.mean), _parse_channels(std, default.std))]


def _read_resize_image(
    size: Any = None,
    resize_short: Any = None,
    interpolation: Any = "linear",
    backend: Any = "cv2",
    return_numpy: Any = None,
) -> list[Step]:
    is_pillow = _parse_choice("backend", backend, ("cv2", "pil")) == "pil"
    if is_pillow and str(interpolation).isdigit():  # Pillow numbers its filters differently
        raise ValueError(f"unsupported interpolation {interpolation} for the backend pil; give its name")
    rule, sides = (
        ("short_side", (_parse_integer(resize_short),)) if resize_short else ("fixed", _parse_pair(size)[::-1])
    )
    return [Resize(rule, sides, 1, _parse_interpolation(interpolation), "pillow" if is_pillow else "opencv")]


def _read_crop_image(size: Any = "224") -> list[Step]:
    width, height = _parse_pair(size)
    return [CenterCrop(height, width)]


def _read_normalize_image(
    scale: Any = "1/255", mean: Any = None, std: Any = None, order: Any = "", channel_num: Any = "3"
) -> list[Step]:
    _parse_choice("channel_num", channel_num, ("3",))
    return _create_normalization(parse_number(scale), mean, std, IMAGENET_NORMALIZATION)


def _parse_line_shape(image_shape: Any) -> tuple[int, int]:
    channel_count, height, width = _parse_list(image_shape, _parse_integer, 3)
    if channel_count != 3:
        raise ValueError(f"unsupported image_shape with {channel_count} channels")
    return height, width


def _read_rec_resize(
    image_shape: Any = None,
    padding: Any = "true",
    infer_mode: Any = None,
    eval_mode: Any = None,
    character_dict_path: Any = None,
) -> Sequence[Step]:
    height, width = _parse_line_shape(image_shape)
    if not parse_boolean(padding):
        return [Resize("fixed", (height, width)), SYMMETRIC_NORMALIZATION]
    return create_text_line_steps(height, width, max(width, MAX_LINE_WIDTH))


def _read_cls_resize(image_shape: Any = None) -> Sequence[Step]:
    height, width = _parse_line_shape(image_shape)
    return create_text_line_steps(height, width, width)


def _read_table_resize(max_len: Any = "488", resize_bboxes: Any = None) -> list[Step]:
    return [Resize("long_side", (_parse_integer(max_len),))]


def _read_table_padding(size: Any = "488", pad_value: Any = "0") -> list[Step]:
    height, width = _parse_pair(size)
    if height != width or parse_number(pad_value):
        raise ValueError("unsupported size that is not square, or pad_value that is not 0")
    return [Pad(height, width)]


def _read_formula_decode(input_size: Any = None) -> list[Step]:
    height, width = _parse_pair(input_size)
    return [
        CropMargin(),
        Resize("short_side_floor", (min(height, width),), backend="pillow"),
        Resize("thumbnail", (height, width), interpolation="cubic", backend="pillow"),
        CenterPad(height, width),
    ]


def create_transform_readers(model_name: str) -> StepReaders:
    """The operators under PreProcess.transform_ops: those of PaddleX, PaddleOCR and PaddleClas."""
    # PaddleX selects the default limit by the model's name, and takes resize_long for that limit.
    is_paddlex_model = re.fullmatch(r"PP-OCRv\d+_[a-z]+(_seal)?_det", model_name) is not None
    limits_long_side = re.fullmatch(r"PP-OCRv\d+_[a-z]+_det", model_name) is not None

    def read_det_resize(
        image_shape: Any = None,
        keep_ratio: Any = "false",
        limit_side_len: Any = None,
        limit_type: Any = None,
        resize_long: Any = None,
    ) -> list[Step]:
        if image_shape:
            if parse_boolean(keep_ratio):
                raise ValueError("unsupported keep_ratio with image_shape")
            return [Resize("fixed", _parse_pair(image_shape))]
        if resize_long and not (limit_side_len or is_paddlex_model):
            return [Resize("long_side_floor", (_parse_integer(resize_long),), 128)]
        default_type, default_length = ("max", "960") if limits_long_side else ("min", "736")
        bound = _parse_choice("limit_type", limit_type or default_type, ("max", "min"))
        return [Resize(f"limit_{bound}", (_parse_integer(limit_side_len or resize_long or default_length),), 32)]

    return {
        "ResizeImage": _read_resize_image,
        "CropImage": _read_crop_image,
        "NormalizeImage": _read_normalize_image,
        "DetResizeForTest": read_det_resize,
        "RecResizeImg": _read_rec_resize,
        "ClsResizeImg": _read_cls_resize,
        "ResizeTableImage": _read_table_resize,
        "PaddingTableImage": _read_table_padding,
        "UniMERNetImgDecode": _read_formula_decode,
        "UniMERNetTestTransform": lambda: [_FORMULA_NORMALIZATION, _FORMULA_GRAYSCALE],
        "LatexImageFormat": lambda: [Pad(multiple=16, value=(1.0, 1.0, 1.0))],
        "UniMERNetImageFormat": lambda: [Pad(multiple=32, value=(1.0, 1.0, 1.0))],
    }


def _read_detection_normalize(
    mean: Any = None, std: Any = None, is_scale: Any = "true", norm_type: Any = "mean_std"
) -> list[Step]:
    if _parse_choice("norm_type", norm_type, ("mean_std", "none")) == "none":
        mean, std = "0", "1"
    return _create_normalization(1 / 255 if parse_boolean(is_scale) else 1.0, mean, std, IMAGENET_NORMALIZATION)


def _read_top_down_affine(trainsize: Any = None, use_udp: Any = "false") -> list[Step]:
    width, height = _parse_pair(trainsize)
    if min(height, width) < 2:
        raise ValueError("trainsize must be at least 2")
    return [Warp(height, width, parse_boolean(use_udp))]


def create_detection_readers(is_paddlex: bool) -> StepReaders:
    """PaddleX reads PaddleDetection's operators with other defaults."""

    def read_resize(
        target_size: Any = None, keep_ratio: Any = str(not is_paddlex), interp: Any = "2" if is_paddlex else "1"
    ) -> list[Step]:
        size = _parse_pair(target_size)
        rule, size = ("fit", tuple(sorted(size))) if parse_boolean(keep_ratio) else ("fixed", size)
        return [Resize(rule, size, 1, _parse_interpolation(interp))]

    def read_pad(size: Any = None, fill_value: Any = "127.5" if is_paddlex else "114") -> list[Step]:
        height, width = _parse_pair(size)
        return [Pad(height, width, 1, _parse_channels(fill_value, (0, 0, 0)))]

    def read_pad_stride(stride: Any = "32" if is_paddlex else "0") -> list[Step]:
        return [Pad(multiple=_parse_integer(stride))] if _parse_integer(stride) > 1 else []

    return {
        "Resize": read_resize,
        "NormalizeImage": _read_detection_normalize,
        "Pad": read_pad,
        "PadStride": read_pad_stride,
        "TopDownEvalAffine": _read_top_down_affine,
    }


def create_segmentation_readers(is_paddlex: bool, detects_anomalies: bool) -> StepReaders:
    """PaddleX reads PaddleSeg's operators with other defaults, and resizes uint8 pixels instead of float32 ones."""
    backend = "opencv" if is_paddlex else "opencv_float"
    keeps_ratio = is_paddlex and not detects_anomalies

    def read_resize(
        target_size: Any = "-1" if is_paddlex else "512",
        keep_ratio: Any = str(keeps_ratio),
        size_divisor: Any = "32" if keeps_ratio else "1",
        interp: Any = "linear",
    ) -> list[Step]:
        if (size := _parse_pair(target_size)) == (-1, -1):
            return []
        rule, size = ("fit", tuple(sorted(size))) if parse_boolean(keep_ratio) else ("fixed", size[::-1])
        return [Resize(rule, size, _parse_integer(size_divisor), _parse_interpolation(interp), backend)]

    def read_resize_by_long(long_size: Any = None) -> list[Step]:
        return [Resize("long_side", (_parse_integer(long_size),), backend=backend)]

    def read_resize_by_short(short_size: Any = None) -> list[Step]:
        return [Resize("short_side", (_parse_integer(short_size),), backend=backend)]

    def read_normalize(mean: Any = None, std: Any = None) -> list[Step]:
        return _create_normalization(1 / 255, mean, std, SYMMETRIC_NORMALIZATION)

    return {
        "Resize": read_resize,
        "ResizeByLong": read_resize_by_long,
        "ResizeByShort": read_resize_by_short,
        "Normalize": read_normalize,
    }
