"""Compile an ONNX file from any converter."""

from __future__ import annotations

from pathlib import Path

from paddlemap.compiler.compilation import Compilation, LoweredModel, run_passes
from paddlemap.compiler.plan import Plan
from paddlemap.core.onnx_format.graph_protos import get_metadata
from paddlemap.core.onnx_format.provenance import record_target_name
from paddlemap.core.readers.onnx.model_file import OnnxFile
from paddlemap.core.readers.onnx.reader import Edits, read_graph


class OnnxSource:
    def __init__(self, path: Path) -> None:
        self.file = OnnxFile(path)
        self.paths = list(self.file.files)

    def lower(self, plan: Plan) -> LoweredModel:
        options = plan.options
        opsets = plan.target.opsets if options.opset is None else range(options.opset, options.opset + 1)
        edits = Edits(options.input_shape, options.inputs, options.outputs)
        graph = read_graph(self.file, opsets, plan.create_builder, edits)
        # Listed before the passes hoist values out of loops, where --outputs cannot address them.
        names = [value.name for node in graph.nodes for value in node.outputs if value.name]
        metadata = get_metadata(self.file.model)
        if options.target and (plan.quantization or any(node.op == "QuantizeLinear" for node in graph.walk())):
            metadata = record_target_name(metadata, plan.target.name)  # `verify` chooses its int8 kernels by it
        if "paddlemap.ocr" in metadata:  # reading has folded the Reshape nodes that keep its Loops fast
            from paddlemap.core.targets.onnxruntime.subgraph_weights import localize_subgraph_weights

            final_passes = [*plan.target.final_passes, localize_subgraph_weights]
            plan = plan._replace(target=plan.target._replace(final_passes=final_passes))
        return LoweredModel(plan, graph, metadata, names)

    def compile(self, plan: Plan, until: str | None = None) -> Compilation:
        return run_passes(self.lower(plan), until)
