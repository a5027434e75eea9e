"""Bind an operator's inputs and attributes to a mapper method's parameters, converted by their annotations."""

from __future__ import annotations

import inspect
import math
import types
import typing
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.errors import Unsupported
from paddlemap.core.lowering.attributes import IGNORED, is_ignorable_attribute
from paddlemap.core.onnx_ir.graph import Complex, Value
from paddlemap.core.paddle_ir.program import Op
from paddlemap.core.tensors import dimensions, dtypes

type Convert = Callable[[Builder, Any], Any]
_MAX_ITEMS = 1 << 16  # of a tensor that a mapper takes as a list
_REQUIRED = inspect.Parameter.empty


class _ArgumentTypeError(Exception):
    """An argument does not match its annotation. The message follows the argument's name."""


class _Parameter(NamedTuple):
    name: str
    convert: Convert
    default: Any
    is_positional: bool


class Binder:
    def __init__(self, method: Callable[..., Any]) -> None:
        hints = typing.get_type_hints(method, localns={"np": np, "Any": Any})
        parameters = list(inspect.signature(method).parameters.values())[2:]
        self._parameters = [
            _Parameter(p.name, _get_converter(hints.get(p.name, Any)), _get_default(p, hints), p.kind != p.KEYWORD_ONLY)
            for p in parameters
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        # `in_` takes the argument `in`.
        self._names = {p.name.removesuffix("_") for p in self._parameters}
        self._has_var_positional = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        self._has_var_keyword = any(p.kind == p.VAR_KEYWORD for p in parameters)

    def _match_inputs(self, op: Op) -> Mapping[str, str]:
        """Map each input name to its parameter name."""
        if not op.is_custom or (self._names.issuperset(op.inputs) and not all(n[1:].isdigit() for n in op.inputs)):
            return {name: name for name in op.inputs if name in self._names}
        positional = (p.name.removesuffix("_") for p in self._parameters if p.is_positional and p.name not in op.attrs)
        return dict(zip(op.inputs, positional))

    def check_arguments(self, op: Op, ignores: tuple[str, ...]) -> None:
        """Raise Unsupported for an input or attribute that the method does not handle."""
        unhandled = []
        if not self._has_var_positional and (op.is_custom or not self._names.issuperset(op.inputs)):
            parameter_names = self._match_inputs(op)
            unbound_inputs = (
                name for name, port in op.inputs.items() if port and name not in parameter_names and name not in ignores
            )
            unhandled += [f"input {name}" for name in unbound_inputs]
        if not self._has_var_keyword:
            for name in op.attrs.keys() - self._names - IGNORED:
                if name not in ignores and not is_ignorable_attribute(name, op.attrs[name], op.defaults):
                    unhandled.append(f"attribute {name}={op.attrs[name]!r:.80}")
        if unhandled:
            raise Unsupported(
                f"unsupported {' and '.join(sorted(unhandled))}. If the model is from a newer Paddle, "
                "upgrade paddlemap; a plugin can replace the mapper"
            )

    def bind_arguments(self, g: Builder, op: Op, inputs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        parameter_names = self._match_inputs(op)
        bound_inputs = {parameter: inputs[name] for name, parameter in parameter_names.items()}
        positional, keywords = [], {}
        for name, convert, default, is_positional in self._parameters:
            key = name.removesuffix("_")
            value = (
                bound_inputs[key] if key in bound_inputs else op.attrs[key] if key in op.attrs else op.defaults.get(key)
            )
            if value is not None:
                try:
                    value = convert(g, value)
                except _ArgumentTypeError as error:
                    raise Unsupported(f"{key} {error}") from None
            elif default is _REQUIRED:
                raise Unsupported(f"the model gives no {key}")
            else:
                value = default
            if is_positional:
                positional.append(value)
            else:
                keywords[name] = value
        if self._has_var_positional:
            positional += [value for name, value in inputs.items() if name not in parameter_names]
        if self._has_var_keyword:
            keywords |= {name: v for name, v in op.attrs.items() if name not in self._names and name not in IGNORED}
        return positional, keywords


get_binder = lru_cache(maxsize=2048)(Binder)


def _get_default(parameter: inspect.Parameter, hints: dict[str, Any]) -> Any:
    hint = hints.get(parameter.name)
    is_optional = parameter.kind != parameter.KEYWORD_ONLY if hint is None else type(None) in _get_union_members(hint)
    return None if parameter.default is _REQUIRED and is_optional else parameter.default


def _get_union_members(hint: Any) -> set[Any]:
    """Return the members of a union, with `type X = ...` aliases and Annotated resolved."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if isinstance(hint, typing.TypeAliasType):
        return _get_union_members(hint.__value__)
    if isinstance(origin, typing.TypeAliasType):
        value, bound = origin.__value__, dict(zip(origin.__type_params__, arguments))
        parameters = getattr(value, "__parameters__", ())
        return _get_union_members(
            value[tuple(bound[name] for name in parameters)] if parameters else bound.get(value, value)
        )
    if origin is typing.Annotated:
        return _get_union_members(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return set().union(*map(_get_union_members, arguments))
    return {type(None) if hint is None else hint}


def _get_converter(hint: Any) -> Convert:
    member_types = _get_union_members(hint) - {type(None)}
    if len(member_types) == 1:
        (hint,) = member_types
        origin = typing.get_origin(hint) or hint
        if origin is np.dtype:
            return _convert_to_dtype
        if (isinstance(origin, type) and issubclass(list, origin) and origin is not object) or origin is tuple:
            return partial(_convert_to_list, _get_union_members((*typing.get_args(hint), Any)[0]))
    return _CONVERTERS.get(frozenset(member_types), _convert_identity)


def _convert_identity(g: Builder, argument: Any) -> Any:
    return argument


def _convert_to_value(g: Builder, argument: Any) -> Value:
    if isinstance(argument, Value):
        return argument
    if isinstance(argument, Complex):
        raise _ArgumentTypeError("is complex, which this operator's mapper does not take")
    if isinstance(argument, list) and argument and isinstance(argument[0], Value):
        return g.vector(argument)
    numbers = [_check_number(number) for number in argument] if isinstance(argument, list) else _check_number(argument)
    has_float = any(isinstance(number, float) for number in (numbers if isinstance(numbers, list) else [numbers]))
    return g.const(numbers, dtypes.FLOAT64 if has_float else None)


def _convert_to_value_or_complex(g: Builder, argument: Any) -> Value | Complex:
    return argument if isinstance(argument, Complex) else _convert_to_value(g, argument)


def _convert_to_complex(g: Builder, argument: Any) -> Complex:
    if not isinstance(argument, Complex):
        raise _ArgumentTypeError("should be complex")
    return argument


def _check_number(argument: Any) -> float:
    if not isinstance(argument, (int, float)) or (isinstance(argument, int) and not -(2**63) <= argument < 2**63):
        raise _ArgumentTypeError(f"should be a number, not {argument!r:.80}")
    return argument


def _convert_to_number(g: Builder, argument: Any) -> float | Value:
    """Integers stay ints, so that large values remain exact."""
    if isinstance(argument, list) and len(argument) == 1:
        argument = argument[0]
    if not isinstance(argument, Value):
        return _check_number(argument)
    return g.as_scalar(argument) if argument.scalar is None else argument.scalar


def _convert_to_int(g: Builder, argument: Any) -> int | Value:
    number = _convert_to_number(g, argument)
    if isinstance(number, Value):
        return g.cast(number, dtypes.INT64)
    if not math.isfinite(number):
        raise _ArgumentTypeError(f"should be an integer, not {number}")
    return max(-(2**63), min(int(number), 2**63 - 1))


def _convert_to_constant(convert: Convert, g: Builder, argument: Any) -> Any:
    number = convert(g, argument)
    if isinstance(number, Value):
        raise _ArgumentTypeError("is computed at run time, but must be known at export")
    return number


def _convert_to_str(g: Builder, argument: Any) -> str:
    if not isinstance(argument, str):
        raise _ArgumentTypeError(f"should be a string, not {argument!r:.80}")
    return argument


def _convert_to_dtype(g: Builder, argument: Any) -> dtypes.DType:
    return dtypes.get_dtype(
        _convert_to_str(g, dtypes.PADDLE_TYPE_CODES.get(argument, argument) if isinstance(argument, int) else argument)
    )


def _convert_to_list(member_types: set[Any], g: Builder, argument: Any) -> list[Any]:
    convert = _CONVERTERS.get(frozenset(member_types), _convert_identity)
    parts = argument if isinstance(argument, list) else [argument]
    if not parts and Value in member_types and not member_types & {int, float}:
        raise _ArgumentTypeError("is an empty list of tensors")
    if member_types & {int, float, bool}:
        parts = [item for part in parts for item in (_unpack_elements(g, part) if isinstance(part, Value) else [part])]
    return [convert(g, part) for part in parts]


def _unpack_elements(g: Builder, vector: Value) -> list[Any]:
    if isinstance(count := dimensions.multiply_dims(vector.shape or ()), int) and count > _MAX_ITEMS:
        raise _ArgumentTypeError(f"has {count} elements; the limit is {_MAX_ITEMS}")
    if (const := vector.const) is not None:
        return list(const.reshape(-1).tolist())
    flat = g.flatten(vector)
    return [flat[index] for index in range(flat.known_size(0))]


_CONVERTERS: dict[frozenset[Any], Convert] = {
    frozenset({Value}): _convert_to_value,
    frozenset({Complex}): _convert_to_complex,
    frozenset({Value, Complex}): _convert_to_value_or_complex,
    frozenset({int, Value}): _convert_to_int,
    frozenset({float, Value}): _convert_to_number,
    frozenset({int}): partial(_convert_to_constant, _convert_to_int),
    frozenset({float}): partial(_convert_to_constant, _convert_to_number),
    frozenset({bool}): lambda g, argument: bool(_convert_to_constant(_convert_to_number, g, argument)),
    frozenset({str}): _convert_to_str,
}
