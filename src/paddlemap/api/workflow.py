"""The steps that `export`, `optimize` and `quantize` share: plan, measure, compile, check and write."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddlemap.api.options import ConversionOptions, OptimizeOptions
from paddlemap.api.summary import Summary, create_summary
from paddlemap.compiler.compilation import Compilation, Source
from paddlemap.compiler.plan import Plan, create_plan
from paddlemap.core.errors import InvalidOptionError
from paddlemap.core.files.atomic_write import check_output, check_replaceable
from paddlemap.core.files.paths import PathLike
from paddlemap.core.files.temporary import create_temporary_directory
from paddlemap.core.targets.target import Finding, RuntimeCheck
from paddlemap.core.writer import model_writer
from paddlemap.options.types import check_paths

if TYPE_CHECKING:
    from paddlemap.core.passes.precision.quantization_pass import QuantizationChoices
    from paddlemap.measurement.search import Measurements
    from paddlemap.verification.verifier import Verification

type Search = Callable[[Plan, Source], tuple[Plan, Measurements]]
type Verifier = Callable[[Plan, Path], Verification]  # it gets a temporary file or manifest, and raises on a mismatch
type Check = Callable[[Callable[[], Path]], RuntimeCheck]  # it gets a function that returns that file
_TEMPORARY_NAME = "export.onnx"


def prepare_plan(options: ConversionOptions, quantization: QuantizationChoices | None = None) -> Plan:
    """Check the options, before any model is read."""
    plan = create_plan(
        options, is_tuned=isinstance(options, OptimizeOptions) and options.tune, quantization=quantization
    )
    options.check_requirements(["toolchain"] if plan.target.runtime else [])
    return plan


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
    check = _select_check(source, compilation, options)
    if options.partition:
        assert path is not None
        result: Summary | bytes = _write_partitions(compilation, path, input_paths, check, verify)
    else:
        result = write_compilation(compilation, path, check, verify)
    return result._replace(**measurements._asdict()) if measurements and isinstance(result, Summary) else result


def check_output_path(path: PathLike, input_paths: Sequence[PathLike]) -> Path:
    """Raise if `path` cannot be written, or if writing it would replace one of `input_paths`."""
    check_paths(path=path)
    check_output(Path(path), [*map(Path, input_paths)])
    check_replaceable(Path(path))
    return Path(path)


def _select_check(source: Source, compilation: Compilation, options: ConversionOptions) -> Check | None:
    """Measured choices already keep the layers that overflow in float32."""
    plan = compilation.plan
    checks_overflow = plan.options.fp16 and not (options.images or options.data or plan.options.tune_from is not None)
    if not (plan.target.runtime or checks_overflow):
        return None
    if not options.check:
        return lambda _: RuntimeCheck("", "skipped", "To run it, leave out --no-check.")
    from paddlemap.runtime_check.check import check_file

    return lambda write_file: check_file(source, compilation, write_file, options, checks_overflow)


def write_compilation(
    compilation: Compilation, path: Path | None, check: Check | None = None, verify: Verifier | None = None
) -> Summary | bytes:
    options, proto_builder, findings = compilation.plan.options, compilation.proto_builder, compilation.list_findings()
    compilation.raise_fatal_findings([finding for finding in findings if not (check and finding.is_unmeasured)])
    model_writer.check_model(proto_builder)

    def write_file(directory: Path) -> Path:
        return model_writer.write_temporary_file(proto_builder, directory / _TEMPORARY_NAME)

    fields = _run_checks(compilation, findings, write_file, check, verify)
    options.progress("writing")
    if path is None:
        return model_writer.serialize_model(proto_builder)
    data_file = model_writer.write_model(proto_builder, path, options.data_name)
    return create_summary(path, compilation)._replace(data_file=data_file, **fields)


def _write_partitions(
    compilation: Compilation, path: Path, input_paths: Sequence[Path], check: Check | None, verify: Verifier | None
) -> Summary:
    from paddlemap.compiler.partitioning import partition_model
    from paddlemap.core.writer.partition_writer import write_partitions

    compilation.plan.options.progress("partitioning")
    models, findings = partition_model(compilation)
    write_files = partial(write_partitions, models, compilation.graph.output_names)
    fields = _run_checks(
        compilation, findings, lambda directory: write_files(directory / _TEMPORARY_NAME)[0], check, verify
    )
    manifest_path, manifest = write_files(path, input_paths)
    return create_summary(manifest_path, compilation)._replace(partitions=manifest.partitions, **fields)


def _run_checks(
    compilation: Compilation,
    findings: list[Finding],
    write_file: Callable[[Path], Path],
    check: Check | None,
    verify: Verifier | None,
) -> dict[str, Any]:
    """Return the fields of the summary. `write_file` is called only if `check` or `verify` runs the file."""
    with ExitStack() as stack:
        get_path = cache(lambda: write_file(stack.enter_context(create_temporary_directory())))
        runtime_check, note = check(get_path) if check else None, ""
        if runtime_check and runtime_check.status != "skipped":
            findings = [finding for finding in findings if not finding.is_unmeasured]
        elif runtime_check:
            note = f"The file was not run, which could accept these nodes. {runtime_check.reason}"
        compilation.raise_fatal_findings(findings, note)
        verification = verify(compilation.plan, get_path()) if verify else None
    return {"findings": findings, "check": runtime_check, "verification": verification}
