"""Load an ONNX file into a runtime that is selected by name."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paddlemap.core.errors import InvalidOptionError, PaddlemapError, escape_control_characters, suggest_closest_name
from paddlemap.core.files.paths import PathLike
from paddlemap.core.onnx_format.graph_protos import Tensor
from paddlemap.core.tensors.dtypes import Array
from paddlemap.runtimes.converters import load_mnn, load_ncnn
from paddlemap.runtimes.models import Model, read_signature
from paddlemap.runtimes.onnx_runtime import create_session


class Runtime(NamedTuple):
    name: str
    modules: tuple[str, ...]  # the first is imported
    distributions: tuple[str, ...]
    needs_dependencies: bool = True  # those of the others include usage reporting and PyTorch


RUNTIMES = {
    "onnxruntime": Runtime("ONNX Runtime", ("onnxruntime",), ("onnxruntime",)),
    "openvino": Runtime("OpenVINO", ("openvino",), ("openvino", "packaging"), needs_dependencies=False),
    "opencv": Runtime("OpenCV", ("cv2",), ("opencv-python-headless",)),
    "mnn": Runtime("MNN", ("MNN",), ("MNN",), needs_dependencies=False),
    "ncnn": Runtime("ncnn", ("ncnn", "pnnx"), ("ncnn", "pnnx"), needs_dependencies=False),
    "tensorrt-rtx": Runtime("TensorRT-RTX", ("tensorrt_rtx",), ("tensorrt-rtx-cu13",)),  # it only builds
}


def load_model(path: PathLike, runtime: str = "onnxruntime", *, thread_count: int = 0) -> Model:
    """Return a function from the inputs by name to the outputs in the file's order, computed on the CPU in float32.

    A `thread_count` of 0 uses all cores. The runtime's errors are raised as PaddlemapError.
    """
    path = Path(path)
    module = import_runtime(runtime)
    if runtime not in _LOADERS:
        raise InvalidOptionError(f"{RUNTIMES[runtime].name} needs a GPU to run a model.")
    with translate_errors(runtime, "load", path), _discard_stdout():
        run_model = _LOADERS[runtime](module, path, thread_count)
    return translate_errors(runtime, "run", path)(run_model)


def describe_runtime(runtime: str) -> str:
    """Return the runtime's display name and version."""
    module = import_runtime(runtime)
    version = module.version() if runtime == "mnn" else module.__version__
    return f"{RUNTIMES[runtime].name} {version.partition('-')[0]}"


def import_runtime(runtime: str) -> Any:
    if runtime not in RUNTIMES:
        raise InvalidOptionError(f"There is no runtime {runtime!r}.{suggest_closest_name(runtime, RUNTIMES)}")
    name, modules, distributions, needs_dependencies = RUNTIMES[runtime]
    try:
        with _discard_stdout():  # MNN prints the CPU's features
            return importlib.import_module(modules[0])
    except ImportError as error:
        arguments = " ".join(distributions if needs_dependencies else ("--no-deps", *distributions))
        raise PaddlemapError(
            f"{name} cannot be imported ({error}). Install it with `pip install {arguments}`."
        ) from None


@contextmanager
def translate_errors(runtime: str, action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except PaddlemapError:
        raise
    except Exception as error:  # the runtimes' exceptions have no common subclass of Exception
        message = f"{RUNTIMES[runtime].name} cannot {action} {path.name}: {str(error).strip()}"
        raise PaddlemapError(escape_control_characters(message)) from None


@contextmanager
def _discard_stdout() -> Iterator[None]:
    """Discard what native code prints, which would corrupt the output of --json."""
    import ctypes

    sys.stdout.flush()
    original_descriptor = os.dup(1)
    try:
        with open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), 1)
        yield
    finally:
        ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)
        os.dup2(original_descriptor, 1)
        os.close(original_descriptor)


def _load_onnxruntime(_: Any, path: Path, thread_count: int) -> Model:
    session = create_session(path, thread_count=thread_count)
    return lambda feed: list(session.run(None, feed))


def _load_openvino(openvino: Any, path: Path, thread_count: int) -> Model:
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": thread_count, "ENABLE_CPU_PINNING": False}
    model = openvino.Core().compile_model(str(path), "CPU", config)
    names = {name for port in model.inputs for name in port.get_names()}  # it removes unused inputs
    return lambda feed: list(model({name: feed[name] for name in names & feed.keys()}).to_tuple())


def _load_opencv(cv2: Any, path: Path, thread_count: int) -> Model:
    outputs = read_signature(path)[1]
    cv2.setNumThreads(thread_count or -1)
    network = cv2.dnn.readNetFromONNX(str(path))

    def run_network(feed: dict[str, Array]) -> list[Array]:
        for name, array in feed.items():
            network.setInput(cv2.Mat(np.ascontiguousarray(array), wrap_channels=False), name)
        arrays = network.forward([output.name for output in outputs])
        return [
            _create_empty_output(output) if array is None else np.array(array, output.dtype)
            for output, array in zip(outputs, arrays)
        ]

    return run_network


def _create_empty_output(output: Tensor) -> Array:
    return np.zeros([dim if isinstance(dim, int) and dim >= 0 else 0 for dim in output.shape], output.dtype)


_LOADERS = {
    "onnxruntime": _load_onnxruntime,
    "openvino": _load_openvino,
    "opencv": _load_opencv,
    "mnn": load_mnn,
    "ncnn": load_ncnn,
}
