"""Each graph runs on ONNX Runtime before and after the passes, and then on OpenVINO."""

import numpy as np
import pytest

from paddlemap.api.options import OptimizeOptions
from paddlemap.compiler.compilation import LoweredModel, run_passes
from paddlemap.compiler.plan import create_plan
from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dtypes import FLOAT32
from paddlemap.core.writer import model_writer
from paddlemap.core.writer.serializer import ModelProtoBuilder
from tests.rewrites import OLD_RUNTIME, assert_same_tensor, random_floats, run_graph


@pytest.fixture(params=["onnxruntime", "openvino"])
def legalize(request):
    def run_on_openvino(graph, feed):
        core = pytest.importorskip("openvino").Core()
        model = core.read_model(model_writer.serialize_model(ModelProtoBuilder(graph, {})))
        return list(core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(feed).values())

    def legalize_and_compare(build, **feed):
        g = Builder(17)
        shapes = [
            tuple(dimensions.create_named_dim(f"n{n}") if n in (3, 7) else n for n in x.shape) for x in feed.values()
        ]
        inputs = [g.add_input(x.dtype, shape, name) for (name, x), shape in zip(feed.items(), shapes)]
        graph = Graph(g, inputs, g.nodes, list(build(g, *inputs)))
        graph.output_names = [f"y{i}" for i in range(len(graph.outputs))]
        graph.prune()
        expected_outputs = run_graph(graph, feed)
        plan = create_plan(OptimizeOptions(target="openvino", optimize=False))
        findings = run_passes(LoweredModel(plan, graph)).list_findings()
        assert all(finding.status == "note" for finding in findings)
        for actual, expected in zip(
            (run_on_openvino if request.param == "openvino" else run_graph)(graph, feed), expected_outputs, strict=True
        ):
            assert_same_tensor(actual, expected, atol=1e-5)
        return graph

    return legalize_and_compare


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("op", "gates", "states"), [("LSTM", 4, 2), ("GRU", 3, 1), ("RNN", 1, 1)])
def test_padded_steps_are_masked(legalize, op, gates, states, direction):
    count = 2 if direction == "bidirectional" else 1

    def build(g, x, lengths, state):
        weights = (
            random_floats(count, gates * 5, 4),
            random_floats(count, gates * 5, 5),
            random_floats(count, gates * 10),
        )
        attrs = {"direction": direction, "hidden_size": 5}
        return g.emit(op, [x, *weights, lengths, *[state] * states], attrs, 1 + states)

    lengths = np.int32([7, 1 if OLD_RUNTIME else 0, 2])
    graph = legalize(build, x=random_floats(7, 3, 4), lengths=lengths, state=random_floats(count, 3, 5))
    assert [node.get_optional_input(4) for node in graph.nodes if node.op == op] == [None] * count


def collect_items(g, x, item):
    def run_iteration(i, items):
        return None, *g.If(i < 2, lambda: [g.SequenceInsert(items, item(i))], lambda: [items])

    return g.Loop(run_iteration, [g.SequenceEmpty(dtype=FLOAT32)], count=g.size(x, 0))[0]


def build_ragged_sequence(g, x):
    items = collect_items(g, x, lambda i: x[: i * 2])
    return (
        g.ConcatFromSequence(items, axis=0),
        g.SequenceLength(items),
        *(g.SequenceAt(items, index) for index in (0, -1)),
    )


def build_stacked_sequences(g, x):
    rows, scalars = collect_items(g, x, lambda i: x[i]), collect_items(g, x, lambda i: x[i, i])
    return g.ConcatFromSequence(rows, axis=1, new_axis=1), g.ConcatFromSequence(scalars, axis=0, new_axis=1)


@pytest.mark.parametrize("build", [build_ragged_sequence, build_stacked_sequences])
def test_sequences_become_tensors(legalize, build):
    assert not [node for node in legalize(build, x=random_floats(3, 4)).walk() if "Sequence" in node.op]


def test_a_loop_may_start_with_an_empty_tensor(legalize):
    def build(g, x):
        return g.Loop(lambda i, rows: (None, g.concat([rows, x[i]], 0)), [g.const([], FLOAT32)], count=g.size(x, 0))

    assert not legalize(build, x=random_floats(3, 4)).nodes[-1].get_input(2).is_constant


def test_the_rank_of_a_computed_shape_is_stated(legalize):
    def build(g, x, counts):
        repeated = g.Expand(x[0], g.vector([counts[counts[0] :], 4]))
        repeated.shape = dimensions.create_dynamic_shape(2)
        return [g.Relu(repeated)]

    graph = legalize(build, x=random_floats(3, 4), counts=np.array([2, 1, 5]))
    assert [node.get_input(1).shape for node in graph.nodes if node.op == "Expand"] == [(2,)]
