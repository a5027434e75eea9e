"""Node emission: type inference, simplification, folding, legalization and common subexpression elimination."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from paddlemap.core.builder.operators import OnnxOperators
from paddlemap.core.errors import Unsupported
from paddlemap.core.onnx_ir.graph import MAX_ELEMENTS, Node, NodeBuilder, Operand, Value
from paddlemap.core.ops import value_propagation
from paddlemap.core.ops.inference import Type
from paddlemap.core.ops.schemas import ATTRIBUTES_TO_INPUTS, Schema, get_canonical_schema
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.dimensions import Shape, SymbolicDim
from paddlemap.core.tensors.dtypes import Array, DType
from paddlemap.core.tensors.weights import Weight

type DTypeLike = DType | str | type[np.generic]

_RANDOM = frozenset(
    {"Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
_AXIS_OF_FIRST_INPUT = frozenset(
    {
        "ArgMax",
        "ArgMin",
        "Compress",
        "Concat",
        "Flatten",
        "Gather",
        "GatherElements",
        "ScatterElements",
        "Split",
        "TopK",
    }
)


def resolve_dtype(dtype: DTypeLike) -> DType:
    """The dtype for a numpy dtype, a numpy scalar type such as `np.float32`, or a name such as "float32"."""
    if isinstance(dtype, np.dtype):
        return dtype
    for name, candidate in dtypes.BY_NAME.items():
        if dtype is candidate.type or (isinstance(dtype, str) and dtype == name):
            return candidate
    raise Unsupported(f"the dtype {dtype!r:.80} is unknown; use a numpy dtype or one of {', '.join(dtypes.BY_NAME)}")


class Emitter(OnnxOperators, ABC):
    """`g.AnyOnnxOp(inputs..., attribute=...)` emits a node; `outputs=N` returns a list of N results."""

    def __init__(self, opset: int, avoid: frozenset[str] = frozenset()) -> None:
        self.opset = opset
        self.avoid = avoid  # operators to decompose where a rule exists
        self.domains: dict[str, int] = {}
        self.layer = ""  # the name prefix of emitted nodes
        self.nodes: list[Node] = []
        self.held_bytes = 0  # of folded constants
        self._g = cast(NodeBuilder, self)
        self._constants: dict[Hashable, Value] = {}
        # Reusable in this scope: outputs by node, integer tensors by elements, and (value, axis) by dimension.
        self._cache: dict[Hashable, Any] = {}

    @contextmanager
    def enter_subgraph(self) -> Iterator[list[Node]]:
        """Collect the nodes of a subgraph. They may reuse outer values; outer nodes cannot reuse theirs."""
        outer_nodes, cache_size = self.nodes, len(self._cache)
        self.nodes = []
        try:
            yield self.nodes
        finally:
            self.nodes = outer_nodes
            while len(self._cache) > cache_size:
                self._cache.popitem()

    def clear_cache(self) -> None:
        """Stop reusing the nodes emitted so far, which a pass may have removed or moved."""
        self._cache.clear()

    def add_input(self, dtype: DType, shape: Shape | None, name: str = "") -> Value:
        """Create an input of the current graph or subgraph."""
        value = Value(self._g, dtype, shape, name)
        self.register_dims(value)
        return value

    def register_dims(self, value: Value) -> None:
        """Register `value` as the run-time source of its dynamic dimensions."""
        for axis, dim in enumerate(value.shape or ()):
            if isinstance(dim, SymbolicDim):
                self._cache.setdefault(dim, (value, axis))

    def const(self, values: Any, dtype: DTypeLike | None = None) -> Value:
        """Create a constant. Without `dtype`, Python floats become float32 and Python ints int64."""
        dtype = None if dtype is None else resolve_dtype(dtype)
        if isinstance(values, Weight):
            if values.size > MAX_ELEMENTS or values.dtype not in value_propagation.PROPAGATED_DTYPES:
                return self._create_constant(values)
            values = values.load()
        array = np.asarray(values)
        if dtype is None and not isinstance(values, (np.ndarray, np.generic)):
            dtype = {"f": dtypes.FLOAT32 if array.size else dtypes.INT64, "i": dtypes.INT64}.get(array.dtype.kind)
        if dtype is not None and dtype != array.dtype:
            if array.dtype.kind in "OUS":
                raise Unsupported(f"{values!r:.80} is not a valid {dtype} constant")
            with np.errstate(all="ignore"):
                array = array.astype(dtype)
        if array.size > MAX_ELEMENTS:
            return self._create_constant(array)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self._create_constant(array)
        return self._constants[key]

    def _create_constant(self, data: Array | Weight) -> Value:
        value = Value(self._g, data.dtype, data.shape)
        value.data = data
        if data.size <= MAX_ELEMENTS and data.dtype in value_propagation.PROPAGATED_DTYPES and len(data.shape) <= 1:
            value.elements = tuple(value.ints or ())
        return value

    def _create_empty_tensor(self, shape: tuple[int, ...], dtype: DType) -> Value:
        if len(shape) > dimensions.MAX_RANK or min(shape) < 0 or math.prod(filter(None, shape)) >= 2**56:
            raise Unsupported(f"the shape {list(shape)!r:.80} is out of range")
        return self.const(np.zeros(shape, dtype))

    def const_like(self, operand: Operand, reference: Value) -> Value:
        """Convert a number to a constant with the dtype of `reference`. Return a Value unchanged."""
        return operand if isinstance(operand, Value) else self._create_literal(operand, reference.dtype)

    def _create_literal(self, values: Any, dtype: DType) -> Value:
        if isinstance(values, float) and dtype.kind in "iub" and not values.is_integer():
            raise Unsupported(f"{values} does not fit {dtype}")
        return self.const(values, dtype)

    def emit(
        self, op: str, inputs: Sequence[Operand | None], attrs: dict[str, Any] | None = None, outputs: int | None = None
    ) -> list[Value]:
        """Emit the standard operator `op`. Return its outputs, or the reused, folded or simplified equivalents."""
        op_schema = get_canonical_schema(op, self.opset)
        node = self._create_node(op_schema, list(inputs), attrs or {})
        count = outputs or op_schema.min_outputs
        key = _get_cache_key(node, count)
        if (results := self._cache.get(key)) is None:
            node.outputs = [Value(self._g, dtypes.BOOL, None) for _ in range(count)]
            results = self._process_node(node)
            if key is not None:
                self._cache[key] = results
        return list(results)

    def append_node(self, node: Node, types: Sequence[Type]) -> list[Value]:
        """Append `node` without simplification or legalization, with outputs of `types`."""
        node.outputs = [Value(self._g, dtypes.BOOL, None) for _ in types]
        assign_types(node, types)
        return self._insert_node(node)

    def _insert_node(self, node: Node) -> list[Value]:
        for value in node.outputs:
            value.node = node
        self.nodes.append(node)
        return node.outputs

    def _create_node(self, op_schema: Schema, inputs: list[Any], keywords: dict[str, Any]) -> Node:
        op, attrs = op_schema.op, dict[str, Any]()
        for name, value in keywords.items():
            if value is None:
                continue
            if (
                name not in op_schema.attribute_types
                and (input_index := _find_input_index(op_schema, name)) is not None
            ):
                inputs += [None] * (input_index + 1 - len(inputs))
                inputs[input_index] = [value] if name == "k" and op == "TopK" and isinstance(value, int) else value
            else:
                convert = op_schema.conversions.get(name)
                if isinstance(value, np.dtype):
                    value = dtypes.to_onnx(value)
                attrs[name] = convert(value) if convert else tuple(value) if isinstance(value, list) else value
        while inputs and inputs[-1] is None:
            inputs.pop()
        if len(inputs) > 1 or (inputs and not isinstance(inputs[0], Value)):
            self._bind_operand_dtypes(op_schema, inputs)
        if attrs.get("axis", 0) < 0 and op in _AXIS_OF_FIRST_INPUT and inputs[0].shape is not None:
            attrs["axis"] = inputs[0].normalize_axis(attrs["axis"])
        return Node(op, inputs, attrs, self.layer)

    def _bind_operand_dtypes(self, op_schema: Schema, inputs: list[Any]) -> None:
        bound_dtypes: dict[str, DType] = {}
        literals = []
        for index, value in enumerate(inputs):
            if isinstance(value, Value):
                dtype = bound_dtypes.setdefault(op_schema.get_input_type(index), value.dtype)
                if dtype != value.dtype and op_schema.is_homogeneous:
                    raise Unsupported(f"{op_schema.op} cannot mix {dtype} and {value.dtype}")
            elif value is not None:
                literals.append(index)
        for index in literals:
            parameter = op_schema.get_input_type(0 if op_schema.op == "Pow" else index)
            if parameter not in bound_dtypes:
                default_dtype, allowed = self.const(inputs[index]).dtype, op_schema.get_kernel_dtypes(parameter)
                bound_dtypes[parameter] = next(
                    (d for d in (default_dtype, dtypes.INT64, dtypes.FLOAT32) if d in allowed), default_dtype
                )
            inputs[index] = self._create_literal(inputs[index], bound_dtypes[parameter])

    @abstractmethod
    def _process_node(self, node: Node) -> list[Value]:
        """Infer the node's types, and return its outputs or the values that replace them."""


def _find_input_index(op_schema: Schema, name: str) -> int | None:
    if name.lower() in op_schema.input_names:
        return op_schema.input_names.index(name.lower())
    former_attributes = ATTRIBUTES_TO_INPUTS.get(op_schema.op, (0, ()))[1]
    return 1 + former_attributes.index(name) if name in former_attributes else None


def _get_cache_key(node: Node, count: int) -> Hashable:
    if node.op in _RANDOM:
        return None
    attrs = (
        (name, (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value)
        for name, value in node.attrs.items()
    )
    key = (node.op, count, *node.inputs, *attrs)
    return (
        key if all(isinstance(value, (int, float, str, tuple, np.ndarray)) for value in node.attrs.values()) else None
    )


def assign_types(node: Node, types: Sequence[Type]) -> None:
    for value, value_type in zip(node.outputs, types, strict=True):
        if value_type.shape and len(value_type.shape) > dimensions.MAX_RANK:
            raise Unsupported(f"a tensor has {len(value_type.shape)} axes; the limit is {dimensions.MAX_RANK}")
        value.dtype, value.shape, value.is_sequence = value_type
