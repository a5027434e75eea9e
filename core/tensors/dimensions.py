"""Symbolic dynamic dimensions, which let shape inference prove that two dimensions are equal."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

MAX_RANK = 32  # numpy 1's limit; Paddle's is 9
_unique_ids = itertools.count()


class SymbolicDim(NamedTuple):
    """A dynamic dimension: `factor` times the product of `atoms`. It is never negative.

    An atom starts with "=" for a named input dimension, "~" if it is derived from those, and "?" if it depends on
    data or on slicing and so may be 0. The other atoms are assumed positive, including quotients.
    """

    factor: int
    atoms: tuple[str, ...]


type Dim = "int | SymbolicDim"
type Shape = "tuple[Dim, ...]"


def create_named_dim(name: str) -> SymbolicDim:
    return SymbolicDim(1, (f"={name}",))


def create_input_dim(name: str, axis: int) -> SymbolicDim:
    return create_named_dim(f"{name}_dim{axis}")


def get_dim_name(size: SymbolicDim) -> str | None:
    return size.atoms[0][1:] if size.factor == len(size.atoms) == 1 and size.atoms[0][0] == "=" else None


def create_unique_dim() -> SymbolicDim:
    """Return a dynamic dimension that equals no other."""
    return SymbolicDim(1, (f"?{next(_unique_ids)}",))


def create_dynamic_shape(rank: int) -> Shape:
    return tuple(create_unique_dim() for _ in range(rank))


def is_possibly_zero(dim: Dim | None) -> bool:
    return dim is None or (dim == 0 if isinstance(dim, int) else any(atom[0] == "?" for atom in dim.atoms))


def is_possibly_empty(dims: Iterable[Dim] | None) -> bool:
    """Return True if `dims` may hold no element. Unlike `is_possibly_zero`, this allows for an empty graph input."""
    return dims is None or any(isinstance(dim, SymbolicDim) or dim == 0 for dim in dims)


@lru_cache(maxsize=1024)
def derive_dim(function: str, *arguments: Dim, allow_zero: bool = False) -> SymbolicDim:
    """Return the symbol for `function(*arguments)`. Equal calls return equal symbols."""
    is_zero_possible = allow_zero or any(isinstance(dim, SymbolicDim) and is_possibly_zero(dim) for dim in arguments)
    return SymbolicDim(
        1, (f"{'?' if is_zero_possible else '~'}{hash(repr((function, arguments))):x}",)
    )  # never serialized


def broadcast_symbolic_dims(a: SymbolicDim, b: SymbolicDim) -> SymbolicDim:
    """Broadcast two dynamic dimensions. The result's atom lists its operands, so broadcasting is idempotent."""
    members: set[str] = set()
    for size in (a, b):
        atom = size.atoms[0]
        is_list = size == (1, (atom,)) and atom[:2] in ("~|", "?|")
        members.update(atom[2:].split("|") if is_list else derive_dim("member", size).atoms)
    prefix = "?" if is_possibly_zero(a) or is_possibly_zero(b) else "~"
    return (
        SymbolicDim(1, ("|".join((prefix, *sorted(members))),))
        if len(members) <= 8
        else derive_dim("broadcast", *sorted((a, b)))
    )


def multiply_dims(dims: Iterable[Dim]) -> Dim:
    factor, atoms = 1, list[str]()
    for dim in dims:
        if isinstance(dim, int):
            factor *= dim
        else:
            factor *= dim.factor
            atoms += dim.atoms
    if not (atoms and factor):
        return factor
    return SymbolicDim(factor, tuple(sorted(atoms))) if len(atoms) <= 16 and factor < 1 << 63 else create_unique_dim()


def sum_dims(dims: Sequence[Dim]) -> Dim:
    static_sum = sum(dim for dim in dims if isinstance(dim, int))
    dynamic_dims = sorted(dim for dim in dims if isinstance(dim, SymbolicDim))
    if not dynamic_dims:
        return static_sum
    if not static_sum and len({size.atoms for size in dynamic_dims}) == 1:
        return SymbolicDim(sum(size.factor for size in dynamic_dims), dynamic_dims[0].atoms)
    return derive_dim("sum", static_sum, *dynamic_dims)


def divide_dims(dividend: Dim, divisor: Dim) -> Dim:
    """Return the floor of `dividend / divisor`."""
    if isinstance(dividend, int):
        return (
            dividend // divisor if isinstance(divisor, int) and divisor else derive_dim("quotient", dividend, divisor)
        )
    factor, atoms = (divisor, ()) if isinstance(divisor, int) else divisor
    remaining_atoms = list(dividend.atoms)
    for atom in atoms:
        if atom in remaining_atoms:
            remaining_atoms.remove(atom)
    if factor and len(remaining_atoms) + len(atoms) == len(dividend.atoms) and dividend.factor % factor == 0:
        return (
            SymbolicDim(dividend.factor // factor, tuple(remaining_atoms))
            if remaining_atoms
            else dividend.factor // factor
        )
    return derive_dim("quotient", dividend, divisor)


def merge_shapes(first: Shape | None, second: Shape | None) -> Shape | None:
    """Return the most specific shape that covers both `first` and `second`."""
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else create_unique_dim() for a, b in zip(first, second))


def get_static_shape(shape: Shape | None) -> tuple[int, ...] | None:
    """Return `shape` if all its dimensions are static, else None."""
    return None if shape is None or SymbolicDim in map(type, shape) else shape  # type: ignore[return-value]


def format_shape(shape: Shape | None) -> str:
    if shape is None:
        return "[...]"
    return "[" + ", ".join(str(dim) if isinstance(dim, int) else get_dim_name(dim) or "?" for dim in shape) + "]"
