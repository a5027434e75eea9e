"""A target: the opsets and constraints of a toolchain, and its lists of passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from paddlemap.core.extensions import add_extensions, get_loading_module
from paddlemap.core.onnx_ir.graph import Graph, Node
from paddlemap.core.ops.schemas import NEWEST_OPSET, OLDEST_OPSET
from paddlemap.core.passes.infrastructure.manager import PassList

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

    @property
    def has_constraints(self) -> bool:
        """True if the target can report findings."""
        return bool(self.constraints or self.integer_constraints or self.dynamic_shapes or self.graph_constraints)


def register_target(target: Target) -> Target:
    """Make `--target NAME` select this target, in every export that loads this module."""
    if not isinstance(target, Target):
        raise TypeError(f"register_target takes a Target, not {target!r:.80}")
    add_extensions(get_loading_module()[0], [target])
    return target
