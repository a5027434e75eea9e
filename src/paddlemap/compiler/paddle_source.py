"""Compile a saved Paddle model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

from paddlemap import mappers
from paddlemap.compiler.compilation import Compilation, LoweredModel, run_passes
from paddlemap.compiler.plan import Plan
from paddlemap.compiler.recorded_options import record_options
from paddlemap.core import editing
from paddlemap.core.builder.builder import NmsForm
from paddlemap.core.errors import PaddlemapError
from paddlemap.core.lowering import driver
from paddlemap.core.lowering.refusals import LoweringError
from paddlemap.core.onnx_format.provenance import STATIC_NMS_KEY
from paddlemap.core.paddle_ir.nms_results import PADDED_NMS_OPS, can_pad_nms, has_proposals
from paddlemap.core.paddle_ir.program import Program, walk_ops
from paddlemap.core.readers.paddle.locate import ModelFiles
from paddlemap.core.readers.paddle.reader import read_program
from paddlemap.core.targets.target import EXTRACT_SUBGRAPH, NOTE, Finding
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.weights import FileTensor

_PADDING_PASS = "pad_proposals"


class PaddleSource:
    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self._unused_program: Program | None = read_program(files)
        weight_paths = {var.weight.path for var in self._unused_program.weights if isinstance(var.weight, FileTensor)}
        self.paths: list[Path] = [path for path in (files.program, files.config, *weight_paths) if path]

    def lower(self, plan: Plan) -> LoweredModel:
        """Lowering modifies a program, so each call has its own."""
        program, self._unused_program = self._unused_program or read_program(self.files), None
        options, toolkit_config = plan.options, None
        if any(
            (self.files.config, options.config, options.labels, options.preprocess, options.postprocess, options.images)
        ):
            from paddlemap.compiler import image_model

            plan, toolkit_config = image_model.fit_plan_to_task(plan, self.files, program)
        # The dictionary belongs to the whole model, so it is compared with the outputs before a subgraph is extracted.
        shapes = [var.shape for var in program.body.results if var.dtype is not None and dtypes.is_float(var.dtype)]
        lowered = lower_program(plan, program)
        is_padded = options.static_nms and any(op.name in PADDED_NMS_OPS for op in walk_ops(program.body))
        metadata = record_options(options.replace(static_nms=is_padded) if options.static_nms else options)
        if is_padded:
            metadata[STATIC_NMS_KEY] = "1"
        if toolkit_config:
            outputs = [] if options.outputs else lowered.graph.outputs
            shapes_of_outputs = (*shapes, *(value.shape for value in outputs if dtypes.is_float(value.dtype)))
            output_shapes = [tuple(shape) for shape in shapes_of_outputs if shape]
            metadata |= image_model.create_metadata(toolkit_config, lowered.graph, output_shapes, options)
        return lowered._replace(metadata=metadata)

    def compile(self, plan: Plan, until: str | None = None) -> Compilation:
        return _compile_with_padding(self.lower, plan, until)


def compile_program(plan: Plan, program: Program) -> Compilation:
    """Compile a program that has no files, and so no metadata."""
    return _compile_with_padding(partial(lower_program, program=program), plan, None)


def lower_program(plan: Plan, program: Program) -> LoweredModel:
    """Extract the requested subgraph, which modifies `program`, and lower it."""
    options, original_inputs = plan.options, {var.name for var in program.body.args}
    program = editing.extract_subgraph(program, options.inputs, options.outputs)
    ranks = {var.name: None if var.shape is None else len(var.shape) for var in program.body.args}
    # A removed input may still have a shape, as when the --outputs of an error message is added to a command.
    removed_inputs = original_inputs - ranks.keys()
    shapes = {name: shape for name, shape in options.input_shape.items() if name not in removed_inputs}
    nms_form: NmsForm = "static" if options.static_nms else "dynamic"
    if plan.pads_proposals and _PADDING_PASS not in plan.disabled_names and has_proposals(program):
        nms_form = "paddable"
    registry, create_builder = mappers.create_registry(plan.plugins), partial(plan.create_builder, nms_form=nms_form)
    graph = driver.lower_program(
        program, registry, plan.opsets, create_builder, editing.parse_input_shapes(shapes, ranks)
    )
    if not plan.target.has_constraints:
        return LoweredModel(plan, graph)
    is_paddable, findings = can_pad_nms(program), []
    if is_paddable and options.static_nms and (constraint := plan.target.static_nms):
        status, op, reason, suggestion = constraint[:4]
        suggestion = suggestion.replace(EXTRACT_SUBGRAPH, "Use --partition instead.")
        findings.append(Finding(status, "--static-nms", op, reason, suggestion, constraint.is_verified))
    names = list(editing.get_named_tensors(program))
    return LoweredModel(plan, graph, {}, names, findings, has_paddable_nms=is_paddable and not options.static_nms)


def _compile_with_padding(lower: Callable[[Plan], LoweredModel], plan: Plan, until: str | None) -> Compilation:
    """If a target's padding of proposals fails, compile without that pass, and report the reason as a finding."""
    if not plan.pads_proposals:
        return run_passes(lower(plan), until)
    from paddlemap.core.passes.legalization.padding.graphs import PaddingError

    try:
        return run_passes(lower(plan), until)
    except PaddlemapError as error:
        if isinstance(error.__cause__, PaddingError):
            reason = str(error.__cause__)
        elif isinstance(error, LoweringError) and not plan.options.static_nms:  # it may lack only the paddable form
            reason = str(error.refusals[0].error)
        else:
            raise
    if plan.options.static_nms:
        raise PaddlemapError(
            f"--static-nms cannot pad the model's region proposals: {reason}. --partition needs no padding."
        )
    lowered = lower(plan.disable_pass(_PADDING_PASS))
    suggestion = "The shapes after the region proposals depend on the data."
    finding = Finding(NOTE, "the region proposals", _PADDING_PASS, reason, suggestion, is_verified=True)
    return run_passes(lowered._replace(findings=[*lowered.findings, finding]), until)
