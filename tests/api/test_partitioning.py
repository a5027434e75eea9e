import json
import os
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper, parser

import paddlemap
from paddlemap.core.files import file_set
from tests.mappers.detection.test_detection import multiclass_nms, random_boxes
from tests.oracle import create_feed, paddle, random_floats, run_paddle, save_model

X = random_floats(4, 64)
TOP_INDICES = """
    a = MatMul(x, w)  r = Relu(a)
    k = Constant<value_ints = [3]>()  v, i = TopK(r, k)  f = Cast<to = 1>(i)
    y = MatMul(f, u)
"""
NONZERO = """
    a = MatMul(x, w)  m = ReduceMax<axes = [1]>(a)  z = Constant<value_float = 0.0>()
    b = Greater(m, z)  n = NonZero(b)  y = Cast<to = 1>(n)
"""


def save_onnx(path, body, outputs="float[?, ?] y"):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g (float[4, 64] x) => ({outputs}) {{{body}}}')
    weights = {"w": random_floats(64, 64, seed=1), "u": random_floats(3, 2, seed=2)}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, path)
    return path


def run_manifest(path, feed):
    """Run the documented example."""
    page = (Path(__file__).parents[2] / "docs" / "partitioning.md").read_text(encoding="utf-8")
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    return namespace["run_partitions"](path, feed)


def partition_and_compare(directory, body, target, outputs="float[?, ?] y", **options):
    source = save_onnx(directory / "in.onnx", body, outputs)
    summary = paddlemap.optimize(source, directory / "m.onnx", target=target, partition=True, **options)
    expected = onnxruntime.InferenceSession(source).run(None, {"x": X})
    for actual_output, expected_output in zip(run_manifest(summary.path, {"x": X}), expected, strict=True):
        np.testing.assert_allclose(actual_output, expected_output, rtol=1e-5, atol=1e-5)
    return summary


def get_devices(summary):
    return [partition.device for partition in summary.partitions]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_j6b_cast_in_mid_graph_moves_to_the_host(tmp_path):
    summary = partition_and_compare(tmp_path, TOP_INDICES, "horizon-j6b")
    assert get_devices(summary) == ["accelerator", "host", "accelerator"]
    assert [node.op_type for node in onnx.load(tmp_path / "m.0.onnx").graph.node] == ["MatMul", "Relu"]
    inspection = paddlemap.inspect(summary.path, target="horizon-j6b")
    assert (inspection.partitions, inspection.findings) == (summary.partitions, [])
    assert [tensor.name for tensor in (*inspection.inputs, *inspection.outputs)] == ["x", "y"]


def test_rknn_keeps_its_cpu_nodes(tmp_path):
    assert get_devices(partition_and_compare(tmp_path, TOP_INDICES, "rknn")) == ["accelerator"]


def test_boundary_is_the_smallest_float_tensor(tmp_path):
    assert partition_and_compare(tmp_path, NONZERO, "horizon-j6b").partitions[0].outputs == ["m"]


def test_independent_rejected_nodes_share_a_partition(tmp_path):
    body = "h = Hardmax(x)  a = MatMul(x, w)  b = Hardmax(a)  y = Add(h, b)"
    assert get_devices(partition_and_compare(tmp_path, body, "horizon-j6b")) == ["accelerator", "host"]


def test_subgraph_operands_and_every_kind_of_output_are_connected(tmp_path):
    body = """
        a = MatMul(x, w)  s = ReduceSum<keepdims = 0>(x)  c = Cast<to = 9>(s)
        y = If(c) <then_branch = t () => (float[4, 64] p) { p = Neg(a) },
                   else_branch = e () => (float[4, 64] q) { q = Abs(x) }>
        copy = Identity(a)  constant = Identity(u)
    """
    outputs = "float[4, 64] y, float[4, 64] a, float[4, 64] copy, float[3, 2] constant, float[4, 64] x"
    summary = partition_and_compare(tmp_path, body, "rknn", outputs)
    assert len(paddlemap.inspect(summary.path).outputs) == 5


