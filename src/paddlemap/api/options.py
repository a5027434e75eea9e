"""The keywords of each public function: groups of options, and those that only this function has."""

from __future__ import annotations

from paddlemap.options.groups import (
    RUNTIME,
    TUNING,
    VERIFICATION,
    GraphOptions,
    LoweringOptions,
    MeasurementOptions,
    NmsOptions,
    OcrOptions,
    PaddleModelOptions,
    PassDebugOptions,
    PassOptions,
    PluginOptions,
    SampleOptions,
    TargetOptions,
    VerificationOptions,
)
from paddlemap.options.types import BitWidth, Boolean, Callback, FilePath, HtmlPath, InputSpecs, Ratio


class InspectOptions(TargetOptions, PaddleModelOptions):
    """The keywords of `inspect`."""


class VerifyOptions(VerificationOptions):
    """The keywords of `verify`."""

    implied_names = ("verify",)
    recognizer: FilePath = FilePath(
        "for a file of export-ocr: its recognizer; MODEL is its detector",
        "MODEL",
        excludes=("config", "labels", "data", "tolerance", "input_shape"),
    )
    classifier: FilePath = FilePath("for a file of export-ocr: its classifier", "MODEL", needs=("recognizer",))


class MeasureTargetOptions(SampleOptions, TargetOptions):
    """The flags of `measure-target`."""

    implied_names = ("toolchain",)


class ConversionOptions(PassDebugOptions, MeasurementOptions, GraphOptions):
    """The keywords that `export`, `optimize` and `quantize` share."""

    check: Boolean = Boolean("do not run the file on its runtime before writing it", group=RUNTIME, flag="--no-check")


class QuantizeOptions(NmsOptions, ConversionOptions, PaddleModelOptions):
    """The keywords of `quantize`."""

    implied_names = ("quantize",)
    dynamic: Boolean = Boolean("quantize only MatMul, with scales computed at run time (the default without samples)")
    weight_bits: BitWidth = BitWidth(
        "quantize only the weights of MatMul, in blocks, as for a language model", "4|8", excludes=("dynamic",)
    )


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
    input_spec: InputSpecs = InputSpecs(description="the inputs of a live Layer")
    verify: Boolean = Boolean("compare with Paddle first, and write only if they agree", group=VERIFICATION)


class ExportOcrOptions(OcrOptions, PluginOptions):
    """The keywords of `export_ocr`."""

    progress: Callback = Callback(description="receives the name of each stage")
    verify: Boolean = Boolean(
        "compare with Paddle and OpenCV first, and write only if they agree", group=VERIFICATION, needs=("images",)
    )
    quantize: Boolean = Boolean(
        "convert the detector and the recognizer to int8, as far as the text stays the same", needs=("images",)
    )
    images: FilePath = FilePath(
        "the pages to verify or calibrate on", "DIR", group=VERIFICATION, needs=("verify", "quantize"), is_input=True
    )
    min_agreement: Ratio = Ratio(
        "the lowest share of equal characters that passes (default: 0.95 for --verify, 0.99 for --quantize)",
        "X",
        group=VERIFICATION,
        needs=("verify", "quantize"),
    )
    report: HtmlPath = HtmlPath(
        "write a page with both results for the worst images", "FILE.html", group=VERIFICATION, needs=("verify",)
    )
    python: FilePath = FilePath(
        "the Python that has Paddle (default: this one)", "PATH", group=VERIFICATION, needs=("verify",)
    )
