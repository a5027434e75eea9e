"""Propagate symbolic dimensions through the small integer tensors of shape arithmetic."""

from __future__ import annotations

from collections.abc import Callable

from paddlemap.core.onnx_ir.graph import MAX_ELEMENTS, Elements, Node
from paddlemap.core.ops.layout_shapes import get_elements, get_slice_bounds, get_slice_indices
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.dimensions import Dim, SymbolicDim

PROPAGATED_DTYPES = (dtypes.INT64, dtypes.INT32)
DATA_MOVEMENT_OPS = frozenset({"Cast", "Concat", "Gather", "Reshape", "Shape", "Slice", "Squeeze", "Unsqueeze"})


def propagate_elements(node: Node) -> Elements | None:
    """Return the elements of the node's output: an int, a symbol, or None if unknown or out of the dtype's range."""
    elements, limit = _compute_elements(node), 1 << 8 * node.output.dtype.itemsize - 1
    return elements and tuple(None if isinstance(e, int) and not -limit <= e < limit else e for e in elements)


def _compute_elements(node: Node) -> Elements | None:
    result, x = node.output, node.inputs[0] if node.inputs else None
    length = result.shape and result.shape[0]
    if x is None or result.shape is None or result.rank > 1 or isinstance(length, SymbolicDim) or result.is_sequence:
        return None
    count = length if isinstance(length, int) else 1
    if count > MAX_ELEMENTS or x.is_sequence:
        return None
    if node.op == "Shape":
        return x.dims[node.attrs.get("start") : node.attrs.get("end")]
    if node.op == "Size":
        return None if x.shape is None else (dimensions.multiply_dims(x.shape),)
    if node.op == "Concat":
        return tuple(element for part in node.operands for element in get_elements(part) or ())
    if node.op in _ARITHMETIC and len(node.inputs) == 2:
        a, b = (value.elements for value in node.operands)
        if a is None or b is None:
            return None
        pairs = zip(a * count if len(a) == 1 else a, b * count if len(b) == 1 else b)
        return tuple(None if p is None or q is None else _ARITHMETIC[node.op](p, q) for p, q in pairs)
    return None if x.elements is None else _rearrange_elements(node, x.elements, count)


def _rearrange_elements(node: Node, elements: Elements, count: int) -> Elements | None:
    if node.op in ("Cast", "Reshape", "Squeeze", "Unsqueeze"):
        return elements
    if node.op == "Expand":
        return elements * count if len(elements) == 1 else elements
    if node.op == "Gather" and (indices := node.get_input(1).ints) is not None:
        return tuple(elements[index] for index in indices)
    if node.op == "Slice" and (bounds := get_slice_bounds(node)):
        _, start, end, step = bounds[0]
        if isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
            return tuple(elements[index] for index in get_slice_indices(len(elements), start, end, step))
    if node.op == "ReduceProd" and count == 1 and all(e is not None and _is_size(e) for e in elements):
        return (dimensions.multiply_dims(e for e in elements if e is not None),)
    return None


def _is_size(*dims: Dim) -> bool:
    return all(isinstance(dim, SymbolicDim) or 0 <= dim < 2**31 for dim in dims)


def _subtract_dims(a: Dim, b: Dim) -> Dim | None:
    if a == b:
        return 0
    return a - b if isinstance(a, int) and isinstance(b, int) and _is_size(a, b) else a if b == 0 else None


def _compute_modulo(a: Dim, b: Dim) -> Dim | None:
    if not _is_size(a, b) or b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return a % b
    return (
        0
        if isinstance(a, SymbolicDim) and isinstance(b, int) and a.factor % b == 0
        else dimensions.derive_dim("mod", a, b, allow_zero=True)
    )


_ARITHMETIC: dict[str, Callable[[Dim, Dim], Dim | None]] = {
    "Add": lambda a, b: dimensions.sum_dims([a, b]) if _is_size(a, b) else None,
    "Sub": _subtract_dims,
    "Mul": lambda a, b: dimensions.multiply_dims([a, b]) if _is_size(a, b) else None,
    "Div": lambda a, b: dimensions.divide_dims(a, b) if _is_size(a, b) and b != 0 else None,
    "Mod": _compute_modulo,
}
