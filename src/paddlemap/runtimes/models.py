"""What all runtimes share: the type of a loaded model, and the signature of its file."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from paddlemap.core.onnx_format.graph_protos import Tensor, describe_tensors, get_graph_inputs
from paddlemap.core.readers.onnx.model_file import OnnxFile
from paddlemap.core.tensors.dtypes import Array

type Feed = dict[str, Array]
type Model = Callable[[Feed], list[Array]]


def read_signature(path: Path) -> tuple[list[Tensor], list[Tensor]]:
    """Return the graph inputs and the graph outputs of an ONNX file."""
    graph = OnnxFile(path).model.graph
    return describe_tensors(get_graph_inputs(graph)), describe_tensors(graph.output)
