"""Attributes that mappers may ignore. Any other unhandled attribute must have its default value."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

# Device placement, kernel selection, training and tooling: these never affect the results.
IGNORED = frozenset(
    """
    op_role op_role_var op_device op_namescope op_callstack origin_id chunk_id __inplace__ is_inplace struct_name
    stop_gradient persistable trainable name place place_type force_cpu dst_place_type
    use_cudnn use_mkldnn use_onednn use_gpudnn mkldnn_data_type onednn_data_type use_quantizer force_fp32_output
    workspace_size_MB exhaustive_search use_addto fuse_brelu_threshold is_test infer_flags x_data_format y_data_format
    Scale_in Scale_in_eltwise Scale_out Scale_weights Scale_x Scale_y scale_x scale_y scale_out
    with_quant_attr skip_quant quantization_type activation_bits weight_bits out_threshold Input_scale enable_int8
    @ALL_KERNELS_MUST_COMPUTE_RUNTIME_SHAPE@
    """.split()
)
_CALIBRATION_RANGE = re.compile(r"\w+\d+_threshold")

# Fusions that Paddle's optimizer may enable, with the value that disables them.
NEUTRAL_VALUES: dict[str, Any] = {
    **dict.fromkeys(
        ("fuse_relu", "fuse_with_relu", "fuse_brelu", "fuse_relu_before_depthwise_conv", "fuse_residual_connection"),
        False,
    ),
    **dict.fromkeys(("fuse_alpha", "fuse_beta"), 0.0),
    **{f"fused_{change}_{port}": [] for change in ("reshape", "transpose") for port in ("X", "Y", "Out")},
    "fuse_activation": "",
    "head_number": 1,
    "inplace": False,
    "in_dtype": None,
    "out_dtype": None,
}


def is_ignorable_attribute(name: str, value: Any, defaults: Any) -> bool:
    if (
        name in IGNORED
        or (name in NEUTRAL_VALUES and value == NEUTRAL_VALUES[name])
        or _CALIBRATION_RANGE.fullmatch(name)
    ):
        return True
    if name not in defaults:
        return False
    default = defaults[name]
    if isinstance(value, float) and isinstance(default, float) and abs(default) < 1e38:
        return value in (default, float(np.float32(default)))
    return bool(value == default)
