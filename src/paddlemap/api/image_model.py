"""Apply a toolkit's configuration to an export: its metadata, `preprocess` and `postprocess`."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from paddlemap.api.options import ExportOptions
from paddlemap.api.pipeline import Pipeline
from paddlemap.core import editing
from paddlemap.core.errors import InvalidOptionError, PaddlemapError
from paddlemap.core.image_tasks.config import CLASSIFICATION, TaskConfig, find_image_input, write_metadata
from paddlemap.core.image_tasks.steps import get_static_size
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.paddle_ir.program import Program
from paddlemap.core.readers.paddle.locate import ModelFiles
from paddlemap.core.readers.paddle.toolkit_config import CONFIG_SUGGESTION, ToolkitConfig, load_config


def prepare_pipeline(pipeline: Pipeline, files: ModelFiles, program: Program, options: ExportOptions) -> ToolkitConfig:
    """Read the configuration, and give `pipeline` the passes, input shapes and opset that embedding it needs."""
    toolkit_config = load_config(files.config, options.config, options.labels)
    if toolkit_config is None:
        raise PaddlemapError(
            f"The model has no configuration for --preprocess, --postprocess or --images. {CONFIG_SUGGESTION}"
        )
    config = toolkit_config.config._replace(
        embeds_preprocessing=options.preprocess, embeds_postprocessing=options.postprocess
    )
    if options.preprocess or options.images:
        config.check_preprocessing()
    if options.postprocess or options.images:
        config.check_task()
    pipeline.task_passes.clear()  # a pipeline lowers its model once for each variant that it measures
    if options.preprocess:
        from paddlemap.core.passes.image_processing.preprocessing import create_preprocessing_pass, get_required_opset

        config = _specialize_input_shapes(pipeline, program, config, options)
        pipeline.task_passes.append(create_preprocessing_pass(config))
        _require_opset(pipeline, get_required_opset(config), "--preprocess")
    if options.postprocess:
        from paddlemap.core.passes.image_processing.postprocessing import REQUIRED_OPSET, create_postprocessing_pass

        pipeline.task_passes.append(create_postprocessing_pass(config))
        _require_opset(pipeline, REQUIRED_OPSET, "--postprocess")
    return toolkit_config._replace(config=config)


def list_task_passes(options: ExportOptions) -> dict[str, str]:
    """Return the description of each pass that `prepare_pipeline` adds, by name."""
    from paddlemap.core.passes.image_processing.postprocessing import create_postprocessing_pass
    from paddlemap.core.passes.image_processing.preprocessing import create_preprocessing_pass

    factories = [create_preprocessing_pass] * options.preprocess + [create_postprocessing_pass] * options.postprocess
    passes = [create_pass(TaskConfig(CLASSIFICATION)) for create_pass in factories]
    return {task_pass.name: task_pass.description for task_pass in passes}


def _specialize_input_shapes(
    pipeline: Pipeline, program: Program, config: TaskConfig, options: ExportOptions
) -> TaskConfig:
    """Lower the model for one image, at the static size that the steps give it. Return the fitted configuration."""
    args = program.body.args
    requested_shapes = editing.parse_input_shapes(
        options.input_shape, {var.name: None if var.shape is None else len(var.shape) for var in args}
    )
    inputs = [(var.name, requested_shapes.get(var.name, var.shape)) for var in args]
    image_name, image_shape = inputs[find_image_input(inputs)]
    config = config.fit_to_input(image_shape or ())
    size = [dim or -1 for dim in get_static_size(config.steps)]
    if any(isinstance(dim, int) and 0 < dim != side for dim, side in zip((image_shape or ())[2:], size)):
        raise PaddlemapError(
            f"The preprocessing does not give the input {image_name} its one static side. Set both with --input-shape."
        )
    shapes = {name: [1, 3, *size] if name == image_name else [1, 2] for name, _ in inputs}
    pipeline.options = pipeline.options.replace(input_shape=shapes)
    return config


def _require_opset(pipeline: Pipeline, opset: int, flag: str) -> None:
    first, last = pipeline.opsets
    if last < opset:
        raise InvalidOptionError(f"{flag} needs opset {opset} for this model, and these options allow at most {last}.")
    pipeline.opsets = type(pipeline.opsets)(max(first, opset), last)


def create_metadata(
    toolkit_config: ToolkitConfig, graph: Graph, output_shapes: Collection[tuple[object, ...]], options: ExportOptions
) -> dict[str, str]:
    """Return the metadata of `graph`, before any pass. `output_shapes` are those of the model's float outputs."""
    config = toolkit_config.match_outputs(output_shapes)
    if options.inputs:
        config = config._replace(preprocessing_error="The subgraph does not start at the image.")
    elif not options.preprocess:
        with suppress(PaddlemapError):  # inputs that the steps cannot supply do not block a plain export
            image_index = find_image_input([(value.name, value.shape) for value in graph.inputs])
            config = config.fit_to_input(graph.inputs[image_index].dims)
    if options.outputs:
        config = config._replace(task="")
    dictionary = toolkit_config.dictionary
    return write_metadata(config) | ({"character": dictionary.text} if dictionary else {})
