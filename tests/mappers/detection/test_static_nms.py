import numpy as np
import onnx
import pytest

import paddlemap
from tests.mappers.detection.test_detection import multiclass_nms, ops, random_boxes, random_scores
from tests.oracle import create_feed, random_floats, run_onnx, run_paddle, save_model

LOW = random_floats(2, 70, 2, low=0, high=3).round(1)
# Some boxes are inverted and some have no area.
BOXES = np.concatenate([LOW, LOW + random_floats(2, 70, 2, low=-0.4, high=2, seed=1).round(1)], -1)
SCORES = random_scores(2, 3, 70)
FORMS = [({}, [[0, 1], [0, 2]]), ({"target": "rknn"}, False)]


def check_padded_outputs(directory, build_model, inputs, row_count, forms=FORMS):
    feed = create_feed(inputs)
    for index, (options, dynamic_axes) in enumerate(forms):
        (model_directory := directory / str(index)).mkdir()
        program = save_model(build_model, inputs, model_directory, dynamic_axes, False)
        summary = paddlemap.export(program, model_directory / "model.onnx", static_nms=True, **options)
        assert not {"NonZero", "NonMaxSuppression", *(["Loop"] if options else [])} & summary.operators.keys()
        if not dynamic_axes:
            shapes = [value.type.tensor_type.shape for value in onnx.load(summary.path).graph.value_info]
            assert all(dim.HasField("dim_value") for shape in shapes for dim in shape.dim)
        (rows, indices, counts), expected = run_onnx(summary.path, feed), run_paddle(program, feed)
        np.testing.assert_array_equal(counts, expected[2])
        is_detection = (np.arange(row_count) < counts[:, None]).reshape(-1)
        np.testing.assert_allclose(rows[is_detection].ravel(), expected[0].ravel(), rtol=1e-5, atol=1e-6)
        np.testing.assert_array_equal(indices[is_detection].ravel(), expected[1].ravel())
        assert (rows[~is_detection] == [-1] + [0] * (rows.shape[1] - 1)).all()
        assert (indices[~is_detection] == -1).all()


@pytest.mark.parametrize(
    "attrs",
    [
        {"keep_top_k": 12, "nms_top_k": -1, "nms_threshold": 0.101},
        {"keep_top_k": 12, "nms_top_k": 4, "normalized": False, "background_label": 1},
        {"keep_top_k": 25, "nms_top_k": 30, "nms_threshold": 0.701, "nms_eta": 0.8, "normalized": False},
        {"keep_top_k": 3, "score_threshold": 2.0},
        {"keep_top_k": 0},
    ],
    ids=str,
)
def test_multiclass_nms_matches_paddle(tmp_path, attrs):
    inputs = [BOXES, SCORES.round(1)]  # with ties
    check_padded_outputs(tmp_path, lambda *args: multiclass_nms(*args, **attrs), inputs, attrs["keep_top_k"])


def test_score_at_the_score_threshold_is_dropped(tmp_path):
    boxes, scores = np.float32([[[0, 0, 1, 1], [2, 2, 3, 3]]]), np.float32([[[0.75, 0.5]]])
    check_padded_outputs(tmp_path, lambda *args: multiclass_nms(*args, score_threshold=0.5), [boxes, scores], 6)


@pytest.mark.parametrize(("threshold", "eta"), [(0.75, 1.0), (1.0, 0.75)])
def test_box_at_the_iou_threshold_is_kept(tmp_path, threshold, eta):
    inputs = [np.float32([[[0, 0, 4, 1], [0, 0, 3, 1]]]), np.float32([[[0.75, 0.5]]])]
    check_padded_outputs(tmp_path, lambda *args: multiclass_nms(*args, nms_threshold=threshold, nms_eta=eta), inputs, 6)


@pytest.mark.parametrize(("score_threshold", "post_threshold"), [(0.5, 0.25), (0.25, 0.5)])
def test_matrix_nms_drops_a_score_at_either_threshold(tmp_path, score_threshold, post_threshold):
    def build_model(*inputs):
        attrs = score_threshold, post_threshold, -1, 2, False, 2.0, -1, True, True
        rows, counts, indices = ops.matrix_nms(*inputs, *attrs)
        return rows, indices, counts

    inputs = [np.float32([[[0, 0, 1, 1], [2, 2, 3, 3]]]), np.float32([[[0.75, 0.5]]])]
    check_padded_outputs(tmp_path, build_model, inputs, 2, FORMS[:1])


def test_unlimited_detections_are_padded_to_the_number_of_candidates(tmp_path):
    check_padded_outputs(tmp_path, lambda *args: multiclass_nms(*args, keep_top_k=-1), [BOXES, SCORES], 24, FORMS[1:])


def test_boxes_of_each_class_match_paddle(tmp_path):
    inputs = [random_boxes(20, 3), random_scores(20, 3), np.array([12, 8], "int32")]
    check_padded_outputs(tmp_path, multiclass_nms, inputs, 6, [({}, [[0], [0], [0]]), FORMS[1]])


def test_polygons_match_paddle(tmp_path):
    corners = random_boxes(2, 20)[..., [0, 1, 2, 1, 2, 3, 0, 3]] + random_floats(2, 20, 8, low=-1, high=1)
    check_padded_outputs(tmp_path, multiclass_nms, [corners, random_scores(2, 3, 20)], 6, FORMS[:1])


def test_no_boxes_give_only_padding(tmp_path):
    check_padded_outputs(tmp_path, multiclass_nms, [random_boxes(2, 0), random_scores(2, 3, 0)], 6, FORMS[:1])


@pytest.mark.parametrize(
    ("nms_top_k", "keep_top_k", "is_gaussian", "background", "normalized"),
    [(-1, 9, False, -1, False), (-1, 150, True, 0, True), (5, 20, False, 1, True)],
)
def test_matrix_nms_matches_paddle(tmp_path, nms_top_k, keep_top_k, is_gaussian, background, normalized):
    def build_model(*inputs):
        attrs = 0.1, 0.2, nms_top_k, keep_top_k, is_gaussian, 2.0, background, normalized, True
        rows, counts, indices = ops.matrix_nms(*inputs, *attrs)
        return rows, indices, counts

    check_padded_outputs(tmp_path, build_model, [BOXES, SCORES], keep_top_k)


def test_verify_ignores_padding_and_refusal_names_the_flag(tmp_path):
    program = save_model(lambda *args: multiclass_nms(*args, keep_top_k=30), [BOXES, SCORES], tmp_path, False, False)
    with pytest.raises(paddlemap.PaddlemapError, match="--static-nms"):
        paddlemap.export(program, target="horizon-j6b")
    finding = paddlemap.export(program, tmp_path / "model.onnx", target="rknn", static_nms=True).findings[0]
    assert (finding.status, finding.op) == ("rejected", "NMS")
    assert paddlemap.export(program, tmp_path / "model.onnx", static_nms=True, verify=True).verification


def test_computing_on_padding_is_refused(tmp_path):
    program = save_model(lambda *args: multiclass_nms(*args)[0].mean(), [BOXES, SCORES], tmp_path, False, False)
    with pytest.raises(paddlemap.PaddlemapError, match=r"mean .* would compute on the padding"):
        paddlemap.export(program, static_nms=True)


def test_model_without_nms_is_unchanged(tmp_path):
    program = save_model(lambda x: x * 2, [SCORES], tmp_path, False, False)
    assert paddlemap.export(program, static_nms=True) == paddlemap.export(program)
