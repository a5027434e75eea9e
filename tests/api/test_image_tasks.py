"""PaddleX's document, keypoint, multi-label and feature tasks, and configurations that are easy to misread."""

import itertools
import json
import re
import shutil

import cv2
import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle.static import InputSpec
from PIL import Image

import paddlemap
from paddlemap import PaddlemapError
from paddlemap.core.image_tasks.presets import PRESETS
from paddlemap.core.image_tasks.steps import Pad, Resize, compute_output_size
from paddlemap.core.readers.paddle.labels import read_label_file
from paddlemap.core.readers.paddle.toolkit_config import read_config
from paddlemap.imaging.agreement import compare_results
from paddlemap.imaging.configuration import load_task_config
from paddlemap.imaging.images import list_images, load_image
from paddlemap.imaging.preprocessing import create_probe_image, preprocess_image
from paddlemap.imaging.results import decode_outputs
from paddlemap.runtimes.loading import load_model
from paddlemap.tools.cli import main
from tests import image_models
from tests.api.test_images import run_on_images, write_identity_model
from tests.image_models import convolve
from tests.oracle import _save_static

TABLE_CONFIG = """\
Global: {model_name: SLANet_plus}
PreProcess:
  transform_ops:
  - DecodeImage: {channel_first: false, img_mode: BGR}
  - TableLabelEncode: {merge_no_span_structure: true}
  - TableBoxEncode: {in_box_format: xyxyxyxy}
  - ResizeTableImage: {max_len: 48}
  - NormalizeImage: {order: hwc, scale: 1./255.}
  - PaddingTableImage: {size: [48, 48]}
PostProcess: {name: TableLabelDecode, character_dict: [<tr>, </tr>, <td>, <td, ' colspan="2"']}
"""
FORMULA_CONFIG = """\
PostProcess:
  character_dict:
    fast_tokenizer_file:
      added_tokens: [{id: 0, content: <s>, special: true}, {id: 2, content: </s>, special: true}]
      model: {vocab: {<s>: 0, x: 1, </s>: 2, Ġ+: 3, ä\u00b8: 4, Ń: 5}}
  name: UniMERNetDecode
PreProcess:
  transform_ops:
  - UniMERNetImgDecode: {input_size: [40, 56]}
  - UniMERNetTestTransform: null
  - LatexImageFormat: null
"""
KEYPOINT_CONFIG = """\
arch: HRNet
Preprocess: [{type: TopDownEvalAffine, trainsize: [24, 32], use_udp: %s}, {type: NormalizeImage}, {type: Permute}]
label_list: [keypoint]
"""
RESIZE = "PreProcess: {transform_ops: [ResizeImage: {size: 32, return_numpy: false}, NormalizeImage: {}]}\n"


def predict_table(x):
    """The start, a row with an empty cell, the end, and a cell after the end."""
    offset = convolve(x).mean([1, 2, 3]).reshape([-1, 1, 1])
    logits = paddle.to_tensor(np.eye(7, dtype="float32")[[0, 1, 5, 2, 6, 5]] * 5)
    return F.sigmoid(offset + paddle.linspace(-2, 2, 48).reshape([6, 8])), F.softmax(logits * (1 + offset * offset))


def predict_formula(x):
    return paddle.to_tensor([0, 1, 3, 4, 5, 2, 1]) + (x.mean([1, 2, 3]) > 99).astype("int64").unsqueeze(1)


def predict_heatmaps(x):
    """Gaussians between the pixels, the last at the border."""
    centers = np.array([[4.3, 6.6], [7.5, 9.1], [0.2, 3.0]])[:, :, None, None]
    distances = ((np.mgrid[:16, :12][::-1] - centers) ** 2).sum(1).astype("float32")
    return paddle.to_tensor(np.exp(-distances / 8)) * F.sigmoid(convolve(x, 3).mean([2, 3], keepdim=True))


