"""Axes that Paddle removes or keeps depending on sizes at run time."""

from collections.abc import Mapping

from paddlemap import Builder, Mapper, Unsupported, Value
from paddlemap.core.paddle_ir.program import Op, Var, flatten_ports, walk_ops
from paddlemap.core.tensors.dimensions import MAX_RANK

DYNAMIC_RANK_LIMIT = (
    "if the rank depends on dynamic dimensions, later operators must either work at any rank or allow only one; "
    "an output is declared with the rank that Paddle declares"
)
_OPERAND_RANKS = {
    **dict.fromkeys("conv2d conv2d_transpose depthwise_conv2d fused_conv2d pool2d grid_sample".split(), 4),
    **dict.fromkeys("bilinear_interp bicubic_interp pixel_shuffle unfold".split(), 4),
    **dict.fromkeys("conv3d conv3d_transpose pool3d pad3d trilinear_interp".split(), 5),
    **dict.fromkeys("bmm rnn linear_interp".split(), 3),
}
_RANK_PRESERVING_OPS = frozenset(
    """
    abs add assign batch_norm cast clip divide dropout exp flip gelu hardsigmoid hardswish layer_norm leaky_relu log
    log_softmax matmul multiply relu relu6 scale sigmoid silu softmax sqrt subtract swish tanh
    """.split()
)
_AXIS_ATTRIBUTES = dict.fromkeys(("flip", "log_softmax", "softmax", "topk"), "axis") | {"slice": "axes"}


def squeeze_conditionally(mapper: Mapper, g: Builder, x: Value, conditions: Mapping[int, Value]) -> Value:
    """Compute the operator's result: `x` without each axis whose condition holds at run time."""
    allowed_ranks = _find_allowed_ranks(mapper, range(x.rank - len(conditions), x.rank + 1))
    if allowed_ranks == [x.rank]:
        return x
    if allowed_ranks == [x.rank - len(conditions)]:
        return g.squeeze(x, conditions)
    if g.requires_static_ranks:
        raise Unsupported(
            f"the rank of its result depends on the dynamic dimensions of {x}, and a later operator needs a static "
            "rank. Fix the dimensions with --input-shape, or reshape the result in the model"
        )
    # The extra axis makes a Squeeze the producer, by which lowering recognizes a data-dependent rank.
    x = x[None]
    for axis in sorted(conditions, reverse=True):
        x = _squeeze_if(g, x, axis + 1, conditions[axis])
    return g.squeeze(x, [0])


def _squeeze_if(g: Builder, x: Value, axis: int, condition: Value) -> Value:
    result: Value = g.If(condition, lambda: [g.squeeze(x, [axis])], lambda: [x])[0]
    return result


def _find_allowed_ranks(mapper: Mapper, ranks: range) -> list[int]:
    """Return the `ranks` of the operator's result at which Paddle can run the later operators of its block."""
    same_rank_vars = set(flatten_ports(mapper.op.results[:1]))
    blocks = (mapper.program.body, *(block for op in walk_ops(mapper.program.body) for block in op.blocks))
    ops = next(b.ops for b in blocks if any(same_rank_vars.intersection(flatten_ports(op.results)) for op in b.ops))
    for op in ops:
        if get_first_operand(op) in same_rank_vars:
            required_ranks = _get_required_ranks(op)
            ranks = range(max(ranks.start, required_ranks.start), min(ranks.stop, required_ranks.stop))
            if op.name in _RANK_PRESERVING_OPS and not _can_change_rank(op, ranks.start):
                same_rank_vars.update(flatten_ports(op.results[:1]))
    return list(ranks)


def get_first_operand(op: Op) -> Var | None:
    """The inputs of an operator in oneDNN's dialect have no names."""
    operand = op.inputs.get("x") or op.inputs.get("input") or op.inputs.get("x0")
    return operand if isinstance(operand, Var) else None


def _get_required_ranks(op: Op) -> range:
    if rank := len(op.attrs.get("perm") or ()) or _OPERAND_RANKS.get(op.name):
        return range(rank, rank + 1)
    axes = op.attrs.get(_AXIS_ATTRIBUTES.get(op.name, ""), [])
    min_rank = max((max(axis + 1, -axis) for axis in (axes if isinstance(axes, list) else [axes])), default=0)
    return range(min_rank if min_rank > 1 else 0, MAX_RANK)  # a tensor of rank 0 has the axes 0 and -1


def _can_change_rank(op: Op, min_rank: int) -> bool:
    if not isinstance(y := op.inputs.get("y", op.inputs.get("x1")), Var):
        return False
    if y.weight is None:
        return True
    return len(y.weight.shape) != 2 if op.name == "matmul" else len(y.weight.shape) > min_rank
