"""The tensors of a program that `--static-nms` pads."""

from __future__ import annotations

from collections.abc import Iterator

from paddlemap.core.paddle_ir.program import Op, Program, Var, flatten_ports, walk_ops

PADDED_NMS_OPS = frozenset({"matrix_nms", "multiclass_nms", "multiclass_nms2", "multiclass_nms3"})
_PROPOSAL_OPS = frozenset({"generate_proposals", "legacy_generate_proposals"})
_UNPADDED_NMS_OPS = _PROPOSAL_OPS | {"nms"}


def find_padded_vars(program: Program, nms: Op | None = None) -> set[Var]:
    """Return the rows and the indices that `nms`, or any NMS, gives, and their copies."""
    if nms is None and has_proposals(program):
        return set(filter(_has_detection_shape, program.body.results))
    padded_vars: set[Var] = set()
    for op in walk_ops(program.body):
        if op is nms or (nms is None and op.name in PADDED_NMS_OPS):
            padded_vars.update(flatten_ports(op.results[:2]))
        elif is_copy(op) and not padded_vars.isdisjoint(flatten_ports(op.inputs.values())):
            padded_vars.update(flatten_ports(op.results))
    return padded_vars


def find_padding_consumers(program: Program, nms: Op) -> Iterator[Op]:
    """Yield the operators that would take the padding of `nms` for detections."""
    padded_vars = find_padded_vars(program, nms)
    for op in walk_ops(program.body):
        operands = [*flatten_ports(op.inputs.values()), *(var for block in op.blocks for var in block.results)]
        if not (is_copy(op) or padded_vars.isdisjoint(operands)):
            yield op


def _has_detection_shape(var: Var) -> bool:
    return tuple(var.shape or ())[1:] == (6,)


def has_proposals(program: Program) -> bool:
    """Return True if the program generates region proposals, as an R-CNN does."""
    return any(op.name in _PROPOSAL_OPS for op in walk_ops(program.body))


def can_pad_nms(program: Program) -> bool:
    """Return True if the program has an NMS, and `--static-nms` applies to each one."""
    if has_proposals(program):
        return all(_has_detection_shape(var) or len(var.shape or ()) == 1 for var in program.body.results)
    ops = [op for op in walk_ops(program.body) if op.name in PADDED_NMS_OPS or op.name in _UNPADDED_NMS_OPS]
    return bool(ops) and all(op.name in PADDED_NMS_OPS and not any(find_padding_consumers(program, op)) for op in ops)


def is_copy(op: Op) -> bool:
    """Paddle 2 saves a `scale` by 1 before each output."""
    is_plain = op.name == "scale" and len(op.inputs) == 1
    return op.name == "assign" or (is_plain and (op.attrs.get("scale", 1), op.attrs.get("bias", 0)) == (1, 0))
