"""Import If, Loop and Scan, with shapes that are valid in both branches or in every iteration."""

from __future__ import annotations

from typing import Any

from onnx import GraphProto, NodeProto

from paddlemap.core.errors import NeedsOpset, Unsupported
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.onnx_ir.origin import OPAQUE, VERBATIM
from paddlemap.core.ops.inference import Type
from paddlemap.core.ops.schemas import decode_attribute
from paddlemap.core.readers.onnx.node_importer import OnnxNodeImporter, Scope
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.dimensions import Shape

_ARITY_MISMATCH = "it and its subgraph disagree on the number of inputs or results"


def _get_subgraphs(proto: NodeProto, *names: str) -> list[GraphProto]:
    graphs_by_name = {attribute.name: attribute.g for attribute in proto.attribute}
    if sorted(graphs_by_name) != sorted(names):
        raise Unsupported(f"it needs exactly the attributes {' and '.join(names)}")
    return [graphs_by_name[name] for name in names]


def _merge_branch_types(a: Value, b: Value) -> Type:
    if OPAQUE in (a.dtype, b.dtype):
        typed_value = b if a.dtype == OPAQUE else a
        return Type(typed_value.dtype, None, typed_value.is_sequence)
    if (a.dtype, a.is_sequence) != (b.dtype, b.is_sequence):
        raise Unsupported(f"one branch returns {a} and the other {b}")
    return Type(a.dtype, dimensions.merge_shapes(a.shape, b.shape), a.is_sequence)


def _get_scan_output_type(value: Value, axis: int = 0) -> Type:
    """Return the type of a scan output. After zero iterations the runtime knows only its static dimensions."""
    if value.shape is None:
        return Type(value.dtype, None)
    dims = [dim if isinstance(dim, int) else dimensions.create_unique_dim() for dim in value.shape]
    dims.insert(axis % (value.rank + 1), dimensions.create_unique_dim())
    return Type(value.dtype, tuple(dims))


def _append_node(
    importer: OnnxNodeImporter, proto: NodeProto, inputs: list[Value | None], attrs: dict[str, Any], types: list[Type]
) -> list[Value]:
    node = Node(proto.op_type, inputs, attrs, proto.name)
    results = [value for subgraph in node.subgraphs for value in subgraph.outputs]
    if importer.g.opset < 13 <= importer.opset and any(value.is_sequence for value in results):
        raise NeedsOpset(13, "a sequence in control flow")
    if any(value.dtype == OPAQUE for value in results):
        importer.check_portable(proto)
        node.domain = VERBATIM
    output_types = {name: value_type for name, value_type in zip(proto.output, types) if value_type.dtype != OPAQUE}
    return importer.append_node(node, proto, output_types, {})


def _read_if(importer: OnnxNodeImporter, proto: NodeProto, inputs: list[Value | None], scope: Scope) -> list[Value]:
    g, names = importer.g, ("then_branch", "else_branch")
    branches, condition = _get_subgraphs(proto, *names), inputs[0] if len(inputs) == 1 else None
    if condition is None or condition.dtype != dtypes.BOOL or {len(b.output) for b in branches} != {len(proto.output)}:
        raise Unsupported("it needs one condition, and as many results in each branch as it has itself")
    if condition.scalar is not None:
        return importer.import_subgraph(branches[0 if condition.scalar else 1], scope, [])
    graphs = []
    for branch in branches:
        with g.enter_subgraph() as nodes:
            graphs.append(Graph(g, [], nodes, importer.import_subgraph(branch, scope, [])))
    pairs = list(zip(graphs[0].outputs, graphs[1].outputs))
    if g.opset < 11 <= importer.opset and any(a.shape != b.shape for a, b in pairs):
        raise NeedsOpset(11, "branches whose results differ in shape")
    return _append_node(
        importer, proto, inputs, dict(zip(names, graphs)), [_merge_branch_types(*pair) for pair in pairs]
    )


