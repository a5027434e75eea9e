"""Check a mapper against a numpy function or against Paddle, at every opset. Needs onnxruntime.

Each check exports with static shapes and again with a dynamic first dimension, and raises AssertionError on a
mismatch. It skips opsets below the mapper's minimum, and returns the opsets that it ran.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from paddlemap.compiler import layers
from paddlemap.compiler.paddle_source import compile_program
from paddlemap.compiler.plan import create_plan
from paddlemap.core.builder.builder import Builder
from paddlemap.core.lowering.refusals import LoweringError
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.ops.schemas import NEWEST_OPSET, OLDEST_OPSET
from paddlemap.core.paddle_ir.liveness import eliminate_dead_code
from paddlemap.core.paddle_ir.program import Block, Op, Port, Program, Var, flatten_ports
from paddlemap.core.paddle_ir.signatures import get_signature
from paddlemap.core.readers.paddle.locate import locate_model
from paddlemap.core.readers.paddle.reader import read_program
from paddlemap.core.tensors.dtypes import FLOAT32, Array
from paddlemap.core.writer import model_writer
from paddlemap.core.writer.serializer import ModelProtoBuilder
from paddlemap.options.groups import CompilerOptions
from paddlemap.options.types import Plugin
from paddlemap.runtimes.onnx_runtime import create_session
from paddlemap.verification.comparison import assert_tensors_close


def _is_opset_supported(opset: int) -> bool:
    g = Builder(opset)
    x = g.add_input(FLOAT32, (1,), "x")
    graph = Graph(g, [x], g.nodes, [-x])
    graph.output_names = ["y"]
    try:
        create_session(model_writer.serialize_model(ModelProtoBuilder(graph, {})), thread_count=1)
    except Fail:
        return False
    return True


# The opsets that the installed ONNX Runtime supports.
OPSETS = range(OLDEST_OPSET, next(filter(_is_opset_supported, range(NEWEST_OPSET, 0, -1))) + 1)


def check_mapper(
    op: str,
    inputs: Mapping[str, Any] | Sequence[Any],
    attributes: Mapping[str, Any] | None = None,
    *,
    expected: Callable[..., Any] | None = None,
    plugins: Sequence[Plugin] = (),
    opsets: Iterable[int] = OPSETS,
    tolerance: float = 1e-4,
) -> list[int]:
    """Check one operator against `expected(*inputs, **attributes)`. An input is an array, a list of arrays, or None.

    Without `expected`, Paddle's own kernel for the operator gives the results.
    """
    op_signature, attrs = get_signature(op), dict(attributes or {})
    if not isinstance(inputs, Mapping):
        inputs = dict(zip(op_signature.inputs if op_signature else (f"x{i}" for i in range(len(inputs))), inputs))
    results = expected(*inputs.values(), **attrs) if expected else _run_paddle_kernel(op, inputs, attrs)
    results = results if isinstance(results, tuple) else (results,)
    feed: dict[str, Array] = {}
    expected_outputs: dict[str, Array] = {}
    ports = {
        name: _create_port(name, value, feed) for name, value in inputs.items() if value is not None or not op_signature
    }
    operator = Op(
        op, ports, attrs, [_create_port(f"result{i}", result, expected_outputs) for i, result in enumerate(results)]
    )
    operator.is_custom, operator.defaults = op_signature is None, op_signature.defaults if op_signature else {}
    body = Block(flatten_ports(ports.values()), [operator], flatten_ports(operator.results))
    eliminate_dead_code(body)
    program = Program(body, list(expected_outputs), [], "pir", (3, 3), {})
    return _check_program(program, feed, list(expected_outputs.values()), plugins, opsets, tolerance)


def _run_paddle_kernel(op: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> tuple[Any, ...]:
    import paddle

    signature = get_signature(op, includes_newer_ops=(int(paddle.version.major), int(paddle.version.minor)) > (3, 3))
    if signature is None or not hasattr(paddle._C_ops, op):
        raise ValueError(f"Paddle {paddle.__version__} has no kernel called {op}. Give `expected`.")

    def convert_input(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(convert_input, value)]
        return None if value is None else paddle.to_tensor(value)

    def convert_result(value: Any) -> Any:
        is_present = isinstance(value, paddle.Tensor) and value._is_initialized()
        return [*map(convert_result, value)] if isinstance(value, list) else value.numpy() if is_present else None

    attributes = {
        **signature.defaults,
        **attrs,
        **{name: inputs[name].tolist() for name in inputs.keys() & signature.attributes},
    }
    with paddle.base.dygraph.guard():
        tensors = [convert_input(inputs.get(name)) for name in signature.inputs]
        results = getattr(paddle._C_ops, op)(*tensors, *map(attributes.get, signature.attributes))
    is_single = len(signature.results) == 1 or isinstance(results, paddle.Tensor)
    return tuple(map(convert_result, [results] if is_single else results))


def check_layer(
    layer: Any, *inputs: Array, plugins: Sequence[Plugin] = (), opsets: Iterable[int] = OPSETS, tolerance: float = 1e-4
) -> list[int]:
    """Check a `paddle.nn.Layer`, or a function of Paddle tensors, against Paddle's results."""
    import paddle

    feed = {f"x{i}": np.asarray(array) for i, array in enumerate(inputs)}
    specs = [
        paddle.static.InputSpec(_make_batch_dynamic(array.shape), array.dtype.name, name)
        for name, array in feed.items()
    ]
    saveable = layer if isinstance(layer, paddle.nn.Layer) else paddle.jit.to_static(layer, specs, full_graph=True)
    with layers.save_temporarily(saveable, specs) as prefix, locate_model(prefix) as files:
        results = paddle.jit.load(str(prefix))(*map(paddle.to_tensor, feed.values()))
        expected_outputs = [tensor.numpy() for tensor in paddle.utils.flatten(results)]
        return _check_program(read_program(files), feed, expected_outputs, plugins, opsets, tolerance)


