"""Parse an ONNX file without loading its weights."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.files.file_types import FileType, create_file_error, create_read_error, detect_file_type
from paddlemap.core.onnx_format.external_data import NESTED_MESSAGES
from paddlemap.core.onnx_format.wire import encode_field_header, read_field_header
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dimensions import MAX_RANK
from paddlemap.core.tensors.dtypes import Array, DType
from paddlemap.core.tensors.weights import FileTensor

MAX_NESTING = 16  # of subgraphs
PLAIN_DTYPES = {
    dtypes.to_onnx(dtype): dtype for name, dtype in dtypes.BY_NAME.items() if not name.startswith(("complex", "float8"))
}
_SMALL_BYTES = 1024  # a message up to this size is read whole
_FLOAT_DATA, _RAW_DATA = 4, 9  # packed floats are the same bytes as raw ones
_SELF_LOCATION = "\0"  # the location of a range of the model file itself; no path can hold it


class OnnxFile:
    """In `model`, a tensor that is on disk has the location "#N", which ONNX's checker does not open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._ranges: list[FileTensor] = []
        if (file_type := detect_file_type(path)) is not FileType.ONNX:
            raise create_file_error(
                path, f"is not an ONNX model: it is {file_type.value[0]}. `paddlemap export` reads Paddle's."
            )
        try:
            with path.open("rb") as file:
                self.model = ModelProto.FromString(
                    self._read_without_weights(file, "model", os.fstat(file.fileno()).st_size, 0)
                )
        except OSError as error:
            raise create_read_error(path, error) from error
        except (ValueError, DecodeError):
            raise self.create_invalid_error("it is truncated, or is no ONNX model") from None
        model = self.model
        if not (model.graph.output and model.opset_import):
            raise self.create_invalid_error("it has no outputs or no opset")
        if model.training_info:
            raise create_file_error(path, "holds training steps, which cannot be rewritten. Export it for inference.")
        for tensor in self._find_tensors(model):
            if tensor.data_location == TensorProto.EXTERNAL:
                self._ranges.append(self._resolve_byte_range(tensor))
                del tensor.external_data[:]
                tensor.external_data.add(key="location", value=f"#{len(self._ranges) - 1}")

    @property
    def files(self) -> set[Path]:
        return {self.path, *(file_tensor.path for file_tensor in self._ranges)}

    def create_invalid_error(self, cause: object) -> PaddlemapError:
        return create_file_error(
            self.path, f"is not valid ONNX: {str(cause).strip().rstrip('.')}. Copy or export it again."
        )

    def check(self) -> None:
        try:
            onnx.checker.check_model(self.model, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
            raise self.create_invalid_error(error) from None

    def get_tensor_data(self, tensor: TensorProto) -> Array | FileTensor:
        """Return the data of a tensor whose dtype is in `PLAIN_DTYPES`."""
        dtype, shape = PLAIN_DTYPES[tensor.data_type], tuple(tensor.dims)
        if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**60:
            raise self.create_invalid_error(f"the tensor {tensor.name!r} has the shape {list(shape)!r:.80}")
        try:
            if (file_tensor := self.get_byte_range(tensor)) is None:
                return numpy_helper.to_array(tensor)
            if file_tensor.nbytes == math.prod(shape) * dtype.itemsize:
                return FileTensor(dtype, shape, file_tensor.path, file_tensor.offset)
        except (ValueError, TypeError):
            pass
        raise self.create_invalid_error(f"the tensor {tensor.name!r} does not hold {math.prod(shape)} numbers")

    def get_byte_range(self, tensor: TensorProto) -> FileTensor | None:
        is_external = tensor.data_location == TensorProto.EXTERNAL
        return self._ranges[int(tensor.external_data[0].value[1:])] if is_external else None

    def load_external_data(self, message: Message) -> None:
        """Load the external data of a message that is copied verbatim."""
        for tensor in self._find_tensors(message):
            if (file_tensor := self.get_byte_range(tensor)) is not None:
                tensor.raw_data = file_tensor.load().tobytes()
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")

    def _find_tensors(self, root: Message) -> list[TensorProto]:
        """Return all tensors in `root`, and validate its strings: protobuf returns invalid UTF-8 as bytes."""
        tensors, pending = [], [(root, 0)]
        while pending:
            message, depth = pending.pop()
            if depth > MAX_NESTING + 1:
                raise self._create_nesting_error()
            if isinstance(message, TensorProto):
                tensors.append(message)
            for field, field_value in message.ListFields():
                if field.type == field.TYPE_STRING:
                    if isinstance(field_value, bytes) or (
                        not isinstance(field_value, str) and bytes in map(type, field_value)
                    ):
                        raise self.create_invalid_error("some text in it is not UTF-8")
                elif field.type == field.TYPE_MESSAGE:
                    parts = [field_value] if isinstance(field_value, Message) else field_value
                    pending += [(part, depth + isinstance(part, GraphProto)) for part in parts]
        return tensors

    def _create_nesting_error(self) -> PaddlemapError:
        return create_file_error(self.path, f"nests subgraphs more than {MAX_NESTING} deep, which is the limit.")

    def _read_without_weights(self, file: BinaryIO, message: str, end: int, depth: int) -> bytes:
        """Read the message that ends at `end`, replacing large tensor data with external references."""
        if depth > MAX_NESTING + 1:
            raise self._create_nesting_error()
        parts = list[bytes]()
        while (start := file.tell()) < end:
            field, size = read_field_header(file)
            body = file.tell()
            if body + size > end:
                raise ValueError("a field is longer than its message")
            field_type = NESTED_MESSAGES[message].get(field)
            if size > _SMALL_BYTES and field_type in NESTED_MESSAGES:
                content = self._read_without_weights(file, field_type, body + size, depth + (field_type == "graph"))
                parts += encode_field_header(field, len(content)), content
            elif size > _SMALL_BYTES and message == "tensor" and field in (_FLOAT_DATA, _RAW_DATA):
                reference = TensorProto(data_location=TensorProto.EXTERNAL)
                for key, value in {"location": _SELF_LOCATION, "offset": body, "length": size}.items():
                    reference.external_data.add(key=key, value=str(value))
                parts.append(reference.SerializeToString())
                file.seek(body + size)
            else:
                file.seek(start)
                parts.append(file.read(body + size - start))
        return b"".join(parts)

    def _resolve_byte_range(self, tensor: TensorProto) -> FileTensor:
        external_data = {entry.key: entry.value for entry in tensor.external_data}
        location = external_data.get("location", "")
        path = self.path if location == _SELF_LOCATION else self._resolve_data_file(location)
        dtype: DType | None = PLAIN_DTYPES.get(tensor.data_type)
        try:
            size, offset = path.stat().st_size, int(external_data.get("offset", 0))
            default_length = size - offset if dtype is None else math.prod(tensor.dims) * dtype.itemsize
            length = int(external_data.get("length", default_length))
        except OSError as error:
            raise create_read_error(path, error) from error
        except ValueError:
            raise self.create_invalid_error(
                f"the offset or length of the tensor {tensor.name!r} is not a number"
            ) from None
        if min(offset, length) < 0 or offset + length > size:
            raise create_file_error(path, f"does not reach to the end of the tensor {tensor.name!r}. Copy it again.")
        return FileTensor(dtypes.UINT8, (length,), path, offset)

    def _resolve_data_file(self, location: str | bytes) -> Path:
        if not isinstance(location, str) or not location or "\0" in location:
            raise self.create_invalid_error(f"{location!r:.80} names no data file")
        path = self.path.parent / location
        # A download cache symlinks both files into one store, so the model's resolved directory is allowed too.
        directories = (os.path.realpath(self.path.parent), os.path.dirname(os.path.realpath(self.path)))
        if os.path.isabs(location) or not any(map(Path(os.path.realpath(path)).is_relative_to, directories)):
            raise create_file_error(
                self.path, f"keeps weights in {location!r}, outside its directory. Put them beside it."
            )
        if not os.path.isfile(path):
            raise create_file_error(
                self.path, f"keeps weights in {location!r}, which is missing. Put that file beside it."
            )
        return path
