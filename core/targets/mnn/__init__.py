"""Alibaba's MNN. Measured with release 3.6: its converter, and its CPU backend at the default precision."""

from __future__ import annotations

from functools import partial

from paddlemap.core.passes.legalization import exponentials, kernel_faults, matmuls
from paddlemap.core.passes.legalization.borders import (
    pad_before_average_pool,
    remove_ceil_mode,
    replace_automatic_padding,
)
from paddlemap.core.passes.legalization.empty_tensors import extend_empty_selections
from paddlemap.core.passes.legalization.loops import carry_scan_outputs
from paddlemap.core.passes.legalization.sequence_lengths import mask_padded_steps
from paddlemap.core.passes.legalization.sequences import pack_sequences
from paddlemap.core.passes.legalization.sorting import stabilize_top_k
from paddlemap.core.passes.legalization.substitutions import decompose_unsupported_operators
from paddlemap.core.targets import conditions
from paddlemap.core.targets.capabilities import list_measured_constraints
from paddlemap.core.targets.conditions import is_non_constant
from paddlemap.core.targets.mnn import elementwise, indexing, layers
from paddlemap.core.targets.narrow_dtypes import list_32_bit_constraints
from paddlemap.core.targets.target import CUSTOM, NOTE, REJECTED, Target, TargetConstraint, register_target

register_target(
    Target(
        "mnn",
        runtime="mnn",
        int8_refusal="Export in float32, convert the file, and calibrate it with MNN's mnnquant.",
        opsets=range(12, 22),
        avoid=frozenset({"GRU.activations", "IsInf", "IsNaN", "LSTM.activations", "LSTM.P", "Round"}),
        pads_proposals=True,
        legalizations=[
            mask_padded_steps,
            replace_automatic_padding,
            (pad_before_average_pool, remove_ceil_mode),
            (
                layers.decompose_recurrent_layer,
                layers.decompose_irregular_resize,
                layers.compute_1d_conv_in_2d,
                layers.separate_3d_pool,
                layers.dilate_3d_kernel,
                layers.reduce_3d_global_pool,
                indexing.decompose_irregular_pad,
                indexing.replace_reversed_slice,
                exponentials.shift_inner_softmax,
                exponentials.decompose_log_softmax,
                exponentials.decompose_log_sum_exp,
                matmuls.reshape_matmul_operands,
                matmuls.transpose_gemm_input,
                kernel_faults.decompose_low_rank_batch_norm,
                stabilize_top_k,
            ),
            extend_empty_selections,
            pack_sequences,
            carry_scan_outputs,
            decompose_unsupported_operators,
            (
                exponentials.avoid_softplus_overflow,
                exponentials.refine_tanh_in_expm1,
                kernel_faults.normalize_negative_indices,
                elementwise.cast_to_bool_by_comparison,
                elementwise.decompose_computed_clip,
                elementwise.decompose_prelu,
                elementwise.replace_magnitude_comparison,
                elementwise.prevent_gelu_fusion,
                layers.avoid_winograd_convolution,
                layers.zero_empty_regions,
                indexing.replace_dynamic_unsqueeze,
                matmuls.expand_matmul_batches,
            ),
            elementwise.hide_size_divisors,
            elementwise.compare_floats_by_order,
            kernel_faults.replace_less_with_greater,
            (elementwise.expand_compared_floats, kernel_faults.expand_where_operands),
        ],
        constraints=[
            TargetConstraint(
                REJECTED,
                "Conv",
                "MNN computes no SAME padding over three dynamic axes",
                "Make the dimensions static with --input-shape.",
                lambda node: conditions.get_input_rank(node) > 4 and "SAME" in node.attrs.get("auto_pad", ""),
            ),
            TargetConstraint(
                REJECTED,
                "AveragePool MaxPool",
                "MNN ignores a pool's dilations",
                applies=lambda node: set(node.attrs.get("dilations", ())) - {1},
            ),
            TargetConstraint(
                REJECTED,
                "GridSample",
                "MNN does not reflect coordinates",
                applies=lambda node: node.attrs.get("padding_mode") == "reflection",
            ),
            TargetConstraint(
                REJECTED,
                "ConvTranspose",
                "MNN's transposed convolution over three axes is incorrect",
                applies=lambda node: conditions.get_input_rank(node) > 4,
            ),
            TargetConstraint(
                REJECTED,
                "Resize",
                "MNN keeps the scales of the first run",
                applies=lambda node: is_non_constant(node.get_optional_input(2)),
            ),
            TargetConstraint(
                REJECTED,
                "Loop",
                "it contains a GridSample, and such loops gave incorrect results on MNN",
                applies=lambda node: any(nested.op == "GridSample" for nested in node.subgraphs[0].walk()),
            ),
            TargetConstraint(
                REJECTED,
                "Loop",
                "it selects a varying number of boxes, and such loops gave results on MNN that varied between runs",
                conditions.PAD_PROPOSALS,
                conditions.contains_nms,
            ),
            *list_measured_constraints("mnn", "MNN"),
            TargetConstraint(NOTE, CUSTOM, "it is not a standard operator", "Add it to MNN's converter and backend."),
        ],
        graph_constraints=partial(list_32_bit_constraints, "MNN"),
    )
)
