"""The default export avoids forms that OpenCV or MNN get wrong. A test also runs on the runtime if it is installed."""

import importlib.util

import numpy as np
import onnx
import pytest

import paddlemap
from paddlemap.runtimes.loading import load_model
from tests.mappers.detection.test_detection import multiclass_nms, ops, random_boxes, random_scores
from tests.oracle import create_feed, paddle, run_onnx, run_paddle, save_model

MASK = np.array([[True, True, True], [False, False, False], [False, True, False]])
MODULES = {"mnn": "MNN", "opencv": "cv2"}


def export_and_compare(build_model, inputs, runtime, directory):
    """Return the exported graph, after comparing its outputs with Paddle's."""
    program, path, feed = save_model(build_model, inputs, directory), directory / "model.onnx", create_feed(inputs)
    paddlemap.export(program, path)
    results = [run_onnx(path, feed)]
    if importlib.util.find_spec(MODULES[runtime]):
        results.append(load_model(path, runtime, thread_count=1)(feed))
    for outputs in results:
        for actual, expected in zip(outputs, run_paddle(program, feed), strict=True):
            np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=1e-4, atol=1e-6)
    return onnx.load(path).graph


def test_any_compares_its_count_with_zero(tmp_path):
    graph = export_and_compare(lambda x: ~x.any(1), [MASK], "mnn", tmp_path)
    assert [node.op_type for node in graph.node] == ["Cast", "ReduceSum", "Greater", "Not"]


def test_equal_with_a_boolean_constant_needs_no_comparison(tmp_path):
    def build_model(x):
        return [paddle.equal(x, paddle.full([1], value, "bool")).astype("float32") for value in (False, True)]

    assert "Equal" not in {node.op_type for node in export_and_compare(build_model, [MASK], "opencv", tmp_path).node}


def test_matrix_nms_does_not_depend_on_the_rank_of_the_iteration_number(tmp_path):
    def build_model(boxes, scores):
        return ops.matrix_nms(boxes, scores, 0.3, 0.2, 8, 6, background_label=-1)[0]

    graph = export_and_compare(build_model, [random_boxes(2, 9), random_scores(2, 3, 9)], "opencv", tmp_path)
    (body,) = (node.attribute[0].g for node in graph.node if node.op_type == "Loop")
    assert [node.op_type for node in body.node[:3]] == ["Unsqueeze", "Gather", "Reshape"]


@pytest.mark.parametrize(
    ("runtime", "module", "is_static"),
    [("mnn", "MNN", False), ("opencv", "cv2", False), ("openvino", "openvino", True)],
)
def test_image_without_detections_follows_one_with_detections(runtime, module, is_static, tmp_path):
    pytest.importorskip(module)
    boxes, scores, path = random_boxes(1, 20), random_scores(1, 3, 20), tmp_path / "model.onnx"
    program = save_model(multiclass_nms, [boxes, scores], tmp_path, False, False)
    paddlemap.export(program, path, target=runtime, static_nms=is_static, check=False)
    run_model = load_model(path, runtime, thread_count=1)
    feeds = [create_feed([boxes, scores * factor]) for factor in (1, 0.1, 1)]
    assert [run_model(feed)[2].item() for feed in feeds] == [run_paddle(program, feed)[2].item() for feed in feeds]
