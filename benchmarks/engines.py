"""Check ONNX files against Paddle's outputs in one runtime, then time them in interleaved rounds."""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from process import truncate_message

from paddlemap.runtimes.onnx_runtime import create_session

Feed = dict[str, np.ndarray]
Model = Callable[[Feed], list[np.ndarray]]
MIN_ROUNDS = 3


def load_in_onnxruntime(path: str, thread_count: int) -> Model:
    # Threads that keep spinning after a run would slow the next model.
    session = create_session(path, thread_count=thread_count, config={"session.force_spinning_stop": "1"})
    names = [port.name for port in session.get_inputs()]
    return lambda feed: session.run(None, {name: feed[name] for name in names})


def load_in_openvino(path: str, thread_count: int) -> Model:
    import openvino as ov

    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": thread_count, "ENABLE_CPU_PINNING": False}
    compiled = ov.Core().compile_model(path, "CPU", config)
    names = {name for port in compiled.inputs for name in port.get_names()}
    return lambda feed: list(compiled({name: feed[name] for name in names & feed.keys()}).to_tuple())


def load_in_paddle(path: str, thread_count: int) -> Model:
    """Paddle Inference with oneDNN. A `.pdmodel` runs on its own executor, where it has more fusions."""
    from paddle import inference

    config = inference.Config(path, str(Path(path).with_suffix(".pdiparams")))
    config.disable_glog_info()
    config.enable_onednn()
    config.set_cpu_math_library_num_threads(thread_count)
    config.enable_new_ir(path.endswith(".json"))
    config.enable_new_executor(path.endswith(".json"))
    predictor = inference.create_predictor(config)

    def run_model(feed: Feed) -> list[np.ndarray]:
        for name in predictor.get_input_names():
            predictor.get_input_handle(name).copy_from_cpu(feed[name])
        predictor.run()
        return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]

    return run_model


def create_timing_feed(case: Any) -> Feed:
    shapes = case.meta["bench_shapes"]
    return {name: tile_to_shape(x, shapes.get(name, x.shape)) for name, x in case.runs()[0].inputs.items()}


def tile_to_shape(array: np.ndarray, shape: list[int]) -> np.ndarray:
    """Repeat or crop along each axis, which keeps token ids and lengths valid."""
    for axis, size in enumerate(shape):
        array = array.take(np.arange(size), axis, mode="wrap")
    return array


def compare_models(
    case_directory: str, models: dict[str, str], engine: str, thread_count: int, seconds: float
) -> dict[str, Any]:
    """Return each model's error or, if `seconds` is positive, its median time at the case's bench_shapes."""
    from cases import Case, difference

    case = Case(Path(case_directory))
    runs, meta = case.runs(), case.meta
    feed = create_timing_feed(case)
    load_model = {"onnxruntime": load_in_onnxruntime, "openvino": load_in_openvino}[engine]
    results: dict[str, Any] = {}
    valid_models: dict[str, Model] = {}
    for name, path in models.items():
        try:
            model = (load_model if path.endswith(".onnx") else load_in_paddle)(path, thread_count)
            checked_runs = [] if name.endswith("int8") else runs  # `quantize` measures its own agreement
            errors = (difference(run.outputs, model(run.inputs), meta) for run in checked_runs)
            error_message = next(filter(None, errors), None)
            if seconds and not error_message:
                model(feed)  # the first run at a shape plans memory and picks kernels
                valid_models[name] = model
        except Exception as error:  # each runtime has exception classes of its own
            error_message = truncate_message(error)
        results[name] = {"error": error_message}
    for name, times in time_interleaved(valid_models, feed, time.perf_counter() + seconds).items():
        low, median, high = statistics.quantiles(times, n=4, method="inclusive")
        results[name].update(ms=median * 1000, spread=(high - low) / median, rounds=len(times))
    return results


def time_interleaved(models: dict[str, Model], feed: Feed, deadline: float) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in models}
    order = list(models)
    while order and (len(times[order[0]]) < MIN_ROUNDS or time.perf_counter() < deadline):
        for name in order:
            start = time.perf_counter()
            models[name](feed)
            times[name].append(time.perf_counter() - start)
        order.append(order.pop(0))
    return times


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    print(json.dumps(compare_models(**json.loads(sys.argv[2]))))
