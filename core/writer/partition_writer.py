"""Write OUT.0.onnx, OUT.1.onnx, ... and OUT.partitions.json."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from paddlemap.core.errors import PaddlemapError
from paddlemap.core.files.atomic_write import check_output, check_replaceable, create_write_error
from paddlemap.core.files.file_set import replace_file_set
from paddlemap.core.files.manifest import MANIFEST_SUFFIX, Manifest, Partition, read_manifest
from paddlemap.core.files.small_files import write_file
from paddlemap.core.onnx_format.external_data import read_references
from paddlemap.core.onnx_format.graph_protos import get_graph_inputs
from paddlemap.core.writer.model_writer import write_model
from paddlemap.core.writer.serializer import ModelProtoBuilder


def write_partitions(
    models: Sequence[tuple[str, ModelProtoBuilder]], output_names: list[str], path: Path, sources: Sequence[Path] = ()
) -> tuple[Path, Manifest]:
    """Write each (device, model), named after `path`, and return the manifest. No file of `sources` is replaced."""
    stem = path.stem if path.suffix.lower() == ".onnx" else path.name
    manifest_path, partitions = path.with_name(stem + MANIFEST_SUFFIX), []
    for index, (device, proto_builder) in enumerate(models):
        graph = proto_builder.model.graph
        inputs, outputs = ([info.name for info in infos] for infos in (get_graph_inputs(graph), graph.output))
        partitions.append(Partition(f"{stem}.{index}.onnx", device, inputs, outputs))
    manifest = Manifest(partitions, output_names)

    def write_files(directory: Path) -> None:
        for partition, (_, proto_builder) in zip(partitions, models):
            write_model(proto_builder, directory / partition.file)
        write_file(directory / manifest_path.name, manifest.serialize())

    replace_file_set(manifest_path, write_files, partial(_list_old_files, manifest_path, stem, sources))
    return manifest_path, manifest


def _list_old_files(manifest_path: Path, stem: str, sources: Sequence[Path], new_names: list[str]) -> list[str]:
    """Return the files of the earlier manifest. Raise if a file that is not an earlier output would be lost."""
    for name in new_names:
        check_output(path := manifest_path.with_name(name), sources)
        if os.path.exists(path) and not path.is_file():
            raise create_write_error(path, "it is not a regular file. Choose another output path.")
    names = set[str]()
    if manifest_path.exists():
        try:
            old_partitions = read_manifest(manifest_path).partitions
        except PaddlemapError as error:
            raise PaddlemapError(f"{error} Choose another output path, or delete it first.") from None
        names = {entry.file for entry in old_partitions if re.fullmatch(rf"{re.escape(stem)}\.\d+\.onnx", entry.file)}
    old_names = [manifest_path.name]
    for path in map(manifest_path.with_name, sorted(names)):
        if path.is_file():
            check_replaceable(path)
            old_names += [path.name, *({f"{path.name}.data"} & set(read_references(path).locations))]
    for name in {*old_names, *new_names}:
        check_output(path := manifest_path.with_name(name), sources)
        if name not in old_names and path.exists():
            problem = f"it exists, and no earlier {manifest_path.name} lists it."
            raise create_write_error(path, f"{problem} Choose another output path, or delete it first.")
    return old_names
