"""Pass an operator through as one custom node, as CANN's AutoMappingByOpFnDynamic does."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from paddlemap.core.builder.builder import Builder
from paddlemap.core.errors import PaddlemapError, Unsupported
from paddlemap.core.lowering.mapper import Mapper, Values, register_mapper
from paddlemap.core.onnx_ir.graph import Value
from paddlemap.core.ops.inference import Type
from paddlemap.core.paddle_ir.program import Op, Port, Var, flatten_ports
from paddlemap.core.tensors import dimensions

MAX_NAME_BYTES = 1_048_576  # CANN's kMaxNameLength
IMPLEMENTATIONS = ("BUILDIN", "TVM", "CUSTOM", "AI_CPU", "CCE", "GELOCAL", "HCCL")  # CANN's ImplyType


def _check_name(name: object, description: str) -> None:
    if not isinstance(name, str) or not name:
        raise PaddlemapError(f"The {description} must be a non-empty string, not {name!r}.")
    if (length := len(name.encode())) > MAX_NAME_BYTES:
        raise PaddlemapError(f"The {description} is {length:,} bytes long; the limit is {MAX_NAME_BYTES:,}.")


@dataclass(frozen=True)
class _DynamicPort:
    name: str
    count: str

    def __post_init__(self) -> None:
        _check_name(self.name, "name of a dynamic port")
        _check_name(self.count, "name of a dynamic port's count attribute")

    def get_count(self, op: Op) -> int:
        """Return the number of tensors that this port has in `op`."""
        count_value = op.attrs.get(self.count)
        if count_value is None:
            raise Unsupported(f"it has no attribute {self.count}, which should count its dynamic port {self.name}")
        if isinstance(count_value, bool) or not isinstance(count_value, (int, list)):
            raise Unsupported(f"the attribute {self.count}={count_value!r} is no int or list, so it counts no ports")
        return count_value if isinstance(count_value, int) else len(count_value)


class DynamicInput(_DynamicPort):
    """Inputs `name0`, `name1`, ... The attribute `count` gives their number: an int, or a list's length."""


class DynamicOutput(_DynamicPort):
    """Outputs `name0`, `name1`, ... The attribute `count` gives their number: an int, or a list's length."""


@dataclass(frozen=True)
class Ports:
    """The inputs or outputs of a custom node. Without `names`, the model's tensor lists are the dynamic ports."""

    kind: str
    names: Sequence[str]
    dynamic: Mapping[str, _DynamicPort]

    def resolve_layout(self, op: Op, ports: Sequence[Port]) -> dict[str, int | None]:
        """Return each port's name and count (None unless dynamic), validated against the model."""
        names, tensor_counts = list(self.names), [len(port) if isinstance(port, list) else 1 for port in ports]
        is_list = [isinstance(port, list) for port in ports]
        if not names and self.dynamic and not any(is_list):
            names = list(self.dynamic)
        elif not names:
            unassigned_names, stem = iter(self.dynamic), self.kind
            names = [
                next(unassigned_names, f"{stem}{i}") if is_list_port else f"{stem}{i}"
                for i, is_list_port in enumerate(is_list)
            ]
            names += unassigned_names
            layout = {
                name: width if is_list_port else None
                for name, width, is_list_port in zip(names, tensor_counts, is_list)
            }
            if not self.dynamic:
                return layout
        layout = {name: self.dynamic[name].get_count(op) if name in self.dynamic else None for name in names}
        counts = [1 if count is None else count for count in layout.values()]
        if counts != tensor_counts if any(is_list) else sum(counts) != sum(tensor_counts) or min(counts) < 0:
            sources = ", ".join(f"{port.count}={op.attrs[port.count]!r:.60}" for port in self.dynamic.values())
            raise Unsupported(
                f"the {self.kind} ports {', '.join(names)} should take {counts} tensors"
                f"{sources and f' (by {sources})'}, but the model has {tensor_counts}"
            )
        return layout


