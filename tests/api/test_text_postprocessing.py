"""`postprocess` of text detectors and recognizers, on models that return their input."""

import cv2
import numpy as np
import pytest

import paddlemap
from paddlemap.core.image_tasks import bidi
from paddlemap.imaging.configuration import load_task_config
from paddlemap.imaging.results import convert_to_image_pixels, decode_outputs
from paddlemap.runtimes.loading import load_model
from paddlemap.verification.ocr_reference import order_corners, sort_boxes
from tests import image_models
from tests.api.test_images import write_identity_model

LABELS = ["", *"تبجxy12.%()", "\N{ARABIC FATHA}", "中", " "]


def export_identity_model(directory, shape, config, **options):
    paddlemap.export(
        write_identity_model(directory, shape, config), directory / "out.onnx", postprocess=True, **options
    )
    return load_model(directory / "out.onnx", thread_count=1), load_task_config(directory / "out.onnx")


def draw_map(generator):
    """Rotated rectangles and ellipses, which may overlap and cross the border."""
    probabilities = np.zeros((200, 300), np.float32)
    for _ in range(generator.integers(1, 9)):
        shape = generator.uniform(0, 200, 2), generator.uniform(2, (120, 16)), generator.uniform(-90, 90)
        if generator.random() < 0.5:
            cv2.ellipse(probabilities, shape, 1, -1)
        else:
            cv2.fillPoly(probabilities, [cv2.boxPoints(shape).astype(np.int32)], 1)
    return probabilities * generator.uniform(0.6, 1, probabilities.shape).astype(np.float32)


@pytest.mark.parametrize("options", [{}, {"fp16": True}, {"index_dtype": "int32"}], ids=str)
def test_text_boxes_equal_those_of_opencv(tmp_path, options):
    config_text = image_models.TEXT_DETECTOR_CONFIG.replace("box_thresh: 0.6", "box_thresh: 0")
    run_model, config = export_identity_model(tmp_path, [-1, 1, -1, -1], config_text, **options)
    generator, errors = np.random.default_rng(0), []
    maps = np.stack([np.zeros((200, 300), np.float32), *(draw_map(generator) for _ in range(40))])[:, None]
    for probabilities, boxes, scores in zip(maps, *run_model({"x": maps}), strict=True):
        boxes, scores = boxes[scores > 0], scores[scores > 0]
        assert sort_boxes(boxes, False) == [*range(len(boxes))]
        expected = decode_outputs(config, [probabilities[None]])
        expected = expected._replace(corners=np.float32([*map(order_corners, expected.corners)]).reshape(-1, 4, 2))
        expected_boxes = convert_to_image_pixels(expected, (200, 300)).corners
        for box, score in zip(boxes, scores):
            index = np.abs(expected_boxes - box).max((1, 2)).argmin()
            is_inside = (box > 0).all() and (box < (299, 199)).all()
            errors.append((np.abs(expected_boxes[index] - box).max(), abs(expected.scores[index] - score) * is_inside))
    corner_errors, score_errors = np.transpose(errors)
    assert len(errors) > 140 and (corner_errors > 1).sum() <= 1  # two rectangles of a region can have equal areas
    assert score_errors.max() < 0.02


def test_spiral_and_diagonal_are_single_components(tmp_path):
    config_text = image_models.TEXT_DETECTOR_CONFIG.replace("box_thresh: 0.6", "box_thresh: 0")
    run_model, _ = export_identity_model(tmp_path, [-1, 1, -1, -1], config_text)
    angles = np.linspace(0, 40 * np.pi, 4000)
    spiral = (np.stack([np.cos(angles), np.sin(angles)], 1) * angles[:, None] + 150).astype(np.int32)
    checkerboard = np.indices((300, 300)).sum(0) % 2
    maps = np.float32([cv2.polylines(np.zeros((300, 300)), [spiral], False, 1), checkerboard])[:, None]
    assert run_model({"x": maps})[0].shape == (2, 1, 4, 2)


@pytest.mark.parametrize("postprocess", [False, True])
def test_printed_program_orders_corners_clockwise_from_top_left(tmp_path, monkeypatch, capsys, postprocess):
    monkeypatch.chdir(tmp_path)
    model = image_models.write_model("text_detection", tmp_path)
    paddlemap.export(model, "out.onnx", preprocess=True, postprocess=postprocess)
    for degrees in (-10, 0, 10):
        corners = cv2.boxPoints(((64, 64), (70, 12), degrees)).astype(np.int32)
        cv2.imwrite("image.jpg", cv2.fillPoly(np.zeros((128, 128, 3), np.uint8), [corners], (255, 255, 255)))
        exec(paddlemap.inspect("out.onnx").task.snippet, {})
        expected = order_corners(cv2.boxPoints(((64, 64), (85, 27), degrees)))
        np.testing.assert_allclose(eval(capsys.readouterr().out), expected, atol=3)


@pytest.mark.parametrize(
    ("visual", "logical"),
    [
        ("جبت", "تبج"),
        ("xy 12", "xy 12"),
        ("ج 1.2% بت", "تب 1.2% ج"),
        ("ج 2 1 بت", "تب 1 2 ج"),
        (".ج xy 12 بت", "تب xy 12 ج."),
        ("(جب) ت", "ت (بج)"),
        ("xy بت yx.", "xy تب yx."),
    ],
)
def test_visual_order_becomes_logical(visual, logical):
    label_ids, _ = bidi.reorder_line(LABELS, [*map(LABELS.index, visual)])
    assert "".join(LABELS[index] for index in label_ids) == logical


def test_recognizer_returns_logical_order_and_utf8(tmp_path):
    config_text = image_models.RECOGNIZER_CONFIG.replace("[a, b, c, 中, '0']", str(LABELS[1:-1]))
    run_model, config = export_identity_model(tmp_path, [-1, -1, len(LABELS)], config_text, text_output=True)
    generator = np.random.default_rng(0)
    probabilities = generator.random((400, 10, len(LABELS)), np.float32)
    probabilities[::7, :, 0] = 2
    label_ids, scores, text = run_model({"x": probabilities})
    for row, row_ids, row_scores, line in zip(
        probabilities, label_ids, scores, text.tobytes().decode().split("\n"), strict=True
    ):
        expected = decode_outputs(config, [row[None]])
        assert row_ids.tolist() == [*expected.label_ids, *[0] * (10 - len(expected.scores))]
        assert row_scores[row_ids > 0].tolist() == expected.scores.tolist()
        assert line == "".join(LABELS[index] for index in expected.label_ids)


def test_text_boxes_are_refused_for_other_runtimes(tmp_path):
    with pytest.raises(paddlemap.PaddlemapError, match="only on ONNX Runtime"):
        export_identity_model(tmp_path, [-1, 1, -1, -1], image_models.TEXT_DETECTOR_CONFIG, target="mnn")


def test_text_output_needs_recognizer(tmp_path):
    with pytest.raises(paddlemap.PaddlemapError, match="--text-output is for a text recognizer"):
        export_identity_model(tmp_path, [-1, 7], image_models.CLASSIFIER_CONFIG, text_output=True)


def test_text_detector_with_postprocessing_verifies_on_images(tmp_path):
    model, images = image_models.write_model("text_detection", tmp_path), image_models.write_images(tmp_path)
    options = {"preprocess": True, "postprocess": True, "verify": True, "images": images}
    assert paddlemap.export(model, tmp_path / "out.onnx", **options).verification.images.matched_count > 4
