import importlib
import re

import numpy as np
import onnx
import pytest

import paddlemap
from paddlemap.api.options import OptimizeOptions
from paddlemap.api.workflow import write_compilation
from paddlemap.compiler.compilation import LoweredModel, run_passes
from paddlemap.compiler.plan import create_plan
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.targets import TARGET_NAMES
from paddlemap.core.targets.registry import get_target
from paddlemap.core.targets.target import ANY, CUSTOM
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dtypes import FLOAT32, INT32, INT64

DYNAMIC_SHAPE = (dimensions.create_named_dim("n"), 3, dimensions.create_named_dim("h"))


@pytest.fixture
def export(tmp_path):
    def export(build, target, shape=(2, 5000), dtype=FLOAT32, **keywords):
        plan = create_plan(OptimizeOptions(target=target, **keywords))
        g = plan.create_builder(plan.opsets.first)
        x = g.add_input(dtype, shape, "x")
        graph = Graph(g, [x], g.nodes, [build(g, x)])
        graph.output_names = ["y"]
        graph.prune()
        return write_compilation(
            run_passes(
                LoweredModel(
                    plan, graph, {}, [value.name for node in graph.nodes for value in node.outputs if value.name]
                )
            ),
            tmp_path / "m.onnx",
        )

    return export


@pytest.fixture
def unpack_case(shared, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(shared / "conformance")
    cases = importlib.import_module("cases")

    def unpack_model(name):
        case = cases.Case(shared / "conformance" / name)
        return case.unpack(tmp_path), case.runs(), lambda run, actual: cases.difference(run.outputs, actual, case.meta)

    return unpack_model


def get_statuses(summary):
    return {(finding.status, finding.op) for finding in summary.findings}


def build_scaled_indices(g, x):
    return g.cast(g.TopK(x, 3)[1], FLOAT32) * 0.5


def build_detector(g, x):
    boxes, scores = g.Relu(x), g.transpose(g.Sigmoid(x), [0, 2, 1])
    boxes.name, scores.node.get_input(0).name = "boxes", "class scores"
    return g.Gather(x, g.NonMaxSuppression(boxes, scores, [5])[:, 2], axis=1)


@pytest.mark.parametrize("name", TARGET_NAMES)
def test_constraints_name_real_operators(name):
    target = get_target(name)
    constrained_ops = {op for constraint in target.constraints for op in constraint.ops.split()} - {ANY, CUSTOM}
    newer_than_some_onnx = {"BitCast", "CumProd"}
    avoided_ops = {entry.partition(".")[0] for entry in target.avoid}  # "OP.feature" avoids one feature
    assert not [op for op in (constrained_ops | avoided_ops) - newer_than_some_onnx if not onnx.defs.has(op)]
    assert 17 in target.opsets


@pytest.mark.parametrize("target", ["rknn", "horizon-j6b"])
def test_static_target_rejects_dynamic_shape_and_suggests_flag(export, target, tmp_path):
    with pytest.raises(paddlemap.PaddlemapError, match="--input-shape x=1,3,SIZE"):
        export(lambda g, x: g.Relu(x), target, DYNAMIC_SHAPE)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", ["tensorrt", "ascend"])
def test_dynamic_target_notes_dynamic_shape(export, target):
    assert get_statuses(export(lambda g, x: g.Relu(x), target, DYNAMIC_SHAPE)) == {("note", "input")}


def test_rejected_nms_suggests_outputs(export):
    with pytest.raises(paddlemap.PaddlemapError, match=r"(?s)NonMaxSuppression.*--outputs 'boxes,class scores'"):
        export(build_detector, "rknn", (1, 9, 4))


def test_suggested_outputs_use_names_before_renaming(export):
    with pytest.raises(paddlemap.PaddlemapError, match="--outputs 'boxes,class scores'"):
        export(build_detector, "rknn", (1, 9, 4), rename={"boxes": "corners"})


def test_every_rejected_node_is_named_subgraphs_included(export):
    def build(g, x):
        return g.If(g.ReduceSum(x, keepdims=0) > 0, lambda: [g.Det(x * x)], lambda: [g.Det(-x)])[0]

    with pytest.raises(paddlemap.PaddlemapError, match="at Det, Det_1"):
        export(build, "tensorrt", (2, 2))


def test_j6b_findings_name_nodes_of_the_file(export):
    summary = export(build_scaled_indices, "horizon-j6b")
    nodes = {node.name: node for node in onnx.load(summary.path).graph.node}
    assert [node.op_type for node in nodes.values()] == ["TopK", "Cast", "Cast", "Mul"]
    assert all(nodes[finding.node].op_type == finding.op for finding in summary.findings)
    top_k, first, second = summary.findings
    assert not top_k.is_verified and "replace_index_tensor_type" in first.suggestion and "int8" in second.reason


def test_j6b_with_float_indices_still_warns_of_int8(export):
    findings = export(build_scaled_indices, "horizon-j6b", index_dtype="float32").findings
    assert [finding.op for finding in findings] == ["TopK", "ReduceSum"] and "int8" in findings[1].reason


@pytest.mark.parametrize(("index_dtype", "dtype"), [(None, "int64"), ("int32", "int32"), ("float32", "float32")])
def test_index_output_changes_dtype_only_on_request(export, index_dtype, dtype):
    summary = export(lambda g, x: g.as_index(g.TopK(x, 3)[1]), "horizon-j6b", index_dtype=index_dtype)
    assert summary.outputs[0].dtype == dtype


def test_tensorrt_rejects_large_k(export):
    assert not export(lambda g, x: g.TopK(x, 3839)[0], "tensorrt").findings
    with pytest.raises(paddlemap.PaddlemapError, match="k below 3840"):
        export(lambda g, x: g.TopK(x, 3840)[0], "tensorrt")


def test_ascend_applies_top_k_constraints(export):
    summary = export(lambda g, x: g.TopK(x, 1, sorted=0)[1], "ascend", (2,) * 8, INT32)
    (node,) = onnx.load(summary.path).graph.node
    assert onnx.helper.get_node_attr_value(node, "sorted") == 1 and summary.outputs[0].dtype == "int64"
    assert get_statuses(summary) == {("cpu", "TopK")}
    with pytest.raises(paddlemap.PaddlemapError, match="1 to 8 axes"):
        export(lambda g, x: g.TopK(x, 1)[0], "ascend", (2,) * 9)
    with pytest.raises(paddlemap.PaddlemapError, match="k = 3 is out of range"):
        export(lambda g, x: g.TopK(x, 3)[0], "ascend", (2,))


def test_openvino_reports_int64_beyond_int32(export):
    with pytest.raises(paddlemap.PaddlemapError, match="beyond int32"):
        export(lambda g, x: x + 2**33, "openvino", dtype=INT64)
    assert get_statuses(export(lambda g, x: x * x > 0, "openvino", dtype=INT64)) == {("note", "Mul")}
    assert get_statuses(export(lambda g, x: g.ArgMax(x, axis=1) * 2**20, "openvino")) == {("note", "Mul")}
    assert not export(lambda g, x: g.ArgMax(x[:, 1:], axis=1) * 2**10, "openvino").findings


def test_rknn_gets_epsilon_and_keeps_gelu_on_the_npu(export):
    summary = export(lambda g, x: g.Gelu(g.LayerNormalization(x, np.ones(5000, "float32"))), "rknn")
    assert onnx.helper.get_node_attr_value(onnx.load(summary.path).graph.node[0], "epsilon") == pytest.approx(1e-5)
    assert not summary.findings
    assert get_statuses(export(lambda g, x: g.Erf(x), "rknn")) == {("cpu", "Erf")}


@pytest.mark.parametrize(("name", "op"), [("picodet_s", "NonMaxSuppression"), ("ocr_slanet", "Loop")])
def test_suggested_outputs_of_real_model_export(unpack_case, name, op):
    program, runs, _ = unpack_case(f"zoo/{name}.pir")
    options = {"target": "rknn", "input_shape": {name: x.shape for name, x in runs[0].inputs.items()}}
    with pytest.raises(paddlemap.PaddlemapError, match=op) as refusal:
        paddlemap.export(program, **options)
    outputs = re.search(r"--outputs (\S+)", str(refusal.value))[1].split(",")
    cut = onnx.load_from_string(paddlemap.export(program, outputs=outputs, **options))
    assert [output.name for output in cut.graph.output] == outputs


def test_input_shape_accepts_removed_input(unpack_case):
    program, runs, _ = unpack_case("zoo/picodet_s.pir")
    shapes = {name: x.shape for name, x in runs[0].inputs.items()}
    cut = onnx.load_from_string(paddlemap.export(program, outputs="concat_4", input_shape=shapes))
    assert len(shapes) == 2 and [port.name for port in cut.graph.input] == ["image"]


def test_rt_detr_reads_int64_only_at_the_casts_after_top_k(unpack_case):
    program, runs, _ = unpack_case("zoo/rtdetr_l.pir")
    shapes = {name: x.shape for name, x in runs[0].inputs.items()}
    graph = onnx.load_from_string(paddlemap.export(program, target="horizon-j6b", input_shape=shapes)).graph
    wide = {info.name for info in graph.value_info if info.type.tensor_type.elem_type == onnx.TensorProto.INT64}
    assert wide == {node.output[1] for node in graph.node if node.op_type == "TopK"}
    assert [node.op_type for node in graph.node if wide & set(node.input)] == ["Cast", "Cast"]


@pytest.mark.parametrize("name", ["ppocr_cls", "ppocrv4_det", "ppocrv4_rec"])
def test_openvino_runs_the_trained_models(unpack_case, name):
    openvino = pytest.importorskip("openvino")
    program, runs, difference = unpack_case(f"trained/{name}.legacy")
    summary = paddlemap.export(program, program.with_name("m.onnx"), target="openvino")
    model = openvino.Core().compile_model(summary.path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert runs and not summary.findings
    for run in runs:
        assert difference(run, list(model(run.inputs).values())) is None
