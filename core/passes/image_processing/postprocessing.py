"""Replace a model's outputs with the result of its task."""

from __future__ import annotations

from collections.abc import Sequence

from paddlemap.core.builder.builder import Builder
from paddlemap.core.errors import PaddlemapError
from paddlemap.core.image_tasks.config import (
    CLASSIFICATION,
    SEGMENTATION,
    TEXT_DETECTION,
    TEXT_OUTPUT,
    TEXT_RECOGNITION,
    TOP_COUNT,
    TaskConfig,
)
from paddlemap.core.onnx_ir.graph import Graph, Value
from paddlemap.core.passes.image_processing.task_decoders import DECODERS, emit_task_results
from paddlemap.core.passes.image_processing.text import decoding, regions, segments
from paddlemap.core.passes.image_processing.text.decoding import get_logits
from paddlemap.core.passes.infrastructure.base import Pass, graph_pass
from paddlemap.core.tensors import dtypes

_OUTPUT_RANKS = {CLASSIFICATION: (2,), TEXT_RECOGNITION: (3,), SEGMENTATION: (3, 4), TEXT_DETECTION: (4,)}


def get_postprocessing_opset(config: TaskConfig) -> int:
    return segments.REQUIRED_OPSET if config.task == TEXT_DETECTION else 11


def create_postprocessing_pass(config: TaskConfig, has_text_output: bool = False) -> Pass:
    """With embedded preprocessing the results have no batch axis."""
    if config.has_polygons:
        raise PaddlemapError(
            "--postprocess finds no polygons, which this detector needs (box_type: poly). Omit it: "
            "with --preprocess, `paddlemap inspect` prints the code that finds them."
        )
    if has_text_output and not (config.task == TEXT_RECOGNITION and config.labels):
        raise PaddlemapError("--text-output is for a text recognizer with a dictionary, which --labels can give.")
    if config.task in DECODERS and not config.embeds_preprocessing:
        raise PaddlemapError(f"--postprocess of a {config.task} model needs --preprocess too.")
    if config.task not in (task_names := [*_OUTPUT_RANKS, *DECODERS]):
        raise PaddlemapError(
            f"--postprocess is for {', '.join(task_names)}, and this is a {config.task} model. Omit it."
        )

    @graph_pass
    def embed_postprocessing(graph: Graph, g: Builder) -> None:
        """Replace the outputs with the result of the task, such as the best classes, the text or the mask."""
        g.clear_cache()
        for value in graph.inputs:
            g.register_dims(value)
        g.layer = "postprocess"
        with g.enter_subgraph() as nodes:
            results = _emit_results(g, config, graph, has_text_output)
        graph.nodes, graph.outputs, graph.output_names = [*graph.nodes, *nodes], [*results.values()], [*results]
        graph.prune()

    return embed_postprocessing


def _emit_results(g: Builder, config: TaskConfig, graph: Graph, has_text_output: bool) -> dict[str, Value]:
    """Return the graph's new outputs by name."""
    if config.task in DECODERS:
        return emit_task_results(g, config, graph)
    output, is_single = graph.outputs[0], config.embeds_preprocessing
    is_class_map = config.task == SEGMENTATION and (output.rank == 3 or output.dims[1:2] == (1,))
    if output.rank not in _OUTPUT_RANKS[config.task] or dtypes.is_float(output.dtype) == is_class_map:
        raise PaddlemapError(f"The output {output} is not that of a {config.task} model. Check --config.")
    if config.task == SEGMENTATION:
        return {"mask": _emit_mask(g, output, graph.inputs[0], is_single)}
    if config.task == TEXT_DETECTION:
        return dict(zip(("boxes", "scores"), _emit_text_boxes(g, output, graph.inputs[0], config)))
    if config.task == TEXT_RECOGNITION:
        return _emit_text(g, output, config, has_text_output)
    return dict(zip(("label_ids", "scores"), _emit_top_classes(g, output, is_single)))


