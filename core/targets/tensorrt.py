"""TensorRT 10, which has no CPU fallback. It needs a GPU to build, so TensorRT-RTX's measurements stand in for it."""

from __future__ import annotations

from paddlemap.core.targets.capabilities import list_measured_constraints
from paddlemap.core.targets.target import NOTE, TargetConstraint, register_target
from paddlemap.core.targets.tensorrt_family import BASE_TARGET, has_volume_input

_OPS_THAT_RTX_LACKS = ("NonMaxSuppression", "NonZero", "RoiAlign", "DFT")
_UPGRADE = "Use that release or a later one."

register_target(
    BASE_TARGET._replace(
        name="tensorrt",
        avoid=frozenset({"NonMaxSuppression"}),
        constraints=[
            *BASE_TARGET.constraints,
            *list_measured_constraints(
                "tensorrt-rtx", "TensorRT", rejects_unmeasured=False, exempt_ops=_OPS_THAT_RTX_LACKS
            ),
            TargetConstraint(
                NOTE,
                "NonMaxSuppression NonZero",
                "sizes that depend on the data were slow in TensorRT 10.0 to 10.6, and TensorRT-RTX lacks it",
                "Use a later release, --static-nms, or for TensorRT-RTX --target tensorrt-rtx.",
            ),
            TargetConstraint(NOTE, "DFT", "TensorRT has it from release 11.2 on", _UPGRADE),
            TargetConstraint(
                NOTE, "GridSample", "TensorRT takes rank 5 from release 11.2 on", _UPGRADE, has_volume_input
            ),
            TargetConstraint(
                NOTE,
                "RoiAlign",
                "TensorRT runs it as a plugin, which TensorRT-RTX lacks",
                "Call init_libnvinfer_plugins before parsing.",
            ),
        ],
    )
)
