"""From a recognizer's output to label ids, to their logical order, and to UTF-8."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.image_tasks import bidi
from paddlemap.core.onnx_ir.graph import Value
from paddlemap.core.passes.image_processing.text.segments import count_flags, find_indices, rotate_vector
from paddlemap.core.tensors.dtypes import INT32, INT64


def get_logits(probabilities: Value, axis: int) -> Value | None:
    """Return the input of the Softmax over `axis` that produces `probabilities`."""
    softmax = probabilities.get_producer("Softmax")
    if softmax is None or "axis" not in softmax.attrs or softmax.attrs["axis"] % probabilities.rank != axis:
        return None
    return softmax.get_input(0)


def find_characters(g: Builder, label_ids: Value) -> Value:
    """Return False for the blanks and the repeats along the last axis."""
    previous_ids = g.concat([label_ids[..., :1] * 0, label_ids[..., :-1]], -1)
    previous_ids.shape = label_ids.shape
    return (label_ids > 0) & ~g.Equal(label_ids, previous_ids)


def _fold_bias(g: Builder, logits: Value) -> Value:
    """x @ w + b  =>  [x, 1] @ [w; b], which saves a pass over thousands of classes"""
    addition = logits.get_producer("Add")
    matmul = addition and addition.get_input(0).get_producer("MatMul")
    if addition is None or matmul is None:
        return logits
    (x, weight), bias = matmul.operands, addition.get_input(1)
    if not (weight.is_constant and bias.is_constant and weight.rank == 2 and bias.dims == weight.dims[1:]):
        return logits
    return g.MatMul(g.Pad(x, [0] * (2 * x.rank - 1) + [1], 1.0), g.concat([weight, bias[None]], 0))


def decode_steps(g: Builder, output: Value) -> tuple[Value, Value]:
    """Return the best label id of each of [batch, steps, classes], and its probability unless it is the blank.

    A maximum is much faster than ArgMax and Softmax, so these see only the steps that it shows to be characters.
    """
    logits = get_logits(output, 2)
    output = output if logits is None else _fold_bias(g, logits)
    rows = g.Flatten(output, axis=2)
    maxima = g.ReduceMax(rows, [1], keepdims=0)
    steps = find_indices(g, (maxima > rows[:, 0]) | g.Equal(g.arange(g.size(rows, 0)), 0))  # never empty
    rows, scores = g.Gather(rows, steps), g.Gather(maxima, steps)
    if logits is not None:
        scores = g.ReduceMax(g.Softmax(rows, axis=1), [1], keepdims=0)
    label_ids, scores = (
        g.reshape(g.ScatterElements(g.full_like(maxima, 0, x.dtype), steps, x), g.sizes(output)[:2])
        for x in (g.ArgMax(rows, axis=1, keepdims=0), scores)
    )
    return label_ids, scores


def reorder_characters(g: Builder, labels: Sequence[str], label_ids: Value) -> tuple[Value, Value]:
    """The graph form of `bidi.reorder_line`, for a vector of lines that the id 0 separates."""
    label_ids = g.concat([g.const([0]), label_ids, g.const([0])], 0)
    classes = g.Gather(g.const([*map(bidi.classify_label, labels)], INT32), label_ids)
    indices = g.arange(g.size(label_ids, 0))

    def find_previous(flags: Value) -> Value:
        """Return the nearest index at or before each index where `flags` is true, as it is at both ends."""
        return g.Gather(find_indices(g, flags), count_flags(g, flags) - 1)

    def find_next(flags: Value) -> Value:
        return g.Gather(find_indices(g, flags), count_flags(g, flags) - g.cast(flags, INT64))

    is_boundary, is_left, is_right, is_digit, is_separator, is_terminator = (
        g.Equal(classes, value)
        for value in (bidi.BOUNDARY, bidi.LEFT, bidi.RIGHT, bidi.DIGIT, bidi.SEPARATOR, bidi.TERMINATOR)
    )
    line_starts, line_ends = find_previous(is_boundary), find_next(is_boundary)
    left_count, right_count = (
        g.Gather(counts, line_ends) - g.Gather(counts, line_starts)
        for counts in (count_flags(g, is_left), count_flags(g, is_right))
    )
    is_base_right = (right_count >= left_count) & (right_count > 0)
    is_digit |= rotate_vector(g, is_digit, 1) & (is_terminator | (is_separator & rotate_vector(g, is_digit, -1)))
    is_strong = is_left | is_right | is_boundary
    previous_letters = find_previous(is_strong)
    follows_right = g.Gather(is_right, previous_letters) | (g.Gather(is_boundary, previous_letters) & is_base_right)
    next_items = find_next(is_strong | is_digit)
    precedes_right = g.Gather(follows_right, next_items) | (g.Gather(is_boundary, next_items) & is_base_right)
    is_resolved_right = (follows_right & precedes_right) | ((follows_right | precedes_right) & is_base_right)
    is_level_one, is_embedded = is_resolved_right & ~is_digit, is_resolved_right | is_base_right

    def reverse_runs(is_in_run: Value) -> Value:
        return find_previous(~is_in_run) + find_next(~is_in_run) - indices

    order = g.Gather(reverse_runs(is_embedded & ~is_level_one), reverse_runs(is_embedded))[1:-1]
    mirrored_ids = g.cast(g.Gather(g.const(bidi.list_mirrored_ids(labels), INT32), label_ids), INT64)
    return g.Gather(g.Where(is_level_one, mirrored_ids, label_ids), order), order - 1


def reorder_lines(g: Builder, labels: Sequence[str], label_ids: Value, scores: Value) -> tuple[Value, Value]:
    """Put one line, or each zero-padded row of a batch, into logical order."""
    pads = [0] * (2 * label_ids.rank - 1) + [1]
    terminated_ids = g.Pad(label_ids, pads)
    reordered_ids, order = reorder_characters(g, labels, g.flatten(terminated_ids))
    label_ids, scores = (
        g.Reshape(x, g.Shape(terminated_ids))[..., :-1]
        for x in (reordered_ids, g.Gather(g.flatten(g.Pad(scores, pads)), order))
    )
    return label_ids, scores


def has_right_to_left_labels(labels: Sequence[str]) -> bool:
    return bidi.RIGHT in map(bidi.classify_label, labels)


def encode_text(g: Builder, labels: Sequence[str], label_ids: Value) -> Value:
    """Return the UTF-8 bytes of the vector `label_ids`, with a line feed for the id 0."""
    encoded_labels = [b"\n", *(label.encode(errors="replace") for label in labels[1:])]
    table = np.zeros((len(labels), max(map(len, encoded_labels))), np.uint8)
    for row, encoded_label in zip(table, encoded_labels):
        row[: len(encoded_label)] = list(encoded_label)
    padded_bytes = g.flatten(g.Gather(table, label_ids))
    return g.Gather(padded_bytes, find_indices(g, g.cast(padded_bytes, INT32) > 0))


def join_lines(g: Builder, label_ids: Value) -> Value:
    """Concatenate the nonzero ids of each row of `label_ids`, with the id 0 between rows."""
    terminated_ids = g.flatten(g.Pad(label_ids, [0, 0, 0, 1], -1))
    return g.cast(g.Max(g.Gather(terminated_ids, find_indices(g, ~g.Equal(terminated_ids, 0)))[:-1], 0), INT64)
