"""Check a graph against a target's constraints, and suggest a fix for each violation."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from onnx import defs

from paddlemap.core.errors import PaddlemapError, escape_control_characters
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.onnx_ir.origin import VERBATIM
from paddlemap.core.passes.analysis.integer_ranges import RangeAnalysis
from paddlemap.core.targets.capabilities import list_measured_constraints
from paddlemap.core.targets.conditions import FIX_SHAPES, has_data_dependent_shape
from paddlemap.core.targets.placement import find_operands, list_nested_nodes
from paddlemap.core.targets.target import (
    ANY,
    CUSTOM,
    EXTRACT_SUBGRAPH,
    NOTE,
    REJECTED,
    Finding,
    Target,
    TargetConstraint,
    check_constraint,
)
from paddlemap.core.tensors import dimensions

_OPS_FOLDED_BY_STATIC_SHAPES = ("Shape", "Size", "Range")
_DYNAMIC_NMS_OPS = ("Loop", "NonMaxSuppression", "NonZero")
_UNCHECKED = TargetConstraint(
    NOTE, "", "it was preserved without being checked", "Try the toolchain on it.", is_verified=False
)


def check_constraints(
    target: Target, graph: Graph, node_names: Mapping[Node, str], extractable_names: Mapping[str, str]
) -> list[Finding]:
    """`extractable_names` maps the current name of each tensor that --outputs can address to the name that it takes."""
    findings = find_dynamic_inputs(target, graph)
    skipped_ops = _OPS_FOLDED_BY_STATIC_SHAPES if any(finding.is_fatal for finding in findings) else ()
    violations = find_violations(target, graph, skipped_ops)
    removable_violations = [
        (node, constraint) for node, constraint in violations if EXTRACT_SUBGRAPH in constraint.suggestion
    ]
    if any(
        constraint.is_verified for _, constraint in removable_violations
    ):  # an unverified constraint does not justify removing more
        removable_violations = [
            (node, constraint)
            for node, constraint in removable_violations
            if constraint.is_verified or has_data_dependent_shape(node)
        ]
    extraction_suggestion = (
        _suggest_outputs(graph, {node for node, _ in removable_violations}, extractable_names)
        if removable_violations
        else ""
    )
    return findings + [
        Finding(
            constraint.status,
            node_names[node],
            node.op,
            constraint.reason,
            constraint.suggestion.replace(EXTRACT_SUBGRAPH, extraction_suggestion),
            constraint.is_verified,
            constraint.is_unmeasured,
        )
        for node, constraint in violations
    ]


def find_violations(
    target: Target, graph: Graph, skipped_ops: Sequence[str] = ()
) -> list[tuple[Node, TargetConstraint]]:
    """Return the constraints to report for each node, those of subgraphs included."""
    constraints_by_op = defaultdict(list)
    for constraint in (
        *target.constraints,
        *(
            list_measured_constraints(Path(table), target.name, rejects_unmeasured=False)
            if (table := target.capabilities)
            else ()
        ),
        *(target.integer_constraints(RangeAnalysis(graph)) if target.integer_constraints else ()),
        *(target.graph_constraints(graph) if target.graph_constraints else ()),
    ):
        _check_computed_constraint(target, constraint)
        for op in constraint.ops.split():
            constraints_by_op[op].append(constraint)
    violations: list[tuple[Node, TargetConstraint]] = []
    for node in graph.walk():
        if node.op not in skipped_ops:
            constraints = (
                constraints_by_op[CUSTOM] if node.domain else constraints_by_op[node.op] + constraints_by_op[ANY]
            )
            if graph.origin and node.domain == VERBATIM and defs.has(node.op):
                constraints = [
                    *(constraint for constraint in constraints_by_op[node.op] if constraint.applies is bool),
                    *(constraint for constraint in constraints_by_op[ANY] if constraint.reads_only_dtypes),
                    _UNCHECKED,
                ]
            constraints = sorted(constraints, key=lambda constraint: constraint.is_unmeasured)
            first_by_status = {
                constraint.status: constraint for constraint in reversed(constraints) if constraint.applies(node)
            }
            reported_constraints = (
                [first_by_status[REJECTED]] if REJECTED in first_by_status else first_by_status.values()
            )
            violations += [(node, constraint) for constraint in reported_constraints]
    return violations


def _check_computed_constraint(target: Target, constraint: TargetConstraint) -> None:
    """A `constraint` that a function of `target` returns could not be checked at registration."""
    try:
        check_constraint(constraint)
    except (TypeError, ValueError) as error:
        raise PaddlemapError(f"The target {target.name} is invalid. {error}") from None


def format_findings(findings: Iterable[Finding]) -> str:
    """Format each reason with its nodes, followed by the suggestion that they share."""
    nodes_by_suggestion: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for finding in findings:
        nodes_by_suggestion[finding.suggestion][f"{finding.op}: {finding.reason}"].append(finding.node)
    lines = []
    for suggestion, causes in nodes_by_suggestion.items():
        lines += [f"  {cause}\n    at {', '.join(nodes)}" for cause, nodes in causes.items()]
        lines.append(f"  {suggestion}")
    return escape_control_characters("\n".join(lines))


def format_refusal(target: Target, fatal_findings: Sequence[Finding], has_paddable_nms: bool) -> str:
    lines = [f"The target {target.name} cannot take this model:", format_findings(fatal_findings)]
    if has_paddable_nms and not target.static_nms and any(finding.op in _DYNAMIC_NMS_OPS for finding in fatal_findings):
        lines.append("  --static-nms computes the NMS with fixed shapes, without NonMaxSuppression and NonZero.")
    if any(finding.op != "input" for finding in fatal_findings):
        lines.append("  --partition moves the rejected nodes into files of their own, which the host runs.")
    return "\n".join(lines)


def find_dynamic_inputs(target: Target, graph: Graph) -> list[Finding]:
    if (constraint := target.dynamic_shapes) is None:
        return []
    dynamic_inputs = [value for value in graph.inputs if dimensions.get_static_shape(value.shape) is None]
    flags = " ".join(
        f"--input-shape {shlex.quote(f'{value.name}={_format_example_shape(value)}')}" for value in dynamic_inputs
    )
    suggestion = constraint.suggestion.replace(EXTRACT_SUBGRAPH, FIX_SHAPES).replace("{flags}", flags)
    return [
        Finding(constraint.status, value.name, "input", constraint.reason, suggestion, constraint.is_verified)
        for value in dynamic_inputs
    ]


def _format_example_shape(value: Value) -> str:
    """Use a batch size of 1, and a placeholder for each other dynamic dimension."""
    dims = enumerate(value.shape or ())
    return ",".join(str(dim) if isinstance(dim, int) else "SIZE" if axis else "1" for axis, dim in dims)


def _suggest_outputs(graph: Graph, rejected_nodes: set[Node], extractable_names: Mapping[str, str]) -> str:
    if boundary_values := _find_outputs_before(graph, rejected_nodes, extractable_names):
        argument = shlex.quote(",".join(boundary_values))
        return f"End the model earlier with --outputs {argument} and compute the rest on the host."
    return "Nothing is computed before this, so change the model or choose another target."


def _find_outputs_before(graph: Graph, rejected_nodes: set[Node], extractable_names: Mapping[str, str]) -> list[str]:
    """Return the last named tensors that do not depend on these nodes, by the names that `--outputs` takes."""
    dependent_values: set[Value] = set()
    worklist: list[Value] = []
    for node, consumed_values in find_operands(graph).items():
        if not rejected_nodes.isdisjoint(list_nested_nodes(node)) or not dependent_values.isdisjoint(consumed_values):
            dependent_values.update(node.outputs)
            worklist += consumed_values
    main_nodes, visited_values, boundary_values = set(graph.nodes), set(dependent_values), set[Value]()
    while worklist:
        value = worklist.pop()
        if value not in visited_values and value.node is not None and value.node in main_nodes:
            visited_values.add(value)
            if value.name in extractable_names and not value.is_sequence:
                boundary_values.add(value)
            else:
                worklist += value.node.operands
    kept_outputs = {
        value: name for value, name in zip(graph.outputs, graph.output_names) if value not in dependent_values
    }
    boundary_names = [
        value.name
        for node in graph.nodes
        for value in node.outputs
        if value in boundary_values and value not in kept_outputs
    ]
    return list(dict.fromkeys(extractable_names.get(name, name) for name in (*kept_outputs.values(), *boundary_names)))
