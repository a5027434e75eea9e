"""The outputs of PaddleX's document, keypoint, multi-label and feature models, for both of their decoders."""

from __future__ import annotations

from collections.abc import Sequence

from paddlemap.core.image_tasks import config as tasks
from paddlemap.core.image_tasks.config import TaskConfig
from paddlemap.core.tensors.dtypes import DType

CELL_TOKENS = ("<td>", "<td", "<td></td>")  # the steps of these have a box
FORMULA_END_ID = 2
MIN_HEAT = 1e-10  # the lower bound of a heatmap before its logarithm


def find_task_outputs(config: TaskConfig, types: Sequence[tuple[DType, Sequence[object]]]) -> list[int] | None:
    """Return the indices of the outputs that the task decodes, or None if their dtypes and shapes do not fit it."""
    dtype, shape = types[0]
    if config.task == tasks.TABLE_STRUCTURE:  # the token probabilities and the cells, in either order
        widths = [shape[2] if len(shape) == 3 else None for _, shape in types]
        for indices in ([1, 0], [0, 1]) if len(types) == 2 else ():
            if widths[indices[0]] == len(config.labels) and widths[indices[1]] in (4, 8):
                return indices
        return None
    if config.task == tasks.FORMULA_RECOGNITION:
        return [0] if dtype.kind == "i" and len(shape) == 2 else None
    rank = 4 if config.task in (tasks.UNWARPING, tasks.KEYPOINT_DETECTION) else 2
    return [0] if dtype.kind == "f" and len(shape) == rank else None
