"""An ONNX graph in memory: typed values and the nodes between them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from paddlemap.core.errors import Unsupported
from paddlemap.core.onnx_ir.origin import Origin
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dimensions import Dim, Shape
from paddlemap.core.tensors.dtypes import Array, DType
from paddlemap.core.tensors.weights import Weight

type Operand = "Value | float | Sequence[float] | Array"
type Elements = "tuple[Dim | None, ...]"
MAX_ELEMENTS = 32  # the maximum length of an integer vector in value propagation


class NodeBuilder(Protocol):
    """The part of the builder that the IR uses. `get_builder` returns all of it."""

    opset: int
    domains: dict[str, int]

    def emit(self, op: str, inputs: Sequence[Operand | None]) -> list[Value]: ...
    def const(self, values: Any, dtype: DType | None = None) -> Value: ...
    def const_like(self, operand: Operand, reference: Value) -> Value: ...
    def is_size(self, x: Value) -> bool: ...
    def get_item(self, x: Value, key: tuple[Any, ...]) -> Value: ...
    def floor_divide(self, a: Value, b: Value) -> Value: ...
    def remainder(self, a: Value, b: Value) -> Value: ...


class Value:
    """A tensor, or a sequence of tensors, with a `dtype` and a `shape`. `shape` is None if the rank is unknown.

    Python's operators and indexing emit nodes with NumPy semantics; `/` on integers truncates, as ONNX's Div does.
    `==` compares identity: use `g.Equal`.
    """

    __slots__ = ("builder", "data", "dtype", "elements", "is_sequence", "name", "node", "shape")
    __array_ufunc__ = None  # makes `array * value` call `__rmul__`
    __iter__ = None  # `__getitem__` alone would make every value an infinite iterable

    def __init__(self, builder: NodeBuilder, dtype: DType, shape: Shape | None, name: str = "") -> None:
        self.builder, self.dtype, self.shape, self.name = builder, dtype, shape, name
        self.node: Node | None = None
        self.data: Array | Weight | None = None
        self.elements: Elements | None = None  # of a small integer tensor; () in a sequence that is still empty
        self.is_sequence = False

    @property
    def const(self) -> Array | None:
        """The array of a constant, else None. This loads a weight from disk; `is_constant` does not."""
        return self.data.load() if isinstance(self.data, Weight) else self.data

    @property
    def is_constant(self) -> bool:
        """Whether the data is known at export."""
        return self.data is not None

    @property
    def scalar(self) -> float | None:
        """The element of a one-element constant, else None."""
        if self.data is None or self.data.size != 1:
            return None
        if isinstance(self.data, Weight):
            self.data = self.data.load()
        return self.data.item()  # type: ignore[no-any-return]

    @property
    def ints(self) -> list[int] | None:
        """The elements of a constant as a flat list of ints, else None."""
        const = self.const
        return None if const is None else [int(number) for number in const.reshape(-1).tolist()]

    @property
    def dims(self) -> Shape:
        """`shape`. Raises Unsupported if the rank is unknown."""
        if self.shape is None:
            raise Unsupported(f"the rank of {self.name or 'an input'} is not known at export")
        return self.shape

    @property
    def rank(self) -> int:
        """The number of axes. Raises Unsupported if it is unknown."""
        return len(self.dims)

    def normalize_axis(self, axis: int) -> int:
        """Return `axis` as a non-negative index. Raise Unsupported if it is out of range."""
        if not -self.rank <= axis < self.rank:
            raise Unsupported(f"axis {axis} is out of range for {self}")
        return axis % self.rank

    def known_size(self, axis: int) -> int:
        """Return the static dimension at `axis`. Raise Unsupported if it is dynamic."""
        size = self.dims[self.normalize_axis(axis)]
        if not isinstance(size, int):
            raise Unsupported(f"the size of axis {axis} of {self} must be known at export; fix it with --input-shape")
        return size

    def get_producer(self, *ops: str) -> Node | None:
        """Return the node that produces this value if it is one of the standard operators `ops`, else None."""
        node = self.node
        return node if node is not None and node.op in ops and not node.domain else None

    def __repr__(self) -> str:
        return f"{'sequence of ' if self.is_sequence else ''}{self.dtype}{dimensions.format_shape(self.shape)}"

    def __add__(self, other: Operand) -> Value:
        return self.builder.emit("Add", [self, other])[0]

    def __radd__(self, other: Operand) -> Value:
        return self.builder.emit("Add", [self, other])[0]

    def __sub__(self, other: Operand) -> Value:
        return self.builder.emit("Sub", [self, other])[0]

    def __rsub__(self, other: Operand) -> Value:
        return self.builder.emit("Sub", [other, self])[0]

    def __mul__(self, other: Operand) -> Value:
        return self.builder.emit("Mul", [self, other])[0]

    def __rmul__(self, other: Operand) -> Value:
        return self.builder.emit("Mul", [self, other])[0]

    def __truediv__(self, other: Operand) -> Value:
        return self.builder.emit("Div", [self, other])[0]

    def __rtruediv__(self, other: Operand) -> Value:
        return self.builder.emit("Div", [other, self])[0]

    def __floordiv__(self, other: Operand) -> Value:
        return self.builder.floor_divide(self, self.builder.const_like(other, self))

    def __rfloordiv__(self, other: Operand) -> Value:
        return self.builder.floor_divide(self.builder.const_like(other, self), self)

    def __mod__(self, other: Operand) -> Value:
        return self.builder.remainder(self, self.builder.const_like(other, self))

    def __rmod__(self, other: Operand) -> Value:
        return self.builder.remainder(self.builder.const_like(other, self), self)

    def __pow__(self, other: Operand) -> Value:
        return self.builder.emit("Pow", [self, self.builder.const_like(other, self)])[0]

    def __neg__(self) -> Value:
        return self.builder.emit("Neg", [self])[0]

    def __lt__(self, other: Operand) -> Value:
        return self.builder.emit("Less", [self, other])[0]

    def __le__(self, other: Operand) -> Value:
        return self.builder.emit("LessOrEqual", [self, other])[0]

    def __gt__(self, other: Operand) -> Value:
        return self.builder.emit("Greater", [self, other])[0]

    def __ge__(self, other: Operand) -> Value:
        return self.builder.emit("GreaterOrEqual", [self, other])[0]

    def __and__(self, other: Operand) -> Value:
        return self.builder.emit("And", [self, other])[0]

    def __or__(self, other: Operand) -> Value:
        return self.builder.emit("Or", [self, other])[0]

    def __invert__(self) -> Value:
        return self.builder.emit("Not", [self])[0]

    def __getitem__(self, key: Any) -> Value:
        return self.builder.get_item(self, key if isinstance(key, tuple) else (key,))

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth value at export; test `is None`, or use g.Where or g.If")


class Complex(NamedTuple):
    """A complex tensor as its `real` and `imag` parts. ONNX runtimes have no complex arithmetic."""

    real: Value
    imag: Value


class Node:
    """An ONNX node: `op`, `inputs`, `attrs`, `outputs` and `domain`.

    An attribute that became an input in a later opset is always an input here.
    """

    __slots__ = ("attrs", "doc", "domain", "inputs", "layer", "op", "outputs")

    def __init__(self, op: str, inputs: list[Value | None], attrs: dict[str, Any], layer: str = "") -> None:
        self.op, self.inputs, self.attrs, self.layer = op, inputs, attrs, layer
        self.outputs: list[Value] = []
        self.domain = self.doc = ""

    def get_input(self, index: int) -> Value:
        """Return the input at `index`. Raise Unsupported if it is omitted."""
        value = self.get_optional_input(index)
        if value is None:
            raise Unsupported(f"{self.op} lacks input {index}")
        return value

    def get_optional_input(self, index: int) -> Value | None:
        """Return the input at `index`, or None if it is omitted."""
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def operands(self) -> list[Value]:
        """The inputs that are present."""
        return [value for value in self.inputs if value is not None]

    @property
    def output(self) -> Value:
        """The first output."""
        return self.outputs[0]

    @property
    def subgraphs(self) -> Sequence[Graph]:
        """The attributes that are graphs, such as the branches of an If."""
        if self.op in ("If", "Loop", "Scan", "SequenceMap") or self.domain:
            return [attr for attr in self.attrs.values() if isinstance(attr, Graph)]
        return ()

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.inputs))})"


class Graph:
    """`inputs`, `outputs` and topologically sorted `nodes`.

    Constants are values without a node. Subgraphs may use values of the enclosing graphs.
    """

    __slots__ = ("builder", "inputs", "nodes", "origin", "output_names", "outputs")

    def __init__(self, builder: NodeBuilder, inputs: list[Value], nodes: list[Node], outputs: list[Value]) -> None:
        self.builder, self.inputs, self.nodes, self.outputs = builder, inputs, nodes, outputs
        self.output_names: list[str] = []  # of the main graph
        self.origin: Origin[Value, Node] | None = None  # of a main graph that was read from ONNX

    def walk(self) -> Iterator[Node]:
        """Yield every node, including those of subgraphs."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs:
                yield from subgraph.walk()

    def prune(self, live: set[Value | None] | None = None) -> set[Value | None]:
        """Remove dead nodes and return the live values."""
        live = set() if live is None else live
        live.update(self.outputs)
        live_nodes = []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs):
                live_nodes.append(node)
                live.update(node.inputs)
                for subgraph in node.subgraphs:
                    subgraph.prune(live)
        self.nodes = live_nodes[::-1]
        return live
