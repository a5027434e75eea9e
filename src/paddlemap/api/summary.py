"""The summary of an export."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from paddlemap.core.files.manifest import Partition
from paddlemap.core.onnx_format.graph_protos import Tensor, describe_tensors
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.targets.target import Finding
from paddlemap.core.writer.serializer import ModelProtoBuilder

if TYPE_CHECKING:
    from paddlemap.measurement.tuning import TuningResult
    from paddlemap.verification.verifier import Verification


class QuantizationReport(NamedTuple):
    int8_layer_count: int
    sensitive_layer_count: int  # kept in float32 for accuracy
    slow_layer_count: int  # kept in float32 for speed
    is_dynamic: bool
    metric: str | None  # None without samples
    agreement: float | None  # with the float32 model, on samples that calibration did not see
    sample_count: int
    speedup: float | None  # over the float32 export; None unless the target runs on this CPU
    float_weight_bytes: int


class Summary(NamedTuple):
    path: Path
    opset: int
    target: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: dict[str, int]
    weight_bytes: int
    findings: list[Finding]  # what the target will run on its CPU, or may reject
    verification: Verification | None = None
    data_file: Path | None = None  # the external weights of a model over 2 GB
    pass_seconds: dict[str, float] | None = None  # with `time_passes`
    partitions: list[Partition] | None = None  # with `partition`; `path` is then the manifest
    tuning: TuningResult | None = None  # with `tune`
    float16_layers: tuple[int, int] | None = None  # with `fp16` and samples: how many were converted, and of how many
    quantization: QuantizationReport | None = None


def create_summary(
    path: Path, graph: Graph, model_builder: ModelProtoBuilder, target: str, findings: list[Finding]
) -> Summary:
    main_graph = model_builder.model.graph
    operators = dict(Counter(node.op for node in graph.walk()).most_common())
    inputs, outputs = describe_tensors(main_graph.input), describe_tensors(main_graph.output)
    return Summary(path, graph.builder.opset, target, inputs, outputs, operators, model_builder.weight_bytes, findings)
