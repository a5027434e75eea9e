"""Give the gradient operators of both formats the ports of Paddle 3."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from paddlemap.core.paddle_ir.program import Op, Port, Var
from paddlemap.core.paddle_ir.signatures import get_signature

type Ports = dict[str, list[Var]]

# Intermediate results of the forward operator, which its mapper does not return and the gradient's recomputes.
_SAVED_RESULTS = {"transpose_grad": ("x_shape", "xshape"), "layer_norm_grad": ("mean", "variance")}
_LEGACY_TYPE = re.compile(r"(.+?)(_grad_grad|_double_grad|_grad)")
_SECOND_ORDER_INPUTS = {
    "DOut": "grad_out",
    "DDX": "grad_x_grad",
    "DDY": "grad_y_grad",
    "DX": "grad_x",
    "fwd_grad_out": "grad_out",
}
_SECOND_ORDER_RESULTS = {
    "DDOut": "grad_out_grad",
    "DOut": "out_grad",
    "DOutNew": "out_grad",
    "DX": "x_grad",
    "DY": "y_grad",
    "fwd_grad_out@GRAD": "grad_out_grad",
}


def remove_saved_results(op: Op) -> None:
    for name in _SAVED_RESULTS.get(op.name, ()):
        op.inputs.pop(name, None)


def upgrade_gradient(
    op_type: str,
    inputs: Ports,
    outputs: Ports,
    upgrade_forward: Callable[[str, Ports], Op],
    rename: Callable[[str, str], str],
) -> Op | None:
    """Return None unless `op_type` is a gradient that Paddle 3 has. `rename` converts a forward operator's port."""
    if not (match := _LEGACY_TYPE.fullmatch(op_type)):
        return None
    forward_type, suffix = match[1], "_grad" if match[2] == "_grad" else "_double_grad"

    def rename_port(port: str, names: dict[str, str]) -> str:
        base, separator, _ = port.partition("@GRAD")
        return names.get(port) or rename(forward_type, base) + "_grad" * bool(separator)

    gradient_ports = [port for port in inputs if "@GRAD" in port or port in (*_SECOND_ORDER_INPUTS, "Out", "grad_out")]
    op = upgrade_forward(forward_type, {port: inputs[port] for port in inputs if port not in gradient_ports})
    if (signature := get_signature(op.name + suffix)) is None:
        return None

    def create_ports(ports: Ports, names: dict[str, str]) -> dict[str, Any]:
        renamed = {rename_port(port, names): variables for port, variables in ports.items()}
        return {name: _create_port(variables, name in signature.lists) for name, variables in renamed.items()}

    op.name += suffix
    op.inputs |= create_ports({port: inputs[port] for port in gradient_ports}, _SECOND_ORDER_INPUTS)
    op.results = [*map(create_ports(outputs, _SECOND_ORDER_RESULTS).get, signature.results)]
    remove_saved_results(op)
    return op


def _create_port(variables: list[Var], is_list: bool) -> Port:
    return variables if is_list else variables[0]
