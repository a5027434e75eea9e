"""`verify --runtime`: after ONNX Runtime has agreed with Paddle, compare another runtime with it on the same file."""

from __future__ import annotations

import shutil
from contextlib import ExitStack
from pathlib import Path

from paddlemap.compiler.onnx_source import OnnxSource
from paddlemap.compiler.plan import Plan, create_plan
from paddlemap.core.errors import InvalidOptionError, PaddlemapError
from paddlemap.core.files.manifest import is_manifest, read_manifest
from paddlemap.core.files.temporary import create_temporary_directory
from paddlemap.core.readers.onnx.partitions import open_as_one_model
from paddlemap.options.groups import CompilerOptions, VerificationOptions
from paddlemap.runtime_check.check import create_reference, find_partition_failure
from paddlemap.runtime_check.localization import find_diverging_node
from paddlemap.runtime_check.runners import NotCheckedError, create_reference_runner, create_runner
from paddlemap.verification.verifier import Verification


def get_runtime_plan(options: VerificationOptions) -> Plan:
    plan = create_plan(CompilerOptions(target=options.runtime, plugins=options.plugins))
    if not plan.target.runtime:
        raise InvalidOptionError(f"`runtime` (--runtime): the target {plan.target.name} has no runtime to run.")
    return plan


def verify_on_runtime(result: Verification, plan: Plan, path: Path, options: VerificationOptions) -> Verification:
    """Return `result` with the outcome on the runtime of the plan's target."""
    try:
        with ExitStack() as stack:
            runner = stack.enter_context(create_runner(plan.target, plan.plugins))
            source = OnnxSource(stack.enter_context(open_as_one_model(path)))
            model_path = _copy_files(source, stack.enter_context(create_temporary_directory()))
            graph = source.lower(create_plan(CompilerOptions())).graph
            reference_runner = stack.enter_context(create_reference_runner())
            reference = create_reference(reference_runner, graph, model_path, options, tolerance=options.tolerance)
            if is_manifest(path):
                for partition in read_manifest(path).partitions:
                    _copy_files(OnnxSource(path.with_name(partition.file)), model_path.parent)
                manifest_path = Path(shutil.copy(path, model_path.parent))
                failure, node = find_partition_failure(runner, manifest_path, reference)
            else:
                failure = reference.find_failure(runner, model_path)
                node = failure and find_diverging_node(runner, model_path, reference)
    except NotCheckedError as error:
        raise PaddlemapError(str(error)) from None
    if failure is None:
        outcome = "agrees with ONNX Runtime on it" if runner.computes else "builds it; the engine was not run"
        return result._replace(
            runtime=runner.name * runner.computes, notes=[*result.notes, f"{runner.name} {outcome}."]
        )
    notes = [f"The errors above are ONNX Runtime's. {runner.name} fails: {failure}"]
    notes += [f"The first node that fails or diverges is {node}."] if node else []
    return result._replace(passed=False, runtime=runner.name, notes=[*result.notes, *notes])


def _copy_files(source: OnnxSource, directory: Path) -> Path:
    """Copy the files of `source` to `directory`, since the check writes variants beside the model."""
    root = source.file.path.resolve().parent
    for path in set(source.paths) - {source.file.path}:
        (target := directory / path.resolve().relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
    return Path(shutil.copyfile(source.file.path, directory / source.file.path.name))
