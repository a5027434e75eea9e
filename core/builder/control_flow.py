"""Build If and Loop from Python functions, with types that are valid in both branches or in every iteration."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from paddlemap.core.builder.tensor_builder import TensorBuilder
from paddlemap.core.errors import NeedsOpset, Unsupported
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.ops.inference import Type
from paddlemap.core.tensors import dimensions, dtypes

# None represents a variable that is undefined on this path, so any value is valid.
type Branch = "Callable[[], Sequence[Value | None]]"
type Body = "Callable[..., Sequence[Value | None]]"
type VaryingAxes = "dict[int, set[int]]"  # loop variable index -> the axes whose dimension changes
_SIZE_DTYPES = {dtypes.INT32, dtypes.INT64}  # Paddle 2 uses int32 for a dimension and int64 for a Python int
_UNDEFINED = {(dtypes.FLOAT64, 1.77113e279), (dtypes.FLOAT32, 1.7711300426541744e27)}


def emit_if(g: TensorBuilder, condition: Value, then: Branch, otherwise: Branch) -> list[Value | None]:
    condition = g.cast(condition, dtypes.BOOL)
    if condition.scalar is not None:
        return list((then if condition.scalar else otherwise)())
    layer, scopes, yields = g.layer, [], []
    for branch in (then, otherwise):
        with g.enter_subgraph() as nodes:
            scopes.append(nodes)
            yields.append(list(branch()))
    g.layer = layer
    differing_indices = [i for i, (a, b) in enumerate(zip(*yields, strict=True)) if a is not b]
    graphs = []
    for nodes, branch_results, opposite_results in zip(scopes, yields, yields[::-1]):
        with g.enter_subgraph() as extra_nodes:
            graphs.append(
                Graph(
                    g,
                    [],
                    nodes,
                    [_coerce_branch_result(g, branch_results[i], opposite_results[i]) for i in differing_indices],
                )
            )
        nodes += extra_nodes
    results = yields[0]
    output_pairs = list(zip(graphs[0].outputs, graphs[1].outputs))
    if not any(scopes) and g.opset >= 9 and all(_are_scalars_of_same_type(*pair) for pair in output_pairs):
        for i, pair in zip(differing_indices, output_pairs):
            results[i] = g.Where(g.as_scalar(condition), *pair)
    elif differing_indices:
        types = [_merge_branch_types(g, *pair) for pair in output_pairs]
        node = Node("If", [condition], {"then_branch": graphs[0], "else_branch": graphs[1]}, layer)
        for i, value in zip(differing_indices, g.append_node(node, types)):
            results[i] = value
    return results


def _are_scalars_of_same_type(a: Value, b: Value) -> bool:
    return _get_type(a) == _get_type(b) and a.shape in ((), (1,)) and not a.is_sequence


def _coerce_branch_result(g: TensorBuilder, result: Value | None, opposite_result: Value | None) -> Value:
    if result is None or (opposite_result is not None and (_is_empty_sequence(result) or _is_undefined(result))):
        assert opposite_result is not None
        return _create_placeholder(g, _get_type(opposite_result))
    if (
        opposite_result is None
        or result.dtype == opposite_result.dtype
        or result.is_sequence
        or opposite_result.is_sequence
    ):
        return result
    # A Python number on one path takes the dtype of the tensor on the other.
    if opposite_result.scalar is None and _is_cast_lossless(g, result, opposite_result.dtype):
        return g.cast(result, opposite_result.dtype)
    if result.scalar is None and _is_cast_lossless(g, opposite_result, result.dtype):
        return result
    return g.cast(result, dtypes.INT64) if {result.dtype, opposite_result.dtype} == _SIZE_DTYPES else result


def _is_undefined(value: Value) -> bool:
    """Return True for Paddle's placeholder for an undefined variable or a missing return value."""
    return (value.dtype, value.scalar) in _UNDEFINED


def _is_empty_sequence(value: Value) -> bool:
    return value.get_producer("SequenceEmpty") is not None


