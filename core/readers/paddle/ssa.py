"""From statements over mutable variables, which both formats have, to SSA values."""

from __future__ import annotations

from paddlemap.core.paddle_ir.liveness import eliminate_dead_code
from paddlemap.core.paddle_ir.program import Block, Op, Port, Var, flatten_ports, walk_ops
from paddlemap.core.readers.paddle import state


def convert_to_ssa(body: Block) -> None:
    """Gives every write a value of its own, in place, and removes dead code.

    What a nested block writes becomes a further result of its `if`, or a further carried value of its `while`.
    A variable that is read before any write stays as it is: a value that nothing defines.
    """
    writers, renamer = state.find_weight_writers(body), _Renamer(body.args)
    renamer.rename_block(body)
    caches = state.find_cache_weights(body, {weight: renamer.current[weight] for weight in writers})
    eliminate_dead_code(body)
    for weight, writer in writers.items():
        if weight.used and weight not in caches:
            raise state.create_stateful_error(weight, writer)


class _Renamer:
    def __init__(self, inputs: list[Var]) -> None:
        self._inputs = set(inputs)
        self.current: dict[Var, Var] = {}
        self._latest_versions: dict[Var, tuple[Var, int]] = {}

    def rename_block(self, block: Block) -> None:
        current = self.current
        for op in block.ops:
            op.inputs = {name: self._rename_uses(port) for name, port in op.inputs.items()}
            if op.blocks:
                self._rename_nested_blocks(op)
            op.results = [self._rename_definitions(port) for port in op.results]
        block.results = [current.get(var, var) for var in block.results]

    def _rename_nested_blocks(self, op: Op) -> None:
        writes = (
            var for block in op.blocks for nested_op in walk_ops(block) for var in flatten_ports(nested_op.results)
        )
        carried = set(op.blocks[0].args)
        previous_values = {var: self.current.get(var, var) for var in writes if var not in carried}
        for block in op.blocks:
            if op.name == "while":
                op.inputs["initial"] = [*flatten_ports([op.inputs["initial"]]), *previous_values.values()]
                block.args = [self._define_version(var) for var in (*block.args, *previous_values)]
            block.results += previous_values
            self.rename_block(block)
            self.current.update(previous_values)
        op.results += previous_values

    def _rename_uses(self, port: Port) -> Port:
        if isinstance(port, list):
            return [self.current.get(var, var) for var in port]
        return port and self.current.get(port, port)

    def _rename_definitions(self, port: Port) -> Port:
        if isinstance(port, list):
            return [self._define_version(var) for var in port]
        return port and self._define_version(port)

    def _define_version(self, var: Var) -> Var:
        """The last write keeps the variable's name, unless an input or a weight holds it."""
        value = self.current[var] = Var(var.name, var.dtype, var.shape, var.is_array)
        value.is_lod = var.is_lod
        previous, count = self._latest_versions.get(var, (None, 0))
        if var.weight is not None or var in self._inputs:
            value.name = f"{var.name}@{count + 1}"
        elif previous is not None:
            previous.name = f"{var.name}@{count}"
        self._latest_versions[var] = value, count + 1
        return value