def _make_batch_dynamic(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape and (-1, *shape[1:])


def _create_port(name: str, value: Any, arrays: dict[str, Array]) -> Port:
    if isinstance(value, list):
        return flatten_ports(_create_port(f"{name}.{i}", item, arrays) for i, item in enumerate(value))
    if value is None:
        return None
    array = arrays[name] = np.asarray(value)
    return Var(name, array.dtype, _make_batch_dynamic(array.shape))


def _check_program(
    program: Program,
    feed: dict[str, Array],
    expected_outputs: list[Array],
    plugins: Sequence[Plugin],
    opsets: Iterable[int],
    tolerance: float,
) -> list[int]:
    feed = {var.name: feed[var.name] for var in program.body.args}
    passed_opsets, last_error = [], None
    for opset in opsets:
        try:
            for shapes in ({name: array.shape for name, array in feed.items()}, {}):
                actual_outputs = _run_program(
                    program, feed, CompilerOptions(opset=opset, plugins=plugins, input_shape=shapes)
                )
                context = f"at opset {opset}, with {'static' if shapes else 'dynamic'} shapes"
                for index, (actual, expected) in enumerate(zip(actual_outputs, expected_outputs, strict=True)):
                    name = f"result {index} {context}"
                    assert_tensors_close(actual, expected, rtol=tolerance, mean_rtol=tolerance, name=name)
        except LoweringError as error:
            if error.required_opset is None:
                raise
            last_error = error
        else:
            passed_opsets.append(opset)
    if last_error and not passed_opsets:
        raise last_error
    return passed_opsets


def _run_program(program: Program, feed: dict[str, Array], options: CompilerOptions) -> list[Array]:
    model_builder = compile_program(create_plan(options), program).proto_builder
    model_writer.check_model(model_builder)
    return list(create_session(model_writer.serialize_model(model_builder), thread_count=1).run(None, feed))
