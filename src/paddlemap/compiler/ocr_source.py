"""Compile a text detector, a recognizer and an optional classifier into one graph."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from paddlemap.compiler.compilation import Compilation, LoweredModel, run_passes
from paddlemap.compiler.paddle_source import PaddleSource, lower_program
from paddlemap.compiler.plan import Plan
from paddlemap.core.errors import InvalidOptionError, PaddlemapError, escape_control_characters
from paddlemap.core.image_tasks.config import TaskConfig, find_image_input
from paddlemap.core.image_tasks.ocr import (
    CLASSIFIER,
    DEFAULT_TEXT_THRESHOLD,
    DETECTOR,
    RECOGNIZER,
    TASKS_BY_ROLE,
    OcrConfig,
    write_ocr_metadata,
)
from paddlemap.core.image_tasks.steps import Resize, get_static_size
from paddlemap.core.lowering.driver import Opsets
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.passes.image_processing.text.page import create_ocr_pass
from paddlemap.core.passes.image_processing.text.regions import check_map_covers_image
from paddlemap.core.readers.paddle.locate import ModelFiles
from paddlemap.core.readers.paddle.reader import read_program
from paddlemap.core.readers.paddle.toolkit_config import CONFIG_SUGGESTION, ToolkitConfig, load_config
from paddlemap.core.targets.onnxruntime.subgraph_weights import localize_subgraph_weights
from paddlemap.options.groups import OcrOptions

_PRESETS = {DETECTOR: "ppocr-det", CLASSIFIER: "ppocr-cls", RECOGNIZER: "ppocr-rec"}
_OUTPUT_SHAPES = {
    DETECTOR: ("batch", 1, "height", "width"),
    CLASSIFIER: ("batch", 2),
    RECOGNIZER: ("batch", "steps", "classes"),
}
_CUSTOM_OPERATOR_PASSES = ("fuse_attention",)


class ComponentSource(NamedTuple):
    """One of the models. The detector's graph takes the page; the others take a normalized batch of crops."""

    role: str
    files: ModelFiles
    config: TaskConfig
    input_shape: Mapping[str, list[int]]

    @property
    def paths(self) -> list[Path]:
        return PaddleSource(self.files).paths

    def compile(self, plan: Plan, until: str | None = None) -> Compilation:
        plan = plan.replace_options(input_shape=self.input_shape, preprocess=self.role == DETECTOR)
        plan = plan._replace(task=self.config).disable_pass(*_CUSTOM_OPERATOR_PASSES)
        return run_passes(lower_program(plan, read_program(self.files)), until)


class OcrSource(NamedTuple):
    config: OcrConfig
    components: Mapping[str, ComponentSource]
    plans: Mapping[str, Plan] = {}  # by role, for a component that has measured choices of its own

    @property
    def paths(self) -> list[Path]:
        return [path for component in self.components.values() for path in component.paths]

    def compile(self, plan: Plan, until: str | None = None) -> Compilation:
        graphs = self._compile_components(plan, plan.opsets)
        opset = max(graph.builder.opset for graph in graphs.values())
        if any(graph.builder.opset < opset for graph in graphs.values()):
            graphs = self._compile_components(plan, Opsets(opset, opset))
        plan = plan._replace(composition=(create_ocr_pass(self.config, graphs), localize_subgraph_weights))
        empty_graph = Graph(plan.create_builder(opset), [], [], [])
        metadata = dict(write_ocr_metadata(self.config))
        for role, component_plan in self.plans.items():
            if choices := component_plan.quantization:
                metadata |= {f"{key}.{role}": value for key, value in choices.create_metadata().items()}
        return run_passes(LoweredModel(plan, empty_graph, metadata), until)

    def _compile_components(self, plan: Plan, opsets: Opsets) -> dict[str, Graph]:
        return {
            role: component.compile(self.plans.get(role, plan)._replace(opsets=opsets)).graph
            for role, component in self.components.items()
        }


