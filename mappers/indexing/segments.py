"""Reducing rows by segment, and passing messages along the edges of a graph."""

import operator

from paddlemap import Builder, Int, Mapper, Value, Values, register
from paddlemap.core.tensors import dtypes
from paddlemap.mappers.common.indices import align_to_axis, scatter_slices
from paddlemap.mappers.common.operands import lookup_option

_REDUCTIONS = {"SUM": "add", "MEAN": "add", "MAX": "max", "MIN": "min"}
_MESSAGES = {"ADD": operator.add, "MUL": operator.mul}


def _reduce_segments(g: Builder, rows: Value, segments: Value, count: Int, pool: str) -> Value:
    """A segment without rows gives zeros."""
    reduction, segments = lookup_option("the reduction", pool, _REDUCTIONS), g.flatten(segments)
    initial_values = g.full([count, *g.sizes(rows)[1:]], 0, rows.dtype)
    if reduction != "add":
        initial_values = scatter_slices(g, initial_values, segments, rows)
    pooled = scatter_slices(g, initial_values, segments, rows, reduction=reduction)
    if pool != "MEAN":
        return pooled
    segment_sizes = scatter_slices(
        g, g.full([count], 0), segments, g.full_like(segments, 1, dtypes.INT64), reduction="add"
    )
    return pooled / align_to_axis(g, g.cast(g.Max(segment_sizes, 1), rows.dtype), 0, rows.rank)


def _compute_message(g: Builder, a: Value, b: Value, message_op: str) -> Value:
    """The axes after the first broadcast."""
    rank = max(a.rank, b.rank)
    a, b = (g.unsqueeze(operand, range(1, 1 + rank - operand.rank)) for operand in (a, b))
    message: Value = lookup_option("message_op", message_op, _MESSAGES)(a, b)
    return message


@register("segment_pool")
class SegmentPool(Mapper):
    def opset16(self, g: Builder, x: Value, segment_ids: Value, *, pooltype: str) -> Values:
        count = g.ReduceMax(g.vector([-1, segment_ids]), keepdims=0) + 1
        return (_reduce_segments(g, x, segment_ids, count, pooltype),)


@register("send_u_recv", "send_ue_recv")
class SendAndReceive(Mapper):
    def opset16(
        self,
        g: Builder,
        x: Value,
        y: Value | None,
        src_index: Value,
        dst_index: Value,
        out_size: Int = 0,
        *,
        message_op: str = "ADD",
        reduce_op: str = "SUM",
        pool_type: str | None = None,
    ) -> Values:
        source_rows, nodes = g.Gather(x, g.flatten(src_index)), g.size(x, 0)
        if isinstance(out_size, int):
            count = out_size if out_size > 0 else nodes
        else:
            count = g.Where(out_size > 0, out_size, nodes)
        rows = source_rows if y is None else _compute_message(g, source_rows, y, message_op)
        return (_reduce_segments(g, rows, dst_index, count, pool_type or reduce_op),)


@register("reindex_graph")
class ReindexGraph(Mapper):
    """Numbers the nodes in order of first appearance. `count` has each node's edges, once for each type of edge."""

    limits = "the nodes of x must be distinct, as Paddle requires"
    ignores = ("hashtable_value", "hashtable_index")

    def opset16(self, g: Builder, x: Value, neighbors: Value, count: Value) -> Values:
        nodes, _, node_ids, _ = g.Unique(g.concat([x, neighbors], 0), sorted=False, outputs=4)
        ends = g.CumSum(g.cast(count, dtypes.INT64), 0)
        steps = scatter_slices(
            g, g.full([g.size(neighbors, 0) + 1], 0, dtypes.INT64), ends, g.full_like(ends, 1), 0, "add"
        )
        targets = g.CumSum(steps[:-1], 0) % g.size(x, 0)
        return g.cast(node_ids[g.size(x, 0) :], x.dtype), g.cast(targets, x.dtype), nodes


@register("send_uv")
class SendUv(Mapper):
    def opset7(self, g: Builder, x: Value, y: Value, src_index: Value, dst_index: Value, *, message_op: str) -> Value:
        return _compute_message(g, g.Gather(x, g.flatten(src_index)), g.Gather(y, g.flatten(dst_index)), message_op)
