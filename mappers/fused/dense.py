"""Fusions of matrix multiplications."""

from paddlemap import Builder, Mapper, Value, Values, register
from paddlemap.mappers.linear_algebra.matmul import emit_matmul


@register("fusion_repeated_fc_relu")
class RepeatedLinearRelu(Mapper):
    ignores = ("x_lod",)

    def opset7(self, g: Builder, x: Value, w: list[Value], bias: list[Value]) -> Values:
        outputs = []
        for layer_weight, layer_bias in zip(w, bias):
            x = g.Relu(g.MatMul(x, layer_weight) + g.flatten(layer_bias))
            outputs.append(x)
        return outputs[:-1], x


@register("fusion_squared_mat_sub")
class SquaredMatMulDifference(Mapper):
    """scalar * ((x @ y)**2 - x**2 @ y**2), as in a factorization machine."""

    def opset7(self, g: Builder, x: Value, y: Value, *, scalar: float) -> Values:
        product = g.MatMul(x, y)
        return x * x, y * y, product * product, (product * product - g.MatMul(x * x, y * y)) * scalar


@register("self_dp_attention")
class PackedSelfAttention(Mapper):
    """x is [batch, step, 3, head, feature], and the result [batch, step, head, feature]."""

    ignores = ("head_number",)

    def opset7(self, g: Builder, x: Value, *, alpha: float) -> Value:
        query, key, value = (g.swap_axes(x[:, :, index], 1, 2) for index in range(3))
        weights = g.Softmax(emit_matmul(g, query, key, transpose_y=True) * alpha, axis=-1)
        return g.swap_axes(g.MatMul(weights, value), 1, 2)
