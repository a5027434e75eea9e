"""What users run on paddle2onnx's export: `alternatives.py peer_slim|peer_int8|dynamic SOURCE OUTPUT DATA.npz`."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import onnxslim
from onnxruntime import quantization


class _SingleFeed(quantization.CalibrationDataReader):
    def __init__(self, path: str) -> None:
        self.feeds = iter([dict(np.load(path))])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def transform_model(tool: str, source: str, output: str, data_path: str) -> None:
    slim_path = Path(source).with_name("peer_slim.onnx")
    if not slim_path.exists():  # the quantizer also needs its folded batch norms and initializers
        onnxslim.slim(source, str(slim_path))
    # ONNX Runtime's documentation recommends reduce_range without VNNI, where full-range weights saturate.
    settings = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}
    if tool == "dynamic":
        quantization.quantize_dynamic(slim_path, output, **settings)
    elif tool == "peer_int8":
        activation_type = quantization.QuantType.QUInt8
        quantization.quantize_static(
            slim_path, output, _SingleFeed(data_path), activation_type=activation_type, **settings
        )


if __name__ == "__main__":
    transform_model(*sys.argv[1:])
