"""Position encoding, cosine similarity and edit distance."""

from paddlemap import Builder, Mapper, Unsupported, Value, Values, register
from paddlemap.core.tensors.dtypes import FLOAT32, FLOAT64
from paddlemap.mappers.common.lod import Lod, Sequences
from paddlemap.mappers.math.scans import compute_prefix_scan


@register("add_position_encoding")
class AddPositionEncoding(Mapper):
    """Sines go to the first half of the features and cosines to the second."""

    def opset7(self, g: Builder, x: Value, x_lod: Lod, *, alpha: float, beta: float) -> Value:
        if x.rank not in (2, 3) or x.known_size(x.rank - 1) % 2:
            raise Unsupported(f"{x} is not [batch, time, feature] with an even number of features")
        half_size = x.known_size(x.rank - 1) // 2
        exponents = g.arange(half_size, FLOAT64) / (half_size - 1) if half_size > 1 else g.const([1], FLOAT64)
        if x.rank == 2:
            steps = g.cast(Sequences.from_lod(g, x, x_lod).row_coordinates[1], FLOAT64)
        else:
            steps = g.arange(g.size(x, 1), FLOAT64)
        angles = steps[:, None] * g.Pow(g.const(1e-4, FLOAT64), exponents)
        return x * alpha + g.cast(g.concat([g.Sin(angles), g.Cos(angles)], 1), x.dtype) * beta


@register("cos_sim")
class CosineSimilarity(Mapper):
    """Compares each row of x with the same row of y, or with y's only row."""

    def opset7(self, g: Builder, x: Value, y: Value) -> Values:
        x, y = g.Flatten(x, axis=1), g.Flatten(y, axis=1)
        x_norm, y_norm = g.ReduceL2(x, [1]), g.ReduceL2(y, [1])
        return g.ReduceSum(x * y, [1]) / (x_norm * y_norm), x_norm, y_norm


@register("edit_distance")
class EditDistance(Mapper):
    limits = "padded sequences only"

    def opset11(
        self,
        g: Builder,
        hyps: Value,
        refs: Value,
        hypslength: Value | None,
        refslength: Value | None,
        *,
        normalized: bool,
    ) -> Values:
        if hypslength is None or refslength is None:
            raise Unsupported("LoD inputs are not supported; pass input_length and label_length")
        hyps, refs = g.Flatten(hyps, axis=1), g.Flatten(refs, axis=1)
        batch, columns = g.size(hyps, 0), g.arange(g.size(refs, 1) + 1, FLOAT32)
        hypothesis_lengths, reference_lengths = g.vector(hypslength)[:, None], g.vector(refslength)[:, None]

        def compute_next_row(i: Value, row: Value) -> list[Value | None]:
            substitution_costs = row[:, :-1] + g.cast(~g.Equal(hyps[:, i, None], refs), FLOAT32)
            min_costs = g.concat([row[:, :1] + 1, g.Min(row[:, 1:] + 1, substitution_costs)], 1)
            # An insertion costs 1 for each column, so a cumulative minimum covers all insertions.
            next_costs = compute_prefix_scan(g, lambda a, b: [g.Min(a, b)], 1, min_costs - columns)[0] + columns
            return [None, g.Where(i < hypothesis_lengths, next_costs, row)]

        last_row = g.Loop(compute_next_row, [g.expand(columns, [batch, g.size(columns, 0)])], count=g.size(hyps, 1))[0]
        distances = g.GatherElements(last_row, reference_lengths, axis=1)
        return g.vector(batch), distances / g.cast(reference_lengths, FLOAT32) if normalized else distances
