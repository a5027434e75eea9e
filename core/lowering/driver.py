"""Lower a `Program` to a `Graph`: run each operator's mapper, and collect all unsupported operators."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from paddlemap.core.builder.builder import Builder
from paddlemap.core.builder.control_flow import VaryingAxes
from paddlemap.core.errors import NeedsOpset, PaddlemapError, Unsupported, create_plugin_error, locate_error
from paddlemap.core.lowering.binding import get_binder
from paddlemap.core.lowering.mapper import Mapper, Registration
from paddlemap.core.lowering.refusals import NO_MAPPER, LoweringError, LoweringFailure
from paddlemap.core.lowering.registry import Registry
from paddlemap.core.onnx_ir.graph import Complex, Graph, Value
from paddlemap.core.ops.schemas import NEWEST_OPSET
from paddlemap.core.paddle_ir.lod import is_lod_required
from paddlemap.core.paddle_ir.program import Block, Op, Port, Program, Var, flatten_ports, walk_ops
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dimensions import Shape

_NO_DERIVATIVE = "this derivative is not mapped; compute it from plain operators in the model"


class Opsets(NamedTuple):
    """The opset to try first, and the highest that the user or the target allows."""

    first: int
    last: int


def lower_program(
    program: Program,
    registry: Registry,
    opsets: Opsets,
    create_builder: Callable[[int], Builder] = Builder,
    input_shapes: Mapping[str, Shape] | None = None,
) -> Graph:
    """Lower at the lowest sufficient opset. If that exceeds `opsets.last`, the error names it.

    A model gets inputs and outputs for LoD only if it does not convert without, as a detector for one image does.
    """
    if program.has_lod and not any(map(is_lod_required, walk_ops(program.body))):
        with suppress(LoweringError):
            return _lower_at_lowest_opset(program, registry, opsets, create_builder, input_shapes or {}, True)
    return _lower_at_lowest_opset(program, registry, opsets, create_builder, input_shapes or {}, False)


def _lower_at_lowest_opset(
    program: Program,
    registry: Registry,
    opsets: Opsets,
    create_builder: Callable[[int], Builder],
    input_shapes: Mapping[str, Shape],
    omits_lod: bool,
) -> Graph:
    opset, over_limit_errors, requires_static_ranks = opsets.first, list[LoweringFailure](), False
    while True:
        lowering = _Lowering(program, registry, create_builder(opset), omits_lod)
        lowering.g.requires_static_ranks = requires_static_ranks
        graph = lowering.build_graph(input_shapes)
        opset_errors = [failure for failure in lowering.refusals if isinstance(failure.error, NeedsOpset)]
        required_opset = max((failure.error.opset for failure in opset_errors), default=0)  # type: ignore[attr-defined]
        if (
            graph is None
            and lowering.varying_ranks
            and not (requires_static_ranks or opset < required_opset <= opsets.last)
        ):
            requires_static_ranks = True
            continue
        if required_opset <= opset or required_opset > NEWEST_OPSET:
            break
        opset = required_opset
        if opset > opsets.last:
            over_limit_errors += opset_errors
    if graph is None:
        raise LoweringError(program.source, lowering.refusals)
    if over_limit_errors:
        raise LoweringError(program.source, over_limit_errors, max_opset=opsets.last, required_opset=opset)
    return graph


class _LoweringAbortedError(Exception):
    """An input comes from an unsupported operator, which has already been reported."""


class _Lowering:
    def __init__(self, program: Program, registry: Registry, g: Builder, omits_lod: bool) -> None:
        self.program, self.registry, self.g, self._omits_lod = program, registry, g, omits_lod
        self.varying_ranks: set[Var] = set()  # data-dependent, so Paddle's declared rank may be wrong
        self._failures: dict[Op, LoweringFailure] = {}
        self._values: dict[Var, Value | Complex | None] = {}
        self._missing: dict[Var, Op] = {}  # results that no mapper produced
        self._varying_axes: dict[Op, VaryingAxes] = {}
        self._lacks_rank_0 = program.format == "legacy" and (
            program.version < (2, 5) or any(map(_is_rank_1_scalar_slice, walk_ops(program.body)))
        )

    @property
    def refusals(self) -> list[LoweringFailure]:
        return list(self._failures.values())

    def build_graph(self, input_shapes: Mapping[str, Shape]) -> Graph | None:
        body = self.program.body
        inputs = [self._lower_input(var, input_shapes.get(var.name)) for var in body.args if self._is_lowered(var)]
        for var in self.program.weights:
            if var.used and var.weight is not None:
                self._define_var(var, self._lower_weight(var))
        self._lower_block(body)
        if self._failures:
            return None
        outputs = [(name, var) for name, var in zip(self.program.output_names, body.results) if self._is_lowered(var)]
        graph = Graph(self.g, inputs, self.g.nodes, [self._get_output(var) for _, var in outputs])
        graph.output_names = [name for name, _ in outputs]
        graph.prune()
        return graph

    def _is_lowered(self, var: Var) -> bool:
        return not (self._omits_lod and var.is_lod)

    def _lower_input(self, var: Var, shape: Shape | None) -> Value:
        if var.dtype is None or var.shape is None or var.is_array or var.dtype.kind == "c":
            raise PaddlemapError(f"The input {var.name} is not a real-valued tensor, and ONNX runtimes take no other.")
        if shape is None:
            shape = tuple(
                dim if dim >= 0 else dimensions.create_input_dim(var.name, i) for i, dim in enumerate(var.shape)
            )
        value = self._values[var] = self.g.add_input(var.dtype, shape, var.name)
        return value

    def _lower_weight(self, var: Var) -> Value | Complex:
        value = self.g.const(var.weight)
        if value.dtype.kind == "c" and (array := value.const) is not None:
            return Complex(self.g.const(array.real), self.g.const(array.imag))
        return value

    def _get_output(self, var: Var) -> Value:
        value = self._values.get(var)
        if isinstance(value, Complex):
            raise PaddlemapError(
                f"The output {var.name} is complex, which ONNX runtimes lack. Return paddle.as_real of it."
            )
        if value is None:
            raise PaddlemapError(f"The model is damaged: nothing computes its output {var.name}.")
        self._apply_declared_rank(var, value)  # ONNX must declare one
        return value

    def _lower_block(self, block: Block) -> None:
        for op in block.ops:
            results = flatten_ports(op.results)
            if self._omits_lod and all(var.is_lod for var in results):
                continue
            self.g.layer = op.layer or (results[0].name if results else "")
            self._failures.pop(op, None)
            try:
                self._lower_op(op)
            except (Unsupported, _LoweringAbortedError) as error:
                if isinstance(error, Unsupported):
                    self._failures[op] = LoweringFailure(op, error)
                for var in results:
                    self._missing[var] = op
                    self._values.pop(var, None)

    def _lower_op(self, op: Op) -> None:
        if self._omits_lod and not op.blocks:
            op = _remove_lod_ports(op)
        if op.blocks:
            results = self._lower_control_flow(op)
        else:
            mapper, method = self._select_method(op)
            inputs = {
                name: None if name in mapper.ignores else self._read_port(port) for name, port in op.inputs.items()
            }
            try:
                results = self._call_mapper(mapper, method, inputs)
            except PaddlemapError as error:
                if self.registry.is_plugin(op.name) and method.__module__.partition(".")[0] != "paddlemap":
                    error.args = (f"{error} (in the plugin at {locate_error(error, method.__code__.co_filename)})",)
                raise
            except Exception as error:
                if self.registry.is_plugin(op.name):
                    file = method.__code__.co_filename
                    raise create_plugin_error(error, file, f"mapping {op.name} ({op.format_location()})") from error
                raise
            results = _normalize_results(op, results)
            if self.registry.is_plugin(op.name):
                self._check_plugin_results(op, inputs, results)
        for index, port in enumerate(op.results):
            result = results[index] if index < len(results) else None
            sources = _get_source_vars(op, index) if self.varying_ranks else ()
            if result is None and not op.blocks:
                if op.is_used(index):
                    raise Unsupported(f"the model uses its result {index}, which the mapper does not return")
            elif isinstance(port, list):
                if not isinstance(result, (list, tuple)) or len(result) != len(port):
                    raise Unsupported(f"the model expects {len(port)} tensors as its result {index}")
                for var, value in zip(port, result):
                    self._define_var(var, value, sources)
            elif port is not None:
                self._define_var(port, result, sources)

    def _check_plugin_results(self, op: Op, inputs: dict[str, Any], results: Sequence[Any]) -> None:
        """Refuse a result whose dtype or shape contradicts the type that the model declares."""
        is_legacy = self.program.format == "legacy"
        if _find_type_conflict(op.inputs.values(), inputs.values(), is_legacy):
            return  # the declarations are outdated, as after --input-shape
        conflict = _find_type_conflict(op.results, results, is_legacy)
        if conflict and (built_in := self.registry.get_built_in(op.name)):
            # Paddle declares wrong types for some of its own operators; the built-in mapper tells if it does here.
            with self.g.enter_subgraph(), suppress(Unsupported):
                reference = _normalize_results(op, self._call_mapper(*self._select_method(op, built_in), inputs))
                conflict = None if _find_type_conflict(op.results, reference, is_legacy) else conflict
        if conflict:
            raise Unsupported(f"the plugin at {self.registry[op.name].origin} {conflict}")

    def _select_method(self, op: Op, entry: Registration | None = None) -> tuple[Mapper, Callable[..., Any]]:
        entry = entry or self.registry.get(op.name)
        if entry is None:
            is_gradient = op.name.endswith("_grad")
            raise Unsupported(self.registry.unmapped.get(op.name) or (_NO_DERIVATIVE if is_gradient else NO_MAPPER))
        if "lod_after" in op.attrs:
            raise Unsupported(
                f"it depends on whether its input has a LoD, which is not known after {op.attrs['lod_after']}; "
                "set the LoD with lod_reset"
            )
        methods = entry.mapper.methods
        since = max((opset for opset in methods if opset <= self.g.opset), default=min(methods))
        try:
            get_binder(methods[since]).check_arguments(op, entry.mapper.ignores)
        except NameError as error:  # an annotation that its module does not define
            raise create_plugin_error(error, entry.origin.rpartition(":")[0], f"mapping {op.name}") from error
        if since > self.g.opset:
            raise NeedsOpset(since)
        return entry.mapper(op, self.program), methods[since]

    def _call_mapper(self, mapper: Mapper, method: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        if mapper.moves_data and any(map(_has_complex_value, inputs.values())):
            real, imag = (
                self._call_mapper(mapper, method, {k: _get_complex_part(v, i) for k, v in inputs.items()})
                for i in (0, 1)
            )
            return _combine_complex_parts(real, imag)
        positional, keywords = get_binder(method).bind_arguments(self.g, mapper.op, inputs)
        results = method(mapper, self.g, *positional, **keywords)
        if not isinstance(results, (Value, list, tuple)):
            raise TypeError(f"{type(mapper).__name__} returned {results!r}, not a Value or a sequence of them")
        return results

    def _read_port(self, port: Port) -> Any:
        if isinstance(port, list):
            return [self._read_port(var) for var in port]
        value = None if port is None else self._get_optional_value(port)
        if value is None and port is not None:
            raise Unsupported(f"its input {port.name} is read before anything writes it")
        return value

    def _get_optional_value(self, var: Var) -> Any:
        if var not in self._values and var in self._missing:
            raise _LoweringAbortedError
        return self._values.get(var)

    def _define_var(self, var: Var, value: Value | Complex | None, sources: Sequence[Var] = ()) -> None:
        if isinstance(value, Value):
            if self._lacks_rank_0 and value.shape == () and var.shape == (1,) and not value.is_sequence:
                value = self.g.unsqueeze(value, [0])
            elif value.shape is None:
                if value.get_producer("Squeeze") or not self.varying_ranks.isdisjoint(sources):
                    self.varying_ranks.add(var)
                else:
                    self._apply_declared_rank(var, value)
            value.name = value.name or (var.name if not value.is_constant or var.weight or not value.elements else "")
        self._values[var] = value

    def _apply_declared_rank(self, var: Var, value: Value) -> None:
        """A legacy file declares no dims both for rank 0 and where Paddle inferred nothing."""
        is_declared = var.shape or (var.shape == () and self.program.format == "pir")
        if value.shape is None and is_declared and not value.is_sequence:
            value.shape = dimensions.create_dynamic_shape(len(var.shape or ()))

    def _lower_control_flow(self, op: Op) -> list[Any]:
        try:
            condition = self._read_port(op.inputs["condition"])
            initial = [self._get_real_tensor(var) for var in flatten_ports([op.inputs.get("initial")])]
        except _LoweringAbortedError:
            self._check_nested_ops(op)
            raise
        if op.name == "if":
            then, otherwise = op.blocks
            try:
                return self.g.If(
                    condition, lambda: self._lower_nested_block(then), lambda: self._lower_nested_block(otherwise)
                )
            except _LoweringAbortedError:
                self._check_nested_ops(op)
                raise
        if condition.scalar == 0:
            return initial
        (body,) = op.blocks

        def lower_iteration(iteration: Value, *carried: Value | None) -> list[Value | None]:
            self._values.update(zip(body.args, carried))
            self.varying_ranks.update(
                arg
                for index, arg in enumerate(body.args)
                if not self.varying_ranks.isdisjoint(_get_source_vars(op, index))
            )
            return self._lower_nested_block(body)

        return self.g.Loop(
            lower_iteration, initial, condition=condition, varying_axes=self._varying_axes.setdefault(op, {})
        )

    def _lower_nested_block(self, block: Block) -> list[Value | None]:
        self._lower_block(block)
        return [self._get_real_tensor(var) for var in block.results]

    def _get_real_tensor(self, var: Var) -> Value | None:
        value = self._get_optional_value(var)
        if isinstance(value, Complex):
            raise Unsupported(f"the complex tensor {var.name} passes through it; pass paddle.as_real of it")
        return value  # type: ignore[no-any-return]

    def _check_nested_ops(self, op: Op) -> None:
        """Report the unsupported operators in `op`'s blocks that can be detected without input values."""
        for nested_op in (nested_op for block in op.blocks for nested_op in walk_ops(block) if not nested_op.blocks):
            try:
                self._select_method(nested_op)
            except Unsupported as error:
                self._failures.setdefault(nested_op, LoweringFailure(nested_op, error))


