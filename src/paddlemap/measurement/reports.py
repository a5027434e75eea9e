"""What `quantize` reports."""

from __future__ import annotations

from typing import NamedTuple


class QuantizationReport(NamedTuple):
    int8_layer_count: int
    sensitive_layer_count: int  # kept in float32 for accuracy
    slow_layer_count: int  # kept in float32 for speed
    is_dynamic: bool
    metric: str | None  # None without samples
    agreement: float | None  # with the float32 model, on samples that calibration did not see
    sample_count: int
    speedup: float | None  # over the float32 export; None unless the target runs on this CPU
    float_weight_bytes: int
