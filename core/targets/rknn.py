"""Rockchip's RKNN-Toolkit2. No board was run.

Verified facts were measured with the simulator of release 2.5.0, for rk3588 in float16. The others are from
doc/RKNNToolKit2_OP_Support-2.3.2.md of github.com/airockchip/rknn-toolkit2, which 2.5.0 has partly outgrown.
"""

from __future__ import annotations

from paddlemap.core.onnx_ir.graph import Node
from paddlemap.core.passes.analysis.integer_ranges import INDEX_PRODUCERS, RangeAnalysis
from paddlemap.core.passes.legalization.default_attributes import write_default_attributes
from paddlemap.core.passes.legalization.shared_gathers import replace_shared_gathers
from paddlemap.core.passes.legalization.substitutions import decompose_unsupported_operators, fold_long_range
from paddlemap.core.targets import conditions
from paddlemap.core.targets.conditions import has_data_dependent_shape, has_non_constant_arguments
from paddlemap.core.targets.target import ANY, CPU, CUSTOM, NOTE, REJECTED, Target, TargetConstraint, register_target
from paddlemap.core.tensors import dtypes

_FLOAT16_INTEGERS = 2048
_MAX_CLASS_COUNT = 16383  # as users quote the manual in github.com/airockchip/rknn_model_zoo/issues/333
_UNLISTED = (
    "Acos Acosh Asin Asinh Atanh Col2Im Compress Cosh DFT DeformConv Det GlobalLpPool GroupNormalization Hardmax "
    "LpPool OneHot RNN Range ReduceLogSumExp STFT Scan Shrink Sinh Tan ThresholdedRelu Unique "
    f"{conditions.BITWISE_OPS} {conditions.INTEGER_MATMUL_OPS} {conditions.OPTIONAL_OPS} {conditions.RANDOM_OPS} "
    f"{conditions.SEQUENCE_OPS} {conditions.TEXT_OPS}"
)
_ON_CPU = (
    "ArgMax ArgMin Cos Equal Exp Floor GatherElements GatherND Greater GreaterOrEqual GridSample Less LessOrEqual Log "
    "LogSoftmax Mod Not Or Reciprocal ReduceMax ReduceMin ReduceProd Round ScatterElements ScatterND Sin TopK Xor"
)
_AVOIDED = (
    "CastLike Ceil Celu DeformConv IsInf IsNaN Loop Mean OneHot ReduceL1 ReduceL2 ReduceLogSum ReduceSumSquare "
    "Selu Sign Softsign Sum Trilu"
)
_SLOWER = "It works, but is slower. Near the model's end, it can be cut off with --outputs."


def _is_outside_gelu(node: Node) -> bool:
    scaled = node.get_input(0).get_producer("Div", "Mul")
    return scaled is None or not any(round(value.scalar or 0, 3) in (0.707, 1.414) for value in scaled.operands)


def _constrain_to_cpu(ops: str, condition_text: str = "", applies: conditions.Condition = bool) -> TargetConstraint:
    return TargetConstraint(CPU, ops, f"RKNN runs it on the CPU{condition_text}", _SLOWER, applies)


def _list_integer_constraints(ranges: RangeAnalysis) -> list[TargetConstraint]:
    return [
        TargetConstraint(
            NOTE,
            " ".join(INDEX_PRODUCERS),
            f"its indices may pass {_FLOAT16_INTEGERS}, and RKNN's float16 rounds those (6609 became 6608)",
            "Keep them out of float arithmetic, or end the model here with --outputs.",
            lambda node: ranges[node.outputs[-1]].high > _FLOAT16_INTEGERS,
        )
    ]


register_target(
    Target(
        "rknn",
        opsets=range(9, 20),
        avoid=frozenset(_AVOIDED.split()),
        legalizations=[decompose_unsupported_operators, fold_long_range, replace_shared_gathers],
        final_passes=[write_default_attributes],
        dynamic_shapes=TargetConstraint(REJECTED, "", "RKNN needs static shapes", conditions.FIX_SHAPES),
        keeps_cpu_nodes=True,
        static_nms=TargetConstraint(
            REJECTED,
            "NMS",
            "RKNN's compiler crashed on static multiclass NMS, and has no lowering for two nodes of matrix NMS",
            "Export with --partition, which runs NMS on the host.",
            is_verified=False,
        ),
        constraints=[
            TargetConstraint(REJECTED, "If Loop NonMaxSuppression NonZero", "it stops RKNN's build"),
            TargetConstraint(REJECTED, _UNLISTED, "RKNN's operator list does not have it", is_verified=False),
            TargetConstraint(
                REJECTED,
                "Resize RoiAlign",
                "RKNN's operator list has neither cubic resizing nor max pooling of regions",
                applies=lambda node: node.attrs.get("mode") in ("cubic", "max"),
                is_verified=False,
            ),
            TargetConstraint(REJECTED, "Atan", "RKNN simulates it but has no lowering for a board", is_verified=False),
            TargetConstraint(
                REJECTED, ANY, "its size depends on the data", applies=has_data_dependent_shape, is_verified=False
            ),
            TargetConstraint(
                NOTE,
                "Softmax",
                f"it has more than {_MAX_CLASS_COUNT} classes; RKNN's simulator computes that correctly, but users "
                "report garbled text from such recognizers on boards",
                "Compare the board's output with ONNX Runtime's. If it differs, end the model before the last matmul "
                "with --outputs and compute the rest on the host.",
                lambda node: (conditions.get_axis_size(node, -1) or 0) > _MAX_CLASS_COUNT,
                is_verified=False,
            ),
            _constrain_to_cpu(_ON_CPU),
            _constrain_to_cpu("Erf", " outside GELU", _is_outside_gelu),
            _constrain_to_cpu("Gather", " with indices that are computed", has_non_constant_arguments),
            _constrain_to_cpu("Div", " for integers", lambda node: dtypes.is_integer(node.output.dtype)),
            _constrain_to_cpu("Div", " where a constant is divided", lambda node: node.get_input(0).is_constant),
            _constrain_to_cpu("Cast", " from int64", conditions.computes_on_int64),
            TargetConstraint(NOTE, CUSTOM, "it is not a standard operator", "Register it with RKNN's reg_custom_op."),
        ],
        integer_constraints=_list_integer_constraints,
    )
)