def _remove_lod_ports(op: Op) -> Op:
    def is_lod_port(port: Port) -> bool:
        return any(var.is_lod for var in flatten_ports([port]))

    op = copy.copy(op)
    op.inputs = {name: port for name, port in op.inputs.items() if not is_lod_port(port)}
    op.attrs = {name: value for name, value in op.attrs.items() if name != "lod_after"}
    op.results = [None if is_lod_port(port) else port for port in op.results]
    return op


def _get_source_vars(op: Op, index: int) -> list[Var]:
    """Return the variables from which the result at `index` is computed."""
    if op.name == "while":
        initial = op.inputs["initial"]
        return [*(initial[index : index + 1] if isinstance(initial, list) else ()), op.blocks[0].results[index + 1]]
    return [branch.results[index] for branch in op.blocks] or flatten_ports(op.inputs.values())


def _is_rank_1_scalar_slice(op: Op) -> bool:
    """Return True if `op` is a slice that drops every axis and still gives [1], as under FLAGS_set_to_1d."""
    if op.name != "slice" or not isinstance(decreased_axes := op.attrs.get("decrease_axis"), list):
        return False
    shapes = [var.shape for var in flatten_ports([op.inputs.get("input"), *op.results]) if not var.is_array]
    return len(shapes) == 2 and 0 < len(decreased_axes) == len(shapes[0] or ()) and shapes[1] == (1,)


