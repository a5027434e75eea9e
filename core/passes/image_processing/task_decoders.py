"""The postprocessing of PaddleX's document, keypoint, multi-label and feature tasks, for one image."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.errors import PaddlemapError
from paddlemap.core.image_tasks import config as tasks
from paddlemap.core.image_tasks.config import TaskConfig
from paddlemap.core.image_tasks.output_forms import CELL_TOKENS, FORMULA_END_ID, MIN_HEAT, find_task_outputs
from paddlemap.core.onnx_ir.graph import Graph, Value
from paddlemap.core.passes.image_processing.text.segments import find_indices
from paddlemap.core.tensors.dtypes import FLOAT32, INT64, UINT8

type Results = dict[str, Value]


def emit_task_results(g: Builder, config: TaskConfig, graph: Graph) -> Results:
    """Return the graph's new outputs by name. Its only input is the image."""
    indices = find_task_outputs(config, [(value.dtype, value.dims) for value in graph.outputs])
    if indices is None:
        outputs = ", ".join(map(str, graph.outputs))
        raise PaddlemapError(f"The outputs {outputs} are not those of a {config.task} model. Check --config.")
    height, width = (g.cast(size, FLOAT32) for size in g.sizes(graph.inputs[0])[:2])
    return DECODERS[config.task](g, config, g.stack([width, height], 0), *(graph.outputs[i][0] for i in indices))


def _emit_labels(g: Builder, config: TaskConfig, _: Value, scores: Value) -> Results:
    scores, label_ids = g.TopK(scores, [g.size(scores, 0)], axis=0)
    indices = find_indices(g, scores > config.label_threshold)
    return {"label_ids": g.as_index(g.Gather(label_ids, indices)), "scores": g.Gather(scores, indices)}


def _emit_feature(g: Builder, config: TaskConfig, _: Value, feature: Value) -> Results:
    return {"feature": feature / g.Sqrt(g.ReduceSum(feature * feature))}


def _emit_unwarped_image(g: Builder, config: TaskConfig, _: Value, pixels: Value) -> Results:
    levels = g.Floor(g.Clip(g.Gather(pixels, [2, 1, 0], axis=0) * 255, 0.0, 255.0))
    return {"unwarped_image": g.cast(g.transpose(levels, [1, 2, 0]), UINT8)}


def _emit_formula(g: Builder, config: TaskConfig, _: Value, token_ids: Value) -> Results:
    is_before_end = g.Equal(g.CumSum(g.cast(g.Equal(token_ids, FORMULA_END_ID), INT64), 0), 0)
    return {"label_ids": g.as_index(g.cast(g.Gather(token_ids, find_indices(g, is_before_end)), INT64))}


def _emit_table(g: Builder, config: TaskConfig, image_size: Value, probabilities: Value, cells: Value) -> Results:
    """The first class starts a table. The last ends it, except at the first step."""
    end_id, token_ids = len(config.labels) - 1, g.ArgMax(probabilities, axis=1, keepdims=0)
    is_end = g.Equal(token_ids, end_id) & (g.arange(g.size(token_ids, 0)) > 0)
    is_token = g.Equal(g.CumSum(g.cast(is_end, INT64), 0), 0) & (token_ids > 0) & (token_ids < end_id)
    is_cell = g.Gather(g.const([int(label in CELL_TOKENS) for label in config.labels]), token_ids) > 0
    scale = g.ReduceMax(image_size) if config.has_padded_cells else image_size
    points = g.reshape(cells, [g.size(cells, 0), cells.known_size(1) // 2, 2]) * scale
    steps = find_indices(g, is_token)
    return {
        "label_ids": g.as_index(g.Gather(token_ids, steps)),
        "scores": g.Gather(g.ReduceMax(probabilities, [1], keepdims=0), steps),
        "boxes": g.Gather(points, find_indices(g, is_token & is_cell)),
    }


def _emit_keypoints(g: Builder, config: TaskConfig, image_size: Value, heatmaps: Value) -> Results:
    """DARK: one Newton step from each maximum, on the logarithm of the blurred heatmap."""
    height, width = g.size(heatmaps, 1), g.size(heatmaps, 2)
    rows = g.Flatten(heatmaps, axis=1)
    scores = g.ReduceMax(rows, [1], keepdims=0)
    peaks = g.ArgMax(rows, axis=1, keepdims=0) * g.cast(scores > 0, INT64)
    y = peaks / width
    x = peaks - y * width
    kernel = g.const(np.outer([1, 2, 1], [1, 2, 1])[None, None] / 16, heatmaps.dtype)
    blurred = g.Flatten(g.Conv(heatmaps[:, None], kernel, kernel_shape=[3, 3], pads=[1, 1, 1, 1]), axis=1)
    blurred = blurred * (scores / g.ReduceMax(blurred, [1], keepdims=0))[:, None]
    is_interior = (x > 1) & (x < width - 2) & (y > 1) & (y < height - 2)

    def sample_log(dx: int, dy: int) -> Value:
        indices = (peaks + (width * dy + dx)) * g.cast(is_interior, INT64)
        return g.Log(g.Max(g.GatherElements(blurred, indices[:, None], axis=1)[:, 0], MIN_HEAT))

    dx, dy = (sample_log(1, 0) - sample_log(-1, 0)) / 2, (sample_log(0, 1) - sample_log(0, -1)) / 2
    dxx = (sample_log(2, 0) + sample_log(-2, 0) - sample_log(0, 0) * 2) / 4
    dyy = (sample_log(0, 2) + sample_log(0, -2) - sample_log(0, 0) * 2) / 4
    dxy = ((sample_log(1, 1) - sample_log(1, -1)) - (sample_log(-1, 1) - sample_log(-1, -1))) / 4
    determinant = (dxx * dyy - dxy * dxy)[:, None]  # 0 near the border, where all samples are one pixel
    offsets = g.stack([dxy * dy - dyy * dx, dxy * dx - dxx * dy], 1) / determinant
    points = g.cast(g.stack([x, y], 1), FLOAT32) + g.Where(g.Abs(determinant) > 0, offsets, 0.0)
    map_size = g.cast(g.vector([width, height]), FLOAT32)
    return {"keypoints": (points - map_size / 2) * (image_size[0] / map_size[0]) + image_size / 2, "scores": scores}


DECODERS: dict[str, Callable[..., Results]] = {
    tasks.MULTILABEL_CLASSIFICATION: _emit_labels,
    tasks.FEATURE_EXTRACTION: _emit_feature,
    tasks.TABLE_STRUCTURE: _emit_table,
    tasks.FORMULA_RECOGNITION: _emit_formula,
    tasks.UNWARPING: _emit_unwarped_image,
    tasks.KEYPOINT_DETECTION: _emit_keypoints,
}
