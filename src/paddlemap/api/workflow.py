"""The steps that `export`, `optimize` and `quantize` share: plan, measure, compile, check and write."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from paddlemap.api.options import ConversionOptions, OptimizeOptions
from paddlemap.api.summary import Summary, create_summary
from paddlemap.compiler.compilation import Compilation, Source
from paddlemap.compiler.plan import Plan, create_plan
from paddlemap.core.errors import InvalidOptionError
from paddlemap.core.files.atomic_write import check_output, check_replaceable
from paddlemap.core.files.paths import PathLike
from paddlemap.core.files.temporary import create_temporary_directory
from paddlemap.core.writer import model_writer
from paddlemap.options.types import check_paths

if TYPE_CHECKING:
    from paddlemap.core.passes.precision.quantization_pass import QuantizationChoices
    from paddlemap.measurement.search import Measurements
    from paddlemap.verification.verifier import Verification

type Search = Callable[[Plan, Source], tuple[Plan, Measurements]]
type Verifier = Callable[[Plan, Path], Verification]  # it gets a temporary file or manifest, and raises on a mismatch


def prepare_plan(options: ConversionOptions, quantization: QuantizationChoices | None = None) -> Plan:
    """Check the options, before any model is read."""
    options.check_requirements()
    return create_plan(
        options, is_tuned=isinstance(options, OptimizeOptions) and options.tune, quantization=quantization
    )


def select_search(options: OptimizeOptions) -> Search | None:
    if not (options.tune or (options.fp16 and options.tune_from is None and (options.images or options.data))):
        return None
    from paddlemap.measurement.search import measure_choices

    return lambda plan, source: measure_choices(plan, source, options, options.tune)


def convert_model(
    plan: Plan,
    source: Source,
    path: PathLike | None,
    options: ConversionOptions,
    *,
    model_path: PathLike,
    search: Search | None = None,
    verify: Verifier | None = None,
) -> Summary | bytes:
    """Write the model to `path` unless a check raises. With no `path`, return its bytes.

    `search` returns the plan with measured choices. No output replaces `model_path` or another input file.
    """
    input_paths = [Path(input_path) for input_path in (model_path, *source.paths, *options.list_input_paths())]
    if path is not None:
        path = check_output_path(path, input_paths)
    elif options.partition:
        raise InvalidOptionError("`partition` writes several files. Give an output path.")
    options.progress("converting")
    plan, measurements = search(plan, source) if search else (plan, None)
    compilation = source.compile(plan)
    compilation.check_choices_are_used()
    if options.partition:
        assert path is not None
        result: Summary | bytes = _write_partitions(compilation, path, input_paths, verify)
    else:
        result = write_compilation(compilation, path, verify)
    return result._replace(**measurements._asdict()) if measurements and isinstance(result, Summary) else result


def check_output_path(path: PathLike, input_paths: Sequence[PathLike]) -> Path:
    """Raise if `path` cannot be written, or if writing it would replace one of `input_paths`."""
    check_paths(path=path)
    check_output(Path(path), [*map(Path, input_paths)])
    check_replaceable(Path(path))
    return Path(path)


def write_compilation(compilation: Compilation, path: Path | None, verify: Verifier | None = None) -> Summary | bytes:
    options, proto_builder, verification = compilation.plan.options, compilation.proto_builder, None
    compilation.raise_fatal_findings(findings := compilation.list_findings())
    model_writer.check_model(proto_builder)
    if verify:
        with create_temporary_directory() as directory:
            model_writer.write_model(proto_builder, directory / "export.onnx")
            verification = verify(compilation.plan, directory / "export.onnx")
    options.progress("writing")
    if path is None:
        return model_writer.serialize_model(proto_builder)
    data_file = model_writer.write_model(proto_builder, path, options.data_name)
    return create_summary(path, compilation, findings)._replace(verification=verification, data_file=data_file)


def _write_partitions(
    compilation: Compilation, path: Path, input_paths: Sequence[Path], verify: Verifier | None
) -> Summary:
    from paddlemap.compiler.partitioning import partition_model
    from paddlemap.core.writer.partition_writer import write_partitions

    compilation.plan.options.progress("partitioning")
    (models, findings), verification = partition_model(compilation), None
    output_names = compilation.graph.output_names
    if verify:
        with create_temporary_directory() as directory:
            manifest_path = write_partitions(models, output_names, directory / "export.onnx")[0]
            verification = verify(compilation.plan, manifest_path)
    manifest_path, manifest = write_partitions(models, output_names, path, input_paths)
    summary = create_summary(manifest_path, compilation, findings)
    return summary._replace(verification=verification, partitions=manifest.partitions)
