"""Map the tensors of an ONNX file to the variables of its Paddle model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from paddlemap.core import editing
from paddlemap.core.editing import ShapeSpec
from paddlemap.core.errors import PaddlemapError
from paddlemap.core.onnx_format.graph_protos import Tensor
from paddlemap.core.paddle_ir.program import Program, Var, flatten_ports
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.dtypes import Array
from paddlemap.verification import operators
from paddlemap.verification.inputs import Input, is_shape_compatible
from paddlemap.verification.onnx_runner import OnnxRunner


class TensorMapping(NamedTuple):
    inputs: list[Input]
    outputs: list[tuple[str, Var]]
    intermediates: dict[Var, str]  # every tensor that can be read on both sides
    image: Array | None = None  # the only input of a file with embedded preprocessing


def map_tensors(
    program: Program, onnx: OnnxRunner, input_shape: Mapping[str, ShapeSpec], image: Array | None = None
) -> TensorMapping:
    """Match by name, which also works for an extracted subgraph, or else by index.

    With `image`, the file computes Paddle's inputs itself. For a file with embedded postprocessing, the outputs are
    the last tensors that both models have.
    """
    is_postprocessed = onnx.task_config is not None and onnx.task_config.embeds_postprocessing
    body, renamed = program.body, onnx.provenance.renamed
    vars_by_name = editing.get_named_tensors(program) | dict(zip(program.output_names, body.results))

    def match_vars(onnx_tensors: Sequence[Tensor], paddle_vars: list[Var], direction: str) -> list[Var]:
        names = [renamed.get(tensor.name, tensor.name) for tensor in onnx_tensors]
        unknown_names = [name for name in names if name not in vars_by_name]
        if unknown_names and len(names) != len(paddle_vars):
            raise _create_mismatch_error(
                onnx,
                f"has {len(names)} {direction}s to the Paddle model's {len(paddle_vars)}, "
                f"which lacks {unknown_names[0]!r}",
            )
        return paddle_vars if unknown_names else [vars_by_name[name] for name in names]

    fed_vars = match_vars(onnx.inputs, body.args, "input") if image is None else body.args
    results = body.results if is_postprocessed else match_vars(onnx.outputs, body.results, "output")
    ops = operators.find_upstream_ops(program, results, fed_vars)
    if missing := [var for op in ops for var in operators.get_operands(op) if var in body.args and var not in fed_vars]:
        raise _create_mismatch_error(onnx, f"lacks the input {missing[0].name!r}")
    if image is None:
        inputs = [_create_input(tensor, var, onnx) for tensor, var in zip(onnx.inputs, fed_vars)]
    else:
        inputs = get_declared_inputs(program)
    outputs = [] if is_postprocessed else [(tensor.name, var) for tensor, var in zip(onnx.outputs, results)]
    task_names = {tensor.name for tensor in onnx.outputs if is_postprocessed}
    names = {renamed.get(name, name): name for name in onnx.intermediate_names if name not in task_names}
    names |= {var.name: name for name, var in outputs if onnx.intermediate_names}
    intermediates = {
        var: names[var.name]
        for op in ops
        for var in flatten_ports(op.results)
        if var.name in names and var.used and var not in fed_vars and not (var.is_array or var.is_lod)
        if var.dtype is not None and var.dtype.kind != "c" and (op.file_index >= 0 or op.blocks)
    }
    if is_postprocessed:
        tail_ops = operators.find_upstream_ops(program, {*results} - intermediates.keys(), intermediates)
        last_vars = dict.fromkeys([*results, *(var for op in tail_ops for var in operators.get_operands(op))])
        if not (outputs := [(intermediates[var], var) for var in last_vars if var in intermediates]):
            raise _create_mismatch_error(onnx, "has none of the Paddle model's tensors")
    return TensorMapping(_apply_input_shapes(inputs, input_shape), outputs, intermediates, image)


def get_declared_inputs(program: Program) -> list[Input]:
    """Return the inputs that the Paddle model declares."""
    return [
        Input(var.name, var, var.dtype or dtypes.FLOAT32, [dim if dim >= 0 else "?" for dim in var.shape or ()])
        for var in program.body.args
    ]


def _create_input(tensor: Tensor, var: Var, onnx: OnnxRunner) -> Input:
    if var.dtype is None or tensor.dtype not in dtypes.BY_NAME:
        raise _create_mismatch_error(onnx, f"takes {tensor.dtype} as {tensor.name}")
    return Input(
        tensor.name, var, var.dtype, [dim if isinstance(dim, str) or dim >= 0 else "?" for dim in tensor.shape]
    )


def _apply_input_shapes(inputs: list[Input], requested_shapes: Mapping[str, ShapeSpec]) -> list[Input]:
    shapes = editing.parse_input_shapes(
        requested_shapes, {model_input.name: len(model_input.shape) for model_input in inputs}
    )
    shaped_inputs = []
    for model_input in inputs:
        requested_shape = [
            dim if isinstance(dim, int) else dimensions.get_dim_name(dim) or "?"
            for dim in shapes.get(model_input.name, ())
        ]
        if requested_shape and not is_shape_compatible(requested_shape, model_input.shape):
            raise PaddlemapError(
                f"The input {model_input.name} has the shape {model_input.shape}, so it cannot take {requested_shape}."
            )
        merged_shape = [
            declared_dim if isinstance(declared_dim, int) else requested_dim
            for declared_dim, requested_dim in zip(model_input.shape, requested_shape or model_input.shape)
        ]
        shaped_inputs.append(model_input._replace(shape=merged_shape))
    return shaped_inputs


def _create_mismatch_error(onnx: OnnxRunner, problem: str) -> PaddlemapError:
    return PaddlemapError(f"{onnx.path} {problem}. Check that it was made from this model.")
