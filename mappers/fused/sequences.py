"""Fusions of operators on LoD tensors. `use_seq` only selects the order in which the kernel computes."""

from paddlemap import Builder, Mapper, Unsupported, Value, Values, register
from paddlemap.mappers.common.lod import Lod, Sequences, gather_context, require_lod
from paddlemap.mappers.sequences.operators import SequencePool
from paddlemap.mappers.sequences.recurrent import TimeSteps, emit_gru, emit_lstm

_IGNORED = ("use_seq", "scale_data", "shift_data", "scale_weights")  # the scales apply only after oneDNN's `quantize`


@register("fusion_gru")
class FusedGru(Mapper):
    ignores = _IGNORED

    def opset11(
        self,
        g: Builder,
        x: Value,
        x_lod: Lod,
        h0: Value | None,
        weight_x: Value,
        weight_h: Value,
        bias: Value | None,
        *,
        activation: str,
        gate_activation: str,
        is_reverse: bool,
        origin_mode: bool,
    ) -> Values:
        steps = TimeSteps(Sequences.from_lod(g, x, x_lod), is_reverse)
        projection = g.MatMul(g.Flatten(x, axis=1), weight_x)
        return *[None] * 4, emit_gru(steps, projection, h0, weight_h, bias, (gate_activation, activation), origin_mode)


@register("fusion_lstm")
class FusedLstm(Mapper):
    ignores = _IGNORED

    def opset11(
        self,
        g: Builder,
        x: Value,
        x_lod: Lod,
        weight_x: Value,
        weight_h: Value,
        bias: Value,
        h0: Value | None,
        c0: Value | None,
        *,
        use_peepholes: bool,
        is_reverse: bool,
        gate_activation: str,
        cell_activation: str,
        candidate_activation: str,
    ) -> Values:
        steps = TimeSteps(Sequences.from_lod(g, x, x_lod), is_reverse)
        activations = gate_activation, candidate_activation, cell_activation
        projection = g.MatMul(x, weight_x)
        return emit_lstm(steps, projection, [h0, c0], weight_h, bias, activations, use_peepholes, self.op.is_used(1))


@register("fusion_seqconv_eltadd_relu")
class FusedSequenceConvolution(Mapper):
    def opset11(
        self, g: Builder, x: Value, x_lod: Lod, filter: Value, bias: Value, *, context_length: int, context_start: int
    ) -> Value:
        padding = g.full([1, g.size(x, 1)], 0, x.dtype)
        context = gather_context(Sequences.from_lod(g, x, x_lod), x, context_start, context_length, padding)
        return g.Relu(g.MatMul(g.Flatten(context, axis=1), filter) + g.flatten(bias))


@register("fusion_seqpool_concat")
class FusedSequencePool(Mapper):
    def opset11(self, g: Builder, x: list[Value], x_lod: Lod, *, pooltype: str) -> Values:
        if len(levels := require_lod(x[0], x_lod)) != len(x):
            raise Unsupported(f"its {len(x)} inputs have {len(levels)} levels of LoD; expected one each")
        pool = SequencePool(self.op, self.program).opset11
        out = g.concat([pool(g, rows, [lod], pooltype=pooltype, pad_value=0) for rows, lod in zip(x, levels)], 1)
        return out, [g.arange(g.size(out, 0) + 1)]
