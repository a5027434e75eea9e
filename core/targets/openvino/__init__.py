"""OpenVINO. Measured with release 2026.5 on its CPU plugin; its GPU and NPU plugins were not run."""

from __future__ import annotations

from functools import partial

from paddlemap.core.ops.schemas import NEWEST_OPSET
from paddlemap.core.passes.general import upsampling
from paddlemap.core.passes.infrastructure.manager import TuningCandidates
from paddlemap.core.passes.legalization.borders import (
    pad_before_average_pool,
    remove_ceil_mode,
    replace_automatic_padding,
)
from paddlemap.core.passes.legalization.default_attributes import write_default_attributes
from paddlemap.core.passes.legalization.kernel_faults import (
    compare_with_finite_extreme,
    flatten_batched_weight,
    isolate_shape_preserving_transpose,
)
from paddlemap.core.passes.legalization.matmuls import reshape_matmul_operands
from paddlemap.core.passes.legalization.quantized_activations import (
    isolate_channel_scales,
    isolate_conv_bias,
    prevent_int8_extremum,
    prevent_int8_propagation,
)
from paddlemap.core.passes.legalization.quantized_weights import avoid_int8_matmul_saturation
from paddlemap.core.passes.legalization.sequence_lengths import has_sequence_lengths, mask_padded_steps
from paddlemap.core.passes.legalization.sequences import pack_sequences
from paddlemap.core.passes.legalization.sorting import stabilize_top_k
from paddlemap.core.targets.capabilities import list_measured_constraints
from paddlemap.core.targets.conditions import (
    OPTIONAL_OPS,
    SEQUENCE_OPS,
    TEXT_OPS,
    has_branches_of_different_rank,
)
from paddlemap.core.targets.narrow_dtypes import list_32_bit_constraints
from paddlemap.core.targets.openvino.kernels import (
    decompose_prelu_after_matmul,
    flatten_transpose_before_3d_conv,
    raise_iou_threshold,
    remove_unit_gather,
    replace_greater_with_less,
    replace_multi_axis_tile,
    widen_narrow_3d_conv,
)
from paddlemap.core.targets.openvino.loop_shapes import make_loop_carried_shapes_dynamic
from paddlemap.core.targets.openvino.rounding import refine_size_ratios, restore_integer_quotients
from paddlemap.core.targets.openvino.shape_hints import make_expand_rank_static, make_roi_width_static
from paddlemap.core.targets.target import (
    CUSTOM,
    EXTRACT_SUBGRAPH,
    NOTE,
    REJECTED,
    Target,
    TargetConstraint,
    register_target,
)
from paddlemap.core.tensors import dtypes

register_target(
    Target(
        "openvino",
        int8_format="uint8",
        runtime="openvino",
        opsets=range(7, min(25, NEWEST_OPSET) + 1),
        avoid=frozenset({"LSTM.P"}),  # it ignores the peepholes
        optimizations=[
            TuningCandidates([upsampling.move_pool_before_expanding_conv]),
            TuningCandidates(
                [
                    upsampling.distribute_conv_over_pyramid_sum,
                    upsampling.move_conv_before_nearest_resize,
                    upsampling.merge_transposed_convs,
                ]
            ),
        ],
        legalizations=[
            avoid_int8_matmul_saturation,
            mask_padded_steps,
            pack_sequences,
            (
                replace_automatic_padding,
                pad_before_average_pool,
                replace_multi_axis_tile,
                remove_unit_gather,
                remove_ceil_mode,
                reshape_matmul_operands,
                stabilize_top_k,
                raise_iou_threshold,
                compare_with_finite_extreme,
                decompose_prelu_after_matmul,
            ),
            widen_narrow_3d_conv,
            (prevent_int8_propagation, prevent_int8_extremum),
            isolate_channel_scales,
            isolate_conv_bias,
            flatten_batched_weight,
            flatten_transpose_before_3d_conv,
            isolate_shape_preserving_transpose,
            make_loop_carried_shapes_dynamic,
            make_expand_rank_static,
            make_roi_width_static,
            restore_integer_quotients,
            refine_size_ratios,
            replace_greater_with_less,
        ],
        final_passes=[write_default_attributes],
        constraints=[
            TargetConstraint(
                REJECTED,
                f"Bernoulli BitCast CumProd Det MelWeightMatrix {OPTIONAL_OPS} {TEXT_OPS}",
                "OpenVINO has no conversion rule for it",
            ),
            TargetConstraint(
                REJECTED,
                SEQUENCE_OPS,
                "OpenVINO converts sequences only in some patterns",
                EXTRACT_SUBGRAPH,
                is_verified=False,
            ),
            TargetConstraint(
                REJECTED, "GRU LSTM RNN", "OpenVINO ignores the lengths of sequences", applies=has_sequence_lengths
            ),
            TargetConstraint(
                REJECTED,
                "If",
                "OpenVINO needs branches of equal rank",
                "Make the squeezed axes static with --input-shape.",
                has_branches_of_different_rank,
            ),
            *list_measured_constraints("openvino", "OpenVINO", rejects_unmeasured=False),
            TargetConstraint(
                NOTE,
                "Cast",
                "OpenVINO's CPU plugin may leave out a rounding to float16",
                "Check that the model does not rely on it.",
                lambda node: node.get_input(0).dtype == dtypes.FLOAT16 and node.get_input(0).get_producer("Cast"),
            ),
            TargetConstraint(
                NOTE, CUSTOM, "it is not a standard operator", "Load an OpenVINO extension that implements it."
            ),
        ],
        graph_constraints=partial(list_32_bit_constraints, "OpenVINO's CPU plugin"),
    )
)
