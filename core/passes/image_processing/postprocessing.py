"""Replace a model's outputs with the result of its task."""

from __future__ import annotations

from paddlemap.core.builder.builder import Builder
from paddlemap.core.errors import PaddlemapError
from paddlemap.core.image_tasks.config import CLASSIFICATION, SEGMENTATION, TEXT_RECOGNITION, TOP_COUNT, TaskConfig
from paddlemap.core.onnx_ir.graph import Graph, Value
from paddlemap.core.passes.image_processing.task_decoders import DECODERS, create_task_decoding_pass
from paddlemap.core.passes.infrastructure.base import Pass, graph_pass
from paddlemap.core.tensors import dtypes

REQUIRED_OPSET = 11
_OUTPUT_RANKS = {CLASSIFICATION: (2,), TEXT_RECOGNITION: (3,), SEGMENTATION: (3, 4)}


def create_postprocessing_pass(config: TaskConfig) -> Pass:
    """With embedded preprocessing the results have no batch axis."""
    if config.has_polygons:
        raise PaddlemapError(
            "--postprocess finds no polygons, which this detector needs (box_type: poly). Omit it: "
            "with --preprocess, `paddlemap inspect` prints the code that finds them."
        )
    if config.task in DECODERS:
        return create_task_decoding_pass(config)
    if config.task not in _OUTPUT_RANKS:
        task_names = ", ".join([*_OUTPUT_RANKS, *DECODERS])
        raise PaddlemapError(f"--postprocess is for {task_names}, and this is a {config.task} model. Omit it.")

    @graph_pass
    def embed_postprocessing(graph: Graph, g: Builder) -> None:
        """Replace the outputs with the best classes, the decoded text or the mask."""
        output, is_single = graph.outputs[0], config.embeds_preprocessing
        is_class_map = config.task == SEGMENTATION and (output.rank == 3 or output.dims[1:2] == (1,))
        if output.rank not in _OUTPUT_RANKS[config.task] or dtypes.is_float(output.dtype) == is_class_map:
            raise PaddlemapError(f"The output {output} is not that of a {config.task} model. Check --config.")
        g.clear_cache()
        for value in graph.inputs:
            g.register_dims(value)
        g.layer = "postprocess"
        with g.enter_subgraph() as nodes:
            if config.task == SEGMENTATION:
                results = {"mask": _emit_mask(g, output, graph.inputs[0], is_single)}
            else:
                decode = _emit_top_classes if config.task == CLASSIFICATION else _emit_ctc_decoding
                results = dict(zip(("label_ids", "scores"), decode(g, output, is_single)))
        graph.nodes, graph.outputs, graph.output_names = [*graph.nodes, *nodes], [*results.values()], [*results]
        graph.prune()

    return embed_postprocessing


def _get_logits(probabilities: Value, axis: int) -> Value | None:
    """Return the input of the Softmax over `axis` that produces `probabilities`."""
    softmax = probabilities.get_producer("Softmax")
    if softmax is None or "axis" not in softmax.attrs or softmax.attrs["axis"] % probabilities.rank != axis:
        return None
    return softmax.get_input(0)


def _emit_top_classes(g: Builder, output: Value, is_single: bool) -> tuple[Value, Value]:
    count = min(TOP_COUNT, output.known_size(1))
    scores, label_ids = g.TopK(g.squeeze(output, [0]) if is_single else output, [count], axis=-1)
    return g.as_index(label_ids), scores


def _emit_ctc_decoding(g: Builder, output: Value, is_single: bool) -> tuple[Value, Value]:
    """Remove blanks and repeats. In a batch, each row is padded with the blank 0 and the score 0."""
    logits = _get_logits(output, 2)
    rows = output if logits is None else logits
    rows = g.squeeze(rows, [0]) if is_single else rows
    label_ids = g.ArgMax(rows, axis=-1, keepdims=0)
    previous_ids = g.concat([label_ids[..., :1] * 0, label_ids[..., :-1]], -1)
    previous_ids.shape = label_ids.shape
    is_character = (label_ids > 0) & ~g.Equal(label_ids, previous_ids)

    def compute_best_scores(rows: Value) -> Value:
        axis = rows.rank - 1
        if logits is None:
            return g.ReduceMax(rows, axes=[axis], keepdims=0)
        return g.Reciprocal(g.ReduceSum(g.Exp(rows - g.ReduceMax(rows, axes=[axis])), axes=[axis], keepdims=0))

    if is_single:
        steps = g.squeeze(g.NonZero(is_character), [0])
        # One extra row keeps the reductions non-empty for a line without text, on which OpenCV would fail.
        scores = compute_best_scores(g.Gather(rows, g.concat([steps, g.const([0])], 0)))
        return g.as_index(g.Gather(label_ids, steps)), g.Gather(scores, g.arange(g.size(steps, 0)))
    step_count = g.size(label_ids, 1)
    priorities = g.Where(is_character, g.cast(step_count - g.arange(step_count), dtypes.FLOAT32), 0.0)
    order = g.TopK(priorities, [step_count], axis=1)[1]
    label_ids = g.GatherElements(g.Where(is_character, label_ids, 0), order, axis=1)
    return g.as_index(label_ids), g.GatherElements(g.Where(is_character, compute_best_scores(rows), 0.0), order, axis=1)


def _emit_mask(g: Builder, output: Value, image: Value, is_single: bool) -> Value:
    """Resize the class map to the size of `image` with the nearest neighbor, as PaddleX does."""
    if dtypes.is_float(output.dtype):
        logits = _get_logits(output, 1)
        output = g.ArgMax(output if logits is None else logits, axis=1, keepdims=0)
    mask = g.cast(g.squeeze(output, [1]) if output.rank == 4 else output, dtypes.INT32)
    for axis, size in zip((1, 2), g.sizes(image)[:2] if is_single else g.sizes(image)[2:]):
        mask = g.Gather(mask, g.arange(size) * g.size(mask, axis) / size, axis=axis)
    return g.squeeze(mask, [0]) if is_single else mask
