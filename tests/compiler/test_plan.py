"""One list holds every transformation, and recorded choices apply to the layers that they name."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import paddlemap
from paddlemap import PaddlemapError
from paddlemap.api.options import ExportOptions
from paddlemap.compiler.plan import create_plan
from paddlemap.core.errors import InvalidOptionError
from paddlemap.core.onnx_format.graph_protos import get_metadata

CLASSIFIER = str(Path(__file__).parents[2] / "examples" / "classifier")
TWO_LAYERS = """<ir_version: 8, opset_import: ["": 17]>
g (float[2, 4] x) => (float[2, 4] y) {{
{prefix} [first] h = MatMul({input}, a)\n r = Relu(h)\n [second] y = MatMul(r, b) }}"""


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_two_layers(has_prefix=False):
    text = TWO_LAYERS.format(prefix="t = Tanh(x)\n" * has_prefix, input="t" if has_prefix else "x")
    model, weights = onnx.parser.parse_model(text), np.random.default_rng(0).random((2, 4, 4), "float32")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights, "ab"))
    onnx.save(model, "in.onnx")
    return "in.onnx"


def list_float16_weights(model):
    initializers = onnx.load_from_string(model).graph.initializer
    return [tensor.name for tensor in initializers if tensor.data_type == onnx.TensorProto.FLOAT16]


def test_plan_and_options_are_immutable():
    plan = create_plan(ExportOptions(fp16=True))
    with pytest.raises(AttributeError):
        plan.options.fp16 = False
    assert "convert_to_float16" in plan.list_passes().keys() - plan.replace_options(fp16=False).list_passes().keys()


def test_every_listed_pass_can_be_disabled():
    options = {"preprocess": True, "postprocess": True, "static_nms": True, "rename": {"a": "b"}, "fp16": True}
    names = [*paddlemap.export(list_passes=True, **options)]
    assert names[:4] == ["pad_proposals", "embed_preprocessing", "embed_postprocessing", "rename_tensors"]
    assert paddlemap.export(list_passes=True, disable_pass=names, **options) == {}
    assert "quantize_to_int8" in paddlemap.quantize(list_passes=True)


def test_disabled_rename_is_not_recorded_and_dumps_cover_it():
    model = onnx.load_from_string(paddlemap.export(CLASSIFIER, rename={"images": "x"}, disable_pass="rename_tensors"))
    assert model.graph.input[0].name == "images" and "paddlemap.renamed" not in get_metadata(model)
    paddlemap.export(CLASSIFIER, rename={"images": "x"}, dump_passes="dumps")
    assert onnx.load("dumps/01-rename_tensors.onnx").graph.input[0].name == "x"


@pytest.mark.parametrize("has_prefix", [False, True])
@pytest.mark.parametrize("key", ["tensor h", "node 0, MatMul in first"], ids=["by name", "version 1"])
def test_float32_layer_stays_when_its_index_moves(key, has_prefix):
    model = onnx.load(save_two_layers())
    model.metadata_props.add(key="paddlemap.tuning", value=json.dumps({f"convert_to_float16: {key}": False}))
    onnx.save(model, "tuned.onnx")
    assert list_float16_weights(paddlemap.optimize(save_two_layers(has_prefix), fp16=True)) == ["a", "b"]
    assert list_float16_weights(paddlemap.optimize("in.onnx", fp16=True, tune_from="tuned.onnx")) == ["b"]


@pytest.mark.parametrize(
    ("key", "fp16"),
    [
        ("convert_to_float16: tensor z", True),
        ("convert_to_float16: node 0, Conv in first", True),
        ("convert_to_float16: tensor h", False),
    ],
)
def test_unused_choice_is_refused(key, fp16):
    with pytest.raises(PaddlemapError, match="1 of the 1 choices of --tune-from match no layer"):
        paddlemap.optimize(save_two_layers(), fp16=fp16, tune_from={key: False})


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"config": "imagenet"}, InvalidOptionError, r"`config` \(--config\) needs `images`"),
        ({"config": "missing.yml", "fp16": True, "images": "."}, InvalidOptionError, "is no file and no preset"),
        ({"op_info": "missing.ini"}, PaddlemapError, "missing.ini does not exist. Check `op_info`"),
        ({"tune": True, "optimize": False}, InvalidOptionError, r"cannot be combined with optimize=False"),
    ],
)
def test_optimize_refuses_options_before_reading_the_model(options, error_type, message):
    with pytest.raises(error_type, match=message):
        paddlemap.optimize("absent.onnx", **options)


def test_output_does_not_replace_an_input_option():
    Path("labels.txt").write_text("")
    with pytest.raises(PaddlemapError, match=r"it is the input labels\.txt"):
        paddlemap.export(CLASSIFIER, "labels.txt", config="imagenet", labels="labels.txt")
