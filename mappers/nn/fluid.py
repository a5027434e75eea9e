"""Layers of `paddle.fluid` that later releases compose from simpler operators."""

from paddlemap import Builder, Mapper, Unsupported, Value, Values, register
from paddlemap.mappers.common.indices import require_length, require_positive
from paddlemap.mappers.math.reduction import reduce_sum


@register("lstm_unit")
class LstmUnit(Mapper):
    def opset7(self, g: Builder, x: Value, c_prev: Value, *, forget_bias: float = 0) -> Values:
        input_gate, forget_gate, output_gate, candidate = g.split(x, 4, 1)
        cell = g.Sigmoid(forget_gate + forget_bias) * c_prev + g.Sigmoid(input_gate) * g.Tanh(candidate)
        return cell, g.Sigmoid(output_gate) * g.Tanh(cell)


@register("smooth_l1_loss")
class SmoothL1Loss(Mapper):
    """The weights count only if both are given."""

    def opset7(
        self,
        g: Builder,
        x: Value,
        y: Value,
        inside_weight: Value | None,
        outside_weight: Value | None,
        *,
        sigma: float = 1,
    ) -> Values:
        if not 1e-19 < abs(sigma) < 1e19:
            raise Unsupported(f"sigma is {sigma}, whose square is out of range")
        inside_factor, outside_factor = (
            (1, 1) if inside_weight is None or outside_weight is None else (inside_weight, outside_weight)
        )
        difference, threshold = (x - y) * inside_factor, sigma**-2
        quadratic_part = g.Min(g.Abs(difference), threshold)
        errors = (
            quadratic_part * quadratic_part * (0.5 / threshold) + (g.Abs(difference) - quadratic_part)
        ) * outside_factor
        return difference, reduce_sum(g, g.Flatten(errors, axis=1), [1], True)


@register("margin_rank_loss")
class MarginRankLoss(Mapper):
    def opset7(self, g: Builder, label: Value, x1: Value, x2: Value, *, margin: float = 0) -> Values:
        loss = g.Relu(margin - label * (x1 - x2))
        return g.cast(loss > 0, loss.dtype), loss


@register("space_to_depth")
class SpaceToDepth(Mapper):
    """Darknet's reorg: a DepthToSpace whose result is reshaped to the output shape of a SpaceToDepth."""

    def opset7(self, g: Builder, x: Value, *, blocksize: int) -> Value:
        require_positive("blocksize", blocksize)
        n, c, h, w = require_length(4, g.sizes(x), "the input's shape")
        shape = [n, c * blocksize**2, h // blocksize, w // blocksize]
        return g.reshape(g.DepthToSpace(x, blocksize=blocksize), shape)
