"""ONNX's own node tests, for a spread of operators. Generating all of them takes too long."""

from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.case import node

from paddlemap import PaddlemapError
from paddlemap.core.ops.schemas import NEWEST_RUNTIME_OPSET
from paddlemap.core.targets import TARGET_NAMES
from tests.onnx_files import optimize_model, run_model

MODULES = (
    "batch_normalization clip conv gather if_ loop lstm pad reducesum reshape scan slice softmax split squeeze topk"
).split()


@cache
def generate_cases(module):
    """Importing a module generates its cases, from a fixed seed."""
    start = len(node._NodeTestCases)
    pytest.importorskip(f"{node.__name__}.{module}")
    return node._NodeTestCases[start:]


@cache
def get_runnable_cases(module):
    return [case for case in generate_cases(module) if is_runnable(case)]


def is_runnable(case):
    """Whether it takes only tensors, and ONNX Runtime can load it as it is."""
    try:
        onnxruntime.InferenceSession(case.model.SerializeToString())
    except Exception:
        return False
    return all(info.type.HasField("tensor_type") for info in (*case.model.graph.input, *case.model.graph.output))


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize("constants_from", [0, 1, None])
def test_optimized_outputs_match_onnx_test_data(tmp_path, module, constants_from):
    if not get_runnable_cases(module):
        pytest.skip("this onnx writes them at an opset that this runtime lacks")
    for case in get_runnable_cases(module):
        model, (inputs, expected) = onnx.ModelProto(), case.data_sets[0]
        model.CopyFrom(case.model)
        model.ir_version = max(model.ir_version, 4)
        feed = {info.name: np.asarray(array) for info, array in zip(model.graph.input, inputs)}
        for info in [] if constants_from is None else model.graph.input[constants_from:]:
            model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(info.name), info.name))
            model.graph.input.remove(info)
        for actual, expected_array in zip(run_model(optimize_model(model, tmp_path), feed), expected, strict=True):
            np.testing.assert_allclose(actual, expected_array, rtol=case.rtol, atol=1e-6)


def convert_to_arrays(values):
    return [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values]


@pytest.mark.parametrize("module", ["dequantizelinear", "quantizelinear", "gemm", "scatternd", "swish", "reducemax"])
def test_another_opset_or_target_is_correct_or_refused(tmp_path, module):
    choices = [{"opset": opset} for opset in (7, 11, 13, 18, 19, 21, 25, NEWEST_RUNTIME_OPSET)]
    choices += [{"target": name} for name in TARGET_NAMES if not name.startswith("onnx")]
    checked_count = 0
    for case in generate_cases(module):
        inputs, expected = map(convert_to_arrays, case.data_sets[0])
        if "expanded" in case.name or not all(array.dtype.isbuiltin == 1 for array in (*inputs, *expected)):
            continue
        feed = {info.name: array for info, array in zip(case.model.graph.input, inputs)}
        for options in choices:
            try:
                result = optimize_model(case.model, tmp_path, **options)
            except PaddlemapError:
                continue
            onnx.checker.check_model(result, full_check=True)
            if result.opset_import[0].version != case.model.opset_import[0].version:
                checked_count += 1
                for actual, array in zip(run_model(result, feed), expected, strict=True):
                    np.testing.assert_allclose(actual, array, 1e-3, 1e-6, err_msg=f"{case.name} with {options}")
    assert checked_count >= 5
