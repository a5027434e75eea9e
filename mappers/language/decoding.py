"""Decoding: best paths, beams and CTC."""

from paddlemap import Builder, Int, Mapper, Value, Values, register
from paddlemap.core.tensors import dtypes
from paddlemap.mappers.common.indices import require_length, shift_along_axis
from paddlemap.mappers.common.lod import Batch, Lod, Sequences
from paddlemap.mappers.common.windows import emit_int_max
from paddlemap.mappers.tensor.padding import pad_axes


def _backtrack_path(g: Builder, parents: Value, last_indices: Value) -> Value:
    """Return each step's [batch, width] indices leading to `last_indices`. `parents` is [steps, batch, choices]."""
    steps = g.size(parents, 0)

    def run_step(i: Value, current_indices: Value) -> list[Value | None]:
        return [None, g.GatherElements(parents[steps - 1 - i], current_indices, axis=1), current_indices]

    reversed_path: Value = g.Loop(run_step, [last_indices], count=steps)[1]
    return g.reshape(reversed_path[::-1], [steps, *g.sizes(last_indices)])


def _decode_viterbi(
    g: Builder,
    scores: Value,
    transitions: Value,
    lengths: Value,
    steps: Int,
    boundary_scores: tuple[Value, Value] | None,
) -> tuple[Value, Value]:
    """The best score and path of each sequence. `boundary_scores` scores the first and the last tag."""
    lengths, (batch, _, tag_count) = g.cast(g.flatten(lengths), dtypes.INT64), g.sizes(scores)
    start_scores, end_scores = boundary_scores or [g.full([tag_count], 0, scores.dtype)] * 2
    step_count, scores = emit_int_max(g, steps, 1), g.transpose(scores, [1, 0, 2])
    next_scores = g.concat([scores[1:], scores[:1]], 0)

    def run_forward_step(i: Value, best_scores: Value) -> list[Value | None]:
        return [None, g.ReduceMax(best_scores[:, :, None] + transitions, [1], keepdims=0) + next_scores[i], best_scores]

    best_scores = g.Loop(run_forward_step, [scores[0] + start_scores], count=step_count)[1]
    best_scores = g.reshape(best_scores, [step_count, batch, tag_count])
    # Going backward, only the chosen tag needs its predecessor. The end of a sequence is one more tag.
    incoming_scores = g.concat([g.transpose(transitions, [1, 0]), end_scores[None]], 0)
    reversed_scores, is_last = best_scores[::-1], step_count - g.arange(step_count)[:, None] >= lengths
    end_tag = g.cast(tag_count, dtypes.INT64)

    def run_backward_step(i: Value, next_tags: Value) -> list[Value | None]:
        candidates = reversed_scores[i] + g.Gather(incoming_scores, g.Where(is_last[i], end_tag, next_tags))
        tags = g.reshape(g.ArgMax(candidates, axis=1, keepdims=0), [batch])
        return [None, tags, tags]

    path = g.Loop(run_backward_step, [g.full([batch], 0, dtypes.INT64)], count=step_count)[1]
    path = g.transpose(g.reshape(path, [step_count, batch])[::-1], [1, 0])[:, :steps]
    last_scores = g.Gather(g.Flatten(best_scores, axis=2), emit_int_max(g, lengths - 1, 0) * batch + g.arange(batch))
    last_scores = g.Where(lengths[:, None] > 0, last_scores + end_scores, last_scores)
    return g.ReduceMax(last_scores, [1], keepdims=0), g.Where(g.arange(steps) < lengths[:, None], path, 0)


@register("viterbi_decode")
class ViterbiDecode(Mapper):
    def opset11(
        self, g: Builder, potentials: Value, transition_params: Value, lengths: Value, *, include_bos_eos_tag: bool
    ) -> Values:
        boundary_scores = (transition_params[-1], transition_params[-2]) if include_bos_eos_tag else None
        return _decode_viterbi(
            g, potentials, transition_params, lengths, g.ReduceMax(lengths, keepdims=0), boundary_scores
        )


@register("crf_decoding")
class CrfDecoding(Mapper):
    """With a label, the result tells where the path agrees with it."""

    def opset11(
        self,
        g: Builder,
        emission: Value,
        emission_lod: Lod,
        transition: Value,
        label: Value | None,
        length: Value | None,
    ) -> Value:
        def decode_path(scores: Value, lengths: Value) -> Value:
            boundary_scores = transition[0], transition[1]
            return _decode_viterbi(g, scores, transition[2:], lengths, g.size(scores, 1), boundary_scores)[1]

        def decode_batch(batch: Batch) -> Value:
            return g.swap_axes(decode_path(batch.pad(emission), batch.lengths), 0, 1)

        if length is None:
            sequences = Sequences.from_lod(g, emission, emission_lod)
            path = sequences.map_batches(decode_batch, [], dtypes.INT64, sequences.row_coordinates[1])[:, None]
            return path if label is None else g.cast(g.Equal(path, g.reshape(label, g.sizes(path))), dtypes.INT64)
        length, steps = g.flatten(length), g.size(emission, 1)
        path = decode_path(emission, length)
        if label is None:
            return path
        matches_label = g.Equal(path, g.reshape(label, g.sizes(path))) & (g.arange(steps) < length[:, None])
        return g.cast(matches_label, dtypes.INT64)


@register("gather_tree")
class GatherTree(Mapper):
    def opset11(self, g: Builder, ids: Value, parents: Value) -> Value:
        beams = g.expand(g.arange(g.size(ids, 2), parents.dtype), g.sizes(ids)[1:])
        return g.GatherElements(ids, _backtrack_path(g, parents, beams), axis=2)


@register("ctc_align")
class CtcAlign(Mapper):
    def opset11(
        self,
        g: Builder,
        input: Value,
        input_lod: Lod,
        input_length: Value | None,
        *,
        blank: int,
        merge_repeated: bool,
        padding_value: int,
    ) -> Values:
        if input_length is None:
            sequences, tokens = Sequences.from_lod(g, input, input_lod), g.flatten(input)
            is_kept = ~g.Equal(tokens, blank)
            if merge_repeated:
                is_first = g.Equal(sequences.row_coordinates[1], 0)
                is_kept = is_kept & (is_first | ~g.Equal(tokens, shift_along_axis(g, tokens, 0)))
            tokens, offsets = sequences.select_rows(tokens, is_kept)
            # A batch without any token gives [[-1]].
            tokens = g.concat([tokens, g.const([-1], tokens.dtype)], 0)[: emit_int_max(g, g.size(tokens, 0), 1)]
            return tokens[:, None], None, [offsets]
        lengths, (batch, steps) = g.flatten(input_length), require_length(2, g.sizes(input)[:2], "the input's shape")
        is_kept = ~g.Equal(input, blank) & (g.arange(steps, lengths.dtype) < lengths[:, None])
        if merge_repeated:
            is_kept = is_kept & ~g.Equal(input, pad_axes(g, input, [(0, 0), (1, 0)], value=-1)[:, :-1])
        counts = g.cast(is_kept, dtypes.INT64)
        # Dropped tokens are scattered to an extra first column.
        padded_output = g.full([batch, steps + 1], padding_value, input.dtype)
        packed = g.ScatterElements(padded_output, g.CumSum(counts, 1) * counts, input, axis=1)
        return packed[:, 1:], g.cast(g.ReduceSum(counts, [1]), input.dtype)
