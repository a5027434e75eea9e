"""Shape inference for elementwise operators, reductions, matmuls and sliding windows."""

from __future__ import annotations

from collections.abc import Iterable

from paddlemap.core.errors import Unsupported
from paddlemap.core.onnx_ir.graph import Node
from paddlemap.core.ops.inference import Type, register_inference
from paddlemap.core.ops.schemas import ATTRIBUTES_TO_INPUTS
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.dimensions import Dim, Shape

UNARY = (
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish "
    "LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh "
    "ThresholdedRelu"
).split()
ARITHMETIC = "Add Sub Mul Div Mod Pow Max Min Sum Mean And Or Xor BitwiseAnd BitwiseOr BitwiseXor BitShift".split()
COMPARISONS = ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]
REDUCTIONS = [op for op in ATTRIBUTES_TO_INPUTS if op.startswith("Reduce")]
_DEFAULT_AXES = {"Softmax": -1, "LogSoftmax": -1, "LayerNormalization": -1, "ScatterElements": 0, "Trilu": -2}


def broadcast_shapes(shapes: Iterable[Shape | None]) -> Shape | None:
    result: Shape = ()
    for shape in shapes:
        if shape is None:
            return None
        if not result:
            result = shape
        elif shape and shape != result:
            rank_difference = len(shape) - len(result)
            pairs = zip((1,) * rank_difference + result, (1,) * -rank_difference + shape)
            try:
                result = tuple([a if a == b or b == 1 else _broadcast_dim(a, b) for a, b in pairs])
            except ValueError:
                raise Unsupported(
                    f"shapes {dimensions.format_shape(result)} and {dimensions.format_shape(shape)} do not fit"
                ) from None
    return result


def _broadcast_dim(a: Dim, b: Dim) -> Dim:
    if a == 1:
        return b
    if isinstance(a, int):
        if isinstance(b, int):
            raise ValueError
        return a
    if isinstance(b, int):
        return b
    # A multiple of a symbol is never 1, so the other dimension is the one that broadcasts.
    return a if a.factor > 1 else b if b.factor > 1 else dimensions.broadcast_symbolic_dims(a, b)


@register_inference(
    *UNARY, "Clip", "PRelu", "Softmax", "LogSoftmax", "CumSum", "Trilu", "Identity", "InstanceNormalization"
)
@register_inference("ScatterElements", "ScatterND", "LRN", "RMSNormalization")
def _infer_same_as_input(node: Node) -> Type:
    x = node.get_input(0)
    if x.shape is not None and node.op in _DEFAULT_AXES:
        x.normalize_axis(node.attrs.get("axis", _DEFAULT_AXES[node.op]))
    return Type(x.dtype, x.shape, x.is_sequence)


@register_inference("BatchNormalization", "LayerNormalization")
def _infer_normalization(node: Node) -> Type | None:
    return _infer_same_as_input(node) if len(node.outputs) == 1 else None  # type: ignore[return-value]


@register_inference(*ARITHMETIC)
def _infer_arithmetic(node: Node) -> Type:
    return Type(node.get_input(0).dtype, broadcast_shapes([value.shape for value in node.operands]))


@register_inference(*COMPARISONS, "IsNaN", "IsInf")
def _infer_predicate(node: Node) -> Type:
    return Type(dtypes.BOOL, broadcast_shapes([value.shape for value in node.operands]))


@register_inference("Where")
def _infer_where(node: Node) -> Type:
    return Type(node.get_input(1).dtype, broadcast_shapes([value.shape for value in node.operands]))


@register_inference("Cast")
def _infer_cast(node: Node) -> Type:
    return Type(dtypes.from_onnx(node.attrs["to"]), node.get_input(0).shape)


@register_inference(*REDUCTIONS)
def _infer_reduction(node: Node) -> Type:
    x, axes_input = node.get_input(0), node.get_optional_input(1)
    axes, keepdims = [] if axes_input is None else axes_input.ints, node.attrs.get("keepdims", 1)
    if axes == [] and node.attrs.get("noop_with_empty_axes"):
        return Type(x.dtype, x.shape)
    if x.shape is None:
        return Type(x.dtype, () if axes == [] and not keepdims else None)
    if axes is None:
        count = dimensions.multiply_dims(node.get_input(1).dims)
        rank = x.rank if keepdims else x.rank - count if isinstance(count, int) else None
        return Type(x.dtype, None if rank is None else dimensions.create_dynamic_shape(rank))
    reduced = {x.normalize_axis(axis) for axis in axes} or range(x.rank)
    return Type(
        x.dtype, tuple(1 if i in reduced else dim for i, dim in enumerate(x.shape) if keepdims or i not in reduced)
    )


