"""Build an ONNX file with RKNN-Toolkit2, run it on the simulator, and list the CPU fallbacks.

    paddlemap export ch_PP-OCRv4_det_infer -o det.onnx --target rknn --input-shape x=1,3,640,640
    path/to/rknn/python scripts/check_rknn.py det.onnx [--data inputs.npz]

Run it with the Python of an environment that has rknn-toolkit2; it does not need paddlemap. The results are compared
with ONNX Runtime's. The toolkit's license covers only work aimed at Rockchip's products.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime

_PLACEMENT = re.compile(r"\] \d+ +(\w+) +\w+ +(NPU|CPU|GPU) ")
_RESULT = "result: "


def run_simulator(model: Path, data: Path | None, platform: str) -> None:
    from rknn.api import RKNN

    session = onnxruntime.InferenceSession(str(model), providers=["CPUExecutionProvider"])
    ports, generator = session.get_inputs(), np.random.default_rng(0)
    arrays = np.load(data) if data else {p.name: generator.uniform(-1, 1, p.shape).astype("float32") for p in ports}
    feed = {port.name: arrays[port.name] for port in ports}
    rknn = RKNN(verbose=True)
    rknn.config(target_platform=platform)
    if rknn.load_onnx(model=str(model)) or rknn.build(do_quantization=False) or rknn.init_runtime():
        sys.exit(1)
    results = rknn.inference(inputs=list(feed.values()), data_format=["nchw"] * len(feed))
    for port, actual, expected in zip(session.get_outputs(), results, session.run(None, feed)):
        error = np.abs(actual.reshape(expected.shape).astype("float64") - expected)
        print(f"\n{_RESULT}{port.name} differs by {error.max():.2g} at most, and {error.mean():.2g} on average")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--data", type=Path, help="the inputs by name; without it, float32 noise")
    parser.add_argument("--platform", default="rk3588")
    parser.add_argument("--raw", action="store_true", help="show the toolkit's own log")
    args = parser.parse_args()
    if args.raw:
        run_simulator(args.model, args.data, args.platform)
        return 0
    # The toolkit logs from native code, and leaves files in the working directory.
    command = [sys.executable, Path(__file__).resolve(), args.model.resolve(), "--raw", "--platform", args.platform]
    command += ["--data", args.data.resolve()] if args.data else []
    with tempfile.TemporaryDirectory() as temporary_directory:
        completed = subprocess.run(
            command, cwd=temporary_directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
        )
    log = completed.stdout.decode(errors="replace")
    if completed.returncode:
        print(log[-2000:])
        return 1
    placement_counts = Counter(
        pair for pair in _PLACEMENT.findall(log) if pair[0] not in ("InputOperator", "OutputOperator")
    )
    for unit in ("NPU", "CPU"):
        print(
            f"{unit}:",
            ", ".join(f"{count} {op}" for (op, device), count in placement_counts.most_common() if device == unit)
            or "none",
        )
    lines = [line for line in log.splitlines() if line.startswith(_RESULT) or "No lowering found" in line]
    print("\n".join(lines))
    return int("No lowering found" in log)


if __name__ == "__main__":
    sys.exit(main())
