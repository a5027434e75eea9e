"""The lines of a snippet that load a file into its target's runtime, and run it on `image`."""

from __future__ import annotations

from typing import NamedTuple


class RuntimeCode(NamedTuple):
    """Templates of Python code. The fields are string literals, and `output_names` is a list of them."""

    modules: tuple[str, ...]
    load_lines: tuple[str, ...]
    run_expression: str  # gives the list of outputs
    metadata_expression: str = "{{entry.key: entry.value for entry in onnx.load({path}).metadata_props}}"
    metadata_modules: tuple[str, ...] = ("onnx",)


_ONNX_RUNTIME = RuntimeCode(
    ("onnxruntime",),
    ("session = onnxruntime.InferenceSession({path})",),
    "session.run(None, {{{input_name}: image}})",
    "session.get_modelmeta().custom_metadata_map",
    (),
)
_RUNTIMES = {
    "onnx": _ONNX_RUNTIME,
    "onnxruntime": _ONNX_RUNTIME,
    "openvino": RuntimeCode(
        ("openvino",),
        ('model = openvino.Core().compile_model({path}, "CPU", {{"INFERENCE_PRECISION_HINT": "f32"}})',),
        "model([image]).to_tuple()",
    ),
    "opencv": RuntimeCode(
        (),
        (
            "network = cv2.dnn.readNetFromONNX({path})  # dynamic shapes need OpenCV 5",
            "network.setInput(cv2.Mat(image, wrap_channels=False))",
        ),
        "network.forward({output_names})",
    ),
    "mnn": RuntimeCode(
        ("MNN", "numpy"),
        (
            "# First convert the file: mnnconvert -f ONNX --modelFile FILE --MNNModel model.mnn",
            'module = MNN.nn.load_module_from_file("model.mnn", [{input_name}], {output_names})',
            "results = module.forward([MNN.expr.const(image, list(image.shape), MNN.expr.NCHW, MNN.expr.uint8)])",
            "results = [MNN.expr.convert(result, MNN.expr.NCHW) for result in results]",
        ),
        "[numpy.array(result.read() if result.size else []).reshape(result.shape) for result in results]",
    ),
}
_OFFLINE_COMMENT = (
    "# The target's toolchain compiles this file for its device. ONNX Runtime gives the reference result."
)


def get_runtime_code(target: str) -> RuntimeCode:
    return _RUNTIMES.get(target) or _ONNX_RUNTIME._replace(load_lines=(_OFFLINE_COMMENT, *_ONNX_RUNTIME.load_lines))
