"""Load an ONNX file into a runtime that is selected by name."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from paddlemap.core.errors import InvalidOptionError, PaddlemapError, escape_control_characters, suggest_closest_name
from paddlemap.core.files.paths import PathLike
from paddlemap.core.files.temporary import create_temporary_directory
from paddlemap.core.onnx_format.graph_protos import Tensor, describe_tensors, get_graph_inputs
from paddlemap.core.readers.onnx.model_file import OnnxFile
from paddlemap.core.tensors.dtypes import Array
from paddlemap.runtimes.onnx_runtime import create_session

type Model = Callable[[dict[str, Array]], list[Array]]

# For each runtime: its display name, its module and its distribution.
RUNTIMES = {
    "onnxruntime": ("ONNX Runtime", "onnxruntime", "onnxruntime"),
    "openvino": ("OpenVINO", "openvino", "openvino"),
    "opencv": ("OpenCV", "cv2", "opencv-python-headless"),
    "mnn": ("MNN", "MNN", "MNN"),
}


def load_model(path: PathLike, runtime: str = "onnxruntime", *, thread_count: int = 0) -> Model:
    """Return a function from the inputs by name to the outputs in the file's order, computed on the CPU in float32.

    A `thread_count` of 0 uses all cores. The runtime's errors are raised as PaddlemapError.
    """
    path = Path(path)
    module = _import_runtime(runtime)
    with _translate_errors(runtime, "load", path):
        run_model = _LOADERS[runtime](module, path, thread_count)

    def run_checked(feed: dict[str, Array]) -> list[Array]:
        with _translate_errors(runtime, "run", path):
            return run_model(feed)

    return run_checked


def describe_runtime(runtime: str) -> str:
    """Return the runtime's display name and version."""
    module = _import_runtime(runtime)
    version = module.version() if runtime == "mnn" else module.__version__
    return f"{RUNTIMES[runtime][0]} {version.partition('-')[0]}"


def _import_runtime(runtime: str) -> Any:
    if runtime not in RUNTIMES:
        raise InvalidOptionError(f"There is no runtime {runtime!r}.{suggest_closest_name(runtime, RUNTIMES)}")
    display_name, module_name, distribution = RUNTIMES[runtime]
    try:
        with _discard_stdout():  # MNN prints the CPU's features
            return importlib.import_module(module_name)
    except ImportError as error:
        raise PaddlemapError(
            f"{display_name} cannot be imported ({error}). Install it with `pip install {distribution}`."
        ) from None


@contextmanager
def _translate_errors(runtime: str, action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except PaddlemapError:
        raise
    except Exception as error:  # the runtimes' exceptions have no common subclass of Exception
        message = f"{RUNTIMES[runtime][0]} cannot {action} {path.name}: {str(error).strip()}"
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


def read_signature(path: Path) -> tuple[list[Tensor], list[Tensor]]:
    """Return the graph inputs and the graph outputs of an ONNX file."""
    graph = OnnxFile(path).model.graph
    return describe_tensors(get_graph_inputs(graph)), describe_tensors(graph.output)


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


def _load_mnn(mnn: Any, path: Path, thread_count: int) -> Model:
    inputs, outputs = read_signature(path)
    with create_temporary_directory() as directory, _discard_stdout():
        converted_path = directory / "model.mnn"
        # The converter's extension module: the `mnnconvert` command around it sends usage statistics.
        converter = importlib.import_module("_tools")
        converter.mnnconvert(["mnnconvert", "-f", "ONNX", "--modelFile", str(path), "--MNNModel", str(converted_path)])
        if not converted_path.exists():
            raise RuntimeError("its converter rejects the graph. `paddlemap inspect` lists the operators.")
        module = mnn.nn.load_module_from_file(
            str(converted_path),
            [tensor.name for tensor in inputs],
            [tensor.name for tensor in outputs],
            thread_num=thread_count or os.cpu_count(),
        )
    expr = mnn.expr

    def create_variable(array: Array) -> Any:
        """MNN has no int64 or bool tensors, and takes int32 for them."""
        dtype, mnn_dtype = (np.float32, expr.float) if array.dtype.kind == "f" else (np.int32, expr.int)
        if array.dtype == np.uint8:
            return expr.const(np.ascontiguousarray(array), list(array.shape), expr.NCHW, expr.uint8)
        return expr.const(np.ascontiguousarray(array, dtype), list(array.shape), expr.NCHW, mnn_dtype)

    def run_module(feed: dict[str, Array]) -> list[Array]:
        variables = module.forward([create_variable(feed[tensor.name]) for tensor in inputs])
        if len(variables) != len(outputs):
            raise RuntimeError(f"it returned {len(variables)} of {len(outputs)} outputs")
        variables = [expr.convert(variable, expr.NCHW) for variable in variables]
        return [
            np.array(variable.read() if variable.size else [], output.dtype).reshape(variable.shape)
            for output, variable in zip(outputs, variables)
        ]

    return run_module


def _create_empty_output(output: Tensor) -> Array:
    return np.zeros([dim if isinstance(dim, int) and dim >= 0 else 0 for dim in output.shape], output.dtype)


_LOADERS = {"onnxruntime": _load_onnxruntime, "openvino": _load_openvino, "opencv": _load_opencv, "mnn": _load_mnn}
