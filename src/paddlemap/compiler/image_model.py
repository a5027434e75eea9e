"""Apply a toolkit's configuration to an export: its metadata, `preprocess` and `postprocess`."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from paddlemap.compiler.plan import Plan
from paddlemap.core import editing
from paddlemap.core.errors import InvalidOptionError, PaddlemapError
from paddlemap.core.image_tasks.config import TEXT_DETECTION, TaskConfig, find_image_input, write_metadata
from paddlemap.core.image_tasks.steps import count_channels, get_static_size
from paddlemap.core.lowering.driver import Opsets
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.paddle_ir.program import Program
from paddlemap.core.readers.paddle.locate import ModelFiles
from paddlemap.core.readers.paddle.toolkit_config import CONFIG_SUGGESTION, ToolkitConfig, load_config
from paddlemap.options.groups import CompilerOptions


def fit_plan_to_task(plan: Plan, files: ModelFiles, program: Program) -> tuple[Plan, ToolkitConfig]:
    """Read the configuration, and return a plan with the task, input shapes and opset that embedding it needs."""
    options = plan.options
    toolkit_config = load_config(files.config, options.config, options.labels)
    if toolkit_config is None:
        raise PaddlemapError(
            f"The model has no configuration for --preprocess, --postprocess or --images. {CONFIG_SUGGESTION}"
        )
    config = toolkit_config.config._replace(
        embeds_preprocessing=options.preprocess and "embed_preprocessing" not in plan.disabled_names,
        embeds_postprocessing=options.postprocess and "embed_postprocessing" not in plan.disabled_names,
    )
    if options.preprocess or options.images:
        config.check_preprocessing()
    if options.postprocess or options.images:
        config.check_task()
    if options.preprocess:
        from paddlemap.core.passes.image_processing.preprocessing import get_required_opset

        plan, config = _specialize_input_shapes(plan, program, config)
        plan = _require_opset(plan, get_required_opset(config), "--preprocess")
    if options.postprocess:
        from paddlemap.core.passes.image_processing.postprocessing import get_postprocessing_opset

        if config.task == TEXT_DETECTION and plan.target.name not in ("onnx", "onnxruntime"):
            raise PaddlemapError(  # OpenVINO miscounts the boxes, OpenCV rejects a scatter, and MNN does not terminate
                f"A text detector's --postprocess runs only on ONNX Runtime. Omit it for the target {plan.target.name}."
            )
        plan = _require_opset(plan, get_postprocessing_opset(config), "--postprocess")
    return plan._replace(task=config), toolkit_config._replace(config=config)


def _specialize_input_shapes(plan: Plan, program: Program, config: TaskConfig) -> tuple[Plan, TaskConfig]:
    """Lower the model for one image, at the static size that the steps give it. Fit `config` to that size."""
    args = program.body.args
    requested_shapes = editing.parse_input_shapes(
        plan.options.input_shape, {var.name: None if var.shape is None else len(var.shape) for var in args}
    )
    inputs = [(var.name, requested_shapes.get(var.name, var.shape)) for var in args]
    image_name, image_shape = inputs[find_image_input(inputs, config.steps)]
    config = config.fit_to_input(image_shape or ())
    config.check_preprocessing()
    size = [dim or -1 for dim in get_static_size(config.steps)]
    if any(isinstance(dim, int) and 0 < dim != side for dim, side in zip((image_shape or ())[2:], size)):
        raise PaddlemapError(
            f"The preprocessing does not give the input {image_name} its one static side. Set both with --input-shape."
        )
    shapes = {name: [1, count_channels(config.steps), *size] if name == image_name else [1, 2] for name, _ in inputs}
    return plan.replace_options(input_shape=shapes), config


def _require_opset(plan: Plan, opset: int, flag: str) -> Plan:
    first, last = plan.opsets
    if last < opset:
        raise InvalidOptionError(f"{flag} needs opset {opset} for this model, and these options allow at most {last}.")
    return plan._replace(opsets=Opsets(max(first, opset), last))


def create_metadata(
    toolkit_config: ToolkitConfig, graph: Graph, output_shapes: Collection[tuple[object, ...]], options: CompilerOptions
) -> dict[str, str]:
    """Return the metadata of `graph`, before any pass. `output_shapes` are those of the model's float outputs."""
    config = toolkit_config.match_outputs(output_shapes)
    if options.inputs:
        config = config._replace(preprocessing_error="The subgraph does not start at the image.")
    elif not config.embeds_preprocessing:
        with suppress(PaddlemapError):  # inputs that the steps cannot supply do not block a plain export
            image_index = find_image_input([(value.name, value.shape) for value in graph.inputs], config.steps)
            config = config.fit_to_input(graph.inputs[image_index].dims)
    if options.outputs:
        config = config._replace(task="")
    dictionary = toolkit_config.dictionary
    return write_metadata(config) | ({"character": dictionary.text} if dictionary else {})
