"""OpenCV's dnn module. Measured with release 5.1 and its default engine, on the CPU."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

from paddlemap.core.builder.builder import Builder
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.ops.inference import Type
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.passes.infrastructure.rewriter import Rewriter, Rule, rewrite_rule
from paddlemap.core.passes.legalization import exponentials, kernel_faults, matmuls, resizing
from paddlemap.core.passes.legalization.borders import emit_concatenated_padding, replace_automatic_padding
from paddlemap.core.passes.legalization.empty_tensors import extend_empty_selections
from paddlemap.core.passes.legalization.loops import carry_scan_outputs
from paddlemap.core.passes.legalization.quantized_activations import prevent_int8_max_pool
from paddlemap.core.passes.legalization.sequence_lengths import mask_padded_steps
from paddlemap.core.passes.legalization.sequences import pack_sequences
from paddlemap.core.passes.legalization.substitutions import decompose_unsupported_operators
from paddlemap.core.targets import conditions
from paddlemap.core.targets.capabilities import list_measured_constraints
from paddlemap.core.targets.target import CUSTOM, NOTE, REJECTED, Target, TargetConstraint, register_target
from paddlemap.core.tensors.dtypes import BOOL


def _append_copy(g: Builder, op: str, x: Value, *arguments: Value) -> Value:
    """Append a node that the builder would simplify away."""
    return g.append_node(Node(op, [x, *arguments], {}, g.layer), [Type(x.dtype, x.shape)])[0]


def _compute_copy(g: Builder, x: Value, copy_index: int = 0) -> Value:
    """Return `x` in a buffer of its own. OpenCV merges equal nodes, so each `copy_index` has a different form."""
    if x.is_sequence:
        return x
    for op in ["Xor"] * copy_index + ["Or"] if x.dtype == BOOL else ["Sub"] * copy_index + ["Add"]:
        x = _append_copy(g, op, x, g.const(0, x.dtype))
    return x


@graph_pass
def copy_loop_operands(graph: Graph, g: Builder) -> bool:
    """Loop(x)  =>  Identity(Loop(x + 0)), since OpenCV's Loop reuses the buffers of its inputs and outputs"""
    copy_indices: dict[Value, Iterator[int]] = defaultdict(itertools.count)

    def copy_operands(rewriter: Rewriter, node: Node) -> list[Value]:
        return _copy_operands(copy_indices, rewriter.g, node)

    return Rule(("Loop",), copy_operands)(graph)


def _copy_operands(copy_indices: dict[Value, Iterator[int]], g: Builder, node: Node) -> list[Value]:
    count, condition, *initial_values = node.inputs

    def emit_loop() -> list[Value]:
        inputs = [x if x is None or x.is_constant else _append_copy(g, "Identity", x) for x in (count, condition)]
        inputs += [
            x if x is None or x.is_constant else _compute_copy(g, x, next(copy_indices[x])) for x in initial_values
        ]
        types = [Type(value.dtype, value.shape, value.is_sequence) for value in node.outputs]
        results = g.append_node(Node("Loop", inputs, node.attrs, g.layer), types)
        return [_append_copy(g, "Identity", y) for y in results]

    if len(initial_values) < len(node.outputs):
        return emit_loop()
    # After a Loop without iterations, two tensors would share one buffer.
    has_iterations = g.const(True) if condition is None else g.as_scalar(condition)
    if count is not None:
        has_iterations = has_iterations & (g.as_scalar(count) > 0)
    return [_append_copy(g, "Identity", y) for y in g.If(has_iterations, emit_loop, lambda: initial_values)]


@graph_pass
def copy_branch_outputs(graph: Graph, g: Builder) -> None:
    """Compute each output of an If's branch with Add(x, 0), since OpenCV's If otherwise aliases two buffers"""
    for branch in [branch for node in graph.walk() if node.op == "If" for branch in node.subgraphs]:
        with g.enter_subgraph() as copies:
            branch.outputs = [_compute_copy(g, x) for x in branch.outputs]
        branch.nodes += copies


@graph_pass
def reshape_scalar_inputs(graph: Graph, g: Builder) -> bool:
    """x  =>  Reshape(x, []) for each input of rank 0 of the model or a Loop's body, to which OpenCV gives rank 1"""
    has_changed = False
    for body in (graph, *(subgraph for node in graph.walk() for subgraph in node.subgraphs)):
        with g.enter_subgraph() as reshapes:
            scalars = {x: _append_copy(g, "Reshape", x, g.vector([])) for x in body.inputs if x.shape == ()}
        for node in body.walk():
            node.inputs[:] = [x if x is None else scalars.get(x, x) for x in node.inputs]
        body.nodes[:0] = reshapes
        has_changed |= bool(scalars)
    graph.prune()
    return has_changed


@rewrite_rule("Resize")
def decompose_irregular_resize(rewriter: Rewriter, node: Node) -> Value | None:
    """Resize  =>  gathers, unless it resizes an image to given sizes or by integer scales"""
    return None if resizing.is_plain_image_resize(node) else resizing.emit_separable_resize(rewriter.g, node)


