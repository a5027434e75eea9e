"""The targets whose toolchains install without a device. A test also runs on the real runtime where it is installed."""

import importlib.util
import itertools
from contextlib import suppress

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import paddlemap
from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_format.graph_protos import walk_nodes
from paddlemap.core.targets.capabilities import FAILS, WORKS, WRONG, CapabilityTable, get_signature
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dtypes import FLOAT32
from paddlemap.runtimes.loading import load_model
from paddlemap.runtimes.onnx_runtime import create_session
from tests.core.targets.runtime_cases import RUNTIME_CASES
from tests.rewrites import random_floats


def declare_tensor(name, array):
    shape = [f"{name}_{axis}" for axis in range(array.ndim)] if name.startswith("dynamic") else array.shape
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def save_graph(path, nodes, feed, constants=None):
    """Save the nodes as a model with the output `y`, and return what ONNX Runtime computes for it."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> main () => () {{ {nodes} }}')
    model.graph.input.extend(declare_tensor(name, array) for name, array in feed.items())
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in (constants or {}).items())
    model.graph.output.add(name="y")
    onnx.save(model, path)
    (expected,) = create_session(path).run(None, feed)
    model.graph.output[0].type.CopyFrom(declare_tensor("y", expected).type)
    if any(word in nodes for word in ("Compress", "dynamic", "last", "NonMax", "NonZero")):  # a dimension is dynamic
        for dim in model.graph.output[0].type.tensor_type.shape.dim:
            dim.ClearField("dim_value")
    onnx.save(model, path)
    return expected


@pytest.mark.parametrize("name", RUNTIME_CASES)
def test_legalization_keeps_the_result(name, tmp_path):
    (target, nodes, feed, constants), source, path = RUNTIME_CASES[name], tmp_path / "in.onnx", tmp_path / "out.onnx"
    expected = save_graph(source, nodes, feed, constants)
    paddlemap.optimize(source, path, target=target, check=False)
    with suppress(paddlemap.PaddlemapError):  # without the pass, the target may refuse the model
        unchanged_model = paddlemap.optimize(source, target=target, check=False, disable_pass=name.partition(":")[0])
        assert onnx.load(path).graph != onnx.load_from_string(unchanged_model).graph
    results = [create_session(path).run(None, feed)[0]]
    if (module := {"opencv": "cv2", "mnn": "MNN", "openvino": "openvino"}.get(target)) and importlib.util.find_spec(
        module
    ):
        results.append(load_model(path, target, thread_count=1)(feed)[0])
    for actual in results:
        np.testing.assert_allclose(
            actual.astype(np.float64), expected, rtol=1e-4, atol=1e-6 * np.nanmedian(abs(expected))
        )


@pytest.mark.parametrize(("target", "module"), [("opencv", "cv2"), ("mnn", "MNN")])
@pytest.mark.parametrize(
    "nodes",
    [
        "y = ReduceSum(rows)",
        "y = ReduceMean <keepdims = 0> (rows)",
        "y = ReduceProd(rows)",
        "y = ReduceL2 <axes = [0]> (rows)",
        "t = Transpose(rows) y = ReduceMax <axes = [0], keepdims = 0> (t)",
        "y = ArgMax <axis = 1> (rows)",
        "y = CumSum <reverse = 1> (rows, axis)",
        "y = Softmax(rows)",
        "y = LayerNormalization(rows, w)",
        "y = Gemm(rows, matrix, w)",
        "t = Transpose(rows) y = MatMul(t, rows)",
        "t = Transpose(rows) y = MatMul(rows, t)",
    ],
)
def test_session_computes_on_a_selection_that_becomes_empty(target, module, nodes, tmp_path):
    source, path = tmp_path / "in.onnx", tmp_path / "out.onnx"
    feeds = [{"x": random_floats(4, 3), "mask": np.arange(4) < count} for count in (0, 3, 0, 2)]
    constants = {"axis": np.array(0), "w": random_floats(3), "matrix": random_floats(3, 3)}
    save_graph(source, f"n = NonZero(mask) i = Gather(n, axis) rows = Gather(x, i) {nodes}", feeds[1], constants)
    paddlemap.optimize(source, path, target=target, check=False)
    reference, session = create_session(source), create_session(path)
    models = [lambda feed: session.run(None, feed)]
    models += [load_model(path, target, thread_count=1)] if importlib.util.find_spec(module) else []
    for run_model, feed in itertools.product(models, feeds):
        np.testing.assert_allclose(run_model(feed)[0], reference.run(None, feed)[0], rtol=1e-4, atol=1e-5)


def test_opencv_loops_get_copies_of_an_initial_value_that_it_cannot_merge(tmp_path):
    loop = "Loop(n, t, x) <body = b (int64 i, bool c, float[2] a) => (bool d, float[2] o, float[2] row) {}>"
    loops = [loop.format(f"{{ d = Identity(c) o = {op}(a, x) row = Neg(o) }}") for op in ("Add", "Mul")]
    feed = {"n": np.array(3), "t": np.array(True), "x": random_floats(2)}
    save_graph(tmp_path / "in.onnx", f"p, u = {loops[0]} q, v = {loops[1]} y = Add(u, v)", feed)
    nodes = list(
        walk_nodes(onnx.load_from_string(paddlemap.optimize(tmp_path / "in.onnx", target="opencv", check=False)).graph)
    )
    initial_values = [node.input[2] for node in nodes if node.op_type == "Loop"]
    assert len({(node.op_type, node.input[0]) for node in nodes if node.output[0] in initial_values}) == 2


@pytest.mark.parametrize(
    ("target", "nodes", "feed", "message"),
    [
        ("openvino", "y = Add(x, x)", {"x": np.ones(2)}, "computes float64 as float32"),
        ("tensorrt", "y = Add(x, x)", {"x": np.ones(2)}, "computes float64 as float32"),
        ("openvino", "y = Mul(x, x)", {"x": np.array([2, 3])}, "int64 input that is no index or length"),
        ("mnn", "y = ArgMax(x)", {"x": np.array([2, 3])}, "int64 input that is no index or length"),
        ("opencv", "y = Multinomial(x)", {"x": random_floats(2, 3)}, "Multinomial: OpenCV fails on it"),
        ("tensorrt-rtx", "n = NonZero(x) y = ReduceSum(n)", {"x": random_floats(3)}, "NonZero: TensorRT-RTX has no"),
        ("ncnn", "y = Softmax <axis = 0> (x)", {"x": random_floats(2, 3)}, "Softmax: ncnn runs a fixed set"),
        ("ncnn", "y = Relu(x)", {"x": random_floats(3)}, "Relu: ncnn runs a fixed set"),
    ],
)
def test_refusal_names_the_cause(target, nodes, feed, message, tmp_path):
    save_graph(tmp_path / "in.onnx", nodes, feed)
    with pytest.raises(paddlemap.PaddlemapError, match=message):
        paddlemap.optimize(tmp_path / "in.onnx", target=target, check=False)


IMAGE = {"x": random_floats(1, 2, 4, 4)}
LOOP = "y = Loop(n, t, x) <body = b (int64 i, bool c, float[1, 2, 4, 4] a) => (bool d, float[1, 2, 4, 4] o) {{ {} }}>"
LOOP_CONSTANTS = {"n": np.array(2), "t": np.array(True)}
LARGE_SUM = "i = Cast <to = 6> (x) s = Add(i, large) "


@pytest.mark.parametrize(
    ("target", "nodes", "feed", "constants", "message"),
    [
        ("mnn", 'y = Resize(x, "", last)', IMAGE | {"last": np.float32([1, 1, 2, 2])}, {}, "scales of the first run"),
        (
            "mnn",
            'y = GridSample <padding_mode = "reflection"> (x, grid)',
            IMAGE,
            {"grid": random_floats(1, 3, 3, 2)},
            "does not reflect",
        ),
        (
            "mnn",
            "y = ConvTranspose(x, w)",
            {"x": random_floats(1, 2, 3, 3, 3)},
            {"w": random_floats(2, 2, 2, 2, 2)},
            "over three axes",
        ),
        (
            "mnn",
            LOOP.format("d = Identity(c) o = GridSample(a, grid)"),
            IMAGE,
            LOOP_CONSTANTS | {"grid": random_floats(1, 4, 4, 2)},
            "it contains a GridSample",
        ),
        *(
            (
                target,
                LOOP.format(
                    "d = Identity(c) boxes = Reshape(a, shape) s = NonMaxSuppression(boxes, scores, one) "
                    "f = Cast <to = 1> (s) m = ReduceSum(f) o = Add(a, m)"
                ),
                IMAGE,
                LOOP_CONSTANTS | {"shape": np.array([1, 8, 4]), "scores": random_floats(1, 1, 8), "one": np.array([1])},
                "varying number of boxes",
            )
            for target in ("mnn", "opencv")
        ),
        (
            "mnn",
            'y = Conv <auto_pad = "SAME_UPPER", strides = [2, 2, 2]> (dynamic_x, w)',
            {"dynamic_x": random_floats(1, 2, 3, 3, 3)},
            {"w": random_floats(2, 2, 3, 3, 3)},
            "no SAME padding",
        ),
        ("mnn", "y = MaxPool <kernel_shape = [2, 2], dilations = [1, 2]> (x)", IMAGE, {}, "ignores a pool's dilations"),
        ("mnn", "y = Multinomial(x)", {"x": random_floats(2, 3)}, {}, "MNN fails on it"),
        ("mnn", "y = Multinomial(dynamic_x)", {"dynamic_x": random_floats(2, 3)}, {}, "MNN fails on similar nodes"),
        ("mnn", "v, y = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)", IMAGE, {}, "computes it incorrectly"),
        ("mnn", "y = Compress(x, c)", IMAGE | {"c": np.array([True, False])}, {}, "not known to work on MNN"),
        ("mnn", "y = Add(x, x)", {"x": np.ones(2)}, {}, "computes float64 as float32"),
        ("mnn", "i = ArgMax(x) y = Add(i, large)", IMAGE, {"large": np.array(2**40)}, "beyond int32"),
        ("mnn", LARGE_SUM + "y = Abs(s)", IMAGE, {"large": np.int32(123456789)}, r"beyond 2\*\*24"),
        ("openvino", LARGE_SUM + "y = ReduceMax(s)", IMAGE, {"large": np.int32(123456789)}, r"beyond 2\*\*24"),
        ("ncnn", "y = MaxPool <kernel_shape = [3, 3], pads = [0, 1, 0, 0]> (x)", IMAGE, {}, "no begin pad above"),
        (
            "ncnn",
            "y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, count_include_pad = 1> (x)",
            IMAGE,
            {},
            "elements that ceil_mode adds",
        ),
        ("ncnn", "y = Pad(x, pads)", IMAGE, {"pads": np.array([0, 0, -1, 0, 0, 0, 0, 1])}, "neither crops"),
        ("ncnn", 'y = Resize(x, "", scales)', IMAGE, {"scales": np.float32([1, 1, 1.5, 1.5])}, "other coordinates"),
    ],
)
def test_constraint_rejects_a_form_that_the_runtime_computes_incorrectly(
    target, nodes, feed, constants, message, tmp_path
):
    save_graph(tmp_path / "in.onnx", nodes, feed, constants)
    with pytest.raises(paddlemap.PaddlemapError, match=message):
        paddlemap.optimize(tmp_path / "in.onnx", target=target, check=False)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("(float[2] x) => (float[2] y) { y = custom.Scale(x) }", "not a standard operator"),
        ("(float[99999, 2] x) => (int64[1, 2] y) { i = ArgMax(x) y = Mul(i, i) }", "may pass int32"),
        ("(float[2] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }", "reads an int64 input"),
        (
            "(float[N] x) => (float[1] y) { s = Shape(x) d = Cast <to = 11> (s) r = Sqrt(d) y = Cast <to = 1> (r) }",
            "a dimension in float64",
        ),
    ],
)
def test_mnn_note_names_the_risk(text, reason, tmp_path):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "custom": 1]> main {text}')
    onnx.save(model, tmp_path / "in.onnx")
    findings = paddlemap.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx", target="mnn", check=False).findings
    assert any(finding.status == "note" and reason in finding.reason for finding in findings)


@pytest.mark.parametrize("target", ["opencv", "mnn", "tensorrt-rtx"])
def test_table_accepts_gemm(target, tmp_path):
    constants = {"w": random_floats(3, 4), "b": random_floats(3)}
    save_graph(tmp_path / "in.onnx", "y = Gemm <transB = 1> (x, w, b)", {"x": random_floats(2, 4)}, constants)
    assert not paddlemap.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx", target=target, check=False).findings


def test_tensorrt_finding_names_the_size_multiple_of_a_feature_pyramid(tmp_path):
    nodes = (
        "a = Conv <strides = [2, 2]> (dynamic_x, w) b = Conv <strides = [4, 4]> (a, w) "
        'u = Resize(b, "", scales) y = Add(a, u)'
    )
    constants = {"w": random_floats(2, 2, 1, 1), "scales": np.float32([1, 1, 4, 4])}
    save_graph(tmp_path / "in.onnx", nodes, {"dynamic_x": random_floats(1, 2, 8, 8)}, constants)
    findings = paddlemap.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx", target="tensorrt", check=False).findings
    assert any("multiples of 8 for the height and width" in finding.suggestion for finding in findings)


@pytest.mark.parametrize(("class_count", "has_note"), [(16383, False), (16384, True)])
def test_rknn_notes_a_softmax_over_too_many_classes(class_count, has_note, tmp_path):
    save_graph(tmp_path / "in.onnx", "y = Softmax(x)", {"x": random_floats(1, 2, class_count)})
    findings = paddlemap.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx", target="rknn").findings
    assert any("garbled text" in finding.reason for finding in findings) == has_note


def test_only_tensorrt_accepts_dft(tmp_path):
    save_graph(tmp_path / "in.onnx", "y = DFT(x)", {"x": random_floats(1, 4, 2)})
    summary = paddlemap.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx", target="tensorrt", check=False)
    assert {finding.status for finding in summary.findings} == {"note"}
    with pytest.raises(paddlemap.PaddlemapError, match="DFT"):
        paddlemap.optimize(tmp_path / "in.onnx", target="tensorrt-rtx", check=False)


def test_an_int64_input_that_is_an_index_is_accepted(tmp_path):
    feed = {"x": np.array([1, 0])}
    save_graph(tmp_path / "in.onnx", "g = Gather(table, x) y = Add(g, x)", feed, {"table": np.array([5, 7])})
    summary = paddlemap.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx", target="openvino", check=False)
    assert {finding.status for finding in summary.findings} == {"note"}


@pytest.mark.parametrize("dtype", ["float64", "uint32"])
def test_ascend_sorts_a_top_k_that_is_preserved_verbatim(dtype, tmp_path):
    ports = f"({helper.tensor_dtype_to_string(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))[12:].lower()}[2] x)"
    text = f"main {ports} => (int64[1] y) <int64[1] k = {{1}}> {{ v, y = TopK<sorted = 0>(x, k) }}"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}'), tmp_path / "in.onnx")
    (node,) = onnx.load_from_string(paddlemap.optimize(tmp_path / "in.onnx", target="ascend", check=False)).graph.node
    assert helper.get_node_attr_value(node, "sorted") == 1


def test_an_unmeasured_signature_is_judged_by_its_features(tmp_path):
    g = Builder(17)

    def emit_softmax(rank, axis):
        return g.Softmax(g.add_input(FLOAT32, (2,) * rank), axis=axis).node

    table = CapabilityTable("unused")
    statuses = {(2, 0): WORKS, (3, -1): WORKS, (4, -1): WRONG}
    table._statuses = {"Softmax": {get_signature(emit_softmax(*key)): s for key, s in statuses.items()}}
    expected = statuses | {(3, 0): WORKS, (4, 0): FAILS, (5, 0): None}
    assert {key: table.get_status(emit_softmax(*key)) for key in expected} == expected


def test_a_wrong_signature_is_also_wrong_with_dynamic_shapes():
    g = Builder(17)

    def emit_softmax(shape, axis):
        return g.Softmax(g.add_input(FLOAT32, shape), axis=axis).node

    table = CapabilityTable("unused")
    statuses = {((2, 2, 2), 0): WORKS, ((2, 2), -1): WORKS, ((2, 2), 0): WRONG}
    table._statuses = {"Softmax": {get_signature(emit_softmax(*key)): s for key, s in statuses.items()}}
    dynamic_shape = dimensions.create_dynamic_shape(2)
    assert [table.get_status(emit_softmax(dynamic_shape, axis)) for axis in (0, -1)] == [WRONG, WORKS]
