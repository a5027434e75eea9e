"""Join the partitions of a manifest into one ONNX file, connected as the manifest says."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from onnx import GraphProto, ModelProto, ValueInfoProto

from paddlemap.core.files.file_types import create_file_error
from paddlemap.core.files.manifest import Partition, is_manifest, read_manifest
from paddlemap.core.files.temporary import create_temporary_directory
from paddlemap.core.onnx_format.graph_protos import describe_tensors, get_graph_inputs, walk_nodes
from paddlemap.core.readers.onnx.model_file import OnnxFile

_MAX_INLINE_BYTES = 2**30


@contextmanager
def open_as_one_model(path: Path) -> Iterator[Path]:
    """Yield `path`, or a temporary ONNX file that joins the partitions if it is a manifest."""
    if not is_manifest(path):
        yield path
        return
    model, byte_count = _join_partitions(path)
    with create_temporary_directory() as directory:
        joined_path = directory / "partitions.onnx"
        onnx.save_model(model, joined_path, save_as_external_data=byte_count > _MAX_INLINE_BYTES)
        del model
        yield joined_path


def _join_partitions(path: Path) -> tuple[ModelProto, int]:
    manifest, joined, byte_count = read_manifest(path), ModelProto(), 0
    used_names = {name for partition in manifest.partitions for name in (*partition.inputs, *partition.outputs)}
    tensors: dict[str, ValueInfoProto] = {}  # the model's inputs, and the outputs of the partitions so far
    for index, partition in enumerate(manifest.partitions):
        file = OnnxFile(path.with_name(partition.file))
        model, graph = file.model, file.model.graph
        _check_interface(path, partition, graph, tensors)
        file.load_external_data(model)
        byte_count += sum(source.stat().st_size for source in file.files)
        _make_names_unique(graph, {*partition.inputs, *partition.outputs}, used_names, f"/partition {index}")
        if not index:
            joined.CopyFrom(model)
            joined.graph.CopyFrom(GraphProto(name=graph.name))
        versions = {entry.domain: entry.version for entry in joined.opset_import}
        if any(versions.get(entry.domain, entry.version) != entry.version for entry in model.opset_import):
            raise create_file_error(file.path, "has another opset than the earlier partitions. Export them again.")
        joined.opset_import.extend(entry for entry in model.opset_import if entry.domain not in versions)
        joined.graph.input.extend(info for info in get_graph_inputs(graph) if info.name not in tensors)
        tensors = {info.name: info for info in (*graph.input, *graph.output)} | tensors
        for field in ("node", "initializer", "sparse_initializer", "value_info"):
            getattr(joined.graph, field).extend(getattr(graph, field))
        joined.graph.value_info.extend(info for info in graph.output if info.name not in manifest.outputs)
    if missing_names := [name for name in manifest.outputs if name not in tensors]:
        raise create_file_error(path, f"lists the output {missing_names[0]!r}, which no partition computes.")
    joined.graph.output.extend(tensors[name] for name in manifest.outputs)
    _clear_local_dim_names(joined.graph)
    return joined, byte_count


def _check_interface(path: Path, partition: Partition, graph: GraphProto, tensors: dict[str, ValueInfoProto]) -> None:
    inputs = get_graph_inputs(graph)
    for kind, listed_names, infos in (
        ("inputs", partition.inputs, inputs),
        ("outputs", partition.outputs, graph.output),
    ):
        if sorted(listed_names) != sorted(names := [info.name for info in infos]):
            raise create_file_error(path, f"lists the {kind} {listed_names} for {partition.file}, which has {names}.")
    for name in partition.outputs:
        if name in tensors and name not in partition.inputs:
            raise create_file_error(path, f"uses {name!r} before {partition.file} computes it. Check the order.")
    for info in inputs:
        given, expected = describe_tensors([tensors.get(info.name, info), info])
        has_other_size = any(
            isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(given.shape, expected.shape)
        )
        if given.dtype != expected.dtype or len(given.shape) != len(expected.shape) or has_other_size:
            raise create_file_error(
                path,
                f"passes {info.name!r} as {given.dtype}{given.shape} to {partition.file}, "
                f"which takes {expected.dtype}{expected.shape}.",
            )


def _list_graphs(graph: GraphProto) -> list[GraphProto]:
    return [graph, *(attr.g for node in walk_nodes(graph) for attr in node.attribute if attr.HasField("g"))]


def _make_names_unique(graph: GraphProto, interface_names: set[str], used_names: set[str], suffix: str) -> None:
    """Append `suffix` to each internal name that another partition uses. Tensors keep their names where possible."""
    new_names = {name: name for name in ("", *interface_names)}

    def rename_tensor(name: str) -> str:
        if name not in new_names:
            new_name = name
            while new_name in used_names:
                new_name += suffix
            used_names.add(new_names.setdefault(name, new_name))
        return new_names[name]

    for part in _list_graphs(graph):
        sparse_values = [tensor.values for tensor in part.sparse_initializer]
        for info in (*part.input, *part.output, *part.value_info):
            info.name = rename_tensor(info.name)
        for tensor in (*part.initializer, *sparse_values):
            tensor.name = rename_tensor(tensor.name)
        for node in part.node:
            node.input[:], node.output[:] = list(map(rename_tensor, node.input)), list(map(rename_tensor, node.output))
            node.name = node.name and node.name + suffix


def _clear_local_dim_names(graph: GraphProto) -> None:
    """Two partitions may use one name for different dimensions, and runtimes take equal names for equal sizes."""
    input_dims = {dim.dim_param for info in graph.input for dim in info.type.tensor_type.shape.dim}
    for part in _list_graphs(graph):
        for info in (*part.input, *part.output, *part.value_info):
            for dim in info.type.tensor_type.shape.dim:
                if dim.dim_param and dim.dim_param not in input_dims:
                    dim.ClearField("dim_param")
