import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.oracle import (
    SAVES_PIR,
    Row,
    append_legacy_op,
    check,
    create_feed,
    paddle,
    parametrize_rows,
    random_floats,
    random_ints,
    run_onnx,
)

ops = paddle.vision.ops
FEATURES, IMAGE = random_floats(2, 8, 5, 6), random_floats(2, 3, 40, 54)
COUNTS = np.array([4, 3], "int32")
VARIANCES = [0.1, 0.1, 0.2, 0.2]


def random_boxes(*shape, extent=20.0, seed=0):
    low = random_floats(*shape, 2, low=0, high=extent, seed=seed)
    return np.concatenate([low, low + random_floats(*shape, 2, low=extent / 4, high=extent, seed=seed)], -1)


def random_scores(*shape, seed=0):
    return random_floats(*shape, low=0, high=1, seed=seed)


def multiclass_nms(boxes, scores, counts=None, **overrides):
    attrs = {"score_threshold": 0.3, "nms_top_k": 8, "keep_top_k": 6, "nms_threshold": 0.4, "normalized": True}
    attrs |= {"nms_eta": 1.0, "background_label": -1} | overrides
    if SAVES_PIR:
        return paddle._C_ops.multiclass_nms3(boxes, scores, counts, *attrs.values())
    inputs = {"BBoxes": boxes, "Scores": scores} | ({} if counts is None else {"RoisNum": counts})
    return append_legacy_op(
        "multiclass_nms3", inputs, attrs, {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
    )


def create_legacy_nms_row(name, op, threshold, outputs):
    attrs = {"score_threshold": threshold, "nms_top_k": -1, "keep_top_k": 5}

    def build_model(boxes, scores):
        return append_legacy_op(op, {"BBoxes": boxes, "Scores": scores}, attrs, outputs)

    return Row(name, build_model, random_boxes(2, 9), random_scores(2, 3, 9), until="3.0", dynamic=[[0, 1], [0, 2]])


def create_proposals_row(name, is_legacy=False, **options):
    def build_model(*inputs):
        if not is_legacy:
            return ops.generate_proposals(*inputs, 30, 8, return_rois_num=True, **options)
        ports = dict(zip(["Scores", "BboxDeltas", "ImInfo", "Anchors", "Variances"], inputs))
        attrs = {"pre_nms_topN": 30, "post_nms_topN": 8, "nms_thresh": 0.5, "min_size": 6.0, "eta": 1.0}
        outputs = {"RpnRois": "float32", "RpnRoiProbs": "float32", "RpnRoisNum": "int32"}
        return append_legacy_op("generate_proposals", ports, attrs, outputs)

    sizes = np.array([[30, 35, 1.5], [9, 12, 0.5]], "float32")[:, : 2 + is_legacy]
    inputs = (
        random_scores(2, 3, 4, 5),
        random_floats(2, 12, 4, 5),
        sizes,
        random_boxes(4, 5, 3),
        random_scores(4, 5, 3, 4),
    )
    return Row(
        name,
        build_model,
        *inputs,
        until="3.0" if is_legacy else None,
        dynamic=[[0, 2, 3], [0, 2, 3], [0], [0, 1], [0, 1]],
    )


def collect_proposals(first, second, first_scores, second_scores, counts):
    inputs = {"MultiLevelRois": [first, second], "MultiLevelScores": [first_scores, second_scores]}
    inputs["MultiLevelRoIsNum"] = [counts, counts]
    return append_legacy_op(
        "collect_fpn_proposals", inputs, {"post_nms_topN": 6}, {"FpnRois": "float32", "RoisNum": "int32"}
    )


def create_roi_row(name, build_model, count=7, since=None, **options):
    counts = np.array([count // 2, count - count // 2], "int32")
    inputs = (FEATURES, random_boxes(count) - 4, counts)
    return Row(
        name, lambda *args: build_model(*args, 2, 0.25, **options), *inputs, since=since, dynamic=[[0, 2, 3], [0], True]
    )


def create_yolo_row(name, channels, **options):
    def build_model(x, size):
        return ops.yolo_box(x, size, [10, 13, 16, 30], 3, 0.4, 8, **options)

    sizes = np.array([[40, 50], [33, 21]], "int32")
    return Row(name, build_model, random_floats(2, channels, 3, 4), sizes, dynamic=[[0, 2, 3], [0]])


def create_prior_box_row(name, **options):
    return Row(name, lambda x, image: ops.prior_box(x, image, [4.0, 9.0], **options), FEATURES, IMAGE)


def create_density_prior_row(name, **attrs):
    attrs |= {"densities": [2, 1], "fixed_sizes": [6.0, 30.0], "fixed_ratios": [1.0, 2.0], "variances": VARIANCES}

    def build_model(x, image):
        return append_legacy_op("density_prior_box", {"Input": x, "Image": image}, attrs, ["Boxes", "Variances"])

    return Row(name, build_model, FEATURES, IMAGE, until="3.0")


def generate_anchors(x):
    attrs = {"anchor_sizes": [32.0, 64.0], "aspect_ratios": [0.5, 2.0], "variances": VARIANCES, "stride": [16.0, 8.0]}
    return append_legacy_op("anchor_generator", {"Input": x}, attrs, ["Anchors", "Variances"])


def clip_proposals(*inputs):
    """box_clip needs a LoD, which generate_proposals gives its boxes."""
    ports = dict(zip(["Scores", "BboxDeltas", "ImInfo", "Anchors", "Variances"], inputs))
    attrs = {"pre_nms_topN": 30, "post_nms_topN": 8, "nms_thresh": 0.5, "min_size": 1.0, "eta": 1.0}
    rois = append_legacy_op("generate_proposals", ports, attrs, ["RpnRois", "RpnRoiProbs"])[0]
    return append_legacy_op("box_clip", {"Input": rois, "ImInfo": inputs[2]}, outputs="Output")


def decode_and_assign(*inputs):
    ports = dict(zip(["PriorBox", "PriorBoxVar", "TargetBox", "BoxScore"], inputs))
    return append_legacy_op("box_decoder_and_assign", ports, {"box_clip": 0.5}, ["DecodeBox", "OutputAssignBox"])


def compute_iou(x, y):
    return append_legacy_op("iou_similarity", {"X": x, "Y": y}, {"box_normalized": False})


def transform_polygon_boxes(x):
    return append_legacy_op("polygon_box_transform", {"Input": x}, outputs="Output")


def create_box_coder_row(name, target, **options):
    inputs = (random_boxes(5), random_scores(5, 4) + 0.1, target)
    return Row(name, lambda *args: ops.box_coder(*args, **options), *inputs, dynamic=False)


ONE_IMAGE = (
    random_scores(1, 3, 4, 5),
    random_floats(1, 12, 4, 5),
    np.float32([[30, 35, 1.7]]),
    random_boxes(4, 5, 3),
    random_scores(4, 5, 3, 4),
)
NON_FINITE = FEATURES.copy()
NON_FINITE[0, 0, 0, 0], NON_FINITE[0, 1, 1, 2], NON_FINITE[1, 2, 2, 1] = np.nan, np.inf, -np.inf
BY_CLASS = {"dynamic": [[0], [0], True]}


@parametrize_rows(
    Row("nms", lambda x: ops.nms(x, 0.3), random_boxes(20), dynamic=[[0]]),
    Row("multiclass", multiclass_nms, random_boxes(2, 20), random_scores(2, 3, 20), dynamic=[[0, 1], True]),
    Row("multiclass-no-boxes", multiclass_nms, random_boxes(2, 0), random_scores(2, 3, 0), dynamic=[[0, 1], True]),
    Row("nms-no-boxes", lambda x: ops.nms(x, 0.3), random_boxes(0), dynamic=[[0]], since="3.0"),
    Row(
        "matrix-no-boxes",
        lambda *args: ops.matrix_nms(*args, 0.1, 0.1, 9, 5)[:2],
        random_boxes(2, 0),
        random_scores(2, 3, 0),
        dynamic=[[0, 1], True],
    ),
    Row(
        "matrix-degenerate",
        lambda *args: ops.matrix_nms(*args, 0.1, 0.1, -1, -1)[:2],
        random_ints(1, 30, 4, low=0, high=4, dtype="float32"),
        random_scores(1, 3, 30),
        dynamic=False,
    ),
    Row("multiclass-none", multiclass_nms, random_boxes(2, 20), random_scores(2, 3, 20) / 4, dynamic=[[0, 1], True]),
    Row(
        "multiclass-by-class",
        multiclass_nms,
        random_boxes(27, 3),
        random_scores(27, 3),
        np.int32([20, 0, 7]),
        **BY_CLASS,
    ),
    Row(
        "multiclass-by-class-no-boxes",
        multiclass_nms,
        random_boxes(0, 3),
        random_scores(0, 3),
        np.int32([0, 0]),
        **BY_CLASS,
    ),
    Row(
        "multiclass-adaptive",
        lambda *args: multiclass_nms(*args, nms_eta=0.9, nms_threshold=0.7),
        random_boxes(2, 40, extent=8),
        random_scores(2, 2, 40),
        dynamic=[[0, 1], True],
    ),
    create_legacy_nms_row("multiclass-v1", "multiclass_nms", 0.2, "Out"),
    create_legacy_nms_row("multiclass-v1-none", "multiclass_nms", 2.0, "Out"),
    create_legacy_nms_row("multiclass-v2", "multiclass_nms2", 0.2, {"Out": "float32", "Index": "int32"}),
    create_proposals_row("proposals"),
    create_proposals_row("proposals-pixels", pixel_offset=True, min_size=5.0),
    create_proposals_row("proposals-image-without-any", min_size=13.0),
    create_proposals_row("proposals-v1", is_legacy=True),
    Row(
        "distribute",
        lambda rois, counts: ops.distribute_fpn_proposals(rois, 2, 5, 4, 224, True, counts),
        random_boxes(7, extent=400.0),
        COUNTS,
        dynamic=[[0], True],
    ),
    Row(
        "collect",
        collect_proposals,
        random_boxes(7),
        random_boxes(7, seed=1),
        random_scores(7, 1),
        random_scores(7, 1, seed=1),
        COUNTS,
        until="3.0",
        dynamic=[[0]] * 5,
    ),
    create_roi_row("roi_align", ops.roi_align),
    create_roi_row("roi_align-not-aligned", ops.roi_align, aligned=False, sampling_ratio=2),
    create_roi_row("roi_align-no-boxes", ops.roi_align, count=0),
    create_roi_row("roi_pool", ops.roi_pool),
    create_roi_row("roi_pool-no-boxes", ops.roi_pool, count=0),
    create_roi_row("psroi_pool", ops.psroi_pool, since="3.0"),
    Row(
        "psroi_pool-not-finite",
        lambda *args: ops.psroi_pool(*args, 2, 0.25),
        NON_FINITE,
        random_boxes(7) / 2,
        COUNTS,
        since="3.0",
        dynamic=False,
        opsets=[None],
    ),
    create_yolo_row("yolo_box", 16),
    create_yolo_row("yolo_box-iou-aware", 18, iou_aware=True, iou_aware_factor=0.3, scale_x_y=1.05, clip_bbox=False),
    create_prior_box_row("prior_box", aspect_ratios=[2.0, 0.5, 3.0], flip=True, clip=True, max_sizes=[8.0, 20.0]),
    create_prior_box_row(
        "prior_box-order", aspect_ratios=[2.0], max_sizes=[8.0, 20.0], min_max_aspect_ratios_order=True
    ),
    create_prior_box_row("prior_box-steps", steps=[7.0, 9.0], offset=0.3),
    create_density_prior_row("density_prior_box", clip=False),
    create_density_prior_row("density_prior_box-flat", flatten_to_2d=True, step_w=7.0, step_h=12.0),
    Row("anchor_generator", generate_anchors, FEATURES, until="3.0"),
    create_box_coder_row("box_coder-encode", random_boxes(3), box_normalized=False),
    create_box_coder_row("box_coder-decode", random_floats(3, 5, 4), code_type="decode_center_size"),
    create_box_coder_row("box_coder-decode-axis-1", random_floats(5, 3, 4), code_type="decode_center_size", axis=1),
    Row("box_clip", clip_proposals, *ONE_IMAGE, until="3.0", dynamic=False),
    Row(
        "box_decoder_and_assign",
        decode_and_assign,
        random_boxes(5),
        random_scores(4),
        random_floats(5, 12),
        random_scores(5, 3),
        until="3.0",
        dynamic=False,
    ),
    Row("iou_similarity", compute_iou, random_boxes(5), random_boxes(3), until="3.0", dynamic=[[0], [0]]),
    Row("polygon_box_transform", transform_polygon_boxes, FEATURES, until="3.0", dynamic=[[0, 2, 3]]),
)
def test_detection_operator_matches_paddle(row):
    row.check()


SHAPES = st.tuples(st.integers(1, 3), st.integers(2, 4), st.integers(1, 30))
LIMITS = st.sampled_from([-1, 1, 4, 100])
THRESHOLDS = st.sampled_from([0.0, 0.4, 0.9, 1.0])


@given(SHAPES, LIMITS, st.sampled_from([0.0, 0.3, 0.7]), st.booleans(), st.sampled_from([0.0, -0.3]))
def test_nms_matches_paddle_on_degenerate_boxes(shape, keep_top_k, iou_threshold, normalized, min_side):
    low = random_floats(shape[0], shape[2], 2, low=0, high=2).round(1)
    sides = np.maximum(random_floats(*low.shape, low=-0.5, high=1).round(1), min_side)
    check(
        lambda *args: multiclass_nms(
            *args, normalized=normalized, keep_top_k=keep_top_k, nms_threshold=iou_threshold + 1e-3
        ),
        np.concatenate([low, low + sides], -1),
        random_scores(*shape),
        dynamic=[[0, 1], True],
    )


@pytest.mark.parametrize("target", ["tensorrt", "ascend"])
@pytest.mark.parametrize(("keep_top_k", "normalized"), [(-1, True), (5, True), (-1, False)])
def test_nms_matches_paddle_on_clipped_boxes_for_targets_with_their_own_form(target, keep_top_k, normalized):
    clipped = (random_boxes(2, 60, extent=4).round(1) - 3).clip(0, 2)
    clipped[:, ::3] = clipped[:, ::3][..., [2, 3, 0, 1]]  # inverted boxes
    model = check(
        lambda *args: multiclass_nms(
            *args, normalized=normalized, keep_top_k=keep_top_k, nms_top_k=50, nms_threshold=0.201
        ),
        clipped,
        random_scores(2, 3, 60),
        dynamic=False,
        target=target,
    )
    assert has_loop(model) == (target == "tensorrt" or keep_top_k < 0)


def has_loop(model):
    branch_nodes = [nested for node in model.graph.node for entry in node.attribute for nested in entry.g.node]
    return any(node.op_type == "Loop" for node in (*model.graph.node, *branch_nodes))


def test_generate_proposals_emits_no_loop():
    assert not has_loop(create_proposals_row("").check(opsets=[None], dynamic=False))


@given(SHAPES, LIMITS, LIMITS, THRESHOLDS, st.integers(-1, 2), st.booleans(), st.booleans())
def test_multiclass_nms_matches_paddle_for_any_attributes(
    shape, nms_top_k, keep_top_k, threshold, background, normalized, with_ties
):
    attrs = {
        "nms_top_k": nms_top_k,
        "keep_top_k": keep_top_k,
        "score_threshold": threshold,
        "background_label": background,
    }
    check(
        lambda *args: multiclass_nms(*args, normalized=normalized, **attrs),
        random_boxes(shape[0], shape[2]),
        random_scores(*shape).round(1 if with_ties else 7),
        opsets=[10, None],
        dynamic=[[0, 1], True],
    )


@given(SHAPES, LIMITS, LIMITS, THRESHOLDS, st.integers(-1, 2), st.booleans(), st.booleans())
def test_matrix_nms_matches_paddle_for_any_attributes(
    shape, nms_top_k, keep_top_k, threshold, background, normalized, gaussian
):
    check(
        lambda *args: ops.matrix_nms(
            *args, threshold, 0.1, nms_top_k, keep_top_k, gaussian, 2.0, background, normalized, True
        ),
        random_boxes(shape[0], shape[2]),
        random_scores(*shape),
        opsets=[11, None],
        dynamic=[[0, 1], True],
    )


def random_polygons(count, points, seed):
    """Return star-shaped polygons, some concave; every second one is clockwise."""
    angles = (np.arange(points) + random_floats(2, count, points, low=0, high=0.9, seed=seed)) * 2 * np.pi / points
    angles[:, ::2] *= -1
    vertex_offsets = np.stack([np.cos(angles), np.sin(angles)], -1) * random_floats(
        2, count, points, 1, low=3, high=12, seed=seed
    )
    return (
        (vertex_offsets + random_floats(2, count, 1, 2, low=0, high=25, seed=seed))
        .reshape(2, count, -1)
        .astype("float32")
    )


@given(
    st.sampled_from([4, 4, 8]),
    st.sampled_from([0.0, 0.1, 0.3, 0.6]),
    st.sampled_from([-1, 5, 20]),
    st.sampled_from([0.3, 2.0]),
    st.integers(0, 99),
)
def test_multiclass_nms_matches_paddle_on_polygons(points, iou_threshold, limit, score_threshold, seed):
    def build_model(*inputs):
        overrides = {
            "nms_top_k": limit + 1 or -1,
            "keep_top_k": limit,
            "nms_eta": 0.9,
            "score_threshold": score_threshold,
        }
        return multiclass_nms(*inputs, nms_threshold=iou_threshold, normalized=False, **overrides)

    shapes = random_polygons(30, points, seed)
    shapes[:, 1], shapes[:, 2] = shapes[:, 0], 10  # a duplicate, and a single point
    shapes[:, 3:5, :8] = [[5, 5, 15, 5, 15, 12, 5, 12], [5, 8, 15, 8, 15, 20, 5, 20]]
    shapes[:, 3:5, 8:] = np.tile(shapes[:, 3:5, 6:8], points - 4)
    check(build_model, shapes, random_scores(2, 3, 30, seed=seed), opsets=[11, None], dynamic=[[0, 1], [0, 2]])


@pytest.mark.parametrize("score_threshold", [0.3, 1.0])
@pytest.mark.parametrize("batch", [1, 2])
def test_nms_nodes_follow_the_onnx_specification(score_threshold, batch):
    """TopK takes a positive k, also when no box passes, and NonMaxSuppression takes scalars."""
    inputs = random_boxes(batch, 12), random_scores(batch, 3, 12)
    model = check(lambda *args: multiclass_nms(*args, score_threshold=score_threshold), *inputs, dynamic=False)
    counts = [node.input[1] for node in model.graph.node if node.op_type == "TopK"]
    scalars = [name for node in model.graph.node if node.op_type == "NonMaxSuppression" for name in node.input[2:]]
    assert counts and scalars
    names = list(dict.fromkeys(counts + scalars))
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    values = dict(zip(names, run_onnx(model.SerializeToString(), create_feed(inputs))))
    assert all(values[name].shape == (1,) and values[name][0] > 0 for name in counts)
    assert all(values[name].shape == () for name in scalars)
