"""Every option, declared once. The keyword, its type, its validation and the command-line flag derive from this."""

from __future__ import annotations

from paddlemap.api.option_types import (
    Boolean,
    Callback,
    Choice,
    Choices,
    DataSets,
    FilePath,
    FilePaths,
    InputSpecs,
    Integer,
    Name,
    Names,
    Options,
    Plugins,
    PositiveInteger,
    PositiveNumber,
    Ratio,
    Renames,
    Shapes,
)
from paddlemap.core.errors import InvalidOptionError
from paddlemap.core.targets import TARGET_NAMES

_RUNTIME, _EDITS, _PASSES, _VERIFICATION = "runtime", "edits", "passes", "verification"
_SAMPLES, _TUNING = "samples", "tuning"


class PluginOptions(Options):
    plugins: Plugins = Plugins("load mappers, passes and targets; repeatable", "FILE|MODULE", flag="--plugin")


class ModelOptions(PluginOptions):
    input_shape: Shapes = Shapes(
        "set an input's dimensions: a number is static, a name or -1 is dynamic; repeatable", "NAME=1,3,H,W"
    )
    progress: Callback = Callback()


class PaddleModelOptions(ModelOptions):
    params: FilePath = FilePath("the weight file, if it is not beside the program", "FILE")


class TargetOptions(ModelOptions):
    target: Name = Name(f"one of {', '.join(TARGET_NAMES)}, or a plugin's (default: onnx)", "NAME", group=_RUNTIME)


class ConfigOptions(Options):
    config: FilePath = FilePath(
        "the toolkit's YAML file (default: the model's), or ppocr-det, ppocr-rec, ppocr-cls or imagenet",
        "FILE|PRESET",
        group=_SAMPLES,
    )
    labels: FilePath = FilePath("a character dictionary or class list, one entry a line", "FILE", group=_SAMPLES)


class ImageOptions(ConfigOptions):
    images: FilePath = FilePath("compare the task's results on the images in this directory", "DIR", group=_SAMPLES)
    min_agreement: Ratio = Ratio("the lowest agreement on the samples that passes, from 0 to 1", "X", group=_SAMPLES)


class InspectOptions(TargetOptions, PaddleModelOptions):
    """The keywords of `inspect`."""


class SampleOptions(ImageOptions):
    data: DataSets = DataSets(
        "an array for each input, to measure or verify on; repeatable", "FILE.npz", group=_SAMPLES
    )


class TimingOptions(SampleOptions):
    threads: PositiveInteger = PositiveInteger("the thread count to time with (default: all cores)", "N", group=_TUNING)
    tune_timeout: PositiveNumber = PositiveNumber(
        "stop timing after this long (default: 120)", "SECONDS", group=_TUNING
    )


class GraphOptions(TargetOptions):
    opset: Integer = Integer("use exactly this opset, or refuse", "N", group=_RUNTIME)
    inputs: Names = Names("extract the subgraph that starts at these tensors", "A,B", group=_EDITS)
    outputs: Names = Names("extract the subgraph that ends at these tensors", "A,B", group=_EDITS)
    rename: Renames = Renames("rename a tensor; repeatable", "OLD=NEW", group=_EDITS)
    data_name: Name = Name()


class QuantizeOptions(TimingOptions, GraphOptions, PaddleModelOptions):
    """The keywords of `quantize`."""

    dynamic: Boolean = Boolean("quantize only MatMul, with scales computed at run time (the default without samples)")


class OptimizeOptions(TimingOptions, GraphOptions):
    """The keywords of `optimize`, which `export` takes too."""

    index_dtype: Choice = Choice("for the indices of TopK, ArgMax and ArgMin", "int64|int32|float32", group=_RUNTIME)
    fp16: Boolean = Boolean("store and compute in float16; graph inputs and outputs stay float32", group=_RUNTIME)
    partition: Boolean = Boolean("write the accelerator's and the host's parts, and a manifest", group=_RUNTIME)
    op_info: FilePaths = FilePaths(
        "check custom nodes against this Ascend op-info file; repeatable", "FILE", group=_RUNTIME
    )

    tune: Boolean = Boolean("time the candidate rewrites on this machine, and keep those that win", group=_TUNING)
    tune_from: Choices = Choices("repeat the measured choices that this file records", "FILE.onnx", group=_TUNING)

    optimize: Boolean = Boolean("run no optimization pass", group=_PASSES, flag="--no-optimize")
    list_passes: Boolean = Boolean("list the passes that these options select, and convert nothing", group=_PASSES)
    disable_pass: Names = Names("skip this pass; repeatable", "NAME", group=_PASSES)
    time_passes: Boolean = Boolean("report the time that each pass takes", group=_PASSES)
    dump_passes: FilePath = FilePath("write the model here after each pass that changes it", "DIR", group=_PASSES)

    def check_measurement_options(self, verifies: bool = False) -> None:
        """Refuse an option that nothing would use."""
        if (self.data or self.images) and not (verifies or self.tune or self.fp16):
            raise InvalidOptionError("`data` and `images` need verify=True (--verify), `tune` or `fp16`.")
        if self.min_agreement is not None and not (self.images or (self.data and self.fp16)):
            raise InvalidOptionError("`min_agreement` needs `images`, or `data` with `fp16`.")
        if (self.threads or self.tune_timeout) and not self.tune:
            raise InvalidOptionError("`threads` and `tune_timeout` need tune=True (--tune).")
        if self.tune and (self.tune_from is not None or not self.optimize):
            raise InvalidOptionError("`tune` excludes `tune_from` and optimize=False (--no-optimize).")


class VerifyOptions(SampleOptions, PaddleModelOptions):
    """The keywords of `verify`, which `export` takes too."""

    tolerance: PositiveNumber = PositiveNumber(
        "the largest relative error (default: 0.001; 0.03 for float16)", "X", group=_VERIFICATION
    )
    python: FilePath = FilePath("the Python that has Paddle (default: this one)", "PATH", group=_VERIFICATION)
    runtime: Choice = Choice("the runtime for --images", "onnxruntime|openvino|opencv|mnn", group=_SAMPLES)
    report: FilePath = FilePath("write a page with both results for the worst images", "FILE.html", group=_SAMPLES)


class ExportOptions(VerifyOptions, OptimizeOptions):
    """The keywords of `export`."""

    static_nms: Boolean = Boolean("pad the detections of NMS to keep_top_k rows for each image", group=_RUNTIME)
    min_opset: Integer = Integer()
    input_spec: InputSpecs = InputSpecs()
    preprocess: Boolean = Boolean("take one uint8 RGB image, and preprocess it in the graph", group=_EDITS)
    postprocess: Boolean = Boolean("return the best classes, the decoded text or the mask", group=_EDITS)
    verify: Boolean = Boolean("compare with Paddle first, and write only if they agree", group=_VERIFICATION)
