"""Run one ONNX node directly and through the builder."""

import numpy as np
from onnx import helper, numpy_helper

from tests.rewrites import create_graph, run_graph, run_unoptimized

REFERENCE_OPSET = 21
TOLERANCES = {"rtol": 1e-5, "atol": 1e-6}


def run_reference(op, arrays, attrs, outputs=1):
    """Run the node in ONNX Runtime, without paddlemap."""
    feed = {f"x{index}": array for index, array in enumerate(arrays)}
    names = [f"y{index}" for index in range(outputs)]
    attrs = {key: numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v for key, v in attrs.items()}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feed.items()
    ]
    node = helper.make_node(op, feed, names, **attrs)
    graph = helper.make_graph([node], op, inputs, [helper.make_empty_tensor_value_info(name) for name in names])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", REFERENCE_OPSET)], ir_version=10)
    return run_unoptimized(model.SerializeToString(), feed)


def run_emitted_nodes(g, feed, result):
    """Runs what the builder has emitted. `feed` maps its input values to arrays."""
    return run_graph(create_graph(g, feed, [result]), {value.name: array for value, array in feed.items()})[0]
