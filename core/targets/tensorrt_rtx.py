"""TensorRT-RTX. Release 1.7 parsed and built each measured model, without a GPU; no engine was run."""

from __future__ import annotations

from paddlemap.core.passes.legalization.roi_align import decompose_roi_align
from paddlemap.core.targets.capabilities import list_measured_constraints
from paddlemap.core.targets.target import REJECTED, TargetConstraint, register_target
from paddlemap.core.targets.tensorrt_family import BASE_TARGET, has_volume_input

register_target(
    BASE_TARGET._replace(
        name="tensorrt-rtx",
        runtime="tensorrt-rtx",
        legalizations=[decompose_roi_align, *BASE_TARGET.legalizations],
        constraints=[
            TargetConstraint(REJECTED, "DFT NonMaxSuppression NonZero", "TensorRT-RTX has no such operator"),
            TargetConstraint(REJECTED, "GridSample", "TensorRT-RTX samples only rank 4", applies=has_volume_input),
            *BASE_TARGET.constraints,
            *list_measured_constraints("tensorrt-rtx", "TensorRT-RTX"),
        ],
    )
)
