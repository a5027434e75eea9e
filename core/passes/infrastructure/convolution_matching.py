"""Match convolutions with constant weights, and derive new weights without loading the old ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from paddlemap.core.builder.builder import Builder, get_builder
from paddlemap.core.onnx_ir.graph import Node, Value
from paddlemap.core.tensors import dimensions, dtypes
from paddlemap.core.tensors.dtypes import Array
from paddlemap.core.tensors.weights import LazyTensor

# In half precision a folded factor could overflow, or round much worse than the two steps did.
FOLDABLE_DTYPES = (dtypes.FLOAT32, dtypes.FLOAT64)


class Convolution(NamedTuple):
    """A Conv or ConvTranspose whose weight and bias are constant."""

    node: Node
    x: Value
    weight: Value
    bias: Value | None
    shape: tuple[int, ...]  # of the weight

    @property
    def group(self) -> int:
        return int(self.node.attrs.get("group", 1))

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.shape[2:]

    @property
    def pads(self) -> tuple[int, ...] | None:
        """None if they depend on the input's shape."""
        if self.node.attrs.get("auto_pad", "NOTSET").startswith("SAME"):
            return (0, 0) * len(self.kernel) if max(self.kernel) == 1 else None
        return tuple(self.node.attrs.get("pads", (0, 0) * len(self.kernel)))

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(self.node.attrs.get("strides", (1,) * len(self.kernel)))

    @property
    def dilations(self) -> tuple[int, ...]:
        return tuple(self.node.attrs.get("dilations", (1,) * len(self.kernel)))

    @property
    def is_padded(self) -> bool:
        return self.pads is None or any(self.pads)

    @property
    def is_pointwise(self) -> bool:
        return max(self.kernel + self.strides) == self.group == 1 and not self.is_padded

    @property
    def out_channels(self) -> int:
        return self.shape[0] if self.node.op == "Conv" else self.shape[1] * self.group

    @property
    def in_channels(self) -> int:
        return self.shape[1] * self.group if self.node.op == "Conv" else self.shape[0]

    def load_bias(self) -> Array:
        return np.zeros(self.out_channels, self.weight.dtype) if self.bias is None else np.asarray(self.bias.const)

    def emit(self, x: Value, weight: Value | None, bias: Value | None, **changes: Any) -> Value:
        """Emit a convolution of `x`, `weight` and `bias`, with the attributes and the layer name of `self.node`."""
        g = get_builder(x)
        g.layer = self.node.layer
        return g.emit(self.node.op, [x, weight, bias], self.node.attrs | changes)[0]


def match_convolution(node: Node | None) -> Convolution | None:
    if node is None or node.domain or node.op not in ("Conv", "ConvTranspose"):
        return None
    weight, bias = node.get_input(1), node.get_optional_input(2)
    shape = dimensions.get_static_shape(weight.shape)
    if not (shape and weight.is_constant and weight.dtype in FOLDABLE_DTYPES and (bias is None or bias.is_constant)):
        return None
    return Convolution(node, node.get_input(0), weight, bias, shape)


def create_lazy_tensor(compute: Callable[..., Array], shape: tuple[int, ...], *sources: Value | None) -> Value:
    """Return the lazy constant `compute(*sources)`, with the dtype and the name of the first source."""
    first_source = sources[0]
    assert first_source is not None
    tensor = LazyTensor(
        first_source.dtype, shape, compute, [None if source is None else source.data for source in sources]
    )
    return create_named_constant(
        get_builder(first_source), tensor.load() if tensor.steps > LazyTensor.MAX_STEPS else tensor, first_source.name
    )


def create_named_constant(g: Builder, array: Array | LazyTensor, name: str) -> Value:
    value = g.const(array)
    value.name = value.name or name
    return value
