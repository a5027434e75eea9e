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
