"""Seeded random ONNX programs for fuzz_runtimes.py. A program is a chain of steps, each of one to a few operators."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from paddlemap import Builder, PaddlemapError, Value
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dtypes import BOOL, FLOAT32, INT8, INT32, INT64, Array
from paddlemap.core.writer.model_writer import serialize_model
from paddlemap.core.writer.serializer import ModelProtoBuilder

_OPSET = 17
_SIZES = (1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 9, 16, 17)
_MAX_INPUT_ELEMENTS = 6000
_ACTIVATIONS = (
    "Abs Atan Celu Cos Elu Erf HardSigmoid HardSwish LeakyRelu Neg Relu Selu Sigmoid Sin Softplus Softsign Tanh"
)


class Program(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]  # of the input in each run; an axis is dynamic if they differ in it
    steps: tuple[tuple[str, int], ...]  # the name and the seed of each step


class _InapplicableStepError(Exception):
    """The step does not take a tensor of this shape."""


def _require(condition: object) -> None:
    if not condition:
        raise _InapplicableStepError


class _StepEmitter(random.Random):
    """Each `emit_*` method maps the float32 tensor `x` to another, with random attributes."""

    g: Builder
    earlier_values: list[Value]

    def create_weight(self, *shape: int) -> Value:
        return self.g.const(np.random.default_rng(self.getrandbits(32)).normal(0, 0.5, shape).astype(FLOAT32))

    def get_static_size(self, x: Value, axis: int) -> int:
        size = x.dims[axis]
        if not isinstance(size, int):
            raise _InapplicableStepError
        return size

    def choose_axis(self, x: Value) -> int:
        _require(x.rank)
        return self.randrange(-x.rank, x.rank)

    def choose_axes(self, x: Value) -> list[int]:
        _require(x.rank)
        return sorted(self.sample(range(x.rank), self.randint(1, min(x.rank, 3))))

    def choose_ints(self, choices: Sequence[int], count: int) -> list[int]:
        return [self.choice(choices)] * count if self.random() < 0.6 else self.choices(choices, k=count)

    def choose_operand(self, x: Value) -> Value:
        """Return a constant, a reduction of `x` or an earlier value, which broadcasts to `x`."""
        kind = self.choice(["scalar", "constant", "reduction", "earlier"])
        if kind == "constant":
            dims = x.dims[self.randint(0, x.rank) :]
            return self.create_weight(*(dim if isinstance(dim, int) and self.random() < 0.6 else 1 for dim in dims))
        if kind == "reduction":
            return self.g.ReduceMean(x, self.choose_axes(x)) + 0.37
        if kind == "earlier":
            for value in self.earlier_values:
                if value is not x and value.rank == x.rank and all(a in (1, b) for a, b in zip(value.dims, x.dims)):
                    return value + 0.01 if self.random() < 0.2 else value
        return self.create_weight()

    def choose_window(self, x: Value) -> dict[str, Any]:
        _require(3 <= x.rank <= 5)
        kernel = self.choose_ints([1, 2, 3, 3, 5], x.rank - 2)
        attrs: dict[str, Any] = {"kernel_shape": kernel, "strides": self.choose_ints([1, 1, 2, 3], x.rank - 2)}
        if self.random() < 0.15:
            return attrs | {"auto_pad": "SAME_UPPER"}
        pads = [self.randint(0, size // 2) for size in kernel * 2]
        return attrs | {"pads": pads if self.random() < 0.3 else pads[: len(kernel)] * 2}

    def emit_activation(self, x: Value) -> Value:
        return self.g.emit(self.choice(_ACTIVATIONS.split()), [x])[0]

    def emit_composite_activation(self, x: Value) -> Value:
        g = self.g
        functions: list[Callable[[], Value]] = [
            lambda: x * g.Sigmoid(x),
            lambda: x * (g.Erf(x / 2**0.5) + 1) * 0.5,
            lambda: x * g.Tanh(g.Softplus(x)),
            lambda: g.Clip(x, *self.choice([(0, 6), (-1, 1), (None, 0.5), (0.1, None)])),
            lambda: g.Log(g.Abs(x) + 0.1),
            lambda: g.Exp(-g.Abs(x)),
            lambda: g.Reciprocal(g.Sqrt(x * x + 1)),
            lambda: g.Pow(x, self.choice([2.0, 3.0, 5.0])),
            lambda: g.Pow(g.Relu(x), self.choice([1.5, 2.5])),
            lambda: g.Pow(2.0, g.Clip(x, -4, 4)),
            lambda: g.PRelu(x, self.create_weight(self.get_static_size(x, 1), *[1] * (x.rank - 2))),
            lambda: g.emit(self.choice(["Ceil", "Floor", "Round", "Sign"]), [x + 0.013])[0],
        ]
        _require(x.rank > 1)
        return self.choice(functions)()

    def emit_arithmetic(self, x: Value) -> Value:
        op, operands = self.choice("Add Add Sub Mul Mul Div Max Min".split()), [x, self.choose_operand(x)]
        self.shuffle(operands)
        return self.g.emit(op, [operands[0], self.g.Abs(operands[1]) + 0.5] if op == "Div" else operands)[0]

    def emit_selection(self, x: Value) -> Value:
        g, op = self.g, self.choice(["Greater", "GreaterOrEqual", "Less", "LessOrEqual"])
        (mask,) = g.emit(op, [x, self.choose_operand(x) + 0.013])
        if self.random() < 0.4:
            (mask,) = g.emit(self.choice(["And", "Or", "Xor"]), [mask, ~(self.choose_operand(x) > 0.113)])
        branches = [x, self.choose_operand(x)]
        self.shuffle(branches)
        return g.cast(mask, FLOAT32) if self.random() < 0.3 else g.Where(mask, *branches)

    def emit_integer_arithmetic(self, x: Value) -> Value:
        g, divisor = self.g, self.choice([2, 3, 7, -3])
        integers = g.cast(g.Clip(x, -50, 50) * 9.73 + 0.013, self.choice([INT32, INT64]))
        functions: list[Callable[[], Value]] = [
            lambda: integers / divisor,
            lambda: integers // divisor,
            lambda: integers % divisor,
            lambda: g.Abs(integers) * divisor - 1,
            lambda: g.Clip(integers, -3, 5),
            lambda: g.Max(integers, -integers),
            lambda: g.cast(integers, BOOL),
            lambda: g.Equal(integers, divisor),
            lambda: g.CumSum(integers, self.choose_axis(x)),
            lambda: g.emit(self.choice(["ReduceMax", "ReduceSum"]), [integers, g.vector(self.choose_axes(x))])[0],
        ]
        return g.cast(self.choice(functions)(), FLOAT32)

    def emit_reduction(self, x: Value) -> Value:
        op = "Reduce" + self.choice("Max Min Mean Mean Sum Prod L1 L2 LogSumExp".split())
        operands = [self.g.Cos(x) if op == "ReduceProd" else x, self.g.vector(self.choose_axes(x))]
        return self.g.emit(op, operands, {"keepdims": self.randint(0, 1)})[0]

    def emit_cumulative_sum(self, x: Value) -> Value:
        return self.g.CumSum(x, self.choose_axis(x), exclusive=self.randint(0, 1), reverse=self.randint(0, 1))

    def emit_ordering(self, x: Value) -> Value:
        g, axis = self.g, self.choose_axis(x)
        keys = g.Floor(x * 3.1 + 0.013)  # with ties
        if self.random() < 0.5:
            op = self.choice(["ArgMax", "ArgMin"])
            return g.cast(g.emit(op, [keys], {"axis": axis, "keepdims": self.randint(0, 1)})[0], FLOAT32)
        count = self.choice([1, g.size(x, axis), *([2] if x.dims[axis] != 1 else [])])
        return g.cast(self.choice(g.TopK(keys, count, axis=axis, largest=self.random() < 0.5)), FLOAT32)

    def emit_softmax(self, x: Value) -> Value:
        logits = self.choice([x, x, x + 100, x * 30])
        return self.g.emit(self.choice(["Softmax", "Softmax", "LogSoftmax"]), [logits], {"axis": self.choose_axis(x)})[
            0
        ]

    def emit_normalization(self, x: Value) -> Value:
        _require(x.rank > 1)
        g, kind = self.g, self.choice(["layer", "layer", "instance", "batch"])
        x = x + self.choice([0, 0, 30])
        if kind == "layer":
            axis = self.choice([-1, -1, -2])
            shape = [self.get_static_size(x, index) for index in range(axis, 0)]
            bias = self.choice([None, self.create_weight(*shape)])
            return g.LayerNormalization(x, self.create_weight(*shape), bias, axis=axis, epsilon=0.01)
        scale, bias, mean, variance = (self.create_weight(self.get_static_size(x, 1)) for _ in range(4))
        if kind == "batch":
            return g.BatchNormalization(x, scale, bias, mean, g.Abs(variance) + 0.5)
        _require(x.rank > 2)
        return g.InstanceNormalization(x, scale, bias, epsilon=0.01)

    def emit_convolution(self, x: Value) -> Value:
        attrs, channel_count = self.choose_window(x), self.get_static_size(x, 1)
        group_count = self.choice([1, 1, channel_count, 2 - channel_count % 2])
        output_count = group_count * self.choice([1, 1, 2, 3, 8] if group_count < 5 else [1, 1, 2])
        if "pads" in attrs:
            attrs["dilations"] = self.choose_ints([1, 1, 1, 2], x.rank - 2)
        bias, attrs["group"] = self.choice([None, self.create_weight(output_count)]), group_count
        if self.random() < 0.7:
            weight = self.create_weight(output_count, channel_count // group_count, *attrs["kernel_shape"])
            return self.g.emit("Conv", [x, weight, bias], attrs)[0]
        if "pads" in attrs and self.random() < 0.3:
            attrs["output_padding"] = [self.randrange(stride) for stride in attrs["strides"]]
        weight = self.create_weight(channel_count, output_count // group_count, *attrs["kernel_shape"])
        return self.g.emit("ConvTranspose", [x, weight, bias], attrs)[0]

    def emit_pointwise_convolution(self, x: Value) -> Value:
        _require(x.rank == 4)
        channel_count = self.get_static_size(x, 1)
        output_count = self.choice([channel_count, channel_count, 5, 16])
        return self.g.Conv(x, self.create_weight(output_count, channel_count, 1, 1), self.create_weight(output_count))

    def emit_pool(self, x: Value) -> Value:
        attrs, op = self.choose_window(x), self.choice(["AveragePool", "MaxPool"])
        if self.random() < 0.2:
            return self.g.emit(f"Global{op}", [x])[0]
        for size, dim in zip(attrs["kernel_shape"], x.dims[2:]):  # no runtime defines a window beyond the input
            _require(size <= dim if isinstance(dim, int) else size <= 2)
        _require(all(stride <= size for stride, size in zip(attrs["strides"], attrs["kernel_shape"])))
        attrs["ceil_mode"] = int("pads" in attrs and self.random() < 0.3)
        return self.g.emit(op, [x], attrs | ({} if op == "MaxPool" else {"count_include_pad": self.randint(0, 1)}))[0]

    def emit_resize(self, x: Value) -> Value:
        _require(3 <= x.rank <= 5)
        mode = self.choice(["nearest", "linear", "cubic"] if x.rank == 4 else ["nearest", "linear"])
        transformations = ["asymmetric"] if mode == "nearest" else ["half_pixel", "pytorch_half_pixel", "asymmetric"]
        attrs = {"mode": mode, "coordinate_transformation_mode": self.choice([*transformations, "align_corners"])}
        if mode == "nearest":
            is_aligned = attrs["coordinate_transformation_mode"] == "align_corners"
            attrs["nearest_mode"] = "round_prefer_ceil" if is_aligned else "floor"
        if self.random() < 0.5:
            scales = [1, 1, *(factor / 2 for factor in self.choose_ints([1, 3, 4, 4, 6], x.rank - 2))]
            return self.g.emit("Resize", [x, None, self.g.const(scales, FLOAT32)], attrs)[0]
        sizes = self.g.vector([*self.g.sizes(x)[:2], *self.choose_ints([1, 4, 7, 11], x.rank - 2)])
        return self.g.emit("Resize", [x, None, None, sizes], attrs)[0]

    def emit_grid_sample(self, x: Value) -> Value:
        _require(x.rank == 4)
        grid = self.g.expand(self.create_weight(1, 3, 4, 2) * 2, [self.g.size(x, 0), 3, 4, 2])
        mode, padding_mode = self.choice(["bilinear", "nearest"]), self.choice(["zeros", "border", "reflection"])
        return self.g.GridSample(x, grid, mode=mode, padding_mode=padding_mode, align_corners=self.randint(0, 1))

    def emit_matmul(self, x: Value) -> Value:
        _require(x.rank)
        g, kind, column_count = self.g, self.choice(["weight", "weight", "left", "self", "gemm"]), self.choice(_SIZES)
        if kind == "self":
            return g.MatMul(x, g.swap_axes(g.Sin(x), -1, -2) if x.rank > 1 else x)
        if kind == "gemm":
            matrix = g.Flatten(x, axis=self.choice([1, x.rank - 1]))
            is_a_transposed, is_b_transposed = self.random() < 0.2, self.random() < 0.5
            shape = [self.get_static_size(matrix, 1 - is_a_transposed), column_count]
            weight = self.create_weight(*(reversed(shape) if is_b_transposed else shape))
            bias = self.choice([None, *(self.create_weight(*dims) for dims in ([column_count], [1, column_count], []))])
            alpha, beta = self.choice([(1.0, 1.0), (1.0, 1.0), (0.5, 2.0)])
            return g.Gemm(matrix, weight, bias, transA=is_a_transposed, transB=is_b_transposed, alpha=alpha, beta=beta)
        size = self.get_static_size(x, -2 if kind == "left" and x.rank > 1 else -1)
        shape = self.choice([[size], [size, column_count], [size, column_count], [1, size, column_count]])
        if kind == "left":
            return g.MatMul(self.create_weight(*shape[:-2], *reversed(shape[-2:])), x)
        product = g.MatMul(x, self.create_weight(*shape))
        return product + self.create_weight(*shape[1:][-1:]) if self.random() < 0.5 else product

    def emit_attention(self, x: Value) -> Value:
        _require(x.rank in (3, 4))
        g, size = self.g, self.get_static_size(x, -1)
        query, key, value = (g.MatMul(g.Sin(x), self.create_weight(size, 4)) for _ in range(3))
        return g.MatMul(g.Softmax(g.MatMul(query, g.swap_axes(key, -1, -2)) * 0.5, axis=-1), value)

    def emit_recurrence(self, x: Value) -> Value:
        _require(x.rank == 3)
        op, gate_count = self.choice([("GRU", 3), ("LSTM", 4), ("RNN", 1)])
        direction = self.choice(["forward", "reverse", "bidirectional"])
        count, row_count = 1 + (direction == "bidirectional"), 3 * gate_count
        shapes = [(count, row_count, self.get_static_size(x, 2)), (count, row_count, 3), (count, 2 * row_count)]
        state = self.choice([None, self.g.expand(self.create_weight(count, 1, 3), [count, self.g.size(x, 1), 3])])
        inputs = [x, *(self.create_weight(*shape) for shape in shapes), None, *[state] * (1 + (op == "LSTM"))]
        attrs = {"direction": direction, "hidden_size": 3} | ({"linear_before_reset": 1} if op == "GRU" else {})
        return self.choice(self.g.emit(op, inputs, attrs, 2))

    def emit_transpose(self, x: Value) -> Value:
        return self.g.transpose(x, self.sample(range(x.rank), x.rank))

    def emit_reshape(self, x: Value) -> Value:
        g, sizes, axis = self.g, self.g.sizes(x), self.choose_axis(x) % x.rank
        kind = self.choice(["merge", "split", "unsqueeze", "squeeze"])
        if kind == "merge":
            return g.reshape(x, [*sizes[:axis], -1, *sizes[axis + 2 :]])
        if kind == "squeeze":
            return g.squeeze(x, [index for index, dim in enumerate(x.dims) if dim == 1])
        _require(x.rank < 6 and (kind == "unsqueeze" or self.get_static_size(x, axis) % 2 == 0))
        return g.reshape(x, [*sizes[:axis], 2, -1, *sizes[axis + 1 :]]) if kind == "split" else g.unsqueeze(x, [axis])

    def emit_slice(self, x: Value) -> Value:
        bounds = [(1, None), (None, -1), (-2, None), (None, None, 2), (None, None, -1), (-2, None, -2), (1, 100, 3)]
        axes = self.choose_axes(x)
        return x[tuple(slice(*self.choice(bounds)) if axis in axes else slice(None) for axis in range(x.rank))]

    def emit_split(self, x: Value) -> Value:
        axis = self.choose_axis(x)
        _require((size := self.get_static_size(x, axis)) > 1)
        first_size = self.randint(1, size - 1)
        first, second = self.g.split(x, [first_size, size - first_size], axis)
        return self.g.concat([self.g.Relu(second), first], axis)

    def emit_concat(self, x: Value) -> Value:
        other = self.g.Expand(self.choose_operand(x), self.g.Shape(x))
        return self.g.concat(self.sample([x, other], 2), self.choose_axis(x))

    def emit_tile(self, x: Value) -> Value:
        return self.g.Tile(x, [1 + (axis in self.choose_axes(x)) for axis in range(x.rank)]) if x.rank else x

    def emit_pad(self, x: Value) -> Value:
        axes, mode = self.choose_axes(x), self.choice(["constant", "constant", "reflect", "edge"])
        widths = [-1, 0, 1, 2] if mode == "constant" else [0, 1]
        pads = [self.choice(widths) if axis in axes else 0 for axis in [*range(x.rank)] * 2]
        return self.g.Pad(x, pads, self.choice([None, 1.5]) if mode == "constant" else None, mode=mode)

    def emit_gather(self, x: Value) -> Value:
        g, axis = self.g, self.choose_axis(x)
        if self.random() < 0.6:
            return g.Gather(x, g.const(self.choice([0, -1, [0], [-1, 0, 0], [[0, -1], [-1, -1]]])), axis=axis)
        indices = g.ArgMax(g.Floor(x * 3.1 + 0.013), axis=axis)
        if self.random() < 0.5:
            return g.GatherElements(x, indices, axis=axis)
        return g.ScatterElements(x, indices, g.ReduceMean(x, [axis]), axis=axis)

    def emit_rearrangement(self, x: Value) -> Value:
        _require(x.rank > 1)
        if x.rank == 4 and self.get_static_size(x, 1) % 4 == 0:
            return self.g.DepthToSpace(x, blocksize=2, mode=self.choice(["CRD", "DCR"]))
        return self.g.Trilu(x, self.g.const(self.randint(-1, 1)), upper=self.randint(0, 1))

    def emit_size_arithmetic(self, x: Value) -> Value:
        g, axis = self.g, self.choose_axis(x) % x.rank
        size = g.cast(g.size(x, axis), FLOAT32)
        ramp = g.reshape(g.arange(g.size(x, axis), FLOAT32), [-1, *[1] * (x.rank - axis - 1)])
        pads = g.vector([0] * x.rank + [-g.size(x, axis) % 4 if index == axis else 0 for index in range(x.rank)])
        half = g.slice(x, [axis], [g.size(x, axis) // 2], [g.size(x, axis)])
        scaled = [x / g.Max(size - 1, 1), x + ramp / size, x * g.Sqrt(size), g.Clip(x, -1 / size, size / 8)]
        return self.choice([*scaled, g.Pad(x, pads), half])

    def emit_pooled_branch(self, x: Value) -> Value:
        pooled = self.emit_pointwise_convolution(self.g.GlobalAveragePool(x) if x.rank == 4 else x)
        branch = self.g.Conv(x, self.create_weight(self.get_static_size(pooled, 1), self.get_static_size(x, 1), 1, 1))
        operands = self.sample([self.choice([branch, self.emit_activation(branch)]), pooled], 2)
        return self.g.emit(self.choice(["Add", "Add", "Mul"]), operands)[0]

    def emit_quantization(self, x: Value) -> Value:
        scale, zero_point = self.g.const(0.0371, FLOAT32), self.g.const(0, INT8)
        return self.g.DequantizeLinear(self.g.QuantizeLinear(x, scale, zero_point), scale, zero_point)


STEP_NAMES = tuple(name.removeprefix("emit_") for name in vars(_StepEmitter) if name.startswith("emit_"))
# Runtimes may requantize the operators that follow a quantization, so that step is chosen only on request.
_DEFAULT_STEP_NAMES = tuple(name for name in STEP_NAMES if name != "quantization")
_FREQUENT_STEP_NAMES = ("arithmetic", "convolution", "pointwise_convolution", "matmul", "transpose", "reshape")


def create_program(seed: int, has_dynamic_shapes: bool = True, step_names: Sequence[str] = ()) -> Program:
    """`step_names` are the steps to choose from, by default all."""
    generator, shape = random.Random(seed), [_MAX_INPUT_ELEMENTS + 1]
    rank = generator.choice([1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 4, 5])
    while np.prod(shape) > _MAX_INPUT_ELEMENTS:
        shape = [generator.choice([1, 2, 3] if rank > 1 else _SIZES), *generator.choices(_SIZES, k=rank - 1)]
    dynamic_axes = generator.choice([[], [0], [0, *range(2, rank)], [generator.randrange(rank)]]) * has_dynamic_shapes

    def resize_shape(get_size: Callable[[int], int]) -> tuple[int, ...]:
        return tuple(get_size(size) if axis in dynamic_axes else size for axis, size in enumerate(shape))

    shapes = (resize_shape(lambda size: size + 1), resize_shape(lambda size: generator.randint(1, size)))
    names = generator.choices(step_names or _DEFAULT_STEP_NAMES + _FREQUENT_STEP_NAMES, k=generator.randint(3, 8))
    steps = tuple((name, generator.getrandbits(32)) for name in names)
    return Program((*shapes, resize_shape(lambda size: size + 2)), steps)


def serialize_program(program: Program) -> bytes:
    """Return the ONNX model, with the input `x` and the output `y`. A step that does not apply is left out."""
    g = Builder(_OPSET)
    sizes_by_axis = enumerate(zip(*program.shapes))
    dims = (sizes[0] if len(set(sizes)) == 1 else dimensions.create_input_dim("x", i) for i, sizes in sizes_by_axis)
    values = [g.add_input(FLOAT32, tuple(dims), "x")]
    for name, seed in program.steps:
        emitter = _StepEmitter(seed)
        emitter.g, emitter.earlier_values = g, values
        try:
            result = getattr(emitter, f"emit_{name}")(values[-1])
        except (_InapplicableStepError, PaddlemapError):
            continue
        static_sizes = [dim for dim in result.shape or () if isinstance(dim, int)]
        if result.shape is not None and min(static_sizes, default=1) > 0 and np.prod(static_sizes) < 1e5:
            values.append(result)
    graph = Graph(g, values[:1], g.nodes, [values[-1] if values[-1].node else -values[0]])
    graph.nodes, graph.output_names = g.nodes, ["y"]
    graph.prune()
    return serialize_model(ModelProtoBuilder(graph, {}))


def create_inputs(program: Program) -> list[Array]:
    """Return the input of each run."""
    generator = np.random.default_rng(0)
    return [generator.normal(size=shape).astype(FLOAT32) for shape in program.shapes]
