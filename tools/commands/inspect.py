"""Summarize a Paddle or ONNX model: its inputs, outputs, operators, unsupported operators and intermediate tensors."""

from __future__ import annotations

import argparse
import shlex
import shutil
import textwrap

import paddlemap
from paddlemap.api.options import InspectOptions
from paddlemap.tools import console
from paddlemap.tools.commands import arguments
from paddlemap.tools.commands.report import format_shape, show_findings, show_inputs_and_outputs, show_partitions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from paddlemap.api.inspection import ImageTask, Inspection

EXAMPLES = """\
examples:
  paddlemap inspect ppyoloe_plus_crn_s
  paddlemap inspect ppyoloe_plus_crn_s --tensors nms
  paddlemap inspect det.onnx --target rknn"""
_MAX_LISTED_LABELS = 6  # --json has them all
_FORMATS = {"pir": "A Paddle program in JSON", "legacy": "A Paddle program in protobuf", "onnx": "An ONNX model"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        type=arguments.parse_nonempty,
        metavar="MODEL",
        help="a Paddle model, as `export` takes it, an ONNX file, or a manifest of partitions",
    )
    parser.add_argument(
        "--tensors", nargs="?", const="", metavar="TEXT",
        help="list intermediate tensors, or those with TEXT in their name, operator, layer or consumers",
    )  # fmt: skip
    arguments.add_options(parser, InspectOptions)
    arguments.add_json_flag(parser)


def run_command(args: argparse.Namespace) -> None:
    with console.show_progress(args.model):
        inspection = paddlemap.inspect(args.model, **arguments.get_keywords(args, InspectOptions))
    query = (args.tensors or "").lower()
    matching_tensors = [
        tensor
        for tensor in inspection.tensors
        if query in " ".join((tensor.name, tensor.op, tensor.layer, *tensor.read_by)).lower()
    ]
    if args.json:
        console.print_json(inspection._replace(tensors=matching_tensors))
    elif args.tensors is not None:
        rows = [
            (t.name, f"{t.dtype}{format_shape(t.shape)}", t.op, ", ".join(t.read_by), t.layer) for t in matching_tensors
        ]
        console.print_table(("tensor", "type", "producer", "consumers", "layer"), rows)
    else:
        _show_inspection(inspection, args.target)


def _show_task(task: ImageTask, is_onnx: bool) -> None:
    suffix = ", with the postprocessing in the graph" if task.embeds_postprocessing else ""
    console.print_message(f"\nTask: {task.name.replace('_', ' ') or 'unknown'}{suffix}", "bold")
    if task.labels:
        first_labels = ", ".join(f"{label:.40}" or '""' for label in task.labels[:_MAX_LISTED_LABELS])
        console.print_message(
            f"{len(task.labels):,} labels: {first_labels}{', ...' * (len(task.labels) > _MAX_LISTED_LABELS)}"
        )
    console.print_message("Preprocessing, in the graph:" if task.embeds_preprocessing else "Preprocessing:")
    for step in task.preprocessing:
        console.print_message(f"  {step}")
    if task.snippet:
        console.print_message("\nTo run it:", "bold")
        console.print_message(task.snippet)
    elif is_onnx:
        console.print_message(
            "With `export --preprocess`, the file takes an image, and this shows code that runs it.", "dim"
        )


def _show_inspection(inspection: Inspection, target: str | None) -> None:
    console.print_message(f"{_FORMATS[inspection.format]}, from {inspection.producer}", "bold")
    console.print_message(f"{inspection.parameters:,} parameters, {console.format_size(inspection.weight_bytes)}\n")
    show_inputs_and_outputs(inspection.inputs, inspection.outputs)
    if inspection.task:
        _show_task(inspection.task, inspection.format == "onnx")
    show_partitions(inspection.partitions)
    console.print_message(
        f"\n{sum(inspection.operators.values())} operators of {len(inspection.operators)} types", "bold"
    )
    counts = ", ".join(f"{name}\0{count}" for name, count in inspection.operators.items())
    for line in textwrap.wrap(counts, min(shutil.get_terminal_size().columns, 120) - 2):
        console.print_message("  " + line.replace("\0", " "))
    console.print_message()
    for op, reason, locations in inspection.unsupported:
        console.print_message(f"unsupported: {op}: {reason}", "red")
        console.print_message(f"  at {locations[0]}" + (f", and {len(locations) - 1} more" if locations[1:] else ""))
    if inspection.format == "onnx":
        console.print_message(f"It uses opset {inspection.opset}.")
    elif not inspection.unsupported:
        console.print_message(f"Every operator converts. The lowest opset is {inspection.opset}.", "green")
    if target and not (inspection.findings or inspection.unsupported):
        console.print_message(f"No known constraint of {target} is violated.", "green")
    show_findings(inspection.findings)
    for op, names in inspection.suggested_outputs.items():
        console.print_message(f"To end the model before {op}: --outputs {shlex.quote(','.join(names))}")
    console.print_message(
        f"--tensors lists the {len(inspection.tensors)} tensors that --inputs and --outputs accept.", "dim"
    )
