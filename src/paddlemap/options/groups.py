"""The options that several functions take. A keyword, its type, its checks and its flag derive from one declaration."""

from __future__ import annotations

from paddlemap.core.targets import RUNTIME_NAMES, TARGET_NAMES
from paddlemap.options.types import (
    Boolean,
    Callback,
    Choice,
    Choices,
    ConfigPath,
    DataSets,
    DetectorSide,
    FilePath,
    FilePaths,
    HtmlPath,
    Integer,
    LowercaseName,
    Name,
    Names,
    Options,
    Plugins,
    PositiveInteger,
    PositiveNumber,
    Ratio,
    Renames,
    Shapes,
    Widths,
)

RUNTIME, EDITS, PASSES, VERIFICATION = "runtime", "edits", "passes", "verification"
SAMPLES, TUNING, PIPELINE = "samples", "tuning", "pipeline"
_READS_CONFIG = ("images", "data", "export", "quantize", "verify")
_RUNS_SAMPLES = ("verify", "tune", "fp16", "quantize", "toolchain")


class PluginOptions(Options):
    plugins: Plugins = Plugins(
        "load mappers, passes and targets; repeatable", "FILE|MODULE", flag="--plugin", is_input=True
    )


class ModelOptions(PluginOptions):
    input_shape: Shapes = Shapes(
        "set an input's dimensions: a number is static, a name or -1 is dynamic; repeatable",
        "NAME=1,3,H,W",
        is_recorded=True,
    )
    progress: Callback = Callback(description="receives the name of each stage")


class PaddleModelOptions(ModelOptions):
    params: FilePath = FilePath("the weight file, if it is not beside the program", "FILE")


class TargetOptions(ModelOptions):
    target: Name = Name(
        f"one of {', '.join(TARGET_NAMES)}, or a plugin's (default: onnx)", "NAME", group=RUNTIME, is_recorded=True
    )


class ImageOptions(Options):
    config: ConfigPath = ConfigPath(
        "the toolkit's YAML file (default: the model's), or ppocr-det, ppocr-rec, ppocr-cls or imagenet",
        "FILE|PRESET",
        group=SAMPLES,
        needs=_READS_CONFIG,
        is_input=True,
    )
    labels: FilePath = FilePath(
        "a character dictionary or class list, one entry a line",
        "FILE",
        group=SAMPLES,
        needs=_READS_CONFIG,
        is_input=True,
    )
    images: FilePath = FilePath(
        "compare the task's results on the images in this directory",
        "DIR",
        group=SAMPLES,
        needs=_RUNS_SAMPLES,
        is_input=True,
    )


class SampleOptions(ImageOptions):
    min_agreement: Ratio = Ratio(
        "the lowest agreement on the samples that passes, from 0 to 1",
        "X",
        group=SAMPLES,
        needs=("images verify", "images fp16", "data fp16", "quantize"),
    )
    data: DataSets = DataSets(
        "an array for each input, to measure or verify on; repeatable",
        "FILE.npz",
        group=SAMPLES,
        needs=_RUNS_SAMPLES,
        excludes=("images verify",),
        is_input=True,
    )


class TimingOptions(SampleOptions):
    threads: PositiveInteger = PositiveInteger(
        "the thread count to time with (default: all cores)", "N", group=TUNING, needs=("tune", "quantize")
    )
    tune_timeout: PositiveNumber = PositiveNumber(
        "stop timing after this long (default: 120)", "SECONDS", group=TUNING, needs=("tune", "quantize")
    )


class VerificationOptions(SampleOptions, PaddleModelOptions):
    tolerance: PositiveNumber = PositiveNumber(
        "the largest relative error (default: 0.001; 0.03 for float16)", "X", group=VERIFICATION, needs=("verify",)
    )
    python: FilePath = FilePath(
        "the Python that has Paddle (default: this one)", "PATH", group=VERIFICATION, needs=("verify",)
    )
    custom_op_library: FilePaths = FilePaths(
        "a shared library with the model's custom operators, for Paddle to load; repeatable",
        "FILE.so",
        group=VERIFICATION,
        needs=("verify",),
        is_input=True,
    )
    runtime: LowercaseName = LowercaseName(
        f"also run on onnxruntime, {', '.join(RUNTIME_NAMES)}, or a plugin's target",
        "NAME",
        group=VERIFICATION,
        needs=("verify",),
    )
    report: HtmlPath = HtmlPath(
        "write a page with both results for the worst images", "FILE.html", group=SAMPLES, needs=("images verify",)
    )