MODELS = {
    "table_structure": (predict_table, TABLE_CONFIG),
    "formula_recognition": (predict_formula, FORMULA_CONFIG),
    "unwarping": (lambda x: x.flip(3) * 1.1, "Global: {model_name: UVDoc}"),
    "keypoint_detection": (predict_heatmaps, KEYPOINT_CONFIG % "false"),
    "multilabel_classification": (
        lambda x: F.sigmoid(convolve(x, 4).mean([2, 3]) / 9 + paddle.to_tensor([-3.0, 2.0, 0.0, 3.0])),
        RESIZE + "PostProcess: {MultiLabelThreshOutput: {threshold: 0.7, label_list: [a, b, c, d]}}",
    ),
    "feature_extraction": (lambda x: convolve(x).mean([2, 3]), RESIZE + "PostProcess: {NormalizeFeatures: null}"),
}
SNIPPET_OUTPUTS = {
    "table_structure": r"<table><tr><td></td></tr></table>\n\[\[\[",
    "formula_recognition": r"x \+中\n",
    "unwarping": "$",
    "keypoint_detection": r"\[\(\[34\.\d+, 20\.\d+\], 0\.",
    "multilabel_classification": r"\[\('d', 0\.9\d+\), \('b', 0\.\d+\)\]",
    "feature_extraction": r"\[-?0\.",
}


def write_model(directory, function, config, channel_count=3):
    directory.mkdir(exist_ok=True)
    _save_static(function, [InputSpec([None, channel_count, None, None], name="x")], str(directory / "model"))
    (directory / "inference.yml").write_text(config, "utf-8")
    return directory


def read_text_config(directory, text):
    (directory / "inference.yml").write_text(text, "utf-8")
    return read_config(directory / "inference.yml").config


def run_snippet(path, image_path, capsys):
    shutil.copy(image_path, "image.jpg")
    exec(paddlemap.inspect(path).task.snippet, {})
    return capsys.readouterr().out


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return image_models.write_images(tmp_path_factory.mktemp("images"))


@pytest.mark.parametrize("task", MODELS)
def test_task_in_graph_agrees_with_numpy_and_snippet_prints_it(images, tmp_path, monkeypatch, capsys, task):
    monkeypatch.chdir(tmp_path)
    model = write_model(tmp_path / "model", *MODELS[task], 1 if task == "formula_recognition" else 3)
    paddlemap.export(model, "plain.onnx")
    paddlemap.export(model, "embedded.onnx", preprocess=True, postprocess=True)
    config = load_task_config("embedded.onnx")
    assert config.task == task
    for path, *outputs in zip(
        list_images(images), *(run_on_images(f, images) for f in ("plain.onnx", "embedded.onnx"))
    ):
        expected, actual = (decode_outputs(config, x, load_image(path).shape[:2]) for x in outputs)
        agreement = compare_results(config, expected, actual)
        assert agreement[:2] == (1, 1) and agreement.score_error < 0.01
        np.testing.assert_allclose(actual.points, expected.points, atol=1 if task == "unwarping" else 0.1)
    assert re.match(SNIPPET_OUTPUTS[task], run_snippet("embedded.onnx", images / "0.png", capsys))
    with pytest.raises(PaddlemapError, match="needs --preprocess"):
        paddlemap.export(model, postprocess=True)


@pytest.mark.parametrize(("model_name", "expected_corner"), [("SLANet", [100, 25]), ("SLANet_plus", [100, 100])])
def test_table_cells_are_scaled_as_the_model_name_says(tmp_path, model_name, expected_corner):
    config = read_text_config(tmp_path, TABLE_CONFIG.replace("SLANet_plus", model_name))
    assert config.labels == ("", "<tr>", "</tr>", "<td", ' colspan="2"', "<td></td>", "")
    outputs = [np.full((1, 3, 8), 0.5), np.eye(7)[None, [6, 5, 6]]]
    assert decode_outputs(config, outputs, (50, 200)).points.tolist() == [expected_corner] * 4


