"""Dead code elimination and liveness analysis for a Paddle program."""

from __future__ import annotations

from paddlemap.core.paddle_ir.program import Block, Op, Var, flatten_ports, walk_ops


def eliminate_dead_code(body: Block) -> None:
    """Remove dead operators, dead results of `if` and unused loop variables, and set `Var.used`."""
    dependencies: dict[Var, list[Var]] = {}
    for op in walk_ops(body):
        results, inputs = flatten_ports(op.results), flatten_ports(op.inputs.values())
        if op.name == "if":
            for result, *yields in zip(results, *(block.results for block in op.blocks)):
                dependencies[result] = inputs + yields
        elif op.name == "while":
            (block,) = op.blocks
            for result, arg, initial, next_value in zip(results, block.args, inputs[1:], block.results[1:]):
                dependencies[result] = dependencies[arg] = [inputs[0], block.results[0], initial, next_value]
                arg.used = False
        elif len(results) == 1:
            dependencies[results[0]] = inputs
        else:
            # One placeholder for all results keeps the traversal linear for an operator with many results.
            placeholder = Var("", None, None)
            dependencies[placeholder] = inputs
            dependencies.update(dict.fromkeys(results, [placeholder]))  # noqa: RUF024 - the list is never changed
        for result in results:
            result.used = False
    pending, visited = list(body.results), set()
    while pending:
        var = pending.pop()
        if var not in visited:
            visited.add(var)
            var.used = True
            pending += dependencies.get(var, ())
    _remove_dead_ops(body)


def _remove_dead_ops(block: Block) -> None:
    for op in block.ops:
        if op.blocks:
            _drop_unused_results(op)
    block.ops = [op for op in block.ops if any(var.used for var in flatten_ports(op.results))]


def _drop_unused_results(op: Op) -> None:
    results = flatten_ports(op.results)
    if op.name == "while":
        (body,) = op.blocks
        live_indices = [i for i, (result, arg) in enumerate(zip(results, body.args)) if result.used or arg.used]
        initial = flatten_ports([op.inputs["initial"]])
        op.inputs["initial"] = [initial[i] for i in live_indices]
        body.args = [body.args[i] for i in live_indices]
        body.results = [body.results[0], *(body.results[i + 1] for i in live_indices)]
    else:
        live_indices = [i for i, result in enumerate(results) if result.used]
        for branch in op.blocks:
            branch.results = [branch.results[i] for i in live_indices]
    op.results = [results[i] for i in live_indices]
    for block in op.blocks:
        _remove_dead_ops(block)
