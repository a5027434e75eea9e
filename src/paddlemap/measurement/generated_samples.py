"""Generate inputs that are valid for a compiled model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.onnx_format.graph_protos import Tensor, get_metadata
from paddlemap.core.onnx_format.provenance import Provenance
from paddlemap.core.onnx_ir.graph import Graph, Value
from paddlemap.core.paddle_ir.lod import parse_lod_name
from paddlemap.core.paddle_ir.program import Var
from paddlemap.core.readers.onnx.model_file import OnnxFile
from paddlemap.core.tensors import dtypes
from paddlemap.measurement.samples import Samples
from paddlemap.runtimes.models import Feed, read_signature
from paddlemap.verification.decoder_inputs import find_decoder_signature
from paddlemap.verification.inputs import Input, InputProfile, generate_feed

_SAMPLE_COUNT, _TOKEN_COUNT = 300, 32
_ID_PRESERVING_OPS = (
    "Cast",
    "Concat",
    "Expand",
    "Flatten",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
    "Where",
)


def generate_token_samples(graph: Graph, path: Path) -> Samples | None:
    """Return random token sequences, or None unless the model takes only token ids and masks.

    An embedding table determines the scale of the activations. For a float input, only real samples show it.
    """
    decoder = find_decoder_signature(read_signature(path)[0])  # its caches start empty
    inputs = [value for index, value in enumerate(graph.inputs) if not (decoder and index in decoder.cache_axes)]
    if not any(_count_embedding_rows(graph, value) for value in inputs) or any(
        dtypes.is_float(value.dtype) and "mask" not in value.name.lower() for value in inputs
    ):
        return None
    profiles = (InputProfile(1, _TOKEN_COUNT, _TOKEN_COUNT, _TOKEN_COUNT, 0, seed, 0) for seed in range(_SAMPLE_COUNT))
    return Samples([feed.copy for feed in generate_feeds(graph, path, profiles)])


def generate_feeds(graph: Graph, path: Path, profiles: Iterable[InputProfile]) -> Iterator[Feed]:
    """Yield a feed for each profile. `path` is the file of `graph`."""
    tensors, original_names = read_signature(path)[0], Provenance.read(get_metadata(OnnxFile(path).model)).renamed
    inputs = [_describe_input(tensor, original_names.get(tensor.name, tensor.name)) for tensor in tensors]
    values = {value.name: value for value in graph.inputs}
    row_counts = {item.var: _count_embedding_rows(graph, values[item.name]) for item in inputs if item.name in values}
    for profile in profiles:
        arrays = generate_feed(inputs, profile, lambda var: row_counts.get(var, 0))
        yield {item.name: arrays[item.var] for item in inputs}


def _describe_input(tensor: Tensor, original_name: str) -> Input:
    if tensor.dtype not in dtypes.BY_NAME:
        raise PaddlemapError(f"The input {tensor.name} is {tensor.dtype}.")
    var = Var(original_name, dtypes.BY_NAME[tensor.dtype], None)
    var.is_lod = bool(parse_lod_name(original_name)[0])
    return Input(tensor.name, var, dtypes.BY_NAME[tensor.dtype], tensor.shape)


def _count_embedding_rows(graph: Graph, ids: Value) -> int:
    """Return the row count of the smallest table that `ids` indexes, or 0."""
    id_values, row_counts = {ids}, []
    for node in graph.walk():
        if node.op in _ID_PRESERVING_OPS and not id_values.isdisjoint(node.inputs[: 3 if node.op == "Where" else 1]):
            id_values.update(node.outputs)
        elif node.op == "Gather" and node.get_input(1) in id_values and (table := node.get_input(0)).is_constant:
            row_counts.append(table.known_size(node.attrs.get("axis", 0)))
    return min(row_counts, default=0)
