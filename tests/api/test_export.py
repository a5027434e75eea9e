"""Export: graph editing, external data and determinism."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import paddlemap
from paddlemap import PaddlemapError
from paddlemap.core.writer import model_writer
from paddlemap.runtimes.onnx_runtime import create_session
from tests.old_output import OLD_MODEL
from tests.programs import make_pir_data, make_pir_fetch, make_pir_op, make_pir_parameter, make_pir_type, write_pir

CLASSIFIER = Path(__file__).parents[2] / "examples" / "classifier"
IMAGES = np.random.default_rng(0).random((2, 1, 8, 8), "float32")
ROW = make_pir_type([-1, 3])


def export_model(model=CLASSIFIER, **options):
    return onnx.load_from_string(paddlemap.export(model, **options))


def run_model(model, **feed):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return create_session(source).run(None, feed)


def get_dims(info):
    return [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]


def test_input_shape_sets_static_and_named_dimensions():
    model = export_model(input_shape={"images": ["batch", 1, 8, -1]})
    assert get_dims(model.graph.input[0]) == ["batch", 1, 8, "images_dim3"]
    assert get_dims(model.graph.output[0]) == ["batch", 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_shape": {"image": "1,1,8,8"}}, "Did you mean 'images'"),
        ({"input_shape": {"images": "1,8,8"}}, "has 4 axes"),
        ({"input_shape": {"images": "1,1,8,-8"}}, "'-8'"),
        ({"input_shape": {"images": "1,3,8,8"}}, "weight.*is incompatible"),
        ({"outputs": ["sofmax_0"]}, "Did you mean 'softmax_0'"),
        ({"inputs": ["softmax_0"], "outputs": ["swish_0"]}, "No output depends on 'softmax_0'"),
        ({"rename": {"fetch_name_0": "images"}}, "taken"),
        ({"rename": {"imges": "x"}}, "Did you mean 'images'"),
        ({"opset": 6}, "takes 7 to"),
    ],
)
def test_export_rejects_invalid_edits(options, message):
    with pytest.raises(PaddlemapError, match=message):
        export_model(**options)


def test_chained_subgraphs_match_whole_model():
    (intermediate,) = run_model(export_model(outputs=["swish_0"]), images=IMAGES)
    for actual, expected in zip(
        run_model(export_model(inputs=["swish_0"]), swish_0=intermediate), run_model(export_model(), images=IMAGES)
    ):
        np.testing.assert_allclose(actual, expected, 1e-5)


def test_export_ignores_unsupported_operator_outside_subgraph(tmp_path):
    ops = [
        make_pir_data(1, "x", [-1, 3]),
        make_pir_op("relu", [1], {2: ROW}),
        make_pir_op("3.mine", [2], {3: ROW}),
        make_pir_fetch(3, 4),
    ]
    assert [node.op_type for node in export_model(write_pir(tmp_path / "m", ops), outputs="relu_0").graph.node] == [
        "Relu"
    ]


def test_rename_swaps_two_names():
    graph = export_model(rename={"images": "fetch_name_0", "fetch_name_0": "images", "swish_0": "hidden"}).graph
    assert [info.name for info in (*graph.input, *graph.output)] == ["fetch_name_0", "images", "fetch_name_1"]
    assert "hidden" in {name for node in graph.node for name in node.output}


@pytest.fixture
def large_model(tmp_path):
    """Enough weights for the writer's second thread."""
    weights = {f"w{i}": np.random.default_rng(i).normal(size=(1001, 1001)).astype("float32") / 30 for i in range(5)}
    ops = [make_pir_data(1, "x", [-1, 1001])]
    for i, (name, array) in enumerate(weights.items()):
        ops += [
            make_pir_parameter(100 + i, name, array),
            make_pir_op("matmul", [2 * i + 1, 100 + i], {2 * i + 2: ROW}),
            make_pir_op("tanh", [2 * i + 2], {2 * i + 3: ROW}),
        ]
    return write_pir(tmp_path / "heavy", [*ops, make_pir_fetch(11, 12)], weights), weights


@pytest.mark.parametrize("external", [False, True])
def test_export_writes_large_weights_unchanged(large_model, tmp_path, monkeypatch, external):
    (program, weights), output_path = large_model, tmp_path / "new" / "directories" / "m.onnx"
    if external:
        monkeypatch.setattr(model_writer, "MAX_INLINE_BYTES", 1 << 20)
    paddlemap.export(program, output_path)
    assert sorted(path.name for path in output_path.parent.iterdir()) == ["m.onnx", "m.onnx.data"][: 1 + external]
    onnx.checker.check_model(output_path, full_check=True)
    initializers = {
        tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(output_path).graph.initializer
    }
    np.testing.assert_equal(initializers, weights)


def test_weights_truncated_during_export_preserve_existing_output(large_model, tmp_path):
    output_path = tmp_path / "old.onnx"
    output_path.write_bytes(OLD_MODEL)

    def truncate_weights(stage):
        if stage == "writing":
            os.truncate(large_model[0].with_suffix(".pdiparams"), 10_000_000)

    with pytest.raises(PaddlemapError, match="was modified while"):
        paddlemap.export(large_model[0], output_path, progress=truncate_weights)
    assert output_path.read_bytes() == OLD_MODEL


def test_export_bytes_are_independent_of_hash_seed_and_path(tmp_path):
    for seed in ("1", "2"):
        directory = shutil.copytree(CLASSIFIER, tmp_path / f"copy {seed}")
        command = [sys.executable, "-m", "paddlemap", "export", directory, "-o", directory / "out.onnx"]
        subprocess.run(command, env={**os.environ, "PYTHONHASHSEED": seed}, check=True)
        assert (directory / "out.onnx").read_bytes() == paddlemap.export(CLASSIFIER)


def test_concurrent_exports_are_deterministic_and_silent(capfd):
    with ThreadPoolExecutor(4) as pool:
        files = list(pool.map(lambda opset: paddlemap.export(CLASSIFIER, opset=opset), [11, 17] * 10))
    assert files == [paddlemap.export(CLASSIFIER, opset=opset) for opset in (11, 17)] * 10
    assert capfd.readouterr() == ("", "")


def test_export_imports_no_slow_modules():
    script = "import sys, paddlemap; paddlemap.export(sys.argv[1]); print(*sys.modules)"
    completed = subprocess.run([sys.executable, "-c", script, CLASSIFIER], capture_output=True, text=True, check=True)
    assert not {"paddle", "onnxruntime", "rich", "yaml", "onnx.reference"} & set(completed.stdout.split())
