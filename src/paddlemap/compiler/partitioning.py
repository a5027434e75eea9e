"""`--partition`: split a compiled graph into the accelerator's and the host's parts, and check each."""

from __future__ import annotations

from paddlemap.compiler.compilation import Compilation
from paddlemap.core.files.manifest import ACCELERATOR
from paddlemap.core.targets.findings import check_constraints, find_dynamic_inputs
from paddlemap.core.targets.partitioning import partition_graph
from paddlemap.core.targets.target import Finding
from paddlemap.core.writer.model_writer import check_model
from paddlemap.core.writer.serializer import ModelProtoBuilder


def partition_model(compilation: Compilation) -> tuple[list[tuple[str, ModelProtoBuilder]], list[Finding]]:
    """Return the device and the model of each part, and the findings in the accelerator's."""
    graph, target, whole_model = compilation.graph, compilation.plan.target, compilation.proto_builder
    compilation.raise_fatal_findings(find_dynamic_inputs(target, graph))
    graph.output_names = [output.name for output in whole_model.model.graph.output]
    models, findings = [], list[Finding]()
    for device, part in partition_graph(graph, target, whole_model.value_names):
        proto_builder = ModelProtoBuilder(part, compilation.metadata)
        if device == ACCELERATOR:
            findings += check_constraints(target, part, proto_builder.node_names, {})
            compilation.raise_fatal_findings([finding for finding in findings if not finding.is_unmeasured])
        check_model(proto_builder)
        models.append((device, proto_builder))
    return models, findings
