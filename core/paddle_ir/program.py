"""A Paddle model in SSA form, in the operator and argument names of Paddle 3, whichever format it was saved in."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from paddlemap.core.tensors.dtypes import DType
from paddlemap.core.tensors.weights import Weight

MAX_NESTING = 24  # protobuf parsers stop at 100 nested messages, and an ONNX subgraph takes three


class Var:
    """A tensor or tensor array. `dtype` and `shape` (-1: dynamic) are Paddle's declarations, and may be wrong."""

    __slots__ = ("dtype", "is_array", "is_lod", "name", "shape", "used", "weight")

    def __init__(self, name: str, dtype: DType | None, shape: tuple[int, ...] | None, is_array: bool = False) -> None:
        self.name, self.dtype, self.shape, self.is_array = name, dtype, shape, is_array
        self.weight: Weight | None = None
        self.used = False
        self.is_lod = False  # derived from a LoD by the reader, so Paddle has no such variable

    def __repr__(self) -> str:
        return f"Var({self.name!r})"


type Port = "Var | list[Var] | None"


class Block:
    __slots__ = ("args", "ops", "results")

    def __init__(self, args: list[Var], ops: list[Op], results: list[Var]) -> None:
        self.args, self.ops, self.results = args, ops, results

    def inline_ops(self) -> list[Op]:
        """Return the operators for inlining into the enclosing block, with their file indices cleared."""
        for op in self.ops:
            op.file_index = -1
        return self.ops


class Op:
    """One operator. Absent inputs are left out; `defaults` are the file format's, for attributes that are left out.

    `if` has the input `condition` and two blocks. `while` has `condition` and `initial`, and one block, which takes
    the carried values and gives the next condition followed by their next values.
    """

    __slots__ = (
        "attrs",
        "blocks",
        "callstack",
        "defaults",
        "file_index",
        "inputs",
        "is_custom",
        "layer",
        "name",
        "results",
    )

    def __init__(self, name: str, inputs: dict[str, Port], attrs: dict[str, Any], results: list[Port]) -> None:
        self.name, self.inputs, self.attrs, self.results = name, inputs, attrs, results
        self.defaults: Mapping[str, Any] = {}
        self.blocks: tuple[Block, ...] = ()
        self.is_custom = False  # Paddle has no signature for it, so its inputs bind by position
        self.layer = ""
        self.file_index = -1  # its index among the entries of its block in the file, if it is one of them
        self.callstack: Callable[[], Iterable[str]] | None = None

    def is_used(self, index: int) -> bool:
        """Return True if the result at `index` has a consumer."""
        return any(var.used for var in flatten_ports(self.results[index : index + 1]))

    def format_location(self) -> str:
        """Return the operator's output name, layer and source line, for error messages."""
        results = flatten_ports(self.results)
        parts = [f"output {results[0].name}"] if results else []
        if self.layer:
            parts.append(f"layer {self.layer}")
        frames = re.findall(r'File "([^"]+)", line (\d+)', "\n".join(self.callstack())) if self.callstack else []
        user_frames = [frame for frame in frames if not re.search(r"-packages[/\\](paddle|decorator)\b|^<", frame[0])]
        return ", ".join(parts + [f"{file}:{line}" for file, line in user_frames[-1:]])

    def __repr__(self) -> str:
        return f"Op({self.name!r})"


class Program(NamedTuple):
    body: Block  # its args are the model's inputs, and its results the model's outputs
    output_names: list[str]
    weights: list[Var]
    format: str  # "pir" or "legacy"
    version: tuple[int, ...]  # of the Paddle that saved it, as far as the file tells
    op_versions: Mapping[str, int]  # legacy only: the writer's revision of each operator
    source: str = ""  # the file, for messages
    has_lod: bool = False  # whether any variable may have `is_lod`


def flatten_ports(ports: Iterable[Port]) -> list[Var]:
    variables: list[Var] = []
    for port in ports:
        if isinstance(port, list):
            variables += port
        elif port is not None:
            variables.append(port)
    return variables


def walk_ops(block: Block) -> Iterator[Op]:
    """Yield every operator, including those of nested blocks."""
    for op in block.ops:
        yield op
        for nested_block in op.blocks:
            yield from walk_ops(nested_block)
