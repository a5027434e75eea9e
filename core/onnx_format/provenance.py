"""Metadata that records the edits of an export, so that `verify` can compare it with the Paddle model.

Subgraph extraction needs no record, since the new inputs and outputs have the names of Paddle's tensors.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import NamedTuple

from paddlemap.core.errors import PaddlemapError

_RENAMED, _INDEX_DTYPE = "paddlemap.renamed", "paddlemap.index_dtype"
OPTIONS_KEY, STATIC_NMS_KEY = "paddlemap.options", "paddlemap.static_nms"


class Provenance(NamedTuple):
    renamed: Mapping[str, str]  # from a name in the file to Paddle's
    index_dtype: str
    has_static_nms: bool

    @classmethod
    def read(cls, metadata: Mapping[str, str]) -> Provenance:
        try:
            renamed = {new: str(old) for new, old in json.loads(metadata.get(_RENAMED, "{}")).items()}
        except (ValueError, AttributeError, RecursionError):
            raise PaddlemapError(f"The model's metadata {_RENAMED} is damaged. Export the model again.") from None
        return cls(renamed, metadata.get(_INDEX_DTYPE, "int64"), STATIC_NMS_KEY in metadata)


def record_target_name(metadata: Mapping[str, str], name: str) -> dict[str, str]:
    """The options of an earlier export no longer reproduce the file, so only the target is recorded."""
    return {**metadata, OPTIONS_KEY: json.dumps({"target": name})}


def read_target_name(metadata: Mapping[str, str]) -> str:
    """Return the name of the target that an export records, or that of the default target."""
    try:
        return str(json.loads(metadata.get(OPTIONS_KEY, "{}")).get("target") or "onnx")
    except (ValueError, AttributeError, RecursionError):
        return "onnx"


def record_edits(metadata: Mapping[str, str], rename: Mapping[str, str], index_dtype: str) -> dict[str, str]:
    """Return `metadata` with these edits merged into any earlier ones."""
    metadata = dict(metadata)
    if rename:
        previous_renames = Provenance.read(metadata).renamed
        renamed = {new: old for new, old in previous_renames.items() if new not in rename}
        renamed |= {new: previous_renames.get(old, old) for old, new in rename.items()}
        metadata[_RENAMED] = json.dumps(renamed, sort_keys=True)
    if index_dtype != "int64":
        metadata[_INDEX_DTYPE] = index_dtype
    return metadata
