"""Which Paddle wrote a legacy program. Development builds write version 0, and model zoos publish their files."""

from __future__ import annotations

from collections.abc import Mapping

from paddlemap.core.paddle_ir.program import Block, Op, flatten_ports, walk_ops


def detect_writer_version(version_code: int, op_versions: Mapping[str, int], body: Block) -> tuple[int, ...]:
    """Return the stated version, or the (major, minor) of the earliest release that matches the content.

    `op_versions` lists every versioned operator of the writer's build, whether or not the model uses it.
    """
    if version_code:
        return version_code // 10**6, version_code // 1000 % 1000, version_code % 1000
    if "thresholded_relu" in op_versions:
        return 3, 0
    if op_versions.get("set_value", 0) >= 4:
        return (2, 5) if "elementwise_max" in op_versions else (2, 6)
    if op_versions:
        return 2, 0
    return (2, 5) if any(map(_has_rank_0_result, walk_ops(body))) else (0, 0)


def _has_rank_0_result(op: Op) -> bool:
    """Empty dims may also mean that inference failed, which never happens for the operators tested here."""
    is_ranked_reduction = op.name in ("sum", "mean", "max", "min") and all(
        var.shape for var in flatten_ports([op.inputs.get("x")])
    )
    return (is_ranked_reduction or (op.name == "full" and not op.inputs)) and any(
        var.shape == () for var in flatten_ports(op.results)
    )