def _emit_top_classes(g: Builder, output: Value, is_single: bool) -> tuple[Value, Value]:
    count = min(TOP_COUNT, output.known_size(1))
    scores, label_ids = g.TopK(g.squeeze(output, [0]) if is_single else output, [count], axis=-1)
    return g.as_index(label_ids), scores


def _emit_text_boxes(g: Builder, output: Value, image: Value, config: TaskConfig) -> Sequence[Value]:
    maps = g.cast(output, dtypes.FLOAT32)[:, 0]
    if config.embeds_preprocessing:
        regions.check_map_covers_image(config)
        return regions.emit_text_boxes(g, g.squeeze(maps, [0]), g.sizes(image)[:2], config)
    return regions.emit_batched_text_boxes(g, maps, g.sizes(image)[2:], config)


def _emit_text(g: Builder, output: Value, config: TaskConfig, has_text_output: bool) -> dict[str, Value]:
    is_single, labels = config.embeds_preprocessing, config.labels
    label_ids, scores = _emit_ctc_decoding(g, output, is_single)
    if decoding.has_right_to_left_labels(labels):
        label_ids, scores = decoding.reorder_lines(g, labels, label_ids, scores)
    results = {"label_ids": g.as_index(label_ids), "scores": scores}
    if has_text_output:
        text_ids = label_ids if is_single else decoding.join_lines(g, label_ids)
        results[TEXT_OUTPUT] = decoding.encode_text(g, labels, text_ids)
    return results


def _emit_ctc_decoding(g: Builder, output: Value, is_single: bool) -> tuple[Value, Value]:
    """Remove blanks and repeats. In a batch, each row is padded with the blank 0 and the score 0."""
    logits = get_logits(output, 2)
    rows = output if logits is None else logits
    rows = g.squeeze(rows, [0]) if is_single else rows
    label_ids = g.ArgMax(rows, axis=-1, keepdims=0)
    is_character = decoding.find_characters(g, label_ids)

    def compute_best_scores(rows: Value) -> Value:
        axis = rows.rank - 1
        if logits is None:
            return g.ReduceMax(rows, axes=[axis], keepdims=0)
        return g.Reciprocal(g.ReduceSum(g.Exp(rows - g.ReduceMax(rows, axes=[axis])), axes=[axis], keepdims=0))

    if is_single:
        steps = g.squeeze(g.NonZero(is_character), [0])
        # One extra row keeps the reductions non-empty for a line without text, on which OpenCV would fail.
        scores = compute_best_scores(g.Gather(rows, g.concat([steps, g.const([0])], 0)))
        return g.Gather(label_ids, steps), g.Gather(scores, g.arange(g.size(steps, 0)))
    step_count = g.size(label_ids, 1)
    priorities = g.Where(is_character, g.cast(step_count - g.arange(step_count), dtypes.FLOAT32), 0.0)
    order = g.TopK(priorities, [step_count], axis=1)[1]
    label_ids = g.GatherElements(g.Where(is_character, label_ids, 0), order, axis=1)
    return label_ids, g.GatherElements(g.Where(is_character, compute_best_scores(rows), 0.0), order, axis=1)


def _emit_mask(g: Builder, output: Value, image: Value, is_single: bool) -> Value:
    """Resize the class map to the size of `image` with the nearest neighbor, as PaddleX does."""
    if dtypes.is_float(output.dtype):
        logits = get_logits(output, 1)
        output = g.ArgMax(output if logits is None else logits, axis=1, keepdims=0)
    mask = g.cast(g.squeeze(output, [1]) if output.rank == 4 else output, dtypes.INT32)
    for axis, size in zip((1, 2), g.sizes(image)[:2] if is_single else g.sizes(image)[2:]):
        mask = g.Gather(mask, g.arange(size) * g.size(mask, axis) / size, axis=axis)
    return g.squeeze(mask, [0]) if is_single else mask
