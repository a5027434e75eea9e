"""Inverses, determinants and linear systems. ONNX has no solver, so they are decomposed into elimination steps."""

from collections.abc import Callable, Sequence
from functools import reduce

from paddlemap import Builder, Int, Mapper, Value, Values, register
from paddlemap.core.tensors.dimensions import Dim
from paddlemap.core.tensors.dtypes import FLOAT64
from paddlemap.mappers.common.ranks import DYNAMIC_RANK_LIMIT, squeeze_conditionally
from paddlemap.mappers.linear_algebra.diagonals import compute_diagonal_offsets
from paddlemap.mappers.math.reduction import reduce_sum

_MAX_UNROLLED = 6
_SINGULAR_LIMIT = "a singular matrix gives infinities or NaN, where Paddle raises an error"


def _iterate_columns(
    g: Builder, size: Int, eliminate_column: Callable[..., Sequence[Value]], *state: Value
) -> Sequence[Value]:
    """Apply `eliminate_column(column, *state)` to each column: unrolled for a small static `size`, else in a Loop."""
    if not isinstance(size, int) or size > _MAX_UNROLLED:
        return g.Loop(lambda column, *carried: [None, *eliminate_column(column, *carried)], state, count=size)
    for column in range(size):
        state = tuple(eliminate_column(g.const(column), *state))
    return state


def _select_pivot(g: Builder, matrix: Value, column: Value) -> tuple[Value, Value, Value]:
    """Select the row with the largest magnitude in `column`, on or below the diagonal.

    Return the matrix with the pivot row replaced by the diagonal's row, the pivot row, and whether they were swapped.
    """
    rows, column_index = g.arange(g.size(matrix, -2))[:, None], g.vector(column)
    pivot_index = g.ArgMax(g.Where(rows < column, -1, g.Abs(g.Gather(matrix, column_index, axis=-1))), axis=-2)
    is_pivot = g.Equal(rows, pivot_index)
    row = reduce_sum(g, g.Where(is_pivot, matrix, 0), [-2], True)
    return g.Where(is_pivot, g.Gather(matrix, column_index, axis=-2), matrix), row, pivot_index > column


def solve_system(g: Builder, a: Value, b: Value) -> Value:
    """Gauss-Jordan elimination with partial pivoting on [a | b]."""
    size = g.size(a, -1)
    if a.dims[:-1] != b.dims[:-1]:
        a, b = (g.expand(v, [g.Shape(other_operand)[:-2], 1, 1]) for v, other_operand in ((a, b), (b, a)))

    def eliminate_column(column: Value, matrix: Value) -> list[Value]:
        matrix, row, _ = _select_pivot(g, matrix, column)
        row /= g.Gather(row, g.vector(column), axis=-1)
        eliminated = matrix - g.Gather(matrix, g.vector(column), axis=-1) * row
        return [g.Where(g.Equal(g.arange(size)[:, None], column), row, eliminated)]

    return _iterate_columns(g, size, eliminate_column, g.concat([a, b], -1))[0][..., size:]


def _get_diagonal_offsets(g: Builder, x: Value) -> Value:
    return compute_diagonal_offsets(g, g.size(x, -2), g.size(x, -1))


def _create_identity(g: Builder, x: Value) -> Value:
    return g.expand(g.cast(g.Equal(_get_diagonal_offsets(g, x), 0), x.dtype), g.Shape(x))


def _compute_log_determinant(g: Builder, x: Value) -> list[Value]:
    """Return the sign of the determinant and the logarithm of its absolute value."""

    def eliminate_column(column: Value, matrix: Value, sign: Value, logarithm: Value) -> list[Value]:
        matrix, row, swapped = _select_pivot(g, matrix, column)
        pivot = g.Gather(row, g.vector(column), axis=-1)
        matrix -= g.Gather(matrix, g.vector(column), axis=-1) * (row / g.Where(g.Equal(pivot, 0), 1, pivot))
        return [matrix, g.Where(swapped, -sign, sign) * g.Sign(pivot), logarithm + g.Log(g.Abs(pivot))]

    initial_state = [g.full([*g.sizes(x)[:-2], 1, 1], value, x.dtype) for value in (1, 0)]
    return [g.squeeze(v, [-2, -1]) for v in _iterate_columns(g, g.size(x, -1), eliminate_column, x, *initial_state)[1:]]


