"""paddle2onnx's command line, with the flags of 1.3.1 and 2.1.0. `paddlemap export` does more."""

from __future__ import annotations

import argparse
import ast
import os
import time
from typing import Any

import paddlemap
from paddlemap.tools import console
from paddlemap.tools.commands import arguments
from paddlemap.tools.commands.report import show_summary

EXAMPLES = """\
examples:
  paddlemap --model_dir det --model_filename inference.json --params_filename inference.pdiparams -s det.onnx"""


def _parse_literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def _parse_boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} should be True or False")
    return text.lower() in ("true", "1")


def parse_dictionary(text: str) -> dict[Any, Any]:
    if not isinstance(value := _parse_literal(text), dict):
        raise argparse.ArgumentTypeError(f"{text!r} should be a Python dict")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_boolean_flag(name: str, default: bool, help_text: str) -> None:
        add_argument(
            f"--{name}", type=_parse_boolean, default=default, metavar="BOOL", help=f"{help_text} (default: {default})"
        )

    add_argument = parser.add_argument
    add_argument("--model_dir", "-m", required=True, metavar="DIR", help="the model's directory")
    add_argument("--model_filename", "-mf", metavar="NAME", help="the program in it (default: the only one)")
    add_argument(
        "--params_filename", "-pf", metavar="NAME", help="the weights in it (default: those beside the program)"
    )
    add_argument(
        "--save_file", "-s", type=arguments.parse_output_path, required=True, metavar="OUT", help="the ONNX file"
    )
    add_argument(
        "--opset_version", "-ov", type=int, default=9, metavar="N", help="the lowest opset to use (default: 9)"
    )
    add_boolean_flag("enable_auto_update_opset", True, "use a higher opset if the model needs it")
    add_argument(
        "--deploy_backend",
        "-d",
        default="onnxruntime",
        type=str.lower,
        choices=("onnxruntime", "tensorrt", "rknn", "others"),
    )
    add_boolean_flag("export_fp16_model", False, "float16 inside, float32 inputs and outputs")
    add_argument(
        "--external_filename", default="external_data", metavar="NAME", help="for the weights of a model over 2 GB"
    )
    add_argument(
        "--custom_ops", type=parse_dictionary, metavar="DICT", help="pass operators through: {'paddle_op': 'OnnxOp'}"
    )
    add_argument(
        "--input_shape_dict", type=parse_dictionary, metavar="DICT", help="set input shapes: {'x': [1, 3, -1, -1]}"
    )
    add_argument("--optimize_tool", default="polygraphy", choices=("polygraphy", "onnxoptimizer", "None"),
        help="None fuses nothing; the others both mean paddlemap's optimizer")  # fmt: skip
    add_boolean_flag("enable_verbose", False, "print each stage")
    add_boolean_flag("enable_onnx_checker", True, "the model is checked either way")
    add_boolean_flag("enable_dist_prim_all", False, "True is refused, since Paddle takes no part in the export")
    add_argument("--save_calibration_file", metavar="FILE", help="for quantized models on TensorRT, which are refused")
    add_boolean_flag("enable_paddle_fallback", False, "no effect, as in paddle2onnx")
    add_boolean_flag("enable_dev_version", True, "no effect; older guides pass it")
    add_argument("--version", "-v", action="version", version=f"paddlemap {paddlemap.__version__}")


def run_command(args: argparse.Namespace) -> None:
    from paddlemap.tools.drop_in import translate_options

    start_time = time.perf_counter()
    model = os.path.join(args.model_dir, args.model_filename or "")
    params = os.path.join(args.model_dir, args.params_filename) if args.params_filename else None
    options = translate_options(
        model,
        params,
        opset_version=args.opset_version,
        auto_upgrade_opset=args.enable_auto_update_opset,
        dist_prim_all=args.enable_dist_prim_all,
        enable_optimize=args.optimize_tool != "None",
        custom_op_info=args.custom_ops,
        deploy_backend=args.deploy_backend,
        external_file=args.external_filename,
        export_fp16_model=args.export_fp16_model,
        input_shapes=args.input_shape_dict,
    )
    with console.show_progress(model) as progress:
        report_progress = console.print_message if args.enable_verbose else progress
        summary = paddlemap.export(
            model, args.save_file, input_shape=args.input_shape_dict, progress=report_progress, **options
        )
    show_summary(summary, time.perf_counter() - start_time)