@pytest.mark.parametrize(
    ("config", "channel_count", "max_error"),
    [(KEYPOINT_CONFIG % "false", 3, 0.15), (KEYPOINT_CONFIG % "true", 3, 0.15), (FORMULA_CONFIG, 1, 0.8)],
    ids=["affine", "udp", "formula"],
)
def test_preprocessing_in_graph_matches_numpy(images, tmp_path, config, channel_count, max_error):
    model = write_identity_model(tmp_path, [-1, channel_count, -1, -1], config)
    paddlemap.export(model, tmp_path / "out.onnx", preprocess=True)
    run_model, config = load_model(tmp_path / "out.onnx"), load_task_config(tmp_path / "out.onnx")
    for image in [*map(load_image, list_images(images)), np.full((9, 9, 3), 200, np.uint8)]:
        for pixels, tolerance in ((image, max_error), (create_probe_image(config, image), 1e-5)):
            np.testing.assert_allclose(
                run_model({"image": pixels})[0], preprocess_image(config, pixels)[0], atol=tolerance
            )


def test_thumbnail_size_matches_pillow():
    for height, width in itertools.product([17, 37, 41, 97, 199], [19, 53, 59, 131]):  # primes have no ties
        image = Image.new("L", (width, height))
        image.thumbnail((56, 40))
        assert compute_output_size(Resize("thumbnail", (40, 56)), height, width) == image.size[::-1]


@pytest.mark.parametrize(
    ("model_name", "expected_size"),
    [
        ("", (256, 1024)),
        ("my_det", (256, 1024)),
        ("PP-OCRv5_mobile_det", (192, 960)),
        ("PP-OCRv4_mobile_seal_det", (800, 4000)),
    ],
)
def test_resize_long_follows_the_toolkit_that_reads_the_file(tmp_path, model_name, expected_size):
    text = (
        f"Global: {{model_name: {model_name}}}\nPreProcess: {{transform_ops: [DetResizeForTest: {{resize_long: 960}}]}}"
    )
    assert compute_output_size(read_text_config(tmp_path, text).steps[0], 200, 1000) == expected_size


@pytest.mark.parametrize(("header", "value"), [("", 114), ("Global: {model_name: YOLOX-S}\n", 127.5)])
def test_default_pad_value_follows_the_toolkit(tmp_path, header, value):
    steps = read_text_config(tmp_path, header + "Preprocess: [{type: Pad, size: 8}]").steps
    assert steps == (Pad(8, 8, 1, (value,) * 3),)


def test_stfpm_is_an_anomaly_detector_with_a_fixed_size(tmp_path):
    config = read_text_config(tmp_path, "Global: {model_name: STFPM}\n" + image_models.SEGMENTER_CONFIG)
    assert (config.task, config.steps[0]) == ("anomaly_detection", Resize("fixed", (24, 40)))
    assert decode_outputs(config, [np.float32([[[[0.005, 0.02]]]])]).label_ids.tolist() == [[0, 1]]


def test_bottom_up_keypoint_model_is_no_detector(tmp_path):
    assert "HigherHRNet" in read_text_config(tmp_path, "arch: HigherHRNet\nPreprocess: [{type: Permute}]").task_error


@pytest.mark.parametrize("name", ["ppocr-det", "ppocr-rec", "ppocr-cls"])
def test_ppocr_preset_puts_blue_in_the_first_channel(name):
    pixels, _ = preprocess_image(PRESETS[name], np.full((48, 320, 3), (0, 0, 255), np.uint8))
    assert (pixels[0, :, 0, 0] > 0).tolist() == [True, False, False]


