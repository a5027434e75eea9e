"""Write an op-info file from descriptions of operators."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from paddlemap.core.errors import PaddlemapError, suggest_closest_name
from paddlemap.core.op_info import schema
from paddlemap.core.op_info.ini import PLAIN_NAME, quote_text


class Port(NamedTuple):
    """Dtypes have numpy's names ("float32"). With none, the port takes any."""

    name: str
    dynamic: bool = False
    dtypes: Sequence[str] = ()


class Operator(NamedTuple):
    op_type: str
    inputs: Sequence[Port] = ()
    outputs: Sequence[Port] = ()


def render(operators: Iterable[Operator], kernel_so: str = "libcust_aicpu_kernels.so") -> str:
    """The text of an .ini file. It has no comment or blank line, since the vendor's script fails on those."""
    if "/" in _validate_name(kernel_so, "kernel library") or ":" in kernel_so:
        raise PaddlemapError(f"the kernel library {quote_text(kernel_so)} must be a file name, without a directory")
    sections: dict[str, str] = {}
    for operator in operators:
        text = "".join(f"{line}\n" for line in _format_section(operator, kernel_so))
        if sections.setdefault(operator.op_type, text) != text:
            raise PaddlemapError(
                f"two operators of type {quote_text(operator.op_type)} have different ports. Rename one."
            )
    if not sections:
        raise PaddlemapError("there is no operator to write an op-info file for")
    return "".join(sections.values())


def _format_section(operator: Operator, kernel_so: str) -> Iterator[str]:
    yield f"[{_validate_name(operator.op_type, 'operator type')}]"
    overrides = {"kernelSo": kernel_so, "functionName": schema.FUNCTION_BY_BLOCK_FLAG["False"]}
    for key, setting in schema.SETTINGS.items():
        if setting.required:
            yield f"opInfo.{key}={overrides.get(key, setting.expected)}"
    for direction, ports in (("input", operator.inputs), ("output", operator.outputs)):
        if len({port.name for port in ports}) < len(ports):
            raise PaddlemapError(f"two {direction}s of {operator.op_type} have the same name. Rename one.")
        for index, port in enumerate(ports):
            group = f"{'dynamic_' * port.dynamic}{direction}{index}"
            yield f"{group}.name={_validate_name(port.name, f'{operator.op_type} {direction}')}"
            if port.dtypes:
                cann_types = (_get_cann_type(dtype, operator) for dtype in dict.fromkeys(port.dtypes))
                yield f"{group}.type={','.join(cann_types)}"


def _validate_name(name: str, role: str) -> str:
    if not PLAIN_NAME.fullmatch(name):
        allowed = "ASCII letters, digits and _ . : / + -"
        raise PaddlemapError(f"the {role} {quote_text(name)} cannot be written to an op-info file. Use only {allowed}")
    return name


def _get_cann_type(dtype: str, operator: Operator) -> str:
    if dtype not in schema.DTYPES:
        hint = suggest_closest_name(dtype, schema.DTYPES)
        raise PaddlemapError(f"{operator.op_type}: no op-info type is known for the dtype {quote_text(dtype)}.{hint}")
    return schema.DTYPES[dtype]
