"""Small ONNX files from text, run before and after `optimize`."""

from collections import Counter

import numpy as np
import onnx

import paddlemap
from paddlemap.runtimes.onnx_runtime import create_session
from tests.rewrites import assert_same_tensor, random_floats


def parse_model(text, opset=17, ir=8, functions="", **weights):
    imports = f'["": {opset}, "com.microsoft": 1, "local": 1]'
    model = onnx.parser.parse_model(f"<ir_version: {ir}, opset_import: {imports}> {text} {functions}")
    for node in model.graph.node:
        if not node.domain:
            node.ClearField("domain")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def save_model(model, directory, name="in.onnx"):
    (directory / name).write_bytes(model.SerializeToString())
    return directory / name


def optimize_model(model, directory, **options):
    return onnx.load_from_string(paddlemap.optimize(save_model(model, directory), **options))


def run_model(model, feed):
    return create_session(model.SerializeToString(), thread_count=1, optimize=False).run(None, feed)


def generate_feed(model):
    """Generate random data for each float32 input, with 3 for each dynamic dimension."""
    tensors = {info.name: info.type.tensor_type for info in model.graph.input}
    shapes = {name: [dim.dim_value or 3 for dim in t.shape.dim] for name, t in tensors.items() if t.elem_type == 1}
    return {name: random_floats(*shape, seed=name) for name, shape in shapes.items()}


def optimize_and_compare(model, directory, feed=None, **options):
    """Return the optimized model, after asserting that its outputs equal the original's."""
    feed = generate_feed(model) | (feed or {})
    result = optimize_model(model, directory, **options)
    for actual, expected in zip(run_model(result, feed), run_model(model, feed), strict=True):
        if np.asarray(expected).dtype == np.float32:
            assert_same_tensor(actual, expected, rtol=1e-5, atol=1e-6)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)
    return result


def count_operators(model):
    return Counter(node.op_type for node in model.graph.node)
