"""Convert a node from the file's opset to the builder's form, where their semantics differ."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.errors import NeedsOpset, Unsupported
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.ops.inference import Type
from paddlemap.core.ops.schemas import ATTRIBUTES_TO_INPUTS
from paddlemap.core.ops.shapes import REDUCTIONS
from paddlemap.core.tensors import dtypes

# A rule takes the original node, the file's opset and the output count. None keeps the node verbatim.
type Rule = "Callable[[Builder, Node, int, int], list[Value] | None]"
RULES: dict[str, Rule] = {}
_FOLDED_CAST_SIZE = 1024
_VECTORS = {  # the inputs that must have rank 1
    **dict.fromkeys(("Expand", "Pad", "Reshape", "Split", "Tile", "TopK", "Upsample", *REDUCTIONS), (1,)),
    "ConstantOfShape": (0,),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}
_REDEFINED = {
    "BatchNormalization": (9, 14), "DFT": (20,), "Dropout": (10, 12), "GridSample": (20,), "GroupNormalization": (21,),
    "HammingWindow": (29,), "Hardmax": (13,), "LogSoftmax": (13,), "Resize": (11, 13), "RoiAlign": (16,), "Scan": (9,),
    "Scatter": (11,), "Softmax": (13,), "Split": (18,), "Upsample": (10,),
}  # fmt: skip


def register_conversion(*ops: str) -> Callable[[Rule], Rule]:
    def add_rule(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return add_rule


def convert_node(g: Builder, node: Node, opset: int, output_count: int) -> list[Value] | None:
    vectors = (node.get_optional_input(index) for index in _VECTORS.get(node.op, ()))
    if any(value is not None and value.shape is not None and value.rank != 1 for value in vectors):
        return None  # leave the error to the runtime, as the branch may never run
    if node.attrs.get("auto_pad") == "NOTSET":
        del node.attrs["auto_pad"]
    since, names = ATTRIBUTES_TO_INPUTS.get(node.op, (0, ()))
    if opset < since:
        for name in names:
            attribute = node.attrs.pop(name, None)
            dtype = {"scales": dtypes.FLOAT32}.get(name, dtypes.INT64)
            dtype = node.get_input(0).dtype if name in ("min", "max", "value") else dtype
            node.inputs.append(None if attribute is None else g.const([attribute] if name == "k" else attribute, dtype))
    return RULES.get(node.op, _emit_same_operator)(g, node, opset, output_count)


def _emit_same_operator(g: Builder, node: Node, opset: int, output_count: int) -> list[Value]:
    return g.emit(node.op, node.inputs, node.attrs, output_count)


def _is_empty(value: Value | None) -> bool:
    return value is not None and value.shape == (0,)


@register_conversion("Softmax", "LogSoftmax", "Hardmax")
def _convert_softmax(g: Builder, node: Node, opset: int, output_count: int) -> list[Value] | None:
    """Before opset 13 these worked on all the axes from `axis` on, as one."""
    x, axis = node.get_input(0), node.attrs.get("axis", 1 if opset < 13 else -1)
    if x.shape is None and g.opset < 13:
        return None
    if opset >= 13 or axis == -1 or (x.shape is not None and x.normalize_axis(axis) == x.rank - 1):
        return g.emit(node.op, [x], {"axis": axis})
    if g.opset == opset:
        return None
    return [g.reshape(g.emit(node.op, [g.Flatten(x, axis=axis)], {"axis": 1})[0], g.Shape(x))]


@register_conversion("Clip")
def _convert_clip(g: Builder, node: Node, opset: int, output_count: int) -> list[Value]:
    x = node.get_input(0)
    if opset < 11:  # an absent bound was the largest float32
        largest = float(np.finfo(np.float32).max)
        node.inputs[1:] = [g.const_like(s * largest, x) if b is None else b for s, b in zip((-1, 1), node.inputs[1:])]
    elif (
        g.opset < 11
        and (low := node.get_optional_input(1)) is not None
        and (high := node.get_optional_input(2)) is not None
    ):
        node.inputs[1] = g.Min(low, high)  # crossed bounds were an error
    return _emit_same_operator(g, node, opset, output_count)


@register_conversion("Mod")
def _convert_mod(g: Builder, node: Node, opset: int, output_count: int) -> list[Value]:
    if g.opset < opset and dtypes.is_float(node.get_input(0).dtype) and not node.attrs.get("fmod"):
        raise NeedsOpset(opset, "a remainder of floats with the divisor's sign")
    return _emit_same_operator(g, node, opset, output_count)


@register_conversion("Pow")
def _convert_pow(g: Builder, node: Node, opset: int, output_count: int) -> list[Value]:
    if g.opset < 12 and node.get_input(0).dtype != node.get_input(1).dtype:
        raise NeedsOpset(12, "a power of another dtype")
    return _emit_same_operator(g, node, opset, output_count)


@register_conversion("Pad")
def _convert_pad(g: Builder, node: Node, opset: int, output_count: int) -> list[Value]:
    if node.attrs.get("mode") == "wrap" and g.opset < 19 <= opset:
        raise NeedsOpset(19, "Pad that wraps")
    return _emit_same_operator(g, node, opset, output_count)


@register_conversion(*REDUCTIONS)
def _convert_reduction(g: Builder, node: Node, opset: int, output_count: int) -> list[Value] | None:
    axes = node.get_optional_input(1)
    if axes is not None and not axes.is_constant and not (axes.shape and isinstance(axes.shape[0], int)):
        return None  # it may be empty, which means all axes or none
    if axes is None or _is_empty(axes):
        node.inputs[1:] = []
        if node.attrs.get("noop_with_empty_axes"):
            is_plain = node.op in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
            return [node.get_input(0)] if is_plain else None
    elif axes.is_constant:
        node.attrs.pop("noop_with_empty_axes", None)
    if node.op == "ReduceMax" and node.get_input(0).dtype == dtypes.BOOL and g.opset != opset:
        node.inputs[0] = g.cast(node.get_input(0), dtypes.FLOAT32)  # an empty maximum is -inf, which must be False
        return [_emit_same_operator(g, node, opset, output_count)[0] > 0]
    return _emit_same_operator(g, node, opset, output_count)


@register_conversion("Squeeze")
def _convert_squeeze(g: Builder, node: Node, opset: int, output_count: int) -> list[Value] | None:
    """Runtimes differ on what an empty list of axes means."""
    return None if _is_empty(node.get_optional_input(1)) else _emit_same_operator(g, node, opset, output_count)


@register_conversion("Split")
def _convert_split(g: Builder, node: Node, opset: int, output_count: int) -> list[Value]:
    x, axis = node.get_input(0), node.attrs.get("axis", 0)
    if node.get_optional_input(1) is None or _is_empty(node.get_optional_input(1)):
        node.inputs[1:] = []
        if opset < 18 <= g.opset:
            node.attrs["num_outputs"] = output_count
        elif g.opset < 18 <= opset:  # the last piece may be shorter
            size = g.size(x, axis)
            step = (size + (output_count - 1)) // output_count
            return g.split(x, [*[step] * (output_count - 1), size - step * (output_count - 1)], axis)
    return _emit_same_operator(g, node, opset, output_count)


@register_conversion("Shape")
def _convert_shape(g: Builder, node: Node, opset: int, output_count: int) -> list[Value]:
    if node.attrs and g.opset < 15:
        return [g.Shape(node.get_input(0))[node.attrs.get("start") : node.attrs.get("end")]]
    return _emit_same_operator(g, node, opset, output_count)


@register_conversion("Cast", "CastLike")
def _convert_cast(g: Builder, node: Node, opset: int, output_count: int) -> list[Value]:
    """The other attributes apply only to float8, which is copied verbatim."""
    x = node.get_input(0)
    dtype = node.get_input(1).dtype if node.op == "CastLike" else dtypes.from_onnx(node.attrs["to"])
    if x.data is not None and x.data.size > _FOLDED_CAST_SIZE and dtype.itemsize > x.dtype.itemsize:
        # The weight is stored in a narrow dtype deliberately, so the Cast must not be folded.
        return g.append_node(Node("Cast", [x], {"to": dtypes.to_onnx(dtype)}, g.layer), [Type(dtype, x.shape)])
    return [g.cast(x, dtype)]


@register_conversion("Dropout")
def _convert_dropout(g: Builder, node: Node, opset: int, output_count: int) -> list[Value] | None:
    training_mode = node.get_optional_input(2)
    return [node.get_input(0)] if output_count == 1 and (training_mode is None or training_mode.scalar == 0) else None


@register_conversion("BatchNormalization")
def _convert_batch_normalization(g: Builder, node: Node, opset: int, output_count: int) -> list[Value] | None:
    is_plain = output_count == 1 and not node.attrs.pop("training_mode", 0) and node.attrs.pop("spatial", 1)
    is_mixed = len({value.dtype for value in node.operands}) > 1
    return _emit_same_operator(g, node, opset, output_count) if is_plain and not is_mixed else None


@register_conversion("Gemm")
def _convert_gemm(g: Builder, node: Node, opset: int, output_count: int) -> list[Value]:
    if g.opset < 29 <= opset and len(node.get_input(0).shape or ()) != 2:
        raise NeedsOpset(29, "Gemm whose first input is not a matrix")
    if g.opset < 11 and node.get_optional_input(2) is None:
        node.inputs[2:] = [g.const_like(0, node.get_input(0))]
    return _emit_same_operator(g, node, opset, output_count)


@register_conversion("Scatter")
def _convert_scatter(g: Builder, node: Node, opset: int, output_count: int) -> list[Value]:
    return g.emit("ScatterElements", node.inputs, node.attrs)


@register_conversion("ScatterElements", "ScatterND")
def _convert_scatter_reduction(g: Builder, node: Node, opset: int, output_count: int) -> list[Value] | None:
    reduction = node.attrs.get("reduction", "none")
    if g.opset < (since := {"max": 18, "min": 18, "mean": 29}.get(reduction, 0)) <= opset:
        raise NeedsOpset(since, f"{node.op} with reduction={reduction}")
    return None if reduction == "mean" else _emit_same_operator(g, node, opset, output_count)


@register_conversion("QuantizeLinear", "DequantizeLinear")
def _convert_quantization(g: Builder, node: Node, opset: int, output_count: int) -> list[Value]:
    if g.opset < 13 <= opset and node.get_input(1).shape not in ((), (1,)):
        raise NeedsOpset(13, f"{node.op} with one scale per channel")
    if g.opset < 13 <= opset:
        node.attrs.pop("axis", None)
        node.inputs[1:] = [None if value is None else g.as_scalar(value) for value in node.inputs[1:]]
    # Computing in a wider dtype, as the builder would, changes where the result saturates or how it rounds.
    for since, new_dtypes in ((21, ("int16", "uint16")), (19, ("float16", "bfloat16"))):
        if g.opset < since <= opset and (
            used_dtypes := [v.dtype.name for v in node.operands if v.dtype.name in new_dtypes]
        ):
            raise NeedsOpset(since, f"{node.op} on {used_dtypes[0]}")
    return _emit_same_operator(g, node, opset, output_count)


@register_conversion("HammingWindow")
def _convert_hamming_window(g: Builder, node: Node, opset: int, output_count: int) -> list[Value] | None:
    """Opset 29 made the coefficients attributes, with other defaults."""
    if opset >= 29:
        return None
    if g.opset >= 29:
        node.attrs.update(alpha=25 / 46, beta=21 / 46)
    return _emit_same_operator(g, node, opset, output_count)


@register_conversion("MeanVarianceNormalization")
def _convert_mean_variance_normalization(g: Builder, node: Node, opset: int, output_count: int) -> list[Value] | None:
    """Before opset 29, ONNX Runtime adds no epsilon, and gives NaN where the variance is 0."""
    return None if opset >= 29 else _emit_same_operator(g, node, opset, output_count)


@register_conversion("Swish")
def _convert_swish(g: Builder, node: Node, opset: int, output_count: int) -> list[Value]:
    """ONNX Runtime expands this function only at opset 24."""
    x = node.get_input(0)
    return (
        _emit_same_operator(g, node, opset, output_count)
        if g.opset == opset
        else [x * g.Sigmoid(x * node.attrs.get("alpha", 1.0))]
    )


@register_conversion("RoiAlign")
def _convert_roi_align(g: Builder, node: Node, opset: int, output_count: int) -> list[Value]:
    node.attrs.setdefault("coordinate_transformation_mode", "output_half_pixel" if opset < 16 else "half_pixel")
    return _emit_same_operator(g, node, opset, output_count)


@register_conversion("GridSample")
def _convert_grid_sample(g: Builder, node: Node, opset: int, output_count: int) -> list[Value]:
    if g.opset < 20 <= opset and node.get_input(0).rank != 4:
        raise NeedsOpset(20, "GridSample on other than images")
    if (mode := node.attrs.get("mode", "nearest").removeprefix("bi")) != "nearest":
        node.attrs["mode"] = mode if g.opset >= 20 else f"bi{mode}"
    return _emit_same_operator(g, node, opset, output_count)


@register_conversion("DFT", "GroupNormalization")
def _keep_verbatim(g: Builder, node: Node, opset: int, output_count: int) -> None:
    """Later opsets read the same arguments differently."""


@register_conversion("Upsample", "Resize")
def _convert_resize(g: Builder, node: Node, opset: int, output_count: int) -> list[Value] | None:
    x, attrs = node.get_input(0), node.attrs
    if opset < 11:
        factors = node.get_input(1)
        if g.opset < 11:
            if g.opset < 10 <= opset:
                raise NeedsOpset(10, "Resize")
            return g.emit("Upsample" if g.opset < 10 else "Resize", [x, factors], attrs)
        is_upsampling = node.op == "Upsample" or (factors.const is not None and (factors.const >= 1).all())
        if attrs.get("mode", "nearest") == "nearest" and not is_upsampling:
            raise Unsupported("opset 10 does not say which neighbour is the nearest when an image shrinks")
        node.op, node.inputs = "Resize", [x, None, factors]
        attrs.update(coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    elif g.opset < 11:
        raise NeedsOpset(11, "this Resize")
    mode = attrs.get("coordinate_transformation_mode")
    if mode == "half_pixel_symmetric" and g.opset < 19 <= opset:
        raise NeedsOpset(19, f"Resize with {mode}")
    if mode == "tf_half_pixel_for_nn" and opset < 13 <= g.opset:
        raise Unsupported(f"opset 13 dropped {mode}")
    empty_input = g.const([], dtypes.FLOAT32) if g.opset < 13 else None
    roi, scales, target = (
        None if _is_empty(node.get_optional_input(i)) else node.get_optional_input(i) for i in (1, 2, 3)
    )
    node.inputs = [x, empty_input if roi is None else roi, empty_input if scales is None else scales, target]
    return _emit_same_operator(g, node, opset, output_count)


def has_semantic_change(op: str, old: int, new: int) -> bool:
    """Return True if the semantics of `op` change between opsets `old` and `new`."""
    return any(old < opset <= new for opset in (ATTRIBUTES_TO_INPUTS.get(op, (0,))[0], *_REDEFINED.get(op, ())))
