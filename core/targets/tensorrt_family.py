"""What TensorRT 10 and TensorRT-RTX share: their ONNX parser, and so most legalizations and constraints.

Sources: builds with TensorRT-RTX, and docs/operators.md of github.com/onnx/onnx-tensorrt for releases 10.1 and 10.15.
"""

from __future__ import annotations

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, rewrite_rule
from paddlemap.core.passes.legalization.default_attributes import write_default_attributes
from paddlemap.core.passes.legalization.kernel_faults import emit_undilated_convolution
from paddlemap.core.passes.legalization.matmuls import reshape_matmul_operands
from paddlemap.core.passes.legalization.resizing import get_constant_scales
from paddlemap.core.passes.legalization.substitutions import sort_top_k
from paddlemap.core.passes.legalization.unrolling import has_varying_carried_shapes, unroll_shape_changing_loop
from paddlemap.core.targets import conditions
from paddlemap.core.targets.conditions import get_input_rank, has_non_constant_arguments, is_non_constant, uses_dtype
from paddlemap.core.targets.narrow_dtypes import list_float64_constraints
from paddlemap.core.targets.target import (
    CUSTOM,
    EXTRACT_SUBGRAPH,
    NOTE,
    REJECTED,
    Target,
    TargetConstraint,
)
from paddlemap.core.tensors import dimensions, dtypes

_K_LIMIT = 3840
_UNSUPPORTED = (
    "AffineGrid Bernoulli CenterCropPad Col2Im Compress Det MaxRoiPool MaxUnpool MelWeightMatrix Multinomial "
    f"NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss Unique {conditions.BITWISE_OPS} {conditions.SEQUENCE_OPS} "
    f"{conditions.INTEGER_MATMUL_OPS} {conditions.OPTIONAL_OPS} {conditions.TEXT_OPS}"
)
_CONSTANT_AXES = (
    "CumSum ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare Squeeze Unsqueeze"
)


def _is_unusual_resize(node: Node) -> bool:
    attrs = node.attrs
    return bool(
        attrs.get("antialias")
        or attrs.get("coordinate_transformation_mode") in ("tf_crop_and_resize", "half_pixel_symmetric")
        or attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    )


def _has_zero_point(node: Node) -> bool:
    zero = node.get_optional_input(2)
    return zero is not None and any(zero.ints or ())


def _is_dilated(node: Node) -> bool:
    return any(step != 1 for step in node.attrs.get("dilations", ()))


def _has_one_element_per_channel(node: Node) -> bool:
    return set((node.get_input(0).shape or ())[2:]) == {1}


def has_volume_input(node: Node) -> bool:
    return get_input_rank(node) > 4


def _reject_if(ops: str, reason: str, applies: conditions.Condition) -> TargetConstraint:
    return TargetConstraint(REJECTED, ops, f"TensorRT {reason}", applies=applies)


def _has_float_sizes(node: Node) -> bool:
    """Return True if a size is computed from the elements of a float input, as opposed to its dimensions."""
    pending_values, visited_values = node.operands[node.op != "Range" :], set[Value]()
    while pending_values:
        value = pending_values.pop()
        if value.is_constant or value in visited_values:
            continue
        visited_values.add(value)
        if value.node is None and dtypes.is_float(value.dtype):
            return True
        if value.node is not None and value.node.op not in ("Shape", "Size"):
            pending_values += value.node.operands
    return False


@rewrite_rule("ArgMax", "ArgMin", "LogSoftmax", "Softmax")
def compute_vector_as_matrix(rewriter: Rewriter, node: Node) -> Value | None:
    """ArgMax(vector)  =>  ArgMax(vector[None], axis=1)[0], and likewise Softmax"""
    g, x = rewriter.g, node.get_input(0)
    return (
        g.squeeze(g.emit(node.op, [x[None]], node.attrs | {"axis": 1})[0], [0]) if get_input_rank(node) == 1 else None
    )


@rewrite_rule("ConvTranspose")
def dilate_transposed_kernel(rewriter: Rewriter, node: Node) -> Value | None:
    """A strided and dilated ConvTranspose  =>  one whose kernel has zeros between its elements"""
    is_strided = any(stride != 1 for stride in node.attrs.get("strides", ()))
    return emit_undilated_convolution(rewriter.g, node) if is_strided else None


@graph_pass
def remove_default_reduction(graph: Graph, g: Builder) -> None:
    """Omit ScatterND's reduction="none", since TensorRT 10.1 to 10.7 reject the attribute"""
    for node in graph.walk():
        if node.op == "ScatterND" and not node.domain and node.attrs.get("reduction") == "none":
            del node.attrs["reduction"]


