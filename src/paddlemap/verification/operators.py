"""Classify Paddle operators, and trace their data flow, for verification."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

from paddlemap.core.paddle_ir.nms_results import is_copy as is_copy
from paddlemap.core.paddle_ir.program import Op, Program, Var, flatten_ports, walk_ops

_RANDOM = {
    "bernoulli", "exponential", "gaussian", "gaussian_inplace", "gumbel_softmax", "multinomial", "randint", "random",
    "randperm", "sampling_id", "truncated_gaussian_random", "uniform", "uniform_inplace",
    "uniform_random_batch_size_like",
}  # fmt: skip
DATA_MOVEMENT = {
    "assign", "cast", "concat", "flatten", "reshape", "slice", "squeeze", "transpose", "unsqueeze", "where",
}  # fmt: skip
# ONNX Runtime's Sigmoid and Erf are off by 1e-7, however small these results are.
_SATURATING = {"gelu", "hardsigmoid", "hardswish", "logsigmoid", "mish", "sigmoid", "silu", "softplus", "swish"}
ORDERING = {"argmax", "argmin", "argsort", "kthvalue", "topk"}
DETECTION = {"generate_proposals", "matrix_nms", "multiclass_nms", "multiclass_nms3", "nms"}
_DISCONTINUOUS = {
    "ceil", "crf_decoding", "distribute_fpn_proposals", "equal", "floor", "greater_equal", "greater_than",
    "grid_sample", "less_equal", "less_than", "not_equal", "quantize_linear", "round", "sign", "trunc",
    "viterbi_decode", "yolo_box",
}  # fmt: skip
_STEP_FUNCTIONS = {
    "ceil", "equal", "floor", "greater_equal", "greater_than", "less_equal", "less_than", "not_equal", "round", "sign",
    "trunc",
}  # fmt: skip
_ARITHMETIC = {"add", "divide", "multiply", "subtract"}
_EXACT_UNARY = {"abs", "clip", "relu", "scale", "split", *DATA_MOVEMENT}
# The values that Paddle 2.6 and 3 use, regardless of the file's attributes.
_IGNORED_ATTRIBUTES = {
    "swish": {"beta": 1},
    "relu6": {"threshold": 6},
    "hardswish": {"offset": 3, "scale": 6, "threshold": 6},
}


def _walk_op(op: Op) -> Iterator[Op]:
    yield op
    for block in op.blocks:
        yield from walk_ops(block)


def is_random(op: Op) -> bool:
    return any(nested_op.name in _RANDOM for nested_op in _walk_op(op))


def is_discontinuous(op: Op) -> bool:
    """Return True if an arbitrarily small change of an input can cause a large change of a result."""
    categories = (ORDERING, DETECTION, _DISCONTINUOUS)
    return any(
        nested_op.name.startswith("fake_quantize") or any(nested_op.name in names for names in categories)
        for nested_op in _walk_op(op)
    )


def has_step_function(op: Op) -> bool:
    return any(nested_op.name in _STEP_FUNCTIONS for nested_op in _walk_op(op))


def is_exact(op: Op) -> bool:
    """Return True for scalar arithmetic and data movement, whose results IEEE 754 defines exactly."""
    if op.name in _ARITHMETIC:
        return any(var.shape is not None and set(var.shape) <= {1} for var in get_operands(op))
    return op.name in _EXACT_UNARY


def find_saturated_vars(ops: Iterable[Op]) -> set[Var]:
    """Return the results of saturating activations, also moved or scaled. Their smallest values are rounding error."""
    saturated_vars: set[Var] = set()
    for op in ops:
        is_propagating = op.name in DATA_MOVEMENT or op.name in ("multiply", "scale", "split", "topk")
        if op.name in _SATURATING or (is_propagating and not saturated_vars.isdisjoint(get_operands(op))):
            saturated_vars.update(flatten_ports(op.results))
    return saturated_vars


def list_ignored_attributes(ops: Iterable[Op]) -> list[str]:
    return list(
        dict.fromkeys(
            note for op in ops for nested_op in _walk_op(op) for note in _describe_ignored_attributes(nested_op)
        )
    )


def _describe_ignored_attributes(op: Op) -> Iterator[str]:
    ignored = [(name, effective_value, "2.6") for name, effective_value in _IGNORED_ATTRIBUTES.get(op.name, {}).items()]
    if op.name in ("quantize_linear", "dequantize_linear") and "qmax" not in op.attrs:
        ignored.append(("bit_length", 8, "3"))
    for name, effective_value, since_version in ignored:
        if op.attrs.get(name, effective_value) != effective_value:
            yield (
                f"The file gives {op.name} {name}={op.attrs[name]:g}. The export obeys it, "
                f"but Paddle {since_version} and later ignore it and use {effective_value}."
            )


def get_operands(op: Op) -> list[Var]:
    """Return the operands of `op`, including those of its blocks."""
    input_vars = [var for nested_op in _walk_op(op) for var in flatten_ports(nested_op.inputs.values())]
    return input_vars + [var for nested_op in _walk_op(op) for block in nested_op.blocks for var in block.results]


def find_upstream_ops(program: Program, outputs: Iterable[Var], boundary_vars: Collection[Var]) -> list[Op]:
    """Return the operators that compute `outputs` from `boundary_vars`, in program order."""
    live_vars, upstream_ops = set(outputs), []
    for op in reversed(program.body.ops):
        if not live_vars.isdisjoint(flatten_ports(op.results)):
            upstream_ops.append(op)
            live_vars.update(var for var in get_operands(op) if var not in boundary_vars)
    return upstream_ops[::-1]


def find_downstream_vars(
    ops: Iterable[Op], is_source: Callable[[Op], bool], boundary_vars: Collection[Var] = ()
) -> set[Var]:
    """Return the results of operators that satisfy `is_source`, and their dependents except via `boundary_vars`."""
    downstream_vars: set[Var] = set()
    for op in ops:
        if is_source(op) or any(var in downstream_vars and var not in boundary_vars for var in get_operands(op)):
            downstream_vars.update(flatten_ports(op.results))
    return downstream_vars