class GraphOptions(TargetOptions):
    opset: Integer = Integer(
        "use exactly this opset, or refuse (default: 17, or the lowest higher one that the model needs)",
        "N",
        group=RUNTIME,
        is_recorded=True,
    )
    inputs: Names = Names(
        "extract the subgraph that starts at these tensors",
        "A,B",
        group=EDITS,
        excludes=("preprocess", "postprocess", "images verify"),
        is_recorded=True,
    )
    outputs: Names = Names(
        "extract the subgraph that ends at these tensors",
        "A,B",
        group=EDITS,
        excludes=("postprocess", "images verify"),
        is_recorded=True,
    )
    rename: Renames = Renames("rename a tensor; repeatable", "OLD=NEW", group=EDITS, is_recorded=True)
    partition: Boolean = Boolean("write the accelerator's and the host's parts, and a manifest", group=RUNTIME)
    data_name: Name = Name(description="the name of the external data file of a model over 2 GB")


class PassOptions(GraphOptions):
    index_dtype: Choice = Choice(
        "for the indices of TopK, ArgMax and ArgMin", "int64|int32|float32", group=RUNTIME, is_recorded=True
    )
    fp16: Boolean = Boolean(
        "store and compute in float16; graph inputs and outputs stay float32", group=RUNTIME, is_recorded=True
    )
    op_info: FilePaths = FilePaths(
        "check custom nodes against this Ascend op-info file; repeatable", "FILE", group=RUNTIME, is_input=True
    )
    tune_from: Choices = Choices("repeat the measured choices that this file records", "FILE.onnx", group=TUNING)
    optimize: Boolean = Boolean("run no optimization pass", group=PASSES, flag="--no-optimize", is_recorded=True)


class PassDebugOptions(Options):
    list_passes: Boolean = Boolean("list the passes that these options select, and convert nothing", group=PASSES)
    disable_pass: Names = Names("skip this pass; repeatable", "NAME", group=PASSES, is_recorded=True)
    time_passes: Boolean = Boolean("report the time that each pass takes", group=PASSES)
    dump_passes: FilePath = FilePath("write the model here after each pass that changes it", "DIR", group=PASSES)


class NmsOptions(Options):
    static_nms: Boolean = Boolean(
        "pad the detections of NMS to keep_top_k rows for each image", group=RUNTIME, is_recorded=True
    )


class LoweringOptions(NmsOptions):
    min_opset: Integer = Integer(description="the lowest opset to use", group=RUNTIME, is_recorded=True)
    preprocess: Boolean = Boolean(
        "take one uint8 RGB image, and preprocess it in the graph", group=EDITS, excludes=("verify !images",)
    )
    postprocess: Boolean = Boolean(
        "return the best classes, the decoded text, the text boxes or the mask",
        group=EDITS,
        excludes=("verify !images",),
    )
    text_output: Boolean = Boolean("also return a recognizer's text as UTF-8", group=EDITS, needs=("postprocess",))


class OcrOptions(Options):
    classifier: FilePath = FilePath("the model that finds lines that are upside down", "MODEL")
    labels: FilePath = FilePath("the recognizer's dictionary, one entry a line", "FILE", is_input=True)
    detector_side: DetectorSide = DetectorSide(
        "shrink the page to at most this long side for the detector (preset: 960)", "PIXELS", group=PIPELINE
    )
    pixel_threshold: Ratio = Ratio("the probability above which a pixel is text (preset: 0.3)", "X", group=PIPELINE)
    box_threshold: Ratio = Ratio("the lowest mean probability of a box (preset: 0.6)", "X", group=PIPELINE)
    unclip_ratio: PositiveNumber = PositiveNumber("how far each box grows (preset: 1.5)", "X", group=PIPELINE)
    text_threshold: Ratio = Ratio("the lowest score of a line that is returned (default: 0.5)", "X", group=PIPELINE)
    width_buckets: Widths = Widths(
        "pad lines to these widths and batch them, for a GPU", "320,640,1280", group=PIPELINE
    )


class CompilerOptions(LoweringOptions, PassDebugOptions, PassOptions, ImageOptions):
    """The options that a plan reads."""


class MeasurementOptions(TimingOptions, ModelOptions):
    """The options that the searches and the check on a runtime read."""
