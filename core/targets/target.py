"""A target: the opsets and constraints of a toolchain, and its lists of passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from paddlemap.core.errors import suggest_closest_name
from paddlemap.core.extensions import add_extensions, get_loading_module
from paddlemap.core.files.paths import PathLike
from paddlemap.core.onnx_ir.graph import Graph, Node
from paddlemap.core.ops.schemas import NEWEST_OPSET, OLDEST_OPSET
from paddlemap.core.passes.infrastructure.base import Pass, check_operator_names
from paddlemap.core.passes.infrastructure.manager import PassList, flatten_passes
from paddlemap.core.targets import RUNTIME_NAMES

if TYPE_CHECKING:
    from paddlemap.core.passes.analysis.integer_ranges import RangeAnalysis
    from paddlemap.core.tensors.dtypes import Array

# It gets an ONNX file and example inputs, and returns a function from the inputs by name to the outputs in order.
type ModelLoader = Callable[[Path, dict[str, Array]], Callable[[dict[str, Array]], Sequence[Array]]]

REJECTED, CPU, NOTE = "rejected", "cpu", "note"
ANY = "*"  # as `ops`: every standard operator
CUSTOM = "custom"  # as `ops`: every operator of another domain
EXTRACT_SUBGRAPH = "{cut}"  # in a suggestion: expands to the --outputs that remove the node


class Finding(NamedTuple):
    """A node or graph input that the target rejects, runs on the CPU, or handles with a caveat."""

    status: str  # REJECTED, CPU or NOTE
    node: str
    op: str
    reason: str
    suggestion: str
    is_verified: bool  # False where the vendor's documents leave it open
    is_unmeasured: bool = False  # so a run on the toolchain decides

    @property
    def is_fatal(self) -> bool:
        return self.status == REJECTED and self.is_verified


class RuntimeCheck(NamedTuple):
    """The outcome of running an export on its target's runtime."""

    runtime: str  # with its version
    status: str  # "passed", "built" (by a toolchain that cannot run it here) or "skipped"
    reason: str = ""  # why it was skipped, and how to run it
    input_count: int = 0


class TargetConstraint(NamedTuple):
    """One fact about a toolchain. It gives a finding for each node of `ops` for which `applies` is true."""

    status: str
    ops: str  # separated by spaces
    reason: str
    suggestion: str = EXTRACT_SUBGRAPH
    applies: Callable[[Node], object] = bool
    is_verified: bool = True
    reads_only_dtypes: bool = False  # so it also applies to a node that `optimize` preserves verbatim
    is_unmeasured: bool = False  # it only lacks a measurement, so a run on the toolchain overrules it


class Target(NamedTuple):
    """A runtime or toolchain that `--target` selects."""

    name: str
    opsets: range = range(OLDEST_OPSET, NEWEST_OPSET + 1)
    index_dtype: str = "int64"
    avoid: frozenset[str] = frozenset()  # operators, or their forms ("LSTM.P"), to decompose where a rule exists
    optimizations: PassList = ()  # after the general ones; --no-optimize skips them
    legalizations: PassList = ()  # what the toolchain needs; these always run
    final_passes: PassList = ()  # after the changes of precision; these always run
    constraints: Sequence[TargetConstraint] = ()
    integer_constraints: Callable[[RangeAnalysis], Sequence[TargetConstraint]] | None = (
        None  # constraints that depend on integer ranges
    )
    dynamic_shapes: TargetConstraint | None = None  # applies to each graph input with a dynamic dimension
    keeps_cpu_nodes: bool = False  # its runtime schedules CPU nodes itself, so --partition need not split at them
    graph_constraints: Callable[[Graph], Sequence[TargetConstraint]] | None = None  # those that analyze the dataflow
    static_nms: TargetConstraint | None = None  # applies to a model that is exported whole with --static-nms
    pads_proposals: bool = False  # it mishandles the data-dependent shapes that follow region proposals
    runtime: str | ModelLoader | None = None  # a built-in runtime's name, or a function, to check each export on
    capabilities: PathLike | None = None  # a table that `paddlemap measure-target` wrote
    int8_format: str = "symmetric"  # where `quantize` puts its nodes: a key of int8_formats.FORMATS
    int8_refusal: str = ""  # if it takes no quantized ONNX file: how to quantize instead

    @property
    def has_constraints(self) -> bool:
        """True if the target can report findings."""
        fields = (self.constraints, self.integer_constraints, self.dynamic_shapes, self.graph_constraints)
        return any((*fields, self.static_nms, self.capabilities))


def register_target(target: Target) -> Target:
    """Make `--target NAME` select this target, in every export that loads this module.

    Raise ValueError or TypeError for a misspelled or mistyped field, which would otherwise turn a check off.
    """
    if not isinstance(target, Target):
        raise TypeError(f"register_target takes a Target, not {target!r:.80}")
    _check_target(target)
    add_extensions(get_loading_module()[0], [target])
    return target


def check_constraint(constraint: TargetConstraint, names_operators: bool = True) -> None:
    if not isinstance(constraint, TargetConstraint):
        raise TypeError(f"A constraint must be a TargetConstraint, not {constraint!r:.80}")
    _check_choice("A constraint's status", constraint.status, (REJECTED, CPU, NOTE))
    if not (isinstance(constraint.ops, str) and callable(constraint.applies)):
        raise TypeError("A constraint's ops must be one string of names with spaces, and its applies a function")
    if names_operators:
        check_operator_names("A constraint", [op for op in constraint.ops.split() or [""] if op not in (ANY, CUSTOM)])


def _check_choice(field: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{field} cannot be {value!r:.80}.{suggest_closest_name(str(value).lower(), choices)}")


def _check_target(target: Target) -> None:
    if not (isinstance(opsets := target.opsets, range) and opsets and opsets.step == 1 and opsets[0] >= OLDEST_OPSET):
        raise ValueError(f"opsets must be a range from {OLDEST_OPSET} or later, not {opsets!r:.80}")
    _check_choice("index_dtype", target.index_dtype, ("int64", "int32", "float32"))
    if not (target.runtime is None or callable(target.runtime)):
        _check_choice("runtime", target.runtime, RUNTIME_NAMES)
    if isinstance(target.avoid, str) or isinstance(target.constraints, TargetConstraint):
        raise TypeError("avoid must be a set of names, and constraints a list")
    check_operator_names("avoid", [name.partition(".")[0] for name in target.avoid])
    for constraint in target.constraints:
        check_constraint(constraint)
    for constraint in filter(None, (target.dynamic_shapes, target.static_nms)):
        check_constraint(constraint, names_operators=False)
    for step in flatten_passes((*target.optimizations, *target.legalizations, *target.final_passes)):
        if not isinstance(step, Pass):
            raise TypeError(f"A target's pass must be a @graph_pass or a @rewrite_rule, not {step!r:.80}")
        check_operator_names(f"The rule {step.name}", getattr(step, "ops", ()))
