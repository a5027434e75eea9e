"""Constant folding with NumPy. An operator that is not listed stays in the graph."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from paddlemap.core.builder.emitter import Emitter
from paddlemap.core.onnx_ir.graph import Node
from paddlemap.core.ops.layout_shapes import get_slice_indices
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dtypes import Array
from paddlemap.core.tensors.weights import LazyTensor, Weight

MAX_EXPANDED_ELEMENTS = 1 << 20  # the most elements that folding may expand a constant to
MAX_CONCAT_ELEMENTS = 1 << 24  # the most elements that it may concatenate; repeated concatenation doubles the size
MAX_HELD_BYTES = 1 << 28  # the memory that one export may use to evaluate long chains of lazy tensors eagerly
_EAGER_SIZE = 1024


def _fold_div(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _fold_pow(base: Array, exponent: Array) -> Any:
    if base.dtype.kind in "iu" and (exponent.dtype.kind not in "iu" or (exponent < 0).any()):
        return np.power(base.astype(np.float64), exponent)
    return np.power(base, exponent)


def _fold_slice(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist())):
        axis = i if axes is None else int(axes[i])
        x = x.take(
            np.array(get_slice_indices(x.shape[axis], start, end, 1 if steps is None else int(steps[i])), np.int64),
            axis,
        )
    return x


def _create_reduction_folder(function: Callable[..., Any]) -> Callable[..., Any]:
    def fold_reduction(x: Array, axes: Array | None = None, *, noop_with_empty_axes: int = 0, **_: Any) -> Any:
        reduced_axes = () if axes is None else tuple(axes.tolist())
        return function(x, axis=reduced_axes if reduced_axes or noop_with_empty_axes else None)

    return fold_reduction


def _fold_cumsum(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    x = np.moveaxis(x, axis.item(), 0)[:: -1 if reverse else 1]
    sums = np.cumsum(np.concatenate([np.zeros_like(x[:1]), x[:-1]]) if exclusive else x, 0)
    return np.moveaxis(sums[:: -1 if reverse else 1], 0, axis.item())


def _fold_clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _fold_identity(x: Array, *_: Any, **__: Any) -> Array:
    return x


# Each function takes the inputs and attributes. Its result is converted to the node's dtype and shape.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Cast", "Flatten", "Reshape", "Squeeze", "Unsqueeze"), _fold_identity),
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Clip": _fold_clip,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "ConstantOfShape": lambda shape, value=0: np.full(tuple(shape), np.asarray(value).reshape(())),
    "Cos": np.cos,
    "CumSum": _fold_cumsum,
    "Div": _fold_div,
    "Equal": np.equal,
    "Exp": np.exp,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Floor": np.floor,
    "Gather": lambda x, indices, axis=0: x.take(indices, axis),
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "MatMul": np.matmul,
    "Max": lambda *values: reduce(np.maximum, values),
    "Min": lambda *values: reduce(np.minimum, values),
    "Mod": lambda a, b, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": _fold_pow,
    "Reciprocal": lambda x: 1 / x,
    "ReduceL2": _create_reduction_folder(lambda x, axis: np.sqrt(np.square(x).sum(axis))),
    "ReduceMax": _create_reduction_folder(np.max),
    "ReduceMean": _create_reduction_folder(np.mean),
    "ReduceMin": _create_reduction_folder(np.min),
    "ReduceProd": _create_reduction_folder(np.prod),
    "ReduceSum": _create_reduction_folder(np.sum),
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.round,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sign": np.sign,
    "Sin": np.sin,
    "Slice": _fold_slice,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Sum": lambda *values: reduce(np.add, values),
    "Tanh": np.tanh,
    "Tile": np.tile,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Trilu": lambda x, k=None, upper=1: (np.triu if upper else np.tril)(x, 0 if k is None else k.item()),
    "Where": np.where,
    "Xor": np.logical_xor,
}


def fold_constants(g: Emitter, node: Node) -> list[Array | Weight] | None:
    """Fold a typed node whose inputs are all constant. Large results are lazy tensors."""
    shapes = [shape for value in node.outputs if (shape := dimensions.get_static_shape(value.shape)) is not None]
    functions = _get_fold_functions(node, shapes) if len(shapes) == len(node.outputs) else None
    if functions is None:
        return None
    sources = [None if value is None else value.data for value in node.inputs]
    input_sizes = [source.size for source in sources if source is not None]
    if sum(map(math.prod, shapes)) > max(
        MAX_EXPANDED_ELEMENTS, *input_sizes, min(sum(input_sizes), MAX_CONCAT_ELEMENTS)
    ):
        return None
    lazy_tensors = [
        LazyTensor(value.dtype, shape, f, sources) for value, shape, f in zip(node.outputs, shapes, functions)
    ]
    if max(sum(input_sizes), lazy_tensors[0].size) > _EAGER_SIZE:
        if lazy_tensors[0].steps <= LazyTensor.MAX_STEPS:
            return [*lazy_tensors]
        g.held_bytes += sum(tensor.nbytes for tensor in lazy_tensors)
        if g.held_bytes > MAX_HELD_BYTES:
            return None
    return [tensor.load() for tensor in lazy_tensors]


def _get_fold_functions(node: Node, shapes: list[tuple[int, ...]]) -> list[Callable[..., Any]] | None:
    if node.op == "Split":
        axis = node.attrs.get("axis", 0)
        ends = np.cumsum([shape[axis] for shape in shapes]).tolist()
        return [partial(_fold_split_output, axis, end - shape[axis], end) for shape, end in zip(shapes, ends)]
    if node.op == "Range":
        return [lambda start, _, delta: start + np.arange(shapes[0][0]) * delta]
    if node.op not in _FUNCTIONS or (node.op.startswith("Reduce") and 0 in node.get_input(0).dims):
        return None
    if node.op == "Gather":  # leave an out-of-range index to the runtime: the branch may never run
        size, indices = node.get_input(0).known_size(node.attrs.get("axis", 0)), np.asarray(node.get_input(1).const)
        if ((indices < -size) | (indices >= size)).any():
            return None
    return [partial(_FUNCTIONS[node.op], **node.attrs)]


def _fold_split_output(axis: int, start: int, end: int, x: Array, *_: Any) -> Array:
    return x[(*[slice(None)] * (axis % x.ndim), slice(start, end))].copy()  # a view would keep all of x in memory
