"""Import ONNX nodes through the builder. Nodes that it does not support are copied verbatim."""

from __future__ import annotations

import graphlib
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto, defs

from paddlemap.core.builder.builder import Builder
from paddlemap.core.errors import NeedsOpset, Unsupported
from paddlemap.core.onnx_ir.graph import MAX_ELEMENTS, Graph, Node, Value
from paddlemap.core.onnx_ir.origin import OPAQUE, VERBATIM, Origin
from paddlemap.core.ops.inference import RULES, Type, read_type
from paddlemap.core.ops.protos import make_tensor_proto, make_type_proto
from paddlemap.core.ops.schemas import NEWEST_RUNTIME_OPSET, Schema, decode_attribute, get_canonical_schema, get_schema
from paddlemap.core.readers.onnx import opset_conversion
from paddlemap.core.readers.onnx.model_file import PLAIN_DTYPES, OnnxFile
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.weights import Weight

type Scope = "ChainMap[str, Value]"
_CONSTANT_DTYPES = {
    **dict.fromkeys(("value_float", "value_floats"), dtypes.FLOAT32),
    **dict.fromkeys(("value_int", "value_ints"), dtypes.INT64),
}
_MAY_OMIT_RESULTS = ("GRU", "LSTM", "RNN")  # requesting the omitted outputs changes nothing
# Passes may write any other operator as ones that ONNX Runtime has only in float32.
_SAFE_IN_FLOAT64 = frozenset(
    "Cast CastLike Concat Expand Flatten Gather Reshape Shape Size Slice Split Squeeze Transpose Unsqueeze".split()
)


class NodeImportError(Unsupported):
    """An error that names its node. `required_opset` is an opset at which the node may convert."""

    def __init__(self, proto: NodeProto, cause: Unsupported) -> None:
        super().__init__(f"{proto.op_type} node {proto.name or ', '.join(map(str, proto.output))!r}: {cause}")
        self.required_opset = cause.opset if isinstance(cause, NeedsOpset) else None


def read_numeric_type(proto: TypeProto) -> Type | None:
    """Return the type of a numeric tensor or sequence, with unique dynamic dimensions; else None."""
    tensor = (proto.sequence_type.elem_type if proto.HasField("sequence_type") else proto).tensor_type
    return read_type(proto, {}) if tensor.elem_type in PLAIN_DTYPES else None


