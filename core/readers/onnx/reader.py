"""Read an ONNX file as a Graph, applying subgraph extraction and input shapes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import onnx
from onnx import NodeProto, TypeProto

from paddlemap.core import editing
from paddlemap.core.builder.builder import Builder
from paddlemap.core.editing import ShapeSpec
from paddlemap.core.errors import PaddlemapError, Unsupported
from paddlemap.core.files.file_types import create_file_error
from paddlemap.core.onnx_ir.graph import Graph, Value
from paddlemap.core.onnx_ir.origin import OPAQUE, VERBATIM, Origin
from paddlemap.core.ops.protos import make_type_proto
from paddlemap.core.ops.schemas import NEWEST_OPSET, OLDEST_OPSET
from paddlemap.core.readers.onnx import control_flow
from paddlemap.core.readers.onnx.model_file import OnnxFile
from paddlemap.core.readers.onnx.node_importer import NodeImportError, OnnxNodeImporter, Scope, get_used_names
from paddlemap.core.tensors import dimensions

_FIRST_IR_WITH_DEFAULTS = 4  # before it, every weight had to be listed as an input


class Edits(NamedTuple):
    input_shape: Mapping[str, ShapeSpec]
    inputs: Sequence[str]
    outputs: Sequence[str]


def read_graph(file: OnnxFile, allowed: range, create_builder: Callable[[int], Builder], edits: Edits) -> Graph:
    """Read at the file's opset, or at the nearest opset in `allowed` that can express the model."""
    opsets = {"" if entry.domain == VERBATIM else entry.domain: entry.version for entry in file.model.opset_import}
    file_opset = opsets.get("", allowed[0])
    if not OLDEST_OPSET <= file_opset <= NEWEST_OPSET or file.model.ir_version > onnx.IR_VERSION:
        raise create_file_error(
            file.path,
            f"has opset {file_opset} and IR version {file.model.ir_version}, "
            f"but opsets {OLDEST_OPSET} to {NEWEST_OPSET} and "
            f"IR versions up to {onnx.IR_VERSION} can be read. Export it at another opset, or upgrade onnx.",
        )
    opset = min(max(file_opset, allowed[0]), allowed[-1])
    while True:
        try:
            importer = OnnxNodeImporter(
                file, opsets, create_builder(opset), Origin(file.model, opset == file_opset), control_flow.READERS
            )
            return _MainGraphReader(importer, edits).read_graph()
        except Unsupported as error:
            required_opset = error.required_opset if isinstance(error, NodeImportError) else None
            if required_opset is None or required_opset <= opset or required_opset not in allowed:
                opset_note = "" if opset == file_opset else f" at opset {opset} (its own is {file_opset})"
                suggestion = "Check --input-shape, or end" if edits.input_shape else "End"
                raise create_file_error(
                    file.path,
                    f"cannot be rewritten{opset_note}: {error}\n{suggestion} the model before that with --outputs.",
                ) from None
            opset = required_opset


def _find_live_nodes(
    nodes: list[NodeProto], outputs: Sequence[str], new_inputs: Sequence[str]
) -> tuple[list[NodeProto], set[str]]:
    """Return the nodes between `new_inputs` and `outputs`, and the names that they use."""
    live, live_nodes = set(outputs), []
    for node in reversed(nodes):
        if any(name and name in live and name not in new_inputs for name in node.output):
            live.update(get_used_names(node))
            live_nodes.append(node)
    return live_nodes[::-1], live


