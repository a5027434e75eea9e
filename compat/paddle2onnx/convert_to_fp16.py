"""Convert an ONNX model to float16. Its inputs and outputs stay float32."""

import argparse
import sys

import paddlemap
from paddlemap.tools import cli


def run_command(args: argparse.Namespace) -> None:
    paddlemap.optimize(args.input_model_path, args.output_model_path, fp16=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m paddle2onnx.convert_to_fp16", description=__doc__)
    parser.add_argument("--input_model_path", required=True)
    parser.add_argument("--output_model_path", required=True)
    parser.set_defaults(run=run_command)
    return cli.execute_command(parser, sys.argv[1:])


if __name__ == "__main__":
    cli.start(main)
