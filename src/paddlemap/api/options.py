"""The keywords of each public function: groups of options, and those that only this function has."""

from __future__ import annotations

from paddlemap.options.groups import (
    TUNING,
    VERIFICATION,
    GraphOptions,
    LoweringOptions,
    MeasurementOptions,
    NmsOptions,
    PaddleModelOptions,
    PassDebugOptions,
    PassOptions,
    TargetOptions,
    VerificationOptions,
)
from paddlemap.options.types import Boolean, InputSpecs


class InspectOptions(TargetOptions, PaddleModelOptions):
    """The keywords of `inspect`."""


class VerifyOptions(VerificationOptions):
    """The keywords of `verify`."""

    implied_names = ("verify",)


class ConversionOptions(PassDebugOptions, MeasurementOptions, GraphOptions):
    """The keywords that `export`, `optimize` and `quantize` share."""


class QuantizeOptions(NmsOptions, ConversionOptions, PaddleModelOptions):
    """The keywords of `quantize`."""

    implied_names = ("quantize",)
    dynamic: Boolean = Boolean("quantize only MatMul, with scales computed at run time (the default without samples)")


class OptimizeOptions(ConversionOptions, PassOptions):
    """The keywords of `optimize`, which `export` takes too."""

    tune: Boolean = Boolean(
        "time the candidate rewrites on this machine, and keep those that win",
        group=TUNING,
        excludes=("tune_from", "optimize"),
    )


class ExportOptions(LoweringOptions, VerificationOptions, OptimizeOptions):
    """The keywords of `export`."""

    implied_names = ("export",)
    input_spec: InputSpecs = InputSpecs()
    verify: Boolean = Boolean("compare with Paddle first, and write only if they agree", group=VERIFICATION)
