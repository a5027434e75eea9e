"""The constraints of each runtime and toolchain, and the passes that legalize a graph for it."""

TARGET_NAMES = (
    "onnx",
    "onnxruntime",
    "openvino",
    "opencv",
    "mnn",
    "ncnn",
    "tensorrt",
    "tensorrt-rtx",
    "rknn",
    "horizon-j6b",
    "ascend",
)
RUNTIME_NAMES = ("openvino", "opencv", "mnn", "ncnn", "tensorrt-rtx")  # the targets that are checked on their toolchain
