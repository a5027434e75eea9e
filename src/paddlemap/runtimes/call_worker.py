"""Runs the pickled calls of standard input on the caller's copy of paddlemap: python call_worker.py PACKAGE=FILE..."""

import importlib.util
import os
import pickle
import sys
from importlib.machinery import ModuleSpec


class _PackageFinder:
    """Finds only paddlemap. The caller's other site-packages may be built for another Python version."""

    def __init__(self, packages: dict[str, str]) -> None:
        self.packages = packages

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self.packages[name]) if name in self.packages else None


def run_calls(packages: dict[str, str]) -> None:
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # runtimes print to standard output
    sys.meta_path.insert(0, _PackageFinder(packages))
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO would send usage statistics
    from paddlemap.core.errors import PaddlemapError

    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        response: tuple[object, str | None]
        try:
            response = function(*arguments), None
        except PaddlemapError as error:
            response = None, str(error)
        pickle.dump(response, responses)
        responses.flush()


if __name__ == "__main__":
    run_calls(dict(argument.split("=", 1) for argument in sys.argv[1:]))
