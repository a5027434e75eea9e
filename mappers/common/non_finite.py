"""Analysis of which values can hold NaN or infinity, so that guards are emitted only for those."""

from collections.abc import Callable

import numpy as np

from paddlemap import Value
from paddlemap.core.tensors.dtypes import Array, is_float

# Operators whose result holds a NaN only if an operand does.
_NAN_PRESERVING = (
    *("Abs", "Cast", "Ceil", "Clip", "Concat", "Expand", "Flatten", "Floor", "Gather", "GatherElements", "GatherND"),
    *("Max", "Min", "Neg", "Pad", "Range", "ReduceMax", "ReduceMin", "Reshape", "Round", "Sigmoid", "Slice"),
    *("Split", "Squeeze", "Tanh", "Tile", "Transpose", "Unsqueeze", "Where"),
)
# Operators that are bounded below, or that turn a mask's -inf into a mix of NaN and both infinities.
_MASK_SINKS = ("Conv", "ConvTranspose", "DeformConv", "HardSigmoid", "MatMul", "Relu", "Sigmoid", "Softmax", "Tanh")
_MAX_VISITED = 64  # values; keeps the conversion linear in the size of the graph
_MAX_CONSTANT_SIZE = 1 << 16  # elements; larger weights are not loaded


def _is_reachable(
    x: Value, matches: Callable[[Array], Array], is_sink: Callable[[Value], object], is_source: Callable[[Value], bool]
) -> bool:
    """Return True if floats without a sink lead to `x` from an input, a source or a constant that `matches`."""
    pending = [x]
    for _ in range(_MAX_VISITED):
        if not pending:
            return False
        value = pending.pop()
        if not is_float(value.dtype) or is_sink(value):
            continue
        if value.data is not None:
            if value.data.size > _MAX_CONSTANT_SIZE or matches(np.asarray(value.const)).any():
                return True
        elif value.node is None or is_source(value):
            return True
        else:
            pending += value.node.operands
    return True


def is_nan_possible(x: Value) -> bool:
    """Return True if `x` may hold a NaN. Paddle's relu returns 0 for NaN."""
    return _is_reachable(x, np.isnan, lambda v: v.get_producer("Relu"), lambda v: not v.get_producer(*_NAN_PRESERVING))


def is_negative_infinity_possible(x: Value) -> bool:
    """Return True if -inf can reach `x` other than through a convolution or a matmul."""
    sources = ("ConstantOfShape", "Div", "If", "Log", "Loop")
    return _is_reachable(x, np.isinf, lambda v: v.get_producer(*_MASK_SINKS), lambda v: bool(v.get_producer(*sources)))
