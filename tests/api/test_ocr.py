"""`export_ocr`, and `verify` and `inspect` on its file."""

import platform
import shutil

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest

import paddlemap
from paddlemap import PaddlemapError
from paddlemap.runtimes.loading import load_model
from paddlemap.tools.cli import main
from paddlemap.verification.ocr_reference import Page
from paddlemap.verification.ocr_verification import compare_pages
from tests import image_models, ocr_models
from tests.ocr_models import draw_line, draw_page


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return ocr_models.write_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def ocr_path(models, tmp_path_factory):
    return paddlemap.export_ocr(**models, path=tmp_path_factory.mktemp("export") / "ocr.onnx").path


def read_page(path, image):
    boxes, scores, text = load_model(path, thread_count=1)({"image": image})
    return Page(boxes, scores, text.tobytes().decode().splitlines())


@pytest.mark.parametrize("degrees", [0, 7, -7])
def test_page_is_read_in_reading_order(ocr_path, degrees):
    image, lines = draw_page(degrees)
    page = read_page(ocr_path, image)
    assert page.lines == lines and page.boxes.shape == (5, 4, 2) and (page.scores > 0.8).all()


def test_box_is_clockwise_from_top_left_in_image_pixels(models, tmp_path):
    paddlemap.export_ocr(**models, path=tmp_path / "ocr.onnx", detector_side=256, unclip_ratio=0.01)
    image = np.full((200, 512, 3), 255, np.uint8)
    draw_line(image, "a中😀", 100, 50)
    expected = [[(100, 50), (171, 50), (171, 65), (100, 65)]]
    np.testing.assert_allclose(read_page(tmp_path / "ocr.onnx", image).boxes, expected, atol=2)


@pytest.mark.parametrize(("size", "color"), [((64, 64), 255), ((1, 1), 255), ((3, 900), 0), ((50, 300), 0)])
def test_page_without_text_gives_empty_outputs(ocr_path, size, color):
    outputs = load_model(ocr_path)({"image": np.full((*size, 3), color, np.uint8)})
    assert [output.shape for output in outputs] == [(0, 4, 2), (0,), (0,)]


def test_flipped_line_is_reversed_without_classifier(models):
    image, lines = draw_page()
    session = onnxruntime.InferenceSession(paddlemap.export_ocr(**models | {"classifier": None}))
    assert session.run(None, {"image": image})[2].tobytes().decode().split() == [*lines[:2], "😀😀中a", *lines[3:]]


@pytest.mark.parametrize("flip_logit", [0, 9])
def test_recognizer_corrects_uncertain_or_wrong_classifier(models, tmp_path, flip_logit):
    """This recognizer reads only the upper half of a crop, so it sees the underline of a flipped line."""
    ocr_models.write_model(lambda x: ocr_models.classify_constantly(x, flip_logit), tmp_path / "classifier")
    ocr_models.write_model(lambda x: ocr_models.recognize_blocks(x, slice(16, 19)), tmp_path / "recognizer")
    paddlemap.export_ocr(**models | {x: tmp_path / x for x in ("classifier", "recognizer")}, path=tmp_path / "ocr.onnx")
    image, lines = draw_page()
    assert read_page(tmp_path / "ocr.onnx", image).lines == lines


def test_width_buckets_keep_text_and_order_over_several_batches(models, ocr_path, tmp_path):
    image, generator = np.full((900, 900, 3), 255, np.uint8), np.random.default_rng(0)
    lines = ["".join(generator.choice([*ocr_models.COLORS], generator.integers(2, 15))) for _ in range(36)]
    for index, line in enumerate(lines):
        draw_line(image, line, 30 + index % 2 * 440, 20 + index // 2 * 48, index % 3 // 2 * 2)
    paddlemap.export_ocr(**models, path=tmp_path / "ocr.onnx", width_buckets="320,96")
    assert read_page(tmp_path / "ocr.onnx", image).lines == read_page(ocr_path, image).lines == lines


def test_right_to_left_dictionary_reverses_lines_and_rows(models, tmp_path):
    (tmp_path / "labels.txt").write_text("ب\nت\n7", "utf-8")
    paddlemap.export_ocr(**models | {"labels": tmp_path / "labels.txt"}, path=tmp_path / "ocr.onnx")
    assert read_page(tmp_path / "ocr.onnx", draw_page()[0]).lines[:3] == ["بت7", "تبب", "77تب"]


@pytest.mark.parametrize("threshold", ["text_threshold", "box_threshold", "pixel_threshold"])
def test_threshold_of_one_drops_all_lines(models, tmp_path, threshold):
    ocr_models.write_model(lambda x: ocr_models.recognize_blocks(x) * 0.99, tmp_path / "recognizer")
    paddlemap.export_ocr(**models | {"recognizer": tmp_path / "recognizer", threshold: 1}, path=tmp_path / "ocr.onnx")
    assert read_page(tmp_path / "ocr.onnx", draw_page(7)[0]).lines == []


def test_configuration_files_replace_presets(models, tmp_path):
    copies = {role: shutil.copytree(models[role], tmp_path / role) for role in ("detector", "classifier")}
    (copies["detector"] / "inference.yml").write_text(image_models.TEXT_DETECTOR_CONFIG.replace("96}", "512}"))
    (copies["classifier"] / "inference.yml").write_text(
        "PreProcess: {transform_ops: [ResizeImage: {size: [160, 48]}, NormalizeImage: {}]}\n"
        "PostProcess: {Topk: {label_list: [0_degree, 180_degree]}}"
    )
    paddlemap.export_ocr(**models | copies, path=tmp_path / "ocr.onnx")
    image, lines = draw_page()
    assert read_page(tmp_path / "ocr.onnx", image).lines == lines


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("DetLabelEncode: null", "CropImage: {size: 32}", "mapped back"), ("thresh: 0.3", "box_type: poly", "straight")],
)
def test_detector_that_crops_or_finds_polygons_is_refused(models, tmp_path, old, new, message):
    detector = shutil.copytree(models["detector"], tmp_path / "detector")
    (detector / "inference.yml").write_text(image_models.TEXT_DETECTOR_CONFIG.replace(old, new))
    with pytest.raises(PaddlemapError, match=message):
        paddlemap.export_ocr(**models | {"detector": detector})


