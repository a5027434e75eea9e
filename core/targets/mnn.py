"""Alibaba's MNN. Measured with release 3.6: its converter, and its CPU backend at the default precision."""

from __future__ import annotations

import math
from functools import partial

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.analysis.integer_ranges import COMPARISONS
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.passes.legalization import kernel_faults
from paddlemap.core.passes.legalization.loops import carry_scan_outputs
from paddlemap.core.passes.legalization.sequence_lengths import mask_padded_steps
from paddlemap.core.passes.legalization.sequences import pack_sequences
from paddlemap.core.passes.legalization.substitutions import decompose_unsupported_operators
from paddlemap.core.targets import conditions
from paddlemap.core.targets.capabilities import list_measured_constraints
from paddlemap.core.targets.conditions import get_input_rank, is_non_constant
from paddlemap.core.targets.narrow_dtypes import list_32_bit_constraints
from paddlemap.core.targets.target import CUSTOM, NOTE, REJECTED, Target, TargetConstraint, register_target
from paddlemap.core.tensors import dtypes


@rewrite_rule("Cast")
def cast_to_bool_by_comparison(rewriter: Rewriter, node: Node) -> Value | None:
    """Cast(x, bool)  =>  Not(Equal(x, 0)), since MNN's bool is an int32 to which Cast truncates"""
    return ~rewriter.g.Equal(node.get_input(0), 0) if node.output.dtype == dtypes.BOOL else None


@rewrite_rule("Equal")
def compare_floats_by_order(rewriter: Rewriter, node: Node) -> Value | None:
    """Equal(a, b)  =>  And(a >= b, b >= a), since MNN's Equal compares the bits of floats"""
    a, b = node.operands
    return (a >= b) & (a <= b) if dtypes.is_float(a.dtype) and rewriter.g.opset >= 12 else None


@rewrite_rule(*COMPARISONS)
def expand_compared_floats(rewriter: Rewriter, node: Node) -> Value | None:
    """Greater(a, b)  =>  Greater(Expand(a), Expand(b)), where the last axis is broadcast"""
    g, (a, b) = rewriter.g, node.operands
    if not dtypes.is_float(a.dtype) or not a.shape or not b.shape or a.shape[-1] == b.shape[-1]:
        return None
    return g.emit(node.op, [g.Expand(a, g.Shape(b)), g.Expand(b, g.Shape(a))])[0]


@rewrite_rule("PRelu")
def decompose_prelu(rewriter: Rewriter, node: Node) -> Value | None:
    """PRelu(x, slope)  =>  Where(x > 0, x, x * slope), unless the slope varies along axis 1 only, as MNN assumes"""
    x, slope = node.operands
    if x.shape is not None and slope.data is not None:
        aligned_shape = (1,) * (x.rank - slope.rank) + slope.data.shape
        if math.prod(aligned_shape[1:2]) == slope.data.size:
            return None
    return rewriter.g.Where(x > 0, x, x * slope)


@rewrite_rule("MatMul")
def expand_matmul_batches(rewriter: Rewriter, node: Node) -> Value | None:
    """MatMul(a, b)  =>  MatMul(Expand(a), Expand(b)), where both have batch axes and these differ"""
    g, (a, b) = rewriter.g, node.operands
    if a.shape is None or b.shape is None or min(a.rank, b.rank) < 3 or a.shape[:-2] == b.shape[:-2]:
        return None
    return g.MatMul(g.expand(a, [*g.sizes(b)[:-2], 1, 1]), g.expand(b, [*g.sizes(a)[:-2], 1, 1]))


@rewrite_rule("Conv")
def avoid_winograd_convolution(rewriter: Rewriter, node: Node) -> Value | None:
    """Conv(square kernel)  =>  Conv(one more column of zeros), since MNN's Winograd kernel has errors near 4e-3"""
    g, (x, weight, *bias), attrs = rewriter.g, node.operands, node.attrs
    if weight.data is None or weight.rank != 4 or attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    output_channel_count, channel_count, height, width = weight.data.shape
    is_unit_step = {*attrs.get("strides", ()), *attrs.get("dilations", ())} <= {1}
    if not (height == width > 1 and channel_count > 1 and is_unit_step):
        return None
    wide_weight = g.concat([weight, g.full([output_channel_count, channel_count, height, 1], 0, weight.dtype)], 3)
    *pads, right_pad = attrs.get("pads", (0, 0, 0, 0))
    attrs = attrs | {"kernel_shape": (height, width + 1), "pads": (*pads, right_pad + 1)}
    return g.emit("Conv", [x, wide_weight, *bias], attrs)[0]


@rewrite_rule("Erf")
def prevent_gelu_fusion(rewriter: Rewriter, node: Node) -> Value:
    """Erf(x)  =>  -Erf(-x), since MNN's converter replaces an exact GELU with its tanh approximation"""
    return -rewriter.g.Erf(-node.get_input(0))


@rewrite_rule("Unsqueeze")
def replace_dynamic_unsqueeze(rewriter: Rewriter, node: Node) -> Value | None:
    """Unsqueeze(x)  =>  Reshape(x), since MNN's can give zeros after a dynamic dimension has shrunk to 1"""
    shape = [dim if isinstance(dim, int) else -1 for dim in node.output.shape or ()]
    return rewriter.g.Reshape(node.get_input(0), shape) if shape.count(-1) == 1 and 0 not in shape else None


@rewrite_rule("RoiAlign")
def zero_empty_regions(rewriter: Rewriter, node: Node) -> Value | None:
    """RoiAlign  =>  Where(the box has an area, RoiAlign, 0), since MNN averages zero samples to NaN"""
    g, (x, boxes, images), attrs = rewriter.g, node.operands, node.attrs
    is_aligned = g.opset >= 16 and attrs.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    if not is_aligned or attrs.get("sampling_ratio", 0) > 0:
        return None
    low, high = g.split(boxes * attrs.get("spatial_scale", 1.0) - 0.5, [2, 2], 1)
    has_samples = g.ReduceMin(high - low, [1]) > 0
    boxes = g.Where(has_samples, boxes, 0)  # an inverted box has a negative sample count, on which it can crash
    return g.Where(has_samples[..., None, None], g.emit(node.op, [x, boxes, images], attrs)[0], 0)


register_target(
    Target(
        "mnn",
        runtime="mnn",
        opsets=range(12, 22),
        avoid=frozenset({"GRU.activations", "IsInf", "IsNaN", "LSTM.activations", "LSTM.P", "Round"}),
        pads_proposals=True,
        legalizations=[
            mask_padded_steps,
            pack_sequences,
            carry_scan_outputs,
            decompose_unsupported_operators,
            (
                kernel_faults.avoid_softplus_overflow,
                kernel_faults.refine_small_tanh,
                kernel_faults.normalize_negative_indices,
                cast_to_bool_by_comparison,
                avoid_winograd_convolution,
                decompose_prelu,
                prevent_gelu_fusion,
                zero_empty_regions,
                replace_dynamic_unsqueeze,
                expand_matmul_batches,
            ),
            compare_floats_by_order,
            kernel_faults.replace_less_with_greater,
            (expand_compared_floats, kernel_faults.expand_where_operands),
        ],
        constraints=[
            TargetConstraint(
                REJECTED,
                "Resize",
                "MNN keeps the scales of the first run",
                applies=lambda node: is_non_constant(node.get_optional_input(2)),
            ),
            TargetConstraint(
                REJECTED,
                "AveragePool",
                "MNN's pooling over three axes is incorrect",
                applies=lambda node: get_input_rank(node) > 4,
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