def _list_graph_constraints(graph: Graph) -> list[TargetConstraint]:
    divisor, has_dynamic_inputs = _find_image_size_divisor(graph), any(map(_has_dynamic_image_size, graph.inputs))
    profile_constraint = TargetConstraint(
        NOTE,
        "Conv",
        f"its input is downsampled by {divisor} and merged with an upsampled tensor, so their sizes must agree",
        f"Use multiples of {divisor} for the height and width in the profile's min, opt and max shapes.",
        lambda node: node.get_input(0) in graph.inputs,
    )
    float64_constraints = list_float64_constraints("TensorRT", graph)
    return [*float64_constraints, profile_constraint] if has_dynamic_inputs and divisor > 1 else float64_constraints


def _has_dynamic_image_size(x: Value) -> bool:
    return len(x.shape or ()) == 4 and dimensions.get_static_shape(x.dims[2:]) is None


def _find_image_size_divisor(graph: Graph) -> int:
    """Return the largest stride, relative to the input, of a feature map that is upsampled by a constant scale."""
    strides: dict[Value, float] = dict.fromkeys(graph.inputs, 1)
    divisor = 1.0
    for node in graph.nodes:
        stride = max((strides[x] for x in node.operands if x in strides), default=None)
        if stride is None or node.op == "Shape":
            continue
        if node.op in ("AveragePool", "Conv", "MaxPool"):
            stride *= max(node.attrs.get("strides", [1]))
        elif node.op == "ConvTranspose":
            stride /= max(node.attrs.get("strides", [1]))
        elif node.op == "Resize" and (scales := get_constant_scales(node)):
            divisor, stride = max(divisor, stride), stride / max(scales)
        strides.update(dict.fromkeys(node.outputs, stride))
    return int(divisor)


BASE_TARGET = Target(
    "",
    int8_format="layer_inputs",
    opsets=range(9, 21),
    legalizations=[
        unroll_shape_changing_loop,
        sort_top_k,
        (compute_vector_as_matrix, reshape_matmul_operands, dilate_transposed_kernel),
    ],
    final_passes=[write_default_attributes, remove_default_reduction],
    dynamic_shapes=TargetConstraint(
        NOTE, "", "its shape is dynamic", "Build with a min/opt/max profile, or export with {flags}."
    ),
    constraints=[
        TargetConstraint(REJECTED, _UNSUPPORTED, "TensorRT does not support it"),
        TargetConstraint(
            REJECTED,
            "TopK",
            f"TensorRT needs k below {_K_LIMIT}",
            f"Lower k in the model. Or: {EXTRACT_SUBGRAPH}",
            lambda node: (node.get_input(1).scalar or 0) >= _K_LIMIT,
        ),
        TargetConstraint(
            NOTE, "TopK", "k is computed at run time", f"Keep it below {_K_LIMIT}.", has_non_constant_arguments
        ),
        _reject_if(_CONSTANT_AXES, "needs constant axes", has_non_constant_arguments),
        _reject_if("OneHot", "needs a constant depth", lambda node: is_non_constant(node.get_input(1))),
        _reject_if("AveragePool LpPool MaxPool", "has no dilated pooling", _is_dilated),
        _reject_if("MaxPool LayerNormalization", "gives only the first output", lambda node: len(node.outputs) > 1),
        _reject_if("Resize", "has no antialiasing, cropping or aspect ratio policy", _is_unusual_resize),
        _reject_if("InstanceNormalization", "needs more than one element in a channel", _has_one_element_per_channel),
        _reject_if(
            "ScatterElements ScatterND",
            "takes no reduction",
            lambda node: node.attrs.get("reduction", "none") != "none",
        ),
        _reject_if("QuantizeLinear DequantizeLinear", "needs a zero point of 0", _has_zero_point),
        _reject_if("Cast", "casts neither int8 nor int16", lambda node: uses_dtype(node, dtypes.INT8, dtypes.INT16)),
        _reject_if("Range Resize", "cannot take sizes from a float tensor", _has_float_sizes),
        _reject_if("If", "needs branches of equal rank", conditions.has_branches_of_different_rank),
        TargetConstraint(
            REJECTED,
            "Loop",
            "TensorRT needs the carried tensors to keep their shapes",
            applies=has_varying_carried_shapes,
        ),
        TargetConstraint(NOTE, CUSTOM, "it is not a standard operator", "Register a TensorRT plugin of this name."),
    ],
    graph_constraints=_list_graph_constraints,
)
