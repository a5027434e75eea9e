"""The builder that mappers and passes receive. It types, simplifies, folds and legalizes each node."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Final, Literal, cast

import numpy as np

from paddlemap.core.builder import constant_folding, control_flow, legalization, simplification
from paddlemap.core.builder.control_flow import Body, Branch, VaryingAxes
from paddlemap.core.builder.emitter import assign_types
from paddlemap.core.builder.tensor_builder import Int, TensorBuilder
from paddlemap.core.errors import Unsupported
from paddlemap.core.onnx_ir.graph import Elements, Graph, Node, Value
from paddlemap.core.ops import inference, value_propagation
from paddlemap.core.ops.inference import Type
from paddlemap.core.ops.schemas import Schema, get_schema
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.dtypes import INT64, DType

# "static": NMS pads its detections to a fixed number. "paddable": the pass pad_proposals pads every dynamic dimension.
type NmsForm = Literal["dynamic", "static", "paddable"]


class Builder(TensorBuilder):
    """Emits ONNX nodes: `g.AnyOnnxOp(...)`, tensor helpers and control flow.

    Write a node in its newest opset form. An input may be a keyword (`axes=[0]`), and a Python number or list takes
    the dtype of the other operands. `outputs=N` returns a list of N results.
    """

    def __init__(
        self, opset: int, index_dtype: DType = INT64, avoid: frozenset[str] = frozenset(), nms_form: NmsForm = "dynamic"
    ) -> None:
        super().__init__(opset, avoid)
        self.index_dtype = index_dtype
        self.requires_static_ranks = False  # set on a retry, when an operator needed a rank that depends on the data
        self.nms_form: Final = nms_form
        self.nms_layers: set[str] = set()  # their nodes avoid the kernels that fail on empty tensors
        self._is_materializing_dims = False

    def as_index(self, indices: Value) -> Value:
        """Mark int64 `indices`, so that `--index-dtype` narrows them as far downstream as the result stays exact."""
        return indices if self.index_dtype == INT64 else self.cast(self.cast(indices, dtypes.INT32), INT64)

    def If(self, condition: Value, then: Branch, otherwise: Branch) -> list[Any]:
        """Emit an If. Each function returns its branch's values. A constant `condition` inlines one branch."""
        return control_flow.emit_if(self, condition, then, otherwise)

    def Loop(
        self,
        body: Body,
        initial: Sequence[Value | None],
        *,
        condition: Value | None = None,
        count: Int | None = None,
        varying_axes: VaryingAxes | None = None,
    ) -> list[Any]:
        """Emit a Loop that runs `body(iteration, *carried)` while `condition` holds, at most `count` times.

        `body` returns the next condition (None: continue), the next loop-carried values, and any scan outputs. The
        result is the final loop-carried values, then the stacked scan outputs. `body` may be called several times to
        find the dimensions that change; `varying_axes` caches them between calls.
        """
        trip_count = None if count is None else self.as_scalar(self.cast(count, INT64))
        return control_flow.emit_loop(
            self, body, initial, condition, trip_count, {} if varying_axes is None else varying_axes
        )

    def custom(
        self,
        op: str,
        inputs: Sequence[Value | None],
        attrs: dict[str, Any],
        *,
        domain: str,
        types: Sequence[Type | Value],
        version: int = 1,
        doc: str = "",
    ) -> list[Value]:
        """Emit a node of a custom `domain`. A value in `types` gives an output the type of that value."""
        if self.domains.setdefault(domain, version) != version:
            raise Unsupported(f"the domain {domain} is used at versions {self.domains[domain]} and {version}")
        node = Node(op, list(inputs), attrs, self.layer)
        node.domain, node.doc = domain, doc
        return self.append_node(node, [Type(t.dtype, t.shape, t.is_sequence) for t in types])

    def _process_node(self, node: Node) -> list[Value]:
        op = node.op
        rule = inference.RULES.get(op)
        types = rule(node) if rule else None
        if types is not None:
            assign_types(node, [types] if isinstance(types, Type) else types)
            if (simplified := self._simplify_node(node)) is not None:
                return simplified
        if (legalized := legalization.legalize_node(self, node)) is not None:
            return legalized
        if types is None:
            assign_types(
                node, inference.infer_with_onnx(node, cast(Schema, get_schema(op, self.opset)), len(node.outputs))
            )
        result = node.output
        if result.elements and None not in result.elements:
            self._cache.setdefault((result.dtype, result.shape, result.elements), result)
        return self._insert_node(node)

    def _simplify_node(self, node: Node) -> list[Value] | None:
        simplify = simplification.RULES.get(node.op)
        if simplify and (simplified := simplify(self, node)) is not None:
            return [simplified]
        result, is_single = node.output, len(node.outputs) == 1 and not node.output.is_sequence
        if is_single and result.shape and 0 in result.shape and (shape := dimensions.get_static_shape(result.shape)):
            return [self._create_empty_tensor(shape, result.dtype)]
        is_constant = all(value is None or value.data is not None for value in node.inputs)
        if is_constant and (folded := constant_folding.fold_constants(self, node)):
            return [self.const(data) for data in folded]
        if result.is_sequence:
            result.elements = () if node.op == "SequenceEmpty" else None
        elif (
            is_single
            and result.dtype in value_propagation.PROPAGATED_DTYPES
            and (elements := value_propagation.propagate_elements(node)) is not None
        ):
            result.elements = elements
            if (equivalent := self._materialize_elements(node, elements)) is not None:
                return [equivalent]
        return None

    def _materialize_elements(self, node: Node, elements: Elements) -> Value | None:
        """Replace an integer tensor of known elements with a constant, an equal value or a Gather from Shape."""
        result = node.output
        if all(isinstance(element, int) for element in elements):
            return self.const(np.array(elements, result.dtype).reshape((-1,) * result.rank))
        if node.op == "Shape":
            self.register_dims(node.get_input(0))
        if (cached_value := self._cache.get((result.dtype, result.shape, elements))) is not None:
            return cast(Value, cached_value)
        has_sources = all(
            isinstance(element, int) or element in self._cache for element in elements if element is not None
        )
        if (
            self._is_materializing_dims
            or node.op not in value_propagation.DATA_MOVEMENT_OPS
            or None in elements
            or not has_sources
        ):
            return None
        self._is_materializing_dims = True
        try:
            return self.cast(self._materialize_dims(elements, result.rank), result.dtype)
        finally:
            self._is_materializing_dims = False

    def _materialize_dims(self, elements: Elements, rank: int) -> Value:
        locations = [(None, element) if isinstance(element, int) else self._cache[element] for element in elements]
        for source, _ in locations:
            if rank and source is not None and source.shape == elements:
                return self.Shape(source)
        parts = []
        for source, group in itertools.groupby(locations, lambda location: location[0]):
            indices = [index for _, index in group]
            if source is None:
                parts.append(self.const(indices))
            else:
                parts.append(self.Gather(self.Shape(source), indices if rank else indices[0]))
        return self.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]


def get_builder(owner: Graph | Value) -> Builder:
    """Return the builder that created a graph or a value."""
    return cast(Builder, owner.builder)
