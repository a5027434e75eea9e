"""Rewrite a graph into the form that pnnx converts correctly: each tensor is [batch, one to four axes], in float32.

ncnn's tensors have no batch axis. pnnx guesses which axis to remove, and miscompiles a graph in which that axis moves
or merges with another. So this pass tracks the batch axis, and emits each node again with the batch axis first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from paddlemap.core.builder.builder import Builder
from paddlemap.core.errors import Unsupported
from paddlemap.core.onnx_ir.graph import Graph, Node, Value
from paddlemap.core.ops.inference import Type
from paddlemap.core.passes.infrastructure.base import graph_pass
from paddlemap.core.targets.placement import list_nested_nodes
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dtypes import FLOAT32

PER_SAMPLE = "per sample"  # the doc string of each node that has this form
MAX_RANK = 4  # without the batch axis
_UNARY_OPS = (
    "Abs Acos Asin Atan Ceil Clip Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Log Mish Neg Reciprocal "
    "Relu Sigmoid Sin Softplus Sqrt Tan Tanh"
)
_CHANNEL_FIRST_OPS = (
    "AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GridSample "
    "InstanceNormalization MaxPool Pad PRelu Resize"
)


class _Batch(NamedTuple):
    """The samples of a tensor. `samples[i]` holds, in row-major order, the i-th equal part along `axis`."""

    samples: Value
    axis: int
    shape: tuple[int, ...]  # of one part


def get_batch_size(graph: Graph) -> int | None:
    """Return the first dimension of the inputs, if they have a rank above 1 and the same static one."""
    sizes = {value.shape[0] if value.shape and len(value.shape) > 1 else None for value in graph.inputs}
    size = sizes.pop() if len(sizes) == 1 else None
    return size if isinstance(size, int) and size else None


@graph_pass
def move_batch_axis_first(graph: Graph, g: Builder) -> None:
    """Emit each node that computes the samples independently on tensors whose first axis is the batch."""
    g.clear_cache()
    if (batch_size := get_batch_size(graph)) is not None:
        _Converter(g, batch_size).convert_graph(graph)
    with g.enter_subgraph() as copies:
        for index, value in enumerate(graph.outputs):
            if value.node is None:  # pnnx crashes on an output without a producer, so give it a node to reject
                output_type = Type(value.dtype, value.shape, value.is_sequence)
                (graph.outputs[index],) = g.append_node(Node("Identity", [value], {}), [output_type])
    graph.nodes += copies
    graph.prune()


def find_unmarked_inputs(graph: Graph) -> set[Value]:
    """Return the inputs whose batch axis pnnx cannot find, as those of a partition may be."""
    pooled_values = [node.get_input(0) for node in graph.nodes if node.op in ("Conv", "MaxPool")]
    reshapes = [value.get_producer("Reshape") for value in pooled_values]
    return set(graph.inputs) - {*pooled_values, *(node.get_input(0) for node in reshapes if node)}


def _require(condition: object) -> None:
    if not condition:
        raise Unsupported("the node has no per-sample form")


def _get_shape(value: Value) -> tuple[int, ...]:
    shape = dimensions.get_static_shape(value.shape)
    _require(shape is not None and 0 not in shape and not value.is_sequence)
    return tuple(shape or ())


def _get_ints(node: Node, index: int, default: Iterable[int] = ()) -> list[int]:
    value = node.get_optional_input(index)
    _require(value is None or value.is_constant)
    return list(default) if value is None else value.ints or []


class _Converter:
    def __init__(self, g: Builder, batch_size: int) -> None:
        self.g, self.batch_size = g, batch_size
        self.batches: dict[Value, _Batch] = {}
        self.converters: dict[str, Callable[[Node], tuple[Sequence[Value], int]]] = {
            **dict.fromkeys(_UNARY_OPS.split(), self._convert_unary),
            **dict.fromkeys(_CHANNEL_FIRST_OPS.split(), self._convert_channel_first),
            **dict.fromkeys("Add Div Max Min Mul Pow Sub".split(), self._convert_binary),
            **dict.fromkeys("Flatten Identity Reshape Squeeze Unsqueeze".split(), self._convert_reshape),
            **dict.fromkeys("ReduceMax ReduceMean ReduceMin ReduceSum".split(), self._convert_reduction),
            **dict.fromkeys(("Gather", "Slice", "Split"), self._convert_slice),
            **dict.fromkeys(("LayerNormalization", "Softmax"), self._convert_normalization),
            **dict.fromkeys(("Gemm", "MatMul"), self._convert_matmul),
            **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), self._convert_global_pool),
            "Concat": self._convert_concat,
            **dict.fromkeys(("Expand", "Tile"), self._convert_expand),
            "Transpose": self._convert_transpose,
        }

    def convert_graph(self, graph: Graph) -> None:
        g = self.g
        with g.enter_subgraph() as nodes:
            for value in graph.inputs:
                shape = dimensions.get_static_shape(value.shape)
                if value.dtype == FLOAT32 and shape and 0 not in shape and len(shape) <= MAX_RANK + 1:
                    self.batches[value] = _Batch(self._mark_batch_axis(graph, value), 0, (1, *shape[1:]))
            for node in nodes:
                node.doc = PER_SAMPLE
            restored_values: dict[Value | None, Value] = {}
            # ncnn's Div may be off by one ULP, which changes a quotient that is then rounded to an integer.
            rounded_values = {node.get_input(0) for node in graph.walk() if node.op in ("Cast", "Ceil", "Floor")}
            for node in graph.nodes:
                g.layer, start = node.layer, len(nodes)
                if not (node.op == "Div" and node.output in rounded_values) and self._convert_node(node):
                    for new_node in nodes[start:]:
                        new_node.doc = PER_SAMPLE
                    continue
                for nested_node in list_nested_nodes(node):
                    nested_node.inputs = [self._restore_layout(x, restored_values) for x in nested_node.inputs]
                    for body in nested_node.subgraphs:
                        body.outputs = [self._restore_layout(x, restored_values) for x in body.outputs]
                nodes.append(node)
            graph.outputs = [self._restore_layout(value, restored_values) for value in graph.outputs]
        graph.nodes = nodes

    def _mark_batch_axis(self, graph: Graph, x: Value) -> Value:
        """pnnx takes the batch axis from a convolution or a pool, so add a 1x1 pool where no Conv reads the input."""
        if all(node.op == "Conv" for node in graph.walk() if x in node.inputs):
            return x
        return self.g.MaxPool(self.g.reshape(x, [self.batch_size, 1, 1, -1]), kernel_shape=[1, 1])

    def _restore_layout[V: Value | None](self, value: V, restored_values: dict[Value | None, Value]) -> V | Value:
        if value is None or value not in self.batches:
            return value
        if value not in restored_values:
            g, (samples, axis, shape) = self.g, self.batches[value]
            if math.prod(shape[:axis]) > 1:
                samples = g.move_axis(g.reshape(samples, [self.batch_size, *shape]), 0, axis)
            restored = restored_values[value] = g.reshape(samples, _get_shape(value))
            if restored.node is not None and restored.node.get_input(0) is not restored:
                restored.name = value.name if value.node else restored.name
                is_batch = restored.dims[:1] == (self.batch_size,) and 1 < restored.rank <= MAX_RANK + 1
                if is_batch and math.prod(shape[:axis]) == 1:
                    restored.node.doc = PER_SAMPLE
        return restored_values[value]

    def _convert_node(self, node: Node) -> bool:
        convert = None if node.domain else self.converters.get(node.op)
        if convert is None or not all(x.is_constant or x in self.batches for x in node.operands):
            return False
        try:
            _require(any(x in self.batches for x in node.operands) and all(y.dtype == FLOAT32 for y in node.outputs))
            shapes = [_get_shape(y) for y in node.outputs]
            results, axis = convert(node)
        except Unsupported:
            return False
        for output, samples, shape in zip(node.outputs, results, shapes):
            self.batches[output] = _Batch(samples, axis, self._get_part_shape(shape, axis))
        return True

    def _get_part_shape(self, shape: Sequence[int], batch_axis: int) -> tuple[int, ...]:
        return tuple(size // self.batch_size if axis == batch_axis else size for axis, size in enumerate(shape))

    def _get_batch(self, node: Node) -> _Batch:
        """Return the first input, which must be the only one that is not constant."""
        _require(all(x.is_constant for x in node.operands[1:]))
        return self.batches[node.get_input(0)]

    def _select_axes(self, shape: Sequence[int], batch_axis: int, required_axes: Sequence[int] = ()) -> list[int]:
        """Return the axes that remain beside the batch axis. The node computes along `required_axes`."""
        _require(self.batch_size == 1 or batch_axis not in required_axes)
        axes = [axis for axis, size in enumerate(shape) if size > 1 or axis != batch_axis or axis in required_axes]
        if len(axes) > MAX_RANK:
            axes = [axis for axis in axes if shape[axis] > 1 or axis in required_axes]
        return axes

    def _reshape_samples(self, samples: Value, dims: Iterable[int]) -> Value:
        shape = list(dims) or [1]
        _require(len(shape) <= MAX_RANK)
        return self.g.reshape(samples, [self.batch_size, *shape])

    def _view_axes(self, batch: _Batch, axes: Sequence[int]) -> Value:
        return self._reshape_samples(batch.samples, (batch.shape[axis] for axis in axes))

    def _convert_reshape(self, node: Node) -> tuple[list[Value], int]:
        batch, shape = self._get_batch(node), _get_shape(node.output)
        if self.batch_size == 1:
            return [batch.samples], 0
        outer_size = math.prod(batch.shape[: batch.axis])
        axes = [a for a, size in enumerate(shape) if math.prod(shape[:a]) == outer_size and size % self.batch_size == 0]
        _require(axes)
        return [batch.samples], axes[0]

    def _convert_unary(self, node: Node) -> tuple[list[Value], int]:
        batch = self._get_batch(node)
        return self.g.emit(node.op, [batch.samples, *node.inputs[1:]], node.attrs), batch.axis

    def _convert_channel_first(self, node: Node) -> tuple[list[Value], int]:
        data_count = 2 if node.op == "GridSample" else 1
        _require(len(node.outputs) == 1 and _get_shape(node.output)[0] == self.batch_size)
        _require(all(x.is_constant == (index >= data_count) for index, x in enumerate(node.operands)))
        batches = [self.batches[x] for x in node.operands[:data_count]]
        _require(all(batch.axis == 0 and batch.shape[0] == 1 and len(batch.shape) > 1 for batch in batches))
        views = [self._reshape_samples(batch.samples, batch.shape[1:]) for batch in batches]
        if node.op == "InstanceNormalization" and views[0].rank == 3:
            views[0] = views[0][..., None]
        elif node.op == "PRelu":  # one slope for each channel
            slope_shape = (1,) * (views[0].rank - node.get_input(1).rank) + _get_shape(node.get_input(1))
            _require(math.prod(slope_shape) == slope_shape[1])
        attrs = {"mode": "constant"} | node.attrs if node.op == "Pad" else node.attrs  # pnnx lacks that default
        return self.g.emit(node.op, [*views, *node.inputs[data_count:]], attrs), 0

    def _align_operands(self, node: Node, rank: int) -> tuple[list[tuple[int, ...]], int]:
        """Return the part shape of each operand at `rank`, and their common batch axis."""
        batch_axes = {rank - x.rank + self.batches[x].axis for x in node.operands if x in self.batches}
        _require(self.batch_size == 1 or len(batch_axes) == 1)
        axis = 0 if self.batch_size == 1 else batch_axes.pop()
        shapes = [(1,) * (rank - x.rank) + _get_shape(x) for x in node.operands]
        _require(self.batch_size == 1 or len({shape[axis] for shape in shapes} - {1}) == 1)
        return [self._get_part_shape(shape, axis) if shape[axis:][:1] != (1,) else shape for shape in shapes], axis

    def _view_operand(self, x: Value, shape: Sequence[int], batch_axis: int, dims: Sequence[int]) -> Value:
        """Reshape an operand, whose part has the aligned `shape`, to `dims`. A constant must not vary by sample."""
        if x in self.batches:
            return self._reshape_samples(self.batches[x].samples, dims)
        if math.prod(shape) < math.prod(_get_shape(x)):
            parts = np.asarray(x.const).reshape(math.prod(shape[:batch_axis]), self.batch_size, -1)
            _require((parts == parts[:, :1]).all())
            x = self.g.const(parts[:, 0])
        return self.g.reshape(x, [1, *dims])

    def _convert_binary(self, node: Node) -> tuple[list[Value], int]:
        _require(len(node.inputs) == 2 and all(x.dtype == FLOAT32 for x in node.operands))
        if node.op == "Pow":  # ncnn's is exp(y * log(x)), which is wrong for a negative base
            _require((node.get_input(1).scalar or 0) % 1)
        shapes, batch_axis = self._align_operands(node, node.output.rank)
        axes = self._select_axes(self._get_part_shape(_get_shape(node.output), batch_axis), batch_axis)
        operands = [
            self.g.as_scalar(x)
            if x.scalar is not None
            else self._view_operand(x, shape, batch_axis, [shape[axis] for axis in axes] or [1])
            for x, shape in zip(node.operands, shapes)
        ]
        return self.g.emit(node.op, operands), batch_axis

    def _convert_expand(self, node: Node) -> tuple[list[Value], int]:
        batch, shape = self._get_batch(node), _get_shape(node.output)
        extra_rank = len(shape) - len(batch.shape)
        batch_axis = 0 if self.batch_size == 1 else batch.axis + extra_rank
        part_shape, input_shape = self._get_part_shape(shape, batch_axis), (1,) * extra_rank + batch.shape
        _require(all(size in (1, part_size) for size, part_size in zip(input_shape, part_shape)))
        _require(self.batch_size == 1 or part_shape[batch_axis] == input_shape[batch_axis])
        axes = self._select_axes(part_shape, batch_axis)
        x = self._reshape_samples(batch.samples, (input_shape[axis] for axis in axes))
        factors = np.ones([1, *(part_shape[axis] // input_shape[axis] for axis in axes)], FLOAT32)
        return [x * factors], batch_axis

    def _convert_concat(self, node: Node) -> tuple[list[Value], int]:
        axis, rank = node.attrs["axis"], node.output.rank
        batch_axes = {self.batches[x].axis for x in node.operands if x in self.batches}
        _require(len(batch_axes) == 1)
        batch_axis = batch_axes.pop()
        shapes = [self._get_part_shape(_get_shape(x), batch_axis) for x in node.operands]
        axes = self._select_axes(shapes[0], batch_axis, [axis % rank])
        parts = [
            self._view_operand(x, shape, batch_axis, [shape[kept_axis] for kept_axis in axes])
            for x, shape in zip(node.operands, shapes)
        ]
        g, new_axis = self.g, 1 + axes.index(axis % rank)
        if any(part.is_constant for part in parts):  # pnnx would keep the batch axis of an expanded constant
            zeros = g.Clip(g.slice(next(part for part in parts if not part.is_constant), [new_axis], [0], [1]), 0, 0)
            parts = [zeros + part if part.is_constant else part for part in parts]
        return [g.concat(parts, new_axis)], batch_axis

    def _convert_slice(self, node: Node) -> tuple[list[Value], int]:
        g, batch, rank = self.g, self._get_batch(node), node.get_input(0).rank
        if node.op == "Slice":
            starts, ends = _get_ints(node, 1), _get_ints(node, 2)
            sliced_axes = [axis % rank for axis in _get_ints(node, 3, range(len(starts)))]
            _require(set(_get_ints(node, 4)) <= {1})
            axes = self._select_axes(batch.shape, batch.axis, sliced_axes)
            x = self._view_axes(batch, axes)
            for axis, start, end in zip(sliced_axes, starts, ends):
                start, end, _ = slice(start, end).indices(batch.shape[axis])
                x = g.slice(x, [1 + axes.index(axis)], [start], [end])
            return [x], batch.axis
        axis = node.attrs.get("axis", 0) % rank
        axes = self._select_axes(batch.shape, batch.axis, [axis])
        x, new_axis = self._view_axes(batch, axes), 1 + axes.index(axis)
        if node.op == "Split":
            return g.split(x, [_get_shape(y)[axis] for y in node.outputs], new_axis), batch.axis
        _require(node.get_input(1).scalar is not None)
        index = _get_ints(node, 1)[0] % batch.shape[axis]
        batch_axis = batch.axis + (node.get_input(1).rank - 1 if axis < batch.axis else 0)
        return [g.slice(x, [new_axis], [index], [index + 1])], batch_axis

    def _convert_global_pool(self, node: Node) -> tuple[list[Value], int]:
        """pnnx reshapes the result of a global pool to the exported batch size."""
        batch, op = self._get_batch(node), "ReduceMax" if node.op == "GlobalMaxPool" else "ReduceMean"
        _require(batch.axis == 0 and batch.shape[0] == 1)
        x = self._reshape_samples(batch.samples, batch.shape[1:])
        return [self._emit_reduction(op, x, range(2, x.rank))], 0

    def _emit_reduction(self, op: str, x: Value, axes: Iterable[int]) -> Value:
        """pnnx converts a ReduceMax or ReduceMin of one axis only."""
        for axis_group in [list(axes)] if op == "ReduceMean" else [[axis] for axis in axes]:
            (x,) = self.g.emit(op, [x, self.g.vector(axis_group)], {"keepdims": 1})
        return x

    def _convert_reduction(self, node: Node) -> tuple[list[Value], int]:
        batch, rank = self._get_batch(node), node.get_input(0).rank
        reduced_axes = sorted(axis % rank for axis in _get_ints(node, 1))
        _require(reduced_axes)
        axes = self._select_axes(batch.shape, batch.axis, reduced_axes)
        x, new_axes = self._view_axes(batch, axes), [1 + axes.index(axis) for axis in reduced_axes]
        removed_count = 0 if node.attrs.get("keepdims", 1) else sum(axis < batch.axis for axis in reduced_axes)
        result = self._emit_reduction("ReduceMean" if node.op == "ReduceSum" else node.op, x, new_axes)
        if node.op == "ReduceSum":  # pnnx loses axes that are an input
            result = result * math.prod(batch.shape[axis] for axis in reduced_axes)
        return [result], batch.axis - removed_count

    def _convert_normalization(self, node: Node) -> tuple[list[Value], int]:
        batch, rank = self._get_batch(node), node.get_input(0).rank
        axis = node.attrs.get("axis", -1) % rank
        _require(len(node.outputs) == 1 and (node.op == "Softmax" or axis == rank - 1))
        axes = self._select_axes(batch.shape, batch.axis, [axis])
        if axis == rank - 1 and (node.op != "Softmax" or len(axes) >= MAX_RANK):
            x, new_axis = self._reshape_samples(batch.samples, [math.prod(batch.shape[:-1]), batch.shape[-1]]), -1
        else:
            x, new_axis = self._view_axes(batch, axes), 1 + axes.index(axis)
        return self.g.emit(node.op, [x, *node.inputs[1:]], node.attrs | {"axis": new_axis}), batch.axis

    def _convert_transpose(self, node: Node) -> tuple[list[Value], int]:
        batch = self._get_batch(node)
        perm = list(node.attrs.get("perm") or reversed(range(len(batch.shape))))
        axes = self._select_axes(batch.shape, batch.axis)
        groups = [[axis] for axis in perm if axis in axes]
        if len(groups) >= MAX_RANK:  # merge adjacent axes, also so that pnnx sees no channel shuffle
            for index in reversed(range(1, len(groups))):
                if axes.index(groups[index][0]) == axes.index(groups[index - 1][-1]) + 1:
                    groups[index - 1] += groups.pop(index)
        g, x, order = self.g, batch.samples, sorted(groups)

        def view_blocks(*blocks: Sequence[list[int]]) -> Value:
            sizes = (math.prod(batch.shape[axis] for group in block for axis in group) for block in blocks)
            return self._reshape_samples(x, sizes)

        if len(groups) > MAX_RANK:  # move one group at a time
            for index, group in enumerate(groups):
                if (source := order.index(group)) > index:
                    blocks = [order[:index], order[index:source], [group], order[source + 1 :]]
                    x = g.transpose(view_blocks(*blocks), [0, 1, 3, 2, 4])
                    order.insert(index, order.pop(source))
        elif groups:
            x = g.transpose(
                view_blocks(*([group] for group in order)), [0, *(1 + order.index(group) for group in groups)]
            )
        return [x], 0 if self.batch_size == 1 else perm.index(batch.axis)

    def _convert_matmul(self, node: Node) -> tuple[list[Value], int]:
        g, (a, b, *bias), attrs = self.g, node.operands, node.attrs
        _require(a.rank > 1 and b.rank > 1 and a in self.batches and not attrs.get("transA"))
        if b.is_constant and b.rank == 2:
            batch = self.batches[a]
            _require(self.batch_size == 1 or batch.axis < a.rank - 1)
            _require(attrs.get("alpha", 1) == attrs.get("beta", 1) == 1 and all(c.is_constant for c in bias))
            _require(all(c.rank == 1 for c in bias))
            rows = self._reshape_samples(batch.samples, [math.prod(batch.shape[:-1]), batch.shape[-1]])
            product = g.MatMul(rows, g.transpose(b, [1, 0]) if attrs.get("transB") else b)
            return [product + bias[0] if bias else product], batch.axis
        _require(node.op == "MatMul" and b in self.batches)
        shapes, batch_axis = self._align_operands(node, rank := node.output.rank)
        _require(shapes[0][:-2] == shapes[1][:-2] and (self.batch_size == 1 or batch_axis < rank - 2))
        matrices = [
            self._reshape_samples(self.batches[x].samples, [math.prod(shape[:-2]), *shape[-2:]])
            for x, shape in zip((a, b), shapes)
        ]
        return [g.MatMul(*matrices)], batch_axis
