"""The operations that oneDNN applies to the result of a fused operator."""

import math
from collections.abc import Callable, Sequence

from paddlemap import Builder, Value
from paddlemap.mappers.common.operands import lookup_option


def apply_activation(g: Builder, x: Value, name: str, alpha: float, beta: float, output_scale: float = 1.0) -> Value:
    """Apply the activation `name` with oneDNN's parameters `alpha` and `beta`, then `output_scale`."""

    def emit_relu() -> Value:
        return g.LeakyRelu(x, alpha=alpha) if alpha else g.Relu(x)

    def emit_hard_swish() -> Value:
        is_standard = (alpha, beta) == (0, 0) or (math.isclose(alpha, 1 / 6, rel_tol=1e-7) and beta == 0.5)
        return g.HardSwish(x) if is_standard else x * g.HardSigmoid(x, alpha=alpha, beta=beta)

    # With oneDNN 2, hard_swish had no parameters, and the upper bound of relu6 was alpha.
    activations: dict[str, Callable[[], Value]] = {
        "": lambda: x,
        "abs": lambda: g.Abs(x),
        "clip": lambda: g.Clip(x, alpha, beta),
        "gelu": lambda: g.Gelu(x),
        "gelu_erf": lambda: g.Gelu(x),
        "gelu_tanh": lambda: g.Gelu(x, approximate="tanh"),
        "hard_sigmoid": lambda: g.HardSigmoid(x, alpha=alpha, beta=beta),
        "hard_swish": emit_hard_swish,
        "leaky_relu": emit_relu,
        "mish": lambda: g.Mish(x),
        "relu": emit_relu,
        "relu6": lambda: g.Clip(x, alpha, beta) if beta else g.Clip(x, 0, alpha),
        "sigmoid": lambda: g.Sigmoid(x),
        "sqrt": lambda: g.Sqrt(x),
        "swish": lambda: x * g.Sigmoid(x * alpha),
        "tanh": lambda: g.Tanh(x),
    }
    return lookup_option("fuse_activation", name, activations)() * output_scale


def apply_reshape(g: Builder, x: Value, shape: Sequence[int] | None) -> Value:
    """Reshape to `shape` unless it is empty. As in ONNX, 0 copies a dimension."""
    return g.Reshape(x, list(shape)) if shape else x
