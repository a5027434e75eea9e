"""Tests against live Paddle: save a function as a model, export it, and compare ONNX Runtime with Paddle.

Paddle 3 saves PIR and Paddle 2.6 saves the legacy format, so one table tests both readers:

    @parametrize_rows(
        Row("relu", paddle.nn.functional.relu, random_floats(2, 3)),
        Row("topk", lambda x: paddle.topk(x, 2), random_floats(3, 5), since="3.0"),
    )
    def test_operator(row):
        row.check()

Take `paddle` from this module: Paddle 2.6 can crash if it is imported before zlib.
"""

import re
import sys
import tempfile
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import paddle
import pytest

import paddlemap
from paddlemap.core.errors import PaddlemapError
from paddlemap.runtimes.onnx_runtime import create_session
from paddlemap.verification.comparison import assert_tensors_close
from tests.rewrites import OLD_RUNTIME

ROW_OPSETS = (7, 11, 13, None, 23)


def _parse_version(text):
    return tuple(int(number) for number in re.findall(r"\d+", text)[:3])


PADDLE_VERSION = _parse_version(paddle.__version__)
SAVES_PIR = PADDLE_VERSION >= (3,)


def _create_generator(*arguments):
    return np.random.default_rng(zlib.crc32(repr(arguments).encode()))


def random_floats(*shape, low=-2.0, high=2.0, dtype="float32", seed=0):
    """Uniform values that depend on the arguments alone. Give `seed` to get another array of the same kind."""
    return np.asarray(_create_generator(shape, low, high, seed).uniform(low, high, shape), dtype)


def random_ints(*shape, low=-5, high=6, dtype="int64", seed=0):
    """Integers from `low` up to, but without, `high`."""
    return np.asarray(_create_generator(shape, low, high, seed).integers(low, high, shape), dtype)


def random_bools(*shape, seed=0):
    return random_ints(*shape, low=0, high=2, dtype="bool", seed=seed)


def append_legacy_op(type, inputs, attrs=None, outputs=None):
    """Append a legacy operator by name, under Paddle 2.6.

    `outputs` maps each port to a dtype or a list of dtypes; given as names alone, the ports take the first input's
    dtype. Returns the variable of a single port (by default "Out"), or a list with one item for each port.
    """
    helper = paddle.base.layer_helper.LayerHelper(type)
    if not isinstance(outputs, dict):
        ports = [outputs] if isinstance(outputs, str) else outputs or ["Out"]
        input_variables = paddle.utils.flatten(list(inputs.values()))
        outputs = dict.fromkeys(ports, input_variables[0].dtype if input_variables else "float32")
    create_variable = helper.create_variable_for_type_inference
    results = {
        port: [create_variable(d) for d in dtype] if isinstance(dtype, list) else create_variable(dtype)
        for port, dtype in outputs.items()
    }
    helper.append_op(type=type, inputs=inputs, outputs=results, attrs=attrs or {})
    variables = list(results.values())
    return variables[0] if len(variables) == 1 else variables


def create_feed(inputs):
    """The inputs under the names that `save_model` gives them: x0, x1 and so on."""
    return {f"x{index}": np.asarray(value) for index, value in enumerate(inputs)}


def save_model(fn, inputs, directory, dynamic=False, dygraph=False):
    """Save `fn(*inputs)` as DIRECTORY/model and return the program's path.

    `dynamic` is False, True (all dimensions are dynamic), or for each input True, False or its dynamic axes.
    `dygraph` goes through paddle.jit, which Python control flow and ready-made Layers need, and is slower.
    """
    feed = create_feed(inputs)
    dynamic_axes = [dynamic] * len(feed) if isinstance(dynamic, bool) else dynamic
    specs = [
        paddle.static.InputSpec(_get_declared_shape(value.shape, axes), value.dtype.name, name)
        for (name, value), axes in zip(feed.items(), dynamic_axes, strict=True)
    ]
    prefix = str(Path(directory) / "model")
    paddle.seed(0)
    (_save_dygraph if dygraph else _save_static)(fn, specs, prefix)
    return Path(prefix + (".json" if SAVES_PIR else ".pdmodel"))


def _get_declared_shape(shape, axes):
    axes = range(len(shape)) if axes is True else [axis % len(shape) for axis in axes or ()]
    return [-1 if axis in axes else size for axis, size in enumerate(shape)]


@contextmanager
def _static_mode():
    paddle.enable_static()
    try:
        with paddle.static.scope_guard(paddle.static.Scope()), paddle.utils.unique_name.guard():
            yield
    finally:
        paddle.disable_static()


def _save_static(fn, specs, prefix):
    with _static_mode():
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            variables = [paddle.static.data(spec.name, spec.shape, spec.dtype) for spec in specs]
            results = paddle.utils.flatten(fn(*variables))
            executor = paddle.static.Executor(paddle.CPUPlace())
            executor.run(startup)
            paddle.static.save_inference_model(prefix, variables, results, executor, program=main)


def _save_dygraph(fn, specs, prefix):
    try:
        _trace_and_save(fn, specs, prefix)
    except ValueError as error:
        # Paddle 3 intermittently traces an output that is not in the program, before any paddlemap code runs.
        if "Not found key in IRMapping" not in str(error):
            raise
        _trace_and_save(fn, specs, prefix)


def _trace_and_save(fn, specs, prefix):
    if isinstance(fn, paddle.nn.Layer):
        fn.eval()
    else:
        fn = paddle.jit.to_static(fn, input_spec=specs, full_graph=True)
    # Paddle 3 remembers in-place writes by address, and would apply a freed program's to a new one.
    if recorder := sys.modules.get("paddle.jit.dy2static.parameter_recorder"):
        recorder._global_inplace_map.params_dict.clear()
    paddle.jit.save(fn, prefix, input_spec=specs)


