"""Huawei Ascend, through CANN's ATC. Neither a device nor ATC was run.

Sources: the ONNX parsers and the TopK kernels of CANN 9.1 (github.com/hicann: ops-math, ops-nn, ops-cv), the manual
of aclnnTopk, and Huawei's tuning guides. The published parsers are not all that there are, so a missing one proves
nothing.
"""

from __future__ import annotations

from paddlemap.core.passes.legalization.default_attributes import write_default_attributes
from paddlemap.core.passes.legalization.substitutions import decompose_unsupported_operators, sort_top_k
from paddlemap.core.targets.conditions import computes_on_int64, get_input_rank, uses_dtype
from paddlemap.core.targets.target import ANY, CPU, CUSTOM, NOTE, REJECTED, Target, TargetConstraint, register_target
from paddlemap.core.tensors import dtypes

_MAX_TOP_K_RANK = 8
_TOP_K_DTYPES = ("int8", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")


def _constrain_top_k_dtype(status: str, dtype_names: str, reason: str, suggestion: str) -> TargetConstraint:
    return TargetConstraint(
        status, "TopK", reason, suggestion, lambda node: node.get_input(0).dtype.name in dtype_names.split()
    )


register_target(
    Target(
        "ascend",
        int8_format="ascend",
        opsets=range(9, 19),
        # The reductions' parsers stop at opset 17.
        avoid=frozenset({"Loop", "NonMaxSuppression", "ReduceL1", "ReduceL2"}),
        legalizations=[decompose_unsupported_operators, sort_top_k],
        final_passes=[write_default_attributes],
        dynamic_shapes=TargetConstraint(
            NOTE, "", "its shape is dynamic", "Give ATC --input_shape with gears or a range, or export with {flags}."
        ),
        keeps_cpu_nodes=True,
        constraints=[  # aclnnTopk's rules for k and the axis are ONNX's own, which the builder keeps
            TargetConstraint(
                REJECTED,
                "TopK",
                f"aclnnTopk takes 1 to {_MAX_TOP_K_RANK} axes",
                "Reshape the tensor to fewer axes in the model.",
                lambda node: get_input_rank(node) > _MAX_TOP_K_RANK,
            ),
            TargetConstraint(
                REJECTED,
                "TopK",
                f"aclnnTopk takes only {', '.join(_TOP_K_DTYPES)}",
                "Cast the tensor to one of these in the model.",
                lambda node: node.get_input(0).dtype.name not in _TOP_K_DTYPES,
            ),
            _constrain_top_k_dtype(
                NOTE, "bfloat16", "only Atlas A2 and later products sort bfloat16", "For others, cast to float32."
            ),
            _constrain_top_k_dtype(
                NOTE, "float32", "310 and 910 sort float32 on the AI CPU", "From 310P on, it runs on the AI Core."
            ),
            _constrain_top_k_dtype(
                CPU,
                "int8 uint8 int16 int32 int64 float64",
                "integers (except on 950) and float64 are sorted on the AI CPU",
                "Sort integers below 2**24 as float32.",
            ),
            TargetConstraint(
                CPU,
                "Cast Greater GreaterOrEqual Less LessOrEqual",
                "some CANN releases run it on the AI CPU for int64",
                "Use int32 in the model, and --index-dtype int32 for indices.",
                computes_on_int64,
                is_verified=False,
            ),
            TargetConstraint(
                CPU,
                ANY,
                "Huawei's advisor flags float64",
                "Use float32 in the model.",
                lambda node: uses_dtype(node, dtypes.FLOAT64),
                is_verified=False,
            ),
            TargetConstraint(
                NOTE,
                CUSTOM,
                "ATC finds a custom operator by the exact text domain::version::type",
                "List that text in the OriginOpType of its CANN plugin.",
            ),
        ],
    )
)
