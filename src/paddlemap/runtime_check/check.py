"""Check the file of a compilation before it is written."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from paddlemap.compiler.bisection import find_faulty_pass, write_temporary_model
from paddlemap.compiler.compilation import Compilation, Source
from paddlemap.compiler.plan import Plan
from paddlemap.core.errors import PaddlemapError, escape_control_characters
from paddlemap.core.files.manifest import ACCELERATOR, is_manifest, read_manifest
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.passes.infrastructure.manager import flatten_passes
from paddlemap.core.readers.onnx.partitions import open_as_one_model
from paddlemap.core.targets.target import RuntimeCheck, Target
from paddlemap.core.tensors.dtypes import BFLOAT16, FLOAT16
from paddlemap.options.groups import MeasurementOptions, SampleOptions
from paddlemap.runtime_check.comparison import Reference
from paddlemap.runtime_check.feeds import create_cases
from paddlemap.runtime_check.localization import find_diverging_node
from paddlemap.runtime_check.overflow import find_overflow
from paddlemap.runtime_check.runners import NotCheckedError, Runner, create_reference_runner, create_runner
from paddlemap.verification.comparison import Tolerance
from paddlemap.verification.verifier import FLOAT16_TOLERANCE, TOLERANCE

_ROUNDING_OPS = ("DynamicQuantizeLinear", "QuantizeLinear", "QLinearConv", "QLinearMatMul", "MatMulNBits")
_SELECTION_OPS = ("NonMaxSuppression", "NonZero")
_SUGGESTION = "Nothing was written. --no-check writes the file without running it."


def check_file(
    source: Source,
    compilation: Compilation,
    get_path: Callable[[], Path],
    options: MeasurementOptions,
    checks_overflow: bool,
) -> RuntimeCheck:
    """Run the file or manifest that `get_path` returns. Raise PaddlemapError on an error, a crash or a mismatch."""
    plan, name = compilation.plan, ""
    try:
        with ExitStack() as stack:
            reference_runner = stack.enter_context(create_reference_runner())
            reference_runner.start()  # its imports overlap those of the runtime
            runner = stack.enter_context(create_runner(plan.target, plan.plugins)) if plan.target.runtime else None
            name = runner.name if runner else "ONNX Runtime with float16's range"
            options.progress(f"checking on {name}")
            reference = stack.enter_context(_open_reference(reference_runner, source, compilation, options))
            path = get_path()
            if checks_overflow:
                _check_overflow(path, reference)
            if runner and is_manifest(path):
                failure, node = find_partition_failure(runner, path, reference)
                if failure:
                    _raise_failure(runner, failure, node, None)
            elif runner and (failure := reference.find_failure(runner, path)):
                options.progress("finding the cause")
                _raise_failure(
                    runner, failure, *_find_cause(runner, source, plan, path, reference.reduce_cases(runner, path))
                )
    except NotCheckedError as error:
        return RuntimeCheck(name, "skipped", escape_control_characters(error))
    if runner and not runner.computes:
        return RuntimeCheck(name, "built")
    return RuntimeCheck(name, "passed", input_count=len(reference.cases))


def _get_reference_plan(plan: Plan) -> Plan:
    """Return the plan for the same inputs, outputs and quantization, without any other pass."""
    options = plan.options
    target = Target("onnx", opsets=plan.target.opsets, index_dtype=plan.target.index_dtype)
    reference_plan = plan._replace(target=target, choices=None).replace_options(fp16=False, dump_passes=None)
    if plan.quantization or plan.weight_quantization:  # its choices name the tensors of the optimized graph
        return reference_plan._replace(
            target=target._replace(avoid=plan.target.avoid, pads_proposals=plan.pads_proposals)
        )
    skipped_names = {step.name for step in flatten_passes(reference_plan.passes)} - {
        *(step.name for step in reference_plan.list_interface_passes()),
        *(["narrow_indices"] if options.index_dtype else []),
    }
    return reference_plan.disable_pass(*skipped_names)


@contextmanager
def _open_reference(
    runner: Runner, source: Source, compilation: Compilation, options: MeasurementOptions
) -> Iterator[Reference]:
    try:
        reference = source.compile(_get_reference_plan(compilation.plan))
    except PaddlemapError as error:  # the target's own decompositions may be what makes the opset suffice
        raise NotCheckedError(f"There is no reference to compare with. {error}") from None
    with write_temporary_model(reference.proto_builder) as path:
        is_detector = compilation.plan.options.static_nms
        yield create_reference(runner, reference.graph, path, options, compilation.graph, is_detector)


def create_reference(
    runner: Runner,
    graph: Graph,
    path: Path,
    options: SampleOptions,
    checked_graph: Graph | None = None,
    is_detector: bool = False,
    tolerance: float | None = None,
) -> Reference:
    """`path` is the file of `graph`. The default `tolerance` follows the precision of `checked_graph`."""
    is_rounded = any(
        node.op in _ROUNDING_OPS
        or node.attrs.get("block_size")  # runtimes multiply block-wise weights with activations that they round to int8
        or any(value.dtype in (FLOAT16, BFLOAT16) for value in node.outputs)
        for node in (checked_graph or graph).walk()
    )
    cases = create_cases(runner, graph, path, options, is_detector or any(n.op in _SELECTION_OPS for n in graph.walk()))
    return Reference(
        runner, path, cases, Tolerance(tolerance or (FLOAT16_TOLERANCE if is_rounded else TOLERANCE), is_rounded)
    )


def _check_overflow(path: Path, reference: Reference) -> None:
    try:
        with open_as_one_model(path) as model_path:
            overflow = find_overflow(model_path, reference)
    except PaddlemapError as error:
        raise NotCheckedError(str(error)) from None
    if overflow:
        raise PaddlemapError(
            escape_control_characters(
                f"The model overflows in float16. {overflow}\n"
                f"Give typical inputs with --data or --images, which keeps such layers in float32. {_SUGGESTION}"
            )
        )


def find_partition_failure(runner: Runner, path: Path, reference: Reference) -> tuple[str | None, str | None]:
    """Run each of the accelerator's parts on the inputs that ONNX Runtime computes. Return the failure and its node."""
    with open_as_one_model(path) as joined_path:
        if failure := reference.find_failure(reference.runner, joined_path):
            return failure, None
    all_tensors = [dict(case.feed) for case in reference.cases]
    for partition in read_manifest(path).partitions:
        part_path = path.with_name(partition.file)
        feeds = [{name: tensors[name] for name in partition.inputs} for tensors in all_tensors]
        all_outputs = reference.runner.run_file(part_path, feeds)
        for tensors, outputs in zip(all_tensors, all_outputs):
            tensors.update(zip(partition.outputs, outputs))
        if partition.device == ACCELERATOR:
            cases = [case._replace(feed=x, expected=y) for case, x, y in zip(reference.cases, feeds, all_outputs)]
            part_reference = Reference(reference.runner, part_path, cases, reference.tolerance)
            if failure := part_reference.find_failure(runner, part_path):
                return failure, find_diverging_node(runner, part_path, part_reference)
    return None, None


