"""Box arithmetic. An `offset` of 1 means that a box's second corner is the last pixel inside it."""

from paddlemap import Builder, Mapper, Unsupported, Value, Values, register
from paddlemap.mappers.common.indices import count_elements, require_length
from paddlemap.mappers.common.lod import Lod, Sequences
from paddlemap.mappers.common.windows import round_half_away
from paddlemap.mappers.detection.selection import split_corners


def compute_areas(g: Builder, boxes: Value, offset: int) -> Value:
    """Return the area of each box, or 0 for an inverted box."""
    min_corner, max_corner = split_corners(g, boxes)
    sides = g.Where(max_corner < min_corner, 0, max_corner - min_corner + offset)
    return sides[..., 0] * sides[..., 1]


def _compute_center_and_size(g: Builder, boxes: Value, offset: int) -> tuple[Value, Value]:
    min_corner, max_corner = split_corners(g, boxes)
    size = max_corner - min_corner + offset
    return min_corner + size * 0.5, size


def decode_boxes(g: Builder, anchors: Value, deltas: Value, offset: int, max_log_scale: float | None = None) -> Value:
    center, size = _compute_center_and_size(g, anchors, offset)
    shift, log_scale = split_corners(g, deltas)
    center = shift * size + center
    half_size = g.Exp(log_scale if max_log_scale is None else g.Clip(log_scale, None, max_log_scale)) * (size * 0.5)
    return g.concat([center - half_size, center + half_size - offset], -1)


def clip_boxes(g: Builder, boxes: Value, height_and_width: Value, offset: int) -> Value:
    return g.Relu(g.Min(boxes, g.Gather(height_and_width, [1, 0, 1, 0], axis=-1) - offset))


@register("box_coder")
class BoxCoder(Mapper):
    def opset7(
        self,
        g: Builder,
        prior_box: Value,
        prior_box_var: Value | None,
        target_box: Value,
        *,
        code_type: str,
        box_normalized: bool,
        axis: int,
        variance: list[float],
    ) -> Value:
        offset = 1 - box_normalized
        variances = g.const(variance or 1, target_box.dtype) if prior_box_var is None else prior_box_var
        if code_type == "decode_center_size":
            if axis == 1:
                prior_box, variances = prior_box[:, None], variances[:, None] if variances.rank == 2 else variances
            return decode_boxes(g, prior_box, target_box * variances, offset)
        if code_type != "encode_center_size":
            raise Unsupported(f"the code type {code_type!r} is unknown")
        center, size = _compute_center_and_size(g, prior_box, offset)
        min_corner, max_corner = split_corners(g, target_box[:, None])
        return (
            g.concat(
                [
                    ((min_corner + max_corner) * 0.5 - center) / size,
                    g.Log(g.Abs((max_corner - min_corner + offset) / size)),
                ],
                -1,
            )
            / variances
        )


@register("box_decoder_and_assign")
class DecodeAndAssign(Mapper):
    """Returns a box for each class, and the box of the highest-scoring class other than background class 0."""

    def opset11(
        self,
        g: Builder,
        prior_box: Value,
        prior_box_var: Value,
        target_box: Value,
        box_score: Value,
        *,
        box_clip: float,
    ) -> Values:
        deltas = g.reshape(target_box, [-1, g.size(box_score, 1), 4]) * g.flatten(prior_box_var)[:4]
        boxes = decode_boxes(g, prior_box[:, None], deltas, 1, box_clip)
        candidates = g.concat([prior_box[:, None], boxes[:, 1:]], 1)
        best_class = g.ArgMax(g.concat([g.full_like(box_score[:, :1], -1), box_score[:, 1:]], 1), axis=1)
        assigned = g.GatherElements(candidates, g.expand(best_class[..., None], [1, 1, 4]), axis=1)
        return g.Flatten(boxes, axis=1), g.squeeze(assigned, [1])