def _get_type(value: Value) -> Type:
    return Type(value.dtype, value.shape, value.is_sequence)


def _create_placeholder(g: TensorBuilder, value_type: Type) -> Value:
    if value_type.is_sequence:
        return g.SequenceEmpty(dtype=value_type.dtype)
    return g.full([dim if isinstance(dim, int) else 1 for dim in value_type.shape or ()], 0, value_type.dtype)


def _merge_branch_types(g: TensorBuilder, a: Value, b: Value) -> Type:
    if (a.dtype, a.is_sequence) != (b.dtype, b.is_sequence):
        raise Unsupported(f"one branch returns {a} and the other {b}; an ONNX value has one dtype")
    if a.is_sequence and g.opset < 13:
        raise NeedsOpset(13, "a tensor array in control flow")
    if a.shape != b.shape and g.opset < 11:
        raise NeedsOpset(11, "branches whose results differ in shape")
    if a.is_sequence and () in (a.elements, b.elements):
        return _get_type(b if a.elements == () else a)
    return Type(a.dtype, dimensions.merge_shapes(a.shape, b.shape), a.is_sequence)


class _LoopVariable:
    """A loop-carried variable: its initial value and the type that the body assumes."""

    def __init__(self, initial_value: Value | None, varying_axes: set[int]) -> None:
        self.initial_value = initial_value
        self.type = None if initial_value is None else _get_type(initial_value)
        self.varying_axes = varying_axes  # the axes whose dimension changes
        self.is_empty = initial_value is not None and initial_value.is_sequence and initial_value.elements == ()
        self._is_reinitialized = False

    def instantiate_type(self) -> Type | None:
        if self.type is None or self.type.shape is None:
            return self.type
        shape = tuple(
            dimensions.create_unique_dim() if axis in self.varying_axes else dim
            for axis, dim in enumerate(self.type.shape)
        )
        return self.type._replace(shape=shape)

    def create_argument(self, g: TensorBuilder) -> Value | None:
        if (value_type := self.instantiate_type()) is None:
            return None
        if not value_type.is_sequence:
            return g.add_input(value_type.dtype, value_type.shape)
        value = Value(g, value_type.dtype, value_type.shape)
        value.is_sequence, value.elements = True, () if self.is_empty else None
        return value

    def unify_type(self, g: TensorBuilder, result: Value, is_read: bool) -> bool:
        """Return True if `result` matches the assumed type. Otherwise generalize that type and return False."""
        assumed, actual = self.type, _get_type(result)
        if self.is_empty and result.elements == ():
            return True
        if assumed is None or self.initial_value is None or self.is_empty:
            return self._reinitialize_value(g, result)
        has_different_type = (assumed.dtype, assumed.is_sequence) != (actual.dtype, actual.is_sequence)
        has_different_rank = None not in (assumed.shape, actual.shape) and len(assumed.shape or ()) != result.rank
        if (has_different_type or has_different_rank) and not self._is_reinitialized:
            if not is_read or _is_undefined(self.initial_value):
                return self._reinitialize_value(g, result)
            if not has_different_type and dimensions.multiply_dims((*self.initial_value.dims, *result.dims)) == 1:
                return self._reinitialize_value(g, result, g.reshape(self.initial_value, [1] * result.rank))
            is_widening = (assumed.dtype, actual.dtype) == (dtypes.INT32, dtypes.INT64)
            if (
                has_different_type
                and not result.is_sequence
                and (is_widening or _is_cast_lossless(g, self.initial_value, result.dtype))
            ):
                return self._reinitialize_value(g, result, g.cast(self.initial_value, result.dtype))
        if has_different_type:
            raise Unsupported(
                f"a loop variable starts as {self.initial_value} and becomes {result}; ONNX keeps one dtype"
            )
        if assumed.shape is None:
            return True
        if has_different_rank or actual.shape is None:
            self.type = assumed._replace(shape=None)
            return False
        changed_axes = {
            axis for axis, (a, b) in enumerate(zip(assumed.shape, actual.shape)) if a != b
        } - self.varying_axes
        self.varying_axes |= changed_axes
        return not changed_axes

    def _reinitialize_value(self, g: TensorBuilder, result: Value, initial_value: Value | None = None) -> bool:
        """Paddle initializes a variable that the body writes first with a placeholder of arbitrary dtype and rank."""
        self.initial_value = _create_placeholder(g, _get_type(result)) if initial_value is None else initial_value
        self.type = _get_type(result if result.is_sequence else self.initial_value)
        if result.is_sequence and result.shape is not None:
            self.varying_axes |= {axis for axis, dim in enumerate(result.shape) if dimensions.is_possibly_zero(dim)}
        self._is_reinitialized, self.is_empty = True, False
        return False