class _MainGraphReader:
    def __init__(self, importer: OnnxNodeImporter, edits: Edits) -> None:
        self.importer, self.edits, self.origin = importer, edits, importer.origin
        self.model, self.graph = importer.file.model, importer.file.model.graph
        self.scope: Scope = ChainMap()
        self.weights = {tensor.name: tensor for tensor in self.graph.initializer}
        has_defaults = self.model.ir_version >= _FIRST_IR_WITH_DEFAULTS
        self.declared = {
            info.name: info.type for info in self.graph.input if has_defaults or info.name not in self.weights
        }
        self.shapes = dict(edits.input_shape)
        self.size_names: set[str] = set()

    def read_graph(self) -> Graph:
        importer, scope, edits = self.importer, self.scope, self.edits
        tensor_names = dict.fromkeys(
            (*self.declared, *(name for node in self.graph.node for name in node.output if name))
        )
        for name in (*edits.inputs, *edits.outputs):
            editing.get_named_item(name, tensor_names, "tensor")
        outputs, new_inputs = (
            list(edits.outputs or (info.name for info in self.graph.output)),
            [*dict.fromkeys(edits.inputs)],
        )
        nodes = importer.sort_nodes(self.graph)
        live = _find_live_nodes(nodes, outputs, new_inputs)[1]
        if unused := [name for name in new_inputs if name not in live]:
            raise PaddlemapError(f"No output depends on {unused[0]!r}, so it cannot be an input of the subgraph.")
        is_subgraph = bool(edits.inputs or edits.outputs)
        inputs = new_inputs + [
            name for name in self.declared if name not in new_inputs and (name in live or not is_subgraph)
        ]
        if "" in self.shapes and len(required := [name for name in inputs if name not in self.weights]) == 1:
            self.shapes[required[0]] = self.shapes.pop("")
        for name in self.shapes:
            editing.get_named_item(name, dict.fromkeys(inputs), "input")
        self._import_declarations()
        for node in _find_live_nodes(nodes, outputs, ())[0]:  # the producers of a new input determine its type
            importer.import_node(node, scope)
            for name in node.output:
                if name in new_inputs:
                    scope[name].name = "" if scope[name].name == name else scope[name].name
                    scope[name] = self._import_input(name, importer.get_type_proto(scope[name]))
        graph = Graph(
            importer.g, [scope[n] for n in inputs], importer.g.nodes, [importer.get_value(n, scope) for n in outputs]
        )
        graph.output_names, graph.origin = outputs, self.origin
        self.origin.output_types = [self._get_output_type(name, scope[name]) for name in outputs]
        graph.prune()
        return graph

    def _import_declarations(self) -> None:
        importer, file = self.importer, self.importer.file
        for name, declared in self.declared.items():
            self.scope[name] = self._import_input(name, declared)
            if name in self.weights:  # a caller may override the initializer, so it is not folded
                importer.store_initializer(self.scope[name], self.weights[name])
        importer.import_declarations(self.graph, self.scope)
        for index, sparse in enumerate(self.graph.sparse_initializer):
            file.load_external_data(sparse)
            name = sparse.values.name
            self.origin.sparse[self.scope.setdefault(name, importer.add_input(TypeProto(), name))] = index
        for function in self.model.functions:
            file.load_external_data(function)
            if not self.origin.keeps_opset:
                raise Unsupported(f"its function {function.name} is written for its own opset")

    def _import_input(self, name: str, declared: TypeProto) -> Value:
        value = self.importer.add_input(declared, name)
        if value.dtype == OPAQUE or value.is_sequence:
            if name in self.shapes or not declared.WhichOneof("value"):
                raise PaddlemapError(f"The input {name!r} is not a numeric tensor, so it cannot be edited.")
            self.origin.types[value] = declared
            return value
        declared_shape = value.shape
        if name in self.shapes and name in self.weights:
            raise PaddlemapError(f"The input {name!r} has an initializer, which determines its shape.")
        if name in self.shapes:
            ranks = {name: None if declared_shape is None else len(declared_shape)}
            value.shape = editing.parse_input_shapes({name: self.shapes[name]}, ranks)[name]
            if any(isinstance(old, int) and old != new for old, new in zip(declared_shape or (), value.shape)):
                self.importer.trusts_declared_dims = False
        elif declared_shape is not None:
            dims = enumerate(zip(declared_shape, declared.tensor_type.shape.dim))
            value.shape = tuple(
                dim if isinstance(dim, int) else self._create_symbolic_dim(name, i, d.dim_param) for i, (dim, d) in dims
            )
            if name in self.declared:
                self.origin.types[value] = declared
        self.importer.g.register_dims(value)
        return value

    def _create_symbolic_dim(self, name: str, axis: int, dim_param: str) -> dimensions.SymbolicDim:
        """Files reuse names such as "?" for unrelated dimensions, so equal names do not imply equal dimensions."""
        is_new = dim_param.isidentifier() and dim_param not in self.size_names and name not in self.edits.inputs
        self.size_names.add(dim_param)
        return dimensions.create_named_dim(dim_param) if is_new else dimensions.create_input_dim(name, axis)

    def _get_output_type(self, name: str, value: Value) -> TypeProto:
        """Return the inferred type, completed from the declared one."""
        declared = self.importer.declared.get(name, TypeProto())
        if value.dtype == OPAQUE:
            return declared if declared.WhichOneof("value") else self.importer.get_type_proto(value)
        inferred = make_type_proto(value, lambda size: dimensions.get_dim_name(size) or "")
        old, new = (
            (kind.sequence_type.elem_type if value.is_sequence else kind).tensor_type for kind in (declared, inferred)
        )
        if value.shape is None and old.HasField("shape"):
            new.shape.SetInParent()
            for _ in old.shape.dim:
                new.shape.dim.add()
        declared_dims = old.shape.dim if len(old.shape.dim) == len(new.shape.dim) else [None] * len(new.shape.dim)
        for dim, declared_dim in zip(new.shape.dim, declared_dims):
            if dim.HasField("dim_value") or (dim.dim_param and (self.shapes or self.edits.inputs)):
                continue
            if declared_dim is not None and (
                declared_dim.dim_param or (declared_dim.dim_value > 0 and self.importer.trusts_declared_dims)
            ):
                dim.CopyFrom(declared_dim)
            elif not dim.dim_param:
                dim.Clear()
        return inferred
