"""Exports that involve other files: existing outputs, weights that change, data files and dictionaries."""

import json
import os

import numpy as np
import onnx
import pytest

import paddlemap
from paddlemap import PaddlemapError
from paddlemap.tools.cli import main
from tests import programs
from tests.old_output import OLD_MODEL
from tests.programs import (
    make_pir_data,
    make_pir_fetch,
    make_pir_op,
    make_pir_parameter,
    make_pir_type,
    write_bias_model,
    write_pir,
)


def write_linear_model(prefix, class_count, value=1.0):
    weight, shape = np.full((64, class_count), value, "float32"), [1, 2, class_count]
    ops = [
        make_pir_parameter(1, "w", weight),
        make_pir_data(2, "x", [1, 2, 64]),
        make_pir_op("relu", [2], {3: make_pir_type([1, 2, 64])}),
    ]
    ops += [
        make_pir_op("matmul", [3, 1], {4: make_pir_type(shape)}, transpose_x=False, transpose_y=False),
        make_pir_fetch(4, 5, shape),
    ]
    return write_pir(prefix, ops, {"w": weight})


@pytest.mark.parametrize("name", ["other.pdiparams", "other.pdmodel", "notes.onnx", "tensor.pb"])
def test_export_refuses_to_overwrite_non_onnx_file(tmp_path, name):
    model, source = write_bias_model(tmp_path / "m"), tmp_path / "source.onnx"
    paddlemap.export(model, source)
    write_bias_model(tmp_path / "other", "legacy")
    (tmp_path / "notes.onnx").write_text("notes")
    onnx.save_tensor(onnx.numpy_helper.from_array(np.ones(3)), tmp_path / "tensor.pb")
    content_before = (tmp_path / name).read_bytes()
    for convert, input_path in ((paddlemap.export, model), (paddlemap.optimize, source)):
        with pytest.raises(PaddlemapError, match=f"{name}: it exists and is not an ONNX model"):
            convert(input_path, tmp_path / name)
    assert (tmp_path / name).read_bytes() == content_before


@pytest.mark.parametrize("content", [b"", OLD_MODEL, OLD_MODEL[:-2]])
def test_empty_and_truncated_outputs_are_replaced(tmp_path, content):
    (tmp_path / "out").write_bytes(content)
    paddlemap.export(write_bias_model(tmp_path / "m"), tmp_path / "out")
    assert onnx.load(tmp_path / "out", format="protobuf").producer_name == "paddlemap"


@pytest.mark.parametrize("stage", ["converting", "writing"])
def test_weights_saved_during_an_export_are_refused(tmp_path, stage):
    model, output_path = write_linear_model(tmp_path / "m", 64), tmp_path / "out.onnx"
    os.utime(model.with_suffix(".pdiparams"), (0, 0))  # the clock may not tick before the second save
    output_path.write_bytes(OLD_MODEL)
    with pytest.raises(PaddlemapError, match=r"m\.pdiparams was modified while"):
        paddlemap.export(
            model, output_path, progress=lambda name: name == stage and write_linear_model(tmp_path / "m", 64, 2)
        )
    assert output_path.read_bytes() == OLD_MODEL


def test_data_file_is_reported(tmp_path, monkeypatch, capsys):
    model, output_path = write_linear_model(tmp_path / "m", 64), tmp_path / "out.onnx"
    assert paddlemap.export(model, output_path).data_file is None
    monkeypatch.setattr("paddlemap.core.writer.model_writer.MAX_INLINE_BYTES", 0)
    assert paddlemap.export(model, output_path).data_file == tmp_path / "out.onnx.data"
    assert main(["export", str(model), "-o", str(output_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["data_file"] == f"{output_path}.data"
    assert main(["export", str(model), "-o", str(output_path)]) == 0
    assert f"The weights are in {output_path}.data" in capsys.readouterr().out


@pytest.mark.parametrize("extract_subgraph", [False, True])
@pytest.mark.parametrize(
    ("decoder", "class_count", "is_accepted"),
    [("CTCLabelDecode", count, count in (4, 5)) for count in (3, 4, 5, 6)]
    + [("NRTRLabelDecode", 8, True), ("NRTRLabelDecode", 40, False)],
)
def test_dictionary_size_must_match_the_output(tmp_path, decoder, class_count, is_accepted, extract_subgraph):
    model = write_linear_model(tmp_path / "inference", class_count)
    (tmp_path / "inference.yml").write_text(f"PostProcess: {{character_dict: [a, b, c], name: {decoder}}}")
    outputs = [tensor.name for tensor in paddlemap.inspect(model).tensors if extract_subgraph and tensor.op == "relu"]
    if is_accepted:
        *_, entry = onnx.load_from_string(paddlemap.export(model, outputs=outputs)).metadata_props
        assert entry.value == "a\nb\nc"
    else:
        with pytest.raises(PaddlemapError, match=f"inference.yml has 3 entries.*output has {class_count}"):
            paddlemap.export(model, outputs=outputs)


@pytest.mark.parametrize("shape", ["x=2\uff0c3", "x\uff1d\uff08\uff12\uff0c3\uff09", "x=\u30102\u30013\u3011"])
def test_input_shape_accepts_full_width_characters(tmp_path, capsys, shape):
    model = write_bias_model(tmp_path / "m")
    assert main(["export", str(model), "-o", str(tmp_path / "out.onnx"), "--input-shape", shape, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["inputs"][0]["shape"] == [2, 3]


def test_export_supports_split_with_1100_outputs(tmp_path):
    names = [f"y{index}" for index in range(1100)]
    variables = [programs.make_legacy_var("x", [1100]), *(programs.make_legacy_var(name, [1]) for name in names)]
    split = programs.make_legacy_op("split", {"X": "x"}, {"Out": names}, num=0, axis=0, sections=[1] * 1100)
    ops = [
        programs.make_legacy_feed("x"),
        split,
        *(programs.make_legacy_fetch(name, index) for index, name in enumerate(names)),
    ]
    model = programs.write_legacy(tmp_path / "m", [programs.make_legacy_block(variables, ops)])
    assert len(paddlemap.export(model, tmp_path / "out.onnx").outputs) == 1100