@rewrite_rule("Pad")
def decompose_high_rank_pad(rewriter: Rewriter, node: Node) -> Value | None:
    """Pad of more than five axes  =>  Slice and Concat"""
    return emit_concatenated_padding(rewriter.g, node) if conditions.get_input_rank(node) > 5 else None


@rewrite_rule("GRU")
def add_initial_gru_state(rewriter: Rewriter, node: Node) -> list[Value] | None:
    """GRU(x)  =>  GRU(x, a state of zeros), since OpenCV otherwise keeps the state's shape from the first run"""
    g, x, recurrent_weight = rewriter.g, node.get_input(0), node.get_input(2)
    if node.get_optional_input(5) is not None or node.attrs.get("layout"):
        return None
    state = g.full([g.size(recurrent_weight, 0), g.size(x, 1), g.size(recurrent_weight, 2)], 0, x.dtype)
    return g.emit(node.op, [*map(node.get_optional_input, range(5)), state], node.attrs, len(node.outputs))


@rewrite_rule("InstanceNormalization", "LayerNormalization")
def center_normalized_input(rewriter: Rewriter, node: Node) -> Value | None:
    """LayerNormalization(x)  =>  LayerNormalization(x - mean), since OpenCV's variance cancels for a large mean"""
    g, x = rewriter.g, node.get_input(0)
    if x.shape is None or len(node.outputs) > 1:
        return None
    first_axis = 2 if node.op == "InstanceNormalization" else x.normalize_axis(node.attrs.get("axis", -1))
    return g.emit(node.op, [x - g.ReduceMean(x, list(range(first_axis, x.rank))), *node.inputs[1:]], node.attrs)[0]


@rewrite_rule("Add")
def expand_residual_operands(rewriter: Rewriter, node: Node) -> Value | None:
    """Conv(x) + y  =>  Conv(x) + Expand(y), since OpenCV fuses the Add into the Conv even if it broadcasts"""
    g, (a, b) = rewriter.g, node.operands
    if a.shape is None or b.shape is None or a.is_constant or b.is_constant or not any(map(_follows_conv, (a, b))):
        return None
    if a.rank == b.rank and all((a_dim == 1) == (b_dim == 1) for a_dim, b_dim in zip(a.dims, b.dims)):
        return None
    return g.Add(*(x if x.shape == node.output.shape else g.Expand(x, g.Shape(y)) for x, y in ((a, b), (b, a))))


def _follows_conv(x: Value) -> bool:
    while node := x.get_producer("BatchNormalization", "Clip", "HardSwish", "LeakyRelu", "Relu"):
        x = node.get_input(0)
    return x.get_producer("Conv") is not None


def _has_more_updates_than_elements(node: Node) -> bool:
    dims = zip(node.get_input(0).shape or (), node.get_input(1).shape or ())
    return any(isinstance(size, int) and isinstance(count, int) and count > size for size, count in dims)


def _has_negative_score_threshold(node: Node) -> bool:
    return (threshold := node.get_optional_input(4)) is not None and (threshold.scalar or 0) < 0


register_target(
    Target(
        "opencv",
        runtime="opencv",
        int8_format="layer_inputs",  # it crashes on an 8-bit residual Add
        opsets=range(11, 22),
        avoid=frozenset({"GRU.activations", "LSTM.activations", "Trilu"}),
        pads_proposals=True,
        legalizations=[
            mask_padded_steps,
            pack_sequences,
            carry_scan_outputs,
            decompose_unsupported_operators,
            (
                replace_automatic_padding,
                decompose_irregular_resize,
                decompose_high_rank_pad,
                add_initial_gru_state,
                center_normalized_input,
                expand_residual_operands,
                exponentials.decompose_log_softmax,
                exponentials.decompose_log_sum_exp,
                matmuls.reshape_matmul_operands,
            ),
            extend_empty_selections,
            (
                exponentials.avoid_softplus_overflow,
                exponentials.refine_tanh_in_expm1,
                kernel_faults.normalize_negative_indices,
                kernel_faults.extend_empty_reduction,
                kernel_faults.compare_booleans_as_integers,
                matmuls.expand_matmul_batches,
                prevent_int8_max_pool,
            ),
        ],
        final_passes=[copy_loop_operands, copy_branch_outputs, reshape_scalar_inputs],
        constraints=[
            TargetConstraint(
                REJECTED,
                "ScatterElements",
                "OpenCV takes no more updates than elements along an axis",
                applies=_has_more_updates_than_elements,
            ),
            TargetConstraint(
                REJECTED,
                "NonMaxSuppression",
                "OpenCV takes no negative score threshold",
                applies=_has_negative_score_threshold,
            ),
            TargetConstraint(
                REJECTED,
                "ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum",
                "OpenCV fails to reduce an empty tensor",
                applies=lambda node: 0 in (node.get_input(0).shape or ()),
            ),
            TargetConstraint(
                REJECTED,
                "Loop",
                "it selects a varying number of boxes, and OpenCV loses the shapes and dtypes of empty tensors",
                conditions.PAD_PROPOSALS,
                conditions.contains_nms,
            ),
            *list_measured_constraints("opencv", "OpenCV"),
            TargetConstraint(
                NOTE, CUSTOM, "it is not a standard operator", "Register a layer with cv2.dnn_registerLayer."
            ),
        ],
    )
)
