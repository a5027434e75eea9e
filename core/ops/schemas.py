"""Operator schemas by opset, and the dtypes for which ONNX Runtime has kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property, lru_cache
from typing import Any

from onnx import AttributeProto, defs, helper

from paddlemap.core.files.tables import Table
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dtypes import DType

OLDEST_OPSET = 7
NEWEST_OPSET = 29
NEWEST_RUNTIME_OPSET = 28  # the newest that ONNX Runtime loads; a newer one is written only on request
DEFAULT_OPSET = 17

# Attributes that became inputs: operator -> the opset where they did, and their old names from input 1 on.
ATTRIBUTES_TO_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value", "axes")),
    "ReduceSum": (13, ("axes",)),
    "Slice": (10, ("starts", "ends", "axes", "steps")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "TopK": (10, ("k",)),
    "Unsqueeze": (13, ("axes",)),
    "Upsample": (9, ("scales",)),
    **{
        f"Reduce{kind}": (18, ("axes",))
        for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
    },
}
_KERNELS = Table(__file__, "kernels.tsv")
_DTYPES = {**dtypes.BY_NAME, "float": dtypes.FLOAT32, "double": dtypes.FLOAT64}
_CONVERSIONS: dict[int, Callable[[Any], Any]] = {
    AttributeProto.INT: int,
    AttributeProto.FLOAT: float,
    AttributeProto.INTS: lambda values: tuple(map(int, values)),
    AttributeProto.FLOATS: lambda values: tuple(map(float, values)),
    AttributeProto.STRINGS: tuple,
}


class Schema:
    """One operator at one opset."""

    def __init__(self, source: defs.OpSchema, opset: int) -> None:
        self.source, self.op, self.opset = source, source.name, opset
        self.since = source.since_version
        inputs = source.inputs
        self.input_names = [parameter.name.lower() for parameter in inputs]
        self.input_types = [parameter.type_str for parameter in inputs]
        self.output_types = [parameter.type_str for parameter in source.outputs]
        self.is_homogeneous = all(parameter.is_homogeneous for parameter in inputs)
        self.min_inputs, self.max_inputs, self.min_outputs = source.min_input, source.max_input, source.min_output
        attributes: dict[str, Any] = source.attributes
        self.attribute_types = {name: int(attribute.type) for name, attribute in attributes.items()}
        self.conversions = {name: _CONVERSIONS.get(kind) for name, kind in self.attribute_types.items()}
        self._type_constraints = {rule.type_param_str: rule.allowed_type_strs for rule in source.type_constraints}
        self._kernel_dtypes: dict[str, frozenset[DType]] = {}

    @cached_property
    def defaults(self) -> dict[str, Any]:
        declared = {name: attribute.default_value for name, attribute in self.source.attributes.items()}
        return {name: decode_attribute(default) for name, default in declared.items() if default.type}

    @property
    def lacks_kernel(self) -> bool:
        """Whether ONNX Runtime runs only earlier versions of the operator."""
        source: Any = self.source
        is_function = source.has_function or source.has_context_dependent_function
        return not is_function and self.since > max(
            (since for since, _ in _KERNELS.get(self.op) or ()), default=self.since
        )

    def get_input_type(self, index: int) -> str:
        return self.input_types[min(index, len(self.input_types) - 1)]

    def get_allowed_dtypes(self, parameter: str) -> frozenset[DType]:
        names = (text.rpartition("(")[2].rstrip(")") for text in self._type_constraints.get(parameter, [parameter]))
        return frozenset(_DTYPES[name] for name in names if name in _DTYPES)

    def get_kernel_dtypes(self, parameter: str) -> frozenset[DType]:
        """The dtypes that the schema allows for a type parameter and that ONNX Runtime computes."""
        if parameter not in self._kernel_dtypes:
            allowed = self.get_allowed_dtypes(parameter)
            versions = [types for since, types in _KERNELS.get(self.op) or () if since <= self.since]
            if not versions:  # the runtime expands the function into operators that may have only float32 kernels
                allowed -= {dtypes.FLOAT64, dtypes.BFLOAT16}
            elif names := versions[-1].get(parameter):
                # The runtime computes float16 in float32 by itself.
                allowed &= {dtypes.FLOAT16, *(_DTYPES.get(name) for name in names.split())}
            self._kernel_dtypes[parameter] = allowed
        return self._kernel_dtypes[parameter]


def decode_attribute(attribute: AttributeProto) -> Any:
    """Decode a non-graph attribute: bytes to str, and lists to tuples."""
    value = helper.get_attribute_value(attribute)
    if isinstance(value, list):
        return tuple(map(_decode_text, value))
    return _decode_text(value)


def _decode_text(value: Any) -> Any:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


@lru_cache(maxsize=4096)
def get_schema(op: str, opset: int) -> Schema | None:
    if not defs.has(op, opset):
        return None
    source = defs.get_schema(op, opset)
    return None if source.deprecated else Schema(source, opset)


def find_first_opset(op: str, predicate: Callable[[Schema], bool] = bool, start: int = OLDEST_OPSET) -> int | None:
    for opset in range(start, NEWEST_OPSET + 1):
        if (op_schema := get_schema(op, opset)) and predicate(op_schema):
            return opset
    return None


@cache
def get_canonical_schema(op: str, opset: int) -> Schema:
    """Return the schema of the IR's form of `op`: this opset's, or the first with all its arguments as inputs."""
    opset = max(opset, ATTRIBUTES_TO_INPUTS[op][0]) if op in ATTRIBUTES_TO_INPUTS else opset
    op_schema = get_schema(op, opset) or get_schema(op, find_first_opset(op, start=opset) or OLDEST_OPSET)
    if op_schema is None:
        raise AttributeError(f"ONNX has no operator {op!r}")
    return op_schema