def _normalize_results(op: Op, results: Any) -> Any:
    """Return one entry for each result port of `op`."""
    if isinstance(results, (Value, Complex)) or (len(op.results) == 1 and isinstance(op.results[0], list)):
        return results if _is_wrapped(results) else [results]
    return results


def _find_type_conflict(ports: Iterable[Port], values: Iterable[Any], is_legacy: bool) -> str | None:
    """Describe the first value that cannot have the dtype and shape that its variable declares."""
    for var, value in zip(ports, values):
        if isinstance(var, list):
            if isinstance(value, (list, tuple)) and (conflict := _find_type_conflict(var, value, is_legacy)):
                return conflict
        elif var is not None and var.used and isinstance(value, Value) and not value.is_sequence:
            # A legacy file declares () where Paddle inferred nothing, and (1,) for rank 0.
            is_unknown = is_legacy and (var.shape == () or (var.shape, value.shape) == ((1,), ()))
            has_other_dtype = var.dtype is not None and var.dtype != value.dtype
            if has_other_dtype or not (is_unknown or _are_compatible(var.shape, value.shape)):
                return f"returns {value} for {var.name}, but the model declares {var.dtype}{list(var.shape or ())}"
    return None


def _are_compatible(declared: tuple[int, ...] | None, actual: Shape | None) -> bool:
    if declared is None or actual is None:
        return True
    pairs = zip(declared, actual)
    return len(declared) == len(actual) and all(
        size < 0 or not isinstance(dim, int) or size == dim for size, dim in pairs
    )


def _is_wrapped(results: Any) -> bool:
    """Return True if a mapper whose one result is a list returned `(items,)` and not `items`."""
    return not isinstance(results, (Value, Complex)) and len(results) == 1 and isinstance(results[0], list)


def _has_complex_value(argument: Any) -> bool:
    return isinstance(argument, Complex) or (
        isinstance(argument, list) and any(isinstance(item, Complex) for item in argument)
    )


def _get_complex_part(argument: Any, index: int) -> Any:
    if isinstance(argument, list):
        return [_get_complex_part(item, index) for item in argument]
    return argument[index] if isinstance(argument, Complex) else argument


def _combine_complex_parts(real: Any, imag: Any) -> Any:
    if isinstance(real, Value):
        return Complex(real, imag)
    return real and [_combine_complex_parts(*parts) for parts in zip(real, imag)]
