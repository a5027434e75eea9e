"""Einstein summation."""

import re
import string
from functools import partial

from paddlemap import Builder, Mapper, Unsupported, Value, Values, register
from paddlemap.mappers.common.operands import Tensor
from paddlemap.mappers.linear_algebra.diagonals import extract_diagonal
from paddlemap.mappers.math.complex_numbers import apply_bilinear, map_parts

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


def _expand_equation(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The operands' terms and the result's, with a letter for every axis."""
    equation = equation.replace(" ", "")
    left, arrow, result = equation.partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks) or not all(re.fullmatch(_TERM, term) for term in [*terms, result]):
        raise Unsupported(f"the equation {equation!r} is not one for {len(ranks)} operands")
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    ellipsis_ranks = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks)]
    unused_labels = "".join(c for c in string.ascii_letters if c not in equation)[: max(ellipsis_ranks)]
    terms = [
        term.replace("...", unused_labels[len(unused_labels) - count :]) for term, count in zip(terms, ellipsis_ranks)
    ]
    result = result.replace("...", unused_labels)
    if list(map(len, terms)) != ranks or len(set(result) & set("".join(terms))) != len(result):
        raise Unsupported(f"the equation {equation!r} does not fit operands of ranks {ranks}")
    return terms, result


def _emit_einsum(g: Builder, equation: str, *operands: Value) -> Value:
    """Emit an Einsum that all runtimes support: no ellipsis, repeated label or static broadcast axis."""
    terms, result = _expand_equation(equation, [x.rank for x in operands])
    non_unit_labels = {c for term, x in zip(terms, operands) for c, dim in zip(term, x.dims) if dim != 1}
    normalized_operands = []
    for term, x in zip(terms, operands):
        while repeated := next((c for c in term if term.count(c) > 1), ""):
            x = extract_diagonal(g, x, 0, term.index(repeated), term.index(repeated, term.index(repeated) + 1))
            term = term.replace(repeated, "", 2) + repeated
        broadcast_axes = [axis for axis, c in enumerate(term) if x.dims[axis] == 1 and c in non_unit_labels]
        normalized_operands.append(
            ("".join(c for axis, c in enumerate(term) if axis not in broadcast_axes), g.squeeze(x, broadcast_axes))
        )
    return g.Einsum(
        *(x for _, x in normalized_operands), equation=",".join(term for term, _ in normalized_operands) + "->" + result
    )


@register("einsum")
class Einsum(Mapper):
    def opset7(self, g: Builder, x: list[Tensor], *, equation: str) -> Values:
        contract = partial(_emit_einsum, g, equation)
        if len(x) not in (1, 2):
            raise Unsupported(f"Paddle's einsum takes one or two operands, not {len(x)}")
        return [map_parts(contract, x[0]) if len(x) == 1 else apply_bilinear(contract, x[0], x[1])]