@register_inference("ArgMax", "ArgMin")
def _infer_arg_extreme(node: Node) -> Type:
    x = node.get_input(0)
    if x.shape is None:
        return Type(dtypes.INT64, None)
    axis = x.normalize_axis(node.attrs.get("axis", 0))
    return Type(dtypes.INT64, (*x.shape[:axis], *(1,) * node.attrs.get("keepdims", 1), *x.shape[axis + 1 :]))


@register_inference("TopK")
def _infer_top_k(node: Node) -> list[Type]:
    x, (k, *extra_elements) = node.get_input(0), node.get_input(1).elements or (None,)
    if extra_elements:
        raise Unsupported("k must be one number")
    shape = x.shape
    if shape is not None:
        axis = x.normalize_axis(node.attrs.get("axis", -1))
        if isinstance(k, int) and (k < 0 or (isinstance(size := shape[axis], int) and k > size)):
            raise Unsupported(f"k = {k} is out of range for axis {axis} of {x}")
        shape = (*shape[:axis], dimensions.create_unique_dim() if k is None else k, *shape[axis + 1 :])
    return [Type(x.dtype, shape), Type(dtypes.INT64, shape)]


@register_inference("MatMul")
def _infer_matmul(node: Node) -> Type:
    a, b = node.operands
    if a.shape is None or b.shape is None:
        return Type(a.dtype, None)
    contracted_dims = (*a.shape[-1:], *b.shape[-2:][:1])
    if len(contracted_dims) < 2 or (
        dimensions.get_static_shape(contracted_dims) and contracted_dims[0] != contracted_dims[1]
    ):
        raise Unsupported(f"{a} and {b} cannot be multiplied")
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]]) or ()
    return Type(a.dtype, (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ())))


@register_inference("GlobalAveragePool", "GlobalMaxPool")
def _infer_global_pool(node: Node) -> Type:
    x = node.get_input(0)
    return Type(x.dtype, x.shape and (*x.shape[:2], *(1,) * (x.rank - 2)))


@register_inference("Conv", "MaxPool", "AveragePool", "LpPool")
def _infer_sliding_window(node: Node) -> list[Type] | None:
    x, attrs = node.get_input(0), node.attrs
    if x.shape is None:
        return None
    spatial_rank, channels, kernel = x.rank - 2, x.shape[1:2], attrs.get("kernel_shape", ())
    if node.op == "Conv":
        weight = node.get_input(1)
        if weight.shape is None:
            return None
        expected_channels = dimensions.multiply_dims([attrs.get("group", 1), *weight.shape[1:2]])
        if weight.rank != x.rank or (
            dimensions.get_static_shape((expected_channels, *channels)) and (expected_channels,) != channels
        ):
            raise Unsupported(f"the weight {weight} is incompatible with the input {x}")
        channels, kernel = weight.shape[:1], dimensions.get_static_shape(weight.shape[2:]) or ()
    strides, dilations = attrs.get("strides", (1,) * spatial_rank), attrs.get("dilations", (1,) * spatial_rank)
    pads = attrs.get("pads", (0, 0) * spatial_rank)
    if not 0 < spatial_rank == len(kernel) == len(strides) == len(dilations) == len(pads) / 2 or min(strides) < 1:
        return None
    is_same_padding = attrs.get("auto_pad", "").startswith("SAME")
    spatial = []
    for i, size in enumerate(x.shape[2:]):
        size_offset = -1 if is_same_padding else pads[i] + pads[i + spatial_rank] - dilations[i] * (kernel[i] - 1) - 1
        is_ceil_mode = attrs.get("ceil_mode") and not is_same_padding
        size_offset += strides[i] - 1 if is_ceil_mode else 0
        if isinstance(size, int) and size + size_offset < 0 < size:
            raise Unsupported(f"the window {list(kernel)} is larger than the padded input {x}")
        windows = _count_windows(size, size_offset + strides[i], strides[i])
        if is_ceil_mode:
            last_start = (
                (size + size_offset) // strides[i] * strides[i] - size if isinstance(size, int) else size_offset
            )
            if last_start >= pads[i]:  # opsets and runtimes differ on whether a window may start in the end padding
                windows = dimensions.create_unique_dim()
        spatial.append(windows)
    shape = (x.shape[0], *channels, *spatial)
    return [Type(x.dtype, shape), Type(dtypes.INT64, shape)][: len(node.outputs)]