def test_plugin_target_decides_the_placement(tmp_path):
    (plugin := tmp_path / "chip.py").write_text(
        "from paddlemap.core.targets.target import Target, TargetConstraint, register_target\n"
        "register_target(Target('chip', constraints=[TargetConstraint('rejected', 'Tanh', 'no kernel')]))\n"
    )
    summary = partition_and_compare(tmp_path, "t = Tanh(x)  y = MatMul(t, w)", "chip", plugins=[plugin])
    assert get_devices(summary) == ["host", "accelerator"]


def test_data_dependent_shapes_move_to_the_host_although_the_target_accepts_them(tmp_path):
    summary = partition_and_compare(tmp_path, NONZERO, "opencv")
    assert get_devices(summary) == ["accelerator", "host"]


def test_stale_partitions_are_removed_and_other_files_kept(tmp_path):
    partition_and_compare(tmp_path, TOP_INDICES, "horizon-j6b")
    manifest = json.loads((tmp_path / "m.partitions.json").read_text())
    manifest["partitions"].append({**manifest["partitions"][0], "file": "in.onnx"})
    (tmp_path / "m.partitions.json").write_text(json.dumps(manifest))
    partition_and_compare(tmp_path, TOP_INDICES, "rknn")
    assert sorted(os.listdir(tmp_path)) == ["in.onnx", "m.0.onnx", "m.partitions.json"]


@pytest.mark.parametrize("failing_call", range(7))
@pytest.mark.parametrize("is_crash", [False, True])
def test_interrupted_replacement_restores_the_old_files(tmp_path, monkeypatch, failing_call, is_crash):
    source, path = save_onnx(tmp_path / "in.onnx", NONZERO), tmp_path / "m.onnx"
    paddlemap.optimize(source, path, target="rknn", partition=True)
    save_onnx(source, TOP_INDICES)
    old_files, calls = read_files(tmp_path), []

    def replace_file(old_path, new_path):
        calls.append(old_path)
        if len(calls) == failing_call + 1 or (is_crash and len(calls) > failing_call):
            raise OSError("the disk failed")
        old_path.replace(new_path)

    with monkeypatch.context() as patch, pytest.raises(paddlemap.PaddlemapError, match="the disk failed"):
        patch.setattr(file_set, "replace_file", replace_file)
        paddlemap.optimize(source, path, target="horizon-j6b", partition=True)
    if is_crash:  # the rollback failed too, so the next replacement completes it
        assert (tmp_path / "m.partitions.json").exists() == (failing_call == 0)
        with pytest.raises(ZeroDivisionError):
            file_set.replace_file_set(tmp_path / "m.partitions.json", lambda _: 1 / 0, list)
    assert read_files(tmp_path) == old_files


@pytest.mark.parametrize("name", ["m.1.onnx", "m.partitions.json"])
def test_unrelated_file_is_not_replaced(tmp_path, name):
    source = save_onnx(tmp_path / "in.onnx", NONZERO)
    (tmp_path / name).write_text("notes")
    old_files = read_files(tmp_path)
    with pytest.raises(paddlemap.PaddlemapError, match="delete it first"):
        paddlemap.optimize(source, tmp_path / "m.onnx", target="rknn", partition=True)
    assert read_files(tmp_path) == old_files


@pytest.mark.parametrize("has_manifest", [False, True])
def test_model_that_no_manifest_lists_is_not_replaced(tmp_path, has_manifest):
    source, path = save_onnx(tmp_path / "in.onnx", NONZERO), tmp_path / "model_v1.onnx"
    if has_manifest:
        paddlemap.optimize(save_onnx(tmp_path / "old.onnx", "y = Relu(x)"), path, partition=True)
    save_onnx(tmp_path / "model_v1.1.onnx", TOP_INDICES)
    old_files = read_files(tmp_path)
    with pytest.raises(paddlemap.PaddlemapError, match=r"model_v1\.1\.onnx.*no earlier model_v1\.partitions\.json"):
        paddlemap.optimize(source, path, target="rknn", partition=True)
    assert read_files(tmp_path) == old_files


