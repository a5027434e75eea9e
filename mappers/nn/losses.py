"""Losses and metrics, for models that are saved with them."""

from paddlemap import Builder, Mapper, Unsupported, Value, Values, register
from paddlemap.core.tensors.dtypes import FLOAT32, INT32, INT64
from paddlemap.mappers.common.operands import create_axis_indices, lookup_option
from paddlemap.mappers.math.reduction import reduce_any, reduce_mean, reduce_sum
from paddlemap.mappers.nn.activation import emit_log_softmax


def _reduce_loss(g: Builder, loss: Value, reduction: str) -> Value:
    function = lookup_option("reduction", reduction, {"none": None, "sum": reduce_sum, "mean": reduce_mean})
    return function(g, loss) if function else loss


def _gather_negative_scores(g: Builder, scores: Value, label: Value, axis: int, ignore_index: int) -> Value:
    """Return the negated score of each `label`, or 0 for `ignore_index`. `axis` stays, with size 1."""
    label = g.cast(label if label.rank == scores.rank else g.unsqueeze(label, [scores.normalize_axis(axis)]), INT64)
    is_ignored = g.Equal(label, ignore_index)
    return g.Where(is_ignored, 0, -g.GatherElements(scores, g.Where(is_ignored, 0, label), axis=axis))


def _compute_clamped_log(g: Builder, probability: Value) -> Value:
    """Paddle uses -1e20 for the logarithm of 0."""
    return g.Max(g.Log(probability), -1e20)


def _compute_cross_entropy(
    g: Builder, log_probabilities: Value, label: Value, is_soft_label: bool, axis: int, ignore_index: int
) -> Value:
    return (
        -reduce_sum(g, log_probabilities * label, [axis], True)
        if is_soft_label
        else _gather_negative_scores(g, log_probabilities, label, axis, ignore_index)
    )


@register("cross_entropy_with_softmax")
class SoftmaxCrossEntropy(Mapper):
    ignores = ("numeric_stable_mode",)

    def opset11(
        self,
        g: Builder,
        input: Value,
        label: Value,
        *,
        soft_label: bool,
        use_softmax: bool = True,
        ignore_index: int,
        axis: int = -1,
    ) -> Values:
        log_probabilities = emit_log_softmax(g, input, axis) if use_softmax else _compute_clamped_log(g, input)
        loss = _compute_cross_entropy(g, log_probabilities, label, soft_label, axis, ignore_index)
        return g.Softmax(input, axis=axis) if use_softmax else input, loss


@register("cross_entropy", "cross_entropy2")
class CrossEntropy(Mapper):
    def opset11(self, g: Builder, x: Value, label: Value, *, soft_label: bool = False, ignore_index: int) -> Value:
        loss = _compute_cross_entropy(g, _compute_clamped_log(g, x), label, soft_label, -1, ignore_index)
        return loss if label.rank == x.rank else g.squeeze(loss, [-1])


@register("margin_cross_entropy")
class MarginCrossEntropy(Mapper):
    """ArcFace and its relatives: the label's cosine becomes cos(margin1 * angle + margin2) - margin3."""

    ignores = ("return_softmax", "ring_id", "rank")
    limits = "not with classes sharded over several devices"

    def opset11(
        self,
        g: Builder,
        logits: Value,
        label: Value,
        *,
        nranks: int,
        margin1: float,
        margin2: float,
        margin3: float,
        scale: float,
    ) -> Values:
        if nranks != 1:
            raise Unsupported(f"the classes are sharded over {nranks} devices; save the model from one")
        label = g.reshape(g.cast(label, INT64), [-1, 1])
        margin_logits = logits if (margin1, margin2) == (1, 0) else g.Cos(g.Acos(logits) * margin1 + margin2)
        scores = g.Where(g.Equal(create_axis_indices(g, logits, 1), label), margin_logits - margin3, logits) * scale
        return g.Softmax(scores, axis=1), -g.GatherElements(g.LogSoftmax(scores, axis=1), label, axis=1)


@register("nll_loss")
class NegativeLogLikelihood(Mapper):
    def opset11(
        self, g: Builder, input: Value, label: Value, weight: Value | None, *, ignore_index: int, reduction: str
    ) -> Values:
        is_counted = ~g.Equal(label, ignore_index)
        weights = g.cast(is_counted, input.dtype)
        if weight is not None:
            weights *= g.Gather(weight, g.Where(is_counted, label, 0))
        loss, weight_sum = (
            g.squeeze(_gather_negative_scores(g, input, label, 1, ignore_index), [1]) * weights,
            reduce_sum(g, weights),
        )
        if reduction == "mean":
            return reduce_sum(g, loss) / g.Where(g.Equal(weight_sum, 0), 1, weight_sum), weight_sum
        return _reduce_loss(g, loss, reduction), weight_sum


