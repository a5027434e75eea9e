"""Legalize a node for the export's opset and the available kernels, or report the opset that it needs."""

from __future__ import annotations

from collections.abc import Mapping

from paddlemap.core.builder import decompositions, float64
from paddlemap.core.builder.decompositions import Rule
from paddlemap.core.builder.tensor_builder import TensorBuilder
from paddlemap.core.errors import NeedsOpset, Unsupported
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.ops.schemas import ATTRIBUTES_TO_INPUTS, Schema, find_first_opset, get_canonical_schema, get_schema
from paddlemap.core.tensors import dtypes
from paddlemap.core.tensors.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    DType,
)

# The dtypes that represent each dtype exactly, in order of preference.
_LOSSLESS_PROMOTIONS: dict[DType, tuple[DType, ...]] = {
    BOOL: (UINT8, INT32, INT64, FLOAT32),
    UINT8: (INT32, INT64, FLOAT32),
    INT8: (INT32, INT64, FLOAT32),
    INT16: (INT32, INT64, FLOAT32),
    INT32: (INT64, FLOAT64),
    FLOAT16: (FLOAT32,),
    BFLOAT16: (FLOAT32,),
}
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
# Attributes whose default differs from the behavior of the opsets that lack them.
_CHANGED_DEFAULTS = {("RoiAlign", "coordinate_transformation_mode"): "output_half_pixel"}


def legalize_node(g: TensorBuilder, node: Node) -> list[Value] | None:
    """Return the values that replace `node`, or None if it is already legal."""
    op_schema = get_schema(node.op, g.opset)
    try:
        if op_schema is None:
            raise _create_opset_error(node.op, find_first_opset(node.op, start=g.opset), node.op)
        _check_arguments(node, op_schema)
        unsupported_dtypes = _find_unsupported_dtypes(node, op_schema)
    except Unsupported:
        if (replacements := _decompose_node(g, node)) is None:
            raise
        return replacements
    if (unsupported_dtypes or node.op in g.avoid) and (replacements := _decompose_node(g, node)) is not None:
        return replacements
    if FLOAT64 in unsupported_dtypes.values() and (replacements := _decompose_node(g, node, float64.RULES)) is not None:
        return replacements
    if unsupported_dtypes:
        return _promote_operands(g, node, op_schema, unsupported_dtypes)
    if node.op == "MatMul" and _is_matrix_by_vector(*node.operands):
        # ONNX Runtime fuses a Transpose into the matrix, and then ignores it if the other operand is a vector.
        return [g.squeeze(g.MatMul(node.get_input(0), node.get_input(1)[:, None]), [node.get_input(0).rank - 1])]
    return _legalize_before_opset_13(g, node) if g.opset < 13 else None


def _is_matrix_by_vector(a: Value, b: Value) -> bool:
    return a.node is not None and len(a.shape or ()) > 1 and len(b.shape or ()) == 1


def _create_opset_error(op: str, opset: int | None, reason: str) -> Unsupported:
    return NeedsOpset(opset, reason) if opset else Unsupported(f"no opset from this one on has {reason}")


def _decompose_node(
    g: TensorBuilder, node: Node, rules: Mapping[str, Rule] = decompositions.RULES
) -> list[Value] | None:
    rule = rules.get(node.op) if len(node.outputs) == 1 else None
    result = None if rule is None else rule(g, *node.inputs, **node.attrs)
    return None if result is None else [result]


def _check_arguments(node: Node, op_schema: Schema) -> None:
    op = node.op
    for name in [name for name in node.attrs if name not in op_schema.attribute_types]:
        since = find_first_opset(op, lambda later, name=name: name in later.attribute_types, op_schema.opset)  # type: ignore[misc]
        if since is None:
            raise TypeError(f"{op} has no attribute {name!r} at opset {op_schema.opset}")
        if node.attrs[name] != _CHANGED_DEFAULTS.get((op, name), get_canonical_schema(op, since).defaults.get(name)):
            raise NeedsOpset(since, f"{name} of {op}")
        del node.attrs[name]
    since, names = ATTRIBUTES_TO_INPUTS.get(op, (0, ()))
    if op_schema.opset < since:
        for name, value in zip(names, node.inputs[1:]):
            if value is not None and not (value.is_constant and name in op_schema.attribute_types):
                raise NeedsOpset(since, f"{'' if value.is_constant else 'run-time '}{name} of {op}")
    elif not op_schema.min_inputs <= len(node.inputs) <= op_schema.max_inputs:
        count = len(node.inputs)
        later = find_first_opset(op, lambda later: later.min_inputs <= count <= later.max_inputs, op_schema.opset)
        raise NeedsOpset(later, f"{op} with {count} inputs") if later else TypeError(f"{op} cannot take {count} inputs")


