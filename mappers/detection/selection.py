"""Box selection. The boxes of a batch are stored as one list, with a count for each image."""

import math

from paddlemap import Builder, Int, Unsupported, Value
from paddlemap.core.tensors.dimensions import is_possibly_empty
from paddlemap.core.tensors.dtypes import FLOAT64, INT32, INT64
from paddlemap.mappers.common.indices import get_reduction_identity
from paddlemap.mappers.common.windows import emit_int_max, emit_int_min


def find_true_indices(g: Builder, mask: Value) -> Value:
    """Return the indices of the true elements of the vector `mask`."""
    return g.squeeze(g.NonZero(mask), [0])


def compute_image_indices(g: Builder, boxes: Value, counts: Value | None, batch: Int | None = None) -> Value:
    """Return each box's image index. The reader derives missing `counts` from the LoD of the boxes."""
    box_count = g.size(boxes, 0)
    if (isinstance(batch, int) and batch == 1) or (counts is not None and counts.shape in ((), (1,))):
        return g.full([box_count], 0, INT64)
    if counts is None:
        raise Unsupported(
            "the boxes have neither a known LoD nor a count for each image; pass rois_num when building the model, "
            "or fix the batch size at 1 with --input-shape"
        )
    ends = g.CumSum(g.cast(g.flatten(counts), INT64), 0)
    return g.ReduceSum(g.cast(g.arange(box_count)[:, None] >= ends, INT64), [1], keepdims=False)


def compute_image_mask(g: Builder, images: Value, batch: Int) -> Value:
    """[image, box]: whether the box belongs to the image."""
    return g.Equal(g.arange(batch)[:, None], images)


def count_per_image(g: Builder, images: Value, batch: Int) -> Value:
    if isinstance(batch, int) and batch == 1:
        return g.cast(g.Shape(images), INT32)
    return g.ReduceSum(g.cast(compute_image_mask(g, images, batch), INT32), [1], keepdims=False)


def select_top(g: Builder, x: Value, limit: int, largest: bool = True, is_sorted: bool = True) -> list[Value]:
    """TopK along the last axis: at most `limit` elements, or all of them if it is negative.

    ONNX requires a positive k. Where k may be 0, the axis gets one more element, which ranks last.
    """
    size, is_sorted = g.size(x, -1), is_sorted or g.opset < 11
    k = size if limit < 0 else emit_int_min(g, size, limit)
    if limit and not is_possibly_empty(x.dims[-1:]):
        return g.TopK(x, k, axis=-1, largest=largest, sorted=is_sorted)
    sentinel = g.full([*g.sizes(x)[:-1], 1], get_reduction_identity("max" if largest else "min", x.dtype), x.dtype)
    results = g.TopK(g.concat([x, sentinel], -1), emit_int_max(g, k, 1), axis=-1, largest=largest, sorted=is_sorted)
    return [result[..., :k] for result in results]


def select_top_scores(g: Builder, scores: Value, limit: int) -> list[Value]:
    """Return the `limit` highest scores along the last axis and their indices, or all if `limit` is negative."""
    return select_top(g, scores, limit)


def sort_ascending(g: Builder, keys: Value) -> list[Value]:
    """Stably sort the vector `keys`. Return the sorted keys and their indices."""
    if g.opset < 11:  # TopK selects only the largest floats
        negated_keys, indices = select_top(g, -g.cast(keys, FLOAT64), -1)
        return [g.cast(-negated_keys, keys.dtype), indices]
    return select_top(g, keys, -1, largest=False)


def select_top_per_image(g: Builder, scores: Value, images: Value, batch: Int, limit: int) -> Value:
    """Return the indices of each image's highest scores, by image and then by descending score."""
    if isinstance(batch, int) and batch == 1:
        return select_top_scores(g, scores, limit)[1]
    top_scores, indices = select_top_scores(g, g.Where(compute_image_mask(g, images, batch), scores, -math.inf), limit)
    return g.Gather(g.flatten(indices), find_true_indices(g, g.flatten(top_scores > -math.inf)))


def split_corners(g: Builder, boxes: Value) -> list[Value]:
    """The (x, y) of the first and of the second corner."""
    if isinstance(length := boxes.dims[boxes.normalize_axis(-1)], int) and length != 4:
        raise Unsupported(f"the boxes have {length} coordinates; expected axis-aligned boxes with 4")
    return g.split(boxes, [2, 2], -1)
