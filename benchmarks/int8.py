"""Time files that are already quantized against their float32 baselines, on ONNX Runtime with one thread.

    python benchmarks/int8.py DIRECTORY

Each subdirectory has `baseline.onnx`, the other ONNX files to time, and their input arrays in `feed.npz`.
"""

from __future__ import annotations

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import onnxruntime

MIN_ROUND_COUNT = 5


def measure_seconds(paths: list[Path], feed_path: Path, duration: float) -> list[float]:
    """Return each file's median CPU time. The files take turns, so a change of clock speed affects them alike."""
    options, feed = onnxruntime.SessionOptions(), dict(np.load(feed_path))
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    times = {onnxruntime.InferenceSession(path, options): list[float]() for path in paths}
    deadline, round_count = time.process_time() + duration, 0
    while (round_count := round_count + 1) <= MIN_ROUND_COUNT or time.process_time() < deadline:
        for session, seconds in times.items():
            start = time.process_time()
            session.run(None, feed)
            seconds.append(time.process_time() - start)
    return [statistics.median(seconds[1:]) for seconds in times.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seconds", type=float, default=10, help="the CPU time for each subdirectory")
    args = parser.parse_args()
    for baseline in sorted(args.directory.glob("*/baseline.onnx")):
        paths = [baseline, *sorted(set(baseline.parent.glob("*.onnx")) - {baseline})]
        all_seconds = measure_seconds(paths, baseline.with_name("feed.npz"), args.seconds)
        for path, seconds in zip(paths, all_seconds):
            name = f"{baseline.parent.name}/{path.stem}"
            print(f"{name:32}{seconds * 1e3:9.2f} ms{all_seconds[0] / seconds:7.2f}x", flush=True)


if __name__ == "__main__":
    main()
