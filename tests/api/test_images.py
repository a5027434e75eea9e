"""`preprocess`, `postprocess`, the task metadata, and verification on images."""

import itertools
import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest

import paddlemap
from paddlemap import PaddlemapError
from paddlemap.api.options import VerifyOptions
from paddlemap.core.errors import InvalidOptionError
from paddlemap.core.readers.paddle.toolkit_config import read_config
from paddlemap.imaging.agreement import measure_agreement
from paddlemap.imaging.configuration import load_task_config
from paddlemap.imaging.images import list_images
from paddlemap.imaging.preprocessing import create_feed_loader, preprocess_image
from paddlemap.imaging.results import decode_outputs
from paddlemap.runtimes.loading import load_model
from paddlemap.tools.cli import main
from paddlemap.verification import image_verification
from paddlemap.verification.divergence import NO_DIVERGENCE_NOTE
from paddlemap.verification.image_comparison import Probe
from paddlemap.verification.image_summary import ImageVerification
from paddlemap.verification.ocr_reference import order_corners
from paddlemap.verification.verifier import Verification
from tests import image_models
from tests.programs import make_pir_data, make_pir_fetch, make_pir_op, make_pir_type, write_pir

POSTPROCESSED_TASKS = ["classification", "text_recognition", "segmentation"]
WRONG_MAPPER = """
from paddlemap import Mapper, register

@register("silu", replace=True)
class Silu(Mapper):
    def opset7(self, g, x):
        return -x
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {task: image_models.write_model(task, tmp_path_factory.mktemp(task)) for task in image_models.MODELS}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return image_models.write_images(tmp_path_factory.mktemp("images"))


def run_on_images(path, images):
    load_feed, run_model = create_feed_loader(path, load_task_config(path)), load_model(path, thread_count=1)
    return [run_model(load_feed(image)) for image in list_images(images)]


def read_metadata(model):
    return {entry.key: entry.value for entry in onnx.load_from_string(model).metadata_props}


def write_identity_model(directory, shape, config):
    ops = [make_pir_data(1, "x", shape), make_pir_op("assign", [1], {2: make_pir_type(shape)})]
    write_pir(directory / "model", [*ops, make_pir_fetch(2, 3, shape)])
    (directory / "inference.yml").write_text(config, "utf-8")
    return directory


@pytest.mark.parametrize("task", image_models.MODELS)
@pytest.mark.parametrize("opset", [11, 18])
def test_self_contained_file_agrees_with_plain_export(models, images, tmp_path, task, opset):
    plain, embedded = tmp_path / "plain.onnx", tmp_path / "embedded.onnx"
    paddlemap.export(models[task], plain)
    summary = paddlemap.export(
        models[task], embedded, opset=opset, preprocess=True, postprocess=task in POSTPROCESSED_TASKS
    )
    assert summary.inputs == [("image", "uint8", ["height", "width", 3])]
    for expected, actual in zip(run_on_images(plain, images), run_on_images(embedded, images), strict=True):
        agreement = measure_agreement(load_task_config(plain), expected, actual)
        assert agreement.total_count and agreement.ratio > 0.98 and agreement.score_error < 0.01


def test_normalization_and_channel_order_fold_into_convolution(models):
    nodes = onnx.load_from_string(paddlemap.export(models["text_recognition"], preprocess=True)).graph.node
    producers, ops = {name: node for node in nodes for name in node.output}, []
    node = next(node for node in nodes if node.op_type == "Conv")
    while (node := producers[node.input[0]]).op_type != "Resize":
        ops.append(node.op_type)
    assert ops == ["Add", "Pad", "Floor", "Add"]  # the mean stays, since the convolution is padded


@pytest.mark.parametrize(
    ("steps", "max_error"),
    [
        ("PreProcess: {transform_ops: [ResizeImage: {resize_short: 40}, CropImage: {size: [30, 20]}]}", 1),
        ("PreProcess: {transform_ops: [ResizeImage: {size: [50, 30], backend: pil, interpolation: bilinear}]}", 1),
        ("PreProcess: {transform_ops: [DecodeImage: {img_mode: BGR}, DetResizeForTest: {limit_side_len: 64}]}", 1),
        ("Preprocess: [{type: Resize, target_size: [32, 64], keep_ratio: false, interp: 0}]", 0),
        ("Preprocess: [{type: Resize, target_size: 64, interp: 2}, {type: Pad, size: 64, fill_value: [1, 2, 3]}]", 1),
        ("Deploy: {transforms: [{type: ResizeByLong, long_size: 50}]}", 0.02),
    ],
)
def test_resize_in_graph_is_within_one_level_of_toolkit(tmp_path, steps, max_error):
    model = write_identity_model(tmp_path, [-1, 3, -1, -1], steps)
    paddlemap.export(model, tmp_path / "out.onnx", preprocess=True)
    run_model, generator = load_model(tmp_path / "out.onnx"), np.random.default_rng(0)
    for size in [(37, 91), (203, 77), (64, 64), (41, 43)]:
        image = generator.integers(0, 256, (*size, 3), np.uint8)
        expected, _ = preprocess_image(read_config(model / "inference.yml").config, image)
        np.testing.assert_allclose(run_model({"image": image})[0], expected, atol=max_error, rtol=0)


def test_ctc_decoding_removes_blanks_and_repeats_in_batch(tmp_path):
    model = write_identity_model(tmp_path, [-1, -1, 7], image_models.RECOGNIZER_CONFIG)
    paddlemap.export(model, tmp_path / "out.onnx", postprocess=True)
    probabilities = np.eye(7, dtype="float32")[[[1, 1, 0, 1, 6, 6], [0] * 6]] * np.float32([[9, 8, 7, 6, 5, 4]]).T
    label_ids, scores = load_model(tmp_path / "out.onnx")({"x": probabilities})
    assert label_ids.tolist() == [[1, 1, 6, 0, 0, 0], [0] * 6]
    assert scores.tolist() == [[9, 6, 5, 0, 0, 0], [0] * 6]


@pytest.mark.parametrize("runtime", ["onnxruntime", "opencv"])
def test_line_without_text_gives_empty_outputs(models, tmp_path, runtime):
    paddlemap.export(models["text_recognition"], tmp_path / "out.onnx", preprocess=True, postprocess=True)
    run_model = load_model(tmp_path / "out.onnx", runtime)
    colors = itertools.product((0, 255), repeat=3)
    lengths = [[len(x) for x in run_model({"image": np.full((16, 64, 3), color, np.uint8)})] for color in colors]
    assert [0, 0] in lengths and all(id_count == score_count for id_count, score_count in lengths)


def test_plain_export_records_task_without_image_library(models):
    code = "import paddlemap, sys; sys.modules['cv2'] = None; sys.stdout.buffer.write(paddlemap.export(sys.argv[1]))"
    metadata = read_metadata(subprocess.check_output([sys.executable, "-c", code, models["text_recognition"]]))
    assert metadata["paddlemap.task"] == "text_recognition"
    assert json.loads(metadata["paddlemap.labels"]) == ["", "a", "b", "c", "中", "0", " "]
    assert json.loads(metadata["paddlemap.preprocessing"])["channel_order"] == "BGR"
    assert metadata["character"] == "a\nb\nc\n中\n0"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("Preprocess: [{type: WarpAffine}]", "unsupported preprocessing step WarpAffine"),
        ("Preprocess: [{type: Resize, target_size: 8, flip: 1}]", "Resize: unsupported parameter flip"),
        ("Preprocess: [{type: NormalizeImage, std: 0}]", "invalid preprocessing step NormalizeImage"),
        ("Preprocess: [{type: Resize, target_size: [[1], {}]}]", "expected a number"),
        ("Preprocess: [{type: Resize, target_size: 99999}]", "from 1 to 16384"),
        ("Preprocess: [", "not valid YAML"),
        ("", "no list of steps"),
    ],
)
def test_invalid_step_blocks_only_preprocessing(tmp_path, config, message):
    model = write_identity_model(tmp_path, [-1, 3, -1, -1], config)
    assert "paddlemap.preprocessing" not in read_metadata(paddlemap.export(model))
    with pytest.raises(PaddlemapError, match=message):
        paddlemap.export(model, preprocess=True)


def test_static_input_shape_determines_resize(models, images, tmp_path):
    options = {"input_shape": {"x": [1, 3, 16, 32]}, "rename": {"x": "pixels"}}
    paddlemap.export(models["text_recognition"], tmp_path / "out.onnx", **options)
    assert {outputs[0].shape for outputs in run_on_images(tmp_path / "out.onnx", images)} == {(1, 8, 7)}


@pytest.mark.parametrize("task", ["classification", "text_recognition"])
def test_export_rejects_label_count_mismatch(models, tmp_path, task):
    (tmp_path / "labels.txt").write_text("a\nb\n")
    with pytest.raises(PaddlemapError, match=r"labels.txt has 2 .* has 7"):
        paddlemap.export(models[task], labels=tmp_path / "labels.txt")


@pytest.mark.parametrize("task", image_models.MODELS)
def test_inspect_snippet_prints_result(models, images, tmp_path, monkeypatch, capsys, task):
    monkeypatch.chdir(tmp_path)
    shutil.copy(images / "0.png", "image.jpg")
    path = 'it\'s "a".onnx' if sys.platform != "win32" else "it's.onnx"
    paddlemap.export(models[task], path, preprocess=True, postprocess=task in POSTPROCESSED_TASKS)
    exec(paddlemap.inspect(path).task.snippet, {})
    output, config = capsys.readouterr().out, load_task_config(path)
    result = decode_outputs(config, run_on_images(path, images)[0])
    if task == "text_detection":
        assert str(order_corners(result.corners[-1].round().clip(0, (95, 63))).tolist()) in output
    elif task == "segmentation":
        assert output.startswith("(64, 96)")
    else:
        assert (
            "".join(config.labels[i] for i in result.label_ids[: None if task == "text_recognition" else 1]) in output
        )


def test_export_verifies_images_and_names_unreadable_ones(models, images, tmp_path, capsys):
    directory, report = shutil.copytree(images, tmp_path / "images"), tmp_path / "report.html"
    (directory / "0.png").rename(directory / "a&b.PNG")
    (directory / "broken.jpg").write_text("not an image")
    arguments = ["--preprocess", "--verify", "--images", str(directory), "--report", str(report), "--json"]
    assert main(["export", str(models["detection"]), "-o", str(tmp_path / "out.onnx"), *arguments]) == 0
    summary = json.loads(capsys.readouterr().out)["verification"]["images"]
    assert (summary["matched_count"], summary["total_count"], summary["image_count"]) == (4, 4, 4)
    assert len(summary["unreadable"]) == 1 and "broken.jpg" in summary["unreadable"][0]
    page = report.read_text("utf-8")
    assert "a&amp;b.PNG" in page and "&lt;b&gt;cat" in page and "<b>" not in page and "broken.jpg" in page


def test_verify_on_images_finds_wrong_mapper(models, images, tmp_path):
    (tmp_path / "wrong.py").write_text(WRONG_MAPPER)
    paddlemap.export(models["classification"], tmp_path / "out.onnx", plugins=[tmp_path / "wrong.py"], optimize=False)
    result = paddlemap.verify(models["classification"], tmp_path / "out.onnx", images=images, runtime="opencv")
    assert not result and result.images.agreement < 0.5 and result.images.worst[0].agreement == 0
    assert result.divergence.op == "silu" and result.status_message.startswith(f"OpenCV {cv2.__version__} differs")


@pytest.mark.parametrize(
    ("note", "min_agreement", "expected"), [(NO_DIVERGENCE_NOTE, None, True), ("", None, False), ("", 0.9, True)]
)
def test_tensor_mismatch_fails_unless_rounding_or_min_agreement(
    models, tmp_path, monkeypatch, note, min_agreement, expected
):
    summary = ImageVerification("classification", "top-1", "", 1.0, 0.99, 1, 1, 0.0, 1, [], [])
    monkeypatch.setattr(
        image_verification, "compare_on_images", lambda *_: (summary, [Probe("a.png", {"x": 0}, None, 0)], [])
    )
    mismatch = Verification(False, "", "", 1e-3, [], [], None, [note])
    paddlemap.export(models["classification"], tmp_path / "out.onnx")
    options = VerifyOptions(images=tmp_path, min_agreement=min_agreement)
    result = image_verification.verify_on_images(None, tmp_path / "out.onnx", options, lambda _: mismatch, ("", ""))
    assert result.passed == expected


@pytest.mark.parametrize(
    "options",
    [
        {"images": "."},
        {"runtime": "opencv"},
        {"verify": True, "runtime": "rknn"},
        {"verify": True, "preprocess": True},
        {"verify": True, "images": ".", "min_agreement": 99},
        {"verify": True, "images": ".", "report": "model.json"},
        {"config": "ppocr"},
        {"preprocess": True, "opset": 10},
    ],
)
def test_export_rejects_invalid_image_options(models, options):
    with pytest.raises(InvalidOptionError):
        paddlemap.export(models["classification"], **options)
