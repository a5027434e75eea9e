"""Where each family of toolchains expects quantization nodes, and which integers its kernels take."""

from __future__ import annotations

from typing import NamedTuple


class QuantizationFormat(NamedTuple):
    is_symmetric: bool = False  # int8 activations with a zero point of 0, instead of uint8
    # Without VNNI, x86 adds the uint8 * int8 products of two adjacent input channels in 16 bits. They cannot saturate
    # if the two weights are at most 64 each ("halved"), or if their sum is at most 128 ("pair_bounded").
    weight_range: str = "full"
    quantizes_outputs: bool = True  # of convolutions and the operators between them; otherwise only layers' inputs
    has_per_tensor_matmul: bool = False  # one scale for the whole weight of a MatMul or Gemm
    has_conv_transpose: bool = True
    fuses_like_onnxruntime: bool = False  # dynamic MatMul is fast, and HardSwish has no 8-bit kernel


FORMATS = {
    "onnxruntime": QuantizationFormat(
        weight_range="pair_bounded", has_conv_transpose=False, fuses_like_onnxruntime=True
    ),
    "uint8": QuantizationFormat(weight_range="halved"),
    "symmetric": QuantizationFormat(is_symmetric=True),
    # As in the TensorRT Developer Guide, "Q/DQ Layer-Placement Recommendations".
    "layer_inputs": QuantizationFormat(is_symmetric=True, quantizes_outputs=False),
    # CANN 8.5 AMCT guide, "QAT Model Adaptation to CANN Format".
    "ascend": QuantizationFormat(is_symmetric=True, quantizes_outputs=False, has_per_tensor_matmul=True),
}
