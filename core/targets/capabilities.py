"""Capability tables: the node signatures that a toolchain computes correctly, fails on, or computes incorrectly.

`paddlemap measure-target` writes them. A signature is an operator and a list of features, such as
`x0:float32 x0:rank4 x1:constant mode=linear`, where `x0` is the first input.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from pathlib import Path

from paddlemap.core.files.file_types import create_file_error
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.targets.target import ANY, REJECTED, TargetConstraint
from paddlemap.core.tensors import dimensions

WORKS, FAILS, WRONG = "works", "fails", "wrong"
_VARIADIC_OPS = ("Concat", "Loop", "Max", "Min", "Sum")
_FLAG_ATTRIBUTES = (
    "align_corners allowzero antialias batch_dims ceil_mode count_include_pad exclude_outside exclusive fmod keepdims "
    "largest linear_before_reset reverse select_last_index transA transB upper"
).split()
_NEUTRAL_ELEMENTS = {"dilations": 1, "output_padding": 0, "pads": 0, "strides": 1}


def get_signature(node: Node) -> str:
    """Return the node's features, separated by spaces."""
    return " ".join(dict.fromkeys(_list_features(node)))


def _list_features(node: Node) -> Iterator[str]:
    for index, value in enumerate(node.inputs):
        if value is not None:
            yield from _list_value_features("x" if node.op in _VARIADIC_OPS else f"x{index}", value)
    if node.op in ("Cast", "If"):
        yield from (f"y:{value.dtype}" for value in node.outputs)
    if len(node.outputs) > 1 and node.op not in ("If", "Loop", "Split"):
        yield f"outputs={len(node.outputs)}"
    for name, attribute in sorted(node.attrs.items()):
        if (isinstance(attribute, str) and name != "equation") or name in _FLAG_ATTRIBUTES:
            yield f"{name}={attribute}"
        elif name in _NEUTRAL_ELEMENTS and set(attribute) - {_NEUTRAL_ELEMENTS[name]}:
            is_asymmetric = name == "pads" and attribute[: len(attribute) // 2] != attribute[len(attribute) // 2 :]
            yield "asymmetric_pads" if is_asymmetric else name
        elif name == "group" and attribute > 1:
            yield name
        elif name == "axis" and (shape := node.get_input(0).shape):
            yield f"axis={'last' if attribute in (-1, len(shape) - 1) else 'inner' if attribute else 'first'}"


def _list_value_features(label: str, value: Value) -> Iterator[str]:
    yield f"{label}:{'sequence' if value.is_sequence else value.dtype}"
    yield f"{label}:rank{'?' if value.shape is None else len(value.shape)}"
    if value.is_constant:
        yield f"{label}:constant"
    elif dimensions.get_static_shape(value.shape) is None:
        yield f"{label}:dynamic"
    if 0 in (value.shape or ()):
        yield f"{label}:empty"


def read_table(path: Path) -> dict[str, dict[str, str]]:
    """Return the status of each signature, by operator."""
    try:
        statuses = dict(json.loads(path.read_bytes())["operators"])
        if unknown := {status for op in statuses for status in statuses[op].values()} - {WORKS, FAILS, WRONG}:
            raise ValueError(f"the status {min(map(repr, unknown)):.40} is not {WORKS}, {FAILS} or {WRONG}")
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
        raise create_file_error(
            path, f"is no capability table ({cause}). `paddlemap measure-target` writes one."
        ) from None
    return statuses


def _remove_shape_features(signature: str) -> frozenset[str]:
    """Remove the features that static input shapes change: dynamic dimensions, and whether int64 sizes are constant."""
    features = frozenset(signature.split())
    constant_sizes = {feature.replace(":int64", ":constant") for feature in features if feature.endswith(":int64")}
    return frozenset(feature for feature in features - constant_sizes if not feature.endswith(":dynamic"))


class CapabilityTable:
    """The table at a path, or the built-in one of that name. It is read on first use."""

    def __init__(self, source: str | Path) -> None:
        self.path = source if isinstance(source, Path) else Path(__file__).with_name("measurements") / f"{source}.json"

    @cached_property
    def _statuses(self) -> dict[str, dict[str, str]]:
        return read_table(self.path)

    @cached_property
    def _features_by_op(self) -> dict[str, tuple[set[str], set[str]]]:
        """For each operator, the features of the signatures that work, and those of the others."""
        features_by_op = {}
        for op, statuses in self._statuses.items():
            working, failing = features_by_op[op] = set[str](), set[str]()
            for signature, status in statuses.items():
                (working if status == WORKS else failing).update(signature.split())
        return features_by_op

    @cached_property
    def _failures_by_form(self) -> dict[tuple[str, frozenset[str]], str]:
        return {
            (op, _remove_shape_features(signature)): status
            for op, statuses in self._statuses.items()
            for signature, status in statuses.items()
            if status != WORKS
        }

    def get_status(self, node: Node) -> str | None:
        """Return the measured status, or None if the node's operator or one of its features was not measured.

        A signature that was not measured itself fails if it does with other static or dynamic shapes. Otherwise it
        works if each of its features occurs in one that works.
        """
        statuses, signature = self._statuses.get(node.op), get_signature(node)
        if statuses is None:
            return None
        if signature in statuses:
            return statuses[signature]
        if failure := self._failures_by_form.get((node.op, _remove_shape_features(signature))):
            return failure
        working, failing = self._features_by_op[node.op]
        unproven_features = {feature for feature in signature.split() if not feature.endswith(":dynamic")} - working
        if not working or unproven_features & failing:
            return FAILS
        return None if unproven_features else WORKS

    def has_signature(self, node: Node) -> bool:
        return get_signature(node) in self._statuses.get(node.op, ())

    def has_operator(self, op: str) -> bool:
        return op in self._statuses


class MeasuredCondition:
    """The `applies` of a constraint that reads a table. The measuring script omits such constraints."""

    def __init__(self, condition: Callable[[Node], bool]) -> None:
        self.condition = condition

    def __call__(self, node: Node) -> bool:
        return self.condition(node)


def list_measured_constraints(
    source: str | Path,
    toolchain: str,
    *,
    is_allowlist: bool = False,
    rejects_unmeasured: bool = True,
    exempt_ops: Collection[str] = (),
) -> list[TargetConstraint]:
    """Reject what the table records as failing or wrong, and report what it lacks.

    With `is_allowlist` every feature of a node must have been measured; otherwise its operator must.
    """
    table, form = CapabilityTable(source), "with these dtypes, ranks and attributes"

    def match_status(status: str | None) -> MeasuredCondition:
        return MeasuredCondition(lambda node: node.op not in exempt_ops and table.get_status(node) == status)

    is_measured_failure = MeasuredCondition(lambda node: match_status(FAILS)(node) and table.has_signature(node))
    is_unmeasured_op = MeasuredCondition(lambda node: node.op not in exempt_ops and not table.has_operator(node.op))
    return [
        TargetConstraint(REJECTED, ANY, f"{toolchain} fails on it {form}", applies=is_measured_failure),
        TargetConstraint(
            REJECTED, ANY, f"{toolchain} fails on similar nodes", applies=match_status(FAILS), is_unmeasured=True
        ),
        TargetConstraint(REJECTED, ANY, f"{toolchain} computes it incorrectly {form}", applies=match_status(WRONG)),
        TargetConstraint(
            REJECTED,
            ANY,
            f"it is not known to work on {toolchain}{f' {form}' if is_allowlist else ''}",
            applies=match_status(None) if is_allowlist else is_unmeasured_op,
            is_verified=rejects_unmeasured,
            is_unmeasured=True,
        ),
    ]
