"""Replace a model's inputs with one uint8 RGB image."""

from __future__ import annotations

from typing import Any

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.errors import PaddlemapError
from paddlemap.core.image_tasks.config import IMAGE_INPUT, SIZE_INPUTS, TaskConfig
from paddlemap.core.image_tasks.steps import (
    LUMA_WEIGHTS,
    Arithmetic,
    CenterCrop,
    CenterPad,
    CropMargin,
    Grayscale,
    Normalize,
    Pad,
    Resize,
    Step,
    Warp,
    compute_output_size,
    count_channels,
)
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.infrastructure.base import Pass, graph_pass
from paddlemap.core.passes.infrastructure.convolution_matching import create_lazy_tensor, match_convolution
from paddlemap.core.passes.infrastructure.rewriter import Rewriter
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.dtypes import Array

_OLDEST_OPSET, _ANTIALIAS_OPSET = 11, 18  # of Resize's half_pixel and antialias


def get_required_opset(config: TaskConfig) -> int:
    uses_pillow = any(isinstance(step, Resize) and step.backend == "pillow" for step in config.steps)
    return _ANTIALIAS_OPSET if uses_pillow else _OLDEST_OPSET


def create_preprocessing_pass(config: TaskConfig) -> Pass:
    @graph_pass
    def embed_preprocessing(graph: Graph, g: Builder) -> None:
        """Replace the inputs with one uint8 RGB image, and resize, normalize and pad it in the graph."""
        rewriter, g.layer = Rewriter(graph), "preprocess"
        model_input = next(value for value in graph.inputs if value.name not in SIZE_INPUTS)
        with g.enter_subgraph() as nodes:
            shape = (dimensions.create_named_dim("height"), dimensions.create_named_dim("width"), 3)
            image = g.add_input(dtypes.BY_NAME["uint8"], shape, IMAGE_INPUT)
            emitter = _StepEmitter(g, image)
            pixels = emitter.emit_steps(config)
            is_bgr = config.channel_order == "BGR" and count_channels(config.steps) == 3
            if is_bgr and not _reverse_weight_channels(rewriter, model_input):
                pixels = g.Gather(pixels, [2, 1, 0], axis=1)
            pixels = g.cast(pixels, model_input.dtype)
            pixels.shape = model_input.shape
            resized_size = g.cast(g.unsqueeze(g.vector(emitter.resized_size), [0]), dtypes.FLOAT32)
            original_size = g.cast(g.vector(g.sizes(image)[:2]), dtypes.FLOAT32)
            sizes = dict(zip(SIZE_INPUTS, (resized_size, resized_size / original_size)))
            for value in graph.inputs:
                rewriter.replace_uses(value, g.cast(sizes.get(value.name, pixels), value.dtype), is_new=False)
        graph.inputs, graph.nodes = [image], [*nodes, *graph.nodes]
        graph.prune()

    return embed_preprocessing


def _reverse_weight_channels(rewriter: Rewriter, x: Value) -> bool:
    """Make the consumers of `x` take its channels in reverse order, if all are ungrouped convolutions."""
    convolutions = []
    for consumer in rewriter.get_consumers(x):
        conv = match_convolution(consumer) if isinstance(consumer, Node) and consumer.op == "Conv" else None
        if conv is None or conv.x is not x or conv.group != 1:
            return False
        convolutions.append(conv)
    for conv in convolutions:
        conv.node.inputs[1] = create_lazy_tensor(lambda weight: weight[:, ::-1], conv.shape, conv.weight)
    return True


def _create_arithmetic(g: Builder) -> Arithmetic:
    def select_operation(op: str, compute: Any) -> Any:
        return lambda a, b: compute(a, b) if isinstance(a, int) and isinstance(b, int) else g.emit(op, [a, b])[0]

    return Arithmetic(
        select_operation("Min", min), select_operation("Max", max), select_operation("Div", int.__floordiv__)
    )


