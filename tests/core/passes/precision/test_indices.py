import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddlemap.core.builder.builder import Builder
from paddlemap.core.errors import PaddlemapError
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.ops.inference import Type
from paddlemap.core.passes.analysis.integer_ranges import RangeAnalysis
from paddlemap.core.passes.precision.indices import narrow_index_values
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dtypes import FLOAT32, INT32, INT64
from tests.rewrites import random_floats, run_graph

X = random_floats(3, 40)
TIES = np.round(random_floats(3, 7, 5) * 2)
TIES[0, 0], TIES[1, :, 1], TIES[2, 3:, 2] = np.inf, -np.inf, -0.0
both_dtypes = pytest.mark.parametrize("dtype", [INT32, FLOAT32], ids=str)


def build_graph(build, x=X, shape=None, opset=17):
    g = Builder(opset)
    source = g.add_input(x.dtype, shape or x.shape, "x")
    outputs = build(g, source)
    graph = Graph(g, [source], g.nodes, list(outputs) if isinstance(outputs, (list, tuple)) else [outputs])
    graph.output_names = [f"y{i}" for i in range(len(graph.outputs))]
    graph.prune()
    return graph


def narrow_and_compare(build, dtype=INT32, x=X, retype=False, **keywords):
    graph = build_graph(build, x, **keywords)
    expected_outputs = run_graph(graph, {"x": x})
    narrow_index_values(graph, dtype, retype)
    for actual, expected in zip(run_graph(graph, {"x": x}), expected_outputs, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=not retype)
    return graph


def list_int64_consumers(graph):
    return [n.op for n in graph.walk() if any(v.dtype == INT64 and not v.is_constant for v in n.operands)]


def emit_top_k(g, x, k=4):
    return g.TopK(x, k, axis=1)[1]


def emit_gather_nd(g, x, *columns, **attrs):
    return g.GatherND(g.reshape(x, [3, 8, 5]), g.stack(columns, 2), **attrs)


def build_branches(g, x):
    outer = emit_top_k(g, x)
    (chosen,) = g.If(g.ReduceSum(x, keepdims=0) > 0, lambda: [outer / 2], lambda: [outer % 3])
    return g.GatherElements(x, chosen, axis=1)


def build_loop(g, x):
    def run_iteration(_, last):
        following = g.ArgMax(g.Gather(x, last % 3, axis=0), axis=1, keepdims=0)
        return None, following, following

    return [g.cast(result, FLOAT32) for result in g.Loop(run_iteration, [g.const([0, 1])], count=3)]


