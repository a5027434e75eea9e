"""Replace a model's inputs with one uint8 RGB image."""

from __future__ import annotations

from typing import Any

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.errors import PaddlemapError
from paddlemap.core.image_tasks.config import IMAGE_INPUT, SIZE_INPUTS, TaskConfig
from paddlemap.core.image_tasks.steps import Arithmetic, CenterCrop, Normalize, Pad, Resize, compute_output_size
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
            if config.channel_order == "BGR" and not _reverse_weight_channels(rewriter, model_input):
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
        for step in config.steps:
            new_size = compute_output_size(step, *self.size, self.math)
            if isinstance(step, Resize):
                self._resize(step, new_size)
            elif isinstance(step, CenterCrop):
                self._crop(new_size)
            elif isinstance(step, Normalize):
                mean, std = np.array(step.mean)[to_rgb], np.array(step.std)[to_rgb]
                self.scale, self.shift = self.scale * step.scale / std, (self.shift * step.scale - mean) / std
            else:
                self._pad(np.array(step.value)[to_rgb], new_size)
            self.size = new_size
            self.is_uint8 &= not isinstance(step, (Normalize, Pad))
        x = self.x if (self.scale == 1).all() else self.x * self._create_channel_constant(self.scale)
        return x + self._create_channel_constant(self.shift) if self.shift.any() else x

    def _create_channel_constant(self, array: Array) -> Value:
        return self.g.const(array[0] if (array == array[0]).all() else array.reshape(3, 1, 1), dtypes.FLOAT32)

    def _resize(self, step: Resize, size: tuple[Any, Any]) -> None:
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

    def _crop(self, size: tuple[Any, Any]) -> None:
        starts = [self.math.divide(old - new, 2) for old, new in zip(self.size, size)]
        self.x = self.g.slice(self.x, [2, 3], starts, [start + new for start, new in zip(starts, size)])

    def _pad(self, value: Array, size: tuple[Any, Any]) -> None:
        fill = (value - self.shift) / self.scale
        if not (fill == fill[0]).all():  # Pad takes one value for all channels
            self.x, self.shift, fill = self.x - self._create_channel_constant(fill), value, np.zeros(3)
        ends = [0 if new is old else new - old for old, new in zip(self.size, size)]
        self.x = self.g.Pad(self.x, self.g.vector([0, 0, 0, 0, 0, 0, *ends]), float(fill[0]))
