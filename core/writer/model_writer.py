"""Check a model and stream it to a file, one weight at a time."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, numpy_helper

from paddlemap.core.errors import PaddlemapError, Unsupported, escape_control_characters
from paddlemap.core.files.atomic_write import check_replaceable, create_write_error, save_atomically
from paddlemap.core.onnx_format.wire import encode_field_header
from paddlemap.core.onnx_ir.graph import Value
from paddlemap.core.ops.inference import infer_with_onnx
from paddlemap.core.ops.schemas import get_schema
from paddlemap.core.writer.origin_fields import hide_unranked_interface
from paddlemap.core.writer.serializer import ModelProtoBuilder
from paddlemap.core.writer.streaming import write_records

MAX_INLINE_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the headers of the weights
_ALIGNMENT = 4096  # ONNX asks for page-aligned offsets, so that a runtime can map the file
_MODEL_GRAPH, _GRAPH_INITIALIZER, _TENSOR_RAW_DATA = 7, 5, 9


def check_model(proto_builder: ModelProtoBuilder) -> None:
    """Run ONNX's full checker. It does not open locations that start with "#", so it needs no weights."""
    checked_model = ModelProto()
    for node in proto_builder.default_domain_custom_nodes:
        node.domain = "unchecked"
    checked_model.CopyFrom(proto_builder.model)
    checked_model.opset_import.add(domain="unchecked", version=1)
    for node in proto_builder.default_domain_custom_nodes:
        node.ClearField("domain")
    split_sizes = {name for node in checked_model.graph.node if node.op_type == "Split" for name in node.input[1:]}
    for header, value in proto_builder.weights:
        if header.name in split_sizes:  # shape inference reads them, however many outputs there are
            checked_model.graph.initializer.append(numpy_helper.from_array(np.asarray(value.const), header.name))
        else:
            checked_model.graph.initializer.append(_make_external_tensor(header, {"location": "#weights"}))
    if proto_builder.origin:
        hide_unranked_interface(checked_model, "unchecked")
    try:
        onnx.checker.check_model(checked_model, full_check=True)
    except onnx.shape_inference.InferenceError:
        _check_operand_shapes(proto_builder)
        raise


def _check_operand_shapes(proto_builder: ModelProtoBuilder) -> None:
    """Report operands that ONNX's stricter inference rejects as a model error. A wrong output type is a bug."""
    for node, name in proto_builder.node_names.items():
        if not (node.domain or node.subgraphs) and (op_schema := get_schema(node.op, proto_builder.opset)):
            try:
                infer_with_onnx(node, op_schema, len(node.outputs))
            except Unsupported as error:
                problem = f"The shapes at {name} do not fit: {error}"
                raise PaddlemapError(
                    escape_control_characters(f"{problem}\nCheck --input-shape, or save the model again.")
                ) from None


def write_model(proto_builder: ModelProtoBuilder, path: Path, data_name: str | None = None) -> Path | None:
    """Replace `path` atomically. Return the path of the external data file, if the weights need one."""
    check_replaceable(path)
    if _is_within_protobuf_limit(proto_builder):
        return save_atomically(path, lambda file, _: _write_inline(proto_builder, file))
    return save_atomically(
        path, partial(_write_references, proto_builder), partial(_write_data, proto_builder), data_name=data_name
    )


def write_temporary_file(proto_builder: ModelProtoBuilder, path: Path) -> Path:
    """Write the temporary file `path`, without flushing to the disk."""
    if not _is_within_protobuf_limit(proto_builder):
        write_model(proto_builder, path)
        return path
    try:
        with path.open("wb") as file:
            _write_inline(proto_builder, file)
    except OSError as error:
        raise create_write_error(path, f"{error.strerror}. Set TMPDIR to a directory with free space.") from error
    return path


def serialize_model(proto_builder: ModelProtoBuilder) -> bytes:
    if not _is_within_protobuf_limit(proto_builder):
        raise PaddlemapError("The model is over 2 GB, which ONNX can only store as two files. Give an output path.")
    buffer = BytesIO()
    _write_inline(proto_builder, buffer)
    return buffer.getvalue()


def _get_byte_count(value: Value) -> int:
    return 0 if value.data is None else value.data.nbytes


def _is_within_protobuf_limit(proto_builder: ModelProtoBuilder) -> bool:
    return proto_builder.model.ByteSize() + proto_builder.weight_bytes <= MAX_INLINE_BYTES


def _write_inline(proto_builder: ModelProtoBuilder, file: BinaryIO) -> None:
    prefixes = []
    for header, value in proto_builder.weights:
        start = header.SerializeToString() + encode_field_header(_TENSOR_RAW_DATA, _get_byte_count(value))
        prefixes.append(encode_field_header(_GRAPH_INITIALIZER, len(start) + _get_byte_count(value)) + start)
    graph = proto_builder.model.graph.SerializeToString()
    model_without_graph = ModelProto()
    model_without_graph.CopyFrom(proto_builder.model)
    model_without_graph.ClearField("graph")
    length = len(graph) + sum(map(len, prefixes)) + proto_builder.weight_bytes
    file.write(model_without_graph.SerializeToString() + encode_field_header(_MODEL_GRAPH, length) + graph)
    write_records(file, [(prefix, value.data) for prefix, (_, value) in zip(prefixes, proto_builder.weights)])


def _get_padding(value: Value) -> int:
    return -_get_byte_count(value) % _ALIGNMENT


def _write_data(proto_builder: ModelProtoBuilder, file: BinaryIO) -> None:
    values = [value for _, value in proto_builder.weights]
    paddings = (bytes(padding_size) for padding_size in (0, *map(_get_padding, values)))
    write_records(file, [(padding, value.data) for padding, value in zip(paddings, values)])


def _write_references(proto_builder: ModelProtoBuilder, file: BinaryIO, location: str | None) -> None:
    model, offset = ModelProto(), 0
    model.CopyFrom(proto_builder.model)
    for header, value in proto_builder.weights:
        external_data = {"location": location, "offset": offset, "length": _get_byte_count(value)}
        model.graph.initializer.append(_make_external_tensor(header, external_data))
        offset += _get_byte_count(value) + _get_padding(value)
    file.write(model.SerializeToString())


def _make_external_tensor(header: TensorProto, external_data: Mapping[str, object]) -> TensorProto:
    tensor = TensorProto(name=header.name, data_type=header.data_type, dims=header.dims)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in external_data.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor
