"""Compile and load variants of one model, for the commands that choose by measurement."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from paddlemap.compiler.compilation import Compilation, Source
from paddlemap.compiler.plan import Plan
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.writer import model_writer
from paddlemap.core.writer.serializer import ModelProtoBuilder
from paddlemap.measurement import samples
from paddlemap.measurement.samples import Samples
from paddlemap.options.groups import MeasurementOptions
from paddlemap.runtimes.loading import load_model
from paddlemap.runtimes.models import Feed, Model, read_signature
from paddlemap.runtimes.onnx_runtime import create_session


def get_cpu_runtime(plan: Plan) -> str | None:
    """Return the runtime that the target's speed can be measured on, if there is one."""
    if plan.target.name in ("onnx", "onnxruntime"):
        return "onnxruntime"
    return next((name for name in ("openvino", "opencv", "mnn") if name == plan.target.runtime), None)


class Variants:
    """`directory` holds their files for as long as they are in use."""

    def __init__(self, plan: Plan, source: Source, options: MeasurementOptions, directory: Path) -> None:
        self.plan, self.source, self.options = plan, source, options
        self.float_plan = plan._replace(quantization=None, weight_quantization=None).replace_options(fp16=False)
        self.directory, self._indices = directory, itertools.count()

    def compile_variant(self, plan: Plan, until: str | None = None) -> Compilation:
        return self.source.compile(plan.replace_options(dump_passes=None), until)

    def _write_model(self, model: ModelProtoBuilder) -> Path:
        path = self.directory / f"variant-{next(self._indices)}.onnx"
        model_writer.write_model(model, path)
        return path

    @cached_property
    def float_path(self) -> Path:
        return self._write_model(self.compile_variant(self.float_plan).proto_builder)

    def load_file(self, path: Path) -> Model:
        """Load on the target's runtime. An accelerator's model runs unfused, which computes it as written."""
        if runtime := get_cpu_runtime(self.plan):
            return load_model(path, runtime, thread_count=self.options.threads or 0)
        return partial(create_session(path, thread_count=self.options.threads or 0, optimize=False).run, None)

    def load_variant(self, plan: Plan, load_file: Callable[[Path], Model] | None = None) -> Model:
        return self.load_compilation(self.compile_variant(plan), load_file)

    def load_compilation(self, compilation: Compilation, load_file: Callable[[Path], Model] | None = None) -> Model:
        return self._load_temporarily(compilation.proto_builder, load_file or self.load_file)

    def load_graph(self, graph: Graph, load_file: Callable[[Path], Model] | None = None) -> Model:
        load_file = load_file or partial(load_model, thread_count=self.options.threads or 0)
        return self._load_temporarily(ModelProtoBuilder(graph, {}), load_file)

    def _load_temporarily(self, model: ModelProtoBuilder, load_file: Callable[[Path], Model]) -> Model:
        path = self._write_model(model)
        try:
            return load_file(path)
        finally:
            path.unlink()

    def load_probe_graph(self, graph: Graph) -> Model:
        """Load a quantized graph that no target has legalized."""
        return self.load_graph(graph, None if get_cpu_runtime(self.plan) else self.load_file)

    def load_samples(self) -> Samples | None:
        return samples.load_samples(self.float_path, self.options)

    def get_timing_feed(self, given_samples: Samples | None) -> Feed:
        if given_samples:
            return given_samples.loaders[len(given_samples.loaders) // 2]()
        return samples.generate_feed(read_signature(self.float_path)[0])