def _count_windows(size: Dim, offset: int, stride: int) -> Dim:
    """(size + offset) // stride"""
    if not isinstance(size, int) and size.factor % stride == 0 and 0 <= offset < stride:
        offset = 0
    return dimensions.divide_dims(dimensions.sum_dims([size, offset]), stride)


@register_inference("ConvTranspose")
def _infer_conv_transpose(node: Node) -> Type | None:
    x, weight, attrs = node.get_input(0), node.get_input(1), node.attrs
    if x.shape is None or weight.shape is None or {"auto_pad", "output_shape"} & attrs.keys():
        return None
    spatial_rank, kernel = x.rank - 2, dimensions.get_static_shape(weight.shape[2:]) or ()
    strides, dilations = attrs.get("strides", (1,) * spatial_rank), attrs.get("dilations", (1,) * spatial_rank)
    pads, output_padding = attrs.get("pads", (0, 0) * spatial_rank), attrs.get("output_padding", (0,) * spatial_rank)
    if not 0 < spatial_rank == len(kernel) == len(strides) == len(dilations) == len(output_padding) == len(pads) / 2:
        return None
    spatial = []
    for i, size in enumerate(x.shape[2:]):
        size_offset = (
            dilations[i] * (kernel[i] - 1) + 1 + output_padding[i] - pads[i] - pads[i + spatial_rank] - strides[i]
        )
        spatial.append(dimensions.sum_dims([dimensions.multiply_dims([size, strides[i]]), size_offset]))
    return Type(x.dtype, (x.shape[0], dimensions.multiply_dims([weight.shape[1], attrs.get("group", 1)]), *spatial))


@register_inference("GridSample")
def _infer_grid_sample(node: Node) -> Type | None:
    x, grid = node.operands
    return None if x.shape is None or grid.shape is None else Type(x.dtype, (*x.shape[:2], *grid.shape[1:-1]))


@register_inference("DeformConv")
def _infer_deform_conv(node: Node) -> Type | None:
    x, weight, offset = (node.get_input(index).shape for index in range(3))
    return Type(node.get_input(0).dtype, (x[0], weight[0], *offset[2:])) if x and weight and offset else None


@register_inference("NonMaxSuppression")
def _infer_nms(node: Node) -> Type:
    return Type(dtypes.INT64, (dimensions.create_unique_dim(), 3))


@register_inference("Resize", "Upsample")
def _infer_resize(node: Node) -> Type | None:
    x, target = node.get_input(0), node.get_optional_input(3)
    scales = node.get_optional_input(1 if len(node.inputs) == 2 else 2)  # before opset 11 there was no `roi` input
    if x.shape is None or {"axes", "keep_aspect_ratio_policy"} & node.attrs.keys():
        return None
    if target is not None:
        output_dims = target.elements or (None,) * x.rank
        return Type(x.dtype, tuple(dimensions.create_unique_dim() if dim is None else dim for dim in output_dims))
    factors = None if scales is None else scales.const
    if factors is None or len(factors) != x.rank or not all(0 < factor < 1 << 24 for factor in factors):
        return None
    return Type(x.dtype, tuple(_scale_dim(dim, factor) for dim, factor in zip(x.shape, factors)))


def _scale_dim(dim: Dim, factor: float) -> Dim:
    if factor == int(factor):
        return dimensions.multiply_dims([dim, int(factor)])
    # The runtime multiplies in float32.
    return (
        int(dtypes.FLOAT32.type(dim) * factor)
        if isinstance(dim, int)
        else dimensions.derive_dim(f"times {factor}", dim)
    )
