"""The summary of an export."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from paddlemap.compiler.compilation import Compilation
from paddlemap.core.files.manifest import Partition
from paddlemap.core.onnx_format.graph_protos import Tensor, describe_tensors
from paddlemap.core.targets.target import Finding, RuntimeCheck

if TYPE_CHECKING:
    from paddlemap.measurement.reports import QuantizationReport, WeightQuantizationReport
    from paddlemap.measurement.tuning import TuningResult
    from paddlemap.verification.verifier import Verification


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
    check: RuntimeCheck | None = None  # for a target with a runtime, or `fp16` without samples
    weight_quantization: WeightQuantizationReport | None = None  # with `weight_bits`


def create_summary(path: Path, compilation: Compilation) -> Summary:
    graph, plan, proto_builder = compilation.graph, compilation.plan, compilation.proto_builder
    return Summary(
        path,
        graph.builder.opset,
        plan.target.name,
        describe_tensors(proto_builder.model.graph.input),
        describe_tensors(proto_builder.model.graph.output),
        dict(Counter(node.op for node in graph.walk()).most_common()),
        proto_builder.weight_bytes,
        findings=[],
        pass_seconds=dict(compilation.pass_seconds) if plan.options.time_passes else None,
    )
