"""The derivative of each ONNX operator, as a vector-Jacobian product."""

import math
from collections.abc import Callable
from typing import Any

from paddlemap import Builder, Node, Unsupported, Value
from paddlemap.core.tensors.dtypes import INT64

# (g, node, the gradient of each output, index) gives the gradient of the input at `index`, or None if it is 0.
type Rule = Callable[[Builder, Node, list[Value], int], Value | None]

RULES: dict[str, Rule] = {}
# The slope at x, where y is the result. Where Paddle keeps only y, the slope must not use x.
SLOPES: dict[str, Callable[..., Value | float]] = {
    "Abs": lambda g, x, y: g.Sign(x),
    "Acos": lambda g, x, y: -1 / g.Sqrt(1 - x * x),
    "Acosh": lambda g, x, y: 1 / g.Sqrt(x * x - 1),
    "Asin": lambda g, x, y: 1 / g.Sqrt(1 - x * x),
    "Asinh": lambda g, x, y: 1 / g.Sqrt(x * x + 1),
    "Atan": lambda g, x, y: 1 / (1 + x * x),
    "Atanh": lambda g, x, y: 1 / (1 - x * x),
    "Cos": lambda g, x, y: -g.Sin(x),
    "Cosh": lambda g, x, y: g.Sinh(x),
    "Elu": lambda g, x, y, alpha=1.0: g.Where(x > 0, 1.0, g.Exp(g.Where(x > 0, 0.0, x)) * alpha),
    "Erf": lambda g, x, y: g.Exp(-(x * x)) * (2 / math.sqrt(math.pi)),
    "Exp": lambda g, x, y: y,
    "HardSigmoid": lambda g, x, y, alpha=0.2, beta=0.5: g.cast((y > 0) & (y < 1), y.dtype) * alpha,
    "LeakyRelu": lambda g, x, y, alpha=0.01: g.Where(x < 0, alpha, g.const(1, x.dtype)),
    "Log": lambda g, x, y: 1 / x,
    "Neg": lambda g, x, y: -1,
    "Reciprocal": lambda g, x, y: -(y * y),
    "Relu": lambda g, x, y: g.cast(y > 0, y.dtype),
    "Selu": lambda g, x, y, alpha, gamma: g.Where(y > 0, gamma, y + gamma * alpha),
    "Sigmoid": lambda g, x, y: y * (1 - y),
    "Sin": lambda g, x, y: g.Cos(x),
    "Sinh": lambda g, x, y: g.Cosh(x),
    "Softplus": lambda g, x, y: g.Sigmoid(x),
    "Sqrt": lambda g, x, y: 0.5 / y,
    "Tan": lambda g, x, y: 1 + y * y,
    "Tanh": lambda g, x, y: 1 - y * y,
}