def test_numbered_labels_are_read_by_number(tmp_path):
    (path := tmp_path / "labels.txt").write_text("1 cat\n02 big dog\n0 fox\n")
    assert read_label_file(path, False) == ["fox", "cat", "big dog"]
    path.write_text("5 km/h\n30 km/h\n")
    assert read_label_file(path, False) == ["5 km/h", "30 km/h"]
    path.write_text("0 fox\n2 dog\n2 cat\n")
    with pytest.raises(PaddlemapError, match="has no label 1"):
        read_label_file(path, False)


def test_crop_larger_than_image_is_an_error(tmp_path):
    config = "PreProcess: {transform_ops: [%s CropImage: {size: 24}]}"
    model = write_identity_model(tmp_path, [-1, 3, -1, -1], config % "ResizeImage: {resize_short: 20},")
    with pytest.raises(PaddlemapError, match="makes every image smaller"):
        paddlemap.export(model, preprocess=True)
    paddlemap.export(
        write_identity_model(tmp_path, [-1, 3, -1, -1], config % ""), tmp_path / "out.onnx", preprocess=True
    )
    run_model, image = (
        load_model(tmp_path / "out.onnx"),
        np.random.default_rng(0).integers(0, 256, (27, 30, 3), np.uint8),
    )
    np.testing.assert_array_equal(run_model({"image": image})[0][0], image[1:25, 3:27].transpose(2, 0, 1))
    for small_image in (image[:23], image[:, :3]):
        with pytest.raises(PaddlemapError, match="must be at least 24x24"):
            run_model({"image": small_image})


def test_seal_detector_refuses_postprocess_and_prints_polygons(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = image_models.TEXT_DETECTOR_CONFIG.replace("unclip_ratio: 1.5", "unclip_ratio: 0.5, box_type: poly")
    model = write_model(tmp_path / "model", image_models.MODELS["text_detection"][0], config)
    with pytest.raises(PaddlemapError, match="box_type: poly"):
        paddlemap.export(model, preprocess=True, postprocess=True)
    paddlemap.export(model, "out.onnx", preprocess=True)
    cv2.imwrite("arc.png", cv2.ellipse(np.zeros((96, 96, 3), np.uint8), (48, 48), (36, 36), 0, 180, 360, (255,) * 3, 8))
    polygon = np.float32(json.loads(run_snippet("out.onnx", "arc.png", capsys)))
    assert cv2.pointPolygonTest(polygon, (48, 7), False) > 0 > cv2.pointPolygonTest(polygon, (48, 40), False)


def test_layout_snippet_prints_four_coordinates_in_reading_order(images, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = [[0, 1, 1, 2, 3, 4, 9, 0], [1, 1, 5, 6, 7, 8, 2, 0]]
    model = write_model(
        tmp_path / "model",
        lambda x: paddle.to_tensor(rows, "float32") + (x.mean() > 99).astype("float32"),
        image_models.DETECTOR_CONFIG,
    )
    paddlemap.export(model, "out.onnx", preprocess=True)
    expected = [("<b>cat</b>", 1.0, [5.0, 6.0, 7.0, 8.0]), ("person", 1.0, [1.0, 2.0, 3.0, 4.0])]
    assert run_snippet("out.onnx", images / "0.png", capsys) == f"{expected}\n"
    assert main(["inspect", "out.onnx", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["task"]["labels"] == ["person", "<b>cat</b>"]


@pytest.mark.parametrize(("target", "module"), [("opencv", "cv2"), ("openvino", "openvino")])
def test_snippet_runs_on_the_target_of_the_file(images, tmp_path, monkeypatch, capsys, target, module):
    pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    model, labels = image_models.write_model("classification", tmp_path), []
    for name in ("onnx", target):
        paddlemap.export(model, "out.onnx", preprocess=True, postprocess=True, target=name)
        labels.append(re.findall("'(.*?)'", run_snippet("out.onnx", images / "0.png", capsys)))
    assert len(labels[0]) == 5 and labels[0] == labels[1]
    assert "onnxruntime" not in paddlemap.inspect("out.onnx").task.snippet
