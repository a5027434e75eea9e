"""Compose a text detector, an orientation classifier and a recognizer into one graph that reads a page."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from paddlemap.core.builder.builder import Builder
from paddlemap.core.composition import ComponentModel
from paddlemap.core.image_tasks import bidi, ocr
from paddlemap.core.image_tasks.config import IMAGE_INPUT, TEXT_OUTPUT
from paddlemap.core.image_tasks.ocr import OcrConfig
from paddlemap.core.onnx_ir.graph import Graph, Value
from paddlemap.core.passes.image_processing.text import crops, decoding
from paddlemap.core.passes.image_processing.text.regions import emit_text_boxes
from paddlemap.core.passes.image_processing.text.segments import (
    count_flags,
    find_indices,
    rotate_vector,
    sort_indices,
)
from paddlemap.core.passes.infrastructure.base import Pass, graph_pass
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.dtypes import FLOAT32, INT32

_BATCH_SIZE = 8


def create_ocr_pass(config: OcrConfig, components: Mapping[str, Graph]) -> Pass:
    """`components` has the compiled graph of each role. The detector's contains its preprocessing."""

    @graph_pass
    def compose_ocr_pipeline(graph: Graph, g: Builder) -> None:
        """Fill an empty graph with the detector, DB's postprocessing, the crops, the line models and the decoding."""
        with g.enter_subgraph() as nodes:
            shape = (dimensions.create_named_dim("height"), dimensions.create_named_dim("width"), 3)
            image = g.add_input(dtypes.BY_NAME["uint8"], shape, IMAGE_INPUT)
            models = {role: ComponentModel(g, role, component) for role, component in components.items()}
            outputs = _PageEmitter(g, config, models, image).emit_page()
        line_count, byte_count = map(dimensions.create_named_dim, ("line_count", "byte_count"))
        for output, output_shape in zip(outputs, [(line_count, 4, 2), (line_count,), (byte_count,)]):
            output.shape = output_shape
        graph.inputs, graph.nodes, graph.outputs = [image], nodes, outputs
        graph.output_names = ["boxes", "scores", TEXT_OUTPUT]
        graph.prune()

    return compose_ocr_pipeline


