"""Serialize a `Graph` to a ModelProto without the data of its weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.files.atomic_write import PRODUCER
from paddlemap.core.onnx_ir.graph import MAX_ELEMENTS, Graph, Node, Value
from paddlemap.core.onnx_ir.origin import OPAQUE, VERBATIM
from paddlemap.core.ops.protos import convert_to_opset, make_attribute_proto, make_type_proto
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.dimensions import SymbolicDim
from paddlemap.core.tensors.weights import get_raw_bytes
from paddlemap.core.version import __version__
from paddlemap.core.writer.origin_fields import copy_fields, get_source_node, restore_origin

_OLDEST_IR = 4  # the first in which a weight need not be an input


class _NameAllocator:
    def __init__(self) -> None:
        self.used_names: set[str] = set()
        self._next_suffixes: dict[str, int] = {}

    def allocate_name(self, preferred_name: str) -> str:
        name = preferred_name
        while name in self.used_names:
            self._next_suffixes[preferred_name] = self._next_suffixes.get(preferred_name, 0) + 1
            name = f"{preferred_name}_{self._next_suffixes[preferred_name]}"
        self.used_names.add(name)
        return name


class ModelProtoBuilder:
    """`model` holds the small constants; `weights` lists the others, each with its tensor's header."""

    def __init__(self, graph: Graph, metadata: Mapping[str, str]) -> None:
        self.weights: list[tuple[TensorProto, Value]] = []
        self.default_domain_custom_nodes: list[NodeProto] = []  # custom nodes that are serialized in the default domain
        self.node_names: dict[Node, str] = {}
        self.opset, self.origin = graph.builder.opset, graph.origin
        self._names: dict[Value | None, str] = dict.fromkeys((None, *(self.origin.omitted if self.origin else ())), "")
        self._value_names, self._node_names, self._dim_names = _NameAllocator(), _NameAllocator(), _NameAllocator()
        self._dims: dict[SymbolicDim, str] = {}
        self._types: dict[Any, TypeProto] = {}
        self._attributes: dict[Any, AttributeProto] = {}
        self._domains = {""}
        self.model = model = ModelProto(producer_name=PRODUCER, producer_version=__version__)
        self._serialize_main_graph(graph)
        for domain in sorted(self._domains):
            model.opset_import.add(domain=domain, version=graph.builder.domains[domain] if domain else self.opset)
        model.ir_version = max(_OLDEST_IR, onnx.helper.find_min_ir_version_for([model.opset_import[0]]))
        for key, text in metadata.items():
            model.metadata_props.add(key=key, value=text)
        if self.origin:
            restore_origin(self.origin, model, self.weights, self._names)

    @property
    def value_names(self) -> Mapping[Value | None, str]:
        return self._names

    @property
    def weight_bytes(self) -> int:
        return sum(value.data.nbytes for _, value in self.weights if value.data is not None)

    def _serialize_main_graph(self, graph: Graph) -> None:
        for value in graph.inputs:
            self._names[value] = self._value_names.allocate_name(value.name)
            self._dim_names.used_names.update(
                dimensions.get_dim_name(dim) or "" for dim in value.shape or () if isinstance(dim, SymbolicDim)
            )
        names = []
        for value, preferred_name in zip(graph.outputs, graph.output_names):
            if value.shape is None and not value.is_sequence and not self.origin:
                raise PaddlemapError(
                    f"The rank of the output {preferred_name} depends on the data, which ONNX cannot declare."
                )
            is_input = value.node is None and self._names.get(value) == preferred_name and preferred_name not in names
            names.append(preferred_name if is_input else self._value_names.allocate_name(preferred_name))
        self._serialize_graph(graph, self.model.graph, "main", names)
        declared = {"", *names}
        for node in graph.nodes:
            for value in node.outputs:
                if (name := self._names[value]) not in declared and value.dtype != OPAQUE:
                    self.model.graph.value_info.add(name=name, type=self._get_type_proto(value))

    def _serialize_graph(self, graph: Graph, proto: GraphProto, name: str, output_names: list[str]) -> None:
        proto.name = name
        for value in graph.inputs:
            proto.input.add(name=self._get_value_name(value, "carried"), type=self._get_type_proto(value))
        local_nodes = set(graph.nodes)
        for value, output in zip(graph.outputs, output_names):
            if value.node in local_nodes:
                self._names.setdefault(value, output)
            proto.output.add(name=output, type=self._get_type_proto(value))
        for node in graph.nodes:
            self._serialize_node(node, proto)
        for value, output in zip(graph.outputs, output_names):
            if self._get_value_name(value, "const") != output:
                self._copy_to_output(value, output, proto)

    def _copy_to_output(self, value: Value, output: str, proto: GraphProto) -> None:
        """Copy `value` to `output`: a graph output needs a producer in that graph and a unique name."""
        source = self._names[value]
        if value.is_sequence and self.opset < 14:  # Identity took tensors only
            placeholder = self._get_value_name(value.builder.const(0, value.dtype), "const")
            extended_name = self._value_names.allocate_name(f"{output}_longer")
            proto.node.add(op_type="SequenceInsert", input=[source, placeholder], output=[extended_name])
            proto.node.add(op_type="SequenceErase", input=[extended_name], output=[output])
        else:
            proto.node.add(
                op_type="Identity", name=self._node_names.allocate_name(output), input=[source], output=[output]
            )

    def _serialize_node(self, node: Node, proto: GraphProto) -> None:
        inputs, attrs = convert_to_opset(node, self.opset)
        source = self.origin and get_source_node(self.origin, node)
        name = self._node_names.allocate_name(
            (source and source.name) or (f"{node.layer}/{node.op}" if node.layer else node.op)
        )
        self.node_names[node] = name
        names = self._names
        node_proto = proto.node.add(
            op_type=node.op,
            name=name,
            input=[names[value] if value in names else self._get_value_name(value, "const") for value in inputs],
            output=[self._get_value_name(value, name) for value in node.outputs],
        )
        if source:
            copy_fields(source, node_proto, "doc_string", "metadata_props", "overload")
        if node.doc:
            node_proto.doc_string = node.doc
        if node.domain == VERBATIM:
            self.default_domain_custom_nodes.append(node_proto)
        elif node.domain:
            node_proto.domain = node.domain
            self._domains.add(node.domain)
        for key, value in attrs.items():
            if isinstance(value, Graph):
                outputs = [self._value_names.allocate_name(f"{name}/{key}") for _ in value.outputs]
                subgraph_proto = node_proto.attribute.add(name=key, type=AttributeProto.GRAPH).g
                self._serialize_graph(value, subgraph_proto, f"{name}/{key}", outputs)  # MNN needs unique names
            elif isinstance(value, (int, float, str, tuple)) and not node.domain:
                cache_key = node.op, key, value
                if cache_key not in self._attributes:
                    self._attributes[cache_key] = make_attribute_proto(node, key, value, self.opset)
                node_proto.attribute.append(self._attributes[cache_key])
            else:
                node_proto.attribute.append(make_attribute_proto(node, key, value, self.opset))

    def _get_value_name(self, value: Any, fallback: str) -> str:
        if value not in self._names:
            name = self._names[value] = self._value_names.allocate_name(value.name or fallback)
            if value.data is not None:
                self._add_initializer(value, name)
        return self._names[value]

    def _add_initializer(self, value: Value, name: str) -> None:
        """Subgraphs read constants from the main graph, so each is stored once."""
        assert value.data is not None
        header = TensorProto(name=name, data_type=dtypes.to_onnx(value.dtype), dims=value.data.shape)
        if value.data.size > MAX_ELEMENTS and (value.data.size > 1024 or value.dtype != dtypes.INT64):
            self.weights.append((header, value))
        else:
            header.raw_data = bytes(get_raw_bytes(value.const))  # type: ignore[arg-type]
            self.model.graph.initializer.append(header)

    def _get_type_proto(self, value: Value) -> TypeProto:
        if self.origin and (value in self.origin.types or value.dtype == OPAQUE):
            return self.origin.types.get(value, TypeProto())
        key = value.dtype, value.shape, value.is_sequence
        if key not in self._types:
            self._types[key] = make_type_proto(value, self._get_dim_param)
        return self._types[key]

    def _get_dim_param(self, size: SymbolicDim) -> str:
        if size not in self._dims:
            self._dims[size] = dimensions.get_dim_name(size) or self._dim_names.allocate_name(f"dim{len(self._dims)}")
        return self._dims[size]