def _is_crop_safe(previous_steps: tuple[Step, ...], crop: CenterCrop) -> bool:
    """Return True if every image is large enough for `crop`. Raise if the steps make every image too small."""
    sizes = [(1, 1), (1, 1 << 20), (1 << 20, 1)]  # the extreme aspect ratios give the shortest sides
    for step in previous_steps:
        sizes = [compute_output_size(step, *size) for size in sizes]
    is_large_enough = [height >= crop.height and width >= crop.width for height, width in sizes]
    last_step = previous_steps[-1] if previous_steps else None
    if isinstance(last_step, Resize) and last_step.rule in ("fixed", "short_side") and not any(is_large_enough):
        raise PaddlemapError(
            f"The configuration crops to {crop.width}x{crop.height}, but {last_step} makes every image smaller."
        )
    return all(is_large_enough)


class _StepEmitter:
    """The current image is `x * scale + shift`. Deferring that to the end lets it fold into the first convolution."""

    def __init__(self, g: Builder, image: Value) -> None:
        self.g, self.math = g, _create_arithmetic(g)
        self.x = g.cast(g.unsqueeze(g.transpose(image, [2, 0, 1]), [0]), dtypes.FLOAT32)
        self.size = self.resized_size = g.size(image, 0), g.size(image, 1)
        self.scale: Array = np.ones(3)
        self.shift: Array = np.zeros(3)
        self.is_uint8 = True  # in the toolkit, whose resize then rounds and saturates

    def emit_steps(self, config: TaskConfig) -> Value:
        """Return the model's input in RGB order."""
        to_rgb = slice(None, None, 1 if config.channel_order == "RGB" else -1)
        for index, step in enumerate(config.steps):
            new_size = compute_output_size(step, *self.size, self.math)
            if isinstance(step, Resize):
                self._emit_resize(step, new_size)
            elif isinstance(step, CenterCrop):
                self._emit_crop(new_size, _is_crop_safe(config.steps[:index], step))
            elif isinstance(step, CenterPad):
                self._pad_center(new_size)
            elif isinstance(step, CropMargin):
                new_size = self._crop_margin(step, np.array(LUMA_WEIGHTS)[to_rgb])
            elif isinstance(step, Warp):
                self._emit_warp(step)
            elif isinstance(step, Grayscale):
                self._convert_to_grayscale(np.array(step.weights)[to_rgb])
            elif isinstance(step, Normalize):
                mean, std = np.array(step.mean)[to_rgb], np.array(step.std)[to_rgb]
                self.scale, self.shift = self.scale * step.scale / std, (self.shift * step.scale - mean) / std
            else:
                self._emit_pad(np.array(step.value)[to_rgb], new_size)
            self.size = new_size
            self.is_uint8 &= not isinstance(step, (Normalize, Pad))
        x = self.x if (self.scale == 1).all() else self.x * self._create_channel_constant(self.scale)
        return x + self._create_channel_constant(self.shift) if self.shift.any() else x

    def _create_channel_constant(self, array: Array) -> Value:
        return self.g.const(array[0] if (array == array[0]).all() else array.reshape(3, 1, 1), dtypes.FLOAT32)

    def _emit_resize(self, step: Resize, size: tuple[Any, Any]) -> None:
        g, is_pillow = self.g, step.backend == "pillow"
        attributes: dict[str, Any] = {"mode": step.interpolation}
        if step.interpolation not in ("nearest", "linear", "cubic"):
            raise PaddlemapError(
                f"ONNX's Resize has no {step.interpolation} interpolation. Export without --preprocess."
            )
        if step.interpolation == "nearest":
            transformation, rounding = ("half_pixel", "round_prefer_ceil") if is_pillow else ("asymmetric", "floor")
            attributes |= {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
        elif is_pillow:
            attributes |= {"antialias": 1, "cubic_coeff_a": -0.5, "exclude_outside": 1}
        omitted = g.const([], dtypes.FLOAT32) if g.opset < 13 else None  # roi and scales are optional from opset 13
        self.x = g.emit("Resize", [self.x, omitted, omitted, g.vector([1, 3, *size])], attributes)[0]
        self.resized_size = size
        self.is_uint8 &= step.backend != "opencv_float"
        if self.is_uint8 and step.interpolation != "nearest":
            self.x = g.Floor(self.x + 0.5)  # the toolkits round ties up, and Round rounds them to even
            if step.interpolation == "cubic":
                self.x = g.Clip(self.x, 0.0, 255.0)

    def _emit_crop(self, size: tuple[Any, Any], is_safe: bool) -> None:
        g, starts = self.g, [self.math.divide(old - new, 2) for old, new in zip(self.size, size)]
        if is_safe:
            self.x = g.slice(self.x, [2, 3], starts, [start + new for start, new in zip(starts, size)])
            return
        g.layer = f"preprocess/the image must be at least {size[1]}x{size[0]} before the crop"
        for axis, start, length in zip((2, 3), starts, size):  # unlike Slice, Gather fails out of bounds
            self.x = g.Gather(self.x, g.arange(length) + self.math.maximum(start, 0), axis=axis)
        g.layer = "preprocess"

    def _pad_center(self, size: tuple[Any, Any]) -> None:
        begins = [self.math.divide(new - old, 2) for old, new in zip(self.size, size)]
        ends = [new - old - begin for old, new, begin in zip(self.size, size, begins)]
        self.x = self.g.Pad(self.x, self.g.vector([0, 0, *begins, 0, 0, *ends]))

    def _crop_margin(self, step: CropMargin, weights: Array) -> tuple[Any, Any]:
        """Return the new size. Every value is an integer below 2**24, so float32 is exact."""
        g = self.g
        weighted_sum = g.ReduceSum(self.x * self._create_channel_constant(weights), [0, 1], keepdims=0)
        luma = g.Floor((weighted_sum + 2.0**15) / 2.0**16)
        darkest, brightest = g.ReduceMin(luma, keepdims=0), g.ReduceMax(luma, keepdims=0)
        starts, ends = [], []
        for axis, size in enumerate(self.size):
            is_foreground = (g.ReduceMin(luma, [1 - axis], keepdims=0) - darkest) * 255 < (
                brightest - darkest
            ) * step.threshold
            flags = g.cast(is_foreground, dtypes.FLOAT32)  # all 0 for a uniform image, which stays whole
            starts.append(g.ArgMax(flags, axis=0, keepdims=0))
            ends.append(size - g.ArgMax(flags[::-1], axis=0, keepdims=0))
        self.x = g.slice(self.x, [2, 3], starts, ends)
        return g.size(self.x, 2), g.size(self.x, 3)

    def _emit_warp(self, step: Warp) -> None:
        """Without a rotation, each axis is interpolated on its own."""
        g, (height, width) = self.g, (self.g.cast(side, dtypes.FLOAT32) for side in self.size)
        for axis, size, count in ((2, height, step.height), (3, width, step.width)):
            indices = g.arange(count, dtypes.FLOAT32)
            if step.is_unbiased:
                coordinates = indices * size / (count - 1)
            else:
                coordinates = (indices - count / 2) * width / step.width + size / 2
            terms = []
            for neighbors in (g.Floor(coordinates), g.Floor(coordinates) + 1):
                clamped = g.Min(g.Max(neighbors, 0.0), size - 1)
                weights = g.Relu(1 - g.Abs(coordinates - neighbors) - g.Abs(neighbors - clamped))  # 0 outside
                samples = g.Gather(self.x, g.cast(clamped, dtypes.INT64), axis=axis)
                terms.append(samples * (weights[:, None] if axis == 2 else weights))
            self.x = terms[0] + terms[1]
        self.x = g.Floor(self.x + 0.5)

    def _convert_to_grayscale(self, weights: Array) -> None:
        self.x = self.g.ReduceSum(self.x * self._create_channel_constant(self.scale * weights), [1])
        self.scale, self.shift = np.ones(3), np.full(3, self.shift @ weights)

    def _emit_pad(self, value: Array, size: tuple[Any, Any]) -> None:
        fill = (value - self.shift) / self.scale
        if not (fill == fill[0]).all():  # Pad takes one value for all channels
            self.x, self.shift, fill = self.x - self._create_channel_constant(fill), value, np.zeros(3)
        ends = [0 if new is old else new - old for old, new in zip(self.size, size)]
        self.x = self.g.Pad(self.x, self.g.vector([0, 0, 0, 0, 0, 0, *ends]), float(fill[0]))
