"""What `quantize` reports."""

from __future__ import annotations

from typing import NamedTuple


class AccuracyReport(NamedTuple):
    """The result of the final test, on samples that neither calibrated nor selected anything."""

    metric: str
    agreement: float  # the plain share of results that equal the float32 model's
    sample_count: int
    weighted_metric: str
    weighted_agreement: float  # what `min_agreement` applies to
    confidence_interval: tuple[float, float]  # 95%, of `weighted_agreement`
    noise_floor: float | None  # the float32 model's weighted agreement under pixel noise; None without an image input
    required_agreement: float  # `min_agreement`, less the allowance for that noise

    def describe(self) -> str:
        low, high = self.confidence_interval
        noise = "" if self.noise_floor is None else f" Float32 under pixel noise: {self.noise_floor:.2%}."
        return (
            f"Agreement on {self.sample_count} test samples: {self.weighted_agreement:.2%} ({self.weighted_metric}), "
            f"95% interval {low:.2%} to {high:.2%}.{noise} Unweighted: {self.agreement:.2%} ({self.metric})."
        )


class QuantizationReport(NamedTuple):
    int8_layer_count: int
    sensitive_layer_count: int  # kept in float32 for accuracy
    slow_layer_count: int  # kept in float32 for speed
    is_dynamic: bool
    metric: str | None = None  # this and the next two repeat `accuracy`
    agreement: float | None = None
    sample_count: int = 0
    speedup: float | None = None  # over the float32 export; None unless the target runs on this CPU
    float_weight_bytes: int = 0
    accuracy: AccuracyReport | None = None  # None with `min_agreement=0` and no samples
    has_generated_samples: bool = False
    int8_work_share: float = 0  # of the multiply-adds of the layers that have weights

    def add_accuracy(self, accuracy: AccuracyReport) -> QuantizationReport:
        metric, agreement, sample_count, *_ = accuracy
        return self._replace(metric=metric, agreement=agreement, sample_count=sample_count, accuracy=accuracy)


class WeightQuantizationReport(NamedTuple):
    """How many matmuls have weights of each type after `weight_bits`."""

    int4_layer_count: int
    int8_layer_count: int
    float_layer_count: int
    accuracy: AccuracyReport | None  # None with `min_agreement=0` and no samples
    has_generated_samples: bool
