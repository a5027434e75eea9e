"""Print summaries, findings and verification results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from paddlemap.tools import console

if TYPE_CHECKING:
    from paddlemap.api.summary import Summary
    from paddlemap.core.files.manifest import Partition
    from paddlemap.core.onnx_format.graph_protos import Tensor
    from paddlemap.core.targets.target import Finding, RuntimeCheck
    from paddlemap.measurement.reports import QuantizationReport, WeightQuantizationReport
    from paddlemap.measurement.tuning import TuningResult
    from paddlemap.verification.verifier import Verification

_MAX_LISTED_NODES = 3  # --json has them all


def show_summary(summary: Summary, seconds: float) -> None:
    target = "" if summary.target == "onnx" else f" for {summary.target}"
    console.print_message(
        f"Wrote {summary.path}{target}: opset {summary.opset}, {sum(summary.operators.values())} nodes, "
        f"{console.format_size(summary.weight_bytes)} of weights, in {seconds:.2f} s",
        "green",
    )
    if summary.data_file:
        console.print_message(f"The weights are in {summary.data_file}. Keep that file beside the model.", "yellow")
    show_inputs_and_outputs(summary.inputs, summary.outputs)
    show_partitions(summary.partitions)
    show_findings(summary.findings)
    if summary.check:
        _show_check(summary.check)
    if summary.tuning:
        _show_tuning(summary.tuning)
    if summary.float16_layers:
        console.print_message("{} of {} layers run in float16.".format(*summary.float16_layers))
    if summary.quantization:
        _show_quantization(summary.quantization, summary.weight_bytes)
    if summary.weight_quantization:
        _show_weight_quantization(summary.weight_quantization)
    if summary.pass_seconds is not None:
        timings = sorted(summary.pass_seconds.items(), key=lambda timing: -timing[1])
        console.print_table(("pass", "time"), [(name, f"{1000 * seconds:.2f} ms") for name, seconds in timings])
    if summary.verification is not None:
        show_verification(summary.verification)


def _show_check(check: RuntimeCheck) -> None:
    if check.status == "skipped":
        console.print_message(f"The file was not run. {check.reason}", "yellow")
    elif check.status == "built":
        console.print_message(f"{check.runtime} builds it. The engine was not run.")
    else:
        console.print_message(f"Checked on {check.runtime}, with {check.input_count} inputs.")


def _show_tuning(result: TuningResult) -> None:
    ending = " It reached --tune-timeout before it had tried everything." if result.timed_out else ""
    console.print_message(
        f"Tuning changed {len(result.choices)} choices in {result.trial_count} trials: {result.speedup:.2f} times as "
        f"fast as the defaults on this machine.{ending}"
    )


def _show_accuracy(report: QuantizationReport | WeightQuantizationReport) -> None:
    if report.accuracy is None:
        console.print_message("The accuracy was not measured. Give --data to check it.", "yellow")
    else:
        console.print_message(report.accuracy.describe())
    if report.has_generated_samples:
        console.print_message("The samples were random tokens. Give --data to check on real ones.", "yellow")


def _show_weight_quantization(report: WeightQuantizationReport) -> None:
    console.print_message(
        f"{report.int4_layer_count} layers have 4-bit weights and {report.int8_layer_count} have 8-bit weights. "
        f"{report.float_layer_count} stay in float32."
    )
    _show_accuracy(report)


def _show_quantization(report: QuantizationReport, weight_bytes: int) -> None:
    console.print_message(
        f"{report.int8_layer_count} layers run in {'dynamic ' * report.is_dynamic}int8, with "
        f"{report.int8_work_share:.0%} of the multiply-adds. In float32 stay {report.sensitive_layer_count} for "
        f"accuracy and {report.slow_layer_count} for speed."
    )
    _show_accuracy(report)
    speed = "" if report.speedup is None else f"{report.speedup:.2f} times as fast on this machine; "
    sizes = (
        f"{console.format_size(weight_bytes)} of weights instead of {console.format_size(report.float_weight_bytes)}"
    )
    console.print_message(f"Compared with float32: {speed}{sizes}.")


def show_partitions(partitions: Sequence[Partition] | None) -> None:
    if partitions:
        rows = [(file, device, ", ".join(inputs), ", ".join(outputs)) for file, device, inputs, outputs in partitions]
        console.print_table(("partition", "device", "inputs", "outputs"), rows)


def show_passes(descriptions: Mapping[str, str], use_json: bool) -> int:
    """Print the passes, and return the exit status."""
    if use_json:
        console.print_json([{"name": name, "description": description} for name, description in descriptions.items()])
    else:
        console.print_table(("pass", "description"), list(descriptions.items()))
    return 0


def show_verification(verification: Verification) -> None:
    console.print_message(verification.status_message, "green" if verification.passed else "red")
    if verification.images:
        console.print_message(verification.images, "bold")
        for line in verification.images.list_problems():
            console.print_message(f"  {line}", "yellow")
    console.print_message(
        f"Inputs: {', '.join(f'{tensor.name} {format_shape(tensor.shape)}' for tensor in verification.inputs)}"
    )
    rows = [
        (name, *("-" if error is None else f"{error:.1e}" for error in errors), _format_result(passed, note))
        for name, passed, *errors, note in verification.outputs
    ]
    if rows:
        console.print_table(("output", "largest error", "relative", "result"), rows)
    if verification.divergence:
        console.print_message(verification.divergence, "bold red")
    for note in verification.notes:
        console.print_message(note, "yellow")


def _format_result(passed: bool, note: str) -> str:
    return ("ok" if passed else "MISMATCH") + (note and f": {note}")


def format_shape(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def show_inputs_and_outputs(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    labeled_tensors = [("input", tensor) for tensor in inputs] + [("output", tensor) for tensor in outputs]
    rows = [(direction, tensor.name, tensor.dtype, format_shape(tensor.shape)) for direction, tensor in labeled_tensors]
    console.print_table(("", "name", "dtype", "shape"), rows)


def show_findings(findings: Sequence[Finding]) -> None:
    """Print fatal findings first, and each suggestion once, below all findings that it applies to."""
    by_suggestion: dict[str, dict[Finding, list[str]]] = {}
    for finding in sorted(findings, key=lambda finding: not finding.is_fatal):
        by_suggestion.setdefault(finding.suggestion, {}).setdefault(finding._replace(node=""), []).append(finding.node)
    for suggestion, causes in by_suggestion.items():
        for cause, nodes in causes.items():
            qualifier = "" if cause.is_verified else " (unverified)"
            overflow_text = f", and {len(nodes) - _MAX_LISTED_NODES} more" if nodes[_MAX_LISTED_NODES:] else ""
            console.print_message(
                f"{cause.status}: {cause.op}: {cause.reason}{qualifier}", "red" if cause.is_fatal else "yellow"
            )
            console.print_message(f"    at {', '.join(nodes[:_MAX_LISTED_NODES])}{overflow_text}", "dim")
        console.print_message(f"  {suggestion}")
