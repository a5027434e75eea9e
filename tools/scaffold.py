"""Generate templates of a plugin and its test. Text from the model is inserted only as Python literals."""

from __future__ import annotations

import keyword
import math
import os
import re
from pathlib import Path
from typing import Any

from paddlemap import mappers
from paddlemap.core.errors import PaddlemapError, suggest_closest_name
from paddlemap.core.files.small_files import write_file
from paddlemap.core.lowering.attributes import IGNORED
from paddlemap.core.paddle_ir.program import Op, Port, Var, flatten_ports, walk_ops
from paddlemap.core.paddle_ir.signatures import get_signature
from paddlemap.core.readers.paddle.legacy_upgrades import get_current_name
from paddlemap.core.readers.paddle.locate import locate_model
from paddlemap.core.readers.paddle.reader import read_program

_MAPPER_TEMPLATE = '''\
"""A paddlemap plugin. Load it with `paddlemap export MODEL --plugin {module}.py`."""

from paddlemap import Builder, Mapper, Unsupported, {imports}, register


@register({name}{replace})
class {cls}(Mapper):
    def opset7({parameters}) -> {returns}:
        # Return {results}, written with ONNX nodes; for example `g.Tanh(x) * 2`.
        raise Unsupported("this mapper is not written yet")
'''
_TEST_TEMPLATE = """\
from pathlib import Path

import numpy as np

from paddlemap.testing import check_mapper

PLUGIN = Path(__file__).with_name("{module}.py")
random = np.random.default_rng(0)
{reference}

def test_{module}():
    inputs = {samples}
    attributes = {attributes}
    check_mapper({name}, inputs, attributes, {expected}plugins=[PLUGIN])
"""
_REFERENCE_TEMPLATE = '''

def expected({inputs}**attributes):
    """What the operator computes, in numpy."""
    raise NotImplementedError
'''


def write_scaffold(name: str, model: str | None, directory: Path) -> tuple[Path, Path]:
    name = name.removeprefix("pd_op.").removeprefix("custom_op.")
    if name in ("if", "while", "conditional_block"):
        raise PaddlemapError(f"{name} is control flow, which paddlemap converts itself. It takes no mapper.")
    op = _create_op_from_signature(name) if model is None else _find_op_in_model(name, model)
    module = f"{re.sub(r'[^0-9a-zA-Z_]', '_', op.name)[:64].lstrip('0123456789')}_mapper"
    attrs = {key: value for key, value in op.attrs.items() if key not in IGNORED}
    inputs = {key if _is_parameter(key) else f"x{i}": port for i, (key, port) in enumerate(op.inputs.items())}
    keywords = [
        f"{_escape_parameter_name(key)}: {_format_annotation(value)}"
        for key, value in attrs.items()
        if _is_parameter(key)
    ]
    parameters = [
        "self",
        "g: Builder",
        *(f"{_escape_parameter_name(key)}: {_format_port_annotation(port)}" for key, port in inputs.items()),
    ]
    parameters += ["*", *keywords] * bool(keywords) + ["**others: object"] * (len(keywords) < len(attrs))
    has_single_result = len(op.results) == 1 and not isinstance(op.results[0], list)
    common_fields = {"module": module, "name": _format_literal(op.name)}
    mapper_source = _MAPPER_TEMPLATE.format(
        **common_fields,
        imports="Value" if has_single_result else "Value, Values",
        replace=", replace=True" if op.name in mappers.create_registry() else "",
        cls=module.title().replace("_", ""),
        parameters=", ".join(parameters),
        returns="Value" if has_single_result else "Values",
        results="the result" if has_single_result else f"the {len(flatten_ports(op.results))} results",
    )
    has_kernel = not op.is_custom and get_signature(op.name) is not None  # so the test compares with Paddle
    parameter_list = "".join(f"{_escape_parameter_name(key)}, " for key in inputs)
    test_source = _TEST_TEMPLATE.format(
        **common_fields,
        reference="" if has_kernel else _REFERENCE_TEMPLATE.format(inputs=parameter_list),
        expected="" if has_kernel else "expected=expected, ",
        samples="{"
        + ", ".join(f"{_format_literal(key)}: {_format_sample_input(port)}" for key, port in inputs.items())
        + "}",
        attributes="{"
        + ", ".join(f"{_format_literal(key)}: {_format_literal(value)}" for key, value in attrs.items())
        + "}",
    )
    paths = directory / f"{module}.py", directory / f"test_{module}.py"
    _write_new_files(dict(zip(paths, (mapper_source, test_source))))
    return paths


def _write_new_files(files: dict[Path, str]) -> None:
    for path in files:
        if os.path.lexists(path):
            raise PaddlemapError(f"{path} exists already. Move it away, or choose another directory with -o.")
        if os.path.isfile(path.parent):
            raise PaddlemapError(f"{path.parent} is a file. Name a directory with -o.")
    for path, text in files.items():
        write_file(path, text.encode())


def _find_op_in_model(name: str, model: str) -> Op:
    with locate_model(model) as files:
        ops = {op.name: op for op in reversed(list(walk_ops(read_program(files).body))) if not op.blocks}
    if (op := ops.get(name) or ops.get(get_current_name(name))) is None:
        raise PaddlemapError(f"{model} has no operator {name!r}.{suggest_closest_name(name, ops)}")
    return op


def _create_op_from_signature(name: str) -> Op:
    op_signature = get_signature(name) or get_signature(name := get_current_name(name))
    if op_signature is None:
        op = Op(name, {"x": Var("x", None, None)}, {}, [Var("out", None, None)])
    else:
        ports = {key: Var(key, None, None) for key in (*op_signature.inputs, *op_signature.results)}
        ports_by_name: dict[str, Port] = {
            key: [var] if key in op_signature.lists else var for key, var in ports.items()
        }
        attrs = {key: op_signature.defaults.get(key) for key in op_signature.attributes}
        op = Op(
            name,
            {key: ports_by_name[key] for key in op_signature.inputs},
            attrs,
            [ports_by_name[key] for key in op_signature.results],
        )
    return op


def _is_parameter(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not name.endswith("_")


def _escape_parameter_name(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) or name in ("self", "g", "others", "attributes") else name


def _format_port_annotation(port: Port) -> str:
    return "list[Value]" if isinstance(port, list) else "Value | None" if port is None else "Value"


def _format_annotation(value: Any) -> str:
    if isinstance(value, list):
        return f"list[{_format_annotation(value[0]) if value else 'object'}]"
    return type(value).__name__ if isinstance(value, (int, float, str)) else "object | None"


def _format_literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_literal, value))}]"
    if isinstance(value, str) and re.fullmatch(r"[\w .-]*", value, re.ASCII):
        return f'"{value}"'
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else ascii(value)


def _format_sample_input(port: Port) -> str:
    if not isinstance(port, Var):
        return "None" if port is None else f"[{', '.join(map(_format_sample_input, port))}]"
    shape = [2, 3] if port.shape is None else [size if size >= 0 else 2 for size in port.shape]
    generator_call = "integers(0, 2, " if port.dtype is not None and port.dtype.kind in "iub" else "uniform(-1, 1, "
    return f'random.{generator_call}{shape}).astype("{port.dtype or "float32"}")'
