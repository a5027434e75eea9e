"""Apply a plan to one model. All state of that model is in the result."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple, Protocol

from paddlemap.compiler.plan import Plan
from paddlemap.core.errors import PaddlemapError, escape_control_characters
from paddlemap.core.onnx_format.provenance import record_edits
from paddlemap.core.onnx_format.tuning_metadata import record_choices
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.passes.infrastructure.choices import TuningChoices, get_rule_name
from paddlemap.core.passes.infrastructure.manager import PassManager
from paddlemap.core.targets.target import Finding
from paddlemap.core.writer import model_writer
from paddlemap.core.writer.serializer import ModelProtoBuilder

_MAX_DUMP_NAME_LENGTH = 120


class LoweredModel(NamedTuple):
    """A graph before any pass."""

    plan: Plan  # with what the model adds: its task, and the input shapes and opset that embedding the task needs
    graph: Graph
    metadata: Mapping[str, str] = MappingProxyType({})
    extractable_names: Sequence[str] = ()  # the tensors that --outputs can address
    findings: Sequence[Finding] = ()
    has_paddable_nms: bool = False


class Source(Protocol):
    """A model that can be compiled any number of times."""

    @property
    def paths(self) -> Sequence[Path]:
        """The files that it is read from."""

    def compile(self, plan: Plan, until: str | None = None) -> Compilation:
        """Lower the model to a new graph, and run all passes, or those before the one that is called `until`."""


class Compilation:
    """The graph after the passes, and what they reported."""

    def __init__(self, lowered: LoweredModel, choices: TuningChoices, pass_seconds: Mapping[str, float]) -> None:
        self.plan, self.graph, self._lowered = lowered.plan, lowered.graph, lowered
        self.choices, self.pass_seconds = choices, pass_seconds

    @property
    def _renames(self) -> Mapping[str, str]:
        return {} if "rename_tensors" in self.plan.disabled_names else self.plan.options.rename

    @cached_property
    def metadata(self) -> dict[str, str]:
        plan = self.plan
        index_dtype = "int64" if "narrow_indices" in plan.disabled_names else str(plan.index_dtype)
        metadata = record_edits(record_choices(self._lowered.metadata, plan.choices or {}), self._renames, index_dtype)
        choices = plan.quantization or plan.weight_quantization
        return metadata | choices.create_metadata() if choices else metadata

    @cached_property
    def proto_builder(self) -> ModelProtoBuilder:
        return ModelProtoBuilder(self.graph, self.metadata)

    def list_findings(self) -> list[Finding]:
        """Return the findings of the target's constraints, with the node names of the output file."""
        if not self.plan.target.has_constraints:
            return []
        from paddlemap.core.targets.findings import check_constraints

        names = {name: name for name in self._lowered.extractable_names}
        names |= {new: old for old, new in self._renames.items()}
        node_findings = check_constraints(self.plan.target, self.graph, self.proto_builder.node_names, names)
        return [*self._lowered.findings, *node_findings]

    def raise_fatal_findings(self, findings: Sequence[Finding], note: str = "") -> None:
        if fatal_findings := [finding for finding in findings if finding.is_fatal]:
            from paddlemap.core.targets.findings import format_refusal

            causes = [finding for finding in self._lowered.findings if not finding.is_fatal and finding.is_verified]
            has_paddable_nms = self._lowered.has_paddable_nms and not self.plan.options.partition
            refusal = format_refusal(self.plan.target, [*fatal_findings, *causes], has_paddable_nms)
            raise PaddlemapError(f"{refusal}\n{note}".strip())

    def check_choices_are_used(self) -> None:
        """Raise if a recorded choice matches no layer, since that layer may then run in another precision."""
        disabled_names = self.plan.disabled_names
        if keys := [key for key in self.choices.list_unused_keys() if get_rule_name(key) not in disabled_names]:
            raise PaddlemapError(
                escape_control_characters(
                    f"{len(keys)} of the {len(self.choices.overrides)} choices of --tune-from match no layer, such as "
                    f"{keys[0]!r:.200}. Give the model and options that they were measured with, or measure again."
                )
            )


def run_passes(lowered: LoweredModel, until: str | None = None) -> Compilation:
    """Run all passes on the graph, which they modify, or those before the one that is called `until`."""
    plan, graph = lowered.plan, lowered.graph
    choices, dump_graph = TuningChoices(plan.choices), None
    if plan.options.dump_passes:
        dump_graph = _create_dumper(Path(plan.options.dump_passes))
        dump_graph(["input"], graph)
    manager = PassManager(plan.disabled_names, None if plan.choices is None else choices, dump_graph)
    manager.run(graph, list(itertools.takewhile(lambda step: getattr(step, "name", "") != until, plan.passes)))
    if plan.options.op_info:
        from paddlemap.core import op_info
        from paddlemap.core.op_info.plugins import check_graph

        check_graph(graph, op_info.load(plan.options.op_info))
    return Compilation(lowered, choices, dict(manager.seconds_by_name))


def _create_dumper(directory: Path) -> Callable[[list[str], Graph], None]:
    indices = itertools.count()

    def dump_graph(pass_names: list[str], graph: Graph) -> None:
        stem = f"{next(indices):02}-{'+'.join(pass_names)}"[:_MAX_DUMP_NAME_LENGTH]
        model_writer.write_model(ModelProtoBuilder(graph, {}), directory / f"{stem}.onnx")

    return dump_graph
