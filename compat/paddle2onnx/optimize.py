"""Set static input shapes in an ONNX model, and simplify it."""

import argparse
import sys

import paddlemap
from paddlemap.tools import cli
from paddlemap.tools.commands.drop_in import parse_dictionary


def run_command(args: argparse.Namespace) -> None:
    paddlemap.optimize(args.input_model, args.output_model, input_shape=args.input_shape_dict)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m paddle2onnx.optimize", description=__doc__)
    parser.add_argument("--input_model", required=True)
    parser.add_argument("--output_model", required=True)
    parser.add_argument("--input_shape_dict", type=parse_dictionary, help="such as \"{'x': [1, 3, 48, 320]}\"")
    parser.set_defaults(run=run_command)
    return cli.execute_command(parser, sys.argv[1:])


if __name__ == "__main__":
    cli.start(main)