def _is_cast_lossless(g: TensorBuilder, value: Value, dtype: dtypes.DType) -> bool:
    return value.scalar is not None and g.cast(value, dtype).scalar == value.scalar


def emit_loop(
    g: TensorBuilder,
    body: Body,
    initial: Sequence[Value | None],
    condition: Value | None,
    count: Value | None,
    varying_axes: VaryingAxes,
) -> list[Value | None]:
    """Rebuild the body until the types of the loop-carried variables reach a fixed point."""
    layer = g.layer
    variables = [
        _LoopVariable(initial_value, varying_axes.setdefault(i, set())) for i, initial_value in enumerate(initial)
    ]
    has_converged = False
    while not has_converged:
        with g.enter_subgraph() as nodes:
            iteration, condition_input = g.add_input(dtypes.INT64, ()), g.add_input(dtypes.BOOL, ())
            args = [variable.create_argument(g) for variable in variables]
            next_condition, *results = body(iteration, *args)
            condition_output = (
                condition_input if next_condition is None else g.as_scalar(g.cast(next_condition, dtypes.BOOL))
            )
        g.layer = layer
        inputs = [iteration, condition_input, *(arg for arg in args if arg is not None)]
        graph = Graph(g, inputs, nodes, [condition_output, *(value for value in results if value is not None)])
        live_values = graph.prune()
        checks = zip(variables, args, results)
        matches = [
            variable.unify_type(g, result, arg in live_values) for variable, arg, result in checks if result is not None
        ]
        has_converged = all(matches)
    if g.opset < 13 and any(value.is_sequence for value in graph.outputs):
        raise NeedsOpset(13, "a tensor array in a loop")
    carried = {i: value_type for i, variable in enumerate(variables) if (value_type := variable.instantiate_type())}
    if g.opset < 11 and not carried:
        raise NeedsOpset(11, "a loop without loop-carried values")
    has_fixed_trip_count = count is not None and condition is None and next_condition is None and g.is_size(count)
    trip_count = count.elements[0] if has_fixed_trip_count and count is not None and count.elements else None
    scan_output_types = [_get_scan_output_type(value, trip_count) for value in graph.outputs[1 + len(carried) :]]
    initial_condition = g.const(True) if condition is None else g.as_scalar(g.cast(condition, dtypes.BOOL))
    node = Node(
        "Loop", [count, initial_condition, *(variables[i].initial_value for i in carried)], {"body": graph}, layer
    )
    outputs = g.append_node(node, [*carried.values(), *scan_output_types])
    final_values = dict(zip(carried, outputs))
    return [*(final_values.get(i) for i in range(len(variables))), *outputs[len(carried) :]]


def _get_scan_output_type(value: Value, trip_count: dimensions.Dim | None) -> Type:
    """Return the type of a scan output. After zero iterations the runtime knows only its static dimensions."""
    if value.shape is None:
        return Type(value.dtype, None)
    is_nonempty = not dimensions.is_possibly_zero(trip_count)
    dims = (
        dim
        if isinstance(dim, int) or (is_nonempty and not dimensions.is_possibly_zero(dim))
        else dimensions.create_unique_dim()
        for dim in value.shape
    )
    return Type(value.dtype, (dimensions.create_unique_dim() if trip_count is None else trip_count, *dims))
