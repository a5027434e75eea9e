"""User edits to a model's interface: subgraph extraction, input shapes and tensor names."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping, Sequence

from paddlemap.core.errors import PaddlemapError, suggest_closest_name
from paddlemap.core.onnx_ir.graph import Graph
from paddlemap.core.paddle_ir.liveness import eliminate_dead_code
from paddlemap.core.paddle_ir.program import Program, Var, flatten_ports
from paddlemap.core.tensors import dimensions
from paddlemap.core.tensors.dimensions import Dim, Shape

type ShapeSpec = str | Sequence[int | str | None]


def get_named_item[T](name: str, items: Mapping[str, T], kind: str) -> T:
    if name not in items:
        raise PaddlemapError(f"The model has no {kind} {name!r}.{suggest_closest_name(name, items)}")
    return items[name]


def get_named_tensors(program: Program) -> dict[str, Var]:
    """Return the tensors at which a subgraph can start or end: those outside control flow."""
    body = program.body
    results = [var for op in body.ops for var in flatten_ports(op.results) if var.used and not var.is_array]
    vars_by_name = {var.name: var for var in reversed((*body.args, *results))}
    return dict(zip(program.output_names, body.results)) | dict(reversed(vars_by_name.items()))


def extract_subgraph(program: Program, inputs: Sequence[str], outputs: Sequence[str]) -> Program:
    """Extract the subgraph from `inputs` to `outputs`. Original graph inputs that are still used remain."""
    if not inputs and not outputs:
        return program
    body, tensors_by_name = program.body, get_named_tensors(program)
    new_inputs = [get_named_item(name, tensors_by_name, "tensor") for name in dict.fromkeys(inputs)]
    if outputs:
        body.results = [get_named_item(name, tensors_by_name, "tensor") for name in outputs]
    for op in body.ops:
        # Replace each result that becomes an input with a placeholder, so that no operator defines the input.
        op.results = [
            [_detach_if_input(var, new_inputs) for var in port]
            if isinstance(port, list)
            else port and _detach_if_input(port, new_inputs)
            for port in op.results
        ]
    for var in (*new_inputs, *body.args, *program.weights):
        var.used = False
    eliminate_dead_code(body)
    if unused_inputs := [var.name for var in new_inputs if not var.used]:
        raise PaddlemapError(f"No output depends on {unused_inputs[0]!r}, so it cannot be an input of the subgraph.")
    body.args = new_inputs + [var for var in body.args if var.used and var not in new_inputs]
    return program._replace(output_names=list(outputs or program.output_names))


def _detach_if_input(var: Var, new_inputs: list[Var]) -> Var:
    return Var(var.name, var.dtype, var.shape) if var in new_inputs else var


def parse_input_shapes(shape_specs: Mapping[str, ShapeSpec], ranks: Mapping[str, int | None]) -> dict[str, Shape]:
    """Parse shapes: an integer is static; a name, -1, ? or None is dynamic. A single input needs no name."""
    shapes = {}
    for name, shape in shape_specs.items():
        name = name or (next(iter(ranks)) if len(ranks) == 1 else name)
        rank = get_named_item(name, ranks, "input")
        dims = _split_shape(shape) if isinstance(shape, str) else shape
        if rank is not None and len(dims) != rank:
            raise PaddlemapError(f"The input {name} has {rank} axes, but the shape given for it has {len(dims)}.")
        shapes[name] = tuple(_parse_dim(name, axis, dim) for axis, dim in enumerate(dims))
    return shapes


def _split_shape(text: str) -> list[str]:
    """Accepts the full-width commas, brackets and digits that a Chinese input method types."""
    text = unicodedata.normalize("NFKC", text).replace("\N{IDEOGRAPHIC COMMA}", ",")
    text = text.strip("[]() \N{LEFT BLACK LENTICULAR BRACKET}\N{RIGHT BLACK LENTICULAR BRACKET}")
    return [dim.strip() for dim in text.split(",") if dim.strip()]


def _parse_dim(name: str, axis: int, dim_spec: int | str | None) -> Dim:
    text = str(dim_spec)
    if text in ("-1", "?", "None"):
        return dimensions.create_input_dim(name, axis)
    if text.isascii() and text.isdigit() and int(text) < 2**31:
        return int(text)
    if not text.isidentifier():
        raise PaddlemapError(
            f"{text!r} in the shape of {name or 'the input'} is not a size below 2**31, a name, or -1."
        )
    return dimensions.create_named_dim(text)


def rename_tensors(graph: Graph, names: Mapping[str, str]) -> None:
    """Rename inputs, outputs and intermediate tensors simultaneously, so that two names can be swapped."""
    if not names:
        return
    node_values = [value for node in graph.nodes for value in (*node.operands, *node.outputs)]
    values = {value.name: value for value in (*node_values, *graph.inputs) if value.name}
    tensors_by_name = dict.fromkeys((*graph.output_names, *values))
    interface_names = {*graph.output_names, *(value.name for value in graph.inputs)}
    used_names = {name: name for name in interface_names - names.keys()}
    for old, new in names.items():
        get_named_item(old, tensors_by_name, "tensor")
        if not new or used_names.setdefault(new, old) != old:
            raise PaddlemapError(f"{old!r} cannot be renamed to {new!r}: that name is {'taken' if new else 'empty'}.")
    for new in names.values():
        if new in values and new not in names:
            values[new].name = f"{new}_inner"
    for old, new in names.items():
        if old in values and (old not in graph.output_names or values[old] in graph.inputs):
            values[old].name = new
    graph.output_names = [names.get(name, name) for name in graph.output_names]
