"""Diagonals and triangles of matrices."""

from paddlemap import Builder, DType, Int, Mapper, Unsupported, Value, register
from paddlemap.core.tensors.dtypes import INT64
from paddlemap.mappers.math.reduction import reduce_sum_exact


def compute_diagonal_offsets(g: Builder, rows: Int, columns: Int) -> Value:
    """Return the diagonal offset of each matrix element: 0 on the main diagonal and positive above it."""
    return g.arange(columns) - g.arange(rows)[:, None]


def compute_diagonal_indices(
    g: Builder, x: Value, offset: int, axis1: int, axis2: int
) -> tuple[Value, list[int], Value]:
    """Move the two axes to the end and merge them. Return that tensor, the permutation and the diagonal's indices."""
    pair = [x.normalize_axis(axis1), x.normalize_axis(axis2)]
    if pair[0] == pair[1]:
        raise Unsupported(f"axes {axis1} and {axis2} are the same")
    perm = [axis for axis in range(x.rank) if axis not in pair] + pair
    transposed = g.transpose(x, perm)
    *batch, rows, columns = g.sizes(transposed)
    row, column = max(-offset, 0), max(offset, 0)
    length = g.Max(g.Min(g.cast(rows - row, INT64), columns - column), 0)
    indices = g.arange(length) * (columns + 1) + (columns * row + column)
    return g.reshape(transposed, [*batch, rows * columns]), perm, indices


def extract_diagonal(g: Builder, x: Value, offset: int = 0, axis1: int = -2, axis2: int = -1) -> Value:
    merged, _, indices = compute_diagonal_indices(g, x, offset, axis1, axis2)
    return g.Gather(merged, indices, axis=-1)


def _embed_diagonal(g: Builder, x: Value, offset: int, padding: float = 0) -> Value:
    """Matrices with the last axis of x on a diagonal."""
    size, zeros = g.size(x, -1) + abs(offset), g.full([*g.sizes(x)[:-1], abs(offset)], 0, x.dtype)
    by_column = g.concat([zeros, x] if offset > 0 else [x, zeros], -1)
    return g.Where(
        g.Equal(compute_diagonal_offsets(g, size, size), offset), by_column[..., None, :], g.cast(padding, x.dtype)
    )


@register("eye")
class Eye(Mapper):
    def opset7(self, g: Builder, num_rows: Int, num_columns: Int, *, dtype: DType) -> Value:
        columns = num_rows if isinstance(num_columns, int) and num_columns < 0 else num_columns
        return g.cast(g.Equal(compute_diagonal_offsets(g, num_rows, columns), 0), dtype)


@register("tril", "triu")
class Triangle(Mapper):
    moves_data = True

    def opset9(self, g: Builder, x: Value, *, diagonal: int) -> Value:
        return g.Trilu(x, diagonal or None, upper=self.op.name == "triu")


@register("tril_indices")
class LowerIndices(Mapper):
    def opset9(self, g: Builder, *, rows: int, cols: int, offset: int, dtype: DType) -> Value:
        return g.cast(g.NonZero(compute_diagonal_offsets(g, rows, cols) <= offset), dtype)


@register("triu_indices")
class UpperIndices(Mapper):
    def opset9(self, g: Builder, *, row: int, col: int, offset: int, dtype: DType) -> Value:
        return g.cast(g.NonZero(compute_diagonal_offsets(g, row, col) >= offset), dtype)


@register("diag", "legacy_diag")
class Diag(Mapper):
    """Converts a vector to a diagonal matrix, or extracts the diagonal of a matrix."""

    def opset9(
        self, g: Builder, x: Value | None, diagonal_: Value | None, *, offset: int = 0, padding_value: float = 0
    ) -> Value:
        operand = diagonal_ if x is None else x
        if operand is None:
            raise Unsupported("the model gives no x")
        return (
            extract_diagonal(g, operand, offset)
            if operand.rank == 2
            else _embed_diagonal(g, g.flatten(operand), offset, padding_value)
        )


@register("diag_embed")
class DiagEmbed(Mapper):
    moves_data = True

    def opset9(self, g: Builder, input: Value, *, offset: int, dim1: int, dim2: int) -> Value:
        out = _embed_diagonal(g, input, offset)
        source_axes = {out.normalize_axis(dim1): out.rank - 2, out.normalize_axis(dim2): out.rank - 1}
        if len(source_axes) < 2:
            raise Unsupported(f"axes {dim1} and {dim2} are the same")
        batch = iter(range(out.rank))
        return g.transpose(out, [source_axes[axis] if axis in source_axes else next(batch) for axis in range(out.rank)])


@register("trace")
class Trace(Mapper):
    moves_data = True

    def opset7(self, g: Builder, x: Value, *, offset: int, axis1: int, axis2: int) -> Value:
        return reduce_sum_exact(g, extract_diagonal(g, x, offset, axis1, axis2), [-1])
