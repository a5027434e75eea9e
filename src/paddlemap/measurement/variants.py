"""Compile and load variants of one model, for the commands that choose by measurement."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path

from paddlemap.compiler.compilation import Compilation, Source
from paddlemap.compiler.plan import Plan
from paddlemap.core.errors import PaddlemapError
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.writer import model_writer
from paddlemap.core.writer.serializer import ModelProtoBuilder
from paddlemap.imaging.agreement import METRIC_NAMES, measure_agreement
from paddlemap.imaging.configuration import load_task_config
from paddlemap.measurement import samples
from paddlemap.measurement.samples import Feed, Samples
from paddlemap.options.groups import MeasurementOptions
from paddlemap.runtimes.loading import RUNTIMES, Model, load_model, read_signature
from paddlemap.runtimes.onnx_runtime import create_session
from paddlemap.verification.inputs import load_arrays


def get_cpu_runtime(plan: Plan) -> str | None:
    """Return the runtime that the target's speed can be measured on, if there is one."""
    name = "onnxruntime" if plan.target.name == "onnx" else plan.target.name
    return name if name in RUNTIMES else None


class Variants:
    """`directory` holds their files for as long as they are in use."""

    def __init__(self, plan: Plan, source: Source, options: MeasurementOptions, directory: Path) -> None:
        self.plan, self.source, self.options = plan, source, options
        self.float_plan = plan._replace(quantization=None).replace_options(fp16=False)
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
        return partial(create_session(path, optimize=False).run, None)

    def load_variant(self, plan: Plan, load_file: Callable[[Path], Model] | None = None) -> Model:
        return self.load_compilation(self.compile_variant(plan), load_file)

    def load_compilation(self, compilation: Compilation, load_file: Callable[[Path], Model] | None = None) -> Model:
        path = self._write_model(compilation.proto_builder)
        try:
            return (load_file or self.load_file)(path)
        finally:
            path.unlink()

    def load_graph(self, graph: Graph) -> Model:
        return load_model(self._write_model(ModelProtoBuilder(graph, {})))

    def load_samples(self) -> Samples | None:
        """Return the samples of `images` and `data`, with the task's metric if the task is known."""
        options, loaders = self.options, list[Callable[[], Feed]]()
        inputs, config = read_signature(self.float_path)[0], None
        try:
            config = load_task_config(self.float_path, options.config, options.labels)
        except PaddlemapError:
            if options.images or options.config:
                raise
        if options.images and config:
            from paddlemap.imaging.images import list_images
            from paddlemap.imaging.preprocessing import create_feed_loader

            load_feed = create_feed_loader(self.float_path, config)
            loaders += [partial(load_feed, path) for path in list_images(options.images)]
        for data in options.data:
            arrays, source = (data, "The data") if isinstance(data, Mapping) else (load_arrays(Path(data)), str(data))
            loaders += samples.split_arrays(arrays, inputs, source)
        if not loaders and options.data:
            raise PaddlemapError("The data holds no sample: its arrays are empty.")
        if config:
            return Samples(loaders, partial(measure_agreement, config), METRIC_NAMES[config.task]) if loaders else None
        return Samples(loaders) if loaders else None

    def get_timing_feed(self, given_samples: Samples | None) -> Feed:
        if given_samples:
            return given_samples.loaders[len(given_samples.loaders) // 2]()
        return samples.generate_feed(read_signature(self.float_path)[0])
