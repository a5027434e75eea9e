"""ONNX Runtime's CPU provider: optimizations for its kernels."""

from __future__ import annotations

from paddlemap.core.ops.schemas import NEWEST_RUNTIME_OPSET, OLDEST_OPSET
from paddlemap.core.passes.general import affine, layout, upsampling
from paddlemap.core.passes.infrastructure.manager import TuningCandidates
from paddlemap.core.passes.legalization.float_weights import prevent_runtime_weight_quantization
from paddlemap.core.passes.legalization.quantized_weights import avoid_int8_matmul_saturation
from paddlemap.core.passes.legalization.runtime_folding import prevent_runtime_conv_folding
from paddlemap.core.passes.legalization.sigmoid_tails import preserve_sigmoid_tails
from paddlemap.core.targets.onnxruntime import attention, blocked_layout, decoders, softmax, spatial, winograd
from paddlemap.core.targets.target import Target, register_target

register_target(
    Target(
        "onnxruntime",
        int8_format="onnxruntime",
        opsets=range(OLDEST_OPSET, NEWEST_RUNTIME_OPSET + 1),
        optimizations=[
            (
                blocked_layout.fold_gate_offset,
                upsampling.move_pool_before_expanding_conv,
                softmax.decompose_channel_softmax,
                decoders.share_grouped_heads,
                decoders.canonicalize_rms_normalization,
                decoders.fuse_runtime_rotary_embedding,
                attention.fuse_attention,
            ),
            (
                layout.cancel_layout_changes,
                attention.prevent_skip_layer_norm_fusion,
                affine.fold_affine_after_conv,
                upsampling.distribute_conv_over_pyramid_sum,
                upsampling.move_conv_before_nearest_resize,
                upsampling.merge_transposed_convs,
            ),
            TuningCandidates(
                [
                    winograd.apply_winograd,
                    winograd.apply_winograd_to_narrow_conv,
                    spatial.resize_by_matmul,
                    spatial.expand_gate_in_blocked_layout,
                    spatial.move_argmax_axis_last,
                ]
            ),
            (
                blocked_layout.align_channels,
                blocked_layout.convert_affine_to_batch_norm,
                spatial.gather_pixels_channels_last,
            ),
        ],
        legalizations=[
            avoid_int8_matmul_saturation,
            prevent_runtime_conv_folding,
            prevent_runtime_weight_quantization,
            preserve_sigmoid_tails,
        ],
    )
)
