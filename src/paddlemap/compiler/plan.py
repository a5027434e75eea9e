"""The plan of a compilation: the target, opsets and ordered passes that a set of options selects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from paddlemap.compiler.plugins import load_plugins
from paddlemap.core import editing
from paddlemap.core.builder.builder import Builder, NmsForm
from paddlemap.core.errors import InvalidOptionError, PaddlemapError, suggest_closest_name
from paddlemap.core.extensions import get_extensions
from paddlemap.core.files.paths import PathLike
from paddlemap.core.lowering.driver import Opsets
from paddlemap.core.onnx_format.graph_protos import get_metadata
from paddlemap.core.onnx_format.tuning_metadata import read_choices
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.ops.schemas import DEFAULT_OPSET, NEWEST_RUNTIME_OPSET
from paddlemap.core.passes.general.pipeline import GENERAL_OPTIMIZATIONS
from paddlemap.core.passes.infrastructure.base import Pass, PassRegistration, Stage, graph_pass
from paddlemap.core.passes.infrastructure.manager import PassList, TuningCandidates, flatten_passes
from paddlemap.core.passes.legalization.quantized_weights import avoid_int8_matmul_saturation
from paddlemap.core.targets.registry import get_target
from paddlemap.core.targets.target import Target
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dtypes import DType
from paddlemap.options.groups import CompilerOptions
from paddlemap.options.types import Options

if TYPE_CHECKING:
    from paddlemap.core.image_tasks.config import TaskConfig
    from paddlemap.core.passes.precision.quantization_pass import QuantizationChoices
    from paddlemap.core.passes.precision.weight_quantization import WeightQuantizationChoices

_TRANSFORMER_OPSET = 23


class Plan(NamedTuple):
    """Immutable, so one plan serves any number of compilations. `_replace` and `replace_options` derive another."""

    options: CompilerOptions
    plugins: Sequence[ModuleType]
    target: Target
    opsets: Opsets
    choices: Mapping[str, bool] | None = None  # with None, the rewrites that need measurement are left out
    quantization: QuantizationChoices | None = None
    task: TaskConfig | None = None  # what `preprocess` and `postprocess` embed; lowering reads it from the model
    skipped_names: frozenset[str] = frozenset()  # disabled passes that the file does not record
    composition: PassList = ()  # for a graph of several compiled models, the only passes that remain
    weight_quantization: WeightQuantizationChoices | None = None

    def replace_options(self, **changes: Any) -> Plan:
        """Return a plan with other options. They must not be those that select the plugins, target or opsets."""
        return self._replace(options=self.options.replace(**changes))

    def disable_pass(self, *names: str) -> Plan:
        return self._replace(skipped_names=self.skipped_names.union(names))

    @property
    def disabled_names(self) -> frozenset[str]:
        return self.skipped_names.union(self.options.disable_pass)

    @property
    def index_dtype(self) -> DType:
        return dtypes.get_dtype(self.options.index_dtype or self.target.index_dtype)

    @property
    def pads_proposals(self) -> bool:
        return self.options.static_nms or (self.target.pads_proposals and not self.options.partition)

    @property
    def passes(self) -> PassList:
        """Every transformation between lowering and writing, in order, including the disabled ones."""
        if self.composition:
            return self.composition
        options, target = self.options, self.target
        passes = [*self.list_interface_passes(), *(GENERAL_OPTIMIZATIONS if options.optimize else ())]
        legalizations = [*target.legalizations, *self._list_plugin_passes("legalization")]
        if self.quantization is not None:  # the target's optimizations then see only the layers that stay in float32
            from paddlemap.core.passes.precision.quantization_pass import create_quantization_passes

            passes += create_quantization_passes(self.quantization)
            legalizations = [step for step in legalizations if step is not avoid_int8_matmul_saturation]
        if self.weight_quantization is not None:
            from paddlemap.core.passes.precision.weight_quantization import create_weight_quantization_pass

            passes.append(create_weight_quantization_pass(self.weight_quantization))
        if options.optimize:
            is_tuned = self.choices is not None
            passes += [step for step in target.optimizations if is_tuned or not isinstance(step, TuningCandidates)]
            passes += self._list_transformer_fusions()
            passes += self._list_plugin_passes("optimization")
        passes += legalizations
        if options.fp16:
            from paddlemap.core.passes.precision.float16 import convert_to_float16

            passes.append(convert_to_float16)
        if self.index_dtype != dtypes.INT64:  # after the conversion to float16, which would round float32 indices
            from paddlemap.core.passes.precision.indices import create_index_narrowing_pass

            passes.append(create_index_narrowing_pass(self.index_dtype, options.index_dtype is not None))
        return (*passes, *target.final_passes)

    def list_interface_passes(self) -> list[Pass]:
        """Return the passes that change the graph inputs and outputs. Renaming is last, so it sees the new names."""
        options, passes = self.options, []
        if self.pads_proposals:
            from paddlemap.core.passes.legalization.padding.graphs import create_padding_pass

            passes.append(create_padding_pass(keeps_output_padding=options.static_nms))
        if options.preprocess or options.postprocess:
            from paddlemap.core.image_tasks.config import CLASSIFICATION, TaskConfig
            from paddlemap.core.passes.image_processing.postprocessing import create_postprocessing_pass
            from paddlemap.core.passes.image_processing.preprocessing import create_preprocessing_pass

            task = self.task or TaskConfig(CLASSIFICATION)  # without a model the passes are only listed
            has_text_output = options.text_output and self.task is not None
            passes += [create_preprocessing_pass(task)] if options.preprocess else []
            passes += [create_postprocessing_pass(task, has_text_output)] if options.postprocess else []

        @graph_pass
        def rename_tensors(graph: Graph, g: Builder) -> None:
            """Give graph inputs, outputs and intermediate tensors the names of --rename."""
            editing.rename_tensors(graph, options.rename)

        return [*passes, rename_tensors] if options.rename else passes

    def _list_transformer_fusions(self) -> PassList:
        """A target with constraints may lack these operators. In float16, their masks and sums could overflow."""
        if self.opsets[0] < _TRANSFORMER_OPSET or self.target.has_constraints or self.options.fp16:
            return ()
        from paddlemap.core.passes.general.transformer_operators import TRANSFORMER_FUSIONS

        return TRANSFORMER_FUSIONS

    def _list_plugin_passes(self, stage: Stage) -> list[Pass]:
        return [entry.graph_pass for entry in get_extensions(self.plugins, PassRegistration) if entry.stage == stage]

    def list_passes(self) -> dict[str, str]:
        """Return the description of each enabled pass by name, in the order in which they first run."""
        disabled_names = self.disabled_names
        return {step.name: step.description for step in flatten_passes(self.passes) if step.name not in disabled_names}

    def check_pass_names(self) -> None:
        plan = self if self.options.optimize else self.replace_options(optimize=True)
        names = [step.name for step in flatten_passes(plan.passes)]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise PaddlemapError(f"Two passes are called {duplicates[0]}. Rename the plugin's function.")
        for name in self.options.disable_pass:
            if name not in names:
                suggestion = suggest_closest_name(name, names)
                raise InvalidOptionError(f"These options select no pass {name!r}.{suggestion} See --list-passes.")

    def create_builder(self, opset: int, nms_form: NmsForm = "dynamic") -> Builder:
        host_ops = {"Loop", "NonMaxSuppression"} if self.options.partition else set()
        return Builder(opset, self.index_dtype, frozenset(self.target.avoid) - host_ops, nms_form)


def create_plan(options: Options, *, is_tuned: bool = False, quantization: QuantizationChoices | None = None) -> Plan:
    """`is_tuned` includes the rewrites that need measurement, as `tune_from` does."""
    options = options.convert(CompilerOptions)
    plugins = tuple(load_plugins(options.plugins))
    target = get_target(options.target or "onnx", plugins)
    choices = MappingProxyType(_load_choices(options.tune_from)) if is_tuned or options.tune_from is not None else None
    plan = Plan(options, plugins, target, _select_opsets(target, options), choices, quantization)
    plan.check_pass_names()
    return plan


def _select_opsets(target: Target, options: CompilerOptions) -> Opsets:
    supported, opset, min_opset = target.opsets, options.opset, options.min_opset
    if opset is not None and min_opset is not None and opset < min_opset:
        raise InvalidOptionError(f"opset={opset} is below min_opset={min_opset}. Give only one of them.")
    if opset is not None and opset in supported:
        return Opsets(opset, opset)
    if opset is None and (min_opset or 0) <= supported[-1]:
        first = max(min_opset or min(DEFAULT_OPSET, supported[-1]), supported[0])
        return Opsets(first, max(first, min(supported[-1], NEWEST_RUNTIME_OPSET)))
    raise InvalidOptionError(
        f"Opset {min_opset if opset is None else opset!r} is out of range: "
        f"the target {target.name} takes {supported[0]} to {supported[-1]}."
    )


def _load_choices(source: PathLike | Mapping[str, bool] | None) -> dict[str, bool]:
    if source is None or isinstance(source, Mapping):
        return dict(source or {})
    from paddlemap.core.readers.onnx.model_file import OnnxFile

    return read_choices(get_metadata(OnnxFile(Path(source)).model))