def test_input_is_not_replaced(tmp_path):
    with pytest.raises(paddlemap.PaddlemapError, match="it is the input"):
        paddlemap.optimize(save_onnx(tmp_path / "m.0.onnx", NONZERO), tmp_path / "m.onnx", partition=True)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest["partitions"][0].update(file="../m.0.onnx"), "without a directory"),
        (lambda manifest: manifest["partitions"][0].update(inputs=["z"]), "lists the inputs"),
        (lambda manifest: manifest["partitions"].reverse(), "Check the order"),
        (lambda manifest: manifest.update(outputs=["z"]), "no partition computes"),
        (lambda manifest: manifest.update(version=2), "only 1 is supported"),
    ],
)
def test_damaged_manifest_is_refused(tmp_path, edit, message):
    path = partition_and_compare(tmp_path, NONZERO, "rknn").path
    edit(manifest := json.loads(path.read_text()))
    path.write_text(json.dumps(manifest), encoding="utf-8-sig")
    with pytest.raises(paddlemap.PaddlemapError, match=message):
        paddlemap.inspect(path)


def test_detector_matches_paddle_and_verify_reads_the_partitions(tmp_path):
    def build_model(boxes, features, weights):
        return multiclass_nms(boxes, paddle.nn.functional.sigmoid(paddle.matmul(features, weights)))

    inputs = [random_boxes(2, 20), random_floats(2, 3, 8), random_floats(8, 20)]
    program, feed = save_model(build_model, inputs, tmp_path, False, False), create_feed(inputs)
    with pytest.raises(paddlemap.PaddlemapError, match="--partition"):
        paddlemap.export(program, target="rknn")
    summary = paddlemap.export(program, tmp_path / "m.onnx", target="rknn", partition=True, verify=True, data=[feed])
    assert summary.verification
    assert get_devices(summary) == ["accelerator", "host"]
    for actual, expected in zip(run_manifest(summary.path, feed), run_paddle(program, feed), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
    model = onnx.load(tmp_path / "m.0.onnx")
    next(node for node in model.graph.node if node.op_type == "Sigmoid").op_type = "Tanh"
    onnx.save(model, tmp_path / "m.0.onnx")
    assert paddlemap.verify(program, summary.path, data=[feed]).divergence.op == "sigmoid"


def test_manifest_over_the_size_limit_is_refused(tmp_path):
    path = partition_and_compare(tmp_path, NONZERO, "rknn").path
    path.write_text(path.read_text() + " " * 2**24)
    with pytest.raises(paddlemap.PaddlemapError, match="it is over 16777216 bytes"):
        paddlemap.inspect(path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: setattr(model.opset_import[0], "version", 16), "another opset"),
        (lambda model: setattr(model.graph.input[0].type.tensor_type, "elem_type", 6), "which takes int32"),
        (lambda model: setattr(model.graph.input[0].type.tensor_type.shape.dim[0], "dim_value", 5), r"takes \w+\[5"),
    ],
)
def test_partitions_of_different_exports_are_refused(tmp_path, edit, message):
    path = partition_and_compare(tmp_path, NONZERO, "rknn").path
    edit(model := onnx.load(part_path := path.with_name("m.1.onnx")))
    onnx.save(model, part_path)
    with pytest.raises(paddlemap.PaddlemapError, match=message):
        paddlemap.inspect(path)


def test_directory_with_the_name_of_a_partition_is_refused(tmp_path):
    (tmp_path / "m.partitions.json").mkdir()
    (tmp_path / "n.0.onnx").symlink_to(os.devnull)
    for name, message in (("m.onnx", "it is a directory"), ("n.onnx", "not a regular file")):
        with pytest.raises(paddlemap.PaddlemapError, match=message):
            paddlemap.optimize(save_onnx(tmp_path / "in.onnx", NONZERO), tmp_path / name, partition=True)