class AutoMapper(Mapper):
    op_type: ClassVar[str]
    domain: ClassVar[str]
    version: ClassVar[int]
    implementation: ClassVar[str | None]
    inputs: ClassVar[Ports]
    outputs: ClassVar[Ports]
    dtypes: ClassVar[Sequence[str]]

    def opset7(self, g: Builder, *arguments: Value | list[Value] | None, **attrs: Any) -> Values:
        op, by_name = self.op, dict(zip(self.op.inputs, arguments))
        # A legacy file sorts its ports alphabetically, not in declaration order.
        declared = [name.lower() for name in self.inputs.names]
        order = declared if sorted(declared) == sorted(by_name) else list(by_name)
        operands = [by_name[name] for name in order]
        inputs = self.inputs.resolve_layout(op, [op.inputs[name] for name in order])
        outputs = self.outputs.resolve_layout(op, op.results)
        values = g.custom(
            self.op_type,
            [value for operand in operands for value in (operand if isinstance(operand, list) else [operand])],
            {name: value for name, value in attrs.items() if value is not None},
            domain=self.domain,
            version=self.version,
            types=[_get_declared_type(var) for var in flatten_ports(op.results)],
            doc=_describe_ports(inputs, outputs, self.implementation),
        )
        values_by_var: dict[Var | None, Value] = dict(zip(flatten_ports(op.results), values))
        return [
            [values_by_var[var] for var in port] if isinstance(port, list) else values_by_var.get(port)
            for port in op.results
        ]


def _get_declared_type(var: Var) -> Type:
    if var.dtype is None:
        raise Unsupported(f"the model does not declare the dtype of {var.name}")
    return Type(
        var.dtype, var.shape and tuple(dim if dim >= 0 else dimensions.create_unique_dim() for dim in var.shape)
    )


def _describe_ports(inputs: dict[str, int | None], outputs: dict[str, int | None], implementation: str | None) -> str:
    """ONNX ports have no names, so the node's doc_string holds them."""
    description: dict[str, Any] = {}
    for kind, layout in (("inputs", inputs), ("outputs", outputs)):
        ports = ([name] if count is None else [f"{name}{i}" for i in range(count)] for name, count in layout.items())
        description[kind] = [name for names in ports for name in names]
        description[f"dynamic_{kind}"] = {name: count for name, count in layout.items() if count is not None}
    return json.dumps(description | ({"implementation": implementation} if implementation else {}))


def auto_map(
    op: str,
    op_type: str | None = None,
    *,
    domain: str = "paddle.custom",
    version: int = 1,
    dynamic: Sequence[DynamicInput | DynamicOutput] = (),
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    implementation: str | None = None,
    replace: bool = False,
) -> type[AutoMapper]:
    """Register a mapper that emits `op` as one node of `op_type`, with its inputs and attributes unchanged.

    `inputs` and `outputs` name the ports in order, including dynamic ones. `dtypes` lists the kernel's dtypes for
    `op-info generate`. The domain "ai.onnx" writes the node without a domain, for parsers that allow one import.
    """
    mapper = create_auto_mapper(op, op_type, domain, version, dynamic, inputs, outputs, dtypes, implementation)
    return register_mapper([op], mapper, replace)


def create_auto_mapper(
    op: str,
    op_type: str | None,
    domain: str,
    version: int = 1,
    dynamic: Sequence[DynamicInput | DynamicOutput] = (),
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    implementation: str | None = None,
) -> type[AutoMapper]:
    """Create the mapper that `auto_map` registers."""
    for name, description in ((op, "operator"), (op_type or op, "node type"), (domain, "domain")):
        _check_name(name, description)
    for name in (*inputs, *outputs):
        _check_name(name, "name of a port")
    normalized_implementation = implementation and implementation.upper().replace(" ", "_").replace("AICPU", "AI_CPU")
    if normalized_implementation and normalized_implementation not in IMPLEMENTATIONS:
        raise PaddlemapError(f"The implementation {implementation!r} is none of {', '.join(IMPLEMENTATIONS)}.")
    fields: dict[str, Any] = {"op_type": op_type or op, "domain": domain, "version": version, "dtypes": tuple(dtypes)}
    for kind, names, port_type in (("input", inputs, DynamicInput), ("output", outputs, DynamicOutput)):
        ports = [port for port in dynamic if isinstance(port, port_type)]
        port_group = fields[f"{kind}s"] = Ports(kind, tuple(names), {port.name: port for port in ports})
        if (
            len(port_group.dynamic) < len(ports)
            or len(set(names)) < len(names)
            or (names and port_group.dynamic.keys() - names)
        ):
            raise PaddlemapError(f"The {kind} ports of {op} need distinct names, with every dynamic one among them.")
    fields |= {"implementation": normalized_implementation, "__doc__": f"Passed through as {domain}::{op_type or op}."}
    return type(f"auto_map({op})", (AutoMapper,), fields)