@register("inverse")
class Inverse(Mapper):
    limits = _SINGULAR_LIMIT

    def opset9(self, g: Builder, x: Value) -> Value:
        return solve_system(g, x, _create_identity(g, x))


def _is_static_mismatch(a: Dim, b: Dim) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a != b


@register("solve")
class Solve(Mapper):
    """As in numpy 1, y holds vectors if its shape is that of x without the last axis."""

    limits = f"{_SINGULAR_LIMIT}; {DYNAMIC_RANK_LIMIT}"

    def opset9(self, g: Builder, x: Value, y: Value) -> Value:
        if y.rank > 1:
            if y.rank != x.rank - 1 or any(map(_is_static_mismatch, x.dims, y.dims)):
                return solve_system(g, x, y)
            if y.dims != x.dims[:-1] and not _is_static_mismatch(x.dims[-1], y.dims[-2]):
                holds_vectors = reduce(g.And, [g.Equal(*sizes) for sizes in zip(g.sizes(x), g.sizes(y))])
                shape = g.Where(holds_vectors, g.vector([g.Shape(y), 1]), g.vector([1, g.Shape(y)]))
                solution = solve_system(g, x, g.reshape(y, shape))
                return squeeze_conditionally(self, g, solution, {y.rank: holds_vectors})
        return g.squeeze(solve_system(g, x, y[..., None]), [-1])


@register("triangular_solve")
class TriangularSolve(Mapper):
    def opset9(self, g: Builder, x: Value, y: Value, *, upper: bool, transpose: bool, unitriangular: bool) -> Value:
        x = g.Trilu(g.Where(g.Equal(_get_diagonal_offsets(g, x), 0), 1, x) if unitriangular else x, upper=upper)
        return solve_system(g, g.swap_axes(x, -2, -1) if transpose else x, y)


@register("cholesky_solve")
class CholeskySolve(Mapper):
    def opset9(self, g: Builder, x: Value, y: Value, *, upper: bool) -> Value:
        lower = g.Trilu(g.swap_axes(y, -2, -1) if upper else y, upper=False)
        return solve_system(g, g.swap_axes(lower, -2, -1), solve_system(g, lower, x))


@register("cholesky")
class Cholesky(Mapper):
    limits = "a matrix that is not positive definite gives NaN, where Paddle raises an error"

    def opset9(self, g: Builder, x: Value, *, upper: bool) -> Value:
        """Only the triangle that `upper` names is read."""
        index = g.arange(g.size(x, -1))

        def eliminate_column(column: Value, matrix: Value) -> list[Value]:
            entries = g.Where(index[:, None] < column, 0, g.Gather(matrix, g.vector(column), axis=-1))
            entries /= g.Sqrt(g.Gather(entries, g.vector(column), axis=-2))
            return [g.Where(g.Equal(index, column), entries, matrix - entries * g.swap_axes(entries, -2, -1))]

        (lower,) = _iterate_columns(g, g.size(x, -1), eliminate_column, g.swap_axes(x, -2, -1) if upper else x)
        return g.swap_axes(lower, -2, -1) if upper else lower


@register("det")
class Determinant(Mapper):
    def opset9(self, g: Builder, x: Value) -> Value:
        if g.opset >= 11 and x.dtype != FLOAT64:
            return g.Det(x)
        sign, logarithm = _compute_log_determinant(g, x)
        return sign * g.Exp(logarithm)


@register("slogdet", "slogdet_v2")
class LogDeterminant(Mapper):
    def opset9(self, g: Builder, x: Value) -> Value | Values:
        parts = _compute_log_determinant(g, x)
        return g.stack(parts, 0) if self.op.name == "slogdet" else parts


@register("matrix_power")
class MatrixPower(Mapper):
    def opset7(self, g: Builder, x: Value, *, n: int) -> Value:
        if n == 0:
            return _create_identity(g, x)
        result = base = x if n > 0 else solve_system(g, x, _create_identity(g, x))
        for bit in f"{abs(n):b}"[1:]:
            result = g.MatMul(result, result)
            result = g.MatMul(result, base) if bit == "1" else result
        return result