def _find_unsupported_dtypes(node: Node, op_schema: Schema) -> dict[str, DType]:
    unsupported_dtypes = {}
    inputs = node.inputs[:1] if op_schema.opset < ATTRIBUTES_TO_INPUTS.get(node.op, (0,))[0] else node.inputs
    for index, value in enumerate(inputs):
        if value is not None and not value.is_sequence:
            parameter = op_schema.get_input_type(index)
            if value.dtype not in op_schema.get_kernel_dtypes(parameter):
                unsupported_dtypes[parameter] = value.dtype
    return unsupported_dtypes


def _promote_operands(
    g: TensorBuilder, node: Node, op_schema: Schema, unsupported_dtypes: dict[str, DType]
) -> list[Value]:
    promoted_dtypes = {
        parameter: _select_promoted_dtype(node, op_schema, parameter, dtype)
        for parameter, dtype in unsupported_dtypes.items()
    }
    canonical_schema = get_canonical_schema(node.op, g.opset)
    first_parameter = canonical_schema.get_input_type(0)
    inputs = []
    for index, value in enumerate(node.inputs):
        parameter = canonical_schema.get_input_type(index)
        promoted_dtype = promoted_dtypes.get(op_schema.get_input_type(0) if parameter == first_parameter else parameter)
        inputs.append(value if value is None or promoted_dtype is None else g.cast(value, promoted_dtype))
    results = g.emit(node.op, inputs, node.attrs, len(node.outputs))
    parameters = op_schema.output_types + op_schema.output_types[-1:] * len(results)
    return [
        g.cast(value, unsupported_dtypes.get(parameter, value.dtype)) for value, parameter in zip(results, parameters)
    ]


def _select_promoted_dtype(node: Node, op_schema: Schema, parameter: str, dtype: DType) -> DType:
    kernel_dtypes = op_schema.get_kernel_dtypes(parameter)
    for promoted_dtype in _LOSSLESS_PROMOTIONS.get(dtype, ()):
        if promoted_dtype in kernel_dtypes:
            return promoted_dtype
    fits_float64 = dtype == INT64 and FLOAT64 in kernel_dtypes
    if fits_float64 and all(value.builder.is_size(value) for value in node.operands):
        return FLOAT64
    lossless_dtypes = {dtype, *_LOSSLESS_PROMOTIONS.get(dtype, ())}
    input_index = op_schema.input_types.index(parameter)
    required_opset = find_first_opset(
        node.op,
        lambda s: not lossless_dtypes.isdisjoint(s.get_kernel_dtypes(s.get_input_type(input_index))),
        op_schema.opset + 1,
    )
    if required_opset is None and fits_float64:  # the last resort, where no opset has an int64 kernel
        return FLOAT64
    if required_opset is None and dtype == FLOAT64 and FLOAT32 in kernel_dtypes:
        raise Unsupported(f"ONNX Runtime has no float64 kernel for {node.op}; cast its inputs to float32")
    raise _create_opset_error(node.op, required_opset, f"{node.op} on {dtype}")


def _legalize_before_opset_13(g: TensorBuilder, node: Node) -> list[Value] | None:
    """Legalize operators whose semantics were narrower before opset 13."""
    if node.op in _SOFTMAXES:  # these flattened all the axes from `axis` on
        x = node.get_input(0)
        if x.shape is None:
            shape, axis = g.Shape(x), node.attrs.get("axis", -1)
            folded = g.Reshape(x, g.vector([g.ReduceProd(g.vector([1, shape[:axis]])), shape[axis], -1]))
            return [g.Reshape(g.emit(node.op, [folded], {"axis": 1})[0], shape)]
        axis, last = x.normalize_axis(node.attrs.get("axis", -1)), x.rank - 1
        if axis != last:
            return [g.swap_axes(g.emit(node.op, [g.swap_axes(x, axis, last)], {"axis": last})[0], axis, last)]
        node.attrs["axis"] = last
    elif node.op in ("Max", "Min", "Sum", "Mean") and g.opset < 8:  # these did not broadcast
        if len({value.shape for value in node.operands}) > 1 or node.output.shape is None:
            return [_emulate_broadcasting(g, node)]
    elif node.op == "Clip" and g.opset < 11:  # an absent bound was the largest float, which clips infinities
        x = node.get_input(0)
        bounds = [node.get_optional_input(1), node.get_optional_input(2)]
        node.inputs[1:] = [
            g.const(sign * float("inf"), x.dtype) if b is None else b for sign, b in zip((-1, 1), bounds)
        ]
    return None


def _emulate_broadcasting(g: TensorBuilder, node: Node) -> Value:
    x, y = node.get_input(0), node.get_input(1)
    if node.op == "Sum":
        return sum(node.operands[1:], x)
    if node.op == "Mean" or len(node.inputs) > 2 or y.shape != () or not y.is_constant or x.dtype != dtypes.FLOAT32:
        raise NeedsOpset(8, f"{node.op} with broadcasting")
    return g.Clip(x, y) if node.op == "Max" else g.Clip(x, None, y)