def create_ocr_source(files_by_role: Mapping[str, ModelFiles], options: OcrOptions) -> OcrSource:
    components = {role: _read_component(role, files, options) for role, files in files_by_role.items()}
    config = OcrConfig(
        {role: component.config for role, component in components.items()},
        DEFAULT_TEXT_THRESHOLD if options.text_threshold is None else options.text_threshold,
        tuple(options.width_buckets),
    )
    line_formats = {role: config.get_line_format(role) for role in components if role != DETECTOR}
    if options.width_buckets and (width := line_formats[RECOGNIZER].static_width):
        raise InvalidOptionError(f"The recognizer has the static width {width}. Omit --width-buckets.")
    return OcrSource(config, components)


def _read_component(role: str, files: ModelFiles, options: OcrOptions) -> ComponentSource:
    body = read_program(files).body
    image_input = body.args[find_image_input([(var.name, var.shape) for var in body.args])]
    output_shape = tuple(body.results[0].shape or ())
    _check_output_shape(role, files, output_shape)
    config = _load_component_config(role, files, options).match_outputs([output_shape])
    if role == DETECTOR:
        config = _apply_detector_options(config, options)
    batch_size, _, *declared_size = image_input.shape or ()
    config = config.fit_to_input(image_input.shape or ())
    size = [side or -1 for side in get_static_size(config.steps)]
    if any(0 < declared_side != side for declared_side, side in zip(declared_size, size)):
        raise PaddlemapError(f"The {role}'s preprocessing does not give its input the static size {declared_size}.")
    if role == DETECTOR and options.detector_side and size[0] > 0:
        raise InvalidOptionError(f"The detector has the static size {size}. Omit --detector-side.")
    shape = [1 if role == DETECTOR or batch_size == 1 else -1, 3, *size]
    return ComponentSource(role, files, config, {image_input.name: shape})


def _check_output_shape(role: str, files: ModelFiles, shape: tuple[int, ...]) -> None:
    expected = _OUTPUT_SHAPES[role]
    if len(shape) != len(expected) or any(isinstance(a, int) and 0 <= b != a for a, b in zip(expected, shape)):
        raise PaddlemapError(
            escape_control_characters(
                f"{files.program} is no {role}: its output has the shape {list(shape)}, "
                f"not [{', '.join(map(str, expected))}]. The detector comes first, and the recognizer second."
            )
        )


def _load_component_config(role: str, files: ModelFiles, options: OcrOptions) -> ToolkitConfig:
    preset, labels = _PRESETS[role], options.labels if role == RECOGNIZER else None
    toolkit_config = load_config(files.config, None if files.config else preset, labels)
    assert toolkit_config is not None
    config = toolkit_config.config
    problem = config.task_error or config.preprocessing_error
    if not problem and config.task != TASKS_BY_ROLE[role]:
        problem = f"{files.config} describes {config.task}, not {TASKS_BY_ROLE[role]}."
    if not problem and config.has_polygons:
        problem = f"{files.config} has box_type: poly, and export-ocr reads only straight lines."
    if problem:
        problem = problem.removesuffix(CONFIG_SUGGESTION).rstrip()
        raise PaddlemapError(escape_control_characters(f"{problem} Without that file, the preset {preset} applies."))
    if role == RECOGNIZER and not config.labels:
        raise PaddlemapError("The recognizer has no dictionary. Give it with --labels, such as ppocr_keys_v1.txt.")
    return toolkit_config


def _apply_detector_options(config: TaskConfig, options: OcrOptions) -> TaskConfig:
    check_map_covers_image(config)
    names = ("pixel_threshold", "box_threshold", "unclip_ratio")
    config = config._replace(**{name: x for name in names if (x := getattr(options, name)) is not None})
    if options.detector_side:
        other_steps = (step for step in config.steps if not isinstance(step, Resize))
        config = config._replace(steps=(Resize("limit_max", (options.detector_side,), 32), *other_steps))
    return config
