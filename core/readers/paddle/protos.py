"""The messages of Paddle's framework.proto that inference needs, with only the fields that are read."""

from __future__ import annotations

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# name:number:type, with * for a repeated field. Strings stay bytes, so that the reader validates their encoding.
# An operator's attributes stay bytes too: most repeat from one operator to the next, and are decoded once.
_MESSAGES = {
    "Program": "blocks:1:*Block version:4:Version op_versions:5:OpVersions",
    "Version": "number:1:int64",
    "OpVersions": "pairs:1:*OpVersion",
    "OpVersion": "name:1:bytes version:2:Version",
    "Block": "vars:3:*Var ops:4:*Op",
    "Var": "name:1:bytes type:2:bytes persistable:3:bool",
    "VarType": "kind:1:int32 dense:3:Holder array:4:Holder",
    "Holder": "tensor:1:Tensor lod_level:2:int32",
    "Tensor": "dtype:1:int32 dims:2:*int64",
    "Op": "inputs:1:*Port outputs:2:*Port type:3:bytes attrs:4:*bytes",
    "Port": "name:1:bytes vars:2:*bytes",
    "Attr": "name:1:bytes type:2:int32 i:3:int32 f:4:float s:5:bytes ints:6:*int32 floats:7:*float strings:8:*bytes "
    "b:10:bool bools:11:*bool block:12:int32 l:13:int64 blocks:14:*int32 longs:15:*int64 doubles:16:*double "
    "var:17:bytes vars:18:*bytes d:19:double scalar:20:Scalar scalars:21:*Scalar",
    "Scalar": "kind:1:int32 b:2:bool i:3:int64 r:4:double c:5:Complex",
    "Complex": "real:1:double imag:2:double",
}


@cache
def get_message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for text in fields.split():
            field_name, number, kind = text.split(":")
            field = message.field.add(name=field_name, number=int(number))
            field.label = field.LABEL_REPEATED if kind.startswith("*") else field.LABEL_OPTIONAL
            kind = kind.lstrip("*")
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    file_descriptor = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return {name: message_factory.GetMessageClass(kind) for name, kind in file_descriptor.message_types_by_name.items()}
