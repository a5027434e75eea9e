"""The `paddle2onnx` command."""

import sys

from paddlemap.tools import cli


def main() -> None:
    cli.start(lambda: cli.run_drop_in(sys.argv[1:] or ["--help"], "paddle2onnx"))


if __name__ == "__main__":
    main()
