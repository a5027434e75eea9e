"""Run a graph before and after a pass. Needs no Paddle."""

import zlib
from collections import Counter

import numpy as np
import onnxruntime

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Value
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.writer import model_writer
from paddlemap.core.writer.serializer import ModelProtoBuilder
from paddlemap.runtimes.onnx_runtime import create_session
from paddlemap.verification.comparison import assert_tensors_close

# The last release for Python 3.10. Its bugs would fail some tests.
OLD_RUNTIME = tuple(map(int, onnxruntime.__version__.split(".")[:2])) <= (1, 23)


def random_floats(*shape, seed=0, low=-1.0):
    return np.random.default_rng(zlib.crc32(repr((shape, seed)).encode())).uniform(low, 1, shape).astype("float32")


def add_conv(g, x, outputs, kernel=1, seed=0, bias=True, group=1, **attrs):
    weight = random_floats(outputs, x.known_size(1) // group, kernel, kernel, seed=seed)
    return g.Conv(x, weight, random_floats(outputs, seed=seed) if bias else None, group=group, **attrs)


def assert_same_tensor(actual, expected, rtol=1e-7, atol=0):
    """The tolerances apply only to floats."""
    assert_tensors_close(np.asarray(actual), np.asarray(expected), rtol=rtol, atol=atol)


def create_graph(g, inputs, outputs):
    graph = Graph(g, list(inputs), g.nodes, list(outputs))
    graph.output_names = [f"y{index}" for index in range(len(graph.outputs))]
    graph.prune()
    return graph


def run_graph(graph, feed):
    model_builder = ModelProtoBuilder(graph, {})
    model_writer.check_model(model_builder)
    return run_unoptimized(model_writer.serialize_model(model_builder), feed)


def run_unoptimized(model, feed):
    return create_session(model, thread_count=1, optimize=False).run(None, feed)


def apply_and_verify(apply, build, *shapes, unknown=(0,), opset=17):
    """Assert that `apply` changes no output. Return the operator counts, or None if the graph is unchanged."""
    g = Builder(opset)
    feed = {f"x{i}": random_floats(*shape, seed=i + 100) for i, shape in enumerate(shapes)}
    declared_shapes = [
        tuple(dimensions.create_named_dim(f"n{a}_{n}") if a in unknown else n for a, n in enumerate(shape))
        for shape in shapes
    ]
    inputs = [g.add_input(dtypes.FLOAT32, shape, name) for shape, name in zip(declared_shapes, feed)]
    results = build(g, *inputs)
    graph = create_graph(g, inputs, [results] if isinstance(results, Value) else results)
    nodes, expected_outputs = list(graph.walk()), run_graph(graph, feed)
    apply(graph)
    for actual, expected in zip(run_graph(graph, feed), expected_outputs, strict=True):
        assert_same_tensor(actual, expected, rtol=5e-5, atol=5e-5 * np.abs(expected).mean())
    return None if list(graph.walk()) == nodes else Counter(node.op for node in graph.walk())
