"""Upgrade a legacy operator to Paddle 3: apply Paddle's renamings, then the semantic changes.

An operator without a Paddle 3 equivalent keeps its arguments in snake case. If a later operator reuses its name, it
is called `legacy_NAME`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from paddlemap.core.paddle_ir.program import Op, Port, Var
from paddlemap.core.paddle_ir.signatures import LegacySignature, Signature, get_legacy_signature, get_signature
from paddlemap.core.readers.paddle.gradients import upgrade_gradient
from paddlemap.core.tensors import dtypes

# Paddle 1 operators that differ from their successors only in lacking the XShape output.
_ALIASES = {name: f"{name}2" for name in ("reshape", "transpose", "squeeze", "unsqueeze", "flatten")}
_REUSED_NAMES = {
    "lookup_table": "legacy_embedding",
    **{
        name: f"legacy_{name}"
        for name in "one_hot expand_as diag isfinite isinf isnan linear_interp bicubic_interp trilinear_interp".split()
    },
}
_NAMES = {
    **_REUSED_NAMES,
    "rms_norm": "fused_rms_norm_quant",
    "rnn_memory_helper": "assign",
    "write_to_array": "array_write",
    "read_from_array": "array_read",
    "lod_array_length": "array_length",
}
# What Paddle's own table lacks: legacy operator -> {port or attribute: name in Paddle 3}.
_EXTRA_RENAMES = {
    "cast": {"out_dtype": "dtype"},
    "fill_constant": {"ShapeTensor": "shape", "ShapeTensorList": "shape", "ValueTensor": "value"},
    "increment": {"step": "value"},
    "one_hot_v2": {"depth": "num_classes", "depth_tensor": "num_classes"},
    "read_from_array": {"X": "array"},
    "repeat_interleave": {"RepeatsTensor": "repeats"},
    "set_value": {"ValueTensor": "values"},
    "split": {"AxisTensor": "axis", "SectionsTensorList": "sections"},
}
# Paddle 1 operators that the tables lack, and whose results need an order.
_REMOVED_SIGNATURES = {"lstmp": LegacySignature(outputs=("Projection", "Cell"))}
_LIST_PRECEDENCE_OPS = {"reshape2", "uniform_random", "gaussian_random", "randint"}
_DTYPE_ATTRIBUTES = ("dtype", "out_dtype", "in_dtype")
_TYPED_VALUES = ("fp32_values", "fp64_values", "fp16_values", "int32_values", "int64_values", "bool_values")


class _UpgradePlan(NamedTuple):
    name: str
    renamed: Mapping[str, str]
    lists: frozenset[str]  # legacy ports that hold lists
    results: Sequence[str]
    defaults: Mapping[str, Any]


def upgrade_op(op_type: str, inputs: dict[str, list[Var]], attrs: dict[str, Any], outputs: dict[str, list[Var]]) -> Op:
    op_type = _ALIASES.get(op_type, op_type)
    plan = _get_upgrade_plan(op_type)
    if op_type.endswith("_grad") and (
        gradient := upgrade_gradient(
            op_type, inputs, outputs, lambda name, ports: upgrade_op(name, ports, attrs, {}), _rename_port
        )
    ):
        return gradient
    if plan is None:
        op = Op(
            op_type,
            {_convert_to_snake_case(port): _create_custom_port(port, variables) for port, variables in inputs.items()},
            attrs,
            [],
        )
        op.results, op.is_custom = [_create_custom_port(port, variables) for port, variables in outputs.items()], True
        return op
    renamed = plan.renamed
    op = Op(plan.name, {}, {renamed.get(name, name): value for name, value in attrs.items()}, [])
    op.defaults = plan.defaults
    _decode_dtype_attributes(op.attrs)
    for name, value in list(op.attrs.items()):
        if isinstance(value, Var) or (isinstance(value, list) and value and isinstance(value[0], Var)):
            op.inputs[name] = op.attrs.pop(name)
    # Of two ports for one argument, the later in this order wins.
    for port in sorted(inputs, key=lambda port: (port in plan.lists) == (op_type in _LIST_PRECEDENCE_OPS)):
        name = renamed.get(port) or _convert_to_snake_case(port)
        op.inputs[name] = _create_port(inputs[port], port in plan.lists)
        op.attrs.pop(name, None)
    results = {
        renamed.get(port) or _convert_to_snake_case(port): _create_port(variables, port in plan.lists)
        for port, variables in outputs.items()
    }
    op.results = [results.get(name) for name in plan.results] if plan.results else [*results.values()]
    if change := _CHANGES.get(op_type, _upgrade_reduce if op_type.startswith("reduce_") else None):
        change(op)
    return op


def _rename_port(op_type: str, port: str) -> str:
    plan = _get_upgrade_plan(op_type)
    return (plan and plan.renamed.get(port)) or _convert_to_snake_case(port)


def get_current_name(op_type: str) -> str:
    plan = _get_upgrade_plan(_ALIASES.get(op_type, op_type))
    return op_type if plan is None else plan.name


@lru_cache(maxsize=2048)
def _get_upgrade_plan(op_type: str) -> _UpgradePlan | None:
    legacy = get_legacy_signature(op_type) or _REMOVED_SIGNATURES.get(op_type)
    if legacy is None and op_type not in _NAMES:
        return None
    legacy = legacy or LegacySignature()
    name = _NAMES.get(op_type) or legacy.name or op_type
    current = get_signature(name) or get_signature(f"{name}_") or Signature()
    renamed = {
        old_name: new_name
        for old_name, new_name in legacy.renamed.items()
        if old_name not in current.attributes or new_name in current.attributes
    }
    renamed |= {port: argument for argument, ports in legacy.tensors.items() for port in ports}
    renamed |= _EXTRA_RENAMES.get(op_type, {})
    outputs = [renamed.get(port) or _convert_to_snake_case(port) for port in legacy.outputs]
    # Results keep Paddle 3's order. A result whose renaming the table omits takes the remaining index.
    unmatched_outputs = iter([port for port in outputs if port not in current.results])
    results = [
        port if port in outputs or not outputs else next(unmatched_outputs, port) for port in current.results
    ] or outputs
    defaults = {renamed.get(key, key): value for key, value in legacy.defaults.items()}
    _decode_dtype_attributes(defaults)
    return _UpgradePlan(name.removesuffix("_"), renamed, frozenset(legacy.lists), results, defaults)


@lru_cache(maxsize=2048)
def _convert_to_snake_case(port: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", port.partition("@")[0]).lower()


def _create_port(variables: list[Var], is_list: bool) -> Port:
    return variables if is_list or len(variables) > 1 else variables[0]


def _create_custom_port(port: str, variables: list[Var]) -> Port:
    return _create_port(variables, "@VECTOR" in port)


def _decode_dtype_attributes(attrs: dict[str, Any]) -> None:
    for key in _DTYPE_ATTRIBUTES:
        if isinstance(number := attrs.get(key), int):
            attrs[key] = None if number < 0 else dtypes.PADDLE_TYPE_CODES.get(number, f"number {number}")


def _upgrade_reduce(op: Op) -> None:
    op.attrs.pop("in_dtype", None)
    if op.attrs.pop("reduce_all", False):
        op.inputs.pop("axis", None)
        op.attrs["axis"] = []


def _upgrade_tolerances(op: Op) -> None:
    op.attrs |= {key: float(op.attrs[key]) for key in ("rtol", "atol") if key in op.attrs}  # saved as text


def _upgrade_cast(op: Op) -> None:
    op.attrs.pop("in_dtype", None)


def _upgrade_fc(op: Op) -> None:
    """The optimizer declares no type for the padded copy of a weight, which reads as bool."""
    if op.attrs.get("padding_weights") and isinstance(weight := op.inputs["w"], Var):
        weight.dtype = weight.shape = None


def _upgrade_fill_constant(op: Op) -> None:
    text = op.attrs.pop("str_value", "")
    if text and "value" not in op.inputs:
        op.attrs["value"] = int(text) if re.fullmatch(r"-?\d+", text) else float(text)


def _upgrade_typed_values(op: Op) -> None:
    for key in _TYPED_VALUES:
        if values := op.attrs.pop(key, None):
            op.attrs["values"] = values


def _upgrade_set_value(op: Op) -> None:
    _upgrade_typed_values(op)
    op.attrs.pop("dtype", None)
    if "values" in op.inputs:
        op.name = "set_value_with_tensor"
        op.attrs.pop("values", None)
        op.attrs.pop("shape", None)


def _upgrade_split(op: Op) -> None:
    if op.attrs.get("num"):
        op.name = "split_with_num"
        op.attrs.pop("sections", None)


def _upgrade_tril_triu(op: Op) -> None:
    op.name = "tril" if op.attrs.pop("lower") else "triu"


def _upgrade_repeat_interleave(op: Op) -> None:
    if "repeats" in op.inputs:
        op.name = "repeat_interleave_with_tensor_index"


def _upgrade_write_to_array(op: Op) -> None:
    op.inputs["array"] = op.results[0]


_CHANGES: dict[str, Callable[[Op], None]] = {
    "allclose": _upgrade_tolerances,
    "assign_value": _upgrade_typed_values,
    "cast": _upgrade_cast,
    "fc": _upgrade_fc,
    "fill_constant": _upgrade_fill_constant,
    "fill_constant_batch_size_like": _upgrade_fill_constant,
    "isclose": _upgrade_tolerances,
    "repeat_interleave": _upgrade_repeat_interleave,
    "rnn_memory_helper": lambda op: op.attrs.clear(),
    "set_value": _upgrade_set_value,
    "split": _upgrade_split,
    "tril_triu": _upgrade_tril_triu,
    "write_to_array": _upgrade_write_to_array,
}
