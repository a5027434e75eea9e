"""Node predicates and operator groups that several targets use."""

from __future__ import annotations

from collections.abc import Callable

from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.passes.analysis.integer_ranges import get_data_operands
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.dtypes import DType

type Condition = Callable[[Node], object]
FIX_SHAPES = "Make them static with {flags} (a number in place of any SIZE)."
SEQUENCE_OPS = (
    "ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength "
    "SequenceMap SplitToSequence"
)
OPTIONAL_OPS = "Optional OptionalGetElement OptionalHasElement"
TEXT_OPS = "ImageDecoder RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer"
RANDOM_OPS = "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
BITWISE_OPS = "BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor"
INTEGER_MATMUL_OPS = "ConvInteger DynamicQuantizeLinear MatMulInteger QLinearConv QLinearMatMul"
PAD_PROPOSALS = "Faster R-CNN exports without it if --input-shape makes every input static."


def contains_nms(node: Node) -> bool:
    return any(nested.op == "NonMaxSuppression" for nested in node.subgraphs[0].walk())


def is_non_constant(value: Value | None) -> bool:
    return value is not None and not value.is_constant


def has_non_constant_arguments(node: Node) -> bool:
    """Return True if an input after the first, such as axes or bounds, is not constant."""
    return any(map(is_non_constant, node.inputs[1:]))


def get_input_rank(node: Node) -> int:
    """Return the rank of the first input of `node`, or 0 for an unknown rank."""
    return len(node.get_input(0).shape or ())


def get_axis_size(node: Node, default_axis: int) -> int | None:
    """Return the first input's dimension along the node's axis, if it is static."""
    shape = node.get_input(0).shape
    size = shape[node.attrs.get("axis", default_axis)] if shape else None
    return size if isinstance(size, int) else None


def uses_dtype(node: Node, *dtypes_to_find: DType) -> bool:
    return any(value.dtype in dtypes_to_find for value in (*node.operands, *node.outputs))


def computes_on_int64(node: Node) -> bool:
    """Shapes and axes, for which ONNX allows no other dtype, do not count."""
    indices = node.operands[1:2] if node.op.startswith(("Gather", "Scatter")) else []
    return any(value.dtype == dtypes.INT64 for value in (*get_data_operands(node), *indices))


def has_data_dependent_shape(node: Node) -> bool:
    """Return True if the node has static input shapes and a data-dependent output shape."""
    has_static_inputs = all(dimensions.get_static_shape(value.shape) is not None for value in node.operands)
    return has_static_inputs and any(dimensions.get_static_shape(value.shape) is None for value in node.outputs)


def has_branches_of_different_rank(node: Node) -> bool:
    pairs = zip(*(branch.outputs for branch in node.subgraphs))
    return any(a.shape is not None and b.shape is not None and a.rank != b.rank for a, b in pairs)