def run_paddle(program, feed):
    """The outputs of the saved model, with Paddle's optimizations off."""
    params = Path(program).with_suffix(".pdiparams")
    config = paddle.inference.Config(str(program), str(params) if params.exists() else "")
    config.disable_gpu()
    config.disable_glog_info()
    config.disable_mkldnn()
    config.switch_ir_optim(False)
    predictor = paddle.inference.create_predictor(config)
    for name in predictor.get_input_names():
        predictor.get_input_handle(name).copy_from_cpu(np.array(feed[name], order="C"))
    predictor.run()
    return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]


def run_onnx(model, feed):
    """The outputs of an ONNX file, or of its bytes, in ONNX Runtime."""
    try:
        session = create_session(model, thread_count=1)
        return session.run(None, {value.name: feed[value.name] for value in session.get_inputs()})
    except Exception as error:
        if OLD_RUNTIME and "onnxruntime" in type(error).__module__:
            pytest.skip(f"this runtime cannot run it: {error}")
        raise


def assert_close(actual, expected, tolerance=1e-4, compare="values"):
    """Compare two arrays, or two lists of arrays. Dtypes, shapes and integers must be equal.

    A float may be off by `tolerance` times the sum of its own magnitude and the mean magnitude of its tensor.
    "rows" takes the rows in any order, with a mean for each column; "shape" leaves the values out.
    """
    assert compare in ("values", "rows", "shape")
    actual, expected = (list(side) if isinstance(side, list | tuple) else [side] for side in (actual, expected))
    assert len(actual) == len(expected), f"{len(actual)} outputs instead of {len(expected)}"
    for index, (actual_array, expected_array) in enumerate(zip(map(np.asarray, actual), map(np.asarray, expected))):
        if compare == "shape":
            actual_array, expected_array = np.zeros_like(actual_array), np.zeros_like(expected_array)
        assert_tensors_close(
            actual_array,
            expected_array,
            rtol=tolerance,
            atol=1e-12,
            mean_rtol=tolerance,
            any_row_order=compare == "rows",
            name=f"output {index}",
        )


def assert_declared_shapes(model, outputs):
    """Assert that the rank and static dimensions that `model` declares for its outputs match `outputs`."""
    for declared, value in zip(model.graph.output, outputs, strict=True):
        dims = declared.type.tensor_type.shape.dim
        sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in dims]
        is_correct = len(sizes) == value.ndim and all(
            size in (None, actual_size) for size, actual_size in zip(sizes, value.shape)
        )
        assert is_correct, f"{declared.name} is declared as {sizes} but is {list(value.shape)}"


def check(
    fn, *inputs, opsets=(None,), dynamic=True, compare="values", refuses=None, dygraph=False, tolerance=1e-4, **options
):
    """Export `fn` at each opset, with static and then with `dynamic` dimensions, and compare with Paddle.

    An explicit opset may be refused with "needs opset N" if N is higher and works. With `refuses`, every export must
    instead fail with a message that matches. Returns the last model exported, for assertions about its graph.
    """
    feed = create_feed(inputs)
    has_sizes = any(value.ndim for value in feed.values())
    model = None
    for dynamic_axes in (False, dynamic) if dynamic and has_sizes else (False,):
        with tempfile.TemporaryDirectory() as directory:
            program, onnx_path = (
                save_model(fn, inputs, directory, dynamic_axes, dygraph),
                Path(directory) / "model.onnx",
            )
            expected = None if refuses else run_paddle(program, feed)
            pending, suggested_opsets = list(opsets), set()
            for opset in pending:
                print(f"opset={opset}, dynamic={dynamic_axes}")  # pytest shows the last of these beside a failure
                try:
                    onnx_path.write_bytes(paddlemap.export(program, opset=opset, **options))  # without fsync
                except PaddlemapError as error:
                    if refuses and re.search(refuses, str(error)):
                        continue
                    required_opset = max(map(int, re.findall(r"needs opset (\d+)", str(error))), default=0)
                    if opset is None or required_opset <= opset or opset in suggested_opsets:
                        raise
                    suggested_opsets.add(required_opset)
                    if required_opset not in pending:
                        pending.append(required_opset)
                    continue
                assert not refuses, f"exported, instead of refusing with {refuses!r}"
                model = onnx.load(onnx_path)
                onnx.checker.check_model(model, full_check=True)
                actual = run_onnx(onnx_path, feed)
                assert_close(actual, expected, tolerance, compare)
                assert_declared_shapes(model, actual)
    return model


class Row:
    """One call of `check`, for Paddle versions from `since` up to, but without, `until`."""

    def __init__(self, name, fn, *inputs, since=None, until=None, **options):
        self.name, self.fn, self.inputs = name, fn, inputs
        self.applies = _parse_version(since or "0") <= PADDLE_VERSION and (
            not until or _parse_version(until) > PADDLE_VERSION
        )
        self.options = {"opsets": ROW_OPSETS, **options}

    def check(self, **options):
        return check(self.fn, *self.inputs, **(self.options | options))


def parametrize_rows(*table):
    """A decorator that runs a test with each `row` of the table that applies to the installed Paddle."""
    skip_mark = pytest.mark.skip(reason=f"not for Paddle {paddle.__version__}")
    return pytest.mark.parametrize(
        "row", [pytest.param(row, id=row.name, marks=() if row.applies else skip_mark) for row in table]
    )
