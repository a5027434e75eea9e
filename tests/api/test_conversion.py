import inspect

import numpy as np
import onnx
import pytest

import paddlemap
from paddlemap import PaddlemapError
from paddlemap.api.options import ExportOptions, OptimizeOptions
from paddlemap.core.onnx_format.provenance import Provenance, record_edits
from tests.oracle import assert_close, paddle, random_floats, run_onnx
from tests.programs import write_bias_model

SPEC = [paddle.static.InputSpec([None, 4], "float32", "x")]


class Network(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear, self.frozen, self.dropout = paddle.nn.Linear(4, 4), paddle.nn.BatchNorm1D(4), paddle.nn.Dropout()

    def forward(self, x):
        return self.dropout(self.frozen(self.linear(x)))


def snapshot_state(layer):
    state_dicts = [dict(vars(sublayer)) for sublayer in layer.sublayers(include_self=True)]
    return state_dicts, paddle.in_dynamic_mode(), paddle.is_grad_enabled(), paddle.get_rng_state()[0].current_seed()


def test_export_layer_uses_eval_mode_and_restores_state():
    layer, x = Network(), random_floats(3, 4)
    layer.frozen.eval()
    state_before = snapshot_state(layer)
    model = paddlemap.export(layer, input_spec=SPEC)
    assert snapshot_state(layer) == state_before
    layer(paddle.to_tensor(x)).sum().backward()
    assert np.any(layer.linear.weight.grad.numpy())
    layer.eval()
    assert_close(run_onnx(model, {"x": x}), [layer(paddle.to_tensor(x)).numpy()])


def test_export_error_names_layer_instead_of_temporary_file():
    class Factors(paddle.nn.Layer):
        def forward(self, x):
            return paddle.linalg.svd(x)

    with pytest.raises(PaddlemapError, match=r"^Factors cannot be converted"):
        paddlemap.export(Factors(), input_spec=SPEC)


@pytest.mark.parametrize("spec", [None, SPEC * 2])
def test_export_restores_layer_state_when_saving_fails(spec):
    layer = Network()
    state_before = snapshot_state(layer)
    with pytest.raises(PaddlemapError, match="input_spec"):
        paddlemap.export(layer, input_spec=spec)
    assert snapshot_state(layer) == state_before


@pytest.mark.parametrize(
    "keywords",
    [
        {"model": 3}, {"model": None}, {"path": 3}, {"path": ""}, {"opset": "13"}, {"opset": 13.0}, {"min_opset": True},
        {"target": 1}, {"fp16": "False"}, {"inputs": [1]}, {"rename": ["a"]}, {"rename": {"x": 1}}, {"plugins": 1},
        {"input_shape": [1, 3]}, {"input_shape": {"x": 3}}, {"op_info": [1]}, {"progress": 1}, {"input_spec": SPEC},
        {"data": "d.npz"}, {"verify": True, "tolerance": -1},
    ],
    ids=str,
)  # fmt: skip
def test_export_error_names_invalid_keyword(keywords, tmp_path):
    with pytest.raises(PaddlemapError, match=f"`{list(keywords)[-1]}`"):
        paddlemap.export(**{"model": write_bias_model(tmp_path / "m"), **keywords})


@pytest.mark.parametrize(("function", "keywords"), [("export", ExportOptions), ("optimize", OptimizeOptions)])
def test_signature_lists_every_option(function, keywords):
    parameters = inspect.signature(getattr(paddlemap, function)).parameters
    assert {"model", "path", *keywords.get_declarations()} == set(parameters)


def test_export_writes_metadata_only_for_edits(tmp_path):
    model = write_bias_model(tmp_path / "m")
    assert not onnx.load_from_string(paddlemap.export(model)).metadata_props
    entries = onnx.load_from_string(paddlemap.export(model, rename={"x": "y"})).metadata_props
    assert {entry.key: entry.value for entry in entries} == {
        "paddlemap.renamed": '{"y": "x"}',
        "paddlemap.options": '{"rename": {"x": "y"}}',
    }


def test_provenance_composes_successive_renames():
    metadata = record_edits(record_edits({}, {"a": "b", "c": "d"}, "int32"), {"b": "d", "d": "e"}, "int64")
    assert Provenance.read(metadata) == Provenance({"d": "a", "e": "c"}, "int32", has_static_nms=False)