def test_static_line_models_get_padded_crops(models, tmp_path):
    ocr_models.write_model(ocr_models.recognize_blocks, tmp_path / "recognizer", [1, 3, 48, 480])
    ocr_models.write_model(ocr_models.classify_orientation, tmp_path / "classifier", [1, 3, 48, 192])
    static_models = models | {role: tmp_path / role for role in ("recognizer", "classifier")}
    paddlemap.export_ocr(**static_models, path=tmp_path / "ocr.onnx")
    image, lines = draw_page()
    assert read_page(tmp_path / "ocr.onnx", image).lines == lines
    with pytest.raises(PaddlemapError, match="static width 480"):
        paddlemap.export_ocr(**static_models, width_buckets=[320])


def test_file_has_only_standard_operators_and_printed_program_runs(ocr_path, tmp_path, monkeypatch, capsys):
    assert [entry.domain for entry in onnx.load(ocr_path).opset_import] == [""]
    image, lines = draw_page()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "image.jpg").write_bytes(cv2.imencode(".png", image[..., ::-1])[1])
    task = paddlemap.inspect(ocr_path).task
    exec(task.snippet)
    assert capsys.readouterr().out.split() == lines and task.labels == ["", *ocr_models.COLORS]


def test_invalid_models_and_options_are_refused(models, ocr_path, tmp_path):
    (tmp_path / "short.txt").write_text("a")
    cases = {
        "is no detector": {"detector": models["recognizer"], "recognizer": models["detector"]},
        "is no classifier": {"classifier": models["recognizer"]},
        "no dictionary": {"labels": None},
        "has 1 entries": {"labels": tmp_path / "short.txt"},
        "width_buckets": {"width_buckets": "320,wide"},
        "detector_side": {"detector_side": 5000},
        "needs `?images": {"verify": True},
    }
    for message, changes in cases.items():
        with pytest.raises(PaddlemapError, match=message):
            paddlemap.export_ocr(**models | changes)
    with pytest.raises(PaddlemapError):
        paddlemap.export_ocr(**models, path=models["labels"])
    assert models["labels"].read_text("utf-8").split() == [*ocr_models.COLORS]
    with pytest.raises(PaddlemapError, match="--recognizer MODEL --classifier MODEL --images DIR"):
        paddlemap.verify(models["detector"], ocr_path)


def test_verification_passes_with_report_and_fails_for_other_text(models, tmp_path):
    for degrees in (0, 5):
        cv2.imwrite(str(tmp_path / f"{degrees}.png"), draw_page(degrees)[0][..., ::-1])
    (tmp_path / "damaged.png").write_text("text")
    path, report = tmp_path / "ocr.onnx", tmp_path / "report.html"
    flags = ["--classifier", models["classifier"], "--images", tmp_path, "--report", report]
    arguments = ["export-ocr", models["detector"], models["recognizer"], "--labels", models["labels"], "-o", path]
    assert main([*map(str, [*arguments, "--verify", "--min-agreement", 1, *flags])]) == 0
    assert report.read_text("utf-8").count(">aa中</li>") == 4 and "damaged.png" in report.read_text("utf-8")

    model = onnx.load(path)
    (table,) = (tensor for tensor in model.graph.initializer if tensor.data_type == tensor.UINT8 and all(tensor.dims))
    table.raw_data = table.raw_data.replace(b"a", b"b")
    onnx.save(model, path)
    arguments = ["verify", models["detector"], path, "--recognizer", models["recognizer"]]
    assert main([*map(str, [*arguments, *flags])]) == 1
    assert 'class="fail">bb中</li>' in report.read_text("utf-8")


def test_page_comparison_counts_order_boxes_and_characters():
    boxes = np.float32([[(0, 0), (90, 0), (90, 9), (0, 9)]]) + np.float32([0, 20, 40])[:, None, None]
    expected = Page(boxes, np.ones(3), ["abcd", "efgh", "ijkl"])
    assert compare_pages(expected, expected)[:2] == (12, 12)
    assert compare_pages(expected, expected._replace(lines=["abd", "efgh", "ijkl"]))[:2] == (11, 12)
    assert compare_pages(expected, Page(boxes[[1, 0, 2]], np.ones(3), ["efgh", "abcd", "ijkl"]))[:2] == (8, 16)
    assert compare_pages(expected, expected._replace(boxes=boxes + 5)).ratio == 0
    assert compare_pages(expected, expected._replace(lines=["abcd"])).ratio == 0


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the blocked layout depends on the processor")
@pytest.mark.parametrize("is_optimized_again", [False, True])
def test_convolutions_in_loops_get_blocked_layout(models, tmp_path, is_optimized_again):
    def recognize(x):
        return ocr_models.recognize_blocks(image_models.convolve(x, 16)[:, :3])

    ocr_models.write_model(recognize, tmp_path / "recognizer")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    path = paddlemap.export_ocr(**models | {"recognizer": tmp_path / "recognizer"}, path=tmp_path / "ocr.onnx").path
    onnxruntime.InferenceSession(paddlemap.optimize(path) if is_optimized_again else path, options)
    assert b"ReorderOutput" in (tmp_path / "optimized.onnx").read_bytes()