def register_rule(*ops: str) -> Callable[[Rule], Rule]:
    def add_rule(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return add_rule


def reduce_to_shape(g: Builder, gradient: Value, x: Value) -> Value:
    """Sum over the axes along which `x` was broadcast. A dynamic dimension may be 1 at run time."""
    if extra_count := gradient.rank - x.rank:
        gradient = g.ReduceSum(gradient, axes=[*range(extra_count)], keepdims=0)
    for axis, dim in enumerate(x.dims):
        if dim == gradient.dims[axis] or (isinstance(dim, int) and dim != 1):
            continue
        total = g.ReduceSum(gradient, axes=[axis])
        if dim != 1:
            size, full_size = (g.cast(g.size(value, axis), INT64) for value in (x, gradient))
            total = g.slice(g.Where(g.Equal(size, full_size), gradient, total), [axis], [0], [size])
        gradient = total
    return gradient


def _scatter_add(g: Builder, x: Value, indices: Value, updates: Value, axis: int) -> Value:
    """Return zeros like `x`, plus `updates` at `indices` along `axis`: the transpose of Gather."""
    indices = g.cast(indices, INT64)
    moved_axes = range(axis, axis + indices.rank)
    updates = g.transpose(updates, [*moved_axes, *(index for index in range(updates.rank) if index not in moved_axes)])
    zeros = g.full([g.size(x, axis), *(size for index, size in enumerate(g.sizes(x)) if index != axis)], 0, x.dtype)
    return g.move_axis(g.ScatterND(zeros, indices[..., None], updates, reduction="add"), 0, axis)


@register_rule(*SLOPES)
def _differentiate_unary(g: Builder, node: Node, gradients: list[Value], index: int) -> Value:
    return gradients[0] * SLOPES[node.op](g, node.inputs[0], node.output, **node.attrs)


@register_rule("Ceil", "Floor", "Round", "Sign")
def _differentiate_step(g: Builder, node: Node, gradients: list[Value], index: int) -> None:
    return None


@register_rule("Cast", "Identity")
def _differentiate_cast(g: Builder, node: Node, gradients: list[Value], index: int) -> Value:
    return g.cast(gradients[0], node.get_input(0).dtype)


@register_rule("Add", "Div", "Expand", "Mul", "Pow", "PRelu", "Sub", "Sum", "Where", "Max", "Min")
def _differentiate_broadcasting(g: Builder, node: Node, gradients: list[Value], index: int) -> Value | None:
    (gradient,), x, y, operands = gradients, node.get_input(index), node.output, node.operands
    match node.op, index:
        case "Sub", 1:
            gradient = -gradient
        case "Mul", _:
            gradient = gradient * operands[1 - index]
        case "Div", _:
            gradient = gradient / operands[1] if index == 0 else -(gradient * y / x)
        case "Pow", 0:
            exponent = g.cast(operands[1], x.dtype)
            gradient = gradient * (exponent * x ** g.Where(g.Equal(exponent, 0), exponent, exponent - 1))
        case "Pow", 1:
            gradient = gradient * (y * g.Log(operands[0]))
        case "PRelu", _:
            gradient = g.Where(operands[0] > 0, gradient if index == 0 else 0.0, gradient * operands[1 - index])
        case "Where", _:
            gradient = g.Where(operands[0], *((gradient, 0.0) if index == 1 else (0.0, gradient)))
        case "Max" | "Min", _:  # equal operands share the gradient
            shares = [g.cast(g.Equal(operand, y), y.dtype) for operand in operands]
            gradient = gradient * shares[index] / sum(shares[1:], shares[0])
    return reduce_to_shape(g, gradient, x)


@register_rule("Clip")
def _differentiate_clip(g: Builder, node: Node, gradients: list[Value], index: int) -> Value:
    """The slope at a bound is 0, as in Paddle's activations."""
    if index:
        raise Unsupported("the bounds of a clip have no derivative")
    gradient, x = gradients[0], node.get_input(0)
    for bound, compare in ((node.get_optional_input(1), g.Greater), (node.get_optional_input(2), g.Less)):
        gradient = gradient if bound is None else g.Where(compare(x, bound), gradient, 0.0)
    return gradient


@register_rule("LogSoftmax", "Softmax")
def _differentiate_softmax(g: Builder, node: Node, gradients: list[Value], index: int) -> Value:
    (gradient,), y, axes = gradients, node.output, [node.attrs.get("axis", -1)]
    if node.op == "Softmax":
        return (gradient - g.ReduceSum(gradient * y, axes=axes)) * y
    return gradient - g.Exp(y) * g.ReduceSum(gradient, axes=axes)


@register_rule("MatMul")
def _differentiate_matmul(g: Builder, node: Node, gradients: list[Value], index: int) -> Value:
    (gradient,), (a, b) = gradients, node.operands
    if b.rank == 1:
        gradient, b = gradient[..., None], b[:, None]
    if a.rank == 1:
        gradient, a = gradient[..., None, :], a[None]
    product = g.MatMul(gradient, g.swap_axes(b, -1, -2)) if index == 0 else g.MatMul(g.swap_axes(a, -1, -2), gradient)
    product = reduce_to_shape(g, product, (a, b)[index])
    return g.squeeze(product, [index]) if node.get_input(index).rank == 1 else product


@register_rule("ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd")
@register_rule("ReduceSum", "ReduceSumSquare")
def _differentiate_reduction(g: Builder, node: Node, gradients: list[Value], index: int) -> Value:
    x, axes_input, y, (gradient,) = node.get_input(0), node.get_optional_input(1), node.output, gradients
    axes = [] if axes_input is None else axes_input.ints
    if axes is None:
        raise Unsupported("the axes of a reduction must be known at export")
    axes = sorted(map(x.normalize_axis, axes or range(x.rank)))
    if not node.attrs.get("keepdims", 1):
        gradient, y = g.unsqueeze(gradient, axes), g.unsqueeze(y, axes)
    match node.op:
        case "ReduceMean":
            count: Any = math.prod(g.size(x, axis) for axis in axes)
            gradient = gradient / g.cast(count, x.dtype)
        case "ReduceMax" | "ReduceMin":  # equal elements share the gradient
            shares = g.cast(g.Equal(x, y), x.dtype)
            return shares * (gradient / g.ReduceSum(shares, axes=axes))
        case "ReduceL1":
            return gradient * g.Sign(x)
        case "ReduceL2":  # 0 at the origin
            return x * (gradient / g.Where(y > 0, y, 1.0))
        case "ReduceLogSumExp":
            return gradient * g.Exp(x - y)
        case "ReduceProd":
            return gradient * y / x
        case "ReduceSumSquare":
            return x * (gradient * 2)
    return g.expand(gradient, g.sizes(x))


@register_rule("CumSum")
def _differentiate_cumsum(g: Builder, node: Node, gradients: list[Value], index: int) -> Value:
    return g.emit("CumSum", [gradients[0], node.inputs[1]], node.attrs | {"reverse": 1 - node.attrs.get("reverse", 0)})[
        0
    ]


@register_rule("Flatten", "Reshape", "Squeeze", "Unsqueeze")
def _differentiate_reshape(g: Builder, node: Node, gradients: list[Value], index: int) -> Value:
    return g.reshape(gradients[0], g.sizes(node.get_input(0)))


@register_rule("Transpose")
def _differentiate_transpose(g: Builder, node: Node, gradients: list[Value], index: int) -> Value:
    perm = [*node.attrs["perm"]]
    return g.transpose(gradients[0], map(perm.index, range(len(perm))))


@register_rule("Trilu")
def _differentiate_triangle(g: Builder, node: Node, gradients: list[Value], index: int) -> Value:
    return g.emit("Trilu", [gradients[0], *node.inputs[1:]], node.attrs)[0]


@register_rule("Concat")
def _differentiate_concat(g: Builder, node: Node, gradients: list[Value], index: int) -> Value:
    axis = node.attrs["axis"]
    return g.split(gradients[0], [g.size(part, axis) for part in node.operands], axis)[index]


@register_rule("Split")
def _differentiate_split(g: Builder, node: Node, gradients: list[Value], index: int) -> Value:
    return g.concat(gradients, node.attrs.get("axis", 0))


@register_rule("Gather")
def _differentiate_gather(g: Builder, node: Node, gradients: list[Value], index: int) -> Value:
    x, indices = node.operands
    return _scatter_add(g, x, indices, gradients[0], x.normalize_axis(node.attrs.get("axis", 0)))


@register_rule("Slice")
def _differentiate_slice(g: Builder, node: Node, gradients: list[Value], index: int) -> Value:
    x, (gradient,), axes_input, steps = node.get_input(0), gradients, *map(node.get_optional_input, (3, 4))
    axes = range(node.get_input(1).known_size(0)) if axes_input is None else axes_input.ints
    if axes is None:
        raise Unsupported("the axes of a slice must be known at export")
    for position, axis in enumerate(map(x.normalize_axis, axes)):
        start, end = (node.get_input(operand)[position : position + 1] for operand in (1, 2))
        step = None if steps is None else steps[position : position + 1]
        indices = g.slice(g.arange(g.size(x, axis)), [0], start, end, step)
        if (constants := indices.ints) and constants == [*range(constants[0], constants[-1] + 1)]:
            pads = [0] * 2 * x.rank
            pads[axis], pads[x.rank + axis] = constants[0], x.known_size(axis) - 1 - constants[-1]
            gradient = g.Pad(gradient, pads)
        else:
            sizes = g.sizes(gradient)
            sizes[axis] = g.size(x, axis)
            gradient = _scatter_add(g, g.full(sizes, 0, x.dtype), indices, gradient, axis)
    return gradient


@register_rule("GatherElements", "GatherND", "Pad", "Tile")
def _differentiate_selection(g: Builder, node: Node, gradients: list[Value], index: int) -> Value | None:
    """Select from the elements' indices in the same way. Index 0 stands for a constant of the padding."""
    if index:
        return None
    x = node.get_input(0)
    count: Any = math.prod(g.sizes(x))
    positions = g.reshape(g.arange(count) + 1, g.sizes(x))
    arguments = [None if node.op == "Pad" and slot == 2 else value for slot, value in enumerate(node.inputs)][1:]
    (indices,) = g.emit(node.op, [positions, *arguments], node.attrs)
    sums = _scatter_add(g, g.full([count + 1], 0, x.dtype), g.flatten(indices), g.flatten(gradients[0]), 0)
    return g.reshape(sums[1:], g.sizes(x))


@register_rule("ScatterElements", "ScatterND")
def _differentiate_scatter(g: Builder, node: Node, gradients: list[Value], index: int) -> Value:
    (gradient,), (_, indices, updates), attrs = gradients, node.operands, dict(node.attrs)
    if (reduction := attrs.pop("reduction", "none")) not in ("none", "add"):
        raise Unsupported(f"the derivative of a scatter with the reduction {reduction} is not mapped")
    if index:
        return g.emit(node.op.replace("Scatter", "Gather"), [gradient, indices], attrs)[0]
    return gradient if reduction == "add" else g.emit(node.op, [gradient, indices, g.full_like(updates, 0)], attrs)[0]