def _find_cause(
    runner: Runner, source: Source, plan: Plan, path: Path, reference: Reference
) -> tuple[str | None, str | None]:
    """Return the first diverging node, and the pass that is at fault."""
    interface_names = {step.name for step in plan.list_interface_passes()}
    names = [name for name in plan.list_passes() if name not in interface_names]
    if reference.find_failure(reference.runner, path):  # the file is wrong on every runtime
        return None, find_faulty_pass(
            source, plan, lambda path: bool(reference.find_failure(reference.runner, path)), names
        )
    node = find_diverging_node(runner, path, reference)

    def has_failure(trial_path: Path) -> bool:
        return reference.find_failure(runner, trial_path) is not None

    # A runtime may need its legalizations, so they stay while the optimizations are tried.
    required_names = plan.replace_options(optimize=False).list_passes()
    optional_names = [name for name in names if name not in required_names]
    return node, find_faulty_pass(source, plan, has_failure, optional_names) or find_faulty_pass(
        source, plan, has_failure, names
    )


def _raise_failure(runner: Runner, failure: str, node: str | None, pass_name: str | None) -> None:
    lines = [
        f"{runner.name} does not compute this export as ONNX Runtime computes the unoptimized graph.",
        f"  {failure}",
    ]
    if node:
        lines.append(f"The first node that fails or diverges is {node}. --outputs ends the model before it.")
    if pass_name:
        lines.append(f"The pass {pass_name} causes it. --disable-pass {pass_name} skips that pass.")
    raise PaddlemapError(escape_control_characters("\n".join([*lines, _SUGGESTION])))