@register("bce_loss")
class BinaryCrossEntropy(Mapper):
    def opset7(self, g: Builder, input: Value, label: Value) -> Value:
        return (label - 1) * g.Max(g.Log(1 - input), -100) - label * g.Max(g.Log(input), -100)


@register("sigmoid_cross_entropy_with_logits")
class SigmoidCrossEntropy(Mapper):
    def opset9(
        self, g: Builder, x: Value, label: Value, pos_weight: Value | None, *, normalize: bool, ignore_index: int
    ) -> Value:
        if pos_weight is None:
            loss = g.Softplus(x) - x * label
        elif self.program.version >= (3,):
            loss = (1 - label) * x + pos_weight * g.Softplus(-x)
        else:
            loss = g.Relu(x) - x * label + g.Softplus(-g.Abs(x)) * pos_weight
        is_counted = ~g.Equal(g.cast(label, INT32), ignore_index)
        loss = g.Where(is_counted, loss, 0)
        return loss / g.Max(reduce_sum(g, g.cast(is_counted, x.dtype)), 1e-5) if normalize else loss


@register("kldiv_loss")
class KullbackLeibler(Mapper):
    def opset9(self, g: Builder, x: Value, label: Value, *, reduction: str, log_target: bool = False) -> Value:
        loss = g.Exp(label) * (label - x) if log_target else g.Where(label <= 0, 0, label * (g.Log(label) - x))
        if reduction == "batchmean":
            return reduce_sum(g, loss) / g.cast(g.size(x, 0) if x.rank else 1, x.dtype)
        return _reduce_loss(g, loss, reduction)


@register("huber_loss")
class Huber(Mapper):
    def opset7(self, g: Builder, input: Value, label: Value, *, delta: float) -> Values:
        residual = label - input
        quadratic_part = g.Min(g.Abs(residual), delta)
        return quadratic_part * (g.Abs(residual) - quadratic_part * 0.5), residual


@register("modified_huber_loss")
class ModifiedHuber(Mapper):
    def opset9(self, g: Builder, x: Value, y: Value) -> Values:
        margin = x * (y * 2 - 1)
        return margin, g.Where(margin < -1, margin * -4, g.Relu(1 - margin) ** 2)


@register("hinge_loss")
class Hinge(Mapper):
    def opset7(self, g: Builder, logits: Value, labels: Value) -> Value:
        return g.Relu(1 - logits * (labels * 2 - 1))


@register("log_loss")
class LogLoss(Mapper):
    def opset7(self, g: Builder, input: Value, label: Value, *, epsilon: float) -> Value:
        return (label - 1) * g.Log(1 - input + epsilon) - label * g.Log(input + epsilon)


@register("rank_loss")
class RankLoss(Mapper):
    def opset7(self, g: Builder, label: Value, left: Value, right: Value) -> Value:
        return g.Softplus(left - right) - label * (left - right)


@register("bpr_loss")
class PersonalizedRanking(Mapper):
    def opset11(self, g: Builder, x: Value, label: Value) -> Value:
        pairwise_losses = g.Softplus(x - g.GatherElements(x, label, axis=-1))
        negative_losses = g.Where(g.Equal(create_axis_indices(g, x, -1), label), 0, pairwise_losses)
        return reduce_sum(g, negative_losses, [-1], True) / g.cast(g.size(x, -1) - 1, x.dtype)


@register("identity_loss")
class IdentityLoss(Mapper):
    def opset7(self, g: Builder, x: Value, *, reduction: int) -> Value:
        return _reduce_loss(g, x, {0: "sum", 1: "mean", 2: "none"}.get(reduction, str(reduction)))


@register("label_smooth")
class LabelSmooth(Mapper):
    def opset7(self, g: Builder, label: Value, prior_dist: Value | None, *, epsilon: float) -> Value:
        prior = 1 / g.cast(g.size(label, -1), label.dtype) if prior_dist is None else g.flatten(prior_dist)
        return label * (1 - epsilon) + prior * epsilon


@register("accuracy")
class Accuracy(Mapper):
    ignores = ("x",)

    def opset7(self, g: Builder, indices: Value, label: Value) -> Values:
        is_correct = reduce_any(g, g.Equal(indices, g.reshape(g.cast(label, indices.dtype), [-1, 1])), [1])
        correct, count = reduce_sum(g, g.cast(is_correct, INT32)), g.cast(g.size(indices, 0), INT32)
        return g.cast(correct, FLOAT32) / g.Max(g.cast(count, FLOAT32), 1), correct, count
