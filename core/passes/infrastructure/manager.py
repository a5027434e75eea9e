"""Run a list of passes: skip the disabled ones, time the others, and report each change."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from paddlemap.core.onnx_ir.graph import Graph, Node
from paddlemap.core.passes.infrastructure.base import Pass
from paddlemap.core.passes.infrastructure.choices import ChoicePass, TuningChoices
from paddlemap.core.passes.infrastructure.rewriter import Rule, apply_rules


class TuningCandidates(tuple[Rule, ...]):
    """Rules that win only on some processors or shapes. They apply only where the tuning choices say so."""


# The rules of a tuple run in one traversal, in which each sees the rewrites of the others.
type PassList = Sequence[Pass | tuple[Rule, ...]]


def flatten_passes(passes: PassList) -> list[Pass]:
    """Return each pass once, in the order in which it first runs."""
    return list(dict.fromkeys(member for step in passes for member in (step if isinstance(step, tuple) else [step])))


class PassManager:
    """`on_change(names, graph)` is called after each step that changed the graph, with the passes that did."""

    def __init__(
        self,
        disabled_names: Collection[str] = (),
        choices: TuningChoices | None = None,
        on_change: Callable[[list[str], Graph], None] | None = None,
    ) -> None:
        self.disabled_names, self.choices, self.on_change = disabled_names, choices, on_change
        self.seconds_by_name: dict[str, float] = defaultdict(float)

    def run(self, graph: Graph, passes: PassList) -> None:
        for step in passes:
            if isinstance(step, (tuple, Rule)):
                rules = [
                    rule
                    for rule in (step if isinstance(step, tuple) else [step])
                    if rule.name not in self.disabled_names
                ]
                changed_by = self._run_rules(graph, rules, is_default=not isinstance(step, TuningCandidates))
            else:
                changed_by = [] if step.name in self.disabled_names else self._run_pass(graph, step)
            if changed_by and self.on_change:
                self.on_change(changed_by, graph)

    def _run_pass(self, graph: Graph, graph_pass: Pass) -> list[str]:
        start_time = time.perf_counter()
        has_changed = graph_pass(graph, self.choices) if isinstance(graph_pass, ChoicePass) else graph_pass(graph)
        self.seconds_by_name[graph_pass.name] += time.perf_counter() - start_time
        return [graph_pass.name] if has_changed else []

    def _run_rules(self, graph: Graph, rules: list[Rule], is_default: bool) -> list[str]:
        def should_apply(rule: Rule, node: Node) -> bool:
            if self.choices is None or (is_default and not rule.tunable):
                return is_default
            return self.choices.should_apply(rule.name, node, is_default)

        start_time, seconds_by_rule = time.perf_counter(), dict.fromkeys(rules, 0.0)
        applied_rules = apply_rules(graph, *rules, seconds_by_rule=seconds_by_rule, should_apply=should_apply)
        traversal_seconds = time.perf_counter() - start_time - sum(seconds_by_rule.values())
        for rule, seconds in seconds_by_rule.items():
            self.seconds_by_name[rule.name] += seconds + traversal_seconds / len(rules)
        return [rule.name for rule in rules if rule in applied_rules]
