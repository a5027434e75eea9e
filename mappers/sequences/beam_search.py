"""Beam search on LoD tensors. Level 0 divides the prefixes among the sources, and level 1 the rows among prefixes."""

import math

import numpy as np

from paddlemap import Builder, Mapper, Value, Values, register
from paddlemap.core.tensors.dtypes import INT32, INT64
from paddlemap.mappers.common.indices import require_length, require_positive
from paddlemap.mappers.common.lod import Lod, Sequences, require_lod
from paddlemap.mappers.detection.selection import find_true_indices, select_top, sort_ascending


def _count_true(g: Builder, mask: Value) -> Value:
    return g.ReduceSum(g.cast(mask, INT64), [-1], keepdims=False)


@register("beam_search")
class BeamSearch(Mapper):
    """Selects the best continuations of each source. A source whose beams have all ended gets none."""

    limits = "two levels of LoD, and level 0"

    def opset11(
        self,
        g: Builder,
        pre_ids: Value,
        pre_scores: Value,
        ids: Value | None,
        scores: Value,
        scores_lod: Lod,
        *,
        level: int,
        beam_size: int,
        end_id: int,
        is_accumulated: bool,
    ) -> Values:
        require_positive("beam_size", beam_size)
        outer, inner = require_length(2, require_lod(scores, scores_lod)[level:], "the LoD from `level` on")
        sources, scores = Sequences(g, g.Gather(inner, outer)), g.Flatten(scores, axis=1)
        prefix_count, width = g.sizes(scores)
        pre_scores, has_ended = g.reshape(pre_scores, [-1, 1]), g.Equal(g.reshape(pre_ids, [-1, 1]), end_id)
        scores = g.Where(has_ended, pre_scores, scores if is_accumulated else pre_scores + g.Log(scores))
        ids = g.expand(g.arange(width), g.sizes(scores)) if ids is None else g.reshape(ids, g.sizes(scores))
        ids = g.Where(has_ended, end_id, ids)
        # -inf marks what is no candidate: an ended prefix has only one.
        keys = g.Max(scores, float(np.finfo(scores.dtype).min))
        keys = g.Where(has_ended & (g.arange(width) > 0), -math.inf, keys)
        # Of equal scores, the later prefix wins.
        last_rows = (sources.starts + sources.lengths - 1)[:, None]
        keys = sources.gather_steps(keys, last_rows - g.arange(sources.max_length))
        keys, columns = select_top(g, g.Flatten(g.Where(sources.mask[..., None], keys, -math.inf), axis=1), beam_size)
        prefixes, is_selected = last_rows - columns / width, keys > -math.inf
        is_active = _count_true(g, is_selected & ~sources.gather_steps(g.flatten(has_ended), prefixes)) > 0
        selected = find_true_indices(g, g.flatten(is_selected & is_active[:, None]))
        parents, order = sort_ascending(g, g.Gather(g.flatten(prefixes), selected))
        indices = parents * width + g.Gather(g.flatten(columns % width), g.Gather(selected, order))
        offsets = _count_true(g, parents < g.arange(prefix_count + 1)[:, None])
        ids, scores = (g.Gather(g.flatten(part), indices)[:, None] for part in (ids, scores))
        return ids, scores, g.cast(parents, INT32), [sources.offsets, offsets]


@register("beam_search_decode")
class BeamSearchDecode(Mapper):
    """Follows each source's last beams back to step 0. Its sentences are ordered by descending final score."""

    def opset13(self, g: Builder, ids: Value, ids_lod: Lod, scores: Value, *, beam_size: int, end_id: int) -> Values:
        require_positive("beam_size", beam_size)
        lod_arrays, step_count = require_length(2, require_lod(ids, ids_lod), "the LoD"), g.SequenceLength(ids)
        source_count = g.size(g.SequenceAt(lod_arrays[0], 0), 0) - 1
        shape = [source_count, beam_size]

        def run_step(i: Value, rows: Value, final_scores: Value) -> list[Value | None]:
            """`rows` holds each beam's row in this step, or -1 until its source has any."""
            outer, inner, step_ids, step_scores = (
                g.flatten(g.SequenceAt(array, step_count - 1 - i)) for array in (*lod_arrays, ids, scores)
            )
            sources, is_last = Sequences(g, g.Gather(inner, outer)), rows[:, :1] < 0
            has_beam = g.arange(beam_size) < sources.lengths[:, None]
            rows = g.Where(is_last, g.Where(has_beam, sources.starts[:, None] + g.arange(beam_size), -1), rows)
            step_ids, step_scores = (
                g.Gather(g.concat([part, g.const([0], part.dtype)], 0), rows) for part in (step_ids, step_scores)
            )
            is_kept = (rows >= 0) & (is_last | ~g.Equal(step_ids, end_id))
            parents = _count_true(g, inner <= rows[..., None]) - 1
            final_scores = g.Where(is_last & has_beam, step_scores, final_scores)
            return [None, *(g.reshape(part, shape) for part in (parents, final_scores, step_ids, step_scores, is_kept))]

        initial = [g.full(shape, -1, INT64), g.full(shape, -math.inf, scores.dtype)]
        _, final_scores, *steps = g.Loop(run_step, initial, count=step_count)
        order = g.flatten(select_top(g, final_scores, -1)[1] + g.arange(source_count)[:, None] * beam_size)
        ids, scores, is_kept = (g.Gather(g.transpose(g.Flatten(part[::-1], axis=1), [1, 0]), order) for part in steps)
        indices = find_true_indices(g, g.flatten(is_kept))
        lod = [g.arange(source_count + 1) * beam_size, Sequences.from_lengths(g, _count_true(g, is_kept)).offsets]
        return g.Gather(g.flatten(ids), indices), g.Gather(g.flatten(scores), indices), lod