USES = {
    "float": lambda g, x: g.cast(emit_top_k(g, x), FLOAT32) * 0.5,
    "marked": lambda g, x: g.cast(g.cast(g.cast(emit_top_k(g, x), INT32), INT64) + 1, FLOAT32),
    "arithmetic": lambda g, x: g.cast(emit_top_k(g, x) // 7 * 100 - emit_top_k(g, x) % 7, FLOAT32),
    "negative": lambda g, x: g.cast((emit_top_k(g, x) - 20) // 3 + (5 - emit_top_k(g, x)) % -4, FLOAT32),
    "choice": lambda g, x: g.cast(g.Where(emit_top_k(g, x) > 9, g.Clip(emit_top_k(g, x), 12, 30), -1), FLOAT32),
    "layout": lambda g, x: g.Gather(x, g.split(g.transpose(emit_top_k(g, x), [1, 0])[1:], 3, 0)[1], axis=1),
    "table": lambda g, x: g.cast(g.Gather(g.const(np.arange(40) * 3), emit_top_k(g, x)), FLOAT32),
    "argmin": lambda g, x: g.GatherElements(x, g.ArgMin(x, axis=1), axis=1),
    "gather-nd": lambda g, x: emit_gather_nd(g, x, emit_top_k(g, x) % 3, emit_top_k(g, x) / 5),
    "gather-nd-negative": lambda g, x: emit_gather_nd(
        g, x, emit_top_k(g, x) % 6 - 3, emit_top_k(g, x) % 16 - 8, emit_top_k(g, x) % 5 - 5
    ),
    "gather-nd-batch": lambda g, x: emit_gather_nd(g, x, emit_top_k(g, x) / 5 - 8, batch_dims=1),
    "if": build_branches,
    "loop": build_loop,
}


@both_dtypes
@pytest.mark.parametrize("use", USES)
def test_only_the_cast_at_the_source_reads_int64(use, dtype):
    graph = narrow_and_compare(USES[use], dtype)
    assert list_int64_consumers(graph) == (["Cast"] if dtype == INT32 else [])
    casts = [node for node in graph.walk() if node.op == "Cast" and node.get_input(0).dtype == INT64]
    assert all(
        node.output.dtype == INT32 and node.get_input(0).get_producer("TopK", "ArgMax", "ArgMin") for node in casts
    )


@both_dtypes
def test_a_second_run_changes_nothing(dtype):
    graph = narrow_and_compare(USES["arithmetic"], dtype)
    once = [node.op for node in graph.walk()]
    narrow_index_values(graph, dtype)
    assert [node.op for node in graph.walk()] == once


def test_floor_division_of_indices_is_one_div():
    graph = narrow_and_compare(lambda g, x: g.cast(emit_top_k(g, x) // 7, FLOAT32))
    assert [node.op for node in graph.nodes] == ["TopK", "Cast", "Div", "Cast"]


def test_float_indices_meet_floats_without_a_cast():
    assert narrow_and_compare(USES["float"], FLOAT32).outputs[0].node.get_input(0).get_producer("ReduceSum")


def test_value_that_may_overflow_stays_int64():
    graph = narrow_and_compare(lambda g, x: emit_top_k(g, x) * 2**27 / 2**20)
    assert list_int64_consumers(graph) == ["Cast", "Mul", "Div"]


def test_dynamic_dimension_fits_int32_but_its_multiples_do_not():
    shape = (dimensions.create_named_dim("n"), dimensions.create_named_dim("m"))
    assert list_int64_consumers(
        narrow_and_compare(lambda g, x: g.cast(emit_top_k(g, x) + 1, FLOAT32), shape=shape)
    ) == ["Cast"]
    assert "Mul" in list_int64_consumers(narrow_and_compare(lambda g, x: emit_top_k(g, x) * 2, shape=shape))


def test_a_sum_that_grows_in_a_loop_stays_int64():
    def build(g, x):
        return g.Loop(lambda _, total: (None, total + emit_top_k(g, x) * 2**24), [emit_top_k(g, x)], count=20)

    assert "Add" in list_int64_consumers(narrow_and_compare(build))


def test_gather_nd_narrows_with_dynamic_dimensions():
    def build(g, x):
        return g.GatherND(x, g.stack([emit_top_k(g, x) % 3, emit_top_k(g, x) - 40], 2))

    graph = narrow_and_compare(build, shape=(dimensions.create_named_dim("n"), dimensions.create_named_dim("m")))
    assert "GatherND" not in [node.op for node in graph.nodes]


def test_an_unknown_node_still_gets_int64():
    graph = build_graph(
        lambda g, x: g.custom("Gather", [x, emit_top_k(g, x)], {}, domain="x.y", types=[Type(INT64, (3,))])
    )
    narrow_index_values(graph, INT32, True)
    assert (graph.nodes[-1].get_input(1).dtype, graph.outputs[0].dtype) == (INT64, INT64)


@both_dtypes
def test_outputs_change_dtype_only_on_request_and_only_indices(dtype):
    def build(g, x):
        values, indices = g.TopK(x * 9, 4, axis=1)
        return indices, indices % 3, indices * 2**40, g.cast(g.cast(values, INT32), INT64)

    assert [y.dtype for y in narrow_and_compare(build, dtype).outputs] == [INT64] * 4
    assert [y.dtype for y in narrow_and_compare(build, dtype, retype=True).outputs] == [dtype, dtype, INT64, INT64]


def test_indices_that_are_only_an_output_need_no_cast():
    assert [node.op for node in narrow_and_compare(emit_top_k).nodes] == ["TopK"]


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("x", [TIES, np.clip(TIES, -9, 9).astype("int32")], ids=["float", "int"])
def test_float_indices_are_exact_with_ties(x, axis, opset):
    def build(g, x):
        tops = [g.TopK(x, k, axis=axis, largest=up)[1] for k in (1, 3, x.known_size(axis)) for up in (0, 1)]
        last = {"select_last_index": 1} if opset > 11 else {}
        return [*tops, g.ArgMax(x, axis=axis), g.ArgMin(x, axis=axis, keepdims=0), g.ArgMax(x, axis=axis, **last)]

    graph = narrow_and_compare(build, FLOAT32, x, retype=True, opset=opset)
    assert {y.dtype for y in graph.outputs} == {FLOAT32}


def test_float_indices_support_dynamic_batch_and_k():
    narrow_and_compare(
        lambda g, x: emit_top_k(g, x, g.size(x, 0)), FLOAT32, retype=True, shape=(dimensions.create_named_dim("n"), 40)
    )


def test_a_nan_gives_an_index_in_range():
    graph = build_graph(lambda g, x: [*g.TopK(x, 4, axis=1), g.ArgMax(x, axis=1)], shape=(1, 4))
    narrow_index_values(graph, FLOAT32, True)
    x = np.array([[2, 1, np.nan, 2]], "float32")
    values, indices, largest = (y[0] for y in run_graph(graph, {"x": x}))
    assert indices[np.isnan(values)] == [0] and sorted(indices[~np.isnan(values)]) == [0, 1, 3]
    assert 0 <= largest[0] < 4


@pytest.mark.parametrize(
    ("size", "opset", "suggestion"),
    [
        (dimensions.create_named_dim("n"), 17, "--input-shape"),
        (2**24 + 1, 17, "--index-dtype int32"),
        (40, 10, "--opset 11"),
    ],
)
def test_float_indices_refusal_suggests_fix(size, opset, suggestion):
    with pytest.raises(PaddlemapError, match=suggestion):
        narrow_index_values(build_graph(emit_top_k, shape=(3, size), opset=opset), FLOAT32)


STEPS = {
    "add": lambda g, a, b, n: a + b,
    "sub": lambda g, a, b, n: n - a,
    "mul": lambda g, a, b, n: a * b,
    "scale": lambda g, a, b, n: a * n,
    "div": lambda g, a, b, n: a / n,
    "floor": lambda g, a, b, n: a // n,
    "mod": lambda g, a, b, n: a % n,
    "abs": lambda g, a, b, n: g.Abs(a) * g.Sign(b),
    "where": lambda g, a, b, n: g.Where(a < n, -a, b),
    "sum": lambda g, a, b, n: g.CumSum(a, 1),
    "wrap": lambda g, a, b, n: g.cast(g.cast(a, np.dtype("int8")), INT64),
}


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.sampled_from([-70000, -7, 2, 9, 2**26])), max_size=6))
def test_ranges_hold_and_narrowing_is_exact(steps):
    def build(g, x):
        values = [emit_top_k(g, x, 40)] * 2
        for name, number in steps:
            values.append(STEPS[name](g, values[-1], values[-2], number))
        return values[1:]

    graph = build_graph(build)
    ranges = RangeAnalysis(graph)
    for value, actual in zip(graph.outputs, run_graph(graph, {"x": X})):
        assert ranges[value].low <= actual.min() and actual.max() <= ranges[value].high
    narrow_and_compare(build)
