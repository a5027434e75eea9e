"""Time the decoding steps of exported language models on ONNX Runtime with one thread.

python benchmarks/decoding.py BASELINE.onnx OTHER.onnx ... [--contexts 32 512 2048]

The files have the inputs of examples/decoder.py. Each step adds one token to caches of the given length. The files take
turns, and the result is the median CPU time of a step.
"""

from __future__ import annotations

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime


def create_session(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def create_feed(session: Any, past_length: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    return {
        "input_ids": np.array([[1]]),
        "attention_mask": np.ones((1, past_length + 1), np.int64),
        "position_ids": np.array([[past_length]]),
        **{
            cache.name: random.standard_normal((1, cache.shape[1], past_length, cache.shape[3]), np.float32)
            for cache in session.get_inputs()[3:]
        },
    }


def measure_seconds(session: Any, feed: dict[str, Any]) -> float:
    start_time = time.process_time()
    session.run(None, feed)
    return time.process_time() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--contexts", nargs="+", type=int, default=[32, 512, 2048])
    parser.add_argument("--steps", type=int, default=16)
    args = parser.parse_args()
    sessions = [create_session(path) for path in args.paths]
    for past_length in args.contexts:
        feed = create_feed(sessions[0], past_length)
        rounds = [[measure_seconds(session, feed) for session in sessions] for _ in range(args.steps + 1)]
        medians = [statistics.median(times) for times in zip(*rounds[1:])]
        for path, seconds in zip(args.paths, medians):
            print(f"{past_length:5} cached  {path.name:24} {1000 * seconds:7.1f} ms  {medians[0] / seconds:5.2f}x")


if __name__ == "__main__":
    main()
