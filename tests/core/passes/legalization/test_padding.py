"""Models with region proposals keep Paddle's results when every data-dependent dimension is padded."""

import re

import numpy as np
import onnx
import pytest

import paddlemap
from paddlemap.api.options import ExportOptions
from paddlemap.compiler.paddle_source import PaddleSource
from paddlemap.compiler.plan import create_plan
from paddlemap.core.readers.paddle.locate import locate_model
from tests.mappers.detection.test_detection import multiclass_nms, ops, random_boxes, random_scores
from tests.oracle import create_feed, paddle, random_floats, run_onnx, run_paddle, save_model

SCORES, DELTAS = random_scores(2, 3, 4, 5), random_floats(2, 12, 4, 5)
ANCHORS, VARIANCES = random_boxes(4, 5, 3), random_scores(4, 5, 3, 4)
# Many proposals, few, and only the placeholder of an image without any.
IMAGE_SIZES = [np.float32(sizes) for sizes in ([[30, 35], [28, 40]], [[30, 35], [9, 12]], [[1, 1], [14, 9]])]
INPUTS = [SCORES, DELTAS, IMAGE_SIZES[0], ANCHORS, VARIANCES]


def generate_proposals(*inputs, **options):
    rois, scores, counts = ops.generate_proposals(*inputs, 30, 12, min_size=3.0, return_rois_num=True, **options)
    return rois, scores, counts


def detect_objects(*inputs, **options):
    rois, _, counts = generate_proposals(*inputs, **options)
    levels, restore_index, level_counts = ops.distribute_fpn_proposals(rois, 2, 4, 3, 8, rois_num=counts)
    pooled = [
        ops.roi_align(inputs[1][:, :2], level, n, 2, 0.25, aligned=False) for level, n in zip(levels, level_counts)
    ]
    features = paddle.gather(paddle.concat(pooled), restore_index.flatten()).flatten(1)
    scores = paddle.nn.functional.softmax(features @ paddle.assign(random_floats(8, 3)))
    boxes = paddle.stack([rois, rois + 1, rois * 2], 1)
    rows, _, row_counts = multiclass_nms(boxes, scores, counts, keep_top_k=20)
    return paddle.concat([rows[:, :2], rows[:, 2:] * 0.5], 1), row_counts


def compute_on_proposals(*inputs):
    rois, scores, _ = generate_proposals(*inputs)
    wide_rois = paddle.gather(rois, paddle.nonzero(rois[:, 2] - rois[:, 0] > 6).flatten())
    best_score = paddle.topk(scores.flatten(), 1)[0]
    return rois[-1], rois[1:-1].sum(0), rois.max(0) - rois.min(0), wide_rois * best_score, rois - rois[-1:], rois.T


def compare_with_paddle(program, path):
    """Yield the file's outputs and Paddle's for each of IMAGE_SIZES."""
    assert not {"NonZero", "NonMaxSuppression"} & {node.op_type for node in onnx.load(path).graph.node}
    for sizes in IMAGE_SIZES:
        feed = create_feed([*INPUTS[:2], sizes, *INPUTS[3:]])
        yield run_onnx(path, feed), run_paddle(program, feed)


@pytest.mark.parametrize("options", [{}, {"pixel_offset": True}], ids=["continuous", "pixels"])
def test_static_nms_pads_the_detections_of_an_rcnn(options, tmp_path):
    program, path = save_model(lambda *x: detect_objects(*x, **options), INPUTS, tmp_path), tmp_path / "model.onnx"
    with pytest.raises(paddlemap.PaddlemapError, match="--static-nms"):
        paddlemap.export(program, target="tensorrt-rtx")
    summary = paddlemap.export(program, path, target="tensorrt-rtx", static_nms=True)
    assert summary.outputs[0].shape == [40, 6]
    for (rows, counts), (expected_rows, expected_counts) in compare_with_paddle(program, path):
        np.testing.assert_array_equal(counts, expected_counts)
        np.testing.assert_allclose(rows[: counts.sum()], expected_rows, rtol=1e-4, atol=1e-5)
        assert (rows[counts.sum() :] == [-1, 0, 0, 0, 0, 0]).all()
    assert paddlemap.verify(program, path, data=create_feed([*INPUTS[:2], IMAGE_SIZES[2], *INPUTS[3:]])).passed


@pytest.mark.parametrize(("build_model", "target"), [(detect_objects, "mnn"), (compute_on_proposals, "opencv")])
def test_target_removes_the_padding_from_the_outputs(build_model, target, tmp_path):
    program, path = save_model(build_model, INPUTS, tmp_path), tmp_path / "model.onnx"
    paddlemap.export(program, path, target=target)
    for outputs, expected_outputs in compare_with_paddle(program, path):
        for actual, expected in zip(outputs, expected_outputs, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("build_model", "is_dynamic", "message"),
    [
        (generate_proposals, False, "an output that is not detections"),
        (lambda *x: generate_proposals(*x)[0].mean(0), False, "ReduceMean cannot compute on padded tensors"),
        (generate_proposals, True, "fix them with --input-shape"),
    ],
)
def test_static_nms_refuses_what_it_cannot_pad(build_model, is_dynamic, message, tmp_path):
    program = save_model(build_model, INPUTS, tmp_path, [is_dynamic and [0]] * 3 + [False] * 2)
    with pytest.raises(paddlemap.PaddlemapError, match=message):
        paddlemap.export(program, static_nms=True)


def test_padding_is_a_pass_whose_failure_is_reported(tmp_path):
    program = save_model(detect_objects, INPUTS, tmp_path)
    paddlemap.export(program, target="mnn", dump_passes=tmp_path / "dumps")
    assert (tmp_path / "dumps" / "01-pad_proposals.onnx").exists()
    program = save_model(generate_proposals, INPUTS, tmp_path, [[0]] * 3 + [False] * 2)
    for disabled_names, reasons in ([], ["are dynamic"]), (["pad_proposals"], []):
        plan = create_plan(ExportOptions(target="mnn", disable_pass=disabled_names))
        with locate_model(program) as files:
            findings = PaddleSource(files).compile(plan).list_findings()
        assert [re.search("are dynamic", x.reason)[0] for x in findings if x.op == "pad_proposals"] == reasons
