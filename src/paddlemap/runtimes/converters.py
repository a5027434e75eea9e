"""Load an ONNX file into MNN or ncnn, which first convert it to formats of their own."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from paddlemap.core.files.temporary import create_temporary_directory
from paddlemap.core.tensors.dtypes import Array
from paddlemap.runtimes.models import Feed, Model, read_signature

# The converter's extension module: the `mnnconvert` command around it sends usage statistics.
_MNN_CONVERTER = "import sys, _tools; _tools.mnnconvert(['mnnconvert', *sys.argv[1:]])"
_LOG_TAIL_LENGTH = 300


def _run_converter(command: list[str], output_path: Path) -> None:
    """Run in the output's directory, since converters write temporary files of fixed names into the working one."""
    process = subprocess.run(
        command, cwd=output_path.parent, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if not output_path.exists():
        log = " ".join(process.stdout.decode(errors="replace").split())[-_LOG_TAIL_LENGTH:]
        raise RuntimeError(f"its converter {'crashed' if process.returncode < 0 else 'wrote no file'}: {log}")


def load_mnn(mnn: Any, path: Path, thread_count: int) -> Model:
    inputs, outputs = read_signature(path)
    with create_temporary_directory() as directory:
        converted_path = directory / "model.mnn"
        arguments = ["-f", "ONNX", "--modelFile", os.path.abspath(path), "--MNNModel", str(converted_path)]
        _run_converter([sys.executable, "-P", "-c", _MNN_CONVERTER, *arguments], converted_path)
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

    def run_module(feed: Feed) -> list[Array]:
        variables = module.forward([create_variable(feed[tensor.name]) for tensor in inputs])
        if len(variables) != len(outputs):
            raise RuntimeError(f"it returned {len(variables)} of {len(outputs)} outputs")
        variables = [expr.convert(variable, expr.NCHW) for variable in variables]
        return [
            np.array(variable.read() if variable.size else [], output.dtype).reshape(variable.shape)
            for output, variable in zip(outputs, variables)
        ]

    return run_module


def load_ncnn(ncnn: Any, path: Path, thread_count: int) -> Model:
    """ncnn has no batch axis and returns float32, so samples run one by one, and outputs get their declared types."""
    inputs, outputs = read_signature(path)
    network, spec = ncnn.Net(), importlib.util.find_spec("pnnx")  # importing pnnx would need PyTorch
    if spec is None or spec.origin is None:
        raise RuntimeError("its converter pnnx is not installed")
    options = network.opt
    options.num_threads = thread_count or os.cpu_count()
    options.use_fp16_packed = options.use_fp16_storage = options.use_fp16_arithmetic = options.use_bf16_storage = False
    with create_temporary_directory() as directory:
        # pnnx writes its files beside its input.
        (directory / "model.onnx").write_bytes(path.read_bytes())
        converter = str(Path(spec.origin).with_name("pnnx"))
        _run_converter([converter, "model.onnx", "fp16=0"], directory / "model.ncnn.param")
        if network.load_param(str(directory / "model.ncnn.param")) or network.load_model(
            str(directory / "model.ncnn.bin")
        ):
            raise RuntimeError("it rejects the file that pnnx wrote")

    def run_sample(arrays: tuple[Array, ...]) -> list[Array]:
        extractor = network.create_extractor()
        for index, array in enumerate(arrays):
            array = np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else np.int32)
            extractor.input(f"in{index}", ncnn.Mat(array).clone())
        results = [extractor.extract(f"out{index}") for index in range(len(outputs))]
        if status := next((status for status, _ in results if status), 0):
            raise RuntimeError(f"extract returned {status}")
        return [np.array(matrix) for _, matrix in results]

    def run_network(feed: Feed) -> list[Array]:
        arrays = tuple(feed[tensor.name] for tensor in inputs)
        is_batched = all(array.ndim > 1 and len(array) == len(arrays[0]) for array in arrays)
        samples = map(run_sample, zip(*arrays) if is_batched else [arrays])
        return [
            np.stack(parts).reshape([dim if isinstance(dim, int) else -1 for dim in output.shape]).astype(output.dtype)
            for output, parts in zip(outputs, zip(*samples))
        ]

    return run_network
