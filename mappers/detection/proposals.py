"""Region proposals, and their distribution over a feature pyramid."""

import math

from paddlemap import Builder, Mapper, Unsupported, Value, Values, register
from paddlemap.core.tensors.dtypes import FLOAT32, INT32
from paddlemap.mappers.detection.boxes import clip_boxes, compute_areas, decode_boxes
from paddlemap.mappers.detection.greedy_nms import suppress_boxes
from paddlemap.mappers.detection.selection import (
    compute_image_indices,
    count_per_image,
    find_true_indices,
    select_top_scores,
    sort_ascending,
    split_corners,
)

_MAX_LOG_SCALE = math.log(1000 / 16)


@register("generate_proposals", "legacy_generate_proposals")
class GenerateProposals(Mapper):
    """The older operator takes `im_info`, whose third column is the scale at which `min_size` is measured."""

    def opset11(
        self,
        g: Builder,
        scores: Value,
        bbox_deltas: Value,
        im_shape: Value | None,
        im_info: Value | None,
        anchors: Value,
        variances: Value,
        *,
        pre_nms_top_n: int,
        post_nms_top_n: int,
        nms_thresh: float,
        min_size: float,
        eta: float = 1,
        pixel_offset: bool = True,
    ) -> Values:
        image = im_shape if im_info is None else im_info
        if image is None:
            raise Unsupported("the model gives no im_shape")
        batch, offset = g.size(scores, 0), int(pixel_offset)
        score, indices = select_top_scores(g, g.Flatten(g.move_axis(scores, 1, 3), axis=1), pre_nms_top_n or -1)
        deltas = g.Reshape(g.move_axis(bbox_deltas, 1, 3), [0, -1, 4])
        deltas = g.GatherElements(deltas, g.expand(indices[..., None], [1, 1, 4]), axis=1)
        anchors, variances = (g.Gather(g.reshape(part, [-1, 4]), indices) for part in (anchors, variances))
        boxes = clip_boxes(
            g, decode_boxes(g, anchors, deltas * variances, offset, _MAX_LOG_SCALE), image[:, None], offset
        )

        low, high = split_corners(g, boxes)
        sides = (high - low if im_info is None else (high - low) / im_info[:, None, 2:3]) + offset
        score = g.Where(g.ReduceMin(sides, [2], keepdims=False) >= max(min_size, 1), score, -math.inf)
        # An image that has no box left gets one of zeros.
        fallback_score = g.Where(g.ReduceMax(score, [1]) > -math.inf, g.const(-math.inf, score.dtype), 0)
        score, boxes = g.concat([score, fallback_score], 1), g.concat([boxes, g.full([batch, 1, 4], 0, boxes.dtype)], 1)

        limit, iou_threshold, eta = (post_nms_top_n or -1, nms_thresh, eta) if nms_thresh > 0 else (-1, 1, 1)
        # The boxes are sorted, so ranks can stand for the scores. OpenCV selects only positive ones.
        count = g.size(score, 1)
        ranks = g.cast(score > -math.inf, FLOAT32) * g.cast(count - g.arange(count), FLOAT32)
        images, _, box = suppress_boxes(
            g, boxes, ranks[:, None], limit, iou_threshold, 0.5, offset, eta, has_positive_area=True
        )
        selected_indices = images * g.size(score, 1) + box
        rois, probabilities = (
            g.Gather(g.Flatten(boxes, axis=2), selected_indices),
            g.Gather(g.Flatten(score, axis=2), selected_indices),
        )
        return rois, probabilities, count_per_image(g, images, batch)


@register("distribute_fpn_proposals")
class DistributeProposals(Mapper):
    """Assigns each box to a level by its size. The last result holds each box's new index."""

    def opset11(
        self,
        g: Builder,
        fpn_rois: Value,
        rois_num: Value | None,
        *,
        min_level: int,
        max_level: int,
        refer_level: int,
        refer_scale: int,
        pixel_offset: bool,
    ) -> Values:
        if not 0 <= max_level - min_level < 64:
            raise Unsupported(f"the levels {min_level} to {max_level} are not between 1 and 64 in number")
        octaves = g.Log(g.Sqrt(compute_areas(g, fpn_rois, int(pixel_offset))) / refer_scale + 1e-6) / math.log(2)
        levels = g.cast(g.Clip(g.Floor(octaves + refer_level), min_level, max_level), INT32)
        level_indices = [find_true_indices(g, g.Equal(levels, level)) for level in range(min_level, max_level + 1)]
        order = g.concat(level_indices, 0)
        if g.nms_form == "paddable":  # the levels together have no more boxes than the input
            order = order[: g.size(fpn_rois, 0)]
        restore_index = g.cast(sort_ascending(g, order)[1], INT32)[:, None]
        counts = None
        if rois_num is not None:
            images = compute_image_indices(g, fpn_rois, rois_num)
            counts = [count_per_image(g, g.Gather(images, indices), g.size(rois_num, 0)) for indices in level_indices]
        return [g.Gather(fpn_rois, indices) for indices in level_indices], counts, restore_index


@register("collect_fpn_proposals")
class CollectProposals(Mapper):
    """Selects the highest-scoring boxes of the batch, and orders them by image."""

    def opset11(
        self,
        g: Builder,
        multi_level_rois: list[Value],
        multi_level_scores: list[Value],
        multi_level_rois_num: list[Value],
        *,
        post_nms_topn: int,
    ) -> Values:
        indices = select_top_scores(g, g.flatten(g.concat(multi_level_scores, 0)), post_nms_topn)[1]
        images = g.concat(
            [compute_image_indices(g, *level) for level in zip(multi_level_rois, multi_level_rois_num)], 0
        )
        images, order = sort_ascending(g, g.Gather(images, indices))
        rois = g.Gather(g.concat(multi_level_rois, 0), g.Gather(indices, order))
        return rois, count_per_image(g, images, g.size(multi_level_rois_num[0], 0))
