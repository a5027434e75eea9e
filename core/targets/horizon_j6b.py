"""Horizon Journey 6B (march nash-b). Neither the chip nor its compiler was run.

Shapes, ranks and the advice on indices are from the hbdk4 4.11.2 manual in github.com/HorizonRobotics/OE-Skills.
Operators are from the OpenExplorer 3.7.0 lists for J6E/M and J6P, as github.com/hbot-boxing/Hbot-Boxing quotes them.
No list for J6B was found: what both of those reject counts as known, and their placements as unverified.
"""

from __future__ import annotations

from paddlemap.core.onnx_ir.graph import Node
from paddlemap.core.passes.analysis.integer_ranges import RangeAnalysis
from paddlemap.core.passes.legalization.default_attributes import write_default_attributes
from paddlemap.core.passes.legalization.substitutions import decompose_unsupported_operators, fold_long_range
from paddlemap.core.passes.precision.float_indices import FLOAT_INDICES
from paddlemap.core.targets import conditions
from paddlemap.core.targets.conditions import (
    computes_on_int64,
    get_axis_size,
    has_data_dependent_shape,
    has_non_constant_arguments,
)
from paddlemap.core.targets.target import ANY, CPU, CUSTOM, NOTE, REJECTED, Target, TargetConstraint, register_target
from paddlemap.core.tensors import dtypes

_MAX_RANK, _MAX_ARG_AXIS, _INT8_LEVELS = 10, 32767, 256
_AVOIDED = (
    "CastLike DeformConv Einsum IsInf IsNaN Loop LpNormalization Mean OneHot Pow ReduceL1 ReduceLogSum "
    "ReduceSumSquare Softsign"
)
_UNSUPPORTED = (
    "AffineGrid BlackmanWindow CastLike CenterCropPad Col2Im Compress DFT Det Einsum GlobalLpPool HammingWindow "
    "HannWindow Hardmax If IsInf IsNaN LRN Loop LpNormalization LpPool MaxRoiPool MaxUnpool Mean "
    "MeanVarianceNormalization MelWeightMatrix NegativeLogLikelihoodLoss OneHot RNN Range ReduceL1 ReduceLogSumExp "
    "ReduceSumSquare ReverseSequence RoiAlign STFT Scan Scatter Shrink SoftmaxCrossEntropyLoss Softsign Unique "
    f"Upsample {conditions.INTEGER_MATMUL_OPS} {conditions.OPTIONAL_OPS} {conditions.RANDOM_OPS} "
    f"{conditions.SEQUENCE_OPS} {conditions.TEXT_OPS}"
)
_ON_CPU = "BitShift DequantizeLinear Pow QuantizeLinear ReduceProd ScatterElements ScatterND"
_CHECK_PLACEMENT = 'hbdk4\'s convert(module, "nash-b", advice=True) tells where it runs.'
_RETYPE = (
    "In hbdk4, call module.replace_index_tensor_type() between export(onnx_model) and convert(module, "
    '"nash-b", advice=True): it retypes int64 as int32 (documented by Horizon, unverified on nash-b). '
    "Or export with --index-dtype float32, which needs no such Cast."
)


def _assume_cpu_placement(
    ops: str, reason: str, applies: conditions.Condition = bool, suggestion: str = _CHECK_PLACEMENT
) -> TargetConstraint:
    return TargetConstraint(CPU, ops, reason, suggestion, applies, is_verified=False)


def _list_integer_constraints(ranges: RangeAnalysis) -> list[TargetConstraint]:
    def is_index_cast_to_float(node: Node) -> bool:
        return ranges[node.get_input(0)].is_index and dtypes.is_float(node.output.dtype)

    suggestion = f"Set this path to int16 or float in the quantization settings: int8 has only {_INT8_LEVELS} levels."
    reason = "an index in a float tensor is an activation, which J6B quantizes to int8 by default"
    return [
        TargetConstraint(NOTE, "Cast", reason, suggestion, is_index_cast_to_float),
        TargetConstraint(NOTE, ANY, reason, suggestion, lambda node: node.doc == FLOAT_INDICES),
    ]


register_target(
    Target(
        "horizon-j6b",
        int8_refusal="It runs QuantizeLinear on the CPU. Export in float32, and let hb_compile calibrate the file.",
        opsets=range(10, 20),
        index_dtype="int32",
        avoid=frozenset(_AVOIDED.split()),
        legalizations=[decompose_unsupported_operators, fold_long_range],
        final_passes=[write_default_attributes],
        dynamic_shapes=TargetConstraint(REJECTED, "", "Horizon's compiler needs static shapes", conditions.FIX_SHAPES),
        constraints=[
            TargetConstraint(REJECTED, _UNSUPPORTED, "Horizon's toolchain does not support it"),
            TargetConstraint(
                REJECTED,
                "Shape",
                "Horizon's compiler needs static shapes, and this one depends on the data, as after NMS",
            ),
            TargetConstraint(
                REJECTED,
                ANY,
                f"Horizon's compiler takes at most {_MAX_RANK} axes",
                applies=lambda node: any(len(value.shape or ()) > _MAX_RANK for value in node.outputs),
            ),
            TargetConstraint(
                REJECTED,
                "NonMaxSuppression NonZero",
                "it runs on the CPU at best, and its size depends on the data",
                is_verified=False,
            ),
            TargetConstraint(
                REJECTED, ANY, "its size depends on the data", applies=has_data_dependent_shape, is_verified=False
            ),
            TargetConstraint(REJECTED, "DeformConv", "it needs a Horizon custom operator", is_verified=False),
            TargetConstraint(
                CPU, "Cast", "it reads int64, and the BPU's Cast stops at int32", _RETYPE, computes_on_int64
            ),
            TargetConstraint(
                CPU,
                "Cast",
                "it gives int64, and the BPU's Cast stops at int32",
                'At an output, remove_node_type: "Cast" strips it, and --index-dtype int32 leaves it out.',
                lambda node: node.output.dtype == dtypes.INT64,
            ),
            _assume_cpu_placement(_ON_CPU, "J6E/M runs it on the CPU"),
            _assume_cpu_placement("TopK", "J6B lacks the unit that runs it on J6E/M"),
            _assume_cpu_placement(
                "ArgMax ArgMin",
                f"the BPU of J6E/M takes an axis of at most {_MAX_ARG_AXIS}",
                lambda node: (get_axis_size(node, 0) or 0) > _MAX_ARG_AXIS,
            ),
            _assume_cpu_placement("Slice", "the BPU needs constant bounds", has_non_constant_arguments),
            _assume_cpu_placement(
                "Div Mod", "the BPU may not divide integers", lambda node: dtypes.is_integer(node.output.dtype)
            ),
            _assume_cpu_placement(
                ANY, "it computes on int64", computes_on_int64, f"Give the model int32 inputs. {_CHECK_PLACEMENT}"
            ),
            TargetConstraint(
                NOTE, CUSTOM, "it is not a standard operator", "Register it as a custom operator of the toolchain."
            ),
        ],
        integer_constraints=_list_integer_constraints,
    )
)
