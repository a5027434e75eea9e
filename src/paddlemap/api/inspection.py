"""`inspect`: summarize a Paddle or ONNX model without copying its weights."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from onnx import GraphProto

from paddlemap.api.options import InspectOptions
from paddlemap.api.signatures import KeywordDecorators
from paddlemap.compiler.compilation import run_passes
from paddlemap.compiler.onnx_source import OnnxSource
from paddlemap.compiler.paddle_source import compile_program, lower_program
from paddlemap.compiler.plan import create_plan
from paddlemap.core import editing
from paddlemap.core.errors import PaddlemapError
from paddlemap.core.files.file_types import FileType, detect_file_type
from paddlemap.core.files.manifest import ACCELERATOR, Partition, is_manifest, read_manifest
from paddlemap.core.files.paths import PathLike
from paddlemap.core.image_tasks.config import TaskConfig, read_metadata
from paddlemap.core.image_tasks.snippets import create_snippet
from paddlemap.core.lowering.refusals import LoweringError
from paddlemap.core.onnx_format import graph_protos
from paddlemap.core.onnx_format.graph_protos import Tensor, describe_tensors
from paddlemap.core.onnx_format.provenance import read_target_name
from paddlemap.core.ops.schemas import OLDEST_OPSET
from paddlemap.core.paddle_ir.program import Op, Program, Var, flatten_ports, walk_ops
from paddlemap.core.readers.onnx.model_file import OnnxFile
from paddlemap.core.readers.onnx.partitions import open_as_one_model
from paddlemap.core.readers.paddle.locate import locate_model
from paddlemap.core.readers.paddle.reader import read_program
from paddlemap.core.readers.paddle.toolkit_config import read_config
from paddlemap.core.targets.target import Finding
from paddlemap.core.tensors import dtypes
from paddlemap.core.writer.serializer import ModelProtoBuilder
from paddlemap.options.groups import CompilerOptions
from paddlemap.options.types import check_paths


class UnsupportedOperator(NamedTuple):
    op: str
    reason: str
    locations: list[str]


class IntermediateTensor(NamedTuple):
    """A tensor that `--inputs` and `--outputs` take."""

    name: str
    dtype: str
    shape: list[int | str]
    op: str
    layer: str
    read_by: list[str]


class ImageTask(NamedTuple):
    """What the configuration beside a Paddle model, or the metadata of its export, says."""

    name: str
    labels: list[str]
    preprocessing: list[str]  # the channel order and the steps, or why they are unknown
    embeds_preprocessing: bool
    embeds_postprocessing: bool
    snippet: str  # Python code that runs a file with embedded preprocessing


class Inspection(NamedTuple):
    format: str  # "pir", "legacy" or "onnx"
    producer: str
    opset: int | None  # of an ONNX file; for a Paddle model the lowest that it converts at, if it does
    inputs: list[Tensor]
    outputs: list[Tensor]
    parameters: int
    weight_bytes: int
    operators: dict[str, int]
    unsupported: list[UnsupportedOperator]
    findings: list[Finding]
    suggested_outputs: dict[str, list[str]]  # these end the model before an NMS or an unsupported operator
    tensors: list[IntermediateTensor]
    task: ImageTask | None = None
    partitions: list[Partition] | None = None  # of a manifest


@KeywordDecorators(InspectOptions).decorate_unary
def inspect(model: PathLike, **keywords: Any) -> Inspection:
    """Describes a model, also one that cannot be converted. With `target`, finds what that would not run."""
    check_paths(model=model)
    inspect_options = InspectOptions(**keywords)
    params = inspect_options.params
    options = inspect_options.convert(CompilerOptions)
    if is_manifest(model):
        if params is not None or options.input_shape:
            raise PaddlemapError(f"{model} is a manifest of finished partitions. Omit --params and --input-shape.")
        return _inspect_manifest(Path(model), options)
    if os.path.isfile(model) and detect_file_type(Path(model)) is FileType.ONNX:
        if params is not None:
            raise PaddlemapError(f"{model} is an ONNX model, which references its weights itself. Omit --params.")
        return _inspect_onnx_model(Path(model), options)
    with locate_model(model, params) as files:
        inspection = _inspect_paddle_model(read_program(files), options)
        if files.config is None:
            return inspection
        try:
            config = read_config(files.config).config
        except PaddlemapError as error:
            config = TaskConfig(preprocessing_error=str(error))
        return inspection._replace(task=_describe_task(config, ""))


def _describe_task(config: TaskConfig, snippet: str) -> ImageTask:
    steps = (
        [config.preprocessing_error] if config.preprocessing_error else [config.channel_order, *map(repr, config.steps)]
    )
    return ImageTask(
        config.task, list(config.labels), steps, config.embeds_preprocessing, config.embeds_postprocessing, snippet
    )


def _inspect_paddle_model(program: Program, options: CompilerOptions) -> Inspection:
    body = program.body
    inputs = [_describe_var(var.name, var) for var in body.args]
    outputs = [_describe_var(name, var) for name, var in zip(program.output_names, body.results)]
    opset, findings, inferred_tensors = None, list[Finding](), dict[str, Tensor]()
    ops_by_reason: dict[tuple[str, str], dict[Op, None]] = {}
    plan = create_plan(options.replace(min_opset=OLDEST_OPSET))
    try:
        graph = lower_program(plan.disable_pass("pad_proposals"), program).graph
    except LoweringError as lowering_error:
        opset = lowering_error.required_opset
        for op, error in lowering_error.refusals:
            ops_by_reason.setdefault((op.name, str(error)), {})[op] = None
    else:
        opset, main_graph = graph.builder.opset, ModelProtoBuilder(graph, {}).model.graph
        inputs, outputs = describe_tensors(main_graph.input), describe_tensors(main_graph.output)
        inferred_tensors = {tensor.name: tensor for tensor in describe_tensors(main_graph.value_info)}
        inferred_tensors |= {var.name: tensor._replace(name=var.name) for var, tensor in zip(body.results, outputs)}
        if options.target:
            findings = compile_program(create_plan(options), program).list_findings()
    unsupported_ops = {op for ops in ops_by_reason.values() for op in ops}
    weights = [var.weight for var in program.weights if var.weight is not None]
    return Inspection(
        program.format,
        _format_paddle_version(program),
        opset,
        inputs,
        outputs,
        sum(weight.size for weight in weights),
        sum(weight.nbytes for weight in weights),
        dict(Counter(op.name for op in walk_ops(body) if op.file_index >= 0 or op.blocks).most_common()),
        [
            UnsupportedOperator(name, reason, [op.format_location() for op in ops])
            for (name, reason), ops in ops_by_reason.items()
        ],
        findings,
        _suggest_outputs(program, unsupported_ops),
        list(_list_paddle_intermediates(program, inferred_tensors)),
    )


def _format_paddle_version(program: Program) -> str:
    """A PIR file records only the version of its format, and the oldest files record no version."""
    if not any(program.version):
        return "Paddle of an unknown version"
    return f"Paddle {'.'.join(map(str, program.version))}{' or later' if len(program.version) < 3 else ''}"


def _describe_var(name: str, var: Var) -> Tensor:
    return Tensor(name, str(var.dtype or "unknown"), [dim if dim >= 0 else "?" for dim in var.shape or ()])


def _list_paddle_intermediates(
    program: Program, inferred_tensors: Mapping[str, Tensor]
) -> Iterator[IntermediateTensor]:
    extractable_vars, consumers = set(editing.get_named_tensors(program).values()), dict[Var, list[str]]()
    for op in walk_ops(program.body):
        for var in flatten_ports(op.inputs.values()) if op.file_index >= 0 else ():
            consumers.setdefault(var, []).append(op.name)
    for op in program.body.ops:
        for var in flatten_ports(op.results):
            if var in extractable_vars and not var.is_lod and (op.file_index >= 0 or op.blocks):
                tensor = inferred_tensors.get(var.name) or _describe_var(var.name, var)
                yield IntermediateTensor(*tensor, op.name, op.layer, list(dict.fromkeys(consumers.get(var, ()))))


def _suggest_outputs(program: Program, unsupported_ops: set[Op]) -> dict[str, list[str]]:
    """For the first NMS or unsupported operator of each type, return its input-dependent operands."""
    input_dependent_vars, suggested_outputs = set(program.body.args), dict[str, list[str]]()
    for op in program.body.ops:
        operands = [var for var in flatten_ports(op.inputs.values()) if var in input_dependent_vars]
        if operands or op.blocks:
            input_dependent_vars.update(flatten_ports(op.results))
        if (op in unsupported_ops or "nms" in op.name) and (
            names := [v.name for v in operands if v not in program.body.args and not v.is_lod]
        ):
            suggested_outputs.setdefault(op.name, names)
    return suggested_outputs


def _inspect_onnx_model(path: Path, options: CompilerOptions) -> Inspection:
    file = OnnxFile(path)
    model, main_graph, findings = file.model, file.model.graph, list[Finding]()
    inferred_graph = main_graph
    nodes = list(graph_protos.walk_nodes(main_graph))
    weights = [*main_graph.initializer, *(a.t for node in nodes if node.op_type == "Constant" for a in node.attribute)]
    weight_sizes = [
        (math.prod(weight.dims), dtypes.from_onnx(weight.data_type).itemsize) for weight in weights if weight.data_type
    ]
    operators = Counter(f"{node.domain}::{node.op_type}" if node.domain else node.op_type for node in nodes)
    if options.target or options.input_shape:
        lowered = OnnxSource(path).lower(create_plan(options))
        inferred_graph = ModelProtoBuilder(lowered.graph, {}).model.graph
        findings = run_passes(lowered).list_findings()
    config = read_metadata(metadata := graph_protos.get_metadata(model))
    input_names = [value.name for value in graph_protos.get_graph_inputs(main_graph)]
    outputs, target = describe_tensors(main_graph.output), read_target_name(metadata)
    return Inspection(
        "onnx",
        f"{model.producer_name} {model.producer_version}".strip() or "an unnamed producer",
        graph_protos.get_opset(model),
        describe_tensors(graph_protos.get_graph_inputs(inferred_graph)),
        describe_tensors(inferred_graph.output),
        sum(count for count, _ in weight_sizes),
        sum(count * item_size for count, item_size in weight_sizes),
        dict(operators.most_common()),
        [],
        findings,
        {},
        list(_list_onnx_intermediates(main_graph, inferred_graph)),
        _describe_task(config, create_snippet(config, str(path), input_names, outputs, target)) if config else None,
    )


def _inspect_manifest(path: Path, options: CompilerOptions) -> Inspection:
    """Describe the partitions as one model. The findings are those of the accelerator's."""
    with open_as_one_model(path) as joined_path:
        inspection = _inspect_onnx_model(joined_path, options.replace(target=None))
    partitions = read_manifest(path).partitions
    findings = [
        finding
        for partition in partitions
        if partition.device == ACCELERATOR
        for finding in _inspect_onnx_model(path.with_name(partition.file), options).findings
    ]
    return inspection._replace(findings=findings, partitions=partitions)


def _list_onnx_intermediates(graph: GraphProto, inferred_graph: GraphProto) -> Iterator[IntermediateTensor]:
    inferred_tensors = {
        tensor.name: tensor for tensor in describe_tensors((*inferred_graph.value_info, *inferred_graph.output))
    }
    consumers: dict[str, dict[str, None]] = {}
    for node in graph_protos.walk_nodes(graph):
        for name in node.input:
            consumers.setdefault(name, {})[node.op_type] = None
    for node in graph.node:
        for name in filter(None, node.output) if node.op_type != "Constant" else ():
            tensor = inferred_tensors.get(name) or Tensor(name, "unknown", [])
            yield IntermediateTensor(*tensor, node.op_type, node.name, list(consumers.get(name, ())))
