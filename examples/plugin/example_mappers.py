"""Two custom operators, written with standard ONNX nodes so that any runtime runs them."""

from paddlemap import Builder, Mapper, Unsupported, Value, register


@register("scaled_tanh")
class ScaledTanh(Mapper):
    """alpha * tanh(x)"""

    def opset7(self, g: Builder, x: Value, *, alpha: float) -> Value:
        return g.Tanh(x) * alpha


@register("weighted_sum")
class WeightedSum(Mapper):
    """The sum of weights[k] * x[k] over the N inputs."""

    def opset7(self, g: Builder, x: list[Value], *, N: int, weights: list[float]) -> Value:
        if not len(x) == len(weights) == N:
            raise Unsupported(f"it has {len(x)} inputs and {len(weights)} weights, but N is {N}")
        first_term, *other_terms = (term * weight for term, weight in zip(x, weights))
        return sum(other_terms, first_term)