class _PageEmitter:
    def __init__(self, g: Builder, config: OcrConfig, models: Mapping[str, ComponentModel], image: Value) -> None:
        self.g, self.config, self.models, self.image = g, config, models, image
        self.pixels = g.cast(g.unsqueeze(g.transpose(image, [2, 0, 1]), [0]), FLOAT32)

    def emit_page(self) -> list[Value]:
        g, config = self.g, self.config
        probabilities = g.squeeze(self.models[ocr.DETECTOR].emit_call(self.image)[0], [0, 1])
        g.layer, is_right_to_left = "boxes", bidi.is_right_to_left_dictionary(config.labels)
        boxes, _ = emit_text_boxes(
            g, probabilities, g.sizes(self.image)[:2], config.components[ocr.DETECTOR], is_right_to_left
        )
        g.layer = "lines"
        return g.If(
            g.size(boxes, 0) > g.const(0),
            lambda: self._read_lines(boxes),
            lambda: [g.full([0, 4, 2], 0.0), g.full([0], 0.0), g.full([0], 0, "uint8")],
        )

    def _read_lines(self, boxes: Value) -> list[Value]:
        g, labels = self.g, self.config.labels
        lines = crops.rotate_vertical_lines(g, boxes)
        line_format = self.config.get_line_format(ocr.RECOGNIZER)
        max_width = g.ReduceMax(crops.locate_crops(g, lines, self.pixels, line_format).padded_widths, keepdims=0)
        recognize = self._orient_and_recognize if ocr.CLASSIFIER in self.models else self._recognize_lines
        label_ids, scores = recognize(lines, max_width)
        indices = find_indices(g, (scores >= self.config.text_threshold) & (scores > 0.0))
        text_ids = decoding.join_lines(g, g.Gather(label_ids, indices))
        if decoding.has_right_to_left_labels(labels):
            text_ids, _ = decoding.reorder_characters(g, labels, text_ids)
        return [g.Gather(boxes, indices), g.Gather(scores, indices), decoding.encode_text(g, labels, text_ids)]

    def _orient_and_recognize(self, lines: Value, max_width: Value) -> list[Value]:
        """A second iteration reads the uncertain lines rotated by 180 degrees, and the higher score decides."""
        g, line_count = self.g, self.g.size(lines, 0)
        (flip_scores,) = self._run_line_model(ocr.CLASSIFIER, lines, lambda output: [output[:, 1]])
        is_flipped = flip_scores > ocr.FLIPPED_THRESHOLD
        is_uncertain = (flip_scores > ocr.UPRIGHT_THRESHOLD) & ~is_flipped

        def read_lines(iteration: Value, indices: Value, label_ids: Value, scores: Value) -> list[Value]:
            oriented_lines = crops.rotate_corners(g, lines, g.Xor(is_flipped, iteration > 0), 2)
            new_ids, new_scores = self._recognize_lines(g.Gather(oriented_lines, indices), max_width)
            is_better = new_scores > g.Gather(scores, indices)
            new_ids = g.Where(is_better[:, None], new_ids, g.Gather(label_ids, indices))
            label_ids = g.ScatterND(label_ids, indices[:, None], new_ids)
            scores = g.ScatterElements(scores, indices, new_scores, reduction="max")
            indices = find_indices(g, is_uncertain | (is_flipped & (scores < ocr.MIN_FLIPPED_SCORE)))
            return [g.size(indices, 0) > g.const(0), indices, label_ids, scores]

        initial = [g.arange(line_count), g.full([line_count, max_width], 0, INT32), g.full([line_count], 0.0)]
        return g.Loop(read_lines, initial, condition=g.const(True), count=2)[1:]

    def _recognize_lines(self, lines: Value, max_width: Value) -> list[Value]:
        """Return the label ids [n, max_width], with 0 for blanks, repeats and padding, and the mean scores."""
        g = self.g

        def decode_lines(output: Value) -> list[Value]:
            label_ids, scores = decoding.decode_steps(g, output)
            is_character = decoding.find_characters(g, label_ids)
            total_scores, counts = (
                g.ReduceSum(terms, [1], keepdims=0)
                for terms in (g.Where(is_character, scores, 0.0), g.cast(is_character, FLOAT32))
            )
            pads = g.vector([0, 0, 0, max_width - g.size(label_ids, 1)])  # a time step spans at least one column
            return [g.Pad(g.cast(g.Where(is_character, label_ids, 0), INT32), pads), total_scores / g.Max(counts, 1.0)]

        return self._run_line_model(ocr.RECOGNIZER, lines, decode_lines)

    def _run_line_model(self, role: str, lines: Value, decode: Callable[[Value], list[Value]]) -> list[Value]:
        """Return the results of `decode` on the model's output, with one row for each of `lines`."""
        g, model, line_format = self.g, self.models[role], self.config.get_line_format(role)
        all_crops = crops.locate_crops(g, lines, self.pixels, line_format)

        def process_batch(indices: Value) -> list[Value]:
            batch = crops.Crops(*(g.Gather(field, indices) for field in all_crops))
            return decode(model.emit_call(crops.sample_crops(g, self.pixels, batch, line_format))[0])

        # A single line stays in a CPU's cache. The classifier is so small that the overhead of a call matters more.
        if model.graph.inputs[0].dims[0] != 1 and (line_format.width_buckets or role == ocr.CLASSIFIER):
            return self._map_batches(all_crops.padded_widths, process_batch)
        return g.Loop(lambda i: [None, *(x[0] for x in process_batch(i[None]))], [], count=g.size(lines, 0))

    def _map_batches(self, keys: Value, process_batch: Callable[[Value], list[Value]]) -> list[Value]:
        """Call `process_batch` with the indices of equal `keys`, and return its rows in the order of `keys`."""
        g, line_count = self.g, self.g.size(keys, 0)
        order, positions = sort_indices(g, keys), g.arange(line_count)
        sorted_keys = g.Gather(keys, order)
        is_bucket_start = ~g.Equal(sorted_keys, rotate_vector(g, sorted_keys, 1)) | g.Equal(positions, 0)
        bucket_starts = g.Gather(find_indices(g, is_bucket_start), count_flags(g, is_bucket_start) - 1)
        offsets = (positions - bucket_starts) % _BATCH_SIZE
        is_batch_start = g.Equal(offsets, 0)
        bounds = g.concat([find_indices(g, is_batch_start), g.vector(line_count)], 0)

        def process_padded_batch(index: Value) -> list[Value | None]:
            indices = g.slice(order, [0], [bounds[index]], [bounds[index + 1]])
            rows = g.Min(g.arange(_BATCH_SIZE), g.size(indices, 0) - 1)  # scan outputs need one shape
            return [None, *(g.Gather(result, rows) for result in process_batch(indices))]

        results = g.Loop(process_padded_batch, [], count=g.size(bounds, 0) - 1)
        locations = g.Gather(g.stack([count_flags(g, is_batch_start) - 1, offsets], 1), sort_indices(g, order))
        return [g.GatherND(result, locations) for result in results]
