"""Tencent's ncnn, through its converter pnnx. Measured with release 20261020 of both, on the CPU in float32."""

from __future__ import annotations

from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.passes.legalization import exponentials, kernel_faults
from paddlemap.core.passes.legalization.borders import replace_automatic_padding
from paddlemap.core.passes.legalization.substitutions import decompose_unsupported_operators
from paddlemap.core.targets.capabilities import list_measured_constraints
from paddlemap.core.targets.conditions import FIX_SHAPES
from paddlemap.core.targets.ncnn import layers
from paddlemap.core.targets.ncnn.per_sample import MAX_RANK, PER_SAMPLE, find_unmarked_inputs, move_batch_axis_first
from paddlemap.core.targets.target import ANY, CUSTOM, REJECTED, Target, TargetConstraint, register_target


def _list_input_constraints(graph: Graph) -> list[TargetConstraint]:
    inputs, reason = find_unmarked_inputs(graph), "pnnx cannot find the batch axis of its input"
    return [TargetConstraint(REJECTED, ANY, reason, applies=lambda node: not inputs.isdisjoint(node.operands))]


register_target(
    Target(
        "ncnn",
        runtime="ncnn",
        int8_refusal="Export in float32, convert the file, and calibrate it with ncnn2table and ncnn2int8.",
        opsets=range(13, 18),  # from 18 on, each reduction takes its axes as an input, which pnnx loses
        avoid=frozenset("Celu Einsum LpNormalization Mean Pow ReduceL1 ReduceL2 ReduceSumSquare Selu Sum".split()),
        legalizations=[
            decompose_unsupported_operators,
            (
                exponentials.avoid_softplus_overflow,
                exponentials.refine_tanh_in_expm1,
                exponentials.decompose_log_softmax,
                replace_automatic_padding,
                layers.avoid_power_of_zero,
                layers.add_layer_norm_bias,
                layers.decompose_softsign,
                kernel_faults.decompose_low_rank_batch_norm,
            ),
        ],
        final_passes=[move_batch_axis_first],
        dynamic_shapes=TargetConstraint(REJECTED, "", "pnnx needs static shapes", FIX_SHAPES),
        constraints=[
            TargetConstraint(
                REJECTED,
                f"{ANY} {CUSTOM}",
                f"ncnn runs a fixed set of operators on the float32 tensors of one sample, with 1 to {MAX_RANK} axes; "
                "this node, or one before it, has no such form",
                applies=lambda node: node.doc != PER_SAMPLE,
            ),
            TargetConstraint(
                REJECTED, "Pad", "ncnn neither crops nor pads the batch", applies=layers.has_irregular_pads
            ),
            TargetConstraint(REJECTED, "Resize", "ncnn samples other coordinates", applies=layers.is_irregular_resize),
            TargetConstraint(
                REJECTED,
                "AveragePool ConvTranspose",
                "pnnx takes only symmetric pads",
                applies=layers.has_asymmetric_pads,
            ),
            TargetConstraint(
                REJECTED, "MaxPool", "pnnx takes no begin pad above the end pad", applies=layers.has_larger_begin_pads
            ),
            TargetConstraint(
                REJECTED,
                "AveragePool",
                "ncnn's divisor also counts the elements that ceil_mode adds",
                applies=lambda node: node.attrs.get("ceil_mode") and node.attrs.get("count_include_pad"),
            ),
            *list_measured_constraints("ncnn", "ncnn", is_allowlist=True),
        ],
        graph_constraints=_list_input_constraints,
    )
)
