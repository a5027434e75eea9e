"""Copy back the fields of an ONNX file that its `Graph` does not hold."""

from __future__ import annotations

from onnx import ModelProto, NodeProto, TensorProto

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.onnx_ir.origin import OPAQUE, Origin


def get_source_node(origin: Origin[Value, Node], node: Node) -> NodeProto | None:
    source = origin.nodes.get(node) or origin.nodes.get(node.layer)
    return source if source is not None and source.op_type == node.op else None


def restore_origin(
    origin: Origin[Value, Node],
    model: ModelProto,
    weights: list[tuple[TensorProto, Value]],
    names: dict[Value | None, str],
) -> None:
    source_model, target_model = origin.model, model
    for value, (tensor, content) in origin.tensors.items():
        if value in names:
            tensor.name = names[value]
            if content is None:
                target_model.graph.initializer.append(tensor)
            else:
                weights.append((tensor, content))
    for value, index in origin.sparse.items():
        if value in names:
            target_model.graph.sparse_initializer.append(source_model.graph.sparse_initializer[index])
            target_model.graph.sparse_initializer[-1].values.name = names[value]
    for output, declared in zip(target_model.graph.output, origin.output_types):
        if output.type.tensor_type.elem_type in (0, declared.tensor_type.elem_type):
            output.type.CopyFrom(declared)
        else:  # another index dtype was chosen
            output.type.tensor_type.shape.CopyFrom(declared.tensor_type.shape)
    original_infos = {
        info.name: info
        for info in (*source_model.graph.value_info, *source_model.graph.input, *source_model.graph.output)
    }
    for info in (*target_model.graph.input, *target_model.graph.output, *target_model.graph.value_info):
        if info.name in original_infos:
            copy_fields(original_infos[info.name], info, "doc_string", "metadata_props")
    copy_fields(source_model, target_model, "doc_string", "domain", "model_version", "functions", "configuration")
    copy_fields(
        source_model.graph, target_model.graph, "name", "doc_string", "metadata_props", "quantization_annotation"
    )
    if target_model.functions:
        imported = {"ai.onnx", *(entry.domain for entry in target_model.opset_import)}
        target_model.opset_import.extend(entry for entry in source_model.opset_import if entry.domain not in imported)
    if origin.keeps_opset or any(value.dtype == OPAQUE for value in origin.types):  # new types came with new versions
        target_model.ir_version = max(target_model.ir_version, source_model.ir_version)


def copy_fields(source: object, target: object, *names: str) -> None:
    """Copy the fields `names` that are set in `source` to `target`."""
    for name in names:
        if field_value := getattr(source, name, None):
            if isinstance(field_value, (str, bytes, int)):
                setattr(target, name, field_value)
            else:
                getattr(target, name).extend(field_value)


def hide_unranked_interface(model: ModelProto, domain: str) -> None:
    """Remove graph inputs and outputs of unknown rank, which only the checker rejects. A node replaces each input."""
    graph = model.graph
    initializer_names = {tensor.name for tensor in graph.initializer}
    for value_infos in (graph.input, graph.output):
        for index in reversed(range(len(value_infos))):
            info = value_infos[index]
            kind = info.type.WhichOneof("value")
            if kind is None or (kind == "tensor_type" and not info.type.tensor_type.HasField("shape")):
                if value_infos is graph.input and info.name not in initializer_names:
                    graph.node.insert(0, NodeProto(op_type="Input", domain=domain, output=[info.name]))
                del value_infos[index]
