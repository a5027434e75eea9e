"""Order equal elements by index, as ONNX's TopK does, on a runtime whose TopK orders them arbitrarily."""

from __future__ import annotations

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dtypes import FLOAT32, INT32

_MAX_INT32_KEY_LENGTH = 46340  # its square fits in int32
_OPS_WITH_REPEATED_RESULTS = ("Cast", "Ceil", "Clip", "Floor", "Relu", "Round", "Sign")


@rewrite_rule("TopK")
def stabilize_top_k(rewriter: Rewriter, node: Node) -> list[Value] | None:
    """TopK(x)  =>  TopK(x), with equal elements ordered by index, for a full sort or an `x` that repeats values"""
    g, x, k = rewriter.g, node.get_input(0), node.get_input(1)
    if x.shape is None or g.opset < 11 or not rewriter.get_consumers(node.outputs[1]):
        return None
    axis, is_largest = x.normalize_axis(node.attrs.get("axis", -1)), bool(node.attrs.get("largest", 1))
    is_full_sort = k.elements == (x.dims[axis],) or k.ints == [x.dims[axis]]
    if not (is_full_sort or _has_repeated_values(x)):
        return None
    x = g.move_axis(x, axis, -1)
    values, indices = g.TopK(x, k, axis=-1, largest=is_largest)
    if is_full_sort:
        indices = _sort_equal_runs(g, values, indices, k)
    else:  # select the lowest indices among the elements that equal the last value, and sort those stably
        size, last_value = g.cast(g.size(x, -1), INT32), values[..., -1:]
        is_before, is_after = (x > last_value, last_value > x)[:: 1 if is_largest else -1]
        keys = (g.cast(is_after, INT32) - g.cast(is_before, INT32)) * size + g.arange(size, INT32)
        selected_indices = g.TopK(keys, k, axis=-1, largest=False)[1]
        order = g.TopK(g.GatherElements(x, selected_indices, axis=-1), k, axis=-1, largest=is_largest)[1]
        indices = g.GatherElements(selected_indices, _sort_equal_runs(g, values, order, k), axis=-1)
    return [g.move_axis(result, -1, axis) for result in (values, indices)]


def _has_repeated_values(x: Value) -> bool:
    while node := x.get_producer("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"):
        x = node.get_input(0)
    return dtypes.is_integer(x.dtype) or x.get_producer(*_OPS_WITH_REPEATED_RESULTS) is not None


def _sort_equal_runs(g: Builder, values: Value, permutation: Value, k: Value) -> Value:
    """Sort `permutation`, of length `k`, within each run of equal `values` along the last axis.

    Unless `k` is known to be small, the keys are float32: beyond 2,896 elements they round, but only within a run.
    """
    previous_values = g.concat([values[..., :1], values], -1)[..., :-1]
    run_indices = g.CumSum(g.cast(~g.Equal(values, previous_values), FLOAT32), values.rank - 1)
    if (k.scalar or _MAX_INT32_KEY_LENGTH + 1) <= _MAX_INT32_KEY_LENGTH:
        keys = g.cast(run_indices, INT32) * g.cast(k, INT32) + g.cast(permutation, INT32)
    else:
        keys = run_indices * g.cast(k * 2, FLOAT32) + g.cast(permutation, FLOAT32)
    return g.GatherElements(permutation, g.TopK(keys, k, axis=-1, largest=False)[1], axis=-1)
