"""Rebuild if/else from the statements that encode it in a legacy program.

    if c: a = ...                      if c: a = ...; out = a
    if not c: b = ...            =>    else: b = ...; out = b
    out = select_input([b, a], c)

Statements that do not match this pattern stay separate, which is equivalent.
"""

from __future__ import annotations

from paddlemap.core.paddle_ir.program import Op, Port, Var, flatten_ports, walk_ops


def join_branches(ops: list[Op]) -> list[Op]:
    if not any(op.name == "if" for op in ops):
        return ops
    merged_ops: list[Op] = []
    last_writers: dict[Var, tuple[int, Op]] = {}  # the last statement so far that writes each variable, and its index
    last_reads: dict[Var, int] = {}
    branches: dict[Port, tuple[int, Op]] = {}  # by condition

    def is_unchanged(var: Port, since: int) -> bool:
        return isinstance(var, Var) and (var not in last_writers or last_writers[var][0] < since)

    def find_source_branch(var: Port, op_name: str) -> tuple[int, Op] | None:
        """Return the `if` whose unmodified condition produced `var` through the operator `op_name`."""
        index, source = last_writers.get(var, (0, None)) if isinstance(var, Var) else (0, None)
        condition = source.inputs.get("x") if source and source.name == op_name else None
        match = branches.get(condition) if isinstance(condition, Var) else None
        return match if match and is_unchanged(condition, min(index, match[0])) else None

    def record_accesses(index: int, parent_op: Op, statements: list[Op]) -> None:
        for statement in statements:
            last_writers.update(dict.fromkeys(flatten_ports(statement.results), (index, parent_op)))
            last_reads.update(dict.fromkeys(flatten_ports(statement.inputs.values()), index))

    for op in ops:
        statements = [op, *(nested_op for block in op.blocks for nested_op in walk_ops(block))]
        if op.name == "if" and (match := find_source_branch(op.inputs["condition"], "logical_not")):
            index, if_op = match
            (negation,) = flatten_ports([op.inputs["condition"]])
            reads_negation = any(negation in flatten_ports(nested_op.inputs.values()) for nested_op in statements[1:])
            if index == len(merged_ops) - 2 == last_writers[negation][0] - 1 and not (
                if_op.blocks[1].ops or reads_negation
            ):
                if_op.blocks[1].ops = op.blocks[0].ops
                record_accesses(index, if_op, statements[1:])
                continue
        if op.name == "select_input" and (match := find_source_branch(op.inputs.get("mask"), "cast")):
            index, if_op = match
            choices, results = flatten_ports([op.inputs.get("x")]), flatten_ports(op.results)
            late_writers = {var: last_writers[var][1] for var in choices if not is_unchanged(var, index + 1)}
            is_movable = all(
                not source.inputs and source.name in ("full", "assign_value") for source in late_writers.values()
            )
            if (
                len(choices) == 2
                and is_movable
                and not any(var in last_writers or var in last_reads for var in results)
            ):
                for block, choice in zip(if_op.blocks, reversed(choices)):
                    source = late_writers.get(choice) or Op("assign", {"x": choice}, {}, [])
                    block.ops.append(copy := Op(source.name, source.inputs, source.attrs, [*results]))
                    copy.defaults = source.defaults
                record_accesses(index, if_op, [op])
                continue
        if op.name == "if":
            branches[op.inputs["condition"]] = len(merged_ops), op
        record_accesses(len(merged_ops), op, statements)
        merged_ops.append(op)
    return merged_ops