@register("box_clip")
class BoxClip(Mapper):
    """`im_info` holds the height, width and scale of the resized image; boxes are clipped to the original."""

    def opset9(self, g: Builder, input: Value, input_lod: Lod, im_info: Value) -> Value:
        if im_info.dims[:1] != (1,):
            sizes = Sequences.from_lod(g, input, input_lod).repeat_rows(
                round_half_away(g, im_info[:, :2] / im_info[:, 2:])
            )
            boxes = g.reshape(input, [g.size(input, 0), count_elements(g, input, 1) // 4, 4])
            return g.reshape(clip_boxes(g, boxes, sizes[:, None], 1), g.sizes(input))
        original_size = round_half_away(g, im_info[0, :2] / im_info[0, 2])
        return g.reshape(clip_boxes(g, g.reshape(input, [-1, 4]), original_size, 1), g.Shape(input))


@register("iou_similarity")
class IouSimilarity(Mapper):
    """Unlike the IoU of NMS, it keeps the signed area of an inverted box and adds 1e-10 to the union."""

    def opset8(self, g: Builder, x: Value, y: Value, *, box_normalized: bool) -> Value:
        offset = 1 - box_normalized
        width, height = (
            g.Min(x[:, axis + 2, None], y[:, axis + 2]) - g.Max(x[:, axis, None], y[:, axis]) + offset
            for axis in (0, 1)
        )
        intersection = g.Relu(width) * g.Relu(height)
        first, second = (_compute_center_and_size(g, boxes, offset)[1] for boxes in (x, y))
        return intersection / (
            (first[:, 0] * first[:, 1])[:, None] + second[:, 0] * second[:, 1] - intersection + 1e-10
        )


@register("polygon_box_transform")
class PolygonBoxTransform(Mapper):
    """From offsets to coordinates, on a map of a quarter of the image's size. Channels alternate x and y."""

    def opset9(self, g: Builder, input: Value) -> Value:
        _, channels, height, width = require_length(4, g.sizes(input), "the input's shape")
        is_x = g.Equal(g.arange(channels) % 2, 0)[:, None, None]
        return g.Where(is_x, g.arange(width, input.dtype), g.arange(height, input.dtype)[:, None]) * 4 - input


@register("yolo_box")
class YoloBox(Mapper):
    """Boxes and scores of cells below the confidence threshold are 0."""

    def opset9(
        self,
        g: Builder,
        x: Value,
        img_size: Value,
        *,
        anchors: list[int],
        class_num: int,
        conf_thresh: float,
        downsample_ratio: int,
        clip_bbox: bool,
        scale_x_y: float,
        iou_aware: bool,
        iou_aware_factor: float,
    ) -> Values:
        if not anchors or len(anchors) % 2 or x.rank != 4:
            raise Unsupported(f"the anchors {anchors} do not fit the input {x}")
        count, (batch, _, height, width) = len(anchors) // 2, g.sizes(x)
        cells = height * width
        if iou_aware:
            overlap, x = g.split(x, [count, count * (5 + class_num)], 1)
        entries = g.reshape(x, [batch, count, 5 + class_num, cells])
        shift, log_scale, confidence, classes = g.split(entries, [2, 2, 1, class_num], 2)
        confidence = g.Sigmoid(confidence)
        if iou_aware:
            overlap = g.Sigmoid(g.reshape(overlap, [batch, count, 1, cells]))
            confidence = confidence ** (1 - iou_aware_factor) * overlap**iou_aware_factor
        is_dropped = confidence < conf_thresh

        row = g.arange(cells) / width
        cell = g.cast(g.stack([g.arange(cells) - row * width, row], 0), x.dtype)
        image = g.reshape(g.cast(g.Gather(img_size, [1, 0], axis=1), x.dtype), [-1, 1, 2, 1])
        cell_size = image / g.cast(g.vector([width, height]), x.dtype)[:, None]
        center = (g.Sigmoid(shift) * scale_x_y + (cell - (scale_x_y - 1) / 2)) * cell_size
        half_anchors = g.reshape(g.const(anchors, x.dtype), [count, 2, 1]) / (2 * downsample_ratio)
        half_size = g.Exp(log_scale) * (half_anchors * cell_size)
        min_corner, max_corner = center - half_size, center + half_size
        if clip_bbox:
            min_corner, max_corner = g.Relu(min_corner), g.Min(max_corner, image - 1)
        boxes = g.Where(is_dropped, 0, g.concat([min_corner, max_corner], 2))
        scores = g.Sigmoid(classes) * g.Where(is_dropped, 0, confidence)
        return [g.reshape(g.swap_axes(part, 2, 3), [batch, count * cells, g.size(part, 2)]) for part in (boxes, scores)]