def _read_loop(importer: OnnxNodeImporter, proto: NodeProto, inputs: list[Value | None], scope: Scope) -> list[Value]:
    """Re-import the body until the shapes of the loop-carried values reach a fixed point."""
    g, (body,) = importer.g, _get_subgraphs(proto, "body")
    initial_values = [value for value in inputs[2:] if value is not None]
    if not len(inputs) == len(body.input) == len(initial_values) + 2 <= len(body.output) + 1 == len(proto.output) + 2:
        raise Unsupported(_ARITY_MISMATCH)
    if g.opset < 11 <= importer.opset and not initial_values:
        raise NeedsOpset(11, "a loop without loop-carried values")
    # An enclosing loop imports this one several times, so cache the dimensions that change.
    key = (*proto.output, *(info.name for info in body.input))
    shapes = [None if initial_value.is_sequence else initial_value.shape for initial_value in initial_values]
    shapes = list(map(dimensions.merge_shapes, shapes, importer.loop_shapes.get(key, shapes)))
    while True:
        with g.enter_subgraph() as nodes:
            counters = [
                g.add_input(dtype, (1,) * len(info.type.tensor_type.shape.dim), info.name)
                for dtype, info in zip((dtypes.INT64, dtypes.BOOL), body.input)
            ]
            carried = [
                g.add_input(s.dtype, shape, info.name) for s, shape, info in zip(initial_values, shapes, body.input[2:])
            ]
            for value, initial_value in zip(carried, initial_values):
                value.is_sequence = initial_value.is_sequence
            results = importer.import_subgraph(body, scope, counters + carried)
        merged = [_merge_branch_types(value, result).shape for value, result in zip(carried, results[1:])]
        if all(map(_is_shape_stable, shapes, results[1:], initial_values)):
            break
        shapes = merged
    importer.loop_shapes[key] = shapes
    # Merging again gives each changing dimension a new symbol after the loop.
    types = [
        Type(s.dtype, dimensions.merge_shapes(shape, s.shape), s.is_sequence)
        for s, shape in zip(initial_values, shapes)
    ]
    types += map(_get_scan_output_type, results[1 + len(initial_values) :])
    return _append_node(importer, proto, inputs, {"body": Graph(g, counters + carried, nodes, results)}, types)


def _is_shape_stable(assumed: Shape | None, result: Value, initial_value: Value) -> bool:
    """Return True if `result` matches `assumed`. A dimension that differs from the initial one may change."""
    if assumed is None or result.shape is None or len(assumed) != result.rank:
        return assumed is None
    return all(dim == new or dim != first for dim, new, first in zip(assumed, result.shape, initial_value.dims))


def _read_scan(
    importer: OnnxNodeImporter, proto: NodeProto, inputs: list[Value | None], scope: Scope
) -> list[Value] | None:
    """State variables keep their shapes. Opset 8's Scan, which has a batch axis, is copied verbatim."""
    g, operands = importer.g, [value for value in inputs if value is not None]
    if importer.opset < 9 or g.opset < min(importer.opset, 11):
        return None
    importer.check_attributes(proto)
    attrs = {attribute.name: decode_attribute(attribute) for attribute in proto.attribute}
    body, state_count = attrs["body"], len(operands) - attrs["num_scan_inputs"]
    input_axes = attrs.get("scan_input_axes", (0,) * attrs["num_scan_inputs"])
    output_axes = attrs.get("scan_output_axes", (0,) * (len(proto.output) - state_count))
    counts = (
        (len(operands), len(body.input), state_count + len(input_axes)),
        (len(body.output), state_count + len(output_axes)),
    )
    if state_count < 0 or counts != ((len(inputs),) * 3, (len(proto.output),) * 2):
        raise Unsupported(_ARITY_MISMATCH)
    shapes = [value.shape for value in operands[:state_count]]
    for value, axis in zip(operands[state_count:], input_axes):
        shapes.append(
            value.shape and tuple(dim for i, dim in enumerate(value.shape) if i != value.normalize_axis(axis))
        )
    with g.enter_subgraph() as nodes:
        arguments = [
            g.add_input(value.dtype, shape, info.name) for value, shape, info in zip(operands, shapes, body.input)
        ]
        attrs["body"] = Graph(g, arguments, nodes, importer.import_subgraph(body, scope, arguments))
    types = [Type(value.dtype, value.shape) for value in operands[:state_count]]
    return _append_node(
        importer,
        proto,
        inputs,
        attrs,
        [*types, *map(_get_scan_output_type, attrs["body"].outputs[state_count:], output_axes)],
    )


READERS = {"If": _read_if, "Loop": _read_loop, "Scan": _read_scan}