def get_used_names(node: NodeProto) -> set[str]:
    """Return the node's input names and the outer names that its subgraphs capture."""
    names = set(node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        read = {info.name for info in graph.output}.union(*map(get_used_names, graph.node))
        local_names = {name for nested_node in graph.node for name in nested_node.output}
        names |= (
            read - local_names - {info.name for info in graph.input} - {tensor.name for tensor in graph.initializer}
        )
    return names


class OnnxNodeImporter:
    def __init__(
        self,
        file: OnnxFile,
        opsets: dict[str, int],
        g: Builder,
        origin: Origin[Value, Node],
        control_flow_readers: Mapping[str, Callable[..., list[Value] | None]],
    ) -> None:
        self.control_flow_readers = control_flow_readers
        self.file, self.opset, self.g, self.origin = file, opsets.get("", g.opset), g, origin
        g.domains.update(opsets)
        self.trusts_declared_dims = True  # False once the user overrides a static input dimension
        self.declared: dict[str, TypeProto] = {}
        self.loop_shapes: dict[tuple[str, ...], list[dimensions.Shape | None]] = {}

    def import_declarations(self, graph: GraphProto, scope: Scope) -> None:
        """Import a graph's value declarations and initializers."""
        self.declared |= {info.name: info.type for info in (*graph.value_info, *graph.output)}
        for tensor in graph.initializer:
            if tensor.name not in scope.maps[0]:
                scope[tensor.name] = self.import_constant(tensor, tensor.name)

    def import_subgraph(self, graph: GraphProto, outer_scope: Scope, inputs: Sequence[Value]) -> list[Value]:
        """Emit the nodes of `graph` in the current scope, and return its outputs."""
        if len(inputs) != len(graph.input) or graph.sparse_initializer:
            raise Unsupported(f"its subgraph has the wrong number of inputs, {len(graph.input)}, or sparse weights")
        scope, layer = (
            outer_scope.new_child({info.name: value for info, value in zip(graph.input, inputs)}),
            self.g.layer,
        )
        self.import_declarations(graph, scope)
        for proto in self.sort_nodes(graph):
            self.import_node(proto, scope)
        self.g.layer = layer
        return [self.get_value(info.name, scope) for info in graph.output]

    def sort_nodes(self, graph: GraphProto) -> list[NodeProto]:
        """Sort the nodes topologically. Runtimes do so too, so some producers leave them unsorted."""
        nodes = list(graph.node)
        producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
        dependencies = {
            index: [producers[n] for n in get_used_names(node) if n in producers] for index, node in enumerate(nodes)
        }
        if all(
            producer_index < index
            for index, producer_indices in dependencies.items()
            for producer_index in producer_indices
        ):
            return nodes
        try:
            return [nodes[index] for index in graphlib.TopologicalSorter(dependencies).static_order()]
        except graphlib.CycleError:
            raise self.file.create_invalid_error("its nodes form a cycle") from None

    def get_value(self, name: str, scope: Scope) -> Value:
        if name not in scope:
            raise self.file.create_invalid_error(f"{name!r} is used before any node defines it")
        return scope[name]

    def add_input(self, declared: TypeProto, name: str, is_subgraph_input: bool = False) -> Value:
        value_type = (
            self._read_declared_type(declared)
            if is_subgraph_input
            else read_numeric_type(declared) or Type(OPAQUE, None)
        )
        value = self.g.add_input(value_type.dtype, value_type.shape, name)
        value.is_sequence = value_type.is_sequence
        if value_type.dtype == OPAQUE:
            self.origin.types[value] = declared
        return value

    def import_constant(self, tensor: TensorProto, name: str) -> Value:
        if tensor.data_type in PLAIN_DTYPES:
            value = self.g.const(self.file.get_tensor_data(tensor))
            value.name = value.name or name
            return value
        value = self.add_input(onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims), name)
        self.store_initializer(value, tensor)
        return value

    def store_initializer(self, value: Value, tensor: TensorProto) -> None:
        """Serialize `tensor` under the name of `value`, without exposing its data to constant folding."""
        header, byte_range = TensorProto(), self.file.get_byte_range(tensor)
        header.CopyFrom(tensor)
        header.ClearField("data_location")
        header.ClearField("external_data")
        self.origin.tensors[value] = header, None if byte_range is None else self.g.const(byte_range)

    def import_node(self, proto: NodeProto, scope: Scope) -> None:
        g, start = self.g, len(self.g.nodes)
        g.layer = proto.name
        try:
            results = self._import_outputs(
                proto, [self.get_value(name, scope) if name else None for name in proto.input], scope
            )
        except NodeImportError:
            raise
        except Unsupported as error:
            raise NodeImportError(proto, error) from None
        for name, value in zip(proto.output, results):
            if name in scope.maps[0]:
                raise self.file.create_invalid_error(f"two nodes define {name!r}")
            if name:
                scope[name], value.name = value, value.name or name
        if len(g.nodes) > start:
            self.origin.nodes.setdefault(g.nodes[-1], proto)
            if proto.name:
                self.origin.nodes[proto.name] = proto

    def _import_outputs(self, proto: NodeProto, inputs: list[Value | None], scope: Scope) -> list[Value]:
        op, names = proto.op_type, list(proto.output)
        if proto.domain not in ("", VERBATIM) or not defs.has(op, self.opset):
            return self._copy_verbatim(proto, inputs, scope, {})
        if self.g.opset > self.opset:
            self._check_kernel(op)
        if op == "Constant" and len(proto.attribute) == len(names) == 1:
            (attribute,) = proto.attribute
            if attribute.name == "value":
                return [self.import_constant(attribute.t, names[0])]
            if attribute.name in _CONSTANT_DTYPES:
                self._infer_types(proto, inputs)
                return [self.g.const(decode_attribute(attribute), _CONSTANT_DTYPES[attribute.name])]
        is_plain = all(value is None or value.dtype != OPAQUE for value in inputs)
        if op == "Identity" and is_plain and len(inputs) == len(names) == 1 and inputs[0] is not None:
            return [inputs[0]]
        if op == "Range":  # runtimes take a vector of one, and exporters rely on that
            inputs = [self.g.as_scalar(v) if v is not None and v.shape == (1,) else v for v in inputs]
        if op == "Pad" and is_plain:  # ONNX allows int32 axes, but cannot infer from them
            inputs[3:] = [None if axes is None else self.g.cast(axes, dtypes.INT64) for axes in inputs[3:]]
        if any(attribute.HasField("g") for attribute in proto.attribute):
            read = self.control_flow_readers.get(op) if is_plain else None
            results = None if read is None else read(self, proto, inputs, scope)
            return self._copy_verbatim(proto, inputs, scope, {}) if results is None else results
        inferred = self._infer_types(proto, inputs)
        while len(names) > 1 and not names[-1]:
            names.pop()
        results = None
        if is_plain and self._is_builder_supported(proto, inputs, names, inferred):
            attrs = {attribute.name: self._decode_attribute(attribute) for attribute in proto.attribute}
            results = opset_conversion.convert_node(self.g, Node(op, list(inputs), attrs), self.opset, len(names))
        return self._copy_verbatim(proto, inputs, scope, inferred) if results is None else results

    def _check_kernel(self, op: str) -> None:
        """Raising the opset must not turn a file that ONNX Runtime runs into one that it cannot load."""
        kernel = "RandomUniformLike" if op == "Bernoulli" else op  # which that function expands to
        old, new = get_schema(kernel, self.opset), get_schema(kernel, min(self.g.opset, NEWEST_RUNTIME_OPSET))
        if old and new and new.lacks_kernel and not old.lacks_kernel:
            raise Unsupported(
                f"ONNX Runtime has no {op} from opset {new.since} on; use --opset {new.since - 1} or lower"
            )

    def _decode_attribute(self, attribute: AttributeProto) -> Any:
        if attribute.type != AttributeProto.TENSOR:
            return decode_attribute(attribute)
        data = self.file.get_tensor_data(attribute.t)
        return data.load() if isinstance(data, Weight) else np.asarray(data)

    def _is_builder_supported(
        self, proto: NodeProto, inputs: list[Value | None], names: list[str], inferred: dict[str, TypeProto]
    ) -> bool:
        op, op_schema = proto.op_type, get_schema(proto.op_type, self.opset)
        if op_schema is None or op == "Constant" or ("" in names and op not in _MAY_OMIT_RESULTS):
            return False
        if any(attribute.name not in op_schema.attribute_types for attribute in proto.attribute):
            return False
        if not all(read_numeric_type(inferred[name]) if name in inferred else op in RULES for name in names if name):
            return False
        present = [(index, value) for index, value in enumerate(inputs) if value is not None]
        if self.g.opset < 13 <= self.opset and any(value.dtype == dtypes.BFLOAT16 for _, value in present):
            raise NeedsOpset(13, "bfloat16")
        if (
            self.g.opset < op_schema.since
            and len(inputs) > get_canonical_schema(op, self.g.opset).max_inputs
            and op != "Resize"
        ):
            raise NeedsOpset(op_schema.since, f"{len(inputs)} inputs")
        if op not in _SAFE_IN_FLOAT64 and any(value.dtype == dtypes.FLOAT64 for _, value in present):
            return False
        return all(_is_computed_exactly(op_schema, index, value) for index, value in present)

    def _infer_types(self, proto: NodeProto, inputs: list[Value | None]) -> dict[str, TypeProto]:
        """Run ONNX's type inference, which also rejects an invalid node before the builder sees it."""
        present = {name: value for name, value in zip(proto.input, inputs) if value is not None}
        types = {name: self.get_type_proto(value) for name, value in present.items()}
        if not all(value_type.WhichOneof("value") for value_type in types.values()):
            return {}
        data = {
            name: make_tensor_proto(value)
            for name, value in present.items()
            if value.data is not None and value.data.size <= MAX_ELEMENTS
        }
        imports = [onnx.OperatorSetIdProto(version=self.opset)]
        try:
            source = defs.get_schema(proto.op_type, self.opset)
            inferred = onnx.shape_inference.infer_node_outputs(source, proto, types, data, opset_imports=imports)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, IndexError) as error:
            operand_types = ", ".join(map(repr, present.values()))
            raise Unsupported(f"ONNX rejects it for {operand_types or 'no inputs'}: {str(error).strip()}") from None
        return {name: value_type for name, value_type in inferred.items() if value_type.WhichOneof("value")}

    def get_type_proto(self, value: Value) -> TypeProto:
        if value.dtype == OPAQUE:
            return self.origin.types.get(value, TypeProto())
        return make_type_proto(value, lambda _: "")

    def _read_declared_type(self, declared: TypeProto) -> Type:
        value_type = read_numeric_type(declared) or Type(OPAQUE, None)
        return (
            value_type
            if self.trusts_declared_dims
            else value_type._replace(shape=value_type.shape and dimensions.create_dynamic_shape(len(value_type.shape)))
        )

    def _copy_verbatim(
        self, proto: NodeProto, inputs: list[Value | None], scope: Scope, inferred: dict[str, TypeProto]
    ) -> list[Value]:
        g, attrs = self.g, dict[str, Any]()
        self.check_portable(proto)
        for attribute in proto.attribute:
            if attribute.graphs:
                raise Unsupported(f"its attribute {attribute.name} is a list of subgraphs, which cannot be rewritten")
            if attribute.HasField("g"):
                with g.enter_subgraph() as nodes:
                    subgraph_inputs = [
                        self.add_input(info.type, info.name, is_subgraph_input=True) for info in attribute.g.input
                    ]
                    attrs[attribute.name] = Graph(
                        g, subgraph_inputs, nodes, self.import_subgraph(attribute.g, scope, subgraph_inputs)
                    )
            else:
                self.file.load_external_data(attribute)
                attrs[attribute.name] = attribute
        node = Node(proto.op_type, inputs, attrs, proto.name)
        node.domain = proto.domain or VERBATIM
        if node.domain != VERBATIM and node.domain not in g.domains:
            raise self.file.create_invalid_error(f"it uses the domain {node.domain!r} without importing it")
        output_types = {
            name: value_type
            for name, type_proto_value in inferred.items()
            if (value_type := read_numeric_type(type_proto_value))
        }
        return self.append_node(node, proto, output_types, inferred)

    def append_node(
        self, node: Node, proto: NodeProto, output_types: dict[str, Type], inferred: dict[str, TypeProto]
    ) -> list[Value]:
        """Append `node`. An output that is not in `output_types` has the inferred or declared type."""
        declared = [inferred.get(name) or self.declared.get(name) or TypeProto() for name in proto.output]
        types = [
            output_types.get(name) or self._read_declared_type(value_type)
            for name, value_type in zip(proto.output, declared)
        ]
        for name, value_type, value in zip(proto.output, declared, self.g.append_node(node, types)):
            if value.dtype == OPAQUE:
                self.origin.types[value] = value_type
            if not name:
                self.origin.omitted.add(value)
        return node.outputs

    def check_attributes(self, proto: NodeProto) -> None:
        schema_attributes: dict[str, Any] = defs.get_schema(proto.op_type, self.opset).attributes
        actual_types = {attribute.name: attribute.type for attribute in proto.attribute}
        for name in actual_types.keys() | {name for name, attribute in schema_attributes.items() if attribute.required}:
            if name not in schema_attributes or actual_types.get(name) != int(schema_attributes[name].type):
                raise Unsupported(f"its attribute {name} is missing, unknown or of the wrong type")

    def check_portable(self, proto: NodeProto) -> None:
        """Check that a verbatim standard node has the same semantics at the new opset."""
        op, old, new = proto.op_type, self.opset, self.g.opset
        if old == new or proto.domain not in ("", VERBATIM) or not defs.has(op, old):
            return
        since = defs.get_schema(op, old).since_version
        if new < since:
            raise NeedsOpset(since, "this node, which is copied verbatim")
        if defs.get_schema(op, new).since_version != since and opset_conversion.has_semantic_change(op, old, new):
            raise Unsupported(f"it is copied verbatim, and its semantics at opset {new} differ from opset {old}")


def _is_computed_exactly(op_schema: Schema, index: int, value: Value) -> bool:
    """Where no runtime kernel takes int64, the builder would compute in float64."""
    if value.is_sequence or value.dtype in op_schema.get_kernel_dtypes(op_schema.get_input_type(index)):
        return True
    return value.dtype == dtypes.BOOL or (value.dtype == dtypes.INT64 and value.builder.is_size(value))
